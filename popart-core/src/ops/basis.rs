//! What expansions and gradients are written with: primitives by short names, which record nothing that does nothing.
//!
//! An op's shape rule has checked their arguments already, and axes count from the front.

use crate::ir::Tensor;
use crate::primitives::{Function, PadAxis, Primitive, Real, Reduction, Scan, SliceAxis};
pub use crate::trace::asserted;
use crate::trace::{constant, fail, or_fail, primitive};
use crate::types::{DataType, Dims, Error, TensorData, TensorInfo};

/// The axis of `x` that `axis` names. A negative one counts from the end.
pub fn resolve_axis(x: Tensor, axis: i64) -> usize {
    let rank = x.rank() as i64;
    if !(-rank..rank).contains(&axis) {
        fail(Error::new(format!("axis {axis} is out of range for {}, which has rank {rank}", x.info())));
    }
    axis.rem_euclid(rank.max(1)) as usize
}

/// The axes of `x` that a list names, rising. No list names them all.
pub fn resolve_axes(x: Tensor, axes: Option<&[i64]>) -> Dims {
    let Some(axes) = axes else { return (0..x.rank()).collect() };
    let mut axes: Dims = axes.iter().map(|&axis| resolve_axis(x, axis)).collect();
    axes.sort_unstable();
    axes
}

/// A function of each element.
pub fn map<const N: usize>(function: Function, operands: [Tensor; N]) -> Tensor {
    primitive(Primitive::Map(function), &operands)
}

/// `x` with another element type.
pub fn converted(x: Tensor, data_type: DataType) -> Tensor {
    let x = x.typed(Some(data_type));
    if x.data_type() == data_type { x } else { map(Function::Cast(data_type), [x]) }
}

/// `x` as `f32` if it is a narrower float, for steps that would overflow or lose too much in that.
pub fn widened(x: Tensor) -> Tensor {
    if x.data_type().is_half() { converted(x, DataType::F32) } else { x }
}

/// An operand of a product, in the type that it is multiplied in. A device that multiplies 8-bit floats finds this cast.
pub fn factor(x: Tensor) -> Tensor {
    if super::rules::is_8_bit_float(x.data_type()) { converted(x, DataType::F16) } else { x }
}

/// A function of [`widened`] `x`, rounded once to the type of `x`.
pub fn in_full_precision(x: Tensor, function: impl FnOnce(Tensor) -> Tensor) -> Tensor {
    converted(function(widened(x)), x.data_type())
}

/// A tensor with no axes that holds the nearest value to `value`.
pub fn scalar(data_type: DataType, value: f64) -> Tensor {
    if data_type.is_number() || data_type == DataType::Bool {
        constant_from_fn(TensorInfo::new(data_type, []), |_| value)
    } else {
        converted(scalar(DataType::F32, value), data_type)
    }
}

/// A tensor whose elements are all `value`.
pub fn filled(info: &TensorInfo, value: f64) -> Tensor {
    broadcasted(scalar(info.data_type(), value), info.shape())
}

/// A constant whose element number `i` is the nearest to `element(i)`.
pub fn constant_from_fn(info: TensorInfo, element: impl FnMut(usize) -> f64) -> Tensor {
    or_fail(TensorData::from_fn(info, element)).map_or_else(crate::ir::Slot::missing, constant)
}

/// `0, 1, 2…` up to `length`, followed by `trailing` axes of length 1.
pub fn iota(data_type: DataType, length: usize, trailing: usize) -> Tensor {
    let shape: Dims = std::iter::once(length).chain(std::iter::repeat_n(1, trailing)).collect();
    constant_from_fn(TensorInfo::new(data_type, shape), |index| index as f64)
}

/// The same elements in another shape.
#[track_caller]
pub fn reshaped(x: Tensor, shape: &[usize]) -> Tensor {
    if *x.dims() == *shape { x } else { primitive(Primitive::Reshape(shape.into()), &[x]) }
}

/// `x` with `lengths` in place of the `count` axes from `axis` on.
pub fn reshape_axes(x: Tensor, axis: usize, count: usize, lengths: &[usize]) -> Tensor {
    let shape = x.dims();
    reshaped(x, &[&shape[..axis], lengths, &shape[axis + count..]].concat())
}

