//! Ops that keep some of the elements, so that their results' lengths depend on the data.
//!
//! Each marks what to keep, and [`TruePositions`] finds the one length.

use super::prelude::*;
use crate::host::{Compute, Operand, OperandMut};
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
        let (places, mut found) = (places.as_slice_mut::<i64>()?, 0);
        // A branch would be mispredicted, so each position is written, and stays only if it is marked.
        for (position, &is_marked) in (0..).zip(mask.as_slice::<bool>()?) {
            places[found] = position;
            found += usize::from(is_marked);
        }
        count.as_slice_mut()?[0] = found as i64;
        Ok(())
    }
}

/// Where the elements that aren't zero lie, in row-major order, as `[count, rank]`. NumPy calls it `argwhere`.
#[custom_op(signature = (x) -> i64[_, _], inline, no_grad)]
pub struct Nonzero;

impl Expand for Nonzero {
    fn expand(&self, x: Tensor) -> Tensor {
        let x = x.typed(None);
        coordinates(positions_of(converted(x, DataType::Bool)), &x.dims())
    }
}

/// A row of indices for each of some row-major positions in a shape: NumPy's `unravel_index`.
pub(crate) fn coordinates(positions: Tensor, shape: &[usize]) -> Tensor {
    let column = reshape_axes(positions, 1, 0, &[1]);
    if shape.len() < 2 {
        return sliced(column, 1, 0, shape.len());
    }
    let row = |element: &dyn Fn(usize) -> usize| {
        constant_from_fn(TensorInfo::new(DataType::I64, [shape.len()]), |axis| element(axis) as f64)
    };
    column / row(&|axis| shape[axis + 1..].iter().product()) % row(&|axis| shape[axis])
}

/// The distinct elements, in rising order. All NaNs count as one, which comes last.
#[custom_op(signature = (x: T[..]) -> T[..], inline)]
pub struct Unique {
    /// The axis whose slices are compared, in lexicographic order. `None` takes all the elements as a vector.
    axis: Option<i64>,
}

impl Expand for Unique {
    fn expand(&self, x: Tensor) -> Tensor {
        Groups::new(x, self.axis).values()
    }
}

/// As [`unique()`], and also where each value comes first, which value each element is, and how often each comes.
///
/// With no axis, the third has the shape of `x`. What isn't used costs nothing.
#[custom_op(signature = (x: T[..]) -> (T[..], i64[_], i64[..], i64[_]), inline)]
pub struct UniqueAll {
    /// The axis whose slices are compared, in lexicographic order. `None` takes all the elements as a vector.
    axis: Option<i64>,
}

impl Expand for UniqueAll {
    fn expand(&self, x: Tensor) -> Self::Outputs {
        let groups @ Groups { order, is_first, starts, firsts, .. } = Groups::new(x, self.axis);
        let numbers = scanned(converted(is_first, DataType::I64), Reduction::Sum, 0) - 1;
        let inverse = scatter_elements(numbers, order, numbers, 0, None);
        let inverse = if self.axis.is_none() { reshaped(inverse, &x.typed(None).dims()) } else { inverse };
        (groups.values(), firsts, inverse, shifted(starts, 0, -1, order.dim(0) as f64) - starts)
    }
}

/// The slices of a tensor along an axis, sorted so that equal ones are neighbours.
#[derive(Clone, Copy)]
struct Groups {
    x: Tensor,
    axis: usize,
    order: Tensor,
    /// Whether each place in the order starts a group.
    is_first: Tensor,
    /// The places that do.
    starts: Tensor,
    /// The slices that are there.
    firsts: Tensor,
}

impl Groups {
    fn new(x: Tensor, axis: Option<i64>) -> Self {
        let (x, axis) = along_or_flat(x.typed(None), axis);
        let slices = swapped(collapse_around(x, axis), 0, 1);
        let (length, width) = (slices.dim(0), slices.dim(1) * slices.dim(2));
        let (rows, pick) = (reshaped(slices, &[length, width]), |x, indices| take_axis(x, indices, 0, false));
        // Stable sorts by each column, from the last to the first, order the rows lexicographically.
        let mut columns = (0..width).rev().map(|column| reshaped(sliced(rows, 1, column, 1), &[length]));
        let by_last = columns.next().map_or_else(|| iota(DataType::I64, length, 0), argsort);
        let order = columns.fold(by_last, |order, column| pick(order, argsort(pick(column, order))));

        let (ordered, pairs) = (pick(rows, order), length.saturating_sub(1));
        let [earlier, later] = [0, length - pairs].map(|start| sliced(ordered, 0, start, pairs));
        let differs = not_equal(earlier, later) & !(isnan(earlier) & isnan(later));
        let first = filled(&TensorInfo::new(DataType::Bool, [length - pairs]), 1.0);
        let is_first = concatenate(&[first, Any::new().axis(1).apply(differs)], 0);
        let starts = positions_of(is_first);
        Self { x, axis, order, is_first, starts, firsts: pick(order, starts) }
    }

    fn values(self) -> Tensor {
        take_axis(self.x, self.firsts, self.axis, false)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_loop_agrees_with_the_expansion() {
        crate::op_check::OpCheck::new(super::TruePositions).run_generated().unwrap();
    }
}
