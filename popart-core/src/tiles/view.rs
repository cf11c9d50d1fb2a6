//! Views of tile variables.

use std::fmt;
use std::iter;
use std::ops::{Bound, Range, RangeBounds};
use std::panic::Location;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::ir::Slot;
use crate::types::{DataType, Dims, Error, Result, TensorInfo, bail, ensure};

/// The most separate pieces that a view can be split into.
const MAX_REGIONS: usize = 1 << 26;

/// Elements of a [`TileGraph`](super::TileGraph)'s variables, in some shape. This is Poplar's `Tensor`.
///
/// Making one view from another moves no data, and views may overlap. A view that is made wrongly has no axes, and is
/// reported, with its line, by the graph that it is used in.
#[derive(Clone)]
pub struct View(Result<Arc<Elements>>);

/// A contiguous region: consecutive elements of one variable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Region {
    pub variable: usize,
    pub elements: Range<usize>,
}

/// What a valid view refers to.
pub(super) struct Elements {
    /// Tells graphs apart, so that a view of another is noticed.
    pub graph: usize,
    pub info: TensorInfo,
    /// In row-major order, each with the index in the view of its first element. None is empty.
    pub regions: SmallVec<[(usize, Region); 1]>,
}

impl Elements {
    fn new(graph: usize, info: TensorInfo) -> Result<Self> {
        info.check()?;
        Ok(Self { graph, info, regions: SmallVec::new() })
    }

    /// All of its regions, in order.
    pub fn regions(&self) -> impl Iterator<Item = Region> {
        self.regions.iter().map(|(_, region)| region.clone())
    }

    /// The regions that hold these elements of the view.
    pub fn regions_in(&self, range: Range<usize>) -> impl Iterator<Item = Region> {
        let first = self.regions.partition_point(|(start, region)| start + region.elements.len() <= range.start);
        self.regions[first..].iter().map_while(move |(start, region)| {
            let (from, to) = (range.start.max(*start), range.end.min(start + region.elements.len()));
            let in_variable = |index: usize| region.elements.start + index - start;
            (from < to).then(|| Region { variable: region.variable, elements: in_variable(from)..in_variable(to) })
        })
    }

    fn extend(&mut self, regions: impl Iterator<Item = Region>) {
        for region in regions {
            match self.regions.last_mut() {
                Some((_, last)) if last.variable == region.variable && last.elements.end == region.elements.start => {
                    last.elements.end = region.elements.end;
                }
                last => {
                    let start = last.map_or(0, |(start, last)| *start + last.elements.len());
                    self.regions.push((start, region));
                }
            }
        }
    }

    /// The elements from `first` on, with these distances between neighbours along each axis of `shape`.
    fn strided(&self, first: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let mut result = Self::new(self.graph, self.info.with_shape(shape))?;
        // Find the innermost axes that are contiguous, which make one piece for each position of the others.
        let (mut outer, mut length) = (shape.len(), 1);
        while outer > 0 && (strides[outer - 1] == length || shape[outer - 1] == 1) {
            outer -= 1;
            length *= shape[outer];
        }
        let pieces = result.info.elements().checked_div(length).unwrap_or(0);
        ensure!(pieces <= MAX_REGIONS, "the view would have {pieces} separate pieces, and the limit is {MAX_REGIONS}");
        for mut piece in 0..pieces {
            let mut start = first;
            for axis in (0..outer).rev() {
                start += piece % shape[axis] * strides[axis];
                piece /= shape[axis];
            }
            result.extend(self.regions_in(start..start + length));
        }
        Ok(result)
    }

    fn strides(&self) -> Dims {
        let shape = self.info.shape();
        (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect()
    }

    fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let result = Self::new(self.graph, self.info.with_shape(shape))?;
        ensure!(result.info.elements() == self.info.elements(), "{} can't be reshaped to {shape:?}", self.info);
        Ok(Self { regions: self.regions.clone(), ..result })
    }

    fn sliced(&self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        let Some(&length) = self.info.shape().get(axis) else { bail!("{} has no axis {axis}", self.info) };
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => length,
        };
        ensure!(start <= end && end <= length, "{start}..{end} is out of range for axis {axis} of {}", self.info);
        let strides = self.strides();
        self.strided(start * strides[axis], self.info.with_length(axis, end - start).shape(), &strides)
    }

    fn joined(parts: &[&Self], axis: usize) -> Result<Self> {
        let Some(Self { graph, info, .. }) = parts.first() else { bail!("there are no views to join") };
        ensure!(axis < info.rank(), "{info} has no axis {axis}");
        let mut length = 0usize;
        for part in parts {
            ensure!(part.graph == *graph, "the views belong to different graphs");
            let fits = part.info.rank() == info.rank() && part.info.with_length(axis, info.shape()[axis]) == *info;
            ensure!(fits, "{info} and {} can't be joined along axis {axis}", part.info);
            length = length.saturating_add(part.info.shape()[axis]);
        }
        let mut result = Self::new(*graph, info.with_length(axis, length))?;
        let rows = if result.info.elements() == 0 { 0 } else { info.shape()[..axis].iter().product() };
        ensure!(rows <= MAX_REGIONS, "the view would have {rows} separate pieces, and the limit is {MAX_REGIONS}");
        for row in 0..rows {
            for part in parts {
                let width = part.info.elements() / rows;
                result.extend(part.regions_in(row * width..(row + 1) * width));
            }
        }
        Ok(result)
    }
}

