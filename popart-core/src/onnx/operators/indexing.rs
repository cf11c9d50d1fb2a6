//! Ops that read or replace the elements at some positions.

use super::prelude::*;

operators! {
    Gather 1 (x, indices) [axis: i64 = 0] => Take::new().axis(axis).apply((x, indices));
    GatherElements 11 (x, indices) [axis: i64 = 0] => Gather::new().axis(axis).apply((x, indices));
    GatherND 11 (x, indices) [batch_dims: usize = 0] => {
        let Places { table, rows, shape } = Places::new(x, indices, batch_dims)?;
        reshaped(gather_rows(table, rows, true), &shape)
    };
    Scatter 9 (x, indices, updates) [axis: i64 = 0] => Scatter::new().axis(axis).apply((x, indices, updates));
    ScatterElements 11 (x, indices, updates) [axis: i64 = 0, reduction: Combine = Combine::None] => {
        ensure!(indices.dims() == updates.dims(), "the indices are {}, but the updates {}", indices.info(), updates.info());
        reduction.scatter(x, updates, |x, updates, reduction| {
            Scatter::new().axis(axis).reduction(reduction_name(reduction)).apply((x, indices, updates))
        })
    };
    ScatterND 11 (x, indices, updates) [reduction: Combine = Combine::None] => {
        let Places { table, rows, shape } = Places::new(x, indices, 0)?;
        ensure!(*updates.dims() == *shape, "the updates are {}, but the indices need {shape:?}", updates.info());
        let updates = reshaped(updates, &[1, rows.dim(1), table.dim(2)]);
        let scatter = |table, updates, reduction| primitive(Primitive::Scatter { wrap: true, reduction }, &[table, rows, updates]);
        reshaped(reduction.scatter(table, updates, scatter), &x.dims())
    };
    TensorScatter 24 (cache, update, starts: Option<Tensor>) [axis: i64 = -2, mode: Writing = Writing::Linear] => {
        let (axis, shape) = (resolve_axis(cache, axis), at_least_rank(update, cache.rank())?);
        ensure!(axis > 0, "the axis can't be the batch's");
        ensure!(update.info() == cache.info().with_length(axis, shape[axis]), "{} doesn't fit {}", update.info(), cache.info());
        let offsets = iota(DataType::I64, shape[axis], shape.len() - axis - 1);
        let places = starts.map_or(Ok(offsets), |starts| along(starts, update, 0).map(|starts| starts + offsets))?;
        let places = if mode == Writing::Circular { places % cache.dims()[axis] } else { places };
        // One index serves all that lies behind the axis.
        let rows: Dims = (0..shape.len()).map(|other| if other <= axis { shape[other] } else { 1 }).collect();
        scatter_elements(cache, broadcasted(places, &rows), update, axis, None)
    };

    OneHot 9 (indices, depth: f64, values: Setting) [axis: i64 = -1] => on_and_off(indices, depth, values.0, axis, false)?;
    OneHot 11 (indices, depth: f64, values: Setting) [axis: i64 = -1] => on_and_off(indices, depth, values.0, axis, true)?;
    Trilu 14 (x, k: Option<i64>) [upper: bool = true] => {
        if upper { Triu::new().k(k.unwrap_or(0)).apply(x) } else { Tril::new().k(k.unwrap_or(0)).apply(x) }
    };
    ReverseSequence 10 (x, lengths) [batch_axis: usize = 1, time_axis: usize = 0] => {
        ensure!(matches!([batch_axis, time_axis], [0, 1] | [1, 0]), "the batch and time axes must be 0 and 1");
        let (shape, lengths) = (at_least_rank(x, 2)?, along(lengths, x, batch_axis)?);
        let lengths = lengths_within(lengths, shape[time_axis], "one of the lengths is negative, or beyond the input's");
        let offsets = iota(DataType::I64, shape[time_axis], shape.len() - time_axis - 1);
        let times = select(less(offsets, lengths), lengths - 1 - offsets, offsets);
        let members = iota(DataType::I64, shape[batch_axis], shape.len() - batch_axis - 1);
        let [first, second] = if time_axis == 0 { [times, members] } else { [members, times] };
        reshaped(take_axis(reshape_axes(x, 0, 2, &[shape[0] * shape[1]]), first * shape[1] + second, 0, false), &shape)
    };
}

