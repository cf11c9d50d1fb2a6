//! The gradient of a depthwise convolution's filters, as a direct loop with vectors along the channels.

use std::ops::Range;

use super::images::Images;
use crate::Isa;
use crate::partition::overlap;
use crate::vector::rows::for_vectors;
use crate::vector::{Vector, prefetch_l2, vectorised};

/// Stores in `sums` the gradient of `[taps…, channels]` over some whole rows of positions.
pub fn sum(isa: Isa, images: &Images, positions: Range<usize>, [input, output]: [&[f32]; 2], sums: &mut [f32]) {
    let Images { across, channels, .. } = *images;
    images.check(input, output, channels);
    assert!(sums.len() == images.taps() * channels && positions.end <= images.positions());
    sums.fill(0.0);
    for span in images.row_spans(positions) {
        images.tap_rows(&span).for_each(|tap_row, input_row| {
            let row = Row {
                images,
                input: input[input_row * across.length * channels..].as_ptr(),
                output: output[(span.first - span.xs.start) * channels..].as_ptr(),
                sums: sums[tap_row * across.window.size * channels..].as_mut_ptr(),
            };
            let mut tap = 0;
            while tap < across.window.size {
                // SAFETY: these are whole rows of all three, and the window has these taps.
                tap += unsafe {
                    match across.window.size - tap {
                        7.. => vectorised!(isa, V => row.add::<V, 7>(tap)),
                        5.. => vectorised!(isa, V => row.add::<V, 5>(tap)),
                        3.. => vectorised!(isa, V => row.add::<V, 3>(tap)),
                        _ => vectorised!(isa, V => row.add::<V, 1>(tap)),
                    }
                };
            }
        });
    }
}

/// A row of the output's gradient, a row of the input, and the sums of the row of taps that joins them.
struct Row<'a> {
    images: &'a Images,
    input: *const f32,
    output: *const f32,
    sums: *mut f32,
}

impl Row<'_> {
    /// Adds to the sums of `TAPS` taps from `first` on, and gives that number.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. The rows must be whole, and the window must have these taps.
    #[inline(always)]
    unsafe fn add<V: Vector, const TAPS: usize>(&self, first: usize) -> usize {
        let Images { down, across, channels, .. } = *self.images;
        let interior = overlap(&across.positions_of(first), &across.positions_of(first + TAPS - 1));
        let next_rows = [down.window.stride * across.length * channels, across.positions * channels];
        // SAFETY: a tap's pixel is read only if it is in the row, and `lanes` of each vector are channels.
        unsafe {
            for_vectors::<V>(
                channels,
                #[inline(always)]
                |channel, lanes| {
                    let mut totals = [V::splat(0.0); TAPS];
                    for x in 0..across.positions {
                        let (gradient, start) = (self.output.add(x * channels + channel), across.element(x, first));
                        let pixel =
                            self.input.wrapping_offset(start.wrapping_mul(channels as isize)).wrapping_add(channel);
                        // The loop jumps between pixels, which defeats the hardware prefetcher.
                        prefetch_l2(pixel.wrapping_add(next_rows[0]));
                        prefetch_l2(gradient.wrapping_add(next_rows[1]));
                        let (gradient, step) = (V::load_first(gradient, lanes), across.window.dilation);
                        if interior.contains(&x) {
                            for (tap, total) in totals.iter_mut().enumerate() {
                                *total =
                                    V::load_first(pixel.add(tap * step * channels), lanes).mul_add(gradient, *total);
                            }
                            continue;
                        }
                        for (tap, total) in totals.iter_mut().enumerate() {
                            if (tap * step).wrapping_add_signed(start) < across.length {
                                let pixel = pixel.wrapping_add((tap * step).wrapping_mul(channels));
                                *total = V::load_first(pixel, lanes).mul_add(gradient, *total);
                            }
                        }
                    }
                    for (tap, total) in totals.into_iter().enumerate() {
                        let sum = self.sums.add((first + tap) * channels + channel);
                        (V::load_first(sum, lanes) + total).store_first(sum, lanes);
                    }
                },
            );
        }
        TAPS
    }
}
