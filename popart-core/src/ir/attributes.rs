//! Ops' attributes, in the form that graphs and files keep them.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::types::{DataType, Error, Result, TensorData, bail, near_miss};

/// The value of an attribute.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Attribute {
    /// An integer, or a `bool` as 0 or 1.
    Int(i64),
    /// A floating-point number.
    Float(f64),
    /// Text, or an element type by its name.
    String(String),
    /// An array.
    Tensor(TensorData),
    /// Several values of one kind.
    List(Vec<Attribute>),
    /// Something of popart's own, such as a tile program, that no file can hold.
    #[doc(hidden)]
    Opaque(Arc<dyn Any + Send + Sync>),
}

/// Floats are compared by their bits, so that equal ops compute equal results.
impl PartialEq for Attribute {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::String(a), Self::String(b)) => a == b,
            (Self::Tensor(a), Self::Tensor(b)) => a == b,
            (Self::List(a), Self::List(b)) => a == b,
            (Self::Opaque(a), Self::Opaque(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }
}

impl Eq for Attribute {}

impl Hash for Attribute {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Int(value) => value.hash(state),
            Self::Float(value) => value.to_bits().hash(state),
            Self::String(value) => value.hash(state),
            Self::Tensor(value) => value.hash(state),
            Self::List(values) => values.hash(state),
            Self::Opaque(value) => Arc::as_ptr(value).addr().hash(state),
        }
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::String(value) => write!(f, "{value:?}"),
            Self::Tensor(value) => write!(f, "{value:?}"),
            Self::List(values) => write!(f, "[{}]", values.iter().map(Self::to_string).collect::<Vec<_>>().join(", ")),
            Self::Opaque(_) => f.write_str("…"),
        }
    }
}

/// A type that an op's field can have. Implement it to use an enum of your own.
pub trait AttributeValue: Sized {
    /// How many lists deep it is.
    #[doc(hidden)]
    const DEPTH: usize = 0;

    /// The stored form, or `None` to store nothing.
    fn to_attribute(&self) -> Option<Attribute>;

    /// The value that was stored, or an error that says what was expected.
    fn from_attribute(attribute: &Attribute) -> Result<Self>;

    /// The value when nothing was stored, if there is one.
    fn absent() -> Option<Self> {
        None
    }
}

macro_rules! attribute_values {
    ($($($type:ty),+ : $expected:literal, |$value:ident| $to:expr, |$attribute:pat_param| $from:expr;)*) => {$($(
        impl AttributeValue for $type {
            fn to_attribute(&self) -> Option<Attribute> {
                let $value = self;
                Some($to)
            }

            fn from_attribute(attribute: &Attribute) -> Result<Self> {
                let value = if let $attribute = attribute { $from } else { None };
                value.ok_or_else(|| Error::new(format!("expected {}, but found {attribute}", format_args!($expected))))
            }
        }
    )+)*};
}

attribute_values! {
    i8, i16, i32, i64, isize: "an integer in range", |x| Attribute::Int(*x as _), |Attribute::Int(x)| Self::try_from(*x as i128).ok();
    u8, u16, u32, usize: "a count in range", |x| Attribute::Int(*x as _), |Attribute::Int(x)| Self::try_from(*x).ok();
    u64: "an integer", |x| Attribute::Int(x.cast_signed()), |Attribute::Int(x)| Some(x.cast_unsigned());
    bool: "0 or 1", |x| Attribute::Int((*x).into()), |Attribute::Int(x @ (0 | 1))| Some(*x == 1);
    f32, f64: "a float", |x| Attribute::Float(*x as _), |Attribute::Float(x)| Some(*x as _);
    String: "text", |x| Attribute::String(x.clone()), |Attribute::String(x)| Some(x.clone());
    TensorData: "a tensor", |x| Attribute::Tensor(x.clone()), |Attribute::Tensor(x)| Some(x.clone());
    DataType: "an element type", |x| Attribute::String(x.name().into()),
        |Attribute::String(x)| DataType::ALL.iter().copied().find(|data_type| data_type.name() == x);
}

