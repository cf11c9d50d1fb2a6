//! Which elements of a plane each tap of a sliding window reads.

use std::iter::{repeat, repeat_n};
use std::ops::Range;

use crate::partition::overlap;
use crate::size::{TOO_LARGE, product};
use crate::{Window, WindowAxis};

/// A window sliding over one channel of one image.
#[derive(Clone, Debug)]
pub struct Plane {
    /// At least two.
    axes: Vec<SlidingAxis>,
}

/// A window sliding along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SlidingAxis {
    pub window: WindowAxis,
    pub length: usize,
    pub positions: usize,
}

/// Consecutive positions at which one tap reads the input and not its padding.
pub struct Segment {
    pub tap: usize,
    pub positions: Range<usize>,
    /// The element that it reads at the first of them.
    pub first: usize,
    pub stride: usize,
}

impl SlidingAxis {
    /// An axis of one element, with a window of one tap.
    pub const UNIT: Self = Self::new(WindowAxis { size: 1, stride: 1, dilation: 1, before: 0, after: 0 }, 1);

    pub const fn new(window: WindowAxis, length: usize) -> Self {
        Self { window, length, positions: window.positions(length) }
    }

    /// A window's axes, after as many of one element as make three. Panics if there are more, or one is too large.
    pub fn three(window: &Window, lengths: &[usize]) -> [Self; 3] {
        assert!((1..=3).contains(&lengths.len()) && window.len() == lengths.len(), "windows have one to three axes");
        let mut axes = [Self::UNIT; 3];
        for (axis, (&window, &length)) in axes[3 - lengths.len()..].iter_mut().zip(window.iter().zip(lengths)) {
            *axis = Self::new(window, length);
        }
        assert!(axes.iter().all(Self::is_addressable), "the window is too large");
        axes
    }

    /// Whether the distances between the input, its padding and the taps all fit in an `isize`.
    fn is_addressable(&self) -> bool {
        let WindowAxis { size, dilation, before, after, .. } = self.window;
        let parts = [before.unsigned_abs(), after.unsigned_abs(), product([size, dilation])];
        parts.into_iter().fold(self.length, usize::saturating_add) < TOO_LARGE
    }

    /// The element that a tap reads at a position. In the padding, it is outside `0..length`.
    #[inline(always)]
    pub fn element(&self, position: usize, tap: usize) -> isize {
        (position * self.window.stride + tap * self.window.dilation) as isize - self.window.before
    }

    /// How many elements the windows span, with the padding among them.
    pub fn covered(&self) -> usize {
        (self.element(self.positions - 1, self.window.size - 1) + self.window.before) as usize + 1
    }

    /// The positions at which a tap reads the input.
    pub fn positions_of(&self, tap: usize) -> Range<usize> {
        self.inside(self.element(0, tap), self.window.stride, self.positions)
    }

    /// Each tap that reads an element, with the position at which it does.
    pub fn taps_reading(&self, element: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..self.window.size).filter_map(move |tap| {
            let distance = usize::try_from(element as isize - self.element(0, tap)).ok()?;
            let position = distance / self.window.stride;
            (distance.is_multiple_of(self.window.stride) && position < self.positions).then_some((tap, position))
        })
    }

    pub fn is_pointwise(&self) -> bool {
        matches!(self.window, WindowAxis { size: 1, stride: 1, before: 0, after: 0, .. })
    }

    /// The positions at which every tap reads the input.
    pub fn interior(&self) -> Range<usize> {
        overlap(&self.positions_of(0), &self.positions_of(self.window.size - 1))
    }

    /// The taps that read the input at a position.
    #[inline(always)]
    pub fn taps_at(&self, position: usize) -> Range<usize> {
        self.inside(self.element(position, 0), self.window.dilation, self.window.size)
    }

    /// The numbers of steps, below `count`, that lead from `start` to an element of the input.
    #[inline(always)]
    pub fn inside(&self, start: isize, step: usize, count: usize) -> Range<usize> {
        let steps_to = |element: isize| {
            let distance = (element - start).max(0) as usize;
            count.min(if step == 1 { distance } else { distance.div_ceil(step) })
        };
        steps_to(0)..steps_to(self.length as isize)
    }
}

