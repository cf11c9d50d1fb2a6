//! Short forms for elementwise ops that have no attributes. Each is `Name = |operands| expansion;`, and options of
//! `#[custom_op]` go in parentheses after the name.

/// Declares ops of one operand of a class of types, whose type and shape they keep, or else of what a rule accepts.
macro_rules! unary_ops {
    ($class:ident: $($(#[$doc:meta])* $Op:ident $(($option:ident))? = |$x:ident| $body:expr;)*) => {$(
        plain_op!($(#[$doc])* $Op(signature = <T: $class>($x: T[..s]) -> T[..s] $(, $option)?) = |$x| $body);
    )*};
    (rule = $rule:ident: $($(#[$doc:meta])* $Op:ident $(($option:ident))? = |$x:ident| $body:expr;)*) => {$(
        plain_op!($(#[$doc])* $Op(signature = ($x) -> _, rule = $rule $(, $option)?) = |$x| $body);
    )*};
}

/// Declares ops of two operands that broadcast, and that have one type of a class or else what a rule accepts.
macro_rules! binary_ops {
    ($class:ident: $($(#[$doc:meta])* $Op:ident $(($option:ident))? = |$a:ident, $b:ident| $body:expr;)*) => {$(
        plain_op!($(#[$doc])* $Op(
            signature = <T: $class, U: $class>($a: T[..], $b: U[..]) -> _, rule = shape::broadcast $(, $option)?
        ) = |($a, $b)| $body);
    )*};
    (rule = $rule:ident: $($(#[$doc:meta])* $Op:ident $(($option:ident))? = |$a:ident, $b:ident| $body:expr;)*) => {$(
        plain_op!($(#[$doc])* $Op(signature = ($a, $b) -> _, rule = $rule $(, $option)?) = |($a, $b)| $body);
    )*};
}

/// Declares an op that has no attributes, and its expansion.
macro_rules! plain_op {
    ($(#[$doc:meta])* $Op:ident($($options:tt)*) = |$inputs:pat_param| $body:expr) => {
        $(#[$doc])*
        #[custom_op($($options)*)]
        pub struct $Op;

        impl Expand for $Op {
            fn expand(&self, $inputs: Self::Inputs) -> Tensor {
                $body
            }
        }
    };
}

pub(super) use {binary_ops, plain_op, unary_ops};
