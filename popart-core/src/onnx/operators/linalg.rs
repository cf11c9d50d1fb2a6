//! Matrix products.

use super::prelude::*;

operators! {
    MatMul 1 (a, b) => matmul(a, b);
    Det 11 (x) => det(x);
    Einsum 12 (operands: Vec<Tensor>) [equation: String] => einsum(operands, equation);
    // Until opset 7, a `c` that broadcasts had to say so.
    Gemm 1 (a, b, c) [alpha: f64 = 1.0, beta: f64 = 1.0, transA: i64 = 0, transB: i64 = 0, broadcast: i64 = 0] => {
        gemm([(a, transA != 0), (b, transB != 0)], Some(c), alpha, beta)?
    };
    Gemm 7 (a, b, c: Option<Tensor>) [alpha: f64 = 1.0, beta: f64 = 1.0, transA: i64 = 0, transB: i64 = 0] => {
        gemm([(a, transA != 0), (b, transB != 0)], c, alpha, beta)?
    };
    GroupedMatMul 29 (x, weights, groups, bias: Option<Tensor>) [transB: i64 = 0] => {
        let ([rows, _], [_, _, _]) = (lengths("x", x)?, lengths("weights", weights)?);
        let [choosers, choices] = lengths("group_indices", groups)?;
        ensure!(choosers == rows, "the indices are {}, but `x` is {}", groups.info(), x.info());
        // Multiplying by every group takes far less memory than gathering a matrix for each choice.
        let all = swapped(matmul(x, if transB == 0 { weights } else { swapped(weights, 1, 2) }), 0, 1);
        gather_rows(plus(all, bias), reshaped(groups, &[rows, choices, 1]), false)
    };
}

pub fn gemm(operands: [(Tensor, bool); 2], c: Option<Tensor>, alpha: f64, beta: f64) -> Result<Tensor> {
    let [a, b] = operands.map(|(x, is_transposed)| if is_transposed && x.rank() > 1 { swapaxes(x, -2, -1) } else { x });
    let ([_, _], product) = (lengths("b", b)?, matmul(a, b));
    let scaled = |x, scale: f64| if scale == 1.0 { x } else { in_floats(x, |x| x * scale) };
    let Some(c) = c.filter(|_| beta != 0.0) else { return Ok(scaled(product, alpha)) };
    let y = scaled(product, alpha) + scaled(c, beta);
    ensure!(y.dims() == product.dims(), "`c` is {}, which doesn't broadcast to {}", c.info(), product.info());
    Ok(y)
}
