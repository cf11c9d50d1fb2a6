//! Linear quantisation, and the products of quantised tensors.

use super::casts::{Rounding, narrowed};
use super::prelude::*;
use super::windows::{AutoPad, Geometry, biased};

operators! {
    QuantizeLinear 10 (x, scale: Setting, zero: Option<Setting>)
    [axis: i64 = 1, block_size: usize = 0, output_dtype: i64 = 0, precision: i64 = 0, saturate: bool = true] => {
        let to = zero.map_or(type_or(output_dtype, DataType::U8)?, |zero| zero.0.data_type());
        ensure!(type_or(output_dtype, to)? == to, "`output_dtype` isn't the zero point's type, {to}");
        let precision = type_or(precision, common_float(x.data_type(), scale.0.data_type()))?;
        let spread = |parameter, data_type| spread(converted(parameter, data_type), x, axis, block_size);
        let scaled = widened(converted(x, precision) / spread(scale.0, precision)?);
        quantized(scaled, zero.map(|zero| spread(zero.0, scaled.data_type())).transpose()?, to, saturate)?
    };
    DequantizeLinear 10 (x, scale: Setting, zero: Option<Setting>)
    [axis: i64 = 1, block_size: usize = 0, output_dtype: i64 = 0] => {
        let spread = |parameter: Setting| spread(converted(parameter.0, DataType::F32), x, axis, block_size);
        let centred = centred(x, zero.map(spread).transpose()?);
        converted(centred * spread(scale)?, type_or(output_dtype, scale.0.data_type())?)
    };
    DynamicQuantizeLinear 11 (x) => {
        let bound = |reduction| reshaped(reduced(x, reduction, &resolve_axes(x, None)), &[]);
        let (low, high) = (minimum(bound(Reduction::Min), 0), maximum(bound(Reduction::Max), 0));
        let scale = select(equal(low, high), 1, (high - low) / 255);
        let zero = round(clip(-low / scale, 0, 255));
        (quantized(x / scale, Some(zero), DataType::U8, true)?, scale, converted(zero, DataType::U8))
    };

    MatMulInteger 10 (a, b, a_zero: Option<Tensor>, b_zero: Option<Tensor>) => {
        exact_product(centred(bytes(a)?, a_zero.map(per_row)), centred(bytes(b)?, b_zero))?
    };
    QLinearMatMul 10 (a, a_scale: Setting, a_zero, b, b_scale: Setting, b_zero, scale: Setting, zero) => {
        let are_bytes = bytes(a).and(bytes(b)).is_ok();
        let (a, b) = (centred(a, Some(per_row(a_zero))), centred(b, Some(b_zero)));
        let product = if are_bytes { exact_product(a, b)? } else { matmul(a, b) };
        requantized(product, [per_row(a_scale.0), b_scale.0, per_row(scale.0)], per_row(zero))?
    };
    ConvInteger 10 (x, w, x_zero: Option<Tensor>, w_zero: Option<Tensor>) [
        auto_pad: AutoPad = AutoPad::NotSet, dilations: Option<Vec<u32>>, group: usize = 1,
        kernel_shape: Option<Vec<u32>>, pads: Option<Vec<u32>>, strides: Option<Vec<u32>>,
    ] => {
        let w = centred(bytes(w)?, w_zero.map(|zero| along(zero, w, 0)).transpose()?);
        let geometry = Geometry { auto_pad, dilations, kernel_shape, pads, strides };
        exact_convolution(centred(bytes(x)?, x_zero), w, geometry, group)?
    };
    QLinearConv 10 (x, x_scale: Setting, x_zero, w, w_scale: Setting, w_zero, scale: Setting, zero, bias: Option<Tensor>) [
        auto_pad: AutoPad = AutoPad::NotSet, dilations: Option<Vec<u32>>, group: usize = 1,
        kernel_shape: Option<Vec<u32>>, pads: Option<Vec<u32>>, strides: Option<Vec<u32>>,
    ] => {
        let w = centred(bytes(w)?, Some(along(w_zero, w, 0)?));
        let geometry = Geometry { auto_pad, dilations, kernel_shape, pads, strides };
        let y = biased(exact_convolution(centred(bytes(x)?, Some(x_zero)), w, geometry, group)?, bias)?;
        requantized(y, [x_scale.0, along(w_scale.0, y, 1)?, scale.0], zero)?
    };
}

/// The type of this number, in which 0 means none.
fn type_or(code: i64, otherwise: DataType) -> Result<DataType> {
    if code == 0 { Ok(otherwise) } else { crate::onnx::data_types::from_code(code) }
}

fn common_float(a: DataType, b: DataType) -> DataType {
    if a == b && a.is_float() { a } else { DataType::F32 }
}

