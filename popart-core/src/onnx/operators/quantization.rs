//! Linear quantisation, and the products of quantised tensors.

use super::casts::{Rounding, narrowed};
use super::prelude::*;
use super::windows::{AutoPad, Geometry, biased};
use crate::ops::quantization::{centred, dequantized, rounded};

operators! {
    QuantizeLinear 10 (x, scale: Setting, zero: Option<Setting>)
    [axis: i64 = 1, block_size: usize = 0, output_dtype: i64 = 0, precision: i64 = 0, saturate: bool = true] => {
        let to = zero.map_or(type_or(output_dtype, DataType::U8)?, |zero| zero.0.data_type());
        ensure!(type_or(output_dtype, to)? == to, "`output_dtype` isn't the zero point's type, {to}");
        let precision = type_or(precision, common_float(x.data_type(), scale.0.data_type()))?;
        with_parameters(x, scale.0, zero.map(|zero| zero.0), (axis, block_size), |x, scale, zero| {
            quantized(widened(converted(x, precision) / converted(scale, precision)), zero, to, saturate)
        })?
    };
    DequantizeLinear 10 (x: Quantized, scale: Quantized, zero: Option<Quantized>)
    [axis: i64 = 1, block_size: usize = 0, output_dtype: i64 = 0] => {
        let dequantized = |x, scale, zero| Ok(dequantized(x, scale, zero));
        let y = with_parameters(x.0, scale.0, zero.map(|zero| zero.0), (axis, block_size), dequantized)?;
        converted(y, type_or(output_dtype, scale.0.data_type())?)
    };
    DynamicQuantizeLinear 11 (x) => dynamically_quantized(x);

    MatMulInteger 10 (a, b: Quantized, a_zero: Option<Tensor>, b_zero: Option<Tensor>) => {
        integer_product((a, a_zero), (b.0, b_zero))?
    };
    QLinearMatMul 10 (a, a_scale: Setting, a_zero, b: Quantized, b_scale: Setting, b_zero, scale: Setting, zero) => {
        let (a_zero, b_zero) = (Some(a_zero), Some(b_zero));
        let product = match bytes(a).and(bytes(b.0)) {
            Ok(_) => integer_product((a, a_zero), (b.0, b_zero))?,
            Err(_) => matmul(centred(a, a_zero.map(per_row), DataType::F32), centred(b.0, b_zero, DataType::F32)),
        };
        requantized(product, [per_row(a_scale.0), b_scale.0, per_row(scale.0)], per_row(zero))?
    };
    ConvInteger 10 (x, w: Quantized, x_zero: Option<Tensor>, w_zero: Option<Tensor>) [
        auto_pad: AutoPad = AutoPad::NotSet, dilations: List, group: usize = 1,
        kernel_shape: List, pads: List, strides: List,
    ] => {
        let geometry = Geometry { auto_pad, dilations, kernel_shape, pads, strides };
        integer_convolution((x, x_zero), (w.0, w_zero), geometry, group)?
    };
    QLinearConv 10
    (x, x_scale: Setting, x_zero, w: Quantized, w_scale: Setting, w_zero, scale: Setting, zero, bias: Option<Tensor>) [
        auto_pad: AutoPad = AutoPad::NotSet, dilations: List, group: usize = 1,
        kernel_shape: List, pads: List, strides: List,
    ] => {
        let geometry = Geometry { auto_pad, dilations, kernel_shape, pads, strides };
        let y = biased(integer_convolution((x, Some(x_zero)), (w.0, Some(w_zero)), geometry, group)?, bias)?;
        requantized(y, [x_scale.0, along(w_scale.0, y, 1)?, scale.0], zero)?
    };
}

/// Bytes, and their zero point if they have one.
pub(super) type Codes = (Tensor, Option<Tensor>);

/// The type of this number, in which 0 means none.
fn type_or(code: i64, otherwise: DataType) -> Result<DataType> {
    if code == 0 { Ok(otherwise) } else { crate::onnx::data_types::from_code(code) }
}

fn common_float(a: DataType, b: DataType) -> DataType {
    if a == b && a.is_float() { a } else { DataType::F32 }
}

