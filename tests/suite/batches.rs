//! Batches of data: their order, their padding, and resuming among them.

use std::collections::BTreeMap;

use popart::data::{Batches, Dataset, Padded};
use popart::ndarray::s;
use popart::prelude::*;

use crate::common::{assert_fails, counting_compiles};

fn numbers(count: i64, batch_size: usize) -> Batches<Vec<i64>> {
    Batches::new(Vec::from_iter(0..count), batch_size).unwrap()
}

fn epoch(batches: &Batches<Vec<i64>>, epoch: u64) -> Vec<Vec<i64>> {
    batches.epoch(epoch).map(|batch| batch.to_vec()).collect()
}

#[test]
fn a_short_last_batch_is_kept_or_dropped() {
    assert_eq!(epoch(&numbers(5, 2), 3), [vec![0, 1], vec![2, 3], vec![4]]);
    assert_eq!(epoch(&numbers(5, 2).drop_last().unwrap(), 3), [[0, 1], [2, 3]]);
    assert_eq!(epoch(&numbers(4, 2).drop_last().unwrap(), 0), [[0, 1], [2, 3]]);
    assert_eq!(epoch(&numbers(2, usize::MAX), 0), [[0, 1]]);
    assert_eq!([numbers(5, 2).per_epoch(), numbers(5, 2).drop_last().unwrap().per_epoch()], [3, 2]);
}

/// Checkpoints rely on these orders. They come from SplitMix64 and the shuffle written out in Python.
#[test]
fn a_seed_always_gives_the_same_orders() {
    let order = |seed, number| epoch(&numbers(10, 4).shuffle(seed), number).concat();
    assert_eq!(order(0, 0), [2, 8, 0, 4, 3, 1, 9, 5, 7, 6]);
    assert_eq!(order(0, 1), [0, 6, 5, 3, 7, 1, 9, 8, 2, 4]);
    assert_eq!(order(7, 3), [9, 0, 6, 2, 8, 1, 7, 4, 5, 3]);
}

#[test]
fn every_order_is_equally_likely() {
    let (batches, mut counts) = (numbers(4, 4).shuffle(1), BTreeMap::new());
    (0..24_000).for_each(|number| *counts.entry(batches.get(number).to_vec()).or_insert(0) += 1);
    assert_eq!(counts.len(), 24);
    // The deviation is 31.
    assert!(counts.values().all(|count| (860..1140).contains(count)), "{counts:?}");
}

#[test]
fn a_batch_depends_only_on_its_number() {
    let batches = numbers(7, 3).shuffle(5);
    let all: Vec<_> = (0..3).flat_map(|number| epoch(&batches, number)).collect();
    for number in [8, 0, 4, 3, 7, 2] {
        assert_eq!(batches.get(number as u64).to_vec(), all[number]);
    }
    assert_eq!(batches.get(3 << 60 | 1).to_vec(), epoch(&batches, 1 << 60)[1]);
}

#[test]
fn the_parts_of_an_example_stay_together_in_any_layout() {
    let columns = Array2::from_shape_fn((2, 6), |(row, example)| (10 * example + row) as f32);
    let sequences = Padded::new((0..6).map(|example| vec![example as u8; example]), 99);
    let data = (columns.t(), &[0, 1, 2, 3, 4, 5][..], &sequences, sequences.lengths());
    for (x, examples, padded, lengths) in Batches::new(data, 4).unwrap().shuffle(2).epoch(1) {
        let longest = *examples.iter().max().unwrap();
        for (row, &example) in examples.iter().enumerate() {
            assert_eq!(x.row(row), array![10. * example as f32, 10. * example as f32 + 1.]);
            let expected = Array1::from_iter((0..longest).map(|at| if at < example { example as u8 } else { 99 }));
            assert_eq!((padded.row(row), lengths[row]), (expected.view(), i64::from(example)));
        }
    }
}

#[test]
fn arrays_are_padded_along_their_first_axis() {
    let frames = [array![[1_f32, 2.], [3., 4.], [5., 6.]], array![[7., 8.]], Array2::zeros((0, 2))];
    let batches = Batches::new(Padded::new(&frames, -1.), 2).unwrap().pad_to_multiple_of(2).unwrap();
    let mut expected = Array3::from_elem((2, 4, 2), -1.);
    expected.slice_mut(s![0, ..3, ..]).assign(&frames[0]);
    expected.slice_mut(s![1, ..1, ..]).assign(&frames[1]);
    assert_eq!(batches.get(0), expected);
    assert_eq!(batches.get(1).dim(), (1, 0, 2));
}

#[test]
fn data_that_makes_no_batches_is_refused() {
    fn batches(data: impl Dataset, size: usize) -> popart::Result<()> {
        Batches::new(data, size).map(drop)
    }
    assert_fails(batches((Array2::<f32>::zeros((3, 2)), vec![1, 2]), 2), &["as many examples", "[3, 2]"]);
    assert_fails(batches(vec![1], 0), &["the batch size is 0"]);
    assert_fails(batches(Vec::<f32>::new(), 1), &["no examples"]);
    assert_fails(batches(arr0(1).into_dyn(), 1), &["no axes"]);
    assert_fails(batches(Padded::new([arr0(1)], 0), 1), &["sequence 0 has no axis"]);
    let ragged = Padded::new([array![[1, 2]], array![[3]]], 0);
    assert_fails(batches(ragged, 1), &["sequence 0 is [1, 2] and sequence 1 is [1, 1]"]);
    assert_fails(numbers(3, 4).drop_last(), &["3 examples don't fill one of 4"]);
    assert_fails(numbers(3, 4).pad_to_multiple_of(0), &["a multiple of 0"]);
}

graph! {
    fn tagger(words: i64[batch, n], tags: i64[batch, n]) -> f32[] {
        var table: f32[10, 3] = init::normal(0.0, 1.0);
        cross_entropy(dropout(embedding(table, words), 0.1), tags)
    }
}

#[test]
fn training_resumes_at_the_right_batch_with_few_shapes() -> popart::Result<()> {
    let words: Vec<Vec<i64>> = (1..=8).map(|length| (length..2 * length).map(|word| word % 10).collect()).collect();
    let tags = words.iter().map(|words| Vec::from_iter(words.iter().map(|word| word % 3)));
    let data = (Padded::new(&words, 0), Padded::new(tags, -100));
    let batches = Batches::new(&data, 2)?.shuffle(3).pad_to_multiple_of(4)?;
    let (options, compiles) = counting_compiles();
    let start = || TrainingSession::builder(tagger::model(), Adam::new(0.1), &Device::cpu()).options(options.clone());
    let train = |training: &mut TrainingSession, end| {
        (training.batch_count()..end).try_for_each(|number| training.step(batches.get(number)).map(drop))
    };

    let mut whole = start().build()?;
    train(&mut whole, 15)?;
    assert!(compiles() <= 2);

    let (mut first, mut second, folder) = (start().build()?, start().build()?, tempfile::tempdir()?);
    train(&mut first, 6)?;
    first.save_checkpoint(folder.path().join("checkpoint"))?;
    second.load_checkpoint(folder.path().join("checkpoint"))?;
    train(&mut second, 15)?;
    assert_eq!(second.read_weights()?["table"], whole.read_weights()?["table"]);
    Ok(())
}
