//! Images with their padding written out, so that the microkernel can read every window in place.

use std::ops::Range;

use super::images::{Images, row_spans};
use crate::conv::geometry::SlidingAxis;
use crate::matmul::matrix::Matrix;
use crate::matmul::microkernel::{LeftBlock, RowOffsets};
use crate::matmul::panels::Format;
use crate::matmul::rounding::round_rows;
use crate::partition::overlap;
use crate::scratch::{bytes_for, elements, take};
use crate::size::product;
use crate::vector::{MAX_LANES, vectorised};
use crate::{Isa, ThreadPool};

/// The fewest words that are worth handing to another thread.
const MIN_TASK_WORDS: usize = 1 << 14;
/// The most words in a pixel of floats for which a row of taps is read as one segment. Longer segments would make blocks
/// too deep.
const MAX_JOINED_WORDS: usize = 32;

/// What the images hold, and what the microkernel is to find in each word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conversion {
    /// An `f32`, as it is.
    Floats,
    /// `f32`s that are rounded to `bf16`, to match filters of this format.
    Rounded(Isa, Format),
    /// Four bytes, made unsigned. Each group's channels fill whole words.
    Bytes { is_signed: bool },
}

/// The layout of the padded images. Offsets count words, which are taken for `f32`s.
#[derive(Clone, Debug)]
pub struct Padded {
    images: Images,
    groups: usize,
    conversion: Conversion,
    /// Whether the input has to be copied, to pad it or to convert it.
    copies: bool,
    /// The planes of an image, the rows of a plane, and the pixels of a row.
    size: [usize; 3],
    /// The distances between rows, pixels and groups.
    strides: [usize; 3],
    /// Where each segment of the inner dimension lies in a window.
    pub segments: Vec<usize>,
}

impl Padded {
    pub fn new(images: Images, groups: usize, conversion: Conversion) -> Self {
        let (axes, channels) = (images.axes(), images.channels / groups);
        let (group, converts) = match conversion {
            Conversion::Floats => (channels, false),
            Conversion::Rounded(_, format) => (format.steps(channels), true),
            Conversion::Bytes { is_signed } => (channels.div_ceil(4), is_signed || !channels.is_multiple_of(4)),
        };
        let is_inside = |axis: &SlidingAxis| axis.window.before == 0 && axis.interior().len() == axis.positions;
        let (copies, is_bytes) =
            (converts || !axes.iter().all(is_inside), matches!(conversion, Conversion::Bytes { .. }));
        let size = axes.map(|axis| if copies { axis.covered() } else { axis.length });
        let (row, pixel) = (product([size[2], groups, group]), groups * group);
        // Rounding writes whole vectors, so a row has one to spare.
        let row = if copies && !is_bytes { (row + MAX_LANES).next_multiple_of(MAX_LANES) } else { row };
        let mut padded =
            Self { images, groups, conversion, copies, size, strides: [row, pixel, group], segments: vec![] };
        let across = images.across.window;
        let joins = groups == 1 && across.dilation == 1 && (is_bytes || images.channels <= MAX_JOINED_WORDS);
        padded.segments = padded.taps().step_by(if joins { across.size } else { 1 }).collect();
        padded
    }

    /// Where the window at `x` starts in a row of positions, which are numbered through the whole batch.
    pub fn window(&self, output_row: usize, x: usize) -> usize {
        let Images { deep, down, across, .. } = &self.images;
        let (plane, y) = (output_row / down.positions, output_row % down.positions);
        let plane = plane / deep.positions * self.size[0] + plane % deep.positions * deep.window.stride;
        let row = plane * self.size[1] + y * down.window.stride;
        row * self.strides[0] + x * across.window.stride * self.strides[1]
    }

    /// Whether the windows are evenly spaced through all rows and images, and so need no indirection buffer.
    pub fn is_evenly_spaced(&self) -> bool {
        self.images.axes().iter().all(SlidingAxis::is_pointwise) && self.strides[0] == self.size[2] * self.strides[1]
    }

    /// The left block for some windows of `padded`. It may fill `table` as its indirection buffer.
    pub fn windows(&self, padded: &[f32], positions: Range<usize>, table: &mut [usize]) -> LeftBlock {
        let (segments, step) = (&self.segments[..], self.window(0, 1));
        if self.is_evenly_spaced() {
            return LeftBlock { segments, ..LeftBlock::rows(padded[positions.start * step..].as_ptr(), step) };
        }
        for span in self.images.row_spans(positions.clone()) {
            let first = self.window(span.image * self.images.down.positions + span.y, span.xs.start);
            let offsets = table[span.first - positions.start..][..span.xs.len()].iter_mut();
            offsets.enumerate().for_each(|(index, offset)| *offset = first + index * step);
        }
        LeftBlock { start: padded.as_ptr(), rows: RowOffsets::Indirect(table.as_ptr()), segments, step: 1 }
    }

    /// Where each tap lies in a window.
    pub fn taps(&self) -> impl Iterator<Item = usize> {
        let ([deep, down, across], [row, pixel, _]) = (self.images.axes(), self.strides);
        let along = |SlidingAxis { window, .. }, start: usize, stride: usize| {
            (0..window.size).map(move |tap| start + tap * window.dilation * stride)
        };
        let rows = along(deep, 0, self.size[1] * row).flat_map(move |start| along(down, start, row));
        rows.flat_map(move |start| along(across, start, pixel))
    }

