//! One dimension of a shape.

/// The length of an axis, as far as it is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// A number.
    Known(usize),
    /// A length that a graph function names, such as `batch`. It may equal any other.
    Named(&'static str),
    /// Anything.
    Unknown,
}

impl Dim {
    /// The length, if it is a number.
    pub const fn known(self) -> Option<usize> {
        match self {
            Self::Known(length) => Some(length),
            _ => None,
        }
    }

    /// Whether this is certainly `length`.
    pub const fn is(self, length: usize) -> bool {
        matches!(self, Self::Known(own) if own == length)
    }

    /// Whether the two are certainly equal.
    pub const fn equals(self, other: Self) -> bool {
        match (self, other) {
            (Self::Known(a), Self::Known(b)) => a == b,
            (Self::Named(a), Self::Named(b)) => same_text(a, b),
            _ => false,
        }
    }

    /// Whether the two are certainly different.
    pub const fn differs(self, other: Self) -> bool {
        matches!((self, other), (Self::Known(a), Self::Known(b)) if a != b)
    }

    /// The better known of two lengths that must be equal.
    pub const fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unknown, _) | (Self::Named(_), Self::Known(_)) => other,
            _ => self,
        }
    }

    /// The sum, which is unknown if it overflows.
    pub const fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Known(a), Self::Known(b)) => Self::checked(a.checked_add(b)),
            (Self::Known(0), dim) | (dim, Self::Known(0)) => dim,
            _ => Self::Unknown,
        }
    }

    /// The product, which is unknown if it overflows.
    pub const fn times(self, other: Self) -> Self {
        match (self, other) {
            (Self::Known(a), Self::Known(b)) => Self::checked(a.checked_mul(b)),
            (Self::Known(1), dim) | (dim, Self::Known(1)) => dim,
            _ => Self::Unknown,
        }
    }

    const fn checked(length: Option<usize>) -> Self {
        match length {
            Some(length) => Self::Known(length),
            None => Self::Unknown,
        }
    }
}

/// It calls as little as it can, since each call is slow under `cargo check`.
pub(crate) const fn same_text(a: &str, b: &str) -> bool {
    let (mut a, mut b) = (a.as_bytes(), b.as_bytes());
    loop {
        (a, b) = match (a, b) {
            ([first_a, rest_a @ ..], [first_b, rest_b @ ..]) if *first_a == *first_b => (rest_a, rest_b),
            (a, b) => return matches!((a, b), ([], [])),
        };
    }
}
