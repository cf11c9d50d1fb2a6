//! Records the primitives that read or replace part of a tensor.

use super::forms::{Stride, Subscript, host_integer};
use super::rule::{Index, fit_update, is_mask, lists_lead, position, sliced, span};
use crate::ir::{Slot, Tensor};
use crate::language::function::enforce;
use crate::ops::basis::{
    broadcasted, collapse_around, gather_rows, iota, permuted, reshape_axes, reshaped, strided_slice,
};
use crate::ops::{positions_of, select};
use crate::primitives::{Primitive, SliceAxis};
use crate::shape::{Shape, Value};
use crate::trace::{constant, or_fail, primitive};
use crate::types::{DataType, TensorData, TensorInfo};

/// What the subscripts take along one axis.
#[derive(Clone, Copy)]
enum Pick {
    Fixed(SliceAxis),
    /// So many elements, from an offset on the device.
    Window(Tensor, usize),
    /// The elements that a tensor lists.
    Listed(Tensor),
}

/// Subscripts that suit their tensor.
struct Selection {
    picks: Vec<Pick>,
    /// Whether the axes of its lists come first.
    lists_lead: bool,
    /// The type and shape of what they select.
    part: TensorInfo,
}

/// A tensor of `bool` among some subscripts.
struct Mask {
    mask: Tensor,
    /// Which subscript it is.
    place: usize,
    /// The first of the axes that it acts on.
    axis: usize,
}

/// `x[subscripts]`
#[track_caller]
pub fn subscript(x: impl Into<Tensor>, subscripts: &[Subscript]) -> Tensor {
    let x = x.into().typed(None);
    if let Some(mask) = Mask::find(x, subscripts) {
        let (x, subscripts) = mask.as_indices(x, subscripts);
        return subscript(x, &subscripts);
    }
    match Selection::new(x, subscripts) {
        Some(Selection { picks, lists_lead, part }) => reshaped(take(x, &picks, lists_lead), part.shape()),
        None => Tensor::missing(),
    }
}

/// `x` with `x[subscripts]` replaced by `value`, which broadcasts.
#[track_caller]
pub fn update(x: Tensor, subscripts: &[Subscript], value: impl Into<Tensor>) -> Tensor {
    let value = value.into();
    if let Some(mask) = Mask::find(x, subscripts) {
        return mask.update(x, subscripts, value);
    }
    let Some(Selection { picks, lists_lead, part }) = Selection::new(x, subscripts) else { return Tensor::missing() };
    if enforce("assign", fit_update((&part).into(), value.into())).is_none() {
        return Tensor::missing();
    }
    let value = broadcasted(value.typed(Some(part.data_type())), part.shape());
    let shape = x.shape();
    let is_partial = |axis: &usize| !picks[*axis].is_whole(shape[*axis]);
    let (axis, start, length) = match Vec::from_iter((0..shape.len()).filter(is_partial))[..] {
        [] => return reshaped(value, &shape),
        [axis] if let Pick::Window(start, length) = picks[axis] => (axis, start, length),
        [axis] if let Pick::Fixed(SliceAxis { start, length, step: 1 }) = picks[axis] => {
            (axis, Tensor::from(start).typed(None), length)
        }
        [.., last] => return scatter(x, &picks[..=last], lists_lead, value),
    };
    let value = reshaped(value, x.info().with_length(axis, length).shape());
    primitive(Primitive::DynamicUpdate { axis }, &[x, value, start])
}

/// Replaces what `picks` take from the leading axes, having picked from the numbers of the rows to learn which those are.
#[track_caller]
fn scatter(x: Tensor, picks: &[Pick], lists_lead: bool, value: Tensor) -> Tensor {
    let shape = x.shape();
    let (leading, row) = shape.split_at(picks.len());
    let (rows, inner) = (leading.iter().product(), row.iter().product());
    let Some(numbers) = or_fail(TensorData::from_fn(TensorInfo::new(DataType::I64, leading), |row| row as f64)) else {
        return Tensor::missing();
    };
    let picked = take(constant(numbers), picks, lists_lead);
    let count = picked.info().elements();
    let inputs =
        [reshaped(x, &[1, rows, inner]), reshaped(picked, &[1, count, 1]), reshaped(value, &[1, count, inner])];
    reshaped(primitive(Primitive::Scatter { wrap: false, reduction: None }, &inputs), &shape)
}

/// The elements that the picks take, in order.
#[track_caller]
fn take(mut x: Tensor, picks: &[Pick], lists_lead: bool) -> Tensor {
    x = strided_slice(x, |axis, _| if let Pick::Fixed(slice) = picks.get(axis)? { Some(*slice) } else { None });
    let mut lists = Vec::new();
    for (axis, pick) in picks.iter().enumerate() {
        match *pick {
            Pick::Fixed(_) => {}
            Pick::Window(start, size) => x = primitive(Primitive::DynamicSlice { axis, size }, &[x, start]),
            Pick::Listed(indices) if indices.rank() == 0 => x = take_listed(x, axis, indices),
            Pick::Listed(indices) => lists.push((axis, indices)),
        }
    }
    let first = match lists[..] {
        [] => return x,
        [(axis, indices)] => return take_listed(x, axis, indices),
        [(axis, _), ..] => {
            if lists_lead {
                0
            } else {
                axis
            }
        }
    };
    // Their axes become one, in which each point has one index.
    let (shape, axes) = (x.shape(), Vec::from_iter(lists.iter().map(|(axis, _)| *axis)));
    let mut order = Vec::from_iter((0..shape.len()).filter(|axis| !axes.contains(axis)));
    order.splice(first..first, axes.iter().copied());
    let merged =
        reshape_axes(permuted(x, &order), first, axes.len(), &[axes.iter().map(|&axis| shape[axis]).product()]);
    let mut flat = Tensor::from(0);
    for (axis, indices) in lists {
        // Looking an index up among the positions counts a negative one from the end, and refuses one out of range.
        let positions = take_listed(iota(DataType::I64, shape[axis], 0), 0, indices);
        flat = flat * shape[axis] + reshaped(positions, &indices.dims());
    }
    take_listed(merged, first, flat)
}

