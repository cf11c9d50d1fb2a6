//! The shape rule of `x[…]`.

use crate::shape::{
    Accept, Dim, Message, Part, Ruling, Shape, TypeClass, Value, broadcast, broadcasts_to, check, expect_class, refuse,
    same_type,
};
use crate::types::DataType;

/// A subscript, as far as it is known. A bound that is left out is `Value::None`.
#[derive(Clone, Copy)]
#[allow(missing_docs, clippy::large_enum_variant)] // As in `Subscript`, and a const fn cannot box.
pub enum Index<'a> {
    Ellipsis,
    NewAxis,
    At(Value<'a>),
    Window { start: Value<'a>, length: Value<'a> },
    Range { start: Value<'a>, end: Value<'a>, inclusive: bool, step: Value<'a> },
}

impl Index<'_> {
    /// How many axes it acts on. That is unknown of `...`, and of whatever may be a mask of several.
    pub(super) const fn axes(&self) -> Option<usize> {
        match self {
            Self::NewAxis => Some(0),
            Self::At(Value::Tensor(tensor)) => match (tensor.data_type(), tensor.rank()) {
                (Some(DataType::Bool), Some(rank @ 1..)) => Some(rank),
                (Some(DataType::Bool) | None, None | Some(2..)) => None,
                _ => Some(1),
            },
            Self::Ellipsis | Self::At(Value::Unknown) => None,
            _ => Some(1),
        }
    }

    /// Whether it certainly lists or marks elements. NumPy calls that advanced indexing.
    const fn is_list(&self) -> bool {
        match self {
            Self::At(Value::Tensor(indices)) => indices.count() > 0,
            other => matches!(other, Self::At(Value::List(_) | Value::Lengths(_))),
        }
    }
}

