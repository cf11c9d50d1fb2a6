//! `let [a, b] = split(x, 2)`: a pattern that takes a `Vec` of tensors apart.

use crate::declaration::Twin;
use crate::ir::Tensor;
use crate::trace;
use crate::types::Error;

/// The pattern in `let [a, b] = call`, of length `N`. A callee that `MAY_GIVE_LIST` gives an array or a `Vec` of tensors. Any
/// other's value is left alone, since its type may be inferred from the pattern.
pub struct Pattern<const N: usize, const MAY_GIVE_LIST: bool>;

/// A [`Pattern`] that can take a `V` apart.
pub trait Unpacks<V> {
    type Array;

    #[track_caller]
    fn unpack(value: V) -> Self::Array;
}

impl<const N: usize> Unpacks<Vec<Tensor>> for Pattern<N, true> {
    type Array = [Tensor; N];

    fn unpack(list: Vec<Tensor>) -> [Tensor; N] {
        let misfit = |all: Vec<_>| Error::new(format!("the pattern has {N} tensors, but there are {}", all.len()));
        trace::or_fail(list.try_into().map_err(misfit)).unwrap_or([Tensor::POISONED; N])
    }
}

macro_rules! unchanged {
    ($([$($generics:tt)*] $value:ty: $may_give_list:literal;)*) => {$(
        impl<$($generics)*, const N: usize> Unpacks<$value> for Pattern<N, $may_give_list> {
            type Array = $value;

            fn unpack(value: $value) -> $value {
                value
            }
        }
    )*};
}

unchanged! {
    [T] T: false;
    [T, const M: usize] [T; M]: true;
    ['a, T: ?Sized] &'a T: true;
    ['a, T: ?Sized] &'a mut T: true;
}

/// The value, or an array in place of its `Vec`.
#[track_caller]
pub fn unpack<const N: usize, const MAY_GIVE_LIST: bool, V>(
    value: V,
) -> <Pattern<N, MAY_GIVE_LIST> as Unpacks<V>>::Array
where
    Pattern<N, MAY_GIVE_LIST>: Unpacks<V>,
{
    Pattern::<N, MAY_GIVE_LIST>::unpack(value)
}

/// Whether the function of a twin gives a `Vec` of tensors.
pub const fn gives_list<T: Twin>(_: &T) -> bool {
    T::GIVES_LIST
}
