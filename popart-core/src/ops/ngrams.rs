//! Counting n-grams in rows of tokens.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::prelude::*;
use crate::trace::{Infer, constant};
use crate::types::Result;

/// An n-gram's tokens, and the column that its count goes to.
type Gram = (Vec<i64>, usize);

/// The n-grams that are counted.
#[derive(Default)]
pub(crate) struct Vocabulary {
    grams: Vec<Gram>,
    /// A trie: the node that a token leads to from another. The root is 0, and node `n` is at `n - 1` in `columns`.
    edges: FxHashMap<(usize, i64), usize>,
    /// The columns of the n-grams that end at each node.
    columns: Vec<SmallVec<[usize; 1]>>,
    longest: usize,
}

impl Vocabulary {
    /// Adds an n-gram of at least one token.
    pub fn insert(&mut self, gram: &[i64], column: usize) {
        let end = gram.iter().fold(0, |node, &token| {
            *self.edges.entry((node, token)).or_insert_with(|| {
                self.columns.push(SmallVec::new());
                self.columns.len()
            })
        });
        self.columns[end - 1].push(column);
        self.grams.push((gram.to_vec(), column));
        self.longest = self.longest.max(gram.len());
    }
}

/// How often each row has each n-gram, with its tokens evenly spaced and up to `skips` others between them.
#[custom_op(signature = (tokens: i64[rows, _]) -> f32[rows, _], no_grad)]
pub(crate) struct CountNgrams {
    pub vocabulary: Planned<Vocabulary>,
    pub columns: usize,
    pub skips: usize,
}

impl Infer for CountNgrams {
    fn infer(&self, tokens: TensorInfo) -> Result<TensorInfo> {
        Ok(TensorInfo::new(DataType::F32, [tokens.shape()[0], self.columns]))
    }
}

impl Expand for CountNgrams {
    fn expand(&self, tokens: Tensor) -> Tensor {
        let add_length = |counts: Tensor, length: usize| {
            let grams: Vec<_> = self.vocabulary.grams.iter().filter(|it| it.0.len() == length).collect();
            let vector = |element: &dyn Fn(&Gram) -> i64| {
                constant(ndarray::Array1::from_iter(grams.iter().map(|gram| element(gram))))
            };
            let at_stride = |stride: usize| {
                let starts = tokens.dim(1).checked_sub((length - 1) * stride)?;
                let matches = |at: usize| {
                    let wanted = reshape_axes(vector(&|gram| gram.0[at]), 1, 0, &[1]);
                    equal(reshape_axes(sliced(tokens, 1, at * stride, starts), 1, 0, &[1]), wanted)
                };
                let found = converted((0..length).map(matches).reduce(bitwise_and)?, DataType::F32);
                Some(squeezed(summed(found, &[2]), &[2]))
            };
            let strides = if length == 1 { 1 } else { self.skips.saturating_add(1) };
            let Some(found) = (1..=strides).map_while(at_stride).reduce(add) else { return counts };
            let columns = broadcasted(vector(&|gram| gram.1 as i64), &found.dims());
            scatter_elements(counts, columns, found, 1, Some(Reduction::Sum))
        };
        (1..=self.vocabulary.longest).fold(zeros([tokens.dim(0), self.columns]), add_length)
    }
}

impl Compute for CountNgrams {
    fn compute(&self, tokens: Operand<'_>, mut counts: OperandMut<'_>) -> Result<()> {
        let (length, tokens) = (tokens.shape()[1], tokens.as_slice::<i64>()?);
        let Vocabulary { edges, columns, longest, .. } = &*self.vocabulary;
        counts.for_each_chunk(self.columns, |start, counts: &mut [f32]| {
            let row = &tokens[start / self.columns * length..][..length];
            let mut follow = |node: usize, token: i64| {
                let next = *edges.get(&(node, token))?;
                columns[next - 1].iter().for_each(|&column| counts[column] += 1.0);
                Some(next)
            };
            for (at, &token) in row.iter().enumerate() {
                let Some(first) = follow(0, token) else { continue };
                for skip in (0..length - at - 1).take(if *longest > 1 { self.skips.saturating_add(1) } else { 0 }) {
                    let mut rest = row[at + 1 + skip..].iter().step_by(skip + 1).take(longest - 1);
                    rest.try_fold(first, |node, &token| follow(node, token));
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{CountNgrams, Vocabulary};
    use crate::op_check::{OpCheck, noise};

    #[test]
    fn the_loop_agrees_with_the_expansion() {
        let grams: [(&[i64], _); 7] =
            [(&[2], 0), (&[0, 1], 4), (&[1, 1], 1), (&[0, 1], 2), (&[2, 0, 1], 6), (&[1, 1, 1], 1), (&[7], 3)];
        for (skips, length) in [(0, 30), (2, 30), (1 << 30, 9), (1, 1)] {
            let mut vocabulary = Vocabulary::default();
            grams.iter().for_each(|(gram, column)| vocabulary.insert(gram, *column));
            let op = CountNgrams { vocabulary: vocabulary.into(), columns: 7, skips };
            OpCheck::new(op).run(noise(&[3, length], 0.0..3.0).mapv(|x| x as i64)).unwrap();
        }
    }
}
