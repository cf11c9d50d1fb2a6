//! One output row of a depthwise convolution or a pooling.
//!
//! Common window sizes are register-blocked along the row, so that overlapping windows share their loads.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::images::{Images, RowSpan, TapRows};
use super::pixels::Pixels;
use crate::conv::combine::{Combine, MulAdd};
use crate::matmul::microkernel::Destination;
use crate::scratch::CACHE_LINE;
use crate::vector::integers::Integers;
use crate::vector::{opaque, prefetch_for_write, prefetch_l2, vectorised};
use crate::{Isa, WindowAxis};

/// How many neighbouring windows the general loop computes together.
const UNROLL: usize = 4;

/// The windows in a [`Strip`].
const STRIP: usize = 7;

/// A whole row of windows.
pub struct Row<'a, P: Pixels> {
    pub images: &'a Images,
    pub pixels: P,
    pub input: &'a [P::Element],
    pub weights: &'a [f32],
    pub span: RowSpan,
    pub taps: TapRows,
    /// The whole output.
    pub output: Destination,
}

impl<P: Pixels> Row<'_, P> {
    /// Computes the row.
    ///
    /// # Safety
    /// The input, the weights, the output and the post-ops must have the images' sizes, and nothing else may use this
    /// row of the output.
    pub unsafe fn run<C: Combine>(&self, isa: Isa) {
        let across = &self.images.across;
        let WindowAxis { size, stride, dilation, before, after } = across.window;
        // A strip has no dilation, and expects padding only within half a window of its ends.
        let fits = dilation == 1 && before.max(after) <= size as isize / 2 && across.positions >= STRIP;
        let fits = fits && self.images.deep.is_pointwise();
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match (size, stride) {
                (3, 1) if fits => vectorised!(isa, V => self.run_strips::<V, C, 3, 1>()),
                (3, 2) if fits => vectorised!(isa, V => self.run_strips::<V, C, 3, 2>()),
                (5, 1) if fits && C::HAS_WEIGHTS => {
                    vectorised!(isa, V => self.run_strips::<V, MulAdd, 5, 1>())
                }
                (5, 2) if fits && C::HAS_WEIGHTS => {
                    vectorised!(isa, V => self.run_strips::<V, MulAdd, 5, 2>())
                }
                (7, 1) if fits && C::HAS_WEIGHTS => {
                    vectorised!(isa, V => self.run_strips::<V, MulAdd, 7, 1>())
                }
                _ => vectorised!(isa, V => self.run_general::<V, C>()),
            }
        }
    }

    /// Computes the row a [`Strip`] at a time. The last strip may overlap the one before.
    ///
    /// # Safety
    /// As for [`Self::run`], and the processor must have `V`'s instruction set. The window must have this size and
    /// stride, and fit strips as `run` checks.
    #[inline(always)]
    unsafe fn run_strips<V: Integers, C: Combine, const SIZE: usize, const STRIDE: usize>(&self) {
        let (images @ &Images { down, across, channels, .. }, span) = (self.images, &self.span);
        let row_length = across.length * channels;
        let at_tap =
            |tap| images.row_of(span.image, 0).start as isize + down.element(span.y, tap) * row_length as isize;
        let top = self.input.as_ptr().wrapping_offset(at_tap(self.taps.rows.start));
        // The loops jump between pixels, which defeats the hardware prefetcher, so the next row is prefetched in order.
        let mut next_input = self.input.as_ptr().wrapping_offset(at_tap(down.window.size - 1)).wrapping_add(row_length);
        let size = self.pixels.output_size();
        let mut next_output =
            self.output.start.wrapping_byte_add((span.first + across.positions) * channels * size).cast_const();
        for x in (0..across.positions).step_by(STRIP).map(|x| x.min(across.positions - STRIP)) {
            let strip = Strip {
                pixels: &self.pixels,
                corner: top.wrapping_offset(across.element(x, 0) * channels as isize),
                weights: self.weights.as_ptr().wrapping_add(self.taps.rows.start * SIZE * channels),
                rows: self.taps.rows.len(),
                strides: [down.window.dilation * row_length, channels],
                inside: across.inside(across.element(x, 0), 1, (STRIP - 1) * STRIDE + SIZE),
            };
            for channel in (0..channels).step_by(V::LANES) {
                prefetch_stream(
                    &mut next_input,
                    STRIP * STRIDE * STRIDE * V::LANES * size_of::<P::Element>(),
                    prefetch_l2,
                );
                prefetch_stream(&mut next_output, STRIP * V::LANES * size, prefetch_for_write);
                // SAFETY: the windows are in the row, and these lanes are channels.
                unsafe {
                    // Separate arms let the compiler drop the masks for whole vectors.
                    match channels - channel {
                        lanes if lanes < V::LANES => {
                            let totals = strip.totals::<V, C, SIZE, STRIDE>(channel, lanes);
                            self.store::<V, C, _, _>(totals, x, channel, lanes)
                        }
                        _ => {
                            let totals = strip.totals::<V, C, SIZE, STRIDE>(channel, V::LANES);
                            self.store::<V, C, _, _>(totals, x, channel, V::LANES)
                        }
                    }
                }
            }
        }
    }

    /// Computes the row for any window.
    ///
    /// # Safety
    /// As for [`Self::run`], and the processor must have `V`'s instruction set.
    #[inline(always)]
    unsafe fn run_general<V: Integers, C: Combine>(&self) {
        let (across, mut x) = (&self.images.across, 0);
        let interior = across.interior();
        while x < across.positions {
            // SAFETY: the windows are in the row, and those that go together read the input with the same taps.
            unsafe {
                if interior.start <= x && x + UNROLL <= interior.end {
                    self.windows::<V, C, UNROLL, 2>(x);
                    x += UNROLL;
                } else {
                    self.windows::<V, C, 1, 4>(x);
                    x += 1;
                }
            }
        }
    }

    /// Every channel of `WINDOWS` windows, `VECTORS` vectors at a time while there are that many.
    ///
    /// # Safety
    /// As for [`Self::run`], and the processor must have `V`'s instruction set. The windows from `x` on must be in the
    /// row, and all have the same taps inside the input.
    #[inline(always)]
    unsafe fn windows<V: Integers, C: Combine, const WINDOWS: usize, const VECTORS: usize>(&self, x: usize) {
        let (channels, columns) = (self.images.channels, self.images.across.taps_at(x));
        let whole = channels - channels % (VECTORS * V::LANES);
        // SAFETY: the blocks cover the channels and no more.
        unsafe {
            for channel in (0..whole).step_by(VECTORS * V::LANES) {
                self.block::<V, C, WINDOWS, VECTORS>(x, &columns, channel, V::LANES);
            }
            for channel in (whole..channels).step_by(V::LANES) {
                self.block::<V, C, WINDOWS, 1>(x, &columns, channel, V::LANES.min(channels - channel));
            }
        }
    }

    /// Computes `VECTORS` vectors of channels for `WINDOWS` windows, in registers.
    ///
    /// # Safety
    /// As for [`Self::windows`]. `columns` must be those taps, and `lanes` of each vector must be channels.
    #[inline(always)]
    unsafe fn block<V: Integers, C: Combine, const WINDOWS: usize, const VECTORS: usize>(
        &self,
        x: usize,
        columns: &Range<usize>,
        channel: usize,
        lanes: usize,
    ) {
        let images @ Images { across, channels, .. } = self.images;
        // SAFETY: these taps read the input, and `lanes` of each vector are channels.
        unsafe {
            let mut totals = [[V::splat(C::START); VECTORS]; WINDOWS];
            self.taps.for_each(
                #[inline(always)]
                |row, input_row| {
                    for column in columns.clone() {
                        let from = self.input.as_ptr().add(images.pixel(input_row, x, column) + channel);
                        let weights = self
                            .weights
                            .as_ptr()
                            .wrapping_add((row * across.window.size + column) * channels + channel);
                        for vector in 0..VECTORS {
                            let at = vector * V::LANES;
                            let weight =
                                if C::HAS_WEIGHTS { V::load_first(weights.add(at), lanes) } else { V::splat(1.0) };
                            for (window, totals) in totals.iter_mut().enumerate() {
                                let element =
                                    self.pixels.load(from.add(window * across.window.stride * channels + at), lanes);
                                totals[vector] = C::combine(totals[vector], element, weight);
                            }
                        }
                    }
                },
            );
            self.store::<V, C, WINDOWS, VECTORS>(totals, x, channel, lanes);
        }
    }

    /// # Safety
    /// As for [`Self::run`]. The windows from `x` on must be in the row, and `lanes` of each vector must be channels.
    #[inline(always)]
    unsafe fn store<V: Integers, C: Combine, const WINDOWS: usize, const VECTORS: usize>(
        &self,
        totals: [[V; VECTORS]; WINDOWS],
        x: usize,
        channel: usize,
        lanes: usize,
    ) {
        let offset = (self.span.first + x) * self.images.channels + channel;
        // SAFETY: the caller says that these are windows of the row, and channels.
        unsafe { self.pixels.store::<V, C, _, _>(totals, self.output, [offset, channel], lanes) };
    }
}