impl View {
    /// All of a variable.
    pub(super) fn of(graph: usize, variable: usize, info: TensorInfo) -> Self {
        let region = Region { variable, elements: 0..info.elements() };
        let regions = if region.elements.is_empty() { smallvec![] } else { smallvec![(0, region)] };
        Self(Ok(Arc::new(Elements { graph, info, regions })))
    }

    pub(super) fn get(&self) -> Result<&Arc<Elements>> {
        self.0.as_ref().map_err(Error::clone)
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.info().data_type()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.as_ref().map_or(&[], |view| view.info.shape())
    }

    /// How many elements there are.
    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    /// The element type and shape.
    pub fn info(&self) -> TensorInfo {
        self.0.as_ref().map_or_else(|_| TensorInfo::missing(), |view| view.info.clone())
    }

    /// One position along the first axis, which is dropped.
    #[track_caller]
    pub fn index(&self, index: usize) -> Self {
        self.derive(|view| view.sliced(0, index..=index)?.reshaped(&view.info.shape()[1..]))
    }

    /// A range along the first axis.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        self.slice_axis(0, range)
    }

    /// A range along any axis.
    #[track_caller]
    pub fn slice_axis(&self, axis: usize, range: impl RangeBounds<usize>) -> Self {
        self.derive(|view| view.sliced(axis, range))
    }

    /// The same elements, in the same order, in another shape.
    #[track_caller]
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Self {
        self.derive(|view| view.reshaped(shape.as_ref()))
    }

    /// The same elements, in the same order, along one axis.
    #[track_caller]
    pub fn flatten(&self) -> Self {
        self.reshape([self.elements()])
    }

    /// The view whose axis `i` is axis `order[i]` of this one.
    #[track_caller]
    pub fn transpose(&self, order: impl AsRef<[usize]>) -> Self {
        self.derive(|view| {
            let (order, rank) = (order.as_ref(), view.info.rank());
            let is_permutation = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
            ensure!(is_permutation, "{order:?} isn't an order of the axes of {}", view.info);
            let arrange = |values: &[usize]| order.iter().map(|&axis| values[axis]).collect::<Dims>();
            view.strided(0, &arrange(view.info.shape()), &arrange(&view.strides()))
        })
    }

    /// The elements, repeated to fill `shape` by NumPy's rules.
    #[track_caller]
    pub fn broadcast(&self, shape: impl AsRef<[usize]>) -> Self {
        self.derive(|view| {
            let (own, shape) = (view.info.shape(), shape.as_ref());
            let fits = own.iter().rev().zip(shape.iter().rev()).all(|(own, length)| own == length || *own == 1);
            ensure!(fits && own.len() <= shape.len(), "{} can't be broadcast to {shape:?}", view.info);
            let strides = own.iter().zip(view.strides()).map(|(&length, stride)| if length == 1 { 0 } else { stride });
            view.strided(0, shape, &iter::repeat_n(0, shape.len() - own.len()).chain(strides).collect::<Dims>())
        })
    }

    /// Views joined along an axis. They may be of different variables.
    #[track_caller]
    pub fn concat<'a>(views: impl IntoIterator<Item = &'a Self>, axis: usize) -> Self {
        match views.into_iter().map(|view| view.get().map(Arc::as_ref)).collect::<Result<Vec<_>>>() {
            Ok(parts) => Self::here(Elements::joined(&parts, axis)),
            Err(error) => Self(Err(error)),
        }
    }

    #[track_caller]
    fn derive(&self, make: impl FnOnce(&Elements) -> Result<Elements>) -> Self {
        if let Ok(view) = &self.0 { Self::here(make(view)) } else { self.clone() }
    }

    #[track_caller]
    fn here(made: Result<Elements>) -> Self {
        let location = Location::caller();
        Self(made.map(Arc::new).map_err(|error| error.note(format_args!("the view is made at {location}"))))
    }
}

impl Slot for View {
    fn missing() -> Self {
        Self(Err(Error::new("the view is missing")))
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Ok(view) => write!(f, "View({})", view.info),
            Err(error) => write!(f, "View({error})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{Array, ArrayD, Axis, concatenate};

    use super::*;

    #[test]
    fn chains_of_views_pick_what_ndarray_picks() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let shape = [(); 3].map(|()| random.usize(1..5));
            let mut view = View::of(0, 0, TensorInfo::new(DataType::F32, shape));
            let mut array: ArrayD<_> = Array::from_iter(0..view.elements()).to_shape(&shape[..]).unwrap().to_owned();
            for _ in 0..4 {
                let axis = random.usize(..array.ndim());
                let mut order: Vec<_> = (0..array.ndim()).collect();
                random.shuffle(&mut order);
                let start = random.usize(..=array.shape()[axis]) / 2;
                let range = start..random.usize(start..=array.shape()[axis]);
                let mut larger: Vec<_> = array.shape().iter().map(|&it| if it == 1 { 3 } else { it }).collect();
                larger.insert(0, 2);
                (view, array) = match random.usize(..4) {
                    0 => (view.transpose(&order), array.permuted_axes(order)),
                    1 => (view.slice_axis(axis, range.clone()), array.slice_axis(Axis(axis), range.into()).to_owned()),
                    2 => (view.broadcast(&larger), array.broadcast(larger).unwrap().to_owned()),
                    _ => (View::concat([&view, &view], axis), concatenate![Axis(axis), array, array]),
                };
                let picked = view.get().unwrap().regions().flat_map(|region| region.elements);
                assert_eq!(view.shape(), array.shape());
                assert!(picked.eq(array.iter().copied()));
            }
        }
    }
}
