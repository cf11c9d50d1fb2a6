//! Comparisons and casts.

use super::prelude::*;
use crate::types::DataType;

macro_rules! comparisons {
    ($($op:ident $symbol:literal: $function:ident, |$a:ident, $b:ident| $operands:expr;)*) => {$(
        #[doc = concat!("`a ", $symbol, " b` for each element, with broadcasting.")]
        #[custom_op(signature = (a, b) -> _, rule = compared, no_grad)]
        pub struct $op;

        impl Expand for $op {
            fn expand(&self, ($a, $b): (Tensor, Tensor)) -> Tensor {
                primitive(Primitive::Map(Function::$function), &$operands)
            }
        }
    )*};
}

comparisons! {
    Equal "==": Equal, |a, b| [a, b];
    NotEqual "!=": NotEqual, |a, b| [a, b];
    Less "<": Less, |a, b| [a, b];
    LessEqual "<=": LessEqual, |a, b| [a, b];
    Greater ">": Less, |a, b| [b, a];
    GreaterEqual ">=": LessEqual, |a, b| [b, a];
}

const fn compared(a: Shape, b: Shape) -> Ruling {
    Accept(check!(shape::broadcast(a, b)).with_type(Some(DataType::Bool)))
}

/// Each element as another type: `x as f16`.
#[custom_op(signature = (x: _[..s]) -> self.to[..s])]
pub struct Cast {
    to: DataType,
}

impl Expand for Cast {
    fn expand(&self, x: Tensor) -> Tensor {
        primitive(Primitive::Map(Function::Cast(self.to)), &[x])
    }
}
