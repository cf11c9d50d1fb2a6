//! Rust's operators on tensors. A Rust number or a reference to a tensor may stand on either side.

use std::iter::Sum;
use std::ops;

use half::{bf16, f16};

use crate::ir::Tensor;

macro_rules! binary_operators {
    ($numbers:tt $($Operator:ident $method:ident, $Assign:ident $assign:ident: $op:ident;)*) => {$(
        binary_operators!(@ [T: Into<Tensor>] Tensor, T: $Operator $method $op);
        binary_operators!(@ [T: Into<Tensor>] &Tensor, T: $Operator $method $op);

        impl<T: Into<Tensor>> ops::$Assign<T> for Tensor {
            #[track_caller]
            fn $assign(&mut self, right: T) {
                *self = super::$op(*self, right.into());
            }
        }

        binary_operators!(@numbers $numbers $Operator $method $op);
    )*};
    (@numbers [$($number:ty),*] $Operator:ident $method:ident $op:ident) => {$(
        binary_operators!(@ [] $number, Tensor: $Operator $method $op);
        binary_operators!(@ #[doc(hidden)] [] $number, &Tensor: $Operator $method $op);
    )*};
    (@ $(#[$attribute:meta])* [$($generics:tt)*] $Left:ty, $Right:ty: $Operator:ident $method:ident $op:ident) => {
        $(#[$attribute])*
        impl<$($generics)*> ops::$Operator<$Right> for $Left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, right: $Right) -> Tensor {
                super::$op(Tensor::from(self), Into::<Tensor>::into(right))
            }
        }
    };
}

binary_operators! {
    [u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f16, bf16, f32, f64]
    Add add, AddAssign add_assign: add;
    Sub sub, SubAssign sub_assign: subtract;
    Mul mul, MulAssign mul_assign: multiply;
    Div div, DivAssign div_assign: divide;
    Rem rem, RemAssign rem_assign: remainder;
}

binary_operators! {
    [bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize]
    BitAnd bitand, BitAndAssign bitand_assign: bitwise_and;
    BitOr bitor, BitOrAssign bitor_assign: bitwise_or;
    BitXor bitxor, BitXorAssign bitxor_assign: bitwise_xor;
}

binary_operators! {
    [u8, u16, u32, u64, usize, i8, i16, i32, i64, isize]
    Shl shl, ShlAssign shl_assign: left_shift;
    Shr shr, ShrAssign shr_assign: right_shift;
}

macro_rules! unary_operators {
    ($($Operator:ident $method:ident for $Operand:ty: $op:ident;)*) => {$(
        impl ops::$Operator for $Operand {
            type Output = Tensor;

            #[track_caller]
            fn $method(self) -> Tensor {
                super::$op(self)
            }
        }
    )*};
}

unary_operators! {
    Neg neg for Tensor: negative;
    Neg neg for &Tensor: negative;
    Not not for Tensor: bitwise_not;
    Not not for &Tensor: bitwise_not;
}

/// The sum of no tensors is the host scalar 0.
impl<T: Into<Self>> Sum<T> for Tensor {
    #[track_caller]
    fn sum<I: Iterator<Item = T>>(mut terms: I) -> Self {
        let mut total = terms.next().map_or(0.into(), Into::into);
        for term in terms {
            total += term;
        }
        total
    }
}
