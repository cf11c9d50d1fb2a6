//! Counting n-grams, for TF-IDF.

use super::prelude::*;

operators! {
    TfIdfVectorizer 9 (x) [
        min_gram_length: usize, max_gram_length: usize, max_skip_count: usize, mode: Weighting,
        ngram_counts: Vec<usize>, ngram_indexes: Vec<u32>, pool_int64s: Vec<i64>, weights: Option<Vec<f32>>,
    ] => {
        ensure!(x.rank() <= 2 && x.data_type().is_integer(), "{} isn't a row of tokens, or a batch of rows", x.info());
        let tokens = converted(as_rows(x), DataType::I64);
        let count = |(length, grams): (usize, &[i64])| {
            let strides = match length {
                _ if !(min_gram_length..=max_gram_length).contains(&length) => 0,
                1 => 1,
                _ => max_skip_count.saturating_add(1),
            };
            Ok(occurrences(tokens, reshaped(integers(grams)?, &[grams.len() / length, length]), strides))
        };
        let counts = concatenate(&by_length(&pool_int64s, &ngram_counts)?.into_iter().map(count).collect::<Result<Vec<_>>>()?, 1);
        let weights = weights.unwrap_or_else(|| vec![1.0; ngram_indexes.len()]);
        let grams = counts.dim(1);
        ensure!([ngram_indexes.len(), weights.len()] == [grams; 2], "each of the {grams} n-grams needs an index and a weight");
        let weights = constant(ndarray::Array1::from(weights));
        let scores = match mode {
            Weighting::Count => counts,
            Weighting::Presence => minimum(counts, 1) * weights,
            Weighting::Both => counts * weights,
        };
        let width = ngram_indexes.iter().max().map_or(0, |&last| last as usize + 1);
        let places = broadcasted(constant(ndarray::Array1::from(ngram_indexes)), &scores.dims());
        let y = scatter_elements(filled(&scores.info().with_length(1, width), 0.0), places, scores, 1, Some(Reduction::Sum));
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

/// How often each row of `tokens` has each row of `grams`, with its tokens from 1 to `strides` apart.
fn occurrences(tokens: Tensor, grams: Tensor, strides: usize) -> Tensor {
    let (total, length) = (tokens.dim(1), grams.dim(1));
    let at_stride = |stride: usize| {
        let starts = total.checked_sub((length - 1) * stride)?;
        let matches =
            |at| equal(reshape_axes(sliced(tokens, 1, at * stride, starts), 1, 0, &[1]), sliced(grams, 1, at, 1));
        Some(squeezed(summed(converted((0..length).map(matches).reduce(bitwise_and)?, DataType::F32), &[2]), &[2]))
    };
    (1..=strides).map_while(at_stride).fold(zeros([tokens.dim(0), grams.dim(0)]), add)
}
