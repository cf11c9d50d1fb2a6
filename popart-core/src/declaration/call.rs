//! What goes into a twin's rule, and what comes out.

use std::ops::RangeInclusive;

use super::constants::is_number;
use crate::ir::AttributeValue;
use crate::shape::{Accept, Dim, Ruling, Shape, Value, refuse, same_text};
use crate::types::TensorInfo;

/// The most outputs that a rule keeps track of.
const MAX_OUTPUTS: usize = 8;

/// What a twin's rule returns.
pub type Verdict = Ruling<Outputs>;

/// The arguments of a call.
pub struct Call<'a> {
    /// Those without names.
    pub positional: &'a [Value<'a>],
    /// Those with names.
    pub named: &'a [(&'a str, Value<'a>)],
}

impl<'a> Call<'a> {
    /// The argument at a position, or else the one of this name.
    pub const fn argument(&self, position: usize, name: &str, default: Value<'a>) -> Value<'a> {
        if position < self.positional.len() { self.positional[position] } else { self.named(name, default) }
    }

    /// The same, where a graph function takes a tensor. Anything else there is rustc's to refuse.
    pub const fn tensor(&self, position: usize, name: &str) -> Value<'a> {
        match self.argument(position, name, Value::Unknown) {
            tensor @ Value::Tensor(_) => tensor,
            _ => Value::Unknown,
        }
    }

    /// The argument of this name.
    pub const fn named(&self, name: &str, default: Value<'a>) -> Value<'a> {
        let mut named = self.named;
        while let [first, rest @ ..] = named {
            if same_text(first.0, name) {
                return first.1;
            }
            named = rest;
        }
        default
    }
}

/// What a call gives: a value, or a tuple of tensors.
#[derive(Clone, Copy)]
pub struct Outputs {
    values: [Value<'static>; MAX_OUTPUTS],
    /// The length of the tuple, if it is one.
    count: Option<usize>,
}

impl Outputs {
    /// Anything.
    pub const UNKNOWN: Self = Self { values: [Value::Unknown; MAX_OUTPUTS], count: None };

    /// One value.
    pub const fn of(value: Value<'static>) -> Self {
        let mut outputs = Self::UNKNOWN;
        outputs.values[0] = value;
        outputs
    }

    /// One tensor.
    pub const fn one(shape: Shape) -> Self {
        Self::of(Value::Tensor(shape))
    }

    /// A tuple of tensors.
    pub const fn several(shapes: &[Shape]) -> Self {
        if shapes.len() > MAX_OUTPUTS {
            return Self::UNKNOWN;
        }
        let (mut outputs, mut index) = (Self { count: Some(shapes.len()), ..Self::UNKNOWN }, 0);
        while index < shapes.len() {
            outputs.values[index] = Value::Tensor(shapes[index]);
            index += 1;
        }
        outputs
    }

    /// All of them as a value.
    pub const fn value(&self) -> Value<'_> {
        match self.count {
            Some(count) => Value::List(self.values.split_at(count).0),
            None => self.values[0],
        }
    }

    /// The same with an unknown length along each of these outputs' axes. A negative axis counts from the end.
    pub const fn without_lengths(mut self, mut axes: &[(usize, isize)]) -> Self {
        while let [(output, axis), rest @ ..] = axes {
            if *output < MAX_OUTPUTS {
                let shape = self.values[*output].shape();
                let axis = if *axis < 0 { shape.count().wrapping_add_signed(*axis) } else { *axis as usize };
                self.values[*output] = Value::Tensor(shape.with_dim(axis, Dim::Unknown));
            }
            axes = rest;
        }
        self
    }

    pub(crate) fn shapes(&self) -> impl Iterator<Item = Shape> {
        self.values[..self.count.unwrap_or(1)].iter().map(Value::shape)
    }

    /// The tensors, if everything about them is known.
    pub(crate) fn to_infos(self) -> Option<Vec<TensorInfo>> {
        self.shapes()
            .map(|shape| shape.to_known().map(|(data_type, shape)| TensorInfo::new(data_type, shape)))
            .collect()
    }
}

/// What a rule sees of an argument for an attribute of type `T`, given a place to make a list of it.
///
/// A lone number may be written for a list. It is made one here, as it will be when the graph is built.
pub const fn attribute<'a, T: AttributeValue>(written: &'a [Value<'a>; 1]) -> Value<'a> {
    match T::DEPTH {
        1 if is_number(&written[0]) => Value::List(written),
        depth if has_lone_number(&written[0], depth) => Value::Unknown,
        _ => written[0],
    }
}

/// Whether a number stands where there should be lists of this depth.
const fn has_lone_number(value: &Value<'_>, depth: usize) -> bool {
    match *value {
        Value::List(mut items) if depth > 1 => {
            while let [first, rest @ ..] = items
                && !has_lone_number(first, depth - 1)
            {
                items = rest;
            }
            !items.is_empty()
        }
        Value::Lengths(_) => depth > 1,
        _ => depth > 0 && is_number(value),
    }
}

/// Refuses a call with named arguments that leaves out a parameter with no default, or gives one twice.
pub const fn expect_once(call: &Call<'_>, position: usize, name: &str) -> Ruling<()> {
    let mut named = call.named;
    if matches!(named, []) {
        return Accept(());
    }
    while let [first, rest @ ..] = named
        && !same_text(first.0, name)
    {
        named = rest;
    }
    match (position < call.positional.len(), named) {
        (false, []) => refuse!("`", name, "` has no default, and is missing"),
        (true, [_, ..]) => refuse!("`", name, "` is given twice"),
        _ => Accept(()),
    }
}

/// Whether a list of this length certainly has an item at `index`.
pub const fn has_item(count: Option<usize>, index: usize) -> bool {
    matches!(count, Some(count) if index < count)
}

/// Refuses a list of inputs that, with the `single` ones before it, makes too few or too many.
pub const fn expect_inputs(single: usize, listed: Option<usize>, allowed: RangeInclusive<usize>) -> Ruling<()> {
    let Some(listed) = listed else { return Accept(()) };
    if single + listed < *allowed.start() {
        refuse!("takes at least ", *allowed.start(), " inputs, but was given ", single + listed);
    }
    if single + listed > *allowed.end() {
        refuse!("takes at most ", *allowed.end(), " inputs, but was given ", single + listed);
    }
    Accept(())
}
