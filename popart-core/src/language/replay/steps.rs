//! The rules of the language's own forms.

use super::host::{arithmetic, is_number};
use super::{Index, Outputs, Verdict};
use crate::language::subscript::{fit_update, sliced};
use crate::shape::{Accept, Ruling, Shape, Value, broadcast, check, conform, refuse};
use crate::types::DataType;

/// Puts the op's name before a refusal, or drops it if the step can't be shown to run.
pub const fn step(live: bool, op: &str, verdict: Verdict) -> Verdict {
    match verdict {
        Ruling::Refuse(message) if live => refuse!(op, ": ", message.as_str()),
        Ruling::Refuse(_) => Accept(Outputs::UNKNOWN),
        Accept(_) => verdict,
    }
}

/// An arithmetic, logical or comparing operator, between tensors or host values.
pub const fn operator(symbol: &str, left: Value<'_>, right: Value<'_>) -> Verdict {
    if !matches!(left, Value::Tensor(_)) && !matches!(right, Value::Tensor(_)) {
        return Accept(Outputs::of(arithmetic(symbol, left, right)));
    }
    let result = check!(broadcast(left.shape(), right.shape()));
    match (symbol.as_bytes(), result.data_type()) {
        ([b'=' | b'!' | b'<' | b'>', ..], _) => Accept(Outputs::one(result.with_type(Some(DataType::Bool)))),
        (b"&" | b"|" | b"^", Some(data_type)) if data_type.is_float() => {
            refuse!("takes bools or integers, not ", left.shape(), " and ", right.shape())
        }
        (b"+" | b"-" | b"*" | b"/" | b"%", Some(data_type)) if !data_type.is_number() => {
            refuse!("takes numbers, not ", left.shape(), " and ", right.shape())
        }
        _ => Accept(Outputs::one(result)),
    }
}

/// A value that must have a declared type, and all that the two say of it.
pub const fn annotate(what: &str, value: Value<'_>, declared: Value<'_>) -> Verdict {
    let Value::List(items) = declared else {
        return Accept(Outputs::one(check!(conform(what, tensor(&value), declared.shape()))));
    };
    let (mut shapes, mut index) = ([Shape::UNKNOWN; 8], 0);
    while index < items.len() && index < shapes.len() {
        shapes[index] = check!(conform(what, tensor(&value.item(index)), items[index].shape()));
        index += 1;
    }
    Accept(Outputs::several(shapes.split_at(index).0))
}

/// A host value where a tensor belongs is rustc's to refuse.
const fn tensor(value: &Value<'_>) -> Shape {
    if let Value::Tensor(shape) = value { *shape } else { Shape::UNKNOWN }
}

/// `variable = value`. A host scalar fills it.
pub const fn assign(what: &str, variable: Value<'_>, value: Value<'_>) -> Verdict {
    if is_number(&value) { Accept(Outputs::of(Value::Unknown)) } else { annotate(what, value, variable) }
}

/// `base[subscripts]`
pub const fn index(base: Value<'_>, subscripts: &[Index<'_>]) -> Verdict {
    match (base, subscripts) {
        (Value::Tensor(shape), _) => Accept(Outputs::one(check!(sliced(shape, subscripts)))),
        (Value::List(_), [Index::At(Value::Int(position))]) => match base.item(*position as usize) {
            Value::Tensor(shape) => Accept(Outputs::one(shape)),
            _ => Accept(Outputs::UNKNOWN),
        },
        _ => Accept(Outputs::UNKNOWN),
    }
}

/// `base[subscripts] = value`, given the `part` that the subscripts select. Gives the base afterwards.
pub const fn update(base: Value<'_>, part: Value<'_>, value: Value<'_>) -> Verdict {
    let Value::Tensor(shape) = base else { return Accept(Outputs::UNKNOWN) };
    check!(fit_update(part.shape(), value.shape()));
    Accept(Outputs::one(shape))
}