/// Prefetches the next `bytes` of a stream.
#[inline(always)]
fn prefetch_stream<T>(stream: &mut *const T, bytes: usize, fetch: impl Fn(*const T)) {
    (0..bytes).step_by(CACHE_LINE).for_each(|at| fetch(stream.wrapping_byte_add(at)));
    *stream = stream.wrapping_byte_add(bytes);
}

/// [`STRIP`] neighbouring windows. Only the half window at each end can lie in the padding.
struct Strip<'a, P: Pixels> {
    pixels: &'a P,
    /// The first pixel and the first weights of the first row of taps that reads the input.
    corner: *const P::Element,
    weights: *const f32,
    rows: usize,
    /// The distances between rows of taps, and between pixels.
    strides: [usize; 2],
    /// Which of the columns under the windows are in the input.
    inside: Range<usize>,
}

impl<P: Pixels> Strip<'_, P> {
    /// Loads each element once, for all the windows that it is in.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. The strip's rows and `inside` columns must be in the input, and
    /// have `lanes` channels from `channel` on, as must the weights.
    #[inline(always)]
    unsafe fn totals<V: Integers, C: Combine, const SIZE: usize, const STRIDE: usize>(
        &self,
        channel: usize,
        lanes: usize,
    ) -> [[V; 1]; STRIP] {
        let ([row_stride, pixel], columns) = (self.strides, (STRIP - 1) * STRIDE + SIZE);
        // SAFETY: only elements of the input are read, and the caller says that `lanes` of each vector are channels.
        unsafe {
            let (mut totals, mut weight_at) = ([[V::splat(C::START)]; STRIP], channel);
            for row in 0..self.rows {
                let mut weights = [V::splat(1.0); SIZE];
                for weight in weights.iter_mut().filter(|_| C::HAS_WEIGHTS) {
                    *weight = V::load_first(self.weights.add(weight_at), lanes);
                    weight_at = opaque(weight_at + pixel);
                }
                let (mut elements, mut at) = ([V::splat(0.0); 2 * STRIP + 3], channel + row * row_stride);
                for (window, [total]) in totals.iter_mut().enumerate() {
                    for (tap, &weight) in weights.iter().enumerate() {
                        let column = window * STRIDE + tap;
                        // The window before has loaded the other columns.
                        if window == 0 || tap + STRIDE >= SIZE {
                            // The constant halves of these tests remove them for the columns in the middle.
                            let is_inside = (column >= SIZE / 2 || column >= self.inside.start)
                                && (column < columns - SIZE / 2 || column < self.inside.end);
                            let from = select_unpredictable(
                                is_inside,
                                self.corner.wrapping_add(at),
                                self.pixels.padding::<C>(),
                            );
                            (elements[column], at) = (self.pixels.load(from, lanes), opaque(at + pixel));
                        }
                        *total = C::combine(*total, elements[column], weight);
                    }
                }
            }
            totals
        }
    }
}
