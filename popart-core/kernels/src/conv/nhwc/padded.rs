//! Images with their padding written out, so that the microkernel can read every window in place.

use std::ops::Range;

use super::images::{Images, row_spans};
use crate::conv::geometry::SlidingAxis;
use crate::matmul::matrix::Matrix;
use crate::matmul::panels::Format;
use crate::matmul::rounding::round_rows;
use crate::partition::overlap;
use crate::scratch::{bytes_for, take};
use crate::size::product;
use crate::vector::MAX_LANES;
use crate::{Isa, ThreadPool};

/// The fewest elements that are worth handing to another thread.
const MIN_TASK_ELEMENTS: usize = 1 << 14;

/// The layout of the padded images. Offsets count `f32`s, or the pairs of `bf16` that are taken for them.
#[derive(Clone, Debug)]
pub struct Padded {
    images: Images,
    groups: usize,
    isa: Isa,
    /// The format of the filters, if the images are rounded to `bf16` to match them.
    rounding: Option<Format>,
    /// Whether the input has to be copied, to pad it or to round it.
    copies: bool,
    /// The rows of an image, and the pixels of a row.
    size: [usize; 2],
    /// The distances between rows, pixels and groups.
    strides: [usize; 3],
}

impl Padded {
    pub fn new(images: Images, groups: usize, isa: Isa, rounding: Option<Format>) -> Self {
        let axes = [images.down, images.across];
        let is_inside = |axis: &SlidingAxis| axis.window.before == 0 && axis.interior().len() == axis.positions;
        let copies = rounding.is_some() || !axes.iter().all(is_inside);
        let covered = |axis: SlidingAxis| {
            (axis.element(axis.positions - 1, axis.window.size - 1) + axis.window.before) as usize + 1
        };
        let size = axes.map(|axis| if copies { covered(axis) } else { axis.length });
        let group = rounding.unwrap_or(Format::F32).steps(images.channels / groups);
        // Rounding writes whole vectors, so a row has one to spare.
        let row = if copies {
            (product([size[1], groups, group]) + MAX_LANES).next_multiple_of(MAX_LANES)
        } else {
            size[1] * images.channels
        };
        Self { images, groups, isa, rounding, copies, size, strides: [row, groups * group, group] }
    }

    /// Where the window at `x` starts in a row of positions, which are numbered through the whole batch.
    pub fn window(&self, output_row: usize, x: usize) -> usize {
        let Images { down, across, .. } = &self.images;
        let row = output_row / down.positions * self.size[0] + output_row % down.positions * down.window.stride;
        row * self.strides[0] + x * across.window.stride * self.strides[1]
    }

    /// Whether the windows are evenly spaced through all rows and images, and so need no indirection buffer.
    pub fn is_evenly_spaced(&self) -> bool {
        !self.copies && self.images.down.is_pointwise() && self.images.across.is_pointwise()
    }

    /// Where each tap lies in a window.
    pub fn taps(&self) -> impl Iterator<Item = usize> {
        let (down, across, [row, pixel, _]) = (self.images.down.window, self.images.across.window, self.strides);
        (0..down.size)
            .flat_map(move |y| (0..across.size).map(move |x| y * down.dilation * row + x * across.dilation * pixel))
    }

    /// Where a group's channels start in a pixel.
    pub fn group(&self, group: usize) -> usize {
        group * self.strides[2]
    }

    fn copied_elements(&self) -> usize {
        if self.copies { product([self.images.batch, self.size[0], self.strides[0]]) } else { 0 }
    }

    pub fn scratch_bytes(&self) -> usize {
        bytes_for::<f32>(self.copied_elements())
    }

    /// The padded form of `input`, which is split off `scratch` if it is a copy.
    pub fn of<'a, 's: 'a>(&self, pool: &ThreadPool, input: &'a [f32], scratch: &mut &'s mut [u8]) -> &'a [f32] {
        assert_eq!(input.len(), self.images.elements());
        if !self.copies {
            return input;
        }
        let (padded, Images { down, across, .. }) = (take(scratch, self.copied_elements()), &self.images);
        let pixels = across.inside(across.element(0, 0), 1, self.size[1]);
        // A signal is one long row, which must be shared out too. Rounding writes beyond its part, so it takes whole rows.
        let length = MIN_TASK_ELEMENTS.next_multiple_of(if self.rounding.is_some() { self.strides[0] } else { 1 });
        pool.chunks(padded, length, |task, chunk| {
            for span in row_spans([self.size[0], self.strides[0]], task * length..task * length + chunk.len()) {
                let to = &mut chunk[span.first - task * length..][..span.xs.len()];
                match usize::try_from(span.y as isize - down.window.before) {
                    Ok(y) if y < down.length && !pixels.is_empty() => {
                        self.copy_row(&input[self.images.row_of(span.image, y)], &pixels, span.xs, to);
                    }
                    _ => to.fill(0.0),
                }
            }
        });
        padded
    }

    /// Copies a row of pixels to those places of a padded row that aren't padding. `to` is this `part` of that row.
    fn copy_row(&self, from: &[f32], pixels: &Range<usize>, part: Range<usize>, to: &mut [f32]) {
        let (Images { across, channels, .. }, [_, pixel, group]) = (self.images, self.strides);
        let from =
            &from[(pixels.start as isize - across.window.before) as usize * channels..][..pixels.len() * channels];
        let inside = overlap(&part, &(pixels.start * pixel..pixels.end * pixel));
        let (before, rest) = to.split_at_mut(inside.start - part.start);
        if let Some(format) = self.rounding {
            // A group of an odd number of channels has a zero to fill its last pair.
            let length = if (channels / self.groups).is_multiple_of(2) { from.len() } else { channels / self.groups };
            let size = [from.len() / length, length];
            // SAFETY: these are all of `from`, and the row holds them and a vector more.
            unsafe {
                round_rows(self.isa, format, Matrix::rows(from.as_ptr(), length), size, rest.as_mut_ptr(), group)
            };
        } else if !inside.is_empty() {
            rest[..inside.len()].copy_from_slice(&from[inside.start - pixels.start * pixel..][..inside.len()]);
        }
        before.fill(0.0);
        rest[inside.len()..].fill(0.0);
    }
}
