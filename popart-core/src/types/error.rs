//! The one error type.

use std::any::Any;
use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, Location, RefUnwindSafe, UnwindSafe, catch_unwind};
use std::sync::Arc;

use super::{Origin, Source};

/// The result of anything in popart that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong and, where a graph is at fault, the line or the node that says so.
///
/// If another error caused it, such as an [`io::Error`](std::io::Error), [`source`](std::error::Error::source) gives that.
/// The message is complete by itself, so there is no need to print the source too.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    place: Option<Source>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

// The source is only ever read.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

/// The broad cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A graph, an option, an argument or a file's content is wrong.
    Invalid,
    /// A file couldn't be read or written.
    Io,
    /// A program failed as it ran.
    Run,
    /// The host, the memory budget or a tile has too little room.
    OutOfMemory,
    /// Another thread stopped the run.
    Cancelled,
    /// A shape depends on an input's value, and only the inputs' shapes were given.
    NeedsValues,
}

impl Error {
    /// An error of kind [`ErrorKind::Invalid`], as a shape rule or a callback might give.
    pub fn new(message: impl Display) -> Self {
        Self::of(ErrorKind::Invalid, message)
    }

    /// An error of kind [`ErrorKind::Invalid`] with the message of `source`, which it keeps. In a callback,
    /// `.map_err(Error::other)` lets the session's caller find that error again.
    pub fn other(source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let source = source.into();
        let mut error = Self::new(&source);
        error.0.source = Some(source.into());
        error
    }

    pub(crate) fn of(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, message: message.to_string(), place: None, source: None }))
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The text, without the place.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The Rust source that is at fault, if any is.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.0.place.as_ref()?.location()
    }

    /// The error of a trace that has only the shape of an input, and needs its value.
    pub(crate) fn needs_input(name: &str) -> Self {
        Self::of(ErrorKind::NeedsValues, format_args!("a shape depends on the value of input '{name}'"))
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Replaces the message and the place by a function of the error. The kind and the source stay.
    #[doc(hidden)]
    pub fn reworded<M: Display>(mut self, message: impl FnOnce(&Self) -> M) -> Self {
        (self.0.message, self.0.place) = (message(&self).to_string(), None);
        self
    }

    /// Puts `context` and a colon before the message.
    pub(crate) fn context(mut self, context: impl Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Puts `note` after the message.
    pub(crate) fn note(mut self, note: impl Display) -> Self {
        self.0.message = format!("{} ({note})", self.0.message);
        self
    }

    /// Blames an op and its place, unless another is blamed already.
    pub(crate) fn at(mut self, origin: &Origin) -> Self {
        if self.0.place.is_some() {
            return self;
        }
        self.0.place = Some(origin.source.clone());
        let names_op = self.0.message.strip_prefix(origin.op).is_some_and(|rest| rest.starts_with(':'));
        if names_op || origin.op.is_empty() { self } else { self.context(origin.op) }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.place.iter().try_for_each(|place| write!(f, "{place}: "))?;
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        // An `Arc` of an error is an error too, but it wouldn't downcast to the cause's type.
        Some(self.0.source.as_deref()?)
    }
}

/// The same as `Display`, because `unwrap` and `main` show it to people.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::other(error).with_kind(ErrorKind::Io)
    }
}

impl From<ndarray::ShapeError> for Error {
    fn from(error: ndarray::ShapeError) -> Self {
        Self::other(error)
    }
}

/// Returns an [`ErrorKind::Invalid`] error with a formatted message.
macro_rules! bail {
    ($($message:tt)*) => {
        return Err($crate::types::Error::new(format_args!($($message)*)))
    };
}

/// [`bail`]s unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        match $condition {
            true => {}
            false => $crate::types::bail!($($message)*),
        }
    };
}

pub(crate) use {bail, ensure};

/// Runs users' code, turning a panic into an error.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::of(ErrorKind::Run, panic_message(&*panic))))
}

pub(crate) fn panic_message(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    format!("panicked: {}", text.unwrap_or("no message"))
}

/// `"; did you mean 'x'?"` for the candidate that `name` is probably a slip for, or else nothing.
pub(crate) fn near_miss<S: AsRef<str>>(name: &str, candidates: impl IntoIterator<Item = S>) -> String {
    let name = name.to_lowercase();
    let distance = |candidate: &S| strsim::damerau_levenshtein(&name, &candidate.as_ref().to_lowercase());
    let nearest = candidates.into_iter().map(|candidate| (distance(&candidate), candidate)).min_by_key(|pair| pair.0);
    match nearest {
        Some((distance, candidate)) if distance <= name.len().div_ceil(3) => {
            format!("; did you mean '{}'?", candidate.as_ref())
        }
        _ => String::new(),
    }
}
