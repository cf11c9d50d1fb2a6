//! Products of bytes, scaled to floats or quantised again.

use crate::onnx::operators::prelude::*;
use crate::onnx::operators::quantization::{Codes, dynamically_quantized, integer_product, requantized};

operators! {
    DynamicQuantizeMatMul 1 (a, b: Quantized, b_scale: Setting, b_zero: Option<Tensor>, bias: Option<Tensor>) => {
        in_type_of(a, plus(dynamic_product(widened(a), (b.0, b_zero), b_scale.0)?, bias.map(widened)))
    };
    MatMulIntegerToFloat 1
    (a, b: Quantized, a_scale: Setting, b_scale: Setting, a_zero: Option<Tensor>, b_zero: Option<Tensor>, bias: Option<Tensor>) => {
        let product = scaled(integer_product((a, a_zero), (b.0, b_zero))?, a_scale.0, b_scale.0);
        in_type_of(a_scale.0, plus(product, bias.map(widened)))
    };
    QGemm 1 (
        a, a_scale: Setting, a_zero, b: Quantized, b_scale: Setting, b_zero, bias: Option<Tensor>,
        scale: Option<Setting>, zero: Option<Tensor>
    ) [alpha: f64 = 1.0, transA: bool = false, transB: bool = false] => {
        let ([_, _], [_, _]) = (lengths("A", a)?, lengths("B", b.0)?);
        let [a, b] = [(a, transA), (b.0, transB)].map(|(x, is_transposed)| if is_transposed { swapped(x, 0, 1) } else { x });
        let (sums, a_scale) = (plus(integer_product((a, Some(a_zero)), (b, Some(b_zero)))?, bias), a_scale.0 * alpha);
        match (scale, zero) {
            (Some(scale), Some(zero)) => requantized(sums, [a_scale, b_scale.0, scale.0], zero)?,
            (None, None) => scaled(sums, a_scale, b_scale.0),
            _ => bail!("`y_scale` and `y_zero_point` must come together"),
        }
    };
}

fn in_type_of(like: Tensor, x: Tensor) -> Tensor {
    converted(x, like.data_type())
}

/// The `f32`s that integer sums stand for, given their operands' scales.
pub fn scaled(sums: Tensor, left: Tensor, right: Tensor) -> Tensor {
    converted(sums, DataType::F32) * (widened(left) * widened(right))
}

/// The product of `f32`s, which are quantised by their own range, and of bytes with this scale.
pub fn dynamic_product(a: Tensor, b: Codes, b_scale: Tensor) -> Result<Tensor> {
    let (a, a_scale, a_zero) = dynamically_quantized(a);
    Ok(scaled(integer_product((a, Some(a_zero)), b)?, a_scale, b_scale))
}
