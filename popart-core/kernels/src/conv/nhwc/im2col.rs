//! im2col and col2im on NHWC images.

use std::ops::Range;

use super::images::Images;
use crate::scratch::{elements, elements_mut};
use crate::vector::vectorised;
use crate::{ThreadPool, Window};

/// im2col: `[batch, spatial…, channels]` to `[batch, positions…, taps, channels]`.
#[derive(Clone, Debug)]
pub struct Unfold(Images);

impl Unfold {
    /// Plans the unfolding of images of this shape.
    pub fn new(shape: &[usize], window: &Window) -> Self {
        Self(Images::shaped(shape, window))
    }

    /// Unfolds `input`. Taps read zeros outside it.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], result: &mut [u8]) {
        let (images, input, result) = (&self.0, elements::<f32>(input), elements_mut(result));
        images.check(input, result, images.taps() * images.channels);
        let (rows, row_length) = (images.task_rows(), images.across.positions * images.taps() * images.channels);
        pool.chunks(result, rows * row_length, |task, chunk| {
            for (row, unfolded) in (task * rows..).zip(chunk.chunks_exact_mut(row_length)) {
                let (image, y) = (row / images.down.positions, row % images.down.positions);
                let inside = images.down.taps_at(y);
                if inside.len() < images.down.window.size || images.across.interior().len() < images.across.positions {
                    unfolded.fill(0.0);
                }
                for tap_y in inside {
                    let pixels = &input[images.row_of(image, images.down.element(y, tap_y) as usize)];
                    segments(images, tap_y).for_each(|(taps, inside)| unfolded[taps].copy_from_slice(&pixels[inside]));
                }
            }
        });
    }
}

/// col2im, the adjoint of [`Unfold`], which sums overlapping windows.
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
        images.check(result, input, images.taps() * images.channels);
        // Each task gathers into its own rows of the result, so no two add to the same pixel.
        let (down, rows, row_length) = (&images.down, images.task_rows(), images.across.length * images.channels);
        pool.chunks(result, rows * row_length, |task, chunk| {
            for (row, sums) in (task * rows..).zip(chunk.chunks_exact_mut(row_length)) {
                sums.fill(0.0);
                for tap_y in 0..down.window.size {
                    let Some(y) = down.position_reading(row % down.length, tap_y) else { continue };
                    let length = images.across.positions * images.taps() * images.channels;
                    let unfolded = &input[(row / down.length * down.positions + y) * length..][..length];
                    // SAFETY: an `Isa` is all that `vectorised` needs.
                    unsafe {
                        vectorised!(pool.isa(), V => for (taps, inside) in segments(images, tap_y) {
                            sums[inside].iter_mut().zip(&unfolded[taps]).for_each(|(sum, term)| *sum += term);
                        });
                    }
                }
            }
        });
    }
}

/// For one row of taps, each segment of an unfolded row, with the segment of the input row that it is a copy of.
#[inline(always)]
fn segments(images: &Images, tap_y: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    let (&Images { across, channels, .. }, taps) = (images, images.taps());
    (0..across.positions).flat_map(move |x| {
        let inside = across.taps_at(x);
        // Without dilation, neighbouring taps are contiguous on both sides.
        let together = if across.window.dilation == 1 { inside.len().max(1) } else { 1 };
        inside.step_by(together).map(move |tap_x| {
            let segment = |first: usize| first * channels..(first + together) * channels;
            (segment(x * taps + tap_y * across.window.size + tap_x), segment(across.element(x, tap_x) as usize))
        })
    })
}