impl Plane {
    pub fn new(window: &Window, lengths: &[usize]) -> Self {
        assert_eq!(window.len(), lengths.len(), "a window needs an axis for each spatial axis");
        let axes = window.iter().zip(lengths).map(|(&window, &length)| SlidingAxis::new(window, length));
        Self { axes: repeat_n(SlidingAxis::UNIT, 2_usize.saturating_sub(window.len())).chain(axes).collect() }
    }

    pub fn elements(&self) -> usize {
        self.axes.iter().map(|axis| axis.length).product()
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.window.size).product()
    }

    pub fn positions(&self) -> usize {
        self.axes.iter().map(|axis| axis.positions).product()
    }

    /// Whether each position is just the element at the same place.
    pub fn is_pointwise(&self) -> bool {
        self.axes.iter().all(SlidingAxis::is_pointwise)
    }

    /// Visits every segment. Each position sees its taps in order.
    #[inline(always)]
    pub fn for_each_segment(&self, mut visit: impl FnMut(Segment)) {
        let [outer @ .., rows, columns] = &self.axes[..] else { return };
        walk(outer, [0; 3], &mut |[tap, position, element]| {
            // A tap goes through all the rows, since loads stall on stores that they only partly overlap.
            for (down, across) in (0..rows.window.size).flat_map(|it| repeat(it).zip(0..columns.window.size)) {
                let (tap, inside) =
                    ((tap * rows.window.size + down) * columns.window.size + across, columns.positions_of(across));
                for row in rows.positions_of(down).filter(|_| !inside.is_empty()) {
                    let start = (position * rows.positions + row) * columns.positions;
                    let first = (element * rows.length + rows.element(row, down) as usize) * columns.length
                        + columns.element(inside.start, across) as usize;
                    let positions = start + inside.start..start + inside.end;
                    visit(Segment { tap, positions, first, stride: columns.window.stride });
                }
            }
        });
    }
}

/// Visits each tap, position and element along `axes` that go together, given those along the axes before them.
fn walk(axes: &[SlidingAxis], [tap, position, element]: [usize; 3], visit: &mut dyn FnMut([usize; 3])) {
    let Some((axis, inner)) = axes.split_first() else { return visit([tap, position, element]) };
    for index in 0..axis.window.size {
        for at in axis.positions_of(index) {
            let element = element * axis.length + axis.element(at, index) as usize;
            walk(inner, [tap * axis.window.size + index, position * axis.positions + at, element], visit);
        }
    }
}

impl Segment {
    /// Calls `visit` with the item of `by_position` at each position, and the element of `plane` that is read there.
    #[inline(always)]
    pub fn gather<P, E: Copy>(&self, by_position: &mut [P], plane: &[E], visit: impl Fn(&mut P, E)) {
        let (items, elements) = (by_position[self.positions.clone()].iter_mut(), plane[self.first..].iter());
        if self.stride == 1 {
            items.zip(elements).for_each(|(item, &element)| visit(item, element));
        } else {
            items.zip(elements.step_by(self.stride)).for_each(|(item, &element)| visit(item, element));
        }
    }

    /// As [`Self::gather`], but changes the plane.
    #[inline(always)]
    pub fn scatter<P: Copy, E>(&self, by_position: &[P], plane: &mut [E], visit: impl Fn(P, &mut E)) {
        let (items, elements) = (by_position[self.positions.clone()].iter(), plane[self.first..].iter_mut());
        if self.stride == 1 {
            items.zip(elements).for_each(|(&item, element)| visit(item, element));
        } else {
            items.zip(elements.step_by(self.stride)).for_each(|(&item, element)| visit(item, element));
        }
    }
}