    /// Where a group's channels start in a pixel.
    pub fn group(&self, group: usize) -> usize {
        group * self.strides[2]
    }

    fn copied_words(&self) -> usize {
        if self.copies { product([self.images.batch, self.size[0], self.size[1], self.strides[0]]) } else { 0 }
    }

    pub fn scratch_bytes(&self) -> usize {
        bytes_for::<f32>(self.copied_words())
    }

    /// `input` padded with the word `fill`. It is split off `scratch` if it is a copy.
    pub fn of<'a, 's: 'a, T: bytemuck::Pod + Sync>(
        &self,
        pool: &ThreadPool,
        input: &'a [T],
        fill: f32,
        scratch: &mut &'s mut [u8],
    ) -> &'a [f32] {
        let is_bytes = matches!(self.conversion, Conversion::Bytes { .. });
        assert_eq!((input.len(), size_of::<T>()), (self.images.elements(), if is_bytes { 1 } else { 4 }));
        if !self.copies {
            return elements(bytemuck::cast_slice(input));
        }
        let (padded, Images { deep, down, across, .. }) = (take(scratch, self.copied_words()), &self.images);
        let pixels = across.inside(across.element(0, 0), 1, self.size[2]);
        // A signal is one long row, which must be shared out too. Rounding writes beyond its part, so it takes whole rows.
        let length = MIN_TASK_WORDS.next_multiple_of(match self.conversion {
            Conversion::Floats => 1,
            Conversion::Rounded(..) => self.strides[0],
            Conversion::Bytes { .. } => self.strides[1],
        });
        pool.chunks(padded, length, |task, chunk| {
            for span in row_spans([self.size[1], self.strides[0]], task * length..task * length + chunk.len()) {
                let to = &mut chunk[span.first - task * length..][..span.xs.len()];
                let unpadded = |axis: &SlidingAxis, at: usize| {
                    at.checked_add_signed(-axis.window.before).filter(|&at| at < axis.length && !pixels.is_empty())
                };
                let (Some(z), Some(y)) = (unpadded(deep, span.image % self.size[0]), unpadded(down, span.y)) else {
                    to.fill(fill);
                    continue;
                };
                let first = (pixels.start as isize - across.window.before) as usize * self.images.channels;
                let plane = span.image / self.size[0] * deep.length + z;
                let from = &input[self.images.row_of(plane, y)][first..][..pixels.len() * self.images.channels];
                let inside = overlap(&span.xs, &(pixels.start * self.strides[1]..pixels.end * self.strides[1]));
                let (before, rest) = to.split_at_mut(inside.start - span.xs.start);
                if !inside.is_empty() {
                    let skipped = inside.start - pixels.start * self.strides[1];
                    self.convert(pool.isa(), bytemuck::cast_slice(from), skipped..skipped + inside.len(), fill, rest);
                }
                before.fill(fill);
                rest[inside.len()..].fill(fill);
            }
        });
        padded
    }

    /// Writes some of the `words` that a row of pixels becomes.
    fn convert(&self, isa: Isa, pixels: &[u8], words: Range<usize>, fill: f32, to: &mut [f32]) {
        let (channels, group) = (self.images.channels / self.groups, self.strides[2]);
        match self.conversion {
            Conversion::Floats => to[..words.len()].copy_from_slice(&elements(pixels)[words]),
            Conversion::Rounded(isa, format) => {
                // A group of an odd number of channels has a zero to fill its last pair.
                let from = elements::<f32>(pixels);
                let length = if channels.is_multiple_of(2) { from.len() } else { channels };
                let (rows, size) = (Matrix::rows(from.as_ptr(), length), [from.len() / length, length]);
                // SAFETY: these are all of `from`, and the row holds them and a vector more.
                unsafe { round_rows(isa, format, rows, size, to.as_mut_ptr(), group) };
            }
            Conversion::Bytes { is_signed } => {
                let (from, to) = (&pixels[words.start / group * channels..], &mut to[..words.len()]);
                // SAFETY: an `Isa` is all that this needs.
                unsafe { vectorised!(isa, _V => copy_bytes(from, channels, u8::from(is_signed) << 7, fill, to)) }
            }
        }
    }
}

/// Copies groups of `channels` bytes, with a bit flipped in each, and fills each group up to whole words.
#[inline(always)]
fn copy_bytes(from: &[u8], channels: usize, flip: u8, fill: f32, to: &mut [f32]) {
    let (to, fill) = (bytemuck::cast_slice_mut::<_, u8>(to), fill.to_ne_bytes()[0]);
    let copy = |to: &mut [u8], from: &[u8]| to.iter_mut().zip(from).for_each(|(to, from)| *to = from ^ flip);
    match channels {
        _ if channels.is_multiple_of(4) => copy(to, from),
        // Most networks start with these.
        3 => {
            for (to, &[red, green, blue]) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
                *to = [red ^ flip, green ^ flip, blue ^ flip, fill];
            }
        }
        _ => {
            to.fill(fill);
            to.chunks_mut(channels.next_multiple_of(4))
                .zip(from.chunks(channels))
                .for_each(|(to, from)| copy(to, from));
        }
    }
}