/// A function of `x`, a scale and a zero point. Those are for all of `x`, for each position along an axis, or for each block
/// along it, and are shaped to broadcast.
pub(super) fn with_parameters(
    x: Tensor,
    scale: Tensor,
    zero: Option<Tensor>,
    (axis, block_size): (i64, usize),
    function: impl FnOnce(Tensor, Tensor, Option<Tensor>) -> Result<Tensor>,
) -> Result<Tensor> {
    let is_single = |parameter: Tensor| parameter.info().elements() == 1;
    if block_size == 0 || [scale].into_iter().chain(zero).all(is_single) {
        let spread = |it| if is_single(it) { Ok(reshaped(it, &[])) } else { along(it, x, resolve_axis(x, axis)) };
        return function(x, spread(scale)?, zero.map(spread).transpose()?);
    }
    let axis = resolve_axis(x, axis);
    let length = x.dims()[axis];
    let (blocks, size) = (length.div_ceil(block_size), block_size.min(length));
    let spread = |parameter: Tensor| {
        if is_single(parameter) {
            return Ok(reshaped(parameter, &[]));
        }
        let fits = *parameter.dims() == *x.info().with_length(axis, blocks).shape();
        ensure!(fits, "{} doesn't fit {} in blocks of {block_size}", parameter.info(), x.info());
        Ok(reshape_axes(parameter, axis + 1, 0, &[1]))
    };
    let in_blocks = reshape_axes(fitted(x, axis, blocks * size, 0.0), axis, 1, &[blocks, size]);
    let y = function(in_blocks, spread(scale)?, zero.map(spread).transpose()?)?;
    Ok(sliced(reshape_axes(y, axis, 2, &[blocks * size]), axis, 0, length))
}

/// `x` as `u8`s that span its range and zero, their scale and their zero point.
pub(super) fn dynamically_quantized(x: Tensor) -> (Tensor, Tensor, Tensor) {
    let bound = |reduction| reshaped(reduced(x, reduction, &resolve_axes(x, None)), &[]);
    let (low, high) = (minimum(bound(Reduction::Min), 0), maximum(bound(Reduction::Max), 0));
    let scale = select(equal(low, high), 1, (high - low) / 255);
    let zero = round(clip(-low / scale, 0, 255));
    (rounded(x / scale, Some(zero), DataType::U8), scale, converted(zero, DataType::U8))
}

/// A vector that goes with a left operand has an element for each row.
fn per_row(parameter: Tensor) -> Tensor {
    match parameter.dims()[..] {
        [1] => reshaped(parameter, &[]),
        [rows] => reshaped(parameter, &[rows, 1]),
        _ => parameter,
    }
}

pub(super) fn bytes(x: Tensor) -> Result<Tensor> {
    ensure!(matches!(x.data_type(), DataType::U8 | DataType::I8), "expected u8 or i8, but found {}", x.info());
    Ok(x)
}

/// The exact `i32` product of two matrices of bytes, each less its zero point.
pub(super) fn integer_product((a, a_zero): Codes, (b, b_zero): Codes) -> Result<Tensor> {
    Ok(matmul(centred(bytes(a)?, a_zero.map(per_row), DataType::I32), centred(bytes(b)?, b_zero, DataType::I32)))
}

/// The same for a convolution.
fn integer_convolution((x, x_zero): Codes, (w, w_zero): Codes, geometry: Geometry, groups: usize) -> Result<Tensor> {
    let w = centred(bytes(w)?, w_zero.map(|zero| along(zero, w, 0)).transpose()?, DataType::I32);
    let window = geometry.with_filters(w)?.over(x)?;
    Ok(primitive(Primitive::Conv { window, groups }, &[centred(bytes(x)?, x_zero, DataType::I32), w]))
}

/// A product in the type of `zero`, given its operands' scales and its own. It is rounded in `f32`, as in onnxruntime.
pub(super) fn requantized(product: Tensor, scales: [Tensor; 3], zero: Tensor) -> Result<Tensor> {
    let [a, b, result] = scales.map(|scale| converted(scale, DataType::F32));
    quantized(converted(product, DataType::F32) * (a * b / result), Some(zero), zero.data_type(), true)
}

/// Floats that have been divided by their scale, in a quantised type.
pub(super) fn quantized(scaled: Tensor, zero: Option<Tensor>, to: DataType, saturate: bool) -> Result<Tensor> {
    use DataType::*;
    ensure!(!to.is_float() && to != Bool, "{to} isn't a quantised type");
    if to.is_integer() || matches!(to, U2 | I2 | U4 | I4) {
        return Ok(rounded(scaled, zero, to));
    }
    Ok(narrowed(zero.map_or(scaled, |zero| scaled + converted(zero, scaled.data_type())), to, saturate, Rounding::Up))
}
