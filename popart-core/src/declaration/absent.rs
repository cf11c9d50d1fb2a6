//! Names that a user may expect and that aren't in scope. Each gets one error, which says what to write.

use std::marker::PhantomData;

/// Stands in for a function that isn't in scope. `T` is its twin, which allows no call.
pub struct Absent<T>(pub PhantomData<T>);

/// Declares a twin that refuses every call with this advice.
macro_rules! refusing_twin {
    ($twin:ident, $advice:literal) => {
        #[allow(missing_docs, non_camel_case_types)]
        pub enum $twin {
            __Twin,
        }

        const _: () = {
            use $crate::declaration::{Accept, Allows, Call, Outputs, Verdict};

            #[diagnostic::on_unimplemented(message = $advice, label = "not found")]
            pub trait Exists {
                type Twin: Default;
            }

            impl<C: Exists> Allows<C> for $twin {
                type Twin = C::Twin;

                fn twin(self) -> C::Twin {
                    Default::default()
                }
            }

            #[allow(dead_code, missing_docs)]
            impl $twin {
                pub const fn __rule(self, _: &Call<'_>) -> Verdict {
                    Accept(Outputs::UNKNOWN)
                }
            }
        };
    };
}

/// Declares what stands in for the function of this name, given a refusing twin.
macro_rules! absent_function {
    ($name:ident, $twin:ty) => {
        #[allow(dead_code, missing_docs, non_upper_case_globals)]
        pub const $name: $crate::declaration::Absent<$twin> = $crate::declaration::Absent(std::marker::PhantomData);
    };
}

pub(crate) use {absent_function, refusing_twin};