/// `x` without some axes of length 1.
pub fn squeezed(x: Tensor, axes: &[usize]) -> Tensor {
    let kept = x.dims().into_iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
    reshaped(x, &kept.map(|(_, length)| length).collect::<Dims>())
}

/// `x` as three axes: those before `axis` together, `axis`, and those after it together.
#[track_caller]
pub fn collapse_around(x: Tensor, axis: usize) -> Tensor {
    let shape = x.dims();
    reshaped(x, &[shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()])
}

/// `x` broadcast to a shape.
#[track_caller]
pub fn broadcasted(x: Tensor, shape: &[usize]) -> Tensor {
    if *x.dims() == *shape { x } else { primitive(Primitive::Broadcast(shape.into()), &[x]) }
}

/// `x` with its axes in this order.
pub fn permuted(x: Tensor, order: &[usize]) -> Tensor {
    if order.is_sorted() { x } else { primitive(Primitive::Transpose(order.into()), &[x]) }
}

/// The order that undoes `order`.
pub fn invert_order(order: &[usize]) -> Dims {
    let mut inverse: Dims = (0..order.len()).collect();
    inverse.sort_unstable_by_key(|&axis| order[axis]);
    inverse
}

/// `x` with two axes exchanged.
pub fn swapped(x: Tensor, first: usize, second: usize) -> Tensor {
    let mut order: Dims = (0..x.rank()).collect();
    order.swap(first, second);
    permuted(x, &order)
}

/// What `take(axis, length)` says of each axis. It gives `None` for a whole one.
#[track_caller]
pub fn strided_slice(x: Tensor, take: impl Fn(usize, usize) -> Option<SliceAxis>) -> Tensor {
    let whole = |length| SliceAxis::contiguous(0, length);
    let shape = x.dims();
    let axes = shape.iter().enumerate().map(|(axis, &length)| take(axis, length).unwrap_or(whole(length)));
    let axes: smallvec::SmallVec<_> = axes.collect();
    if axes.iter().copied().eq(shape.into_iter().map(whole)) { x } else { primitive(Primitive::Slice(axes), &[x]) }
}

/// `length` neighbours along an axis.
pub fn sliced(x: Tensor, axis: usize, start: usize, length: usize) -> Tensor {
    strided_slice(x, |other, _| (other == axis).then_some(SliceAxis::contiguous(start, length)))
}

/// `x` backwards along some axes.
pub fn flipped(x: Tensor, axes: &[usize]) -> Tensor {
    strided_slice(x, |axis, length| {
        (axes.contains(&axis) && length > 1).then(|| SliceAxis { start: length - 1, length, step: -1 })
    })
}

/// `x` with `value` put where `pad(axis)` says.
pub fn padded(x: Tensor, value: Tensor, pad: impl Fn(usize) -> PadAxis) -> Tensor {
    let axes: smallvec::SmallVec<[PadAxis; 4]> = (0..x.rank()).map(pad).collect();
    if axes.iter().all(|axis| *axis == PadAxis::default()) { x } else { primitive(Primitive::Pad(axes), &[x, value]) }
}

/// `x` moved `distance` places towards the end of an axis, or towards its start if that is negative, with `value` in
/// the places that are left.
pub fn shifted(x: Tensor, axis: usize, distance: isize, value: f64) -> Tensor {
    let length = x.dims()[axis];
    let gap = distance.unsigned_abs().min(length);
    let (before, after) = if distance < 0 { (0, gap) } else { (gap, 0) };
    let pad = |other| if other == axis { PadAxis { before, after, between: 0 } } else { PadAxis::default() };
    padded(sliced(x, axis, after, length - gap), scalar(x.data_type(), value), pad)
}

/// Tensors joined along an axis.
pub fn concatenate(parts: &[Tensor], axis: usize) -> Tensor {
    if let [only] = parts { *only } else { primitive(Primitive::Concat { axis }, parts) }
}

/// The elements combined along some axes, which rise, and which stay with length 1.
pub fn reduced(x: Tensor, reduction: Reduction, axes: &[usize]) -> Tensor {
    let shape = x.dims();
    let axes: Dims = axes.iter().copied().filter(|&axis| shape[axis] != 1).collect();
    if axes.is_empty() { x } else { primitive(Primitive::Reduce { reduction, axes }, &[x]) }
}

