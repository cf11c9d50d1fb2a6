//! An accumulator machine, which runs consecutive functions of `f32` as one loop.
//!
//! A loop for each function would spend most of its time storing and loading. This one keeps an accumulator of a few
//! vectors in SIMD registers, takes it through a list of operations, and goes on to the next few vectors.

#![allow(clippy::needless_range_loop)] // Constant ranges take far less time to compile than chains of iterators.

use super::loops::{CHUNK, Stream};
use crate::Isa;
use crate::function::Function;
use crate::vector::{Vector, X2, X4, math, prefetch_for_write, prefetch_l1, vectorised};

/// Enough vectors to hide the cost of choosing an operation, and few enough to stay in registers.
type Accumulator<V> = X2<X4<V>>;
const VECTORS: usize = 8;

/// An operation on the accumulator. A number is the slot that it reads or writes.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Load(usize),
    Store(usize),
    /// Prefetches later elements of the slot.
    Prefetch(usize),
    /// The same for a slot that is written. Another core may hold its lines, and taking them is slow.
    PrefetchForWrite(usize),
    Add(usize),
    Sub(usize),
    SubFrom(usize),
    Mul(usize),
    Div(usize),
    DivInto(usize),
    Max(usize),
    Min(usize),
    /// A mask, which is negative where the accumulator is less, and zero elsewhere.
    Less(usize),
    Greater(usize),
    /// The first slot where the accumulator is negative, and the second elsewhere.
    Select(usize, usize),
    Square,
    Neg,
    Abs,
    Round,
    Sqrt,
    Exp,
    Log,
    Tanh,
    Erf,
    Sigmoid,
    Gelu,
}

impl Operation {
    /// The one that applies a function to the accumulator and, if it takes two operands, to `second`.
    pub fn of(function: Function, second: usize) -> Option<Self> {
        Some(match function {
            Function::Add => Self::Add(second),
            Function::Sub => Self::Sub(second),
            Function::Mul => Self::Mul(second),
            Function::Div => Self::Div(second),
            Function::Max => Self::Max(second),
            Function::Min => Self::Min(second),
            Function::Neg => Self::Neg,
            Function::Abs => Self::Abs,
            Function::Round => Self::Round,
            Function::Sqrt => Self::Sqrt,
            Function::Exp => Self::Exp,
            Function::Log => Self::Log,
            Function::Tanh => Self::Tanh,
            Function::Erf => Self::Erf,
            Function::Sigmoid => Self::Sigmoid,
            Function::Gelu => Self::Gelu,
            _ => return None,
        })
    }

    /// The one that applies a function to `first` and to the accumulator.
    fn reversed(function: Function, first: usize) -> Option<Self> {
        match function {
            Function::Add | Function::Mul => Self::of(function, first),
            Function::Sub => Some(Self::SubFrom(first)),
            Function::Div => Some(Self::DivInto(first)),
            Function::Less => Some(Self::Greater(first)),
            _ => None,
        }
    }

    /// Whether it reads or writes a slot's elements.
    pub fn uses(self, wanted: usize) -> bool {
        use Operation::*;
        match self {
            Load(slot) | Store(slot) | Add(slot) | Sub(slot) | SubFrom(slot) | Mul(slot) => slot == wanted,
            Div(slot) | DivInto(slot) | Max(slot) | Min(slot) | Less(slot) | Greater(slot) => slot == wanted,
            Select(then, otherwise) => then == wanted || otherwise == wanted,
            _ => false,
        }
    }
}

/// Adds the operations that compute slot `to`. They end by storing it.
///
/// The store before them is dropped if these take its value from the accumulator, and no later function needs it: it
/// `is_dead`.
pub fn append(
    operations: &mut Vec<Operation>,
    function: Function,
    [first, second, third]: [usize; 3],
    to: usize,
    is_dead: impl Fn(usize) -> bool,
) {
    let current = if let Some(&Operation::Store(slot)) = operations.last() { Some(slot) } else { None };
    let forwards = match function {
        Function::Mul if first == second => Operation::Square,
        Function::Less => Operation::Less(second),
        Function::Select => Operation::Select(second, third),
        _ => Operation::of(function, second).expect("the function has an operation"),
    };
    let on_current = match current {
        Some(current) if current == first => Some(forwards),
        Some(current) if current == second => Operation::reversed(function, first),
        _ => None,
    };
    if on_current.zip(current).is_some_and(|(operation, current)| !operation.uses(current) && is_dead(current)) {
        operations.pop();
    }
    operations.extend(on_current.is_none().then_some(Operation::Load(first)));
    operations.extend([on_current.unwrap_or(forwards), Operation::Store(to)]);
}

/// Applies a function that needs many registers to the accumulator.
///
/// Where there are too few registers for that, it takes half at a time from memory. The compiler would otherwise spill
/// some of the accumulator around every operation.
macro_rules! apply_large {
    ($function:path, $current:ident) => {
        if const { V::NR_VECTORS > 2 } {
            $function($current)
        } else {
            let mut halves = [$current.0, $current.1];
            for half in std::hint::black_box(&mut halves[..]) {
                *half = $function(*half);
            }
            X2(halves[0], halves[1])
        }
    };
}

