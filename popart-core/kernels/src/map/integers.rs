//! The inner loops of integers and `bool`s.

use super::loops::{InnerLoop, comparisons, elements};
use crate::copy::with_size;
use crate::function::Function;
use crate::number::with_integer;
use crate::{DataType, Isa};

pub fn of_bools(function: Function, isa: Isa) -> InnerLoop {
    match function {
        Function::Not => elements!(|x: u8| u8::from(x == 0), isa),
        other => of_integers(other, DataType::U8, isa),
    }
}

pub fn of_integers(function: Function, data_type: DataType, isa: Isa) -> InnerLoop {
    // These give the same bits with a sign or without.
    with_size!(data_type.size(), T => match function {
        Function::Neg => elements!(|x: T| x.wrapping_neg(), isa),
        Function::Not => elements!(|x: T| !x, isa),
        Function::Add => elements!(|a, b: T| a.wrapping_add(b), isa),
        Function::Sub => elements!(|a, b: T| a.wrapping_sub(b), isa),
        Function::Mul => elements!(|a, b: T| a.wrapping_mul(b), isa),
        Function::And => elements!(|a, b: T| a & b, isa),
        Function::Or => elements!(|a, b: T| a | b, isa),
        Function::Xor => elements!(|a, b: T| a ^ b, isa),
        Function::ShiftLeft => elements!(|a, b: T| if b < T::BITS as T { a << b } else { 0 }, isa),
        other => by_sign(other, data_type, isa),
    })
}

#[allow(clippy::unnecessary_cast, unused_comparisons, clippy::absurd_extreme_comparisons)] // The types vary.
fn by_sign(function: Function, data_type: DataType, isa: Isa) -> InnerLoop {
    with_integer!(data_type, T => {
        /// No processor divides vectors of integers, but an `f64` holds the quotient of 32 bits closely enough.
        #[inline(always)]
        fn quotient(a: T, b: T) -> T {
            let divisor = if b == 0 { 1 } else { b };
            let quotient = match T::BITS {
                64 => a.wrapping_div(divisor),
                // SAFETY: the quotient is finite, and no larger than `a`.
                _ => unsafe { (a as f64 / divisor as f64).to_int_unchecked::<i64>() as T },
            };
            if b == 0 { 0 } else { quotient }
        }
        match function {
            Function::Abs => elements!(|x: T| x.abs_diff(0), isa),
            Function::Sign => elements!(|x: T| T::from(x > 0).wrapping_sub(T::from(x < 0)), isa),
            Function::Div => elements!(|a, b: T| quotient(a, b), isa),
            Function::Rem => elements!(|a, b: T| if b == 0 { 0 } else { a.wrapping_sub(quotient(a, b).wrapping_mul(b)) }, isa),
            Function::Pow => elements!(|a, b: T| power(a.into(), b.into()) as T),
            Function::Max => elements!(|a, b: T| a.max(b), isa),
            Function::Min => elements!(|a, b: T| a.min(b), isa),
            Function::ShiftRight => {
                elements!(|a, b: T| if (0..T::BITS as T).contains(&b) { a >> b } else { a.unbounded_shr(T::BITS) }, isa)
            }
            other => comparisons!(other, T, isa),
        }
    })
}

/// The low bits of a power, rounded towards zero if the exponent is negative.
#[inline]
fn power(base: i128, exponent: i128) -> u64 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    // Exponentiation by squaring.
    let (mut power, mut square, mut exponent) = (1u64, base as u64, exponent.unsigned_abs() as u64);
    while exponent > 0 {
        if exponent % 2 == 1 {
            power = power.wrapping_mul(square);
        }
        (square, exponent) = (square.wrapping_mul(square), exponent / 2);
    }
    power
}
