//! Where the elements of a view lie.

use smallvec::SmallVec;

use crate::size::product;

/// One axis of a [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    /// How many elements it has.
    pub length: usize,
    /// The distance between them, in elements.
    pub stride: isize,
}

/// The offset in a buffer of each element of a transposed, sliced or broadcast tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The offset of the first element.
    pub offset: usize,
    /// The axes, outermost first.
    pub axes: SmallVec<[Axis; 4]>,
}

impl Layout {
    /// A whole buffer in row-major order.
    pub fn contiguous(shape: &[usize]) -> Self {
        let mut axes: SmallVec<[Axis; 4]> = shape.iter().map(|&length| Axis { length, stride: 1 }).collect();
        let mut size = 1isize;
        for axis in axes.iter_mut().rev() {
            axis.stride = size;
            size = size.wrapping_mul(axis.length as isize);
        }
        Self { offset: 0, axes }
    }

    /// The length of each axis.
    pub fn shape(&self) -> SmallVec<[usize; 6]> {
        self.axes.iter().map(|axis| axis.length).collect()
    }

    /// How many elements there are.
    pub fn count(&self) -> usize {
        product(self.axes.iter().map(|axis| axis.length))
    }

    /// Whether the elements are consecutive, in row-major order.
    pub fn is_contiguous(&self) -> bool {
        self.merged().axes[..] == [Axis { length: self.count(), stride: 1 }]
    }

    /// Whether all elements are the same one.
    pub fn is_uniform(&self) -> bool {
        self.axes.iter().all(|axis| axis.length == 1 || axis.stride == 0)
    }

    /// Repeats the elements to fill `shape`, by NumPy's rules.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let added = shape.len() - self.axes.len();
        let axis = |(index, &length): (usize, &usize)| match index.checked_sub(added) {
            Some(own) if self.axes[own].length == length => self.axes[own],
            _ => Axis { length, stride: 0 },
        };
        Self { offset: self.offset, axes: shape.iter().enumerate().map(axis).collect() }
    }

    /// The given axes, in that order.
    pub fn transposed(&self, order: &[usize]) -> Self {
        Self { offset: self.offset, axes: order.iter().map(|&axis| self.axes[axis]).collect() }
    }

    /// Of `axis`, `length` elements that are `step` apart, from `start` on.
    pub fn sliced(mut self, axis: usize, start: usize, length: usize, step: isize) -> Self {
        let stride = self.axes[axis].stride;
        self.axes[axis] = Axis { length, stride: if length > 1 { stride.wrapping_mul(step) } else { stride } };
        self.offset = if self.count() == 0 { 0 } else { self.offset.wrapping_add_signed(start as isize * stride) };
        self
    }

    /// The same elements in the same order under another shape, if strides can describe that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut reshaped = Self { offset: self.offset, ..Self::contiguous(shape) };
        // From the inside out, each new axis must split off a factor of one merged axis.
        let mut left = self.merged().axes;
        for axis in reshaped.axes.iter_mut().rev().filter(|axis| axis.length > 1 && self.count() > 0) {
            let inner = left.pop().filter(|inner| inner.length.is_multiple_of(axis.length))?;
            axis.stride = inner.stride;
            if inner.length > axis.length {
                left.push(Axis { length: inner.length / axis.length, stride: inner.stride * axis.length as isize });
            }
        }
        Some(reshaped)
    }

    /// Where this view's elements lie if its offsets number those of `inner` in row-major order, and strides can describe that.
    pub fn through(&self, inner: &Self) -> Option<Self> {
        let inner = inner.merged();
        let units = Self::contiguous(&inner.shape()).axes;
        (self.count() > 0).then_some(())?;
        // Each axis must step along one of the inner ones, and together they mustn't carry into the next.
        let mut reached: SmallVec<[_; 4]> =
            units.iter().map(|it| self.offset / it.stride as usize % it.length).collect();
        let mut composed = Self { offset: inner.offset_of(self.offset), axes: self.axes.clone() };
        for axis in composed.axes.iter_mut().filter(|axis| axis.length > 1 && axis.stride != 0) {
            let along = units.iter().position(|unit| unit.stride <= axis.stride)?;
            let step =
                Some(axis.stride / units[along].stride).filter(|step| step * units[along].stride == axis.stride)?;
            reached[along] += (axis.length - 1) * step as usize;
            axis.stride = step * inner.axes[along].stride;
        }
        composed.axes.iter_mut().filter(|axis| axis.length == 1).for_each(|axis| axis.stride = 0);
        reached.iter().zip(&units).all(|(reached, unit)| *reached < unit.length).then_some(composed)
    }

    /// The same elements in the same order on as few axes as possible, but at least one.
    pub fn merged(&self) -> Self {
        let mut axes = SmallVec::<[Axis; 4]>::new();
        for &axis in self.axes.iter().filter(|axis| axis.length > 1 && self.count() > 0) {
            match axes.last_mut() {
                Some(outer) if outer.continues(axis) => *outer = Axis { length: outer.length * axis.length, ..axis },
                _ => axes.push(axis),
            }
        }
        if axes.is_empty() {
            axes.push(Axis { length: self.count(), stride: 1 });
        }
        Self { offset: self.offset, axes }
    }

    /// The innermost axis, of which there must be one.
    pub fn inner(&self) -> Axis {
        self.axes[self.axes.len() - 1]
    }

    /// The offset of element number `index`.
    #[inline]
    pub(crate) fn offset_of(&self, mut index: usize) -> usize {
        let Some((outermost, others)) = self.axes.split_first() else { return self.offset };
        let mut offset = self.offset;
        for axis in others.iter().rev() {
            offset = offset.wrapping_add_signed((index % axis.length) as isize * axis.stride);
            index /= axis.length;
        }
        offset.wrapping_add_signed(index as isize * outermost.stride)
    }

    /// Calls `visit(offset, count)` for each segment of the innermost axis among `count` elements from number `first`.
    #[inline(always)]
    pub(crate) fn for_each_segment(&self, mut first: usize, count: usize, mut visit: impl FnMut(usize, usize)) {
        let (inner, end) = (self.inner(), first + count);
        let outer = if let [.., outer, _] = self.axes[..] { outer } else { Axis { length: 1, stride: 0 } };
        while first < end {
            let (row, mut column) = (first / inner.length, first % inner.length);
            let mut start = self.offset_of(first - column);
            for _ in row % outer.length..outer.length {
                let length = (inner.length - column).min(end - first);
                visit(start.wrapping_add_signed(column as isize * inner.stride), length);
                (first, column, start) = (first + length, 0, start.wrapping_add_signed(outer.stride));
                if first == end {
                    return;
                }
            }
        }
    }

    /// How many elements a buffer needs to hold this view. Panics if the view starts before the buffer does.
    pub(crate) fn extent(&self) -> usize {
        if self.count() == 0 {
            return 0;
        }
        let reaches = self.axes.iter().map(|axis| (axis.length as i128 - 1) * axis.stride as i128);
        let lowest = self.offset as i128 + reaches.clone().map(|reach| reach.min(0)).sum::<i128>();
        let highest = self.offset as i128 + reaches.map(|reach| reach.max(0)).sum::<i128>();
        assert!(lowest >= 0, "a view starts before its buffer");
        usize::try_from(highest + 1).unwrap_or(usize::MAX)
    }
}

