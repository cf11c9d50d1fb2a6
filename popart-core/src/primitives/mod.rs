//! The closed set of operations that devices implement. Every other op expands into these.
//!
//! Each has one result. Operands are contiguous and row-major, axes count from the front, and element types never
//! promote.

pub mod kernels;
mod rules;

pub use popart_kernels::function::{Function, Reduction};
use popart_kernels::{Isa, ThreadPool};
pub use popart_kernels::{Window, WindowAxis};
pub use rules::broadcast_shapes;
use smallvec::SmallVec;

use crate::program::run_kernel;
use crate::types::{Dims, Result, TensorData, TensorInfo};

/// An operation that devices implement.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)] // Each variant describes its fields.
pub enum Primitive {
    /// A function of each element of one to three operands, which broadcast as in NumPy.
    Map(Function),
    /// The same elements in this shape.
    Reshape(Dims),
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Transpose(Dims),
    /// Evenly spaced elements along every axis.
    Slice(SmallVec<[SliceAxis; 4]>),
    /// The operand, broadcast to this shape.
    Broadcast(Dims),
    /// One or more operands, joined along an axis.
    Concat { axis: usize },
    /// `(x, value)`: `x` with the one element of `value` put around and between its elements, along every axis.
    Pad(SmallVec<[PadAxis; 4]>),
    /// `(x, start)`: `size` elements along an axis, from an integer of one element. It fails if they aren't all there.
    DynamicSlice { axis: usize, size: usize },
    /// `(x, update, start)`: `x` with what `DynamicSlice` would take replaced.
    DynamicUpdate { axis: usize },
    /// `(table, indices)` of `[batch, n, inner]` and `[batch or 1, m, inner or 1]`: element `[b, j, i]` of the result is
    /// `table[b, indices[b, j, i], i]`. With `wrap`, a negative index counts from the end. One out of range fails.
    Gather { wrap: bool },
    /// `(table, indices, updates)`: the table with what `Gather` would take combined with the updates, in their order.
    /// With no reduction, it is replaced.
    Scatter { wrap: bool, reduction: Option<Reduction> },
    /// Combines the elements along some axes, which rise, and which the result keeps with length 1.
    Reduce { reduction: Reduction, axes: Dims },
    /// The `i64` position of the first or last extreme along an axis, which the result keeps. NaN is the extreme.
    ArgReduce { largest: bool, axis: usize, last: bool },
    /// Combines each element with those before it along an axis.
    Scan { reduction: Reduction, axis: usize },
    /// The `i64` positions that would sort an axis. Ties keep their order, and NaN is the largest.
    Sort { axis: usize, descending: bool },
    /// The softmax along an axis, or its logarithm.
    Softmax { axis: usize, log: bool },
    /// Scales the last axis to a mean square of 1, having first subtracted its mean if `centre`.
    Normalize { epsilon: Epsilon, centre: bool },
    /// The product of matrices, whose leading axes broadcast. Both have rank 2 or more.
    MatMul,
    /// `(x, weights)` of `[batch, channels, spatial…]` and `[filters, channels / groups, taps…]`.
    Conv { window: Window, groups: usize },
    /// `(y, weights)`: the gradient for the `x`, of this spatial size, of a `Conv` whose result has gradient `y`.
    ConvTranspose { window: Window, groups: usize, spatial: Dims },
    /// `(x, y)`: the gradient for the weights of a `Conv` whose result has gradient `y`.
    ConvWeights { window: Window, groups: usize },
    /// The sum or the maximum of each window over `[batch, channels, spatial…]`. Padding takes no part.
    Pool { window: Window, reduction: Reduction },
    /// `(x, y)`: the gradient for the `x` of a `Pool` by `Max` whose result has gradient `y`. Each window's first maximum
    /// takes all, and NaN counts as infinity.
    Unpool { window: Window },
    /// `(x, padding)`: each window's elements, as `[batch, channels, taps, positions…]`.
    Unfold { window: Window },
    /// Adds what `Unfold` would take into zeros of this spatial size.
    Fold { window: Window, spatial: Dims },
    /// Random `u32`s of this shape, which depend only on their position and on a key of `u64[2]`.
    RandomBits(Dims),
    /// Gives back its `bool`s if all are true, and otherwise fails with this message.
    Assert(&'static str),
}

/// Which elements a slice takes along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SliceAxis {
    /// The first, which means nothing if there is none.
    pub start: usize,
    /// How many.
    pub length: usize,
    /// The distance from each to the next, which isn't zero.
    pub step: isize,
}

impl SliceAxis {
    /// `length` neighbours.
    pub const fn contiguous(start: usize, length: usize) -> Self {
        Self { start, length, step: 1 }
    }
}

/// How many elements padding adds along one axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PadAxis {
    /// Before the first.
    pub before: usize,
    /// After the last.
    pub after: usize,
    /// Between each and the next.
    pub between: usize,
}

/// What is added to a variance, compared by its bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Epsilon(u64);

impl Epsilon {
    /// Wraps a number.
    pub const fn new(value: f64) -> Self {
        Self(value.to_bits())
    }

    /// The number.
    pub const fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl std::fmt::Debug for Epsilon {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.get().fmt(f)
    }
}

impl Primitive {
    /// Computes the result at once, on this thread, with the plain kernel.
    pub fn evaluate(&self, operands: &[TensorData]) -> Result<TensorData> {
        let infos: Vec<TensorInfo> = operands.iter().map(|operand| operand.info().clone()).collect();
        let result = self.infer(&infos)?;
        if let Self::Reshape(_) = self {
            return Ok(operands[0].reinterpreted(result));
        }
        let pool = ThreadPool::new(1, Isa::from_env().unwrap_or_else(|_| Isa::best()));
        let reads: Vec<_> = operands.iter().map(TensorData::bytes).collect();
        run_kernel(&*kernels::plain(self, &infos, &result, &pool), &reads, result, &pool)
    }
}
