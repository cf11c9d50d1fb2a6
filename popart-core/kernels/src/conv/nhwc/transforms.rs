//! Winograd's transforms for filters of three taps, which make `SIDE` outputs from `SIDE + 2` products.
//!
//! A side of 2 evaluates polynomials at 0, ±1 and infinity. A side of 4 does at 0, ±[`NEAR`], ±[`FAR`] and infinity,
//! which rounds several times less than the usual ±1 and ±2. Applied down and then across, they serve 3 × 3 filters.

use crate::vector::Vector;

/// The most points along an axis.
pub const SPAN: usize = 6;

const NEAR: f32 = 0.625;
const FAR: f32 = 1.5;

/// A linear map of a few vectors.
pub trait Transform {
    const INPUTS: usize;
    const OUTPUTS: usize;

    /// Only the first `INPUTS` vectors are read, and only the first `OUTPUTS` of the result mean anything.
    fn apply<V: Vector>(values: [V; SPAN]) -> [V; SPAN];

    /// Applies the map down and across a square. `load` reads a `(row, column)`, and `store` is given each row.
    #[inline(always)]
    fn square<V: Vector>(zero: V, load: impl Fn(usize, usize) -> V, store: impl Fn(usize, [V; SPAN])) {
        let mut halfway = [[zero; SPAN]; SPAN];
        for column in 0..Self::INPUTS {
            let mut values = [zero; SPAN];
            for (row, value) in values[..Self::INPUTS].iter_mut().enumerate() {
                *value = load(row, column);
            }
            for (row, &value) in halfway.iter_mut().zip(&Self::apply(values)[..Self::OUTPUTS]) {
                row[column] = value;
            }
        }
        for (row, &values) in halfway[..Self::OUTPUTS].iter().enumerate() {
            store(row, Self::apply(values));
        }
    }
}

/// Stores a row of a square of points that are `stride` apart.
///
/// # Safety
/// Each point must have room for a vector.
#[inline(always)]
pub unsafe fn store_points<V: Vector, const SIDE: usize>(row: usize, points: [V; SPAN], to: *mut f32, stride: usize) {
    for (column, point) in points[..SIDE + 2].iter().enumerate() {
        // SAFETY: the caller says that there is room.
        unsafe { point.store(to.add((row * (SIDE + 2) + column) * stride)) };
    }
}

/// `vector * factor + addend`.
#[inline(always)]
fn scale_add<V: Vector>(vector: V, factor: f32, addend: V) -> V {
    vector.mul_add(vector.constant(factor), addend)
}

#[inline(always)]
fn scale<V: Vector>(vector: V, factor: f32) -> V {
    vector * vector.constant(factor)
}

/// From pixels to points.
pub struct Input<const SIDE: usize>;

impl<const SIDE: usize> Transform for Input<SIDE> {
    const INPUTS: usize = SIDE + 2;
    const OUTPUTS: usize = SIDE + 2;

    #[inline(always)]
    fn apply<V: Vector>([a, b, c, d, e, f]: [V; SPAN]) -> [V; SPAN] {
        if SIDE == 2 {
            return [a - c, b + c, c - b, d - b, e, f];
        }
        let (near, far) = (NEAR * NEAR, FAR * FAR);
        let (near_even, near_odd) = (scale_add(c, -far, e), scale_add(b, -far, d));
        let (far_even, far_odd) = (scale_add(c, -near, e), scale_add(b, -near, d));
        [
            scale_add(a, near * far, scale_add(c, -near - far, e)),
            scale_add(near_odd, NEAR, near_even),
            scale_add(near_odd, -NEAR, near_even),
            scale_add(far_odd, FAR, far_even),
            scale_add(far_odd, -FAR, far_even),
            scale_add(b, near * far, scale_add(d, -near - far, f)),
        ]
    }
}

/// From taps to points.
pub struct Filter<const SIDE: usize>;

impl<const SIDE: usize> Transform for Filter<SIDE> {
    const INPUTS: usize = 3;
    const OUTPUTS: usize = SIDE + 2;

    #[inline(always)]
    fn apply<V: Vector>([a, b, c, _, e, f]: [V; SPAN]) -> [V; SPAN] {
        if SIDE == 2 {
            return [a, scale(a + c + b, 0.5), scale(a + c - b, 0.5), c, e, f];
        }
        let (near, far) = (NEAR * NEAR, FAR * FAR);
        let (near_even, near_share) = (scale_add(c, near, a), 0.5 / (near * (near - far)));
        let (far_even, far_share) = (scale_add(c, far, a), 0.5 / (far * (far - near)));
        [
            scale(a, 1.0 / (near * far)),
            scale(scale_add(b, NEAR, near_even), near_share),
            scale(scale_add(b, -NEAR, near_even), near_share),
            scale(scale_add(b, FAR, far_even), far_share),
            scale(scale_add(b, -FAR, far_even), far_share),
            c,
        ]
    }
}

/// From points to pixels.
pub struct Output<const SIDE: usize>;

impl<const SIDE: usize> Transform for Output<SIDE> {
    const INPUTS: usize = SIDE + 2;
    const OUTPUTS: usize = SIDE;

    #[inline(always)]
    fn apply<V: Vector>([a, b, c, d, e, f]: [V; SPAN]) -> [V; SPAN] {
        if SIDE == 2 {
            return [a + b + c, b - c + d, c, d, e, f];
        }
        let (near_even, near_odd, far_even, far_odd) = (b + c, b - c, d + e, d - e);
        [
            a + near_even + far_even,
            scale_add(far_odd, FAR, scale(near_odd, NEAR)),
            scale_add(far_even, FAR * FAR, scale(near_even, NEAR * NEAR)),
            scale_add(far_odd, FAR * FAR * FAR, scale_add(near_odd, NEAR * NEAR * NEAR, f)),
            e,
            f,
        ]
    }
}

/// Evaluates an expression with the constant `SIDE` set to 2 or 4, and `V` as [`vectorised`](crate::vector) sets it.
macro_rules! with_side {
    ($side:expr, $isa:expr, $SIDE:ident, $V:ident => $body:expr) => {
        if $side == 2 {
            const $SIDE: usize = 2;
            $crate::vector::vectorised!($isa, $V => $body)
        } else {
            const $SIDE: usize = 4;
            $crate::vector::vectorised!($isa, $V => $body)
        }
    };
}

pub(super) use with_side;