impl Axis {
    /// Whether a step along this axis is one more step along all of `inner`.
    pub(crate) fn continues(self, inner: Self) -> bool {
        inner.stride.checked_mul(inner.length as isize) == Some(self.stride)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// A view of `shape` with shuffled, reversed, stepped and perhaps repeated axes.
    pub fn any_view(rng: &mut fastrand::Rng, shape: &[usize], repeats: bool) -> Layout {
        let mut order: Vec<_> = (0..shape.len()).collect();
        if rng.bool() {
            rng.shuffle(&mut order);
        }
        let (mut layout, mut size) = (Layout::contiguous(shape), 1);
        for &axis in order.iter().rev() {
            let step = [1, 1, 1, 1, -1, 2, isize::from(!repeats)][rng.usize(..7)];
            layout.axes[axis].stride = step * size as isize;
            layout.offset += if step < 0 { shape[axis].saturating_sub(1) * size } else { 0 };
            size *= (shape[axis] * step.unsigned_abs()).max(1) + usize::from(rng.u8(..5) == 0);
        }
        layout
    }

    pub fn any_shape(rng: &mut fastrand::Rng) -> Vec<usize> {
        let lengths = [0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 16, 17, 33, 128, 1031];
        loop {
            let shape: Vec<_> = (0..rng.usize(..5)).map(|_| lengths[rng.usize(..lengths.len())]).collect();
            if shape.iter().map(|&length| length.max(1)).product::<usize>() < 150_000 {
                return shape;
            }
        }
    }

    /// The offset of each element, by the definition.
    pub fn places(layout: &Layout) -> Vec<usize> {
        layout.axes.iter().fold(vec![layout.offset], |outer, axis| {
            let along =
                |start: usize| (0..axis.length).map(move |i| start.wrapping_add_signed(i as isize * axis.stride));
            outer.into_iter().flat_map(along).collect()
        })
    }

    #[test]
    fn merging_and_reshaping_keep_the_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut shape = any_shape(&mut rng);
            let view = any_view(&mut rng, &shape, true);
            assert_eq!(places(&view.merged()), places(&view));
            assert_eq!(view.extent(), places(&view).into_iter().max().map_or(0, |last| last + 1));
            assert_eq!(places(&view.merged().reshaped(&shape).unwrap()), places(&view));
            rng.shuffle(&mut shape);
            assert!(view.reshaped(&shape).is_none_or(|reshaped| places(&reshaped) == places(&view)));
        }
    }

    #[test]
    fn a_view_of_a_view_has_the_elements_that_it_numbers() {
        let (mut rng, mut found) = (fastrand::Rng::with_seed(2), 0);
        for _ in 0..1000 {
            let shape: Vec<_> = (0..3).map(|_| rng.usize(1..6)).collect();
            let (inner, axis) = (any_view(&mut rng, &shape, true), rng.usize(..3));
            let count = shape.iter().product::<usize>();
            let outer =
                Layout::contiguous(&[[shape[0], shape[1], shape[2]], [shape[2], 1, count / shape[2]]][rng.usize(..2)]);
            let start = rng.usize(..outer.axes[axis].length);
            let length = rng.usize(1..=outer.axes[axis].length - start);
            let outer = outer.sliced(axis, start, length, 1).transposed(&[2, 0, 1]);
            if let Some(composed) = outer.through(&inner) {
                assert_eq!(places(&composed), Vec::from_iter(places(&outer).iter().map(|&at| places(&inner)[at])));
                found += 1;
            }
        }
        assert!(found > 500);
    }

    #[test]
    fn views_compose() {
        let view = Layout::contiguous(&[2, 3]).transposed(&[1, 0]).sliced(0, 2, 2, -2).broadcast(&[2, 2, 2]);
        assert_eq!(places(&view), [2, 5, 0, 3, 2, 5, 0, 3]);
    }
}
