//! The rules of the language's own forms.

use crate::declaration::constants::{arithmetic, is_number, item, negate};
use crate::declaration::{Call, Outputs, Verdict};
use crate::language::subscript::{Index, fit_update, sliced};
use crate::ops;
use crate::shape::{Accept, Message, Ruling, Shape, Value, check, conform, refuse};

/// What a rule accepts. Its refusal is a compile error where this is called, unless that code can't be shown to run.
#[track_caller]
pub const fn enforce(live: bool, op: &str, verdict: Verdict) -> Outputs {
    match verdict {
        Accept(outputs) => outputs,
        Ruling::Refuse(message) if live => {
            panic!("{}", Message::new().text(op).text(": ").text(message.as_str()).as_str())
        }
        Ruling::Refuse(_) => Outputs::UNKNOWN,
    }
}

/// An arithmetic, logical or comparing operator, between tensors or host values.
pub const fn operator(symbol: &str, left: Value<'_>, right: Value<'_>) -> Verdict {
    match (left, right) {
        (Value::Tensor(tensor), other) | (other, Value::Tensor(tensor)) => check!(fit_scalar(other, tensor)),
        _ => return Accept(Outputs::of(arithmetic(symbol, left, right))),
    }
    let call = &Call { positional: &[left, right], named: &[] };
    match symbol.as_bytes() {
        b"+" => ops::__add::__Twin.__rule(call),
        b"-" => ops::__subtract::__Twin.__rule(call),
        b"*" => ops::__multiply::__Twin.__rule(call),
        b"/" => ops::__divide::__Twin.__rule(call),
        b"%" => ops::__remainder::__Twin.__rule(call),
        b"&" | b"|" | b"^" => ops::__bitwise_and::__Twin.__rule(call),
        b"<<" | b">>" => ops::__left_shift::__Twin.__rule(call),
        b"==" | b"!=" => ops::__equal::__Twin.__rule(call),
        _ => ops::__less::__Twin.__rule(call),
    }
}

/// Refuses a host scalar beside a tensor of integers that can't hold it.
const fn fit_scalar(scalar: Value<'_>, tensor: Shape) -> Ruling<()> {
    let Some(data_type) = tensor.data_type() else { return Accept(()) };
    let count = 1i128 << (8 * data_type.size());
    let least = if data_type.is_unsigned() { 0 } else { -count / 2 };
    let is_outside =
        matches!(scalar, Value::Int(number) if (number as i128) < least || number as i128 >= least + count);
    if data_type.is_integer() && (is_outside || matches!(scalar, Value::Fraction(_))) {
        refuse!("the scalar ", scalar, " doesn't fit ", data_type);
    }
    Accept(())
}

/// `-value`
pub const fn negative(value: Value<'_>) -> Verdict {
    match value {
        Value::Tensor(_) => ops::__negative::__Twin.__rule(&Call { positional: &[value], named: &[] }),
        _ => Accept(Outputs::of(negate(value))),
    }
}

/// `!value`
pub const fn not(value: Value<'_>) -> Verdict {
    match value {
        Value::Tensor(_) => ops::__bitwise_not::__Twin.__rule(&Call { positional: &[value], named: &[] }),
        Value::Bool(truth) => Accept(Outputs::of(Value::Bool(!truth))),
        _ => Accept(Outputs::UNKNOWN),
    }
}

/// A value that must have a declared type, and all that the two say of it.
pub const fn annotate(what: &str, value: Value<'_>, declared: Value<'_>) -> Verdict {
    let Value::List(items) = declared else {
        return Accept(Outputs::one(check!(conform(what, tensor(&value), declared.shape()))));
    };
    let (mut shapes, mut index) = ([Shape::UNKNOWN; 8], 0);
    while index < items.len() && index < shapes.len() {
        shapes[index] = check!(conform(what, tensor(&value.part(index)), items[index].shape()));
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
        (_, [Index::At(position)]) => match item(base, *position) {
            Value::Tensor(shape) => Accept(Outputs::one(shape)),
            Value::Int(number) => Accept(Outputs::of(Value::Int(number))),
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
