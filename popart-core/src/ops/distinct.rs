//! The distinct elements or slices of a tensor.

use popart_kernels::distinct;

use super::compaction::compacted;
use super::prelude::*;
use crate::types::Result;

/// The distinct elements, in rising order. All NaNs count as one, which comes last.
#[custom_op(signature = (x: T[..]) -> T[..], inline)]
pub struct Unique {
    /// The axis whose slices are compared, in lexicographic order. `None` takes all the elements as a vector.
    axis: Option<i64>,
}

impl Expand for Unique {
    fn expand(&self, x: Tensor) -> Tensor {
        UniqueAll { axis: self.axis }.expand(x).0
    }
}

/// As [`unique()`], and also where each value comes first, which value each element is, and how often each comes.
///
/// With no axis, the third has the shape of `x`.
#[custom_op(signature = (x: T[..]) -> (T[..], i64[_], i64[..], i64[_]), inline)]
pub struct UniqueAll {
    /// The axis whose slices are compared, in lexicographic order. `None` takes all the elements as a vector.
    axis: Option<i64>,
}

impl Expand for UniqueAll {
    fn expand(&self, x: Tensor) -> Self::Outputs {
        let (whole, (x, axis)) = (x.typed(None), along_or_flat(x.typed(None), self.axis));
        let slices = swapped(collapse_around(x, axis), 0, 1);
        let rows = reshape_axes(slices, 1, 2, &[slices.dim(1) * slices.dim(2)]);
        let data_type = match x.data_type() {
            DataType::F64 | DataType::U64 => x.data_type(),
            other if other.is_integer() || other == DataType::Bool => DataType::I64,
            _ => DataType::F32,
        };
        let (groups, firsts, counts, _) = GroupRows.apply(converted(rows, data_type));
        let groups = if self.axis.is_none() { reshaped(groups, &whole.dims()) } else { groups };
        (take_axis(x, firsts, axis, false), firsts, groups, counts)
    }
}

/// Numbers the distinct rows in lexicographic order. Gives each row's number, and where and how often each comes.
#[custom_op(signature = (rows: T[n, _]) -> (i64[n], i64[..=n], i64[..=n], i64[]), no_grad)]
struct GroupRows;

impl Expand for GroupRows {
    fn expand(&self, rows: Tensor) -> Self::Outputs {
        let (length, pick) = (rows.dim(0), |x, indices| take_axis(x, indices, 0, false));
        // Stable sorts by each column, from the last to the first, order the rows lexicographically.
        let mut columns = (0..rows.dim(1)).rev().map(|column| reshaped(sliced(rows, 1, column, 1), &[length]));
        let by_last = columns.next().map_or_else(|| iota(DataType::I64, length, 0), argsort);
        let order = columns.fold(by_last, |order, column| pick(order, argsort(pick(column, order))));

        let (ordered, pairs) = (pick(rows, order), length.saturating_sub(1));
        let [earlier, later] = [0, length - pairs].map(|start| sliced(ordered, 0, start, pairs));
        let differences = converted(not_equal(earlier, later) & !(isnan(earlier) & isnan(later)), DataType::I64);
        let differs = greater(squeezed(summed(differences, &[1]), &[1]), 0);
        let first = filled(&TensorInfo::new(DataType::Bool, [length - pairs]), 1.0);
        let is_first = concatenate(&[first, differs], 0);
        let numbers = scanned(converted(is_first, DataType::I64), Reduction::Sum, 0) - 1;
        let counts = scatter_elements(zeros_like(numbers), numbers, ones_like(numbers), 0, Some(Reduction::Sum));
        let (firsts, found) = compacted(order, is_first);
        (scatter_elements(numbers, order, numbers, 0, None), firsts, counts, found)
    }
}

fn kernel(data_type: DataType, shape: &[usize]) -> distinct::Distinct {
    distinct::Distinct { data_type, shape: [shape[0], shape[1]] }
}

impl Compute for GroupRows {
    fn scratch(&self, rows: TensorInfo) -> Scratch {
        Scratch::new().shared::<u8>(kernel(rows.data_type(), rows.shape()).scratch_bytes())
    }

    fn compute(
        &self,
        rows: Operand<'_>,
        (mut groups, mut firsts, mut counts, mut found): (
            OperandMut<'_>,
            OperandMut<'_>,
            OperandMut<'_>,
            OperandMut<'_>,
        ),
    ) -> Result<()> {
        let (results, scratch) =
            ([groups.unzeroed(), firsts.unzeroed(), counts.unzeroed()], rows.threads().for_kernel().1);
        found.as_slice_mut()?[0] = kernel(rows.data_type(), rows.shape()).run(rows.bytes(), results, scratch) as i64;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::GroupRows;
    use crate::op_check::{OpCheck, noise};

    #[test]
    fn the_kernel_agrees_with_the_expansion() {
        // The larger ones make the hash table grow.
        for (shape, range) in
            [([0, 1], 2.0), ([5, 0], 2.0), ([40, 1], 3.0), ([60, 3], 1.0), ([9000, 1], 4e3), ([900, 2], 20.0)]
        {
            let rows = noise(&shape, -range..range).round();
            OpCheck::new(GroupRows).run(rows.mapv(|x| x as i64)).unwrap();
            OpCheck::new(GroupRows).run(rows.mapv(|x| if x == 1.0 { f32::NAN } else { x })).unwrap();
        }
    }
}
