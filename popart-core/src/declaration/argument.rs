//! The conversions that let `axis = 0`, `axis = [0, 1]` and `axis = None` all be one argument.

use half::{bf16, f16};

use crate::ir::{Attribute, AttributeValue, Tensor};
use crate::trace::or_fail;
use crate::types::{Error, Result};

/// What can be passed to an op where it takes a `T`.
///
/// Beside a `T` itself, that is a number of another type, a `&str` for a `String`, an array, a slice or a lone number
/// for a list, a scalar for a tensor, and any of those for an `Option`. An integer that doesn't fit is an error of the
/// graph.
#[diagnostic::on_unimplemented(
    message = "this argument has type `{T}`, and `{Self}` doesn't convert to that",
    note = "a list of lengths, axes or tensors is written in square brackets, as in `[2, 3]`"
)]
pub trait Argument<T> {
    /// Converts it.
    #[track_caller]
    fn convert(self) -> T;
}

impl<T> Argument<T> for T {
    fn convert(self) -> T {
        self
    }
}

impl<T> Argument<Option<T>> for T {
    fn convert(self) -> Option<T> {
        Some(self)
    }
}

/// Each conversion, and the same into an `Option`.
macro_rules! conversions {
    ($([$($generics:tt)*] $from:ty => $to:ty, |$value:ident| $body:expr;)*) => {$(
        #[doc(hidden)]
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Argument<$to> for $from {
            fn convert(self) -> $to {
                let $value = self;
                $body
            }
        }

        #[doc(hidden)]
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Argument<Option<$to>> for $from {
            fn convert(self) -> Option<$to> {
                Some(Argument::<$to>::convert(self))
            }
        }
    )*};
}

conversions! {
    [] &str => String, |text| text.into();
    [] &String => String, |text| text.clone();
    [] &Tensor => Tensor, |tensor| *tensor;
    [T, A: Argument<T>, const N: usize] [A; N] => Vec<T>, |items| each(items);
    [T, A: Argument<T> + Clone, const N: usize] &[A; N] => Vec<T>, |items| each(items.iter().cloned());
    [T, A: Argument<T> + Clone] &[A] => Vec<T>, |items| each(items.iter().cloned());
    [T, A: Argument<T> + Clone] &Vec<A> => Vec<T>, |items| each(items.iter().cloned());
}

#[track_caller]
fn each<T>(items: impl IntoIterator<Item: Argument<T>>) -> Vec<T> {
    let mut converted = Vec::new();
    for item in items {
        converted.push(item.convert());
    }
    converted
}

/// Conversions into each number type from the others, one by one because a type must not convert into itself twice.
macro_rules! numbers {
    ($convert:ident: $($to:ty: $($from:ty),+;)*) => {$(
        conversions! {
            [] $to => Vec<$to>, |number| vec![number];
            [const N: usize] $to => [$to; N], |number| [number; N];
            $(
                [] $from => $to, |number| $convert!(number, $to);
                [] $from => Vec<$to>, |number| vec![number.convert()];
                [] Vec<$from> => Vec<$to>, |numbers| each(numbers);
                [const N: usize] $from => [$to; N], |number| [number.convert(); N];
                [const N: usize] [$from; N] => [$to; N], |numbers| *each::<$to>(numbers).as_array().expect("there are N");
            )+
        }
    )*};
}

macro_rules! exactly {
    ($number:ident, $to:ty) => {{
        let misfit = |_| Error::new(format!("{} is out of range for an argument of type {}", $number, stringify!($to)));
        or_fail(<$to>::try_from($number).map_err(misfit)).unwrap_or_default()
    }};
}

macro_rules! rounded {
    ($number:ident, $to:ty) => {
        $number as $to
    };
}

numbers! { exactly:
    i64: i32, isize, u32, usize;
    usize: i32, i64, u32;
    isize: i32, i64, usize;
    u64: i32, u32, usize;
    u32: i32, usize;
    i32: usize;
    u16: i32;
    i16: i32;
    u8: i32;
    i8: i32;
}

numbers! { rounded:
    f32: f64, i32;
    f64: f32, i32;
}

/// How `split` cuts. A list of one size isn't that number of parts, so a `Vec` wouldn't do.
#[derive(Clone, Debug)]
pub enum Sections {
    /// So many parts of one length.
    Equal(usize),
    /// Parts of these lengths.
    Sizes(Vec<usize>),
}

impl AttributeValue for Sections {
    fn to_attribute(&self) -> Option<Attribute> {
        match self {
            Self::Equal(count) => count.to_attribute(),
            Self::Sizes(sizes) => sizes.to_attribute(),
        }
    }

    fn from_attribute(attribute: &Attribute) -> Result<Self> {
        match attribute {
            Attribute::List(_) => Vec::from_attribute(attribute).map(Self::Sizes),
            _ => usize::from_attribute(attribute).map(Self::Equal),
        }
    }
}

macro_rules! sections {
    ($($count:ty),*) => {
        conversions! {
            $([] $count => Sections, |count| Sections::Equal(count.convert());)*
            [A: Argument<usize>, const N: usize] [A; N] => Sections, |sizes| Sections::Sizes(each(sizes));
            [A: Argument<usize>] Vec<A> => Sections, |sizes| Sections::Sizes(each(sizes));
            [A: Argument<usize> + Clone, const N: usize] &[A; N] => Sections, |sizes| Sections::Sizes(sizes.convert());
            [A: Argument<usize> + Clone] &[A] => Sections, |sizes| Sections::Sizes(sizes.convert());
            [A: Argument<usize> + Clone] &Vec<A> => Sections, |sizes| Sections::Sizes(sizes.convert());
        }
    };
}

sections!(usize, i32, i64, u32);

macro_rules! scalars {
    ($($from:ty),*) => {
        conversions! { $([] $from => Tensor, |scalar| scalar.into();)* }
    };
}

scalars!(bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f16, bf16, f32, f64);

impl From<&Self> for Tensor {
    fn from(tensor: &Self) -> Self {
        *tensor
    }
}
