//! Max pooling that also tells where each maximum is.

use popart_kernels::maxima::{Maxima, TYPES};

use super::prelude::*;
use crate::primitives::Window;
use crate::trace::Infer;
use crate::types::Result;

/// The largest element of each window, and where in all of `x` it first is, with the spatial axes counted in either order.
pub(crate) fn maxima_with_places(x: Tensor, window: Window, is_column_major: bool) -> (Tensor, Tensor) {
    let wide = widened(x);
    let kernel = Maxima::new(wide.data_type(), &window, &x.dims()[2..], is_column_major).into();
    let op = PoolWithPlaces { window: window.into(), is_column_major, kernel };
    if !TYPES.contains(&wide.data_type()) {
        return op.expand(x);
    }
    let (maxima, places) = op.apply(wide);
    (converted(maxima, x.data_type()), places)
}

#[custom_op(signature = <T: Number>(x: T[..]) -> (T[..], i64[..]))]
struct PoolWithPlaces {
    window: Planned<Window>,
    is_column_major: bool,
    kernel: Planned<Maxima>,
}

impl PoolWithPlaces {
    fn pool(&self) -> Primitive {
        Primitive::Pool { window: Window::clone(&self.window), reduction: Reduction::Max }
    }
}

impl Infer for PoolWithPlaces {
    fn infer(&self, x: TensorInfo) -> Result<(TensorInfo, TensorInfo)> {
        let maxima = self.pool().infer(&[x])?;
        Ok((maxima.clone(), maxima.with_data_type(DataType::I64)))
    }
}

impl Expand for PoolWithPlaces {
    fn expand(&self, x: Tensor) -> (Tensor, Tensor) {
        let unfolded = |x: Tensor, padding| {
            primitive(Primitive::Unfold { window: Window::clone(&self.window) }, &[x, scalar(x.data_type(), padding)])
        };
        let mut order: Dims = (0..x.rank()).collect();
        if self.is_column_major {
            order[2..].reverse();
        }
        let places = reshaped(iota(DataType::I64, x.info().elements(), 0), &permuted(x, &order).dims());
        let (places, values) = (unfolded(permuted(places, &order), -1.0), unfolded(x, f64::NEG_INFINITY));
        let is_largest = equal(values, reduced(values, Reduction::Max, &[2])) | isnan(values);
        let first = Argmax::new().axis(2).keepdims(true).apply(is_largest & greater_equal(places, 0));
        (primitive(self.pool(), &[x]), squeezed(gather_elements(places, first, 2, false), &[2]))
    }
}

impl Compute for PoolWithPlaces {
    fn compute(&self, x: Operand<'_>, (mut maxima, mut places): (OperandMut<'_>, OperandMut<'_>)) -> Result<()> {
        self.kernel.run(x.threads().for_kernel().0, x.bytes(), [maxima.unzeroed(), places.unzeroed()]);
        Ok(())
    }
}

impl Grad for PoolWithPlaces {
    fn grad(&self, x: Tensor, _: (Tensor, Tensor), (dy, _): (Tensor, Tensor)) -> Tensor {
        primitive(Primitive::Unpool { window: Window::clone(&self.window) }, &[x, dy])
    }
}

#[cfg(test)]
mod tests {
    use popart_kernels::maxima::Maxima;

    use super::PoolWithPlaces;
    use crate::op_check::{OpCheck, noise};
    use crate::ops::windows::window;
    use crate::types::DataType;

    #[test]
    fn the_kernel_agrees_with_the_expansion() {
        let cases: [(&[usize], [&[usize]; 4]); 4] = [
            (&[2, 3, 50], [&[3], &[1], &[1], &[1]]),
            (&[1, 2, 7, 9], [&[2, 3], &[2, 3], &[1, 0], &[2, 1]]),
            (&[2, 9, 61, 75], [&[3], &[2], &[1], &[1]]),
            (&[1, 2, 4, 5, 6], [&[2], &[1, 2, 2], &[0, 1, 1], &[1]]),
        ];
        for ((shape, attributes), is_column_major) in cases.into_iter().flat_map(|case| [(case, false), (case, true)]) {
            let check = |data_type| {
                let window = window(shape.len() - 2, attributes);
                let kernel = Maxima::new(data_type, &window, &shape[2..], is_column_major).into();
                OpCheck::new(PoolWithPlaces { window: window.into(), is_column_major, kernel }).without_gradient()
            };
            // Whole numbers make ties.
            let x = noise(shape, -4.0..4.0).floor();
            check(DataType::F32).run(x.mapv(|x| if x == -4.0 { f32::NEG_INFINITY } else { x })).unwrap();
            check(DataType::I8).run(x.mapv(|x| x as i8 * 32)).unwrap();
        }
    }
}
