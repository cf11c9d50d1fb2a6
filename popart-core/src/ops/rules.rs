//! The parts of shape rules that several files of ops share.

use crate::shape::{self, Accept, Dim, Ruling, Shape, Value, check, refuse};
use crate::types::DataType;

/// Refuses an input `name` of a type that serves only storage and casts.
pub const fn expect_ordered(name: &str, x: Shape) -> Ruling {
    match x.data_type() {
        Some(data_type) if !data_type.is_number() && !matches!(data_type, DataType::Bool) => {
            refuse!("`", name, "` is ", x, ", but must hold numbers or bools")
        }
        _ => Accept(x),
    }
}

/// Whether a type is an 8-bit float with a sign and a mantissa, all of whose values `f16` has.
pub const fn is_8_bit_float(data_type: DataType) -> bool {
    matches!(data_type, DataType::F8E4M3FN | DataType::F8E4M3FNUZ | DataType::F8E5M2 | DataType::F8E5M2FNUZ)
}

/// The element type of a product, whose first operand is called `name`: that of two numbers, or `f16` for any two 8-bit floats.
pub const fn product_type(name: &str, a: Shape, b: Shape) -> Ruling<Option<DataType>> {
    match (a.data_type(), b.data_type()) {
        (Some(a), Some(b)) if is_8_bit_float(a) && is_8_bit_float(b) => Accept(Some(DataType::F16)),
        (Some(known), None) | (None, Some(known)) if is_8_bit_float(known) => Accept(Some(DataType::F16)),
        (Some(of_a), _) if is_8_bit_float(of_a) => shape::same_type(a, b),
        _ => shape::same_type(check!(shape::expect_class(name, a, shape::TypeClass::Number)), b),
    }
}

/// Two operands that broadcast, and whose elements have an order.
pub const fn ordered_pair(a: Shape, b: Shape) -> Ruling {
    shape::broadcast(check!(expect_ordered("a", a)), check!(expect_ordered("b", b)))
}

/// Refuses an attribute `name` that is none of the words in `choices`, which lists them in quotes.
pub const fn expect_choice(name: &str, value: Value, choices: &str) -> Ruling<()> {
    if !matches!(value, Value::Text(_) | Value::Type(_)) {
        return Accept(());
    }
    let (mut start, mut end) = (None, 0);
    while end < choices.len() {
        match (choices.as_bytes()[end], start) {
            (b'"', None) => start = Some(end + 1),
            (b'"', Some(start)) if value.is_text(choices.split_at(end).0.split_at(start).1) => return Accept(()),
            (b'"', _) => start = None,
            _ => {}
        }
        end += 1;
    }
    refuse!("`", name, "` is ", value, ", but must be ", choices)
}

/// Refuses an attribute `name`, a number or a list of them, that has one below `least`.
pub const fn expect_at_least(name: &str, value: Value, least: i64) -> Ruling<()> {
    let (list, mut index) = (value.listed(), 0);
    while index < known_count(list) {
        if matches!(list.item(index).int(), Some(number) if number < least) {
            refuse!("`", name, "` is ", value, ", but must be at least ", least);
        }
        index += 1;
    }
    Accept(())
}

/// How many items a list certainly has.
pub const fn known_count(list: Value) -> usize {
    if let Some(count) = list.count() { count } else { 0 }
}

/// `x`, if it has this axis.
pub const fn along_axis(x: Shape, axis: Value) -> Ruling {
    check!(shape::axis(x, axis));
    Accept(x)
}

/// `x`, or all its elements as a vector if there is no axis, and the axis of that which is meant.
pub const fn axis_or_flat(x: Shape, axis: Value) -> Ruling<(Shape, Option<usize>)> {
    match axis {
        Value::None => Accept((Shape::scalar(x.data_type()).push(x.elements()), Some(0))),
        Value::Int(_) => Accept((x, check!(shape::axis(x, axis)))),
        _ => Accept((x.without_dims(), None)),
    }
}

/// `x` with another length along an axis, which may be unknown.
pub const fn resized(x: Shape, axis: Option<usize>, length: Dim) -> Shape {
    if let Some(axis) = axis { x.with_dim(axis, length) } else { x.without_lengths() }
}

/// The length of an axis, which may be unknown.
pub const fn length_of(x: Shape, axis: Option<usize>) -> Dim {
    if let Some(axis) = axis { x.dim(axis) } else { Dim::Unknown }
}

/// Refuses two tensors that differ in rank, or in length along any axis but one. Gives all that the two say of the rest.
pub const fn agree_beside(a: Shape, b: Shape, axis: Option<usize>) -> Ruling {
    let (Some(rank), Some(other)) = (a.rank(), b.rank()) else { return Accept(a) };
    if rank != other {
        refuse!("ranks differ: ", a, " and ", b);
    }
    let Some(axis) = axis else { return Accept(a) };
    let (mut merged, mut index) = (a, 0);
    while index < rank {
        if index != axis {
            if a.dim(index).differs(b.dim(index)) {
                refuse!("lengths differ along axis ", index, ": ", a, " and ", b);
            }
            merged = merged.with_dim(index, a.dim(index).or(b.dim(index)));
        }
        index += 1;
    }
    Accept(merged)
}

/// Refuses an input `name` that would make `onto` larger if the two were broadcast.
pub const fn expect_broadcast_to(name: &str, x: Shape, onto: Shape) -> Ruling {
    if !shape::broadcasts_to(x, onto) {
        refuse!("`", name, "` is ", x, ", which doesn't broadcast to ", onto);
    }
    Accept(onto)
}

/// Refuses an input `name` unless it is one number, or a vector with one for each position along the first of these axes.
pub const fn expect_one_or_rows(name: &str, x: Shape, leading: Shape) -> Ruling<()> {
    let rows = match leading.rank() {
        Some(0) => Dim::Known(1),
        Some(_) => leading.dim(0),
        None => Dim::Unknown,
    };
    if x.elements().differs(Dim::Known(1)) && (!matches!(x.rank(), Some(1)) || x.elements().differs(rows)) {
        if rows.is(1) {
            refuse!("`", name, "` is ", x, ", but must be 1 integer");
        }
        refuse!("`", name, "` is ", x, ", but must be 1 integer, or one for each of the ", rows, " rows of the batch");
    }
    Accept(())
}

/// The shape that an attribute `shape` lists.
pub const fn listed(lengths: Value, data_type: Option<DataType>) -> Ruling {
    check!(expect_at_least("shape", lengths, 0));
    Accept(lengths.dims().with_type(data_type))
}
