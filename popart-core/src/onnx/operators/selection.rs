//! Ops whose results' sizes depend on data. The device marks what to keep, and the host reads only how many that is.

use super::prelude::*;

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
    let length = mask.info().elements();
    let mask = reshaped(mask, &[length]);
    let ones = converted(mask, DataType::I64);
    let count = natural(summed(ones, &[0]).value()?.to_i64s()?[0])?;
    // All that isn't marked goes to one spare place at the end.
    let targets = select(mask, scanned(ones, Reduction::Sum, 0) - 1, count);
    let places = filled(&TensorInfo::new(DataType::I64, [count + 1]), 0.0);
    Ok(sliced(scatter_elements(places, targets, iota(DataType::I64, length, 0), 0, None), 0, 0, count))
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
