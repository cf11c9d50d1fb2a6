//! Split-K GEMM, with the partial sums added in the order that the IPU's tiles would add them.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;

use super::Rounding;
use crate::matmul::{Epilogue, MatMul, MatMulSpec};
use crate::scratch::{bytes_for, take};
use crate::{DataType, Isa, ThreadPool};

/// The most stages in which partial sums are added.
const MAX_STAGES: usize = 3;

/// How the depth of a product is shared out, and how the partial sums come together.
#[derive(Clone, Debug)]
pub struct SummationOrder {
    /// For each pass, and each tile that shares the depth: the ranges of the depth that it sums. None is empty.
    pub passes: Vec<Vec<Vec<Range<usize>>>>,
    /// How many neighbouring sums of a pass are added in each stage. The passes' sums are then added in turn.
    pub fan_ins: Vec<usize>,
    /// If partial sums are `f16`: after how many terms a tile rounds its own. Stages and passes then round theirs too.
    pub half_every: Option<usize>,
}

/// Terms that one call of the host's product sums.
#[derive(Clone, Debug)]
struct DepthRange {
    /// In bytes, into each operand.
    offsets: [usize; 2],
    length: usize,
}

#[derive(Clone, Debug)]
pub(super) struct SplitK {
    passes: Vec<Vec<Vec<DepthRange>>>,
    fan_ins: Vec<usize>,
    is_half: bool,
    /// By depth.
    products: BTreeMap<usize, MatMul>,
    elements: usize,
}

/// A sum for each element of the result.
#[derive(Default)]
struct Total<'a> {
    values: &'a mut [f32],
    has_terms: bool,
}

impl Total<'_> {
    /// Moves another total into this one.
    fn absorb(&mut self, other: &mut Self) {
        match mem::replace(&mut self.has_terms, true) {
            true => self.values.iter_mut().zip(&*other.values).for_each(|(sum, term)| *sum += term),
            false => mem::swap(&mut self.values, &mut other.values),
        }
        other.has_terms = false;
    }
}

impl SplitK {
    /// The depth may go on beyond `spec`'s, in further matrices that lie `strides` elements apart in each operand.
    pub fn new(spec: &MatMulSpec, strides: [usize; 2], order: &SummationOrder, isa: Isa, threads: usize) -> Self {
        assert!(order.fan_ins.len() <= MAX_STAGES);
        let mut products = BTreeMap::new();
        let mut ranges = |terms: &Vec<Range<usize>>| {
            let mut ranges = Vec::new();
            for Range { mut start, end } in terms.iter().cloned() {
                while start < end {
                    let (matrix, index) = (start / spec.depth, start % spec.depth);
                    let length = (end - start).min(spec.depth - index).min(order.half_every.unwrap_or(usize::MAX));
                    let part = || MatMulSpec { depth: length, result: DataType::F32, ..spec.clone() };
                    products.entry(length).or_insert_with(|| MatMul::new(&part(), isa, threads));
                    let left = (matrix * strides[0] + index * spec.left.column_stride) * spec.left.data_type.size();
                    let right = (matrix * strides[1] + index * spec.right.row_stride) * spec.right.data_type.size();
                    ranges.push(DepthRange { offsets: [left, right], length });
                    start += length;
                }
            }
            ranges
        };
        let passes = order.passes.iter().map(|tiles| tiles.iter().map(&mut ranges).collect()).collect();
        let elements = spec.batch.iter().product::<usize>() * spec.rows * spec.columns;
        Self { passes, fan_ins: order.fan_ins.clone(), is_half: order.half_every.is_some(), products, elements }
    }

    pub fn scratch_bytes(&self) -> usize {
        let products = self.products.values().map(MatMul::scratch_bytes);
        (self.fan_ins.len() + 3) * bytes_for::<f32>(self.elements) + products.max().unwrap_or(0)
    }

    /// The sums, which lie in `scratch`.
    pub fn run<'a>(
        &self,
        pool: &ThreadPool,
        factors: [&[u8]; 2],
        mut scratch: &'a mut [u8],
        rounding: Rounding,
    ) -> &'a [f32] {
        // A tile's own sum, one for each stage, and that of the passes.
        let (mut totals, last): ([Total<'a>; MAX_STAGES + 2], _) = (Default::default(), self.fan_ins.len() + 1);
        totals[..=last].iter_mut().for_each(|total| total.values = take(&mut scratch, self.elements));
        let mut spare: &mut [f32] = take(&mut scratch, self.elements);
        let mut multiply = |range: &DepthRange, total: &mut Total<'a>| {
            let epilogue = Epilogue { addend: total.has_terms.then_some(&*total.values), ..Epilogue::default() };
            let [left, right] = [0, 1].map(|side| &factors[side][range.offsets[side]..]);
            let sums = bytemuck::cast_slice_mut(&mut *spare);
            self.products[&range.length].run_with(pool, left, right, sums, scratch, &epilogue);
            mem::swap(&mut spare, &mut total.values);
            total.has_terms = true;
        };
        let mut roundings = 0;
        let mut round = |total: &mut Total<'_>| {
            if self.is_half {
                roundings += 1;
                rounding.split(roundings).round(total.values);
            }
        };
        let promote = |totals: &mut [Total<'a>], level: usize| {
            let (lower, upper) = totals.split_at_mut(level + 1);
            upper[0].absorb(&mut lower[level]);
        };

        for tiles in &self.passes {
            for (tile, ranges) in tiles.iter().enumerate() {
                // With one range and no rounding, the GEMM can add straight to the next level.
                if let ([range], false) = (&ranges[..], self.is_half) {
                    multiply(range, &mut totals[1]);
                } else {
                    for range in ranges {
                        multiply(range, &mut totals[0]);
                        round(&mut totals[0]);
                    }
                    promote(&mut totals, 0);
                }
                // A stage is complete when its whole group of tiles, or the last tile, has been added.
                let mut group = 1;
                for (stage, fan_in) in self.fan_ins.iter().enumerate() {
                    group *= fan_in;
                    if (tile + 1) % group == 0 || tile + 1 == tiles.len() {
                        round(&mut totals[stage + 1]);
                        promote(&mut totals, stage + 1);
                    }
                }
            }
            round(&mut totals[last]);
        }
        mem::take(&mut totals[last]).values
    }
}
