//! Counting n-grams, for TF-IDF.

use super::prelude::*;
use crate::ops::ngrams::{CountNgrams, Vocabulary};

operators! {
    TfIdfVectorizer 9 (x) [
        min_gram_length: usize, max_gram_length: usize, max_skip_count: usize, mode: Weighting,
        ngram_counts: Vec<usize>, ngram_indexes: Vec<u32>, pool_int64s: Vec<i64>, weights: Option<Vec<f32>>,
    ] => {
        ensure!(x.rank() <= 2 && x.data_type().is_integer(), "{} isn't a row of tokens, or a batch of rows", x.info());
        let lengths = by_length(&pool_int64s, &ngram_counts)?.into_iter();
        let grams: Vec<_> = lengths.flat_map(|(length, grams)| grams.chunks(length)).collect();
        let weights = weights.unwrap_or_else(|| vec![1.0; ngram_indexes.len()]);
        let fits = [ngram_indexes.len(), weights.len()] == [grams.len(); 2];
        ensure!(fits, "each of the {} n-grams needs an index and a weight", grams.len());
        let columns = ngram_indexes.iter().max().map_or(0, |&last| last as usize + 1);
        let (mut vocabulary, mut scales) = (Vocabulary::default(), TensorData::zeros(TensorInfo::new(DataType::F32, [columns]))?);
        for ((gram, &column), weight) in grams.into_iter().zip(&ngram_indexes).zip(weights) {
            if (min_gram_length..=max_gram_length).contains(&gram.len()) {
                vocabulary.insert(gram, column as usize);
                scales.as_slice_mut()?[column as usize] = weight;
            }
        }
        let op = CountNgrams { vocabulary: vocabulary.into(), columns, skips: max_skip_count };
        let counts = op.apply(converted(as_rows(x), DataType::I64));
        let y = match mode {
            Weighting::Count => counts,
            Weighting::Presence => minimum(counts, 1) * constant(scales),
            Weighting::Both => counts * constant(scales),
        };
        if x.rank() == 2 { y } else { squeezed(y, &[0]) }
    };
}

choices!(Weighting: Count = "TF", Presence = "IDF", Both = "TFIDF");

fn as_rows(x: Tensor) -> Tensor {
    if x.rank() == 2 { x } else { reshaped(x, &[1, x.info().elements()]) }
}

/// Each length from 1 up, with its part of the pool.
fn by_length<'a>(pool: &'a [i64], starts: &[usize]) -> Result<Vec<(usize, &'a [i64])>> {
    let part = |at: usize| {
        let grams = pool.get(starts[at]..starts.get(at + 1).copied().unwrap_or(pool.len()))?;
        grams.len().is_multiple_of(at + 1).then_some((at + 1, grams))
    };
    match (0..starts.len()).map(part).collect::<Option<Vec<_>>>() {
        Some(parts) if !parts.is_empty() => Ok(parts),
        _ => bail!("`ngram_counts` is {starts:?}, which doesn't cut a pool of {} into n-grams", pool.len()),
    }
}
