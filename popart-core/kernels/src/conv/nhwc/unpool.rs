//! The gradient of NHWC max pooling.

use super::images::Images;
use crate::scratch::{elements, elements_mut};
use crate::vector::{Vector, vectorised};
use crate::{ThreadPool, Window};

/// As [`conv::Unpool`](crate::conv::Unpool), for `[batch, spatial…, channels]`.
#[derive(Clone, Debug)]
pub struct Unpool(Images);

impl Unpool {
    /// Plans the gradient of images of this shape.
    pub fn new(shape: &[usize], window: &Window) -> Self {
        Self(Images::shaped(shape, window))
    }

    /// Computes `result`, which has the shape of `input`, from the gradient of the `pooled` images.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], pooled: &[u8], result: &mut [u8]) {
        let (input, pooled, result) = (elements::<f32>(input), elements::<f32>(pooled), elements_mut(result));
        self.0.check(input, pooled, self.0.channels);
        assert_eq!(result.len(), input.len());
        let (length, pooled_length) = (input.len() / self.0.batch, pooled.len() / self.0.batch);
        pool.chunks(result, length, |image, result| {
            let (input, pooled) = (&input[image * length..], &pooled[image * pooled_length..]);
            result.fill(0.0);
            // SAFETY: each has a whole image.
            unsafe {
                vectorised!(pool.isa(), V => self.unpool::<V>(input.as_ptr(), pooled.as_ptr(), result.as_mut_ptr()))
            };
        });
    }

    /// Adds to one image's result.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. `input` and `result` must hold an image, and `pooled` a pooled
    /// one.
    #[inline(always)]
    unsafe fn unpool<V: Vector>(&self, input: *const f32, pooled: *const f32, result: *mut f32) {
        let images @ Images { across, channels, .. } = self.0;
        for span in images.row_spans(0..images.positions() / images.batch) {
            let rows = images.tap_rows(&span);
            for (x, columns) in span.xs.map(|x| (x, across.taps_at(x))) {
                for channel in (0..channels).step_by(V::LANES) {
                    let lanes = V::LANES.min(channels - channel);
                    // SAFETY: these taps read the input, and `lanes` of each vector are channels.
                    unsafe {
                        let (zero, mut max) = (V::splat(0.0), V::splat(f32::NEG_INFINITY));
                        rows.for_each(
                            #[inline(always)]
                            |_, row| {
                                for at in columns.clone().map(|column| images.pixel(row, x, column) + channel) {
                                    max = max.at_least(rank(V::load_first(input.add(at), lanes)));
                                }
                            },
                        );
                        // In each lane, the first tap that reaches the maximum takes the gradient, and leaves zero for
                        // the rest.
                        let mut unclaimed = V::load_first(pooled.add((span.first + x) * channels + channel), lanes);
                        rows.for_each(
                            #[inline(always)]
                            |_, row| {
                                for at in columns.clone().map(|column| images.pixel(row, x, column) + channel) {
                                    let rank = rank(V::load_first(input.add(at), lanes));
                                    let sum = V::load_first(result.add(at), lanes) + rank.if_less(max, zero, unclaimed);
                                    sum.store_first(result.add(at), lanes);
                                    unclaimed = rank.if_less(max, unclaimed, zero);
                                }
                            },
                        );
                    }
                }
            }
        }
    }
}

/// Infinity in place of NaN.
#[inline(always)]
fn rank<V: Vector>(x: V) -> V {
    let infinity = x.constant(f32::INFINITY);
    x.if_less(infinity, x, infinity)
}