/// Takes some chunks through the operations, prefetching `ahead` elements on.
///
/// # Safety
/// Each slot that the operations use must point at this many chunks of `f32`, or at one if it doesn't advance.
pub unsafe fn run(isa: Isa, operations: &[Operation], streams: &[Stream], chunks: usize, ahead: usize) {
    // SAFETY: there is an `Isa`, and the caller guarantees the slots.
    unsafe { vectorised!(isa, V => run_with::<V>(operations, streams, chunks * CHUNK, ahead)) }
}

/// # Safety
/// As for [`run`], with `length` a whole number of chunks. The processor must have `V`'s instruction set.
#[inline(always)]
unsafe fn run_with<V: Vector>(operations: &[Operation], streams: &[Stream], length: usize, ahead: usize) {
    for first in (0..length).step_by(Accumulator::<V>::LANES) {
        // At the end some are the same vector, which does no harm, as each operation is done to all before the next.
        let mut offsets = [0; VECTORS];
        for index in 0..VECTORS {
            offsets[index] = (first + index * V::LANES).min(length - V::LANES);
        }
        // SAFETY: the caller has the instruction set, and every offset is within the chunks.
        unsafe {
            let mut x = Accumulator::<V>::splat(0.0);
            for operation in operations {
                macro_rules! with {
                    ($slot:ident, $y:ident => $result:expr $(, unless NaN $cheaper:expr)?) => {
                        match streams[$slot] {
                            $(Stream { start, advance: 0 } if !start.cast::<f32>().read_unaligned().is_nan() => {
                                let $y = Accumulator::<V>::splat(start.cast::<f32>().read_unaligned());
                                $cheaper
                            })?
                            Stream { start, advance: 0 } => {
                                let $y = Accumulator::<V>::splat(start.cast::<f32>().read_unaligned());
                                $result
                            }
                            Stream { start, .. } => {
                                let $y = load::<V>(start.cast(), offsets);
                                $result
                            }
                        }
                    };
                }
                x = match *operation {
                    Operation::Load(slot) => with!(slot, y => y),
                    Operation::Store(slot) => {
                        store::<V>(x, streams[slot].start.cast_mut().cast(), offsets);
                        x
                    }
                    Operation::Prefetch(slot) => {
                        prefetch::<V>(streams[slot], first + ahead, prefetch_l1);
                        x
                    }
                    Operation::PrefetchForWrite(slot) => {
                        prefetch::<V>(streams[slot], first + ahead, prefetch_for_write);
                        x
                    }
                    Operation::Add(slot) => with!(slot, y => x + y),
                    Operation::Sub(slot) => with!(slot, y => x - y),
                    Operation::SubFrom(slot) => with!(slot, y => y - x),
                    Operation::Mul(slot) => with!(slot, y => x * y),
                    Operation::Div(slot) => with!(slot, y => x / y),
                    Operation::DivInto(slot) => with!(slot, y => y / x),
                    Operation::Max(slot) => with!(slot, y => x.max(y), unless NaN x.at_least(y)),
                    Operation::Min(slot) => with!(slot, y => x.min(y), unless NaN x.at_most(y)),
                    Operation::Less(slot) => with!(slot, y => x.if_less(y, x.constant(-1.0), x.constant(0.0))),
                    Operation::Greater(slot) => with!(slot, y => y.if_less(x, x.constant(-1.0), x.constant(0.0))),
                    Operation::Select(then, otherwise) => {
                        with!(then, y => with!(otherwise, z => x.if_less(x.constant(0.0), y, z)))
                    }
                    Operation::Square => x * x,
                    Operation::Neg => math::neg(x),
                    Operation::Abs => math::abs(x),
                    Operation::Round => x.round(),
                    Operation::Sqrt => x.sqrt(),
                    Operation::Exp => apply_large!(math::exp, x),
                    Operation::Log => apply_large!(math::log, x),
                    Operation::Tanh => apply_large!(math::tanh, x),
                    Operation::Erf => apply_large!(math::erf, x),
                    Operation::Sigmoid => apply_large!(math::sigmoid, x),
                    Operation::Gelu => apply_large!(math::gelu, x),
                };
            }
        }
    }
}

/// Fetches an accumulator's worth of a stream, from this element on.
#[inline(always)]
fn prefetch<V: Vector>(stream: Stream, first: usize, fetch: impl Fn(*const f32)) {
    for chunk in 0..Accumulator::<V>::LANES / CHUNK {
        fetch(stream.start.cast::<f32>().wrapping_add(first + chunk * CHUNK));
    }
}

/// # Safety
/// The processor must have `V`'s instruction set, and `from` must have a vector at each offset.
#[inline(always)]
unsafe fn load<V: Vector>(from: *const f32, offsets: [usize; VECTORS]) -> Accumulator<V> {
    macro_rules! pair {
        ($index:literal) => {
            X2(V::load(from.add(offsets[$index])), V::load(from.add(offsets[$index + 1])))
        };
    }
    // SAFETY: the caller has the instruction set and these offsets.
    unsafe { X2(X2(pair!(0), pair!(2)), X2(pair!(4), pair!(6))) }
}

/// # Safety
/// `to` must hold a vector at each offset.
#[inline(always)]
unsafe fn store<V: Vector>(current: Accumulator<V>, to: *mut f32, offsets: [usize; VECTORS]) {
    let X2(X2(X2(a, b), X2(c, d)), X2(X2(e, f), X2(g, h))) = current;
    for index in 0..VECTORS {
        // SAFETY: the caller has these offsets.
        unsafe { [a, b, c, d, e, f, g, h][index].store(to.add(offsets[index])) };
    }
}
