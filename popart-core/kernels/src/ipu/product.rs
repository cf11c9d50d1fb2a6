//! Matrix products and convolutions of floats, summed as their plans say.

use half::bf16;

use super::rounding::Rounding;
use super::split_k::{SplitK, SummationOrder};
use crate::conv::{ConvSpec, Fold, Im2col, Unfold};
use crate::matmul::MatMulSpec;
use crate::number::narrow;
use crate::scratch::{bytes_for, elements, take};
use crate::{DataType, Isa, ThreadPool};

/// A planned product of `f32`, `f16` or `bf16`. A convolution is a matrix product with its input unfolded, in which the
/// depth counts taps within channels.
#[derive(Clone, Debug)]
pub struct Product {
    data_type: DataType,
    split_k: SplitK,
    /// Whether the first operand is the right factor.
    swaps: bool,
    /// What is done to the first operand, and the bytes that it makes.
    unfold: Option<(Unfold, usize)>,
    /// What is done to the sums, and the bytes that it makes.
    fold: Option<(Fold, usize)>,
}

/// The shape of the matrices of `batch` images.
fn batched(batch: usize, [groups, rows, columns]: [usize; 3]) -> [usize; 4] {
    [batch, groups, rows, columns]
}

/// The im2col of the whole batch and the bytes that it makes, unless the convolution is pointwise.
fn unfold(image: &Im2col, batch: usize) -> Option<(Unfold, usize)> {
    Some((image.unfold.clone()?, batch * image.unfolded_bytes()))
}

impl Product {
    /// A matrix product, whose result has the type of its operands.
    pub fn matmul(spec: &MatMulSpec, order: &SummationOrder, isa: Isa, threads: usize) -> Self {
        let split_k = SplitK::new(spec, [0; 2], order, isa, threads);
        Self { data_type: spec.result, split_k, swaps: false, unfold: None, fold: None }
    }

    /// A convolution of an input and weights.
    pub fn conv(spec: &ConvSpec, order: &SummationOrder, isa: Isa, threads: usize) -> Self {
        let image = Im2col::new(spec);
        let product = MatMulSpec::contiguous(spec.data_type, &image.weights, &batched(spec.batch, image.columns));
        Self { swaps: true, unfold: unfold(&image, spec.batch), ..Self::matmul(&product, order, isa, threads) }
    }

    /// Its transpose, of an output and weights. The depth counts filters, and taps are summed last, in `f32`.
    pub fn conv_transpose(spec: &ConvSpec, order: &SummationOrder, isa: Isa, threads: usize) -> Self {
        let Im2col { weights, output, .. } = Im2col::new(spec);
        let output = batched(spec.batch, output);
        let product = MatMulSpec::contiguous(spec.data_type, &weights, &output).with_left_transposed();
        let bytes = spec.batch * spec.channels * spec.spatial.iter().product::<usize>() * size_of::<f32>();
        let fold = Some((Fold::new(DataType::F32, &spec.spatial, &spec.window, threads), bytes));
        Self { swaps: true, fold, ..Self::matmul(&product, order, isa, threads) }
    }

    /// The gradient of its weights, of an input and an output. The depth counts positions within images.
    pub fn conv_weights(spec: &ConvSpec, order: &SummationOrder, isa: Isa, threads: usize) -> Self {
        let image = Im2col::new(spec);
        let strides = [image.output, image.columns].map(|shape| shape.iter().product());
        let split_k = SplitK::new(&image.weight_gradient(), strides, order, isa, threads);
        Self { data_type: spec.data_type, split_k, swaps: true, unfold: unfold(&image, spec.batch), fold: None }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_parts().into_iter().map(bytes_for::<u8>).sum::<usize>() + self.split_k.scratch_bytes()
    }

    /// The bytes for unfolding, for folding's result and for its scratch.
    fn scratch_parts(&self) -> [usize; 3] {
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
        let [unfolded, folded, folding] = self.scratch_parts().map(|bytes| take::<u8>(&mut scratch, bytes));
        let mut factors = operands;
        if let Some((unfold, _)) = &self.unfold {
            unfold.run(pool, operands[0], &[0; 4][..self.data_type.size()], unfolded);
            factors[0] = unfolded;
        }
        if self.swaps {
            factors.reverse();
        }
        let mut sums = bytemuck::cast_slice(self.split_k.run(pool, factors, scratch, rounding));
        if let Some((fold, _)) = &self.fold {
            fold.run(pool, sums, folded, folding);
            sums = folded;
        }
        match self.data_type {
            DataType::F16 => rounding.narrow(sums, result),
            DataType::BF16 => narrow::<bf16>(elements(sums), result),
            _ => result.copy_from_slice(sums),
        }
    }
}
