//! An attribute or a list of inputs, as far as it is known.

use popart_kernels::DataType;

use super::dim::same_text;
use super::{Dim, Shape};

const NOT_A_LIST: &str = "its shape rule reads an integer as a list: `int()` or `dim()` gives the number";

/// What is known of an attribute, or of any other argument.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a const fn cannot box")]
pub enum Value<'a> {
    /// Anything.
    Unknown,
    /// An absent optional value. A present one is its contents.
    None,
    /// `true` or `false`.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A length that a graph function names, such as `batch`.
    Named(&'static str),
    /// A literal that is no whole number, as it is written.
    Fraction(&'static str),
    /// Some number, integer or not.
    Number,
    /// A string.
    Text(&'a str),
    /// An element type.
    Type(DataType),
    /// A tensor.
    Tensor(Shape),
    /// The dimensions that a graph function names together, such as `..lead`.
    Lengths(Shape),
    /// A list or a tuple.
    List(&'a [Value<'a>]),
}

impl Value<'_> {
    /// A length as a value.
    pub const fn from_dim(dim: Dim) -> Self {
        match dim {
            Dim::Known(length) if length as u64 <= i64::MAX as u64 => Self::Int(length as i64),
            Dim::Named(name) => Self::Named(name),
            _ => Self::Unknown,
        }
    }

    /// An element type as a value.
    #[doc(hidden)]
    pub const fn from_type(data_type: Option<DataType>) -> Self {
        if let Some(data_type) = data_type { Self::Type(data_type) } else { Self::Unknown }
    }

    /// Whether this is certainly absent.
    pub const fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    /// Whether this is certainly the string `text`.
    pub const fn is_text(&self, text: &str) -> bool {
        match self {
            Self::Text(own) => same_text(own, text),
            Self::Type(data_type) => same_text(data_type.name(), text),
            _ => false,
        }
    }

    /// The truth value, if it is known.
    pub const fn bool(&self) -> Option<bool> {
        match self {
            Self::Bool(truth) => Some(*truth),
            // That is how graphs store them.
            Self::Int(number @ (0 | 1)) => Some(*number == 1),
            _ => None,
        }
    }

    /// The integer, if it is known.
    pub const fn int(&self) -> Option<i64> {
        if let Self::Int(number) = self { Some(*number) } else { None }
    }

    /// The element type that this names, if it is known.
    pub const fn data_type(&self) -> Option<DataType> {
        if let Self::Type(data_type) = self { Some(*data_type) } else { None }
    }

    /// This as the length of an axis. A negative number is unknown.
    pub const fn dim(&self) -> Dim {
        match self {
            Self::Int(number) if *number >= 0 => Dim::Known(*number as usize),
            Self::Named(name) => Dim::Named(name),
            _ => Dim::Unknown,
        }
    }

    /// This list of lengths, or this one length, as a shape of unknown element type.
    pub const fn dims(&self) -> Shape {
        if let Self::Lengths(shape) = self {
            return *shape;
        }
        let list = self.listed();
        let Some(count) = list.count() else { return Shape::UNKNOWN };
        let (mut shape, mut index) = (Shape::scalar(None), 0);
        while index < count {
            shape = shape.push(list.item(index).dim());
            index += 1;
        }
        shape
    }

    /// This as a tensor. A host scalar has no axes, and no element type of its own.
    pub const fn shape(&self) -> Shape {
        match self {
            Self::Tensor(shape) => *shape,
            Self::Bool(_) | Self::Int(_) | Self::Named(_) | Self::Fraction(_) | Self::Number => Shape::scalar(None),
            _ => Shape::UNKNOWN,
        }
    }

    /// This as an optional tensor. One that may be absent counts as present and unknown.
    #[doc(hidden)]
    pub const fn optional_shape(&self) -> Option<Shape> {
        if self.is_none() { None } else { Some(self.shape()) }
    }

    /// The length of this list, if it is known.
    ///
    /// # Panics
    /// If it is an integer. The rule is then at fault, and that is the error of whatever ran it.
    pub const fn count(&self) -> Option<usize> {
        match self {
            Self::List(items) => Some(items.len()),
            Self::Lengths(shape) => shape.rank(),
            Self::Int(_) | Self::Named(_) => panic!("{}", NOT_A_LIST),
            _ => None,
        }
    }

    /// An item of this list, which is unknown if there is none.
    ///
    /// # Panics
    /// As [`count`](Self::count) does.
    pub const fn item(&self, index: usize) -> Self {
        match self {
            Self::List(items) if index < items.len() => items[index],
            Self::Lengths(shape) => Self::from_dim(shape.dim(index)),
            Self::Int(_) | Self::Named(_) => panic!("{}", NOT_A_LIST),
            _ => Self::Unknown,
        }
    }

    /// As `count`, of an argument that should be a list. A number there is rustc's to refuse.
    #[doc(hidden)]
    pub const fn parts(&self) -> Option<usize> {
        self.listed().count()
    }

    /// As `item`, of an argument that should be a list or a tuple.
    #[doc(hidden)]
    pub const fn part(&self, index: usize) -> Self {
        if let Self::Int(_) | Self::Named(_) = self { Self::Unknown } else { self.item(index) }
    }

    /// An integer as a list of one, and anything else as it is.
    pub(crate) const fn listed(&self) -> Value<'_> {
        if let Self::Int(_) | Self::Named(_) = self { Value::List(std::slice::from_ref(self)) } else { *self }
    }
}
