//! The primitives and their attributes.

use popart_kernels::function::{Function, Reduction, Scan};
use popart_kernels::recurrence::Layer;
use popart_kernels::{Layout, Window};
use smallvec::SmallVec;

use crate::types::Dims;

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
    Scan { scan: Scan, axis: usize },
    /// The `i64` positions that would sort an axis, or the first `count` of them. Ties keep their order, and NaN is the largest.
    Sort { axis: usize, descending: bool, count: Option<usize> },
    /// The softmax along an axis, or its logarithm.
    Softmax { axis: usize, log: bool },
    /// Scales the last axis to a mean square of 1, having first subtracted its mean if `centre`.
    Normalize { epsilon: Real, centre: bool },
    /// The product of matrices, whose leading axes broadcast. Both have rank 2 or more.
    MatMul,
    /// `(query, key, value, mask if masked, offset if any)`: `softmax(query @ keyᵀ * scale + mask) @ value` as `f32`, from
    /// `f32`s or halves of `[…, positions, depth]`. The other operands broadcast to the query's leading axes.
    ///
    /// The mask is `f32`s to add, or `bool`s that are true where a query sees a key. If `causal`, query `i` sees no key after
    /// `i + offset`, which is `i64`s of `[…, 1, 1]`, and at most `window` keys. Those that this hides from every query take no
    /// part. A query that sees no key gives zeros.
    ///
    /// It is recorded only for a device that has a kernel for it. Everything else gets the expansion of its op.
    Attention { scale: Real, causal: bool, window: Option<usize>, masked: bool },
    /// `(x, weights, biases, first, lengths if any)`: a recurrent layer's state after each step. The floats are `f32`s, shaped
    /// as for the op `Recurrence`, and none is empty. The layer's `Pass` may ask for its gates or its gradient instead.
    ///
    /// As with attention, it is recorded only for a device that has a kernel for it.
    Recurrence(Layer),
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

/// A float attribute, which is compared and hashed by its bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Real(u64);

impl Real {
    /// Wraps a number.
    pub const fn new(value: f64) -> Self {
        Self(value.to_bits())
    }

    /// The number.
    pub const fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl std::fmt::Debug for Real {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // Most come from an `f32`, whose digits are fewer.
        let single = self.get() as f32;
        if f64::from(single) == self.get() { single.fmt(f) } else { self.get().fmt(f) }
    }
}

impl Primitive {
    /// Whether every device has it. The others stand for an op's expansion, where a device has a kernel for all of that.
    pub fn is_plain(&self) -> bool {
        !matches!(self, Self::Attention { .. } | Self::Recurrence(_))
    }

    /// Whether it only picks elements, by a rule that strides may describe.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape(_) | Self::Transpose(_) | Self::Slice(_) | Self::Broadcast(_))
    }

    /// Where the result's elements lie if the operand's lie at `layout`, for a primitive that only picks elements and
    /// whose choice strides can describe.
    pub fn view(&self, layout: &Layout) -> Option<Layout> {
        match self {
            Self::Reshape(shape) => layout.reshaped(shape),
            Self::Transpose(order) => Some(layout.transposed(order)),
            Self::Broadcast(shape) => Some(layout.broadcast(shape)),
            Self::Slice(axes) => Some(axes.iter().enumerate().fold(layout.clone(), |layout, (axis, slice)| {
                layout.sliced(axis, slice.start, slice.length, slice.step)
            })),
            _ => None,
        }
    }
}
