//! The inner loops of floats that `accumulator` doesn't have.

use bytemuck::Pod;

use super::loops::{CHUNK, InnerLoop, LoopArgs, comparisons, elements, inner_loop};
use crate::Isa;
use crate::function::Function;
use crate::number::Sum;
use crate::vector::{Vector, doubles, math};

/// A float whose functions are computed in `f64`.
trait Float: Pod + Into<f64> + Sum {
    fn rounded(value: f64) -> Self;
}

impl Float for f32 {
    #[inline(always)]
    fn rounded(value: f64) -> Self {
        value as f32
    }
}

impl Float for f64 {
    #[inline(always)]
    fn rounded(value: f64) -> Self {
        value
    }
}

/// Applies one of the functions of [`doubles`], and `library` where that gives NaN.
///
/// # Safety
/// The first two operands and the result must each have `args.chunks` chunks of `T`.
#[inline(always)]
unsafe fn with_fallback<T: Float>(args: LoopArgs, fast: impl Fn(f64, f64) -> f64, library: fn(f64, f64) -> f64) {
    #[cold]
    #[inline(never)]
    fn mend<T: Float>(results: &mut [T; CHUNK], [a, b]: &[[T; CHUNK]; 2], library: fn(f64, f64) -> f64) {
        for (lane, result) in results.iter_mut().enumerate().filter(|(_, result)| result.is_unordered()) {
            *result = T::rounded(library(a[lane].into(), b[lane].into()));
        }
    }
    for chunk in 0..args.chunks {
        // SAFETY: the caller says that the chunks are there.
        let operands = unsafe { [args.chunk::<T>(0, chunk), args.chunk::<T>(1, chunk)] };
        let (mut results, mut has_nan) = ([T::zeroed(); CHUNK], false);
        for (lane, result) in results.iter_mut().enumerate() {
            *result = T::rounded(fast(operands[0][lane].into(), operands[1][lane].into()));
            has_nan |= result.is_unordered();
        }
        if has_nan {
            mend(&mut results, &operands, library);
        }
        // SAFETY: as above.
        unsafe { args.to.cast::<[T; CHUNK]>().add(chunk).write_unaligned(results) };
    }
}

/// The loop of a function of [`doubles`]. Those need fused multiply-adds, so without them it is the library's.
macro_rules! elementary {
    ($T:ty, $isa:expr, |$a:ident, $b:pat_param| $fast:expr, $library:expr) => {{
        #[allow(unused)]
        const FULL: bool = size_of::<$T>() == size_of::<f64>();
        inner_loop!($isa, V, args => {
            let fast = std::convert::identity(#[inline(always)] |$a: f64, $b: f64| if V::HAS_FMA { $fast } else { f64::NAN });
            with_fallback::<$T>(*args, fast, |$a, $b| $library)
        })
    }};
    ($T:ty, $isa:expr, $name:ident) => {
        elementary!($T, $isa, |x, _| doubles::$name::<FULL>(x), libm::$name(x))
    };
}

/// The loops that are alike for both types.
macro_rules! of_either {
    ($function:expr, $T:ty, $isa:expr) => {
        match $function {
            Function::Sin => elementary!($T, $isa, sin),
            Function::Cos => elementary!($T, $isa, cos),
            Function::Tan => elementary!($T, $isa, tan),
            Function::Asin => elementary!($T, $isa, asin),
            Function::Acos => elementary!($T, $isa, acos),
            Function::Atan => elementary!($T, $isa, atan),
            Function::Sinh => elementary!($T, $isa, sinh),
            Function::Cosh => elementary!($T, $isa, cosh),
            Function::Asinh => elementary!($T, $isa, asinh),
            Function::Acosh => {
                elementary!($T, $isa, |x, _| doubles::acosh::<FULL>(x), if x < 1.0 { f64::NAN } else { libm::acosh(x) })
            }
            Function::Atanh => elementary!($T, $isa, atanh),
            Function::Atan2 => elementary!($T, $isa, |y, x| doubles::atan2::<FULL>(y, x), libm::atan2(y, x)),
            Function::Rem => elementary!($T, $isa, |x, y| doubles::fmod::<FULL>(x, y), x % y),
            Function::Pow => elementary!(
                $T,
                $isa,
                |x, y| product_or::<$T>(x, y, doubles::pow::<FULL>(x, y)),
                product_or::<$T>(x, y, libm::pow(x, y))
            ),
            other => comparisons!(other, $T, $isa),
        }
    };
}

/// Squares and cubes are products, so a target that knows the exponent may multiply instead.
#[inline(always)]
fn product_or<T: Float>(base: f64, exponent: f64, power: f64) -> f64 {
    let square = T::rounded(base * base).into();
    let power = if exponent == 2.0 { square } else { power };
    if exponent == 3.0 { square * base } else { power }
}

/// The loop of a function on vectors of `f32`.
macro_rules! vectors {
    ($function:expr, $isa:expr) => {
        inner_loop!($isa, V, args => args.vectors(#[inline(always)] |from| $function(V::load(from))))
    };
}

pub fn of_f32(function: Function, isa: Isa) -> InnerLoop {
    match function {
        Function::Sign => vectors!(math::sign, isa),
        Function::Floor => vectors!(math::floor, isa),
        Function::Ceil => vectors!(math::ceil, isa),
        Function::MulAdd => elements!(|a: f32, b: f32, c: f32| a.mul_add(b, c), isa),
        Function::Expm1 => vectors!(math::expm1, isa),
        Function::Log1p => vectors!(math::log1p, isa),
        other => of_either!(other, f32, isa),
    }
}

pub fn of_f64(function: Function, isa: Isa) -> InnerLoop {
    match function {
        Function::Neg => elements!(|x: f64| -x, isa),
        Function::Abs => elements!(|x: f64| x.abs(), isa),
        Function::Sign => elements!(|x: f64| if x == 0.0 { 0.0 } else { x.signum() }, isa),
        Function::Floor => elements!(|x: f64| x.floor(), isa),
        Function::Ceil => elements!(|x: f64| x.ceil(), isa),
        Function::Round => elements!(|x: f64| x.round_ties_even(), isa),
        Function::Sqrt => elements!(|x: f64| x.sqrt(), isa),
        Function::Add => elements!(|a, b: f64| a + b, isa),
        Function::Sub => elements!(|a, b: f64| a - b, isa),
        Function::Mul => elements!(|a, b: f64| a * b, isa),
        Function::Div => elements!(|a, b: f64| a / b, isa),
        Function::Max => elements!(|a, b: f64| a.larger(b), isa),
        Function::Min => elements!(|a, b: f64| a.smaller(b), isa),
        Function::Exp => elementary!(f64, isa, exp),
        Function::Expm1 => elementary!(f64, isa, expm1),
        Function::Log => elementary!(f64, isa, log),
        Function::Log1p => elementary!(f64, isa, log1p),
        Function::Tanh => elementary!(f64, isa, tanh),
        Function::Erf => elementary!(f64, isa, erf),
        Function::Sigmoid => elementary!(f64, isa, |x, _| doubles::sigmoid::<FULL>(x), 1.0 / (1.0 + libm::exp(-x))),
        Function::Gelu => {
            elementary!(f64, isa, |x, _| doubles::gelu::<FULL>(x), 0.5 * x * libm::erfc(-x / std::f64::consts::SQRT_2))
        }
        other => of_either!(other, f64, isa),
    }
}
