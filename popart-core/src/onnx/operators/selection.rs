//! Ops whose results' sizes depend on data. The device marks what to keep, and the host reads only how many that is.

use popart_macros::custom_op;

use super::prelude::*;
use crate::host::{Compute, Operand, OperandMut};
use crate::trace::Expand;

operators! {
    NonZero 9 (x) => {
        let (shape, places) = (x.dims(), nonzero_positions(converted(x, DataType::Bool))?);
        let strides: Vec<_> = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as i64).collect();
        let shape: Vec<_> = shape.iter().map(|&length| length as i64).collect();
        let column = |values: &[i64]| integers(values).map(|values| reshaped(values, &[shape.len(), 1]));
        places / column(&strides)? % column(&shape)?
    };
    Compress 9 (x, condition) [axis: Option<i64>] => Take::new().axis(axis).apply((x, nonzero_positions(condition)?));
    Unique 11 (x) [axis: Option<i64>, sorted: bool = true] => unique(x, axis, sorted)?;
}

/// The positions, in row-major order, at which a mask is true.
pub fn nonzero_positions(mask: Tensor) -> Result<Tensor> {
    ensure!(mask.data_type() == DataType::Bool, "expected bools, but found {}", mask.info());
    Ok(true_positions(reshaped(mask, &[mask.info().elements()])).0)
}

/// Stream compaction. The host does in one pass what the expansion does with a scan and a scatter.
#[custom_op(no_grad, signature = (mask: bool[n]) -> (i64[..=n], i64[]))]
struct TruePositions;

impl Expand for TruePositions {
    fn expand(&self, mask: Tensor) -> (Tensor, Tensor) {
        let (length, ones) = (mask.dim(0), converted(mask, DataType::I64));
        // All that isn't marked goes to one spare place at the end.
        let targets = select(mask, scanned(ones, Reduction::Sum, 0) - 1, length);
        let places = filled(&TensorInfo::new(DataType::I64, [length + 1]), 0.0);
        let places = scatter_elements(places, targets, iota(DataType::I64, length, 0), 0, None);
        (sliced(places, 0, 0, length), reshaped(summed(ones, &[0]), &[]))
    }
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

/// The distinct slices, where each comes first, which of them each slice is, and how often each comes.
fn unique(x: Tensor, axis: Option<i64>, is_sorted: bool) -> Result<[Tensor; 4]> {
    let (x, axis) = along_or_flat(x, axis);
    let slices = swapped(collapse_around(x, axis), 0, 1);
    let (length, width) = (slices.dim(0), slices.dim(1) * slices.dim(2));
    let (rows, pick) = (reshaped(slices, &[length, width]), |x, indices| take_axis(x, indices, 0, false));
    // Stable sorts by each column, from the last to the first, order the rows lexicographically.
    let by_column = |order, column| pick(order, argsort(pick(reshaped(sliced(rows, 1, column, 1), &[length]), order)));
    let order = (0..width).rev().fold(iota(DataType::I64, length, 0), by_column);
    let (ordered, earlier) = (pick(rows, order), pick(rows, shifted(order, 0, 1, 0.0)));
    let differs = not_equal(ordered, earlier) & !(isnan(ordered) & isnan(earlier));
    let is_new = reshaped(reduced(differs, Reduction::Max, &[1]), &[length]) | equal(iota(DataType::I64, length, 0), 0);
    let starts = nonzero_positions(is_new)?;
    let (firsts, counts) = (pick(order, starts), shifted(starts, 0, -1, length as f64) - starts);
    let groups = pick(scanned(converted(is_new, DataType::I64), Reduction::Sum, 0) - 1, argsort(order));
    let ranking = if is_sorted { iota(DataType::I64, starts.dim(0), 0) } else { argsort(firsts) };
    let firsts = pick(firsts, ranking);
    Ok([take_axis(x, firsts, axis, false), firsts, pick(argsort(ranking), groups), pick(counts, ranking)])
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_loop_agrees_with_the_expansion() {
        crate::op_check::OpCheck::new(super::TruePositions).run_generated().unwrap();
    }
}
