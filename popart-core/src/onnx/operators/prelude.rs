//! What every file of ops uses.

pub(super) use super::table::{Quantized, Setting, natural, operators};
pub(super) use crate::ir::Tensor;
pub(super) use crate::onnx::body::Node;
pub(super) use crate::onnx::data_types::Code;
pub(super) use crate::ops::basis::*;
pub(super) use crate::ops::choices::choices;
pub(super) use crate::ops::*;
pub(super) use crate::primitives::{PadAxis, Primitive, Reduction};
pub(super) use crate::trace::{Op, constant, primitive};
pub(super) use crate::types::{DataType, Dims, Result, TensorData, TensorInfo, bail, ensure};

/// An attribute that has a number for each axis, if it is given.
pub(super) type List = Option<Vec<u32>>;

/// The shape of a tensor that must have this rank.
pub(super) fn lengths<const N: usize>(name: &str, x: Tensor) -> Result<[usize; N]> {
    let Some(&lengths) = x.dims().as_array() else { bail!("`{name}` is {}, but must have rank {N}", x.info()) };
    Ok(lengths)
}

/// Checks the shape of a tensor, if it is given.
pub(super) fn expect_shape(name: &str, x: Option<Tensor>, shape: &[usize]) -> Result<()> {
    let wrong = x.filter(|x| *x.dims() != *shape);
    wrong.map_or(Ok(()), |x| bail!("`{name}` is {}, but must have the shape {shape:?}", x.info()))
}

/// A tensor in a shape, which it must have the elements for.
pub(super) fn shaped(name: &str, x: Tensor, shape: &[usize]) -> Result<Tensor> {
    let fits = shape.iter().copied().try_fold(1, usize::checked_mul) == Some(x.info().elements());
    ensure!(fits, "`{name}` is {}, but must have the elements of {shape:?}", x.info());
    Ok(reshaped(x, shape))
}

/// `x` plus a term, if there is one.
pub(super) fn plus(x: Tensor, term: Option<Tensor>) -> Tensor {
    term.map_or(x, |term| x + term)
}

/// The shape of a tensor that must have at least this rank.
pub(super) fn at_least_rank(x: Tensor, rank: usize) -> Result<Dims> {
    ensure!(x.rank() >= rank, "{} must have rank {rank} or more", x.info());
    Ok(x.dims())
}

/// The positions of axes in the order given, or of all. None may come twice.
pub(super) fn distinct_axes(x: Tensor, axes: Option<&[i64]>) -> Result<Dims> {
    let Some(axes) = axes else { return Ok((0..x.rank()).collect()) };
    ensure!(axes.len() <= x.rank(), "there are {} axes for {}", axes.len(), x.info());
    let axes: Dims = axes.iter().map(|&axis| resolve_axis(x, axis)).collect();
    ensure!((1..axes.len()).all(|at| !axes[..at].contains(&axes[at])), "the axes {axes:?} repeat");
    Ok(axes)
}

/// A vector, shaped to broadcast along one axis of `x`.
pub(super) fn along(vector: Tensor, x: Tensor, axis: usize) -> Result<Tensor> {
    let (shape, length) = (at_least_rank(x, axis + 1)?, vector.info().elements());
    ensure!([1, shape[axis]].contains(&length), "{} doesn't fit axis {axis} of {}", vector.info(), x.info());
    Ok(reshaped(vector, &[&[length], &vec![1; shape.len() - axis - 1][..]].concat()))
}

/// `x` with another length along an axis, whose end is cut off or filled with `value`.
pub(super) fn fitted(x: Tensor, axis: usize, length: usize, value: f64) -> Tensor {
    let kept = x.dims()[axis].min(length);
    let rest = |other| PadAxis { after: if other == axis { length - kept } else { 0 }, ..PadAxis::default() };
    padded(sliced(x, axis, 0, kept), scalar(x.data_type(), value), rest)
}

/// A constant vector.
pub(super) fn integers(values: &[i64]) -> Result<Tensor> {
    TensorData::from_slice([values.len()], values).map(constant)
}

/// A function that needs floats, of a tensor that may hold integers.
pub(super) fn in_floats(x: Tensor, function: impl FnOnce(Tensor) -> Tensor) -> Tensor {
    let floats = if x.data_type().is_float() { widened(x) } else { converted(x, DataType::F64) };
    converted(function(floats), x.data_type())
}
