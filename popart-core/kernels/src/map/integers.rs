//! The inner loops of integers and `bool`s.

use std::array::from_fn;

use super::loops::{CHUNK, InnerLoop, comparisons, elements, inner_loop};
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
#[allow(clippy::redundant_closure)] // Only a closure can be forced inline, where the instruction set is on.
fn by_sign(function: Function, data_type: DataType, isa: Isa) -> InnerLoop {
    with_integer!(data_type, T => {
        /// No processor divides vectors of integers, but an `f64` holds the quotient of 52 bits closely enough.
        #[inline(always)]
        fn quotients(a: [T; CHUNK], b: [T; CHUNK]) -> [T; CHUNK] {
            let bits = (0..CHUNK).fold(0, |bits, lane| bits | a[lane].abs_diff(0) as u64 | b[lane].abs_diff(0) as u64);
            if bits >> 52 != 0 {
                return from_fn(|lane| if b[lane] == 0 { 0 } else { a[lane].wrapping_div(b[lane]) });
            }
            let mut result = [0; CHUNK];
            for lane in 0..CHUNK {
                let quotient = if b[lane] == 0 { 0.0 } else { a[lane] as f64 / b[lane] as f64 };
                // SAFETY: the quotient is finite, and no larger than its dividend.
                result[lane] = unsafe { quotient.to_int_unchecked::<i64>() } as T;
            }
            result
        }
        #[inline(always)]
        fn remainders(a: [T; CHUNK], b: [T; CHUNK]) -> [T; CHUNK] {
            let mut result = quotients(a, b);
            for lane in 0..CHUNK {
                result[lane] = if b[lane] == 0 { 0 } else { a[lane].wrapping_sub(result[lane].wrapping_mul(b[lane])) };
            }
            result
        }
        match function {
            Function::Abs => elements!(|x: T| x.abs_diff(0), isa),
            Function::Sign => elements!(|x: T| T::from(x > 0).wrapping_sub(T::from(x < 0)), isa),
            Function::Div => inner_loop!(isa, V, args => args.chunk_pairs(#[inline(always)] |a, b| quotients(a, b))),
            Function::Rem => inner_loop!(isa, V, args => args.chunk_pairs(#[inline(always)] |a, b| remainders(a, b))),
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
