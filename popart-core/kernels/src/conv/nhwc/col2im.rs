//! col2im on NHWC images: adding what each tap of each window holds to the pixel under it.

use super::images::Images;
use crate::scratch::{elements, elements_mut};
use crate::vector::rows::for_vectors;
use crate::vector::{Vector, vectorised};
use crate::{ThreadPool, Window};

/// `[batch, positions…, taps, channels]` to `[batch, spatial…, channels]`, with overlapping windows summed.
#[derive(Clone, Debug)]
pub struct Fold(Images);

impl Fold {
    /// Plans the folding into images of this shape.
    pub fn new(shape: &[usize], window: &Window) -> Self {
        Self(Images::shaped(shape, window))
    }

    /// Folds `input` into `result`.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], result: &mut [u8]) {
        let (images, input, result) = (&self.0, elements::<f32>(input), elements_mut(result));
        let (channels, window) = (images.channels, images.taps() * images.channels);
        images.check(result, input, window);
        self.for_each_tap(pool, result, |position, tap, sums| {
            let terms = &input[position * window + tap * channels..];
            // SAFETY: `terms` has as many windows as there are sums.
            unsafe { vectorised!(pool.isa(), V => sums.add::<V>(terms.as_ptr(), window, None)) }
        });
    }

    /// Folds the products of `[batch, positions…, channels]` and `[taps…, channels]`: a depthwise transposed convolution.
    pub fn run_weighted(&self, pool: &ThreadPool, input: &[u8], filters: &[u8], result: &mut [u8]) {
        let (images, [input, filters], result) = (&self.0, [input, filters].map(elements::<f32>), elements_mut(result));
        let channels = images.channels;
        images.check(result, input, channels);
        assert_eq!(filters.len(), images.taps() * channels, "the filters have the wrong size");
        self.for_each_tap(pool, result, |position, tap, sums| {
            let (terms, weights) = (input[position * channels..].as_ptr(), filters[tap * channels..].as_ptr());
            // SAFETY: `terms` has as many pixels as there are sums, and each tap has a weight for each channel.
            unsafe { vectorised!(pool.isa(), V => sums.add::<V>(terms, channels, Some(weights))) }
        });
    }

    /// Zeroes the result, and calls `add(position, tap, sums)` for the pixels under a tap along each row of positions.
    fn for_each_tap(&self, pool: &ThreadPool, result: &mut [f32], add: impl Fn(usize, usize, Sums<'_>) + Sync) {
        let images @ &Images { deep, down, across, channels, .. } = &self.0;
        // Each task gathers into its own rows of the result, so no two add to the same pixel.
        let (rows, row_length) = (images.task_rows(), across.length * channels);
        pool.chunks(result, rows * row_length, |task, chunk| {
            for (row, sums) in (task * rows..).zip(chunk.chunks_exact_mut(row_length)) {
                sums.fill(0.0);
                let (plane, y) = (row / down.length, row % down.length);
                for (tap_z, z) in deep.taps_reading(plane % deep.length) {
                    for (tap_y, y) in down.taps_reading(y) {
                        let first =
                            ((plane / deep.length * deep.positions + z) * down.positions + y) * across.positions;
                        for tap_x in 0..across.window.size {
                            let xs = across.positions_of(tap_x);
                            if !xs.is_empty() {
                                let pixels = &mut sums[images.pixel(0, xs.start, tap_x)..];
                                let sums = Sums { pixels, count: xs.len(), stride: across.window.stride, channels };
                                let tap = (tap_z * down.window.size + tap_y) * across.window.size + tap_x;
                                add(first + xs.start, tap, sums);
                            }
                        }
                    }
                }
            }
        });
    }
}

/// `count` pixels that are `stride` pixels apart.
struct Sums<'a> {
    pixels: &'a mut [f32],
    count: usize,
    stride: usize,
    channels: usize,
}

impl Sums<'_> {
    /// Adds pixels that are `step` elements apart, each times the weights if there are any.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. `terms` must have those pixels, and `weights` one.
    #[inline(always)]
    unsafe fn add<V: Vector>(self, terms: *const f32, step: usize, weights: Option<*const f32>) {
        for index in 0..self.count {
            let sums = self.pixels[index * self.stride * self.channels..][..self.channels].as_mut_ptr();
            // SAFETY: all three have these channels.
            unsafe {
                for_vectors::<V>(
                    self.channels,
                    #[inline(always)]
                    |at, lanes| {
                        let (sum, term) =
                            (V::load_first(sums.add(at), lanes), V::load_first(terms.add(index * step + at), lanes));
                        let sum = match weights {
                            Some(weights) => term.mul_add(V::load_first(weights.add(at), lanes), sum),
                            None => sum + term,
                        };
                        sum.store_first(sums.add(at), lanes);
                    },
                );
            }
        }
    }
}
