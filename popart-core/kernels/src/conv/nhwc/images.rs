//! The geometry of a window sliding over a batch of NHWC images.

use std::ops::Range;

use crate::Window;
use crate::conv::ConvSpec;
use crate::conv::geometry::SlidingAxis;
use crate::matmul::Epilogue;
use crate::size::{TOO_LARGE, product};
use crate::threads::Disjoint;
use crate::vector::MAX_LANES;

/// The fewest elements that are worth handing to another thread.
const MIN_TASK_ELEMENTS: usize = 1 << 16;
/// The most bytes that any packing takes for one weight: an `f32`, in a vector and a pair of rows that are otherwise
/// empty.
const PACKED_BYTES: usize = size_of::<f32>() * MAX_LANES * 2;

/// A batch of images, and how the window slides down and across them. A volume is a stack of *planes*, and an image is one.
#[derive(Clone, Copy, Debug)]
pub struct Images {
    pub batch: usize,
    pub deep: SlidingAxis,
    pub down: SlidingAxis,
    pub across: SlidingAxis,
    pub channels: usize,
}

/// The operands of a convolution or a pooling, whose input, output and epilogue were checked against its [`Images`].
pub struct ConvOperands<'a> {
    pub input: &'a [f32],
    /// Packed, if the algorithm packs them. Each algorithm checks their size itself.
    pub filters: &'a [f32],
    pub output: Disjoint<'a, f32>,
    pub epilogue: &'a Epilogue<'a>,
}

/// Some positions of one row of an image.
pub struct RowSpan {
    /// The number of its plane of positions, counted through the whole batch.
    pub image: usize,
    pub y: usize,
    pub xs: Range<usize>,
    /// The number of its first position, counted through the whole batch.
    pub first: usize,
}

/// The rows of taps that read the input at one row of positions.
pub struct TapRows {
    pub planes: Range<usize>,
    pub rows: Range<usize>,
    /// The rows of taps in a plane of the window.
    height: usize,
    /// The row of the input under the first tap, and the distances to those under the next plane and the next row of taps.
    first: isize,
    steps: [usize; 2],
}

impl TapRows {
    /// Calls `visit` with each one's number in the window, and the number of the row that it reads in the whole batch.
    #[inline(always)]
    pub fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        for plane in self.planes.clone() {
            for row in self.rows.clone() {
                let distance = plane.wrapping_mul(self.steps[0]).wrapping_add(row * self.steps[1]);
                visit(plane * self.height + row, distance.wrapping_add_signed(self.first));
            }
        }
    }
}

impl Images {
    /// Panics unless there are one to three spatial axes, and the input, the output and the window all have elements.
    fn new(batch: usize, spatial: &[usize], channels: usize, window: &Window) -> Self {
        let [deep, down, across] = SlidingAxis::three(window, spatial);
        let images = Self { batch, deep, down, across, channels };
        assert!(images.elements() > 0 && images.positions() > 0 && images.taps() > 0, "the window is empty");
        images
    }

    /// Images of `[batch, spatial…, channels]`.
    pub fn shaped(shape: &[usize], window: &Window) -> Self {
        Self::new(shape[0], &shape[1..shape.len() - 1], shape[shape.len() - 1], window)
    }

    /// Panics unless the filters' size, packed or not, can be worked out without wrapping.
    pub fn of(spec: &ConvSpec) -> Self {
        assert!(
            spec.filters > 0 && [spec.channels, spec.filters].iter().all(|count| count.is_multiple_of(spec.groups))
        );
        let images = Self::new(spec.batch, &spec.spatial, spec.channels, &spec.window);
        let packed = product([images.taps(), spec.channels / spec.groups, spec.filters, PACKED_BYTES]);
        assert!(packed < TOO_LARGE, "the filters are too large");
        images
    }

    pub fn axes(&self) -> [SlidingAxis; 3] {
        [self.deep, self.down, self.across]
    }

    /// The same images under a window of one tap.
    pub fn pointwise(&self) -> Self {
        let [deep, down, across] = self.axes().map(|axis| SlidingAxis::new(SlidingAxis::UNIT.window, axis.length));
        Self { deep, down, across, ..*self }
    }

    pub fn elements(&self) -> usize {
        product([self.batch, self.deep.length, self.down.length, self.across.length, self.channels])
    }

    /// How many windows there are in the whole batch.
    pub fn positions(&self) -> usize {
        product([self.position_rows(), self.across.positions])
    }

    /// How many rows of windows there are in the whole batch.
    pub fn position_rows(&self) -> usize {
        product([self.batch, self.deep.positions, self.down.positions])
    }

    pub fn taps(&self) -> usize {
        product(self.axes().map(|axis| axis.window.size))
    }

    /// Panics unless `images` has the input's size, and `by_position` has `width` elements for each position.
    pub fn check<T>(&self, images: &[T], by_position: &[T], width: usize) {
        let lengths = [self.elements(), product([self.positions(), width])];
        assert_eq!([images.len(), by_position.len()], lengths, "an operand has the wrong size");
    }

    #[inline(always)]
    pub fn tap_rows(&self, span: &RowSpan) -> TapRows {
        let Self { deep, down, .. } = self;
        let (image, z) = (span.image / deep.positions, span.image % deep.positions);
        let plane = (image * deep.length) as isize + deep.element(z, 0);
        TapRows {
            planes: deep.taps_at(z),
            rows: down.taps_at(span.y),
            height: down.window.size,
            first: plane.wrapping_mul(down.length as isize).wrapping_add(down.element(span.y, 0)),
            steps: [deep.window.dilation.wrapping_mul(down.length), down.window.dilation],
        }
    }

    /// The offset of the pixel that a tap reads at position `x`, in a row that is numbered through the whole batch.
    #[inline(always)]
    pub fn pixel(&self, row: usize, x: usize, tap: usize) -> usize {
        (row * self.across.length + self.across.element(x, tap) as usize) * self.channels
    }

    /// The offset of the pixel that a tap reads at a position of a plane, which must not be in the padding.
    #[inline(always)]
    pub fn offset(&self, image: usize, [y, x]: [usize; 2], [tap_y, tap_x]: [usize; 2]) -> usize {
        self.pixel(image * self.down.length + self.down.element(y, tap_y) as usize, x, tap_x)
    }

    /// The elements of a row of pixels.
    pub fn row_of(&self, image: usize, row: usize) -> Range<usize> {
        let (row, length) = (image * self.down.length + row, self.across.length * self.channels);
        row * length..(row + 1) * length
    }

    /// These positions, split at the ends of rows.
    pub fn row_spans(&self, positions: Range<usize>) -> impl Iterator<Item = RowSpan> {
        row_spans([self.down.positions, self.across.positions], positions)
    }

    /// How many rows of positions make a task, where each tap costs about a load for each channel.
    pub fn task_rows(&self) -> usize {
        MIN_TASK_ELEMENTS.div_ceil(product([self.across.positions, self.taps(), self.channels]))
    }
}

/// Some cells of a batch of `height` by `width` grids, split at the ends of rows.
pub fn row_spans([height, width]: [usize; 2], places: Range<usize>) -> impl Iterator<Item = RowSpan> {
    (places.start / width..places.end.div_ceil(width)).map(move |row| {
        let (first, end) = (places.start.max(row * width), places.end.min((row + 1) * width));
        RowSpan { image: row / height, y: row % height, xs: first - row * width..end - row * width, first }
    })
}