impl<T: AttributeValue> AttributeValue for Vec<T> {
    const DEPTH: usize = T::DEPTH + 1;

    fn to_attribute(&self) -> Option<Attribute> {
        Some(Attribute::List(self.iter().filter_map(T::to_attribute).collect()))
    }

    fn from_attribute(attribute: &Attribute) -> Result<Self> {
        let Attribute::List(values) = attribute else { bail!("expected a list, but found {attribute}") };
        values.iter().map(T::from_attribute).collect()
    }
}

impl<T: AttributeValue, const N: usize> AttributeValue for [T; N] {
    const DEPTH: usize = T::DEPTH + 1;

    fn to_attribute(&self) -> Option<Attribute> {
        Some(Attribute::List(self.iter().filter_map(T::to_attribute).collect()))
    }

    fn from_attribute(attribute: &Attribute) -> Result<Self> {
        let wrong_length = |_| Error::new(format!("expected a list of {N}, but found {attribute}"));
        Vec::from_attribute(attribute)?.try_into().map_err(wrong_length)
    }
}

impl<T: AttributeValue> AttributeValue for Option<T> {
    const DEPTH: usize = T::DEPTH;

    fn to_attribute(&self) -> Option<Attribute> {
        self.as_ref()?.to_attribute()
    }

    fn from_attribute(attribute: &Attribute) -> Result<Self> {
        T::from_attribute(attribute).map(Some)
    }

    fn absent() -> Option<Self> {
        Some(None)
    }
}

impl AttributeValue for Attribute {
    fn to_attribute(&self) -> Option<Attribute> {
        Some(self.clone())
    }

    fn from_attribute(attribute: &Attribute) -> Result<Self> {
        Ok(attribute.clone())
    }
}

/// An op's attributes, by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attributes(Vec<(Cow<'static, str>, Attribute)>);

impl Attributes {
    /// No attributes.
    pub fn new() -> Self {
        Self::default()
    }

    /// These attributes, with one more set or replaced.
    pub fn with(mut self, name: impl Into<Cow<'static, str>>, value: &impl AttributeValue) -> Self {
        self.set(name.into(), value.to_attribute());
        self
    }

    fn set(&mut self, name: Cow<'static, str>, value: Option<Attribute>) {
        self.0.retain(|(other, _)| *other != name);
        self.0.extend(value.map(|value| (name, value)));
    }

    /// The attribute of this name.
    pub fn get(&self, name: &str) -> Option<&Attribute> {
        self.iter().find(|(other, _)| *other == name).map(|(_, value)| value)
    }

    /// Each name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Attribute)> {
        self.0.iter().map(|(name, value)| (&**name, value))
    }
}

/// Reads attributes, and remembers which, so that none is silently ignored.
pub struct AttributeReader<'a> {
    attributes: &'a Attributes,
    asked_for: Vec<&'static str>,
}

impl<'a> AttributeReader<'a> {
    /// A reader that has read nothing.
    pub fn new(attributes: &'a Attributes) -> Self {
        Self { attributes, asked_for: Vec::new() }
    }

    /// An attribute that may be missing.
    pub fn optional<T: AttributeValue>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.asked_for.push(name);
        let value = self.attributes.get(name).map(T::from_attribute).transpose();
        value.map_err(|error| error.context(format_args!("attribute '{name}'")))
    }

    /// An attribute that must be there, unless `T` is an `Option`.
    pub fn required<T: AttributeValue>(&mut self, name: &'static str) -> Result<T> {
        self.optional(name)?.or_else(T::absent).ok_or_else(|| Error::new(format!("attribute '{name}' is missing")))
    }

    /// Fails if there is an attribute that nothing asked for.
    pub fn finish(self) -> Result<()> {
        match self.attributes.iter().find(|(name, _)| !self.asked_for.contains(name)) {
            Some((name, _)) => bail!("unknown attribute '{name}'{}", near_miss(name, &self.asked_for)),
            None => Ok(()),
        }
    }
}
