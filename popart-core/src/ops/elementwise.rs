//! Short forms for elementwise ops that have no attributes. Each is `Name = |operands| expansion;`, and options of
//! `#[custom_op]` go in parentheses after the name.

/// Declares ops of one operand of a class of types, whose type and shape they keep.
macro_rules! unary_ops {
    ($class:ident: $($(#[$doc:meta])* $Op:ident $(($option:ident))? = |$x:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        #[custom_op(signature = <T: $class>($x: T[..s]) -> T[..s] $(, $option)?)]
        pub struct $Op;

        impl Expand for $Op {
            fn expand(&self, $x: Tensor) -> Tensor {
                $body
            }
        }
    )*};
    (rule = $rule:ident: $($(#[$doc:meta])* $Op:ident $(($option:ident))? = |$x:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        #[custom_op(signature = ($x) -> _, rule = $rule $(, $option)?)]
        pub struct $Op;

        impl Expand for $Op {
            fn expand(&self, $x: Tensor) -> Tensor {
                $body
            }
        }
    )*};
}

/// Declares ops of two operands that broadcast, and that have one type of a class or else what a rule accepts.
macro_rules! binary_ops {
    ($class:ident: $($(#[$doc:meta])* $Op:ident $(($option:ident))? = |$a:ident, $b:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        #[custom_op(signature = <T: $class, U: $class>($a: T[..], $b: U[..]) -> _, rule = shape::broadcast $(, $option)?)]
        pub struct $Op;

        binary_ops!(@ $Op $a $b $body);
    )*};
    (rule = $rule:ident: $($(#[$doc:meta])* $Op:ident $(($option:ident))? = |$a:ident, $b:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        #[custom_op(signature = ($a, $b) -> _, rule = $rule $(, $option)?)]
        pub struct $Op;

        binary_ops!(@ $Op $a $b $body);
    )*};
    (@ $Op:ident $a:ident $b:ident $body:expr) => {
        impl Expand for $Op {
            fn expand(&self, ($a, $b): (Tensor, Tensor)) -> Tensor {
                $body
            }
        }
    };
}

pub(super) use {binary_ops, unary_ops};
