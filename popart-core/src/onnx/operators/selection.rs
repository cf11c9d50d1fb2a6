//! Ops whose results' sizes depend on data.

use super::prelude::*;

operators! {
    NonZero 9 (x) => nonzero_by_axis(x);
    Compress 9 (x, condition) [axis: Option<i64>] => {
        ensure!(condition.data_type() == DataType::Bool, "expected bools, but found {}", condition.info());
        Take::new().axis(axis).apply((x, positions_of(condition)))
    };
    Unique 11 (x) [axis: Option<i64>, sorted: bool = true] => {
        let (x, axis) = along_or_flat(x, axis);
        let (values, firsts, inverse, counts) = UniqueAll::new().axis(axis as i64).apply(x);
        if sorted { [values, firsts, inverse, counts] } else { as_they_come([values, firsts, inverse, counts], axis) }
    };
}

/// The results of `unique_all`, in the order in which the values first come.
fn as_they_come([values, firsts, inverse, counts]: [Tensor; 4], axis: usize) -> [Tensor; 4] {
    let (order, pick) = (argsort(firsts), |x, indices| take_axis(x, indices, 0, false));
    [take_axis(values, order, axis, false), pick(firsts, order), pick(argsort(order), inverse), pick(counts, order)]
}
