//! Gaussian elimination.

use super::prelude::*;

/// The determinant of each matrix. Its gradient is right where that isn't zero.
#[custom_op(signature = <T: Float>(x: T[..lead, n, n]) -> T[..lead])]
pub struct Det;

impl Expand for Det {
    fn expand(&self, x: Tensor) -> Tensor {
        let (shape, size) = (x.dims(), x.dim(-1));
        let (lead, count) = (&shape[..shape.len() - 2], shape[..shape.len() - 2].iter().product());
        in_full_precision(x, |x| {
            let mut rest = reshaped(x, &[count, size, size]);
            let mut product = filled(&x.info().with_shape([count, 1, 1]), 1.0);
            // An empty batch may have matrices of any size.
            for left in (0..size).rev().take(if count > 0 { size } else { 0 }) {
                // The row that starts with the largest element changes places with the first.
                let best = Argmax::new().axis(1).keepdims(true).apply(abs(sliced(rest, 2, 0, 1)));
                let others = iota(DataType::I64, left, 1) + 1;
                let rows = |rows| primitive(Primitive::Gather { wrap: false }, &[rest, rows]);
                let (top, below) = (rows(best), rows(select(equal(others, best), 0, others)));
                let pivot = sliced(top, 2, 0, 1);
                product *= select(equal(best, 0), pivot, -pivot);
                let factors = sliced(below, 2, 0, 1) / select(equal(pivot, 0), 1, pivot);
                rest = sliced(below - factors * top, 2, 1, left);
            }
            reshaped(product, lead)
        })
    }
}
