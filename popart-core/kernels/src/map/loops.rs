//! The form of the inner loops that `accumulator` doesn't have, like those of NumPy's ufuncs.
//!
//! A loop works on whole chunks, so it has no code for a remainder, and reads each before it writes it, so it may run
//! in place. Those that the compiler can vectorise are compiled for each instruction set, and the rest only once.

use bytemuck::Pod;

use crate::Isa;
use crate::copy::with_size;
use crate::vector::{MAX_LANES, Vector, barrier};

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
                let (a, b, c) = (self.chunk::<A>(0, chunk), self.chunk::<B>(1, chunk), self.chunk::<C>(2, chunk));
                for lane in 0..CHUNK {
                    result[lane] = function(a[lane], b[lane], c[lane]);
                }
                self.to.cast::<[R; CHUNK]>().add(chunk).write_unaligned(result);
            }
            barrier();
        }
    }

    /// Applies a function to a chunk of each of two operands at a time.
    ///
    /// # Safety
    /// The operands and the result must each have `self.chunks` chunks of this type.
    #[inline(always)]
    pub unsafe fn chunk_pairs<T: Pod>(self, function: impl Fn([T; CHUNK], [T; CHUNK]) -> [T; CHUNK]) {
        for chunk in 0..self.chunks {
            // SAFETY: the caller says that the chunks are there.
            unsafe {
                let result = function(self.chunk(0, chunk), self.chunk(1, chunk));
                self.to.cast::<[T; CHUNK]>().add(chunk).write_unaligned(result);
            }
            barrier();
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

    /// # Safety
    /// The operand must have this chunk, of this type.
    #[inline(always)]
    pub unsafe fn chunk<T: Pod>(&self, operand: usize, chunk: usize) -> [T; CHUNK] {
        // SAFETY: the caller says that it is there.
        unsafe { self.operand(operand, chunk).cast::<[T; CHUNK]>().read_unaligned() }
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

/// The loops that compare numbers of one type.
macro_rules! comparisons {
    ($function:expr, $T:ty, $isa:expr) => {
        match $function {
            Function::Equal => elements!(|a, b: $T| u8::from(a == b), $isa),
            Function::NotEqual => elements!(|a, b: $T| u8::from(a != b), $isa),
            Function::Less => elements!(|a, b: $T| u8::from(a < b), $isa),
            Function::LessEqual => elements!(|a, b: $T| u8::from(a <= b), $isa),
            other => unreachable!("{other:?} of {}", std::any::type_name::<$T>()),
        }
    };
}

pub(super) use {comparisons, elements, inner_loop};

/// The loop that selects between elements of `size` bytes.
pub fn select(size: usize, isa: Isa) -> InnerLoop {
    with_size!(size, T => elements!(|mask: u8, a: T, b: T| std::hint::select_unpredictable(mask != 0, a, b), isa))
}

/// The loop that copies elements of `size` bytes.
pub fn copy(size: usize, isa: Isa) -> InnerLoop {
    with_size!(size, T => elements!(|x: T| x, isa))
}
