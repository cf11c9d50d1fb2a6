//! The input under a rectangle of positions, laid out so that each tap reads one contiguous run.
//!
//! The padding is written out, and a strided axis is split into its phases, in each of which the window moves by one. Each
//! channel, plane of taps and pair of phases has a *sheet*. A run goes through a sheet's rows, gaps and all.

use std::ops::Range;

use crate::conv::ConvSpec;
use crate::conv::geometry::SlidingAxis;
use crate::partition::even_part;
use crate::scratch::padded_stride;
use crate::size::product;
use crate::vector::{MAX_LANES, Vector, barrier, prefetch_l2, vectorised};
use crate::{Isa, WindowAxis};

/// About the most elements in a patch, which stays in L2.
const MAX_ELEMENTS: usize = 48 << 10;
/// The least and the most positions to aim for in a rectangle. The few sheets of a depthwise patch stay in L1.
const POSITIONS: [usize; 2] = [256, 2048];

/// Some positions of one plane.
pub struct Rectangle {
    z: usize,
    pub ys: Range<usize>,
    pub xs: Range<usize>,
}

#[derive(Clone, Debug)]
pub struct Patch {
    deep: SlidingAxis,
    down: Phased,
    across: Phased,
    /// Those of one group.
    channels: usize,
    /// Where the run of each tap of each channel starts.
    pub offsets: Vec<usize>,
}

/// An axis that is split into phases.
#[derive(Clone, Debug)]
struct Phased {
    axis: SlidingAxis,
    /// The remainders by the stride at which there are taps, in order.
    phases: Vec<usize>,
    /// The positions in a rectangle, and how many places further the last tap reads.
    size: usize,
    reach: usize,
}

impl Phased {
    fn new(axis: SlidingAxis) -> Self {
        let WindowAxis { size, stride, dilation, .. } = axis.window;
        let mut phases = Vec::from_iter((0..size.min(stride)).map(|tap| tap * dilation % stride));
        phases.sort_unstable();
        phases.dedup();
        Self { axis, phases, size: axis.positions, reach: (size - 1) * dilation / stride }
    }

    fn span(&self) -> usize {
        self.size + self.reach
    }

    fn parts(&self) -> usize {
        self.axis.positions.div_ceil(self.size)
    }

    fn part(&self, number: usize) -> Range<usize> {
        number * self.size..self.axis.positions.min((number + 1) * self.size)
    }

    /// For each tap, the number of its phase and its first place there.
    fn taps(&self) -> impl Iterator<Item = (usize, usize)> + Clone {
        let WindowAxis { size, stride, dilation, .. } = self.axis.window;
        (0..size)
            .map(move |tap| (self.phases.partition_point(|&it| it < tap * dilation % stride), tap * dilation / stride))
    }

    /// The element at a phase's first place, and which of its places are in the input.
    #[inline(always)]
    fn places(&self, positions: &Range<usize>, phase: usize) -> (isize, Range<usize>) {
        let first = self.axis.element(positions.start, 0) + phase as isize;
        (first, self.axis.inside(first, self.axis.window.stride, positions.len() + self.reach))
    }
}

impl Patch {
    /// The layout, without its offsets yet.
    pub fn new(spec: &ConvSpec) -> Self {
        let mut axes = SlidingAxis::three(&spec.window, &spec.spatial);
        assert!(
            axes.iter().all(|axis| axis.positions.min(axis.length).min(axis.window.size) > 0),
            "the window is empty"
        );
        if axes.iter().all(SlidingAxis::is_pointwise) {
            let all = SlidingAxis::new(SlidingAxis::UNIT.window, product(axes.map(|axis| axis.length)));
            axes = [SlidingAxis::UNIT, SlidingAxis::UNIT, all];
        }
        let [down, across] = [axes[1], axes[2]].map(Phased::new);
        let mut patch =
            Self { deep: axes[0], down, across, channels: spec.channels / spec.groups, offsets: Vec::new() };
        let positions =
            (MAX_ELEMENTS / patch.sheets()).min(2 * POSITIONS[1] / patch.phases()).clamp(POSITIONS[0], POSITIONS[1]);
        // A rectangle is a few times as long as the window reaches, so that little is copied twice.
        let Self { down, across, .. } = &mut patch;
        let least_rows = (4 * down.reach).clamp(1, down.size);
        across.size = even_part(across.size, (positions / least_rows).max(POSITIONS[0]).max(8 * across.reach), 1);
        if across.parts() > 1 {
            across.size = across.size.next_multiple_of(4 * MAX_LANES);
        }
        down.size = even_part(down.size, (positions / across.size).max(least_rows), 1);
        patch
    }

