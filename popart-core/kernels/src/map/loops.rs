//! The inner loop of each function that `accumulator` doesn't have, like those of NumPy's ufuncs.
//!
//! A loop works on whole chunks, so it has no code for a remainder, and reads each before it writes it, so it may run
//! in place. Those that models spend time in are compiled for each instruction set, and the rest only once.

use bytemuck::Pod;

use super::circular::circular;
use crate::copy::with_size;
use crate::function::Function;
use crate::number::Sum;
use crate::scratch::elements_mut;
use crate::vector::{MAX_LANES, Vector, math};
use crate::{DataType, Isa};

/// The elements that a loop takes at a time.
pub const CHUNK: usize = MAX_LANES;

/// Where an operand's chunks are.
#[derive(Clone, Copy)]
pub struct Stream {
    pub start: *const u8,
    /// The bytes from one chunk to the next: zero if they are all the same one.
    pub advance: usize,
}

/// A loop's operands and the place of its result.
#[derive(Clone, Copy)]
pub struct LoopArgs {
    pub chunks: usize,
    pub to: *mut u8,
    pub from: [Stream; 3],
}

/// Its caller must ensure that every operand and the result have the chunks, and that the loop was picked for this
/// processor.
pub type InnerLoop = unsafe fn(&LoopArgs);

impl LoopArgs {
    /// Applies a function to one element at a time. Operands that it doesn't have are of type `()`.
    ///
    /// # Safety
    /// The operands and the result must each have `self.chunks` chunks of these types.
    #[inline(always)]
    pub unsafe fn elements<A: Pod, B: Pod, C: Pod, R: Pod>(self, function: impl Fn(A, B, C) -> R) {
        for chunk in 0..self.chunks {
            let mut result = [R::zeroed(); CHUNK];
            // SAFETY: the caller says that the chunks are there.
            unsafe {
                let a = self.operand(0, chunk).cast::<[A; CHUNK]>().read_unaligned();
                let b = self.operand(1, chunk).cast::<[B; CHUNK]>().read_unaligned();
                let c = self.operand(2, chunk).cast::<[C; CHUNK]>().read_unaligned();
                for lane in 0..CHUNK {
                    result[lane] = function(a[lane], b[lane], c[lane]);
                }
                self.to.cast::<[R; CHUNK]>().add(chunk).write_unaligned(result);
            }
        }
    }

    /// Sines or cosines. The operand is copied to the result first, since only a loop over one slice is vectorised.
    ///
    /// # Safety
    /// The first operand and the result must each have `self.chunks` chunks of `f32`.
    #[inline(always)]
    unsafe fn circular<V: Vector, const COSINE: bool>(self) {
        // SAFETY: the caller says that the chunks are there, and the result is this loop's alone.
        unsafe {
            self.vectors(
                #[inline(always)]
                |from| V::load(from),
            );
            circular::<COSINE>(elements_mut(std::slice::from_raw_parts_mut(
                self.to,
                self.chunks * size_of::<[f32; CHUNK]>(),
            )));
        }
    }

    /// Makes each vector of an `f32` result from the first operand, whose elements are of type `T`.
    ///
    /// # Safety
    /// The first operand and the result must each have `self.chunks` chunks of these types.
    #[inline(always)]
    pub unsafe fn vectors<V: Vector, T>(self, function: impl Fn(*const T) -> V) {
        for chunk in 0..self.chunks {
            let from = self.operand(0, chunk).cast::<T>();
            for part in 0..CHUNK / V::LANES {
                let lane = part * V::LANES;
                // SAFETY: the caller says that the chunks are there.
                unsafe { function(from.add(lane)).store(self.to.cast::<f32>().add(chunk * CHUNK + lane)) };
            }
        }
    }

    #[inline(always)]
    pub fn operand(&self, index: usize, chunk: usize) -> *const u8 {
        self.from[index].start.wrapping_add(chunk * self.from[index].advance)
    }
}

