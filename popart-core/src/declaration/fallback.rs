//! Autoderef specialisation: a wrapper has inherent methods for some types, and dereferences to a fallback that has
//! methods of the same names for all others. Method resolution picks the first that applies.

/// Makes each wrapper dereference to its fallback.
macro_rules! falls_back {
    ($([$($generics:tt)*] $wrapper:ty => $fallback:ty, |$this:pat_param| $reference:expr;)*) => {$(
        impl<$($generics)*> std::ops::Deref for $wrapper {
            type Target = $fallback;

            fn deref(&self) -> &Self::Target {
                let $this = self;
                $reference
            }
        }
    )*};
}

pub(crate) use falls_back;