choices!(Writing: Linear = "linear", Circular = "circular");
choices!(Combine: None = "none", Add = "add", Mul = "mul", Max = "max", Min = "min", Mean = "mean");

impl Combine {
    fn scatter(
        self,
        x: Tensor,
        updates: Tensor,
        scatter: impl Fn(Tensor, Tensor, Option<Reduction>) -> Tensor,
    ) -> Tensor {
        let is_bool = x.data_type() == DataType::Bool;
        let reduction = match self {
            Self::None => None,
            Self::Add if !is_bool => Some(Reduction::Sum),
            Self::Mul if !is_bool => Some(Reduction::Product),
            Self::Max | Self::Add => Some(Reduction::Max),
            Self::Min | Self::Mul => Some(Reduction::Min),
            Self::Mean => {
                let is_narrow_integer = x.data_type().is_integer() && x.data_type().size() < 8;
                let widen = |x| if is_narrow_integer { converted(x, DataType::I64) } else { widened(x) };
                let total = |x, updates| scatter(x, updates, Some(Reduction::Sum));
                let (first, updates) = (widen(x), widen(updates));
                let (sum, count) = (total(first, updates), total(ones_like(first), ones_like(updates)));
                let mean = if x.data_type().is_float() { sum / count } else { floor_divide(sum, count) };
                return converted(mean, x.data_type());
            }
        };
        scatter(x, updates, reduction)
    }
}

/// With `wrap`, a negative index counts from the end.
fn on_and_off(indices: Tensor, depth: f64, values: Tensor, axis: i64, wrap: bool) -> Result<Tensor> {
    ensure!(values.info().elements() == 2, "`values` is {}, but must be the off and the on value", values.info());
    let (depth, indices) = (natural(depth as i64)?, expand_dims(converted(indices, DataType::I64), axis));
    let classes = iota(DataType::I64, depth, indices.rank() - resolve_axis(indices, axis) - 1);
    let [off, on] = [0, 1].map(|at| sliced(reshaped(values, &[2]), 0, at, 1));
    Ok(select(equal(select(less(indices, 0) & wrap, indices + depth, indices), classes), on, off))
}

/// Tuples of indices, as rows of a table that the primitives can gather from or scatter to.
struct Places {
    table: Tensor,
    rows: Tensor,
    /// That of all that they name.
    shape: Vec<usize>,
}

impl Places {
    fn new(x: Tensor, indices: Tensor, batch_axes: usize) -> Result<Self> {
        let (shape, index_shape) = (x.dims(), at_least_rank(indices, batch_axes.saturating_add(1))?);
        let (lead, depth) = (&index_shape[..index_shape.len() - 1], indices.dim(-1));
        let fits = batch_axes + depth <= shape.len() && shape[..batch_axes] == lead[..batch_axes];
        ensure!(fits, "indices of {} don't fit {}", indices.info(), x.info());
        let (indexed, rest) = shape[batch_axes..].split_at(depth);
        let [batch, count, length, width] =
            [&lead[..batch_axes], &lead[batch_axes..], indexed, rest].map(|lengths| lengths.iter().product());
        let tuples = reshaped(indices, &[batch, count, depth]);
        // Looking an index up among the positions both wraps it and checks its range.
        let checked = |at, length| take_axis(iota(DataType::I64, length, 0), sliced(tuples, 2, at, 1), 0, true);
        let first = filled(&TensorInfo::new(DataType::I64, [batch, count, 1]), 0.0);
        let flat = || indexed.iter().enumerate().fold(first, |rows, (at, &length)| rows * length + checked(at, length));
        let rows = if depth == 1 { tuples } else { flat() };
        Ok(Self { table: reshaped(x, &[batch, length, width]), rows, shape: [lead, rest].concat() })
    }
}