/// The elements along an axis that a tensor lists, in one axis.
#[track_caller]
fn take_listed(x: Tensor, axis: usize, indices: Tensor) -> Tensor {
    let (info, count) = (x.info(), indices.info().elements());
    let rows = gather_rows(collapse_around(x, axis), reshaped(indices, &[1, count, 1]), true);
    reshaped(rows, info.with_length(axis, count).shape())
}

impl Mask {
    /// The mask among subscripts that suit `x`.
    #[track_caller]
    fn find(x: Tensor, subscripts: &[Subscript]) -> Option<Self> {
        let indices = Vec::from_iter(subscripts.iter().map(|subscript| subscript.index()));
        let place = indices.iter().position(|index| matches!(index, Index::At(Value::Tensor(it)) if is_mask(it)))?;
        let Subscript::At(mask) = subscripts[place] else { return None };
        sliced(x.into(), &indices).into_result().ok()?;
        // After `...`, only the axes to the end can be counted.
        let axes = |indices: &[Index<'_>]| indices.iter().map(Index::axes).sum::<Option<usize>>();
        let axis = axes(&indices[..place]).or_else(|| Some(x.rank() - axes(&indices[place..])?))?;
        Some(Self { mask, place, axis })
    }

    /// `x` with the mask's axes as one, and the subscripts with the positions that it marks in its place.
    #[track_caller]
    fn as_indices(&self, x: Tensor, subscripts: &[Subscript]) -> (Tensor, Vec<Subscript>) {
        let mut subscripts = subscripts.to_vec();
        subscripts[self.place] = Subscript::At(positions_of(self.mask));
        (reshape_axes(x, self.axis, self.mask.rank(), &[self.mask.info().elements()]), subscripts)
    }

    #[track_caller]
    fn update(&self, x: Tensor, subscripts: &[Subscript], value: Tensor) -> Tensor {
        let (rank, part) = (self.mask.rank(), Shape::from(x).trim(self.axis + self.mask.rank(), 0));
        let is_whole = |it: &&Subscript| matches!(it, Subscript::Ellipsis | Subscript::Range(Stride::ALL));
        let is_alone = subscripts.iter().filter(is_whole).count() + 1 == subscripts.len();
        // If every marked part gets the same value, their number doesn't matter, and no length depends on the data.
        if is_alone && fit_update(part, value.into()).into_result().is_ok() {
            let mask = reshape_axes(self.mask, rank, 0, &vec![1; part.dims().len()]);
            return select(mask, value.typed(Some(x.data_type())), x);
        }
        let (merged, subscripts) = self.as_indices(x, subscripts);
        reshaped(update(merged, &subscripts, value), &x.dims())
    }
}

impl Selection {
    #[track_caller]
    fn new(x: Tensor, subscripts: &[Subscript]) -> Option<Self> {
        let (info, indices) = (x.info(), Vec::from_iter(subscripts.iter().map(|subscript| subscript.index())));
        let part: Shape = enforce("slice", sliced((&info).into(), &indices))?;
        let Some((data_type, lengths)) = part.to_known() else {
            return or_fail(Err(crate::types::Error::new("slice: the result has too many dimensions")));
        };

        let takes_axis = |subscript: &&Subscript| !matches!(subscript, Subscript::Ellipsis | Subscript::NewAxis);
        let ellipsis = subscripts.iter().position(|it| matches!(it, Subscript::Ellipsis)).unwrap_or(subscripts.len());
        let (before, after) = subscripts.split_at(ellipsis);
        let unnamed = info.rank() - subscripts.iter().filter(takes_axis).count();
        let whole = std::iter::repeat_n(&Subscript::Range(Stride::ALL), unnamed);
        let each = before.iter().chain(whole).chain(after).filter(takes_axis);
        let picks =
            each.zip(info.shape()).map(|(subscript, &length)| Pick::new(*subscript, length)).collect::<Option<_>>()?;
        Some(Self { picks, lists_lead: lists_lead(&indices), part: TensorInfo::new(data_type, lengths) })
    }
}

impl Pick {
    /// What a subscript that the rule has accepted takes from an axis of this length.
    fn new(subscript: Subscript, length: usize) -> Option<Self> {
        Some(match subscript {
            Subscript::At(index) => match host_integer(index) {
                Some(index) => Self::Fixed(SliceAxis::contiguous(position(index, length)?, 1)),
                None => Self::Listed(index),
            },
            Subscript::Window(start, count) => match host_integer(start) {
                Some(start) => {
                    Self::Fixed(SliceAxis::contiguous(span(Some(start), None, false, length)?.0, count as usize))
                }
                None => Self::Window(start, count as usize),
            },
            Subscript::Range(Stride { start, end, inclusive, step }) => {
                let ((start, count), step) = (span(start, end, inclusive, length)?, step.unwrap_or(1) as isize);
                let start = if step < 0 { (start + count).saturating_sub(1) } else { start };
                Self::Fixed(SliceAxis { start, length: count.div_ceil(step.unsigned_abs()), step })
            }
            Subscript::Ellipsis | Subscript::NewAxis => return None,
        })
    }

    fn is_whole(self, length: usize) -> bool {
        matches!(self, Self::Fixed(slice) if slice == SliceAxis::contiguous(0, length))
    }
}
