//! What the macros make of a declared type such as `T[..lead, d, 64]`.
//!
//! A signature is checked in two steps. Its names are bound from the arguments through a [`Layout`], and then each
//! argument must [`conform`] to its declared type, with those names filled in.

use popart_kernels::DataType;

use super::{Accept, Dim, Ruling, Shape, Value, refuse};

/// How many single dimensions a declared type has before and after its `..`.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Layout {
    /// The dimensions before the `..`, if there is one.
    pub before: Option<usize>,
    /// The remaining dimensions.
    pub after: usize,
}

impl Layout {
    /// The length that `actual` gives the single dimension at `position`. If the rank is wrong it keeps its `name`, for
    /// the refusal that follows.
    pub const fn dim(self, actual: &Shape, position: usize, name: &'static str) -> Dim {
        if !self.fits(actual) {
            Dim::Named(name)
        } else if position < self.front() {
            actual.dim(position)
        } else {
            actual.dim_from_end(self.front() + self.after - 1 - position)
        }
    }

    /// The dimensions of `actual` that the `..` stands for.
    pub const fn rest(self, actual: &Shape) -> Shape {
        if self.fits(actual) { actual.trim(self.front(), self.after) } else { Shape::UNKNOWN }
    }

    const fn front(self) -> usize {
        if let Some(count) = self.before { count } else { 0 }
    }

    const fn fits(self, actual: &Shape) -> bool {
        match (actual.rank(), self.before) {
            (None, _) => true,
            (Some(rank), None) => rank == self.after,
            (Some(rank), Some(before)) => rank >= before + self.after,
        }
    }
}

/// The better known of two element types that must be equal.
#[doc(hidden)]
pub const fn either_type(a: Option<DataType>, b: Option<DataType>) -> Option<DataType> {
    if a.is_some() { a } else { b }
}

/// The better known of two lists of dimensions that must be equal.
#[doc(hidden)]
pub const fn either_rank(a: Shape, b: Shape) -> Shape {
    if a.rank().is_some() { a } else { b }
}

/// Refuses a tensor, which `what` names, unless it may have the `declared` type. Gives all that the two say of it.
#[doc(hidden)]
pub const fn conform(what: &str, actual: Shape, declared: Shape) -> Ruling {
    let (longer, shorter) = if actual.count() > declared.count() { (&actual, &declared) } else { (&declared, &actual) };
    let mut wrong = shorter.rank().is_some() && shorter.count() < longer.count();
    wrong |= matches!((actual.data_type(), declared.data_type()), (Some(a), Some(b)) if a as u8 != b as u8);

    let closed = actual.rank().is_some() || declared.rank().is_some();
    let mut merged = if closed { Shape::scalar(None) } else { Shape::UNKNOWN };
    let mut back = longer.count();
    while back > 0 {
        back -= 1;
        wrong |= actual.dim_from_end(back).differs(declared.dim_from_end(back));
        merged = merged.push(declared.dim_from_end(back).or(actual.dim_from_end(back)));
    }
    if wrong {
        refuse!(what, " is ", actual, ", but must be ", declared);
    }
    Accept(merged.with_type(either_type(actual.data_type(), declared.data_type())))
}

/// The shape of a tensor type, from the values of its element type and its dimensions.
#[doc(hidden)]
pub const fn shape_of(element: Value<'_>, dims: &[Value<'_>]) -> Shape {
    with_dims(Shape::scalar(element.data_type()), dims)
}

/// The same, for a type that has `rest` in place of a `..`.
#[doc(hidden)]
pub const fn shape_around(element: Value<'_>, before: &[Value<'_>], rest: Shape, after: &[Value<'_>]) -> Shape {
    with_dims(shape_of(element, before).extend(rest), after)
}

const fn with_dims(mut shape: Shape, mut dims: &[Value<'_>]) -> Shape {
    while let [first, later @ ..] = dims {
        (shape, dims) = (shape.push(first.dim()), later);
    }
    shape
}

#[cfg(test)]
mod tests {
    use super::*;

    const X: Shape = Shape::known(DataType::F32, &[2, 3, 4]);

    #[test]
    fn names_bind_around_the_rest() {
        let layout = Layout { before: Some(1), after: 1 };
        assert_eq!((layout.dim(&X, 0, "a"), layout.dim(&X, 1, "b")), (Dim::Known(2), Dim::Known(4)));
        assert_eq!(layout.rest(&X).to_string(), "f32[3]");
        assert_eq!(Layout { before: None, after: 2 }.dim(&X, 0, "a"), Dim::Named("a"));
    }

    #[test]
    fn only_a_certain_difference_is_refused() {
        let ending = |length| Shape::UNKNOWN.push(Dim::Known(length));
        assert_eq!(conform("`x`", X, ending(4)).into_result().unwrap().to_string(), "f32[2, 3, 4]");
        assert_eq!(conform("`x`", ending(4), X).into_result().unwrap().to_string(), "f32[2, 3, 4]");
        assert_eq!(
            conform("`x`", X, ending(5)).into_result().unwrap_err(),
            "`x` is f32[2, 3, 4], but must be _[.., 5]"
        );
        assert!(conform("`x`", X, X.trim(1, 0)).into_result().is_err());
        assert!(conform("`x`", X.trim(1, 0), X).into_result().is_err());
    }
}