/// The loop that evaluates `$body` on a [`LoopArgs`]. Given an `Isa`, it is compiled for each, with `$V` as the vector.
macro_rules! inner_loop {
    ($args:ident => $body:expr) => {
        // SAFETY: the caller of a loop promises what its loop needs.
        (|$args: &$crate::map::loops::LoopArgs| unsafe { $body }) as $crate::map::loops::InnerLoop
    };
    ($isa:expr, $V:ident, $args:ident => $body:expr) => {
        $crate::vector::with_vector!($isa, $V => $crate::map::loops::inner_loop!($args => {
            <$V as $crate::vector::Vector>::enter(#[inline(always)] move || $body)
        }))
    };
}

/// The loop of a function on elements, compiled once or, given an `Isa`, for each.
macro_rules! elements {
    (|$a:ident: $A:ty| $body:expr $(, $isa:expr)?) => {
        $crate::map::loops::elements!(|$a: $A, _b: (), _c: ()| $body $(, $isa)?)
    };
    (|$a:ident, $b:ident: $A:ty| $body:expr $(, $isa:expr)?) => {
        $crate::map::loops::elements!(|$a: $A, $b: $A, _c: ()| $body $(, $isa)?)
    };
    (|$a:ident: $A:ty, $b:ident: $B:ty, $c:ident: $C:ty| $body:expr $(, $isa:expr)?) => {
        $crate::map::loops::inner_loop!($($isa, V,)? args => args.elements(|$a: $A, $b: $B, $c: $C| $body))
    };
}

pub(super) use {elements, inner_loop};

/// The loop of a function on vectors of `f32`.
macro_rules! vectors {
    ($function:expr, $isa:expr) => {
        inner_loop!($isa, V, args => args.vectors(#[inline(always)] |from| $function(V::load(from))))
    };
}

/// The loops that compare numbers of one type.
macro_rules! comparisons {
    ($function:expr, $T:ty $(, $isa:expr)?) => {
        match $function {
            Function::Equal => elements!(|a, b: $T| u8::from(a == b) $(, $isa)?),
            Function::NotEqual => elements!(|a, b: $T| u8::from(a != b) $(, $isa)?),
            Function::Less => elements!(|a, b: $T| u8::from(a < b) $(, $isa)?),
            Function::LessEqual => elements!(|a, b: $T| u8::from(a <= b) $(, $isa)?),
            other => unreachable!("{other:?} of {}", stringify!($T)),
        }
    };
}

/// The loops of the functions that floats leave to `libm`.
macro_rules! library {
    ($function:expr, $T:ty, $($isa:expr)?; $($name:ident $method:ident),*) => {{
        type Library = libm::Libm<$T>;
        match $function {
            $(Function::$name => elements!(|x: $T| Library::$method(x)),)*
            Function::Tan => elements!(|x: $T| Library::tan(x)),
            Function::Asin => elements!(|x: $T| Library::asin(x)),
            Function::Acos => elements!(|x: $T| Library::acos(x)),
            Function::Atan => elements!(|x: $T| Library::atan(x)),
            Function::Sinh => elements!(|x: $T| Library::sinh(x)),
            Function::Cosh => elements!(|x: $T| Library::cosh(x)),
            Function::Asinh => elements!(|x: $T| Library::asinh(x)),
            Function::Acosh => elements!(|x: $T| if x < 1.0 { <$T>::NAN } else { Library::acosh(x) }),
            Function::Atanh => elements!(|x: $T| Library::atanh(x)),
            Function::Atan2 => elements!(|a, b: $T| Library::atan2(a, b)),
            Function::Rem => elements!(|a, b: $T| a % b),
            // Squares and cubes are products, so a target that knows the exponent may multiply instead.
            Function::Pow => elements!(|a, b: $T| match b {
                2.0 => a * a,
                3.0 => a * a * a,
                _ => Library::pow(a, b),
            }),
            other => comparisons!(other, $T $(, $isa)?),
        }
    }};
}

/// The loops on one type of integer.
macro_rules! integers {
    ($function:expr, $T:ty) => {{
        const ZERO: $T = 0;
        let function = $function;
        match function {
            Function::Neg => elements!(|x: $T| x.wrapping_neg()),
            Function::Abs => elements!(|x: $T| x.abs_diff(0)),
            Function::Sign => elements!(|x: $T| x.cmp(&0) as $T),
            Function::Not => elements!(|x: $T| !x),
            Function::Add => elements!(|a, b: $T| a.wrapping_add(b)),
            Function::Sub => elements!(|a, b: $T| a.wrapping_sub(b)),
            Function::Mul => elements!(|a, b: $T| a.wrapping_mul(b)),
            Function::Div => elements!(|a, b: $T| if b == 0 { ZERO } else { a.wrapping_div(b) }),
            Function::Rem => elements!(|a, b: $T| a.checked_rem(b).unwrap_or(ZERO)),
            Function::Pow => elements!(|a, b: $T| integer_power(a.into(), b.into()) as $T),
            Function::Max => elements!(|a, b: $T| a.max(b)),
            Function::Min => elements!(|a, b: $T| a.min(b)),
            Function::And => elements!(|a, b: $T| a & b),
            Function::Or => elements!(|a, b: $T| a | b),
            Function::Xor => elements!(|a, b: $T| a ^ b),
            Function::ShiftLeft => elements!(|a, b: $T| a.unbounded_shl((b as u64).min(64) as u32)),
            Function::ShiftRight => elements!(|a, b: $T| a.unbounded_shr((b as u64).min(64) as u32)),
            other => comparisons!(other, $T),
        }
    }};
}

/// The loop of a function whose operands are `bool` or numbers of 32 or 64 bits.
pub fn of(function: Function, operands: DataType, isa: Isa) -> InnerLoop {
    match operands {
        DataType::Bool => of_bool(function),
        DataType::F32 => of_f32(function, isa),
        DataType::F64 => of_f64(function),
        DataType::I32 => integers!(function, i32),
        DataType::U32 => integers!(function, u32),
        DataType::I64 => integers!(function, i64),
        DataType::U64 => integers!(function, u64),
        other => unreachable!("{other} is widened first"),
    }
}

fn of_bool(function: Function) -> InnerLoop {
    match function {
        Function::Not => elements!(|x: u8| u8::from(x == 0)),
        Function::And | Function::Min => elements!(|a, b: u8| a & b),
        Function::Or | Function::Max => elements!(|a, b: u8| a | b),
        Function::Xor => elements!(|a, b: u8| a ^ b),
        other => comparisons!(other, u8),
    }
}

fn of_f32(function: Function, isa: Isa) -> InnerLoop {
    match function {
        Function::Sign => vectors!(math::sign, isa),
        Function::Floor => vectors!(math::floor, isa),
        Function::Ceil => vectors!(math::ceil, isa),
        Function::MulAdd => elements!(|a: f32, b: f32, c: f32| a.mul_add(b, c), isa),
        Function::Expm1 => vectors!(math::expm1, isa),
        Function::Log1p => vectors!(math::log1p, isa),
        Function::Sin => inner_loop!(isa, V, args => args.circular::<V, false>()),
        Function::Cos => inner_loop!(isa, V, args => args.circular::<V, true>()),
        other => library!(other, f32, isa;),
    }
}

fn of_f64(function: Function) -> InnerLoop {
    match function {
        Function::Neg => elements!(|x: f64| -x),
        Function::Abs => elements!(|x: f64| x.abs()),
        Function::Sign => elements!(|x: f64| if x == 0.0 { 0.0 } else { x.signum() }),
        Function::Round => elements!(|x: f64| x.round_ties_even()),
        Function::Sqrt => elements!(|x: f64| x.sqrt()),
        Function::Sigmoid => elements!(|x: f64| 1.0 / (1.0 + libm::exp(-x))),
        Function::Gelu => elements!(|x: f64| 0.5 * x * libm::erfc(-x / std::f64::consts::SQRT_2)),
        Function::Add => elements!(|a, b: f64| a + b),
        Function::Sub => elements!(|a, b: f64| a - b),
        Function::Mul => elements!(|a, b: f64| a * b),
        Function::Div => elements!(|a, b: f64| a / b),
        Function::Max => elements!(|a, b: f64| a.larger(b)),
        Function::Min => elements!(|a, b: f64| a.smaller(b)),
        other => {
            library!(other, f64,; Floor floor, Ceil ceil, Exp exp, Expm1 expm1, Log log, Log1p log1p, Sin sin, Cos cos,
                Tanh tanh, Erf erf)
        }
    }
}

/// The loop that selects between elements of `size` bytes.
pub fn select(size: usize, isa: Isa) -> InnerLoop {
    use std::hint::select_unpredictable as pick;
    match size {
        1 => elements!(|mask: u8, a: u8, b: u8| pick(mask != 0, a, b)),
        2 => elements!(|mask: u8, a: u16, b: u16| pick(mask != 0, a, b)),
        4 => elements!(|mask: u8, a: u32, b: u32| pick(mask != 0, a, b), isa),
        _ => elements!(|mask: u8, a: u64, b: u64| pick(mask != 0, a, b)),
    }
}

/// The loop that copies elements of `size` bytes.
pub fn copy(size: usize, isa: Isa) -> InnerLoop {
    if size == size_of::<f32>() {
        vectors!(std::convert::identity, isa)
    } else {
        with_size!(size, T => elements!(|x: T| x))
    }
}

/// The low bits of a power, rounded towards zero if the exponent is negative.
#[inline(never)]
fn integer_power(base: i128, exponent: i128) -> u64 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    // Exponentiation by squaring.
    let (mut power, mut square, mut exponent) = (1u64, base as u64, exponent.unsigned_abs());
    while exponent > 0 {
        if exponent % 2 == 1 {
            power = power.wrapping_mul(square);
        }
        (square, exponent) = (square.wrapping_mul(square), exponent / 2);
    }
    power
}
