//! The discrete Fourier transform, as matrix products.

use std::f64::consts::TAU;

use super::prelude::*;

/// The longest transform that is one product. A longer one is factorised by Cooley–Tukey, unless its length is prime.
const MAX_DIRECT: usize = 128;

/// The discrete Fourier transform along the last axis, of a real part and maybe an imaginary one, as those two parts.
#[custom_op(signature = <T: Float>(real: T[..lead, n], imaginary: Option<T[..lead, n]>) -> (T[..lead, n], T[..lead, n]))]
pub struct Fft {
    /// Whether it is the inverse, which also divides by the length.
    #[default(false)]
    inverse: bool,
}

impl Expand for Fft {
    fn expand(&self, (real, imaginary): Self::Inputs) -> Self::Outputs {
        let parts = transform(widened(real), imaginary.map(widened), if self.inverse { TAU } else { -TAU });
        parts.map(|part| converted(if self.inverse { part / real.dim(-1) } else { part }, real.data_type())).into()
    }
}

fn transform(real: Tensor, imaginary: Option<Tensor>, turn: f64) -> [Tensor; 2] {
    let (shape, length) = (real.dims(), real.dim(-1));
    let twiddles = |rows: usize, columns: usize| {
        // The exponent is reduced as an integer, so that large angles lose no precision.
        let angle = |index: usize| turn * ((index / columns) * (index % columns) % length) as f64 / length as f64;
        [f64::cos, f64::sin]
            .map(|part| constant_from_fn(real.info().with_shape([rows, columns]), |index| part(angle(index))))
    };
    let Some(inner) = (2..=length.isqrt()).rfind(|factor| length > MAX_DIRECT && length % factor == 0) else {
        return complex_product(real, imaginary, twiddles(length, length), matmul);
    };
    // Element `i * inner + j` is at `[j, i]`, and frequency `k + l * outer` comes out at `[k, l]`.
    let (lines, outer) = (shape[..shape.len() - 1].iter().product(), length / inner);
    let columns = |part| swapped(reshaped(part, &[lines, outer, inner]), 1, 2);
    let [real, imaginary] = transform(columns(real), imaginary.map(columns), turn);
    let [real, imaginary] =
        complex_product(real, Some(imaginary), twiddles(inner, outer), multiply).map(|part| swapped(part, 1, 2));
    transform(real, Some(imaginary), turn).map(|part| reshaped(swapped(part, 1, 2), &shape))
}

/// `(a + bi)(c + di)`, by a real `product`.
fn complex_product(
    a: Tensor,
    b: Option<Tensor>,
    [c, d]: [Tensor; 2],
    product: fn(Tensor, Tensor) -> Tensor,
) -> [Tensor; 2] {
    let [ac, ad] = [c, d].map(|right| product(a, right));
    b.map_or([ac, ad], |b| [ac - product(b, d), ad + product(b, c)])
}