/// The sum along some axes, as [`reduced`] gives it.
pub fn summed(x: Tensor, axes: &[usize]) -> Tensor {
    reduced(x, Reduction::Sum, axes)
}

/// How many elements a reduction along these axes combines.
pub fn count(x: Tensor, axes: &[usize]) -> usize {
    let shape = x.dims();
    axes.iter().map(|&axis| shape[axis]).product()
}

/// The mean of floats along some axes, as [`reduced`] gives it.
pub fn averaged(x: Tensor, axes: &[usize]) -> Tensor {
    in_full_precision(x, |x| summed(x, axes) / count(x, axes))
}

/// Each element combined with those before it along an axis.
pub fn scanned(x: Tensor, scan: impl Into<Scan>, axis: usize) -> Tensor {
    primitive(Primitive::Scan { scan: scan.into(), axis }, &[x])
}

/// Rows of `[outer, rows, inner]`, by `indices` that broadcast to `[outer, count, inner]`. With `wrap`, negative ones count
/// from the end.
#[track_caller]
pub fn gather_rows(table: Tensor, indices: Tensor, wrap: bool) -> Tensor {
    primitive(Primitive::Gather { wrap }, &[table, indices])
}

/// For each of `indices`, the element of `x` that has that position along `axis`, and the index's own along the others.
pub fn gather_elements(x: Tensor, indices: Tensor, axis: usize, wrap: bool) -> Tensor {
    reshaped(gather_rows(collapse_around(x, axis), collapse_around(indices, axis), wrap), &indices.dims())
}

/// `x` with `values` combined into what [`gather_elements`] would take, or replacing it if there is no reduction.
pub fn scatter_elements(x: Tensor, indices: Tensor, values: Tensor, axis: usize, combine: Option<Reduction>) -> Tensor {
    let operands = [x, indices, values].map(|operand| collapse_around(operand, axis));
    reshaped(primitive(Primitive::Scatter { wrap: true, reduction: combine }, &operands), &x.dims())
}

/// `x` and the axis that is named, or with none named, all its elements as a vector and the axis of that.
pub fn along_or_flat(x: Tensor, axis: Option<i64>) -> (Tensor, usize) {
    match axis {
        Some(axis) => (x, resolve_axis(x, axis)),
        None => (reshaped(x, &[x.info().elements()]), 0),
    }
}

/// `x` with an axis replaced by those of `indices`, each of which names a position along it.
pub fn take_axis(x: Tensor, indices: Tensor, axis: usize, wrap: bool) -> Tensor {
    let (shape, list) = (x.dims(), reshaped(indices, &[1, indices.info().elements(), 1]));
    let rows = gather_rows(collapse_around(x, axis), list, wrap);
    reshaped(rows, &[&shape[..axis], &indices.dims(), &shape[axis + 1..]].concat())
}

/// As [`scalar`], but it is an error if a type of integers doesn't hold `value`.
pub fn exact_scalar(data_type: DataType, value: f64) -> Tensor {
    if data_type.is_integer() { Tensor::from(value).typed(Some(data_type)) } else { scalar(data_type, value) }
}

/// `x` with a mean square of 1 over its axes from `axis` on, and with `centre` also a mean of 0.
pub fn normalized(x: Tensor, axis: usize, epsilon: f64, centre: bool) -> Tensor {
    let lines = reshape_axes(x, axis, x.rank() - axis, &[x.dims()[axis..].iter().product()]);
    reshaped(primitive(Primitive::Normalize { epsilon: Real::new(epsilon), centre }, &[lines]), &x.dims())
}

/// What the `reduction` attribute of a scatter or a collective calls each reduction.
const REDUCTIONS: [(&str, Reduction); 4] =
    [("sum", Reduction::Sum), ("prod", Reduction::Product), ("max", Reduction::Max), ("min", Reduction::Min)];

/// The reduction that such an attribute names.
pub fn parse_reduction(name: &str) -> Option<Reduction> {
    REDUCTIONS.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
}

/// The attribute that names a reduction, or `"none"`.
pub fn reduction_name(reduction: Option<Reduction>) -> &'static str {
    REDUCTIONS.iter().find(|entry| Some(entry.1) == reduction).map_or("none", |entry| entry.0)
}

/// As `ensure!`, in graph code that gives a tensor: the error becomes the graph's.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return fail(Error::new(format_args!($($message)*)));
        }
    };
}

pub(super) use require;
