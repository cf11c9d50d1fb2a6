//! A bidirectional LSTM that tags sentences of different lengths. A word's tag says whether it also comes before, or after.

use popart::data::{Batches, Padded};
use popart::prelude::*;

graph! {
    /// The loss, and the share of the words that get the right tag.
    fn loss(words: i64[batch, n], lengths: i64[batch], tags: i64[batch, n]) -> (f32[], f32[]) {
        let x = nn::embedding(words, 8, 16) as "embedding";
        let (x, _, _) = nn::lstm(x, 64, bidirectional = true, batch_first = true, lengths = lengths) as "lstm";
        let scores = nn::linear(x, 4) as "head";
        let right = sum((argmax(scores, axis = -1) == tags) as f32);
        (cross_entropy(scores, tags), (right / (sum(lengths) as f32)).named("accuracy"))
    }
}

fn main() -> popart::Result<()> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut batches = |count, size| {
        let texts = Vec::from_iter((0..count).map(|_| Vec::from_iter((0..random.u8(2..13)).map(|_| random.i64(0..8)))));
        let tag = |it: &[i64], at| it[..at].contains(&it[at]) as i64 + 2 * it[at + 1..].contains(&it[at]) as i64;
        let tags = Vec::from_iter(texts.iter().map(|text| Vec::from_iter((0..text.len()).map(|at| tag(text, at)))));
        let words = Padded::new(texts, 0);
        Batches::new((words.clone(), words.lengths(), Padded::new(tags, -100)), size)
    };
    let (train, test) = (batches(2000, 32)?.shuffle(0), batches(500, 500)?);
    let mut training = TrainingSession::new(loss::model(), Adam::new(0.01), &Device::cpu())?;
    for number in 0..10 * train.per_epoch() {
        training.step(train.get(number))?;
    }
    training.evaluate(test.get(0))?;
    let accuracy: f32 = training.metric("accuracy")?;
    println!("accuracy on new sentences: {:.1}%", 100.0 * accuracy);
    assert!(accuracy > 0.95, "it should learn");
    Ok(())
}
