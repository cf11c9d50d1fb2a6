//! Matrix products and convolutions of floats, summed as their plans say.

use half::bf16;

use super::sums::Sums;
use super::{Order, Rounding};
use crate::conv::{ConvSpec, Fold, Unfold};
use crate::matmul::MatMulSpec;
use crate::number::Number;
use crate::scratch::{elements, elements_mut, room, take};
use crate::{DataType, Isa, ThreadPool};

/// A planned product of `f32`, `f16` or `bf16`. A convolution is a matrix product with its input unfolded, in which the
/// depth counts taps within channels.
#[derive(Clone, Debug)]
pub struct Product {
    data_type: DataType,
    sums: Sums,
    /// Whether the first operand is the right factor.
    swaps: bool,
    /// What is done to the first operand, and the bytes that it makes.
    unfold: Option<(Unfold, usize)>,
    /// What is done to the sums, and the bytes that it makes.
    fold: Option<(Fold, usize)>,
}

/// The matrices of a convolution, as `[batch, groups, rows, columns]`.
struct Matrices {
    weights: [usize; 4],
    unfolded: [usize; 4],
    output: [usize; 4],
}

impl Matrices {
    fn new(spec: &ConvSpec) -> Self {
        let taps: usize = spec.window.iter().map(|axis| axis.size).product();
        let positions = spec.window.iter().zip(&spec.spatial).map(|(axis, &length)| axis.positions(length)).product();
        let (filters, depth) = (spec.filters / spec.groups, spec.channels / spec.groups * taps);
        Self {
            weights: [1, spec.groups, filters, depth],
            unfolded: [spec.batch, spec.groups, depth, positions],
            output: [spec.batch, spec.groups, filters, positions],
        }
    }

    /// Nothing, if the input is its own unfolding.
    fn unfold(&self, spec: &ConvSpec) -> Option<(Unfold, usize)> {
        let is_pointwise =
            spec.window.iter().all(|axis| (axis.size, axis.stride, axis.before, axis.after) == (1, 1, 0, 0));
        let bytes = self.unfolded.iter().product::<usize>() * spec.data_type.size();
        (!is_pointwise).then(|| (Unfold::new(spec.data_type, &spec.spatial, &spec.window), bytes))
    }
}

impl Product {
    /// A matrix product, whose result has the type of its operands.
    pub fn matmul(spec: &MatMulSpec, order: &Order, isa: Isa, threads: usize) -> Self {
        let sums = Sums::new(spec, [0; 2], order, isa, threads);
        Self { data_type: spec.result, sums, swaps: false, unfold: None, fold: None }
    }

    /// A convolution of an input and weights.
    pub fn conv(spec: &ConvSpec, order: &Order, isa: Isa, threads: usize) -> Self {
        let matrices = Matrices::new(spec);
        let product = MatMulSpec::contiguous(spec.data_type, &matrices.weights, &matrices.unfolded);
        Self { swaps: true, unfold: matrices.unfold(spec), ..Self::matmul(&product, order, isa, threads) }
    }

    /// Its transpose, of an output and weights. The depth counts filters, and taps are summed last, in `f32`.
    pub fn conv_transpose(spec: &ConvSpec, order: &Order, isa: Isa, threads: usize) -> Self {
        let Matrices { weights, output, .. } = Matrices::new(spec);
        let product = MatMulSpec::contiguous(spec.data_type, &weights, &output).with_left_transposed();
        let bytes = spec.batch * spec.channels * spec.spatial.iter().product::<usize>() * size_of::<f32>();
        let fold = Some((Fold::new(DataType::F32, &spec.spatial, &spec.window, threads), bytes));
        Self { swaps: true, fold, ..Self::matmul(&product, order, isa, threads) }
    }

    /// The gradient of its weights, of an input and an output. The depth counts positions within images.
    pub fn conv_weights(spec: &ConvSpec, order: &Order, isa: Isa, threads: usize) -> Self {
        let matrices = Matrices::new(spec);
        let images = [&matrices.output[1..], &matrices.unfolded[1..]];
        let product = MatMulSpec::contiguous(spec.data_type, images[0], images[1]).with_right_transposed(images[1][1]);
        let sums = Sums::new(&product, images.map(|image| image.iter().product()), order, isa, threads);
        Self { data_type: spec.data_type, sums, swaps: true, unfold: matrices.unfold(spec), fold: None }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        self.room().into_iter().map(room::<u8>).sum::<usize>() + self.sums.scratch_bytes()
    }

    /// The bytes for unfolding, for folding's result and for its scratch.
    fn room(&self) -> [usize; 3] {
        let (folded, folding) = self.fold.as_ref().map_or((0, 0), |(fold, bytes)| (*bytes, fold.scratch_bytes()));
        [self.unfold.as_ref().map_or(0, |(_, bytes)| *bytes), folded, folding]
    }

    /// Computes the result.
    pub fn run(
        &self,
        pool: &ThreadPool,
        operands: [&[u8]; 2],
        result: &mut [u8],
        mut scratch: &mut [u8],
        rounding: Rounding,
    ) {
        let [unfolded, folded, folding] = self.room().map(|bytes| take::<u8>(&mut scratch, bytes));
        let mut factors = operands;
        if let Some((unfold, _)) = &self.unfold {
            unfold.run(pool, operands[0], &[0; 4][..self.data_type.size()], unfolded);
            factors[0] = unfolded;
        }
        if self.swaps {
            factors.reverse();
        }
        let mut sums = bytemuck::cast_slice(self.sums.run(pool, factors, scratch, rounding));
        if let Some((fold, _)) = &self.fold {
            fold.run(pool, sums, folded, folding);
            sums = folded;
        }
        match self.data_type {
            DataType::F16 => rounding.narrow(sums, result),
            DataType::BF16 => {
                elements_mut(result).iter_mut().zip(elements(sums)).for_each(|(to, &sum)| *to = bf16::narrow(sum));
            }
            _ => result.copy_from_slice(sums),
        }
    }
}
