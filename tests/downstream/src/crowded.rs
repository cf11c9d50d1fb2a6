//! The macros among a user's own `core`, `Result` and `write!`, and inside `macro_rules!`.

#![allow(dead_code, unused_macros)]

mod core {}
mod std {}
mod tensors {}
mod popart {}
mod inventory {}
struct Result;
struct Option;
struct Vec;
struct Some;
struct None;
struct Ok;
struct Tensor;
struct Model;
trait Clone {}
trait Into {}

macro_rules! shadow {
    ($($name:ident)*) => {$(
        macro_rules! $name {
            () => {};
        }
    )*};
}

shadow!(write format panic vec file line env unreachable);

macro_rules! scaling {
    ($op:ident, $function:ident, $model:ident, $element:ident, $width:expr, $scope:literal, |$x:ident| $extra:expr) => {
        /// Scales by a factor.
        #[::tensors::custom_op(signature = (x: $element[n]) -> $element[n])]
        #[derive(Debug)]
        pub struct $op {
            #[default(2)]
            factor: i32,
        }

        ::tensors::graph! {
            impl ::tensors::Expand for $op {
                fn expand(&self, x: $element[n]) -> $element[n] {
                    x * self.factor
                }
            }

            /// The macro's own `w`, scaled, plus something of the caller's.
            #[must_use]
            pub fn $model($x: $element[$width * 2], name: &str) -> $element[4] {
                var w: $element[$width * 2] = ::tensors::init::ones();
                let scaled = $function(w, factor = 10) as $scope;
                (scaled + $extra * 2) as "{name}"
            }
        }
    };
}

scaling!(Scale, scale, scaled, f32, 1 + 1, "inner", |w| w + 1.0);