    pub fn with_offsets(self) -> Self {
        let (Self { down, across, .. }, mut offsets) = (&self, Vec::new());
        for layer in 0..product([self.channels, self.deep.window.size]) {
            for (phase_y, y) in down.taps() {
                let sheet = |phase_x| (layer * down.phases.len() + phase_y) * across.phases.len() + phase_x;
                offsets.extend(across.taps().map(|(phase_x, x)| sheet(phase_x) * self.sheet() + y * self.pitch() + x));
            }
        }
        Self { offsets, ..self }
    }

    fn phases(&self) -> usize {
        self.down.phases.len() * self.across.phases.len()
    }

    fn sheets(&self) -> usize {
        product([self.channels, self.deep.window.size, self.phases()])
    }

    /// The distance between sheets.
    fn sheet(&self) -> usize {
        padded_stride(product([self.down.span(), self.pitch()]))
    }

    /// The distance between a sheet's rows.
    #[inline(always)]
    pub fn pitch(&self) -> usize {
        self.across.span()
    }

    pub fn elements(&self) -> usize {
        product([self.sheets(), self.sheet()])
    }

    /// The places in a sheet for each position.
    pub fn overhead(&self) -> f64 {
        [&self.down, &self.across].map(|it| it.span() as f64 / it.size as f64).iter().product()
    }

    /// The elements of a group's input, and the positions of an image.
    #[inline(always)]
    pub fn extents(&self) -> [usize; 2] {
        let [deep, down, across] = [self.deep, self.down.axis, self.across.axis];
        [
            product([self.channels, deep.length, down.length, across.length]),
            product([deep.positions, down.positions, across.positions]),
        ]
    }

    /// How many rectangles cover an image's positions.
    pub fn count(&self) -> usize {
        product([self.deep.positions, self.down.parts(), self.across.parts()])
    }

    pub fn rectangle(&self, number: usize) -> Rectangle {
        let (rest, x) = (number / self.across.parts(), number % self.across.parts());
        Rectangle { z: rest / self.down.parts(), ys: self.down.part(rest % self.down.parts()), xs: self.across.part(x) }
    }

    /// The length of the longest run.
    pub fn run(&self) -> usize {
        self.run_of(&self.rectangle(0))
    }

    pub fn run_of(&self, rectangle: &Rectangle) -> usize {
        (rectangle.ys.len() - 1) * self.pitch() + rectangle.xs.len()
    }

    /// The number in its image of the first position of a rectangle's row.
    #[inline(always)]
    pub fn position(&self, Rectangle { z, ys, xs }: &Rectangle, row: usize) -> usize {
        (z * self.down.axis.positions + ys.start + row) * self.across.axis.positions + xs.start
    }

    /// A rectangle as ranges of consecutive positions.
    pub fn segments(&self, rectangle: &Rectangle) -> impl Iterator<Item = Range<usize>> {
        let joined = if self.across.parts() == 1 { rectangle.ys.len() } else { 1 };
        let starts = (0..rectangle.ys.len()).step_by(joined).map(|row| self.position(rectangle, row));
        starts.map(move |start| start..start + joined * rectangle.xs.len())
    }

    /// Copies what a rectangle reads of a group's `input`. `to` needs a vector to spare.
    pub fn fill(&self, isa: Isa, input: &[f32], rectangle: &Rectangle, padding: f32, to: &mut [f32]) {
        assert!(input.len() == self.extents()[0] && to.len() >= self.elements() + MAX_LANES);
        let (from, to) = (input.as_ptr(), to.as_mut_ptr());
        // SAFETY: both sizes were checked.
        unsafe {
            match self.across.axis.window.stride {
                1 => vectorised!(isa, V => self.fill_by::<V, 1>(from, rectangle, V::splat(padding), to)),
                2 => vectorised!(isa, V => self.fill_by::<V, 2>(from, rectangle, V::splat(padding), to)),
                4 => vectorised!(isa, V => self.fill_by::<V, 4>(from, rectangle, V::splat(padding), to)),
                _ => vectorised!(isa, V => self.fill_by::<V, 0>(from, rectangle, V::splat(padding), to)),
            }
        }
    }

