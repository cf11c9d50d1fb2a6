//! The discrete Fourier transform.

use std::f64::consts::TAU;
use std::sync::OnceLock;

use popart_kernels::fft as kernels;

use super::prelude::*;
use crate::primitives::PadAxis;
use crate::types::Result;

/// The longest transform that is one product. A longer one is factorised by Cooley–Tukey, unless its length is prime.
const MAX_DIRECT: usize = 128;
/// A shorter transform is a product on every device. Vocoders also need that: they divide a bin's imaginary part by its
/// real one, and an FFT's butterflies would cancel both to exactly 0 where the signal is constant.
const MIN_KERNEL_LENGTH: usize = 32;

/// The discrete Fourier transform along the last axis, of a real part and maybe an imaginary one, as those two parts.
#[custom_op(signature = <T: Float>(real: T[..lead, n], imaginary: Option<T[..lead, n]>) -> (T[..lead, n], T[..lead, n]))]
pub struct Fft {
    /// Whether it is the inverse, which also divides by the length.
    #[default(false)]
    inverse: bool,
}

impl Expand for Fft {
    fn expand(&self, (real, imaginary): Self::Inputs) -> Self::Outputs {
        let op = Fourier::of(self.inverse, if self.inverse { (real.dim(-1) as f64).recip() } else { 1.0 });
        let signal = (widened(real), imaginary.map(widened));
        let parts = if real.dim(-1) < MIN_KERNEL_LENGTH { op.expand(signal) } else { op.apply(signal) };
        <[_; 2]>::from(parts).map(|it| converted(it, real.data_type())).into()
    }
}

/// The transform of `f32` or `f64`, times a scale.
#[custom_op(signature = <T: Float>(real: T[..lead, n], imaginary: Option<T[..lead, n]>) -> (T[..lead, n], T[..lead, n]))]
struct Fourier {
    is_inverse: bool,
    scale: f64,
    /// It is made when the op is lowered, since most traces never get that far.
    plan: Planned<OnceLock<kernels::Fft>>,
}

impl Fourier {
    fn of(is_inverse: bool, scale: f64) -> Self {
        Self { is_inverse, scale, plan: OnceLock::new().into() }
    }

    fn plan(&self, data_type: DataType, shape: &[usize]) -> &kernels::Fft {
        // An empty batch may have rows of any length.
        let length = if shape.contains(&0) { 1 } else { shape[shape.len() - 1] };
        self.plan.get_or_init(|| kernels::Fft::new(data_type, length, self.is_inverse))
    }
}

impl Compute for Fourier {
    fn scratch(&self, (real, _): (TensorInfo, Option<TensorInfo>)) -> Scratch {
        Scratch::new().per_thread::<u8>(self.plan(real.data_type(), real.shape()).worker_bytes())
    }

    fn compute(
        &self,
        (real, imaginary): (Operand<'_>, Option<Operand<'_>>),
        (mut first, mut second): (OperandMut<'_>, OperandMut<'_>),
    ) -> Result<()> {
        let ((pool, scratch), plan) = (real.threads().for_kernel(), self.plan(real.data_type(), real.shape()));
        let input = [real.bytes(), imaginary.map_or(&[], |it| it.bytes())];
        plan.run(pool, input, self.scale, [first.unzeroed(), second.unzeroed()], scratch);
        Ok(())
    }
}

/// The adjoint of a transform is the one with the other sign.
impl Grad for Fourier {
    fn grad(&self, _: Self::Inputs, _: Self::Outputs, (real, imaginary): Self::Outputs) -> Self::Inputs {
        let (real, imaginary) = Self::of(!self.is_inverse, self.scale).apply((real, Some(imaginary)));
        (real, Some(imaginary))
    }
}

/// As matrix products.
impl Expand for Fourier {
    fn expand(&self, (real, imaginary): Self::Inputs) -> Self::Outputs {
        let parts = transform(real, imaginary, if self.is_inverse { TAU } else { -TAU });
        parts.map(|part| if self.scale == 1.0 { part } else { part * self.scale }).into()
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
    if length <= MAX_DIRECT {
        return complex_product(real, imaginary, twiddles(length, length), matmul);
    }
    let Some(inner) = (2..=length.isqrt()).rfind(|factor| length % factor == 0) else {
        return bluestein(real, imaginary, turn);
    };
    // Element `i * inner + j` is at `[j, i]`, and frequency `k + l * outer` comes out at `[k, l]`.
    let (lines, outer) = (shape[..shape.len() - 1].iter().product(), length / inner);
    let columns = |part| swapped(reshaped(part, &[lines, outer, inner]), 1, 2);
    let [real, imaginary] = transform(columns(real), imaginary.map(columns), turn);
    let [real, imaginary] =
        complex_product(real, Some(imaginary), twiddles(inner, outer), multiply).map(|part| swapped(part, 1, 2));
    transform(real, Some(imaginary), turn).map(|part| reshaped(swapped(part, 1, 2), &shape))
}

/// Bluestein's algorithm: the transform of any length as a convolution with a chirp, which longer transforms do.
fn bluestein(real: Tensor, imaginary: Option<Tensor>, turn: f64) -> [Tensor; 2] {
    let (axis, length) = (real.rank() - 1, real.dim(-1));
    let long = (2 * length - 1).next_power_of_two();
    let chirp = |count: usize, turn: f64| {
        // The second half of a long one stands for negative positions.
        let square = |index: usize| (index.min(long - index) as u128).pow(2) % (2 * length as u128);
        let angle = |index| turn * square(index) as f64 / (2 * length) as f64;
        [f64::cos, f64::sin].map(|part| constant_from_fn(real.info().with_shape([count]), |index| part(angle(index))))
    };
    let rest = |other| PadAxis { after: if other == axis { long - length } else { 0 }, ..PadAxis::default() };
    let ([a, b], [c, d]) = (complex_product(real, imaginary, chirp(length, turn), multiply), chirp(long, -turn));
    let [a, b] = [a, b].map(|part| padded(part, scalar(part.data_type(), 0.0), rest));
    let [a, b] = transform(a, Some(b), turn);
    let [a, b] = complex_product(a, Some(b), transform(c, Some(d), turn), multiply);
    let [a, b] = transform(a, Some(b), -turn).map(|part| sliced(part, axis, 0, length) / long);
    complex_product(a, Some(b), chirp(length, turn), multiply)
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

#[cfg(test)]
mod tests {
    use super::Fourier;
    use crate::op_check::{OpCheck, noise};

    #[test]
    fn the_kernel_agrees_with_the_expansion() {
        // A prime above `MAX_DIRECT` is expanded by Bluestein's algorithm, alone or as a factor.
        for (rows, length) in [(3, 1), (2, 12), (50, 64), (2, 131), (1, 2 * 257), (3, 3000)] {
            let (real, imaginary) = (noise(&[rows, length], -1.0..1.0), noise(&[rows, length], 0.0..0.5));
            let check = |is_inverse| OpCheck::new(Fourier::of(is_inverse, 0.5));
            if length < 20 { check(false) } else { check(false).without_gradient() }.run(&real).unwrap();
            if length < 20 { check(true) } else { check(true).without_gradient() }.run((real, imaginary)).unwrap();
        }
    }
}
