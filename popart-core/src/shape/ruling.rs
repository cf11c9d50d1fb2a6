//! What a rule returns.

use super::{Message, Shape};

/// A rule's answer: like a `Result`, with [`check!`] for `?`, which a `const fn` cannot use.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[allow(clippy::large_enum_variant, reason = "a const fn cannot box")]
pub enum Ruling<T = Shape> {
    /// Nothing is certainly wrong.
    Accept(T),
    /// Why the inputs or attributes are wrong. The op's name is put before it.
    Refuse(Message),
}

impl<T> Ruling<T> {
    /// The same as a `Result`.
    pub fn into_result(self) -> Result<T, String> {
        match self {
            Self::Accept(answer) => Ok(answer),
            Self::Refuse(message) => Err(message.to_string()),
        }
    }
}

/// Gives what a [`Ruling`] accepted, or returns its refusal.
#[doc(hidden)]
#[macro_export]
macro_rules! __shape_check {
    ($ruling:expr) => {
        match $ruling {
            $crate::shape::Ruling::Accept(answer) => answer,
            $crate::shape::Ruling::Refuse(message) => return $crate::shape::Ruling::Refuse(message),
        }
    };
}

/// Returns a refusal whose message joins the arguments: `refuse!("axis ", axis, " is not in ", x)`.
///
/// Each is a `&str`, `usize`, `i64`, `DataType`, `Dim`, `Shape` or `Value`.
#[doc(hidden)]
#[macro_export]
macro_rules! __shape_refuse {
    ($($part:expr),+ $(,)?) => {{
        let message = $crate::shape::Message::new();
        $(let message = $crate::shape::Part($part).write(message);)+
        return $crate::shape::Ruling::Refuse(message);
    }};
}

#[doc(inline)]
pub use {__shape_check as check, __shape_refuse as refuse};
