//! Text that a `const fn` can build.

use std::fmt;

use popart_kernels::DataType;

use super::{Dim, Shape, Value};

const CAPACITY: usize = 400;

/// Why a rule refused. [`refuse!`](super::refuse) builds one; text beyond 400 bytes is dropped.
#[derive(Clone, Copy)]
pub struct Message {
    bytes: [u8; CAPACITY],
    len: usize,
}

impl Message {
    #[doc(hidden)]
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self { bytes: [0; CAPACITY], len: 0 }
    }

    /// The text.
    pub const fn as_str(&self) -> &str {
        match str::from_utf8(self.bytes.split_at(self.len).0) {
            Ok(text) => text,
            Err(_) => unreachable!(),
        }
    }

    pub(crate) const fn text(mut self, text: &str) -> Self {
        let mut count = if text.len() < CAPACITY - self.len { text.len() } else { CAPACITY - self.len };
        while !text.is_char_boundary(count) {
            count -= 1;
        }
        let free = self.bytes.split_at_mut(self.len).1;
        free.split_at_mut(count).0.copy_from_slice(text.as_bytes().split_at(count).0);
        self.len += count;
        self
    }

    const fn natural(self, number: u64) -> Self {
        let before = if number < 10 { self } else { self.natural(number / 10) };
        before.text("0123456789".split_at((number % 10) as usize).1.split_at(1).0)
    }

    const fn integer(self, number: i64) -> Self {
        self.text(if number < 0 { "-" } else { "" }).natural(number.unsigned_abs())
    }

    const fn dim(self, dim: Dim) -> Self {
        match dim {
            Dim::Known(length) => self.natural(length as u64),
            Dim::Named(name) => self.text(name),
            Dim::Unknown => self.text("_"),
        }
    }

    const fn shape(mut self, shape: &Shape) -> Self {
        let open = shape.rank().is_none();
        self = self.text(if let Some(data_type) = shape.data_type() { data_type.name() } else { "_" });
        self = self.text(if open { "[.." } else { "[" });
        let mut axis = 0;
        while axis < shape.count() {
            self = self.text(if open || axis > 0 { ", " } else { "" }).dim(shape.dims()[axis]);
            axis += 1;
        }
        self.text("]")
    }

    const fn value(mut self, value: &Value) -> Self {
        match value {
            Value::Unknown | Value::Number => self.text("_"),
            Value::None => self.text("None"),
            Value::Bool(truth) => self.text(if *truth { "true" } else { "false" }),
            Value::Int(number) => self.integer(*number),
            Value::Named(text) | Value::Fraction(text) => self.text(text),
            Value::Text(text) => self.text("\"").text(text).text("\""),
            Value::Type(data_type) => self.text(data_type.name()),
            Value::Tensor(shape) | Value::Lengths(shape) => self.shape(shape),
            Value::List(items) => {
                self = self.text("[");
                let mut index = 0;
                while index < items.len() {
                    self = self.text(if index > 0 { ", " } else { "" }).value(&items[index]);
                    index += 1;
                }
                self.text("]")
            }
        }
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Message::new().shape(self).as_str())
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An argument of `refuse!`. Inherent methods stand in for a trait, which a `const fn` cannot call.
#[doc(hidden)]
pub struct Part<T>(pub T);

macro_rules! parts {
    ($($type:ty: |$message:ident, $part:ident| $write:expr;)*) => {$(
        impl Part<$type> {
            /// Appends this to a message.
            pub const fn write(self, $message: Message) -> Message {
                let $part = self.0;
                $write
            }
        }
    )*};
}

parts! {
    &str: |message, text| message.text(text);
    usize: |message, number| message.natural(number as u64);
    i64: |message, number| message.integer(number);
    DataType: |message, data_type| message.text(data_type.name());
    Dim: |message, dim| message.dim(dim);
    Shape: |message, shape| message.shape(&shape);
    Value<'_>: |message, value| message.value(&value);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_written_in_full() {
        for number in [0, 7, -10, 1234567890, i64::MIN, i64::MAX] {
            assert_eq!(Message::new().integer(number).as_str(), number.to_string());
        }
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        let message = Message::new().text("a").text(&"é".repeat(CAPACITY));
        assert_eq!(message.as_str().len(), CAPACITY - 1);
    }
}