/// Whether a range or a new axis stands between two lists. Their common axes then come first, as in NumPy and PyTorch.
pub const fn lists_lead(mut subscripts: &[Index<'_>]) -> bool {
    let (mut has_list, mut has_gap) = (false, false);
    while let [first, later @ ..] = subscripts {
        if first.is_list() && has_gap {
            return true;
        }
        has_list |= first.is_list();
        has_gap |= has_list && !matches!(first, Index::At(_));
        subscripts = later;
    }
    false
}

/// The shape of `x[subscripts]`.
pub const fn sliced(x: Shape, subscripts: &[Index<'_>]) -> Ruling {
    let (mut used, mut ellipses, mut is_vague, mut rest) = (0, 0, false, subscripts);
    while let [first, later @ ..] = rest {
        match (first, first.axes()) {
            (Index::Ellipsis, _) => ellipses += 1,
            (_, Some(axes)) => used += axes,
            (_, None) => (used, is_vague) = (used + 1, true),
        }
        rest = later;
    }
    if ellipses > 1 {
        refuse!("there can be only one `...`");
    }
    let Some(rank) = x.rank() else { return Accept(x.without_dims()) };
    if used > rank {
        refuse!(used, " subscripts are too many for ", x, ", which has rank ", rank);
    }
    if is_vague && used < rank {
        return Accept(x.without_dims());
    }

    // The lists broadcast together, and their axes stand once in the result: between `before` and `after`.
    let (mut before, mut lists, mut after) = (Shape::scalar(x.data_type()), None, Shape::scalar(None));
    let (leads, mut axis, mut rest) = (lists_lead(subscripts), 0, subscripts);
    while let [first, later @ ..] = rest {
        let (dims, taken) = match (first, first.axes()) {
            (Index::Ellipsis, _) => (x.trim(axis, used - axis), rank - used),
            (Index::NewAxis, _) => (Shape::scalar(None).push(Dim::Known(1)), 0),
            (Index::At(Value::Tensor(mask)), Some(axes)) if is_mask(mask) => (check!(masked(x, axis, *mask)), axes),
            _ => (check!(along(x, axis, first)), 1),
        };
        match lists {
            Some(earlier) if first.is_list() => lists = Some(check!(broadcast(earlier, dims.with_type(None)))),
            None if first.is_list() => lists = Some(dims.with_type(None)),
            None if !leads => before = before.extend(dims),
            _ => after = after.extend(dims),
        }
        (axis, rest) = (axis + taken, later);
    }
    if let Some(lists) = lists {
        before = before.extend(lists);
    }
    Accept(before.extend(after).extend(x.trim(axis, 0)))
}

/// Whether a subscript is certainly a mask: a tensor of `bool` that has axes.
pub(super) const fn is_mask(subscript: &Shape) -> bool {
    matches!((subscript.data_type(), subscript.rank()), (Some(DataType::Bool), Some(1..)))
}

/// The one dimension that a mask leaves of its axes, which start at `axis`.
const fn masked(x: Shape, axis: usize, mask: Shape) -> Ruling {
    let mut own = 0;
    while own < mask.count() {
        if mask.dim(own).differs(x.dim(axis + own)) {
            refuse!("the mask is ", mask, ", which doesn't fit ", x, " from axis ", axis);
        }
        own += 1;
    }
    Accept(Shape::scalar(None).push(Dim::Unknown))
}

/// The dimensions that one subscript leaves of an axis.
const fn along(x: Shape, axis: usize, subscript: &Index<'_>) -> Ruling {
    let (none, length) = (Shape::scalar(None), x.dim(axis));
    let left = match *subscript {
        // It may yet be a mask, which leaves fewer elements than it has.
        Index::At(Value::Tensor(tensor)) => match (tensor.data_type(), tensor.rank()) {
            (Some(DataType::Bool), None) | (None, Some(1)) => Dim::Unknown,
            (None, _) => return Accept(tensor.without_lengths()),
            _ => return expect_class("the subscript", tensor, TypeClass::Integer),
        },
        Index::At(Value::Int(index)) if matches!(length, Dim::Known(length) if position(index, length).is_none()) => {
            refuse!("index ", index, " is out of range for axis ", axis, " of ", x)
        }
        Index::At(Value::Int(_) | Value::Named(_) | Value::Number) => return Accept(none),
        Index::At(Value::List(mut items)) => {
            let count = items.len();
            while let [first, later @ ..] = items {
                if let Value::Int(_) = first {
                    check!(along(x, axis, &Index::At(*first)));
                }
                items = later;
            }
            Dim::Known(count)
        }
        Index::At(Value::Lengths(_)) => Dim::Unknown,
        Index::Window { start, length: wanted } => check!(window(x, axis, start, wanted)),
        Index::Range { start: Value::None, end: Value::None, step: Value::None, .. } => length,
        Index::Range { step: Value::Int(0), .. } => refuse!("a step can't be 0"),
        Index::Range { start, end, inclusive, step } => match (length, bound(start), bound(end), bound(step)) {
            (Dim::Known(length), Some(from), Some(to), Some(step)) => match span(from, to, inclusive, length) {
                Some((_, count)) => {
                    Dim::Known(count.div_ceil(if let Some(step) = step { step.unsigned_abs() as usize } else { 1 }))
                }
                None => refuse!(shown(start, inclusive, end).as_str(), " is out of range for axis ", axis, " of ", x),
            },
            (_, Some(None | Some(0)), _, Some(None)) if !inclusive => end.dim(),
            (_, Some(Some(from @ 0..)), Some(Some(to)), Some(None)) if to >= from => {
                Dim::Known((to - from) as usize + inclusive as usize)
            }
            _ => Dim::Unknown,
        },
        _ => return Accept(Shape::UNKNOWN),
    };
    Accept(none.push(left))
}

const fn window(x: Shape, axis: usize, start: Value<'_>, length: Value<'_>) -> Ruling<Dim> {
    if let Value::Tensor(offset) = start {
        check!(expect_class("the offset", offset, TypeClass::Integer));
        if offset.elements().differs(Dim::Known(1)) {
            refuse!("an offset is one integer, not ", offset);
        }
    }
    let fits = match (x.dim(axis), start.int(), length.int()) {
        (_, _, Some(..0)) => false,
        (Dim::Known(all), Some(start @ 0..), Some(length)) => start as u64 + length as u64 <= all as u64,
        (Dim::Known(all), Some(start), Some(length)) => start.unsigned_abs() <= all as u64 && start + length <= 0,
        (Dim::Known(all), None, Some(length)) => length as u64 <= all as u64,
        _ => true,
    };
    if !fits {
        refuse!(length, " elements from ", start, " are out of range for axis ", axis, " of ", x);
    }
    Accept(length.dim())
}

/// A bound, which may be left out, if it is known.
const fn bound(value: Value<'_>) -> Option<Option<i64>> {
    match value {
        Value::None => Some(None),
        Value::Int(number) => Some(Some(number)),
        _ => None,
    }
}

/// A range as it was written.
const fn shown(start: Value<'_>, inclusive: bool, end: Value<'_>) -> Message {
    let text = if start.is_none() { Message::new() } else { Part(start).write(Message::new()) };
    let text = text.text(if inclusive { "..=" } else { ".." });
    if end.is_none() { text } else { Part(end).write(text) }
}

/// The element that an index names. A negative one counts from the end.
pub const fn position(index: i64, length: usize) -> Option<usize> {
    let position = if index < 0 { index as i128 + length as i128 } else { index as i128 };
    if 0 <= position && position < length as i128 { Some(position as usize) } else { None }
}

/// Where a range starts and how many elements it spans, if it is within the axis. One that runs backwards is empty.
pub const fn span(start: Option<i64>, end: Option<i64>, inclusive: bool, length: usize) -> Option<(usize, usize)> {
    const fn resolve(bound: Option<i64>, default: i128, length: usize) -> i128 {
        match bound {
            Some(bound @ ..0) => bound as i128 + length as i128,
            Some(bound) => bound as i128,
            None => default,
        }
    }
    let (start, end) = (resolve(start, 0, length), resolve(end, length as i128, length) + inclusive as i128);
    if start < 0 || end < 0 || start > length as i128 || end > length as i128 {
        return None;
    }
    Some((start as usize, (end as usize).saturating_sub(start as usize)))
}

/// Refuses a value that can't be broadcast over the part that it is assigned to.
pub const fn fit_update(part: Shape, value: Shape) -> Ruling<()> {
    check!(same_type(part, value));
    if !broadcasts_to(value, part) {
        refuse!("the part is ", part, ", and can't be given ", value);
    }
    Accept(())
}