/// A scale or a zero point, which is for all of `x`, for each position along an axis, or for each block along it.
fn spread(parameter: Tensor, x: Tensor, axis: i64, block_size: usize) -> Result<Tensor> {
    if parameter.info().elements() == 1 {
        return Ok(reshaped(parameter, &[]));
    }
    let (axis, shape) = (resolve_axis(x, axis), x.dims());
    if block_size == 0 {
        return along(parameter, x, axis);
    }
    let blocks = x.info().with_length(axis, shape[axis].div_ceil(block_size));
    let fits = *parameter.dims() == *blocks.shape();
    ensure!(fits, "{} doesn't fit {} in blocks of {block_size}", parameter.info(), x.info());
    Ok(take_axis(parameter, iota(DataType::I64, shape[axis], 0) / block_size, axis, false))
}

/// A vector that goes with a left operand has an element for each row.
fn per_row(parameter: Tensor) -> Tensor {
    match parameter.dims()[..] {
        [1] => reshaped(parameter, &[]),
        [rows] => reshaped(parameter, &[rows, 1]),
        _ => parameter,
    }
}

fn bytes(x: Tensor) -> Result<Tensor> {
    ensure!(matches!(x.data_type(), DataType::U8 | DataType::I8), "expected u8 or i8, but found {}", x.info());
    Ok(x)
}

fn centred(x: Tensor, zero: Option<Tensor>) -> Tensor {
    let x = converted(x, DataType::F32);
    zero.map_or(x, |zero| x - converted(zero, DataType::F32))
}

/// The `i32` product of [`centred`] bytes. It is taken in parts by the kernels for `f32`, which are far the fastest.
fn exact_product(a: Tensor, b: Tensor) -> Result<Tensor> {
    /// So many products of at most 255² have a sum below 2²⁴, up to which `f32` holds every integer.
    const EXACT_TERMS: usize = 256;
    let (a_axis, b_axis) = (at_least_rank(a, 1)?.len() - 1, at_least_rank(b, 1)?.len().saturating_sub(2));
    let depth = a.dims()[a_axis];
    ensure!(depth == b.dims()[b_axis], "inner dimensions differ: {:?} @ {:?}", a.dims(), b.dims());
    let each = depth.div_ceil(depth.div_ceil(EXACT_TERMS).max(1)).max(1);
    let part = |start: usize| {
        let length = each.min(depth - start);
        converted(matmul(sliced(a, a_axis, start, length), sliced(b, b_axis, start, length)), DataType::I32)
    };
    Ok((each..depth).step_by(each).map(part).fold(part(0), add))
}

/// As a product with the unfolded image, since a convolution of floats may transform its tiles, and so round.
fn exact_convolution(x: Tensor, w: Tensor, geometry: Geometry, groups: usize) -> Result<Tensor> {
    let (window, filters) = (geometry.with_filters(w)?.over(x)?, w.dim(0));
    let fits = filters.checked_rem(groups) == Some(0) && w.dim(1).checked_mul(groups) == Some(x.dim(1));
    ensure!(fits, "weights of {:?} don't fit {:?} in {groups} groups", w.dims(), x.dims());
    let columns = primitive(Primitive::Unfold { window }, &[x, scalar(DataType::F32, 0.0)]);
    let (shape, depth) = (at_least_rank(columns, 3)?, w.dims()[1..].iter().product());
    let columns = reshaped(columns, &[shape[0], groups, depth, shape[3..].iter().product()]);
    let y = exact_product(reshaped(w, &[groups, filters / groups, depth]), columns)?;
    Ok(reshaped(y, &[&[shape[0], filters], &shape[3..]].concat()))
}

fn requantized(product: Tensor, scales: [Tensor; 3], zero: Tensor) -> Result<Tensor> {
    let [a, b, result] = scales.map(|scale| converted(scale, DataType::F32));
    let scaled = converted(product, DataType::F64) * converted(a * b / result, DataType::F64);
    quantized(scaled, Some(converted(zero, DataType::F64)), zero.data_type(), true)
}

fn quantized(scaled: Tensor, zero: Option<Tensor>, to: DataType, saturate: bool) -> Result<Tensor> {
    let shifted = |x: Tensor| zero.map_or(x, |zero| x + zero);
    let (least, most) = match to {
        DataType::U2 => (0, 3),
        DataType::I2 => (-2, 1),
        DataType::U4 => (0, 15),
        DataType::I4 => (-8, 7),
        // A cast to a wider integer saturates by itself.
        _ if to.is_integer() => return Ok(converted(shifted(round(scaled)), to)),
        _ if to.is_float() || to == DataType::Bool => bail!("{to} isn't a quantised type"),
        _ => return Ok(narrowed(shifted(scaled), to, saturate, Rounding::Up)),
    };
    Ok(converted(clip(shifted(round(scaled)), least, most), to))
}
