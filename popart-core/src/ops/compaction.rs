//! Ops that keep some of the elements, so that their results' lengths depend on the data.
//!
//! Each marks what to keep, and [`TruePositions`] finds the one length.

use popart_kernels::compaction;

use super::prelude::*;
use crate::trace::Infer;
use crate::types::Result;

/// Stream compaction. The host does in one pass what the expansion does with a scan and a scatter.
#[custom_op(no_grad, signature = (mask: bool[n]) -> (i64[..=n], i64[]))]
struct TruePositions;

/// The positions, in row-major order, at which a tensor of `bool` is true.
#[track_caller]
pub(crate) fn positions_of(mask: Tensor) -> Tensor {
    true_positions(reshaped(mask, &[mask.info().elements()])).0
}

impl Expand for TruePositions {
    fn expand(&self, mask: Tensor) -> (Tensor, Tensor) {
        compacted(iota(DataType::I64, mask.dim(0), 0), mask)
    }
}

/// The elements of a vector that a mask marks, followed by zeros, and how many they are.
pub(super) fn compacted(x: Tensor, mask: Tensor) -> (Tensor, Tensor) {
    let (length, ones) = (mask.dim(0), converted(mask, DataType::I64));
    // All that isn't marked goes to one spare place at the end.
    let targets = select(mask, scanned(ones, Reduction::Sum, 0) - 1, length);
    let places = scatter_elements(filled(&x.info().with_shape([length + 1]), 0.0), targets, x, 0, None);
    (sliced(places, 0, 0, length), reshaped(summed(ones, &[0]), &[]))
}

impl Compute for TruePositions {
    fn compute(&self, mask: Operand<'_>, (mut places, mut count): (OperandMut<'_>, OperandMut<'_>)) -> Result<()> {
        let pool = mask.threads().for_kernel().0;
        count.as_slice_mut()?[0] = compaction::true_positions(pool, mask.bytes(), places.unzeroed()) as i64;
        Ok(())
    }
}

/// Where the elements that aren't zero lie, in row-major order, as `[count, rank]`. NumPy calls it `argwhere`.
#[custom_op(signature = (x) -> i64[_, _], inline, no_grad)]
pub struct Nonzero;

impl Expand for Nonzero {
    fn expand(&self, x: Tensor) -> Tensor {
        swapped(nonzero_by_axis(x.typed(None)), 0, 1)
    }
}

/// The transpose of [`nonzero()`].
pub(crate) fn nonzero_by_axis(x: Tensor) -> Tensor {
    coordinates(positions_of(converted(x, DataType::Bool)), &x.dims())
}

/// A column of indices for each of some row-major positions in a shape: NumPy's `unravel_index`.
pub(crate) fn coordinates(positions: Tensor, shape: &[usize]) -> Tensor {
    match shape.len() {
        rank @ ..2 => sliced(reshape_axes(positions, 0, 0, &[1]), 0, 0, rank),
        _ => Unravel { shape: shape.into() }.apply(positions),
    }
}

#[custom_op(no_grad, signature = (positions: i64[n]) -> i64[_, n])]
struct Unravel {
    shape: Vec<usize>,
}

impl Infer for Unravel {
    fn infer(&self, positions: TensorInfo) -> Result<TensorInfo> {
        Ok(positions.with_shape([self.shape.len(), positions.elements()]))
    }
}

impl Expand for Unravel {
    fn expand(&self, positions: Tensor) -> Tensor {
        let column = |element: &dyn Fn(usize) -> usize| {
            constant_from_fn(TensorInfo::new(DataType::I64, [self.shape.len(), 1]), |axis| element(axis) as f64)
        };
        positions / column(&|axis| self.shape[axis + 1..].iter().product()) % column(&|axis| self.shape[axis])
    }
}

impl Compute for Unravel {
    fn compute(&self, positions: Operand<'_>, mut indices: OperandMut<'_>) -> Result<()> {
        compaction::unravel(positions.threads().for_kernel().0, positions.as_slice()?, &self.shape, indices.unzeroed());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array1;

    use super::{TruePositions, Unravel};
    use crate::op_check::{OpCheck, noise};

    #[test]
    fn the_kernels_agree_with_the_expansions() {
        OpCheck::new(TruePositions).run_generated().unwrap();
        for share in [1e-4, 0.5, 1.0] {
            OpCheck::new(TruePositions).run(noise(&[70_003], 0.0..1.0).mapv(|x| x < share)).unwrap();
        }
        for shape in [vec![7, 1, 49, 15], vec![3 << 20, (1 << 27) - 1]] {
            let last = shape.iter().product::<usize>() as i64 - 1;
            let positions = Array1::from_iter((0..5145).flat_map(|at| [at, last - at]));
            OpCheck::new(Unravel { shape }).run(positions).unwrap();
        }
    }
}
