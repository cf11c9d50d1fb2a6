//! Products, convolutions and activations that onnxruntime's optimiser has joined with their neighbours.

use crate::onnx::operators::cells::Function;
use crate::onnx::operators::elementwise::swish;
use crate::onnx::operators::linalg::gemm;
use crate::onnx::operators::prelude::*;
use crate::onnx::operators::windows::{AutoPad, Geometry, convolved};

operators! {
    Gelu 1 (x) => gelu(x);
    BiasGelu 1 (x, bias) => gelu(x + bias);
    FastGelu 1 (x, bias: Option<Tensor>) => Gelu::new().approximate("tanh").apply(plus(x, bias));
    QuickGelu 1 (x) [alpha: f64 = 1.702] => in_full_precision(x, |x| swish(x, alpha));

    FusedMatMul 1 (a, b)
    [alpha: f64 = 1.0, transA: bool = false, transB: bool = false, transBatchA: bool = false, transBatchB: bool = false] => {
        let product = matmul(arranged(a, transBatchA, transA)?, arranged(b, transBatchB, transB)?);
        if alpha == 1.0 { product } else { product * alpha }
    };
    FusedGemm 1 (a, b, c: Option<Tensor>) [
        alpha: f64 = 1.0, beta: f64 = 1.0, transA: i64 = 0, transB: i64 = 0, activation: Option<String>,
        activation_alpha: Option<f64>, activation_beta: Option<f64>, activation_gamma: Option<f64>,
    ] => {
        let y = gemm([(a, transA != 0), (b, transB != 0)], c, alpha, beta)?;
        activated(y, activation, [activation_alpha, activation_beta.or(activation_gamma)])?
    };
    FusedConv 1 (x, w, bias: Option<Tensor>, residual: Option<Tensor>) [
        auto_pad: AutoPad = AutoPad::NotSet, dilations: List, kernel_shape: List, pads: List, strides: List, group: usize = 1,
        activation: Option<String>, activation_params: Vec<f64> = Vec::new(),
    ] => {
        let y = convolved(x, w, bias, Geometry { auto_pad, dilations, kernel_shape, pads, strides }, group)?;
        expect_shape("Z", residual, &y.dims())?;
        activated(plus(y, residual), activation, [0, 1].map(|at| activation_params.get(at).copied()))?
    };
}

/// An operand of a product. If it `has_rows_first`, they come before its batch.
fn arranged(x: Tensor, has_rows_first: bool, is_transposed: bool) -> Result<Tensor> {
    let last = at_least_rank(x, if has_rows_first { 3 } else { 1 })?.len() - 1;
    let x = if has_rows_first { permuted(x, &(1..last).chain([0, last]).collect::<Dims>()) } else { x };
    Ok(if is_transposed && last > 0 { swapped(x, last - 1, last) } else { x })
}

/// The standard op of this name, if there is one, with its attributes in their order.
fn activated(x: Tensor, name: Option<String>, parameters: [Option<f64>; 2]) -> Result<Tensor> {
    Ok(match (name.as_deref(), parameters) {
        (None, _) => x,
        (Some("HardSwish"), _) => hardswish(x),
        (Some("Clip"), [Some(least), Some(most)]) => clip(x, least, most),
        (Some("Selu"), [Some(alpha), Some(gamma)]) => Elu::new().alpha(alpha).apply(x) * gamma,
        (Some("ParametricSoftplus"), [Some(alpha), Some(beta)]) => softplus(x * beta) * alpha,
        (Some("ThresholdedRelu"), [alpha, _]) => select(greater(x, alpha.unwrap_or(1.0)), x, 0),
        (Some(name), _) => {
            let Ok(function) = name.parse::<Function>() else {
                bail!("the activation '{name}' is unknown, or lacks its parameters");
            };
            let [alpha, beta] = [0, 1].map(|at| parameters[at].or(function.defaults()[at]).unwrap_or(0.0));
            function.apply(x, alpha, beta)
        }
    })
}