    /// Writes whole vectors in order, so each overwrites what the one before wrote too far.
    ///
    /// # Safety
    /// As [`Self::fill`] checks. `STRIDE` must be the stride along the rows, or else zero.
    #[inline(always)]
    unsafe fn fill_by<V: Vector, const STRIDE: usize>(
        &self,
        input: *const f32,
        rectangle: &Rectangle,
        padding: V,
        to: *mut f32,
    ) {
        let (Self { deep, down, across, .. }, pitch, sheet) = (self, self.pitch(), self.sheet());
        let ([height, width], planes) = ([down.axis.length, across.axis.length], deep.taps_at(rectangle.z));
        let (stride, row_step) = (across.axis.window.stride, down.axis.window.stride.wrapping_mul(width));
        let (rows, phases) = (rectangle.ys.len() + down.reach, self.phases());
        // SAFETY: only places that are in the input are read, and the caller guarantees the sheets and a vector more.
        unsafe {
            for layer in 0..self.channels * deep.window.size {
                let (channel, tap) = if deep.window.size == 1 {
                    (layer, 0)
                } else {
                    (layer / deep.window.size, layer % deep.window.size)
                };
                let plane = (channel * deep.length).wrapping_add_signed(deep.element(rectangle.z, tap));
                let mut to = to.add(layer * phases * sheet);
                for &phase_y in &down.phases {
                    let (y, ys) = down.places(&rectangle.ys, phase_y);
                    for &phase_x in &across.phases {
                        let (x, xs) = across.places(&rectangle.xs, phase_x);
                        let ys = if planes.contains(&tap) && !xs.is_empty() { ys.clone() } else { 0..0 };
                        let corner = plane
                            .wrapping_mul(height)
                            .wrapping_add_signed(y)
                            .wrapping_mul(width)
                            .wrapping_add_signed(x);
                        let mut written = 0;
                        for row in ys {
                            let from = input.add(corner.wrapping_add(row * row_step).wrapping_add(xs.start * stride));
                            pad(padding, to, written..row * pitch + xs.start);
                            copy_row::<V, STRIDE>(from, stride, xs.len(), to.add(row * pitch + xs.start));
                            written = row * pitch + xs.end;
                        }
                        pad(padding, to, written..rows * pitch);
                        to = to.add(sheet);
                    }
                }
            }
        }
    }
}

/// # Safety
/// `to` must hold these places, up to a whole vector.
#[inline(always)]
unsafe fn pad<V: Vector>(padding: V, to: *mut f32, places: Range<usize>) {
    let mut at = places.start;
    while at < places.end {
        barrier();
        // SAFETY: the caller's promise is passed on.
        unsafe { padding.store(to.add(at)) };
        at += V::LANES;
    }
}

/// Copies `count` elements that are `stride` apart.
///
/// # Safety
/// The processor must have `V`'s instruction set. `from` must have the elements, and `to` must hold them up to a whole
/// vector. `STRIDE` must be the stride, or else zero.
#[inline(always)]
unsafe fn copy_row<V: Vector, const STRIDE: usize>(from: *const f32, stride: usize, count: usize, to: *mut f32) {
    /// How far ahead a row is fetched. Rows that are copied in turn lie end to end, or nearly.
    const AHEAD: usize = 512;
    // SAFETY: no load goes beyond the last element.
    unsafe {
        if STRIDE == 0 {
            return (0..count).for_each(|at| to.add(at).write(from.add(at * stride).read()));
        }
        let (last, mut at) = ((count - 1) * STRIDE, 0);
        while at < count {
            barrier();
            let (mut all, is_whole) = ([[0.0; MAX_LANES]; STRIDE], (at + V::LANES) * STRIDE <= last + 1);
            let all = all.as_flattened_mut();
            for start in (0..STRIDE).map(|part| part * V::LANES) {
                let from = from.wrapping_add(at * STRIDE + start);
                prefetch_l2(from.wrapping_add(AHEAD));
                let lanes = (last + 1).saturating_sub(at * STRIDE + start).min(V::LANES);
                if is_whole { V::load(from) } else { V::load_first(from, lanes) }.store(all.as_mut_ptr().add(start));
            }
            // The compiler makes shuffles of this.
            let mut picked = [0.0; MAX_LANES];
            (0..V::LANES).for_each(|lane| picked[lane] = all[lane * STRIDE]);
            V::load(picked.as_ptr()).store(to.add(at));
            at += V::LANES;
        }
    }
}
