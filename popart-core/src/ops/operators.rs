//! Rust's operators on tensors. A Rust number may stand on either side.

use std::ops;

use half::{bf16, f16};

use crate::ir::Tensor;

macro_rules! binary_operators {
    ($numbers:tt $($Operator:ident $method:ident, $Assign:ident $assign:ident: $op:ident;)*) => {$(
        impl<T: Into<Tensor>> ops::$Operator<T> for Tensor {
            type Output = Self;

            #[track_caller]
            fn $method(self, right: T) -> Self {
                super::$op(self, right.into())
            }
        }

        impl<T: Into<Tensor>> ops::$Assign<T> for Tensor {
            #[track_caller]
            fn $assign(&mut self, right: T) {
                *self = super::$op(*self, right.into());
            }
        }

        binary_operators!(@ $numbers $Operator $method $op);
    )*};
    (@ [$($number:ty),*] $Operator:ident $method:ident $op:ident) => {$(
        impl ops::$Operator<Tensor> for $number {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, right: Tensor) -> Tensor {
                super::$op(Tensor::from(self), right)
            }
        }
    )*};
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

impl ops::Neg for Tensor {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        super::negative(self)
    }
}

impl ops::Not for Tensor {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        super::bitwise_not(self)
    }
}
