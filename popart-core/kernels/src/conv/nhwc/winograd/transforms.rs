//! The transforms of Winograd's F(m, 3), by the Toom–Cook construction. Applied down and then across, they give F(m×m,
//! 3×3).
//!
//! F(2, 3) interpolates at 0, ±1 and infinity. F(4, 3) does so at 0, ±[`P`], ±[`Q`] and infinity, which has several
//! times less rounding error than the usual ±1 and ±2. On how the points affect the error, see Barabasz, Anderson,
//! Soodhalter and Gregg, "Error Analysis and Improving the Accuracy of Winograd Convolution for Deep Neural Networks"
//! (2020).

use crate::vector::Vector;

/// The largest α = m + 2, the side of an input tile.
pub const MAX_ALPHA: usize = 6;

const P: f32 = 0.625;
const Q: f32 = 1.5;

/// A linear map of a few vectors.
pub trait Transform {
    const INPUTS: usize;
    const OUTPUTS: usize;

    /// Only the first `INPUTS` vectors are read, and only the first `OUTPUTS` of the result mean anything.
    fn apply<V: Vector>(values: [V; MAX_ALPHA]) -> [V; MAX_ALPHA];

    /// Applies the map down and across a square. `load` reads a `(row, column)`, and `store` is given each row.
    #[inline(always)]
    fn apply_2d<V: Vector>(zero: V, load: impl Fn(usize, usize) -> V, store: impl Fn(usize, [V; MAX_ALPHA])) {
        let mut halfway = [[zero; MAX_ALPHA]; MAX_ALPHA];
        for column in 0..Self::INPUTS {
            let mut values = [zero; MAX_ALPHA];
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

/// Stores one row of a tile's components, which are `stride` apart.
///
/// # Safety
/// `to` must hold a vector for each of the `(M + 2)²` components, and `row` must be below `M + 2`.
#[inline(always)]
pub unsafe fn store_row<V: Vector, const M: usize>(row: usize, values: [V; MAX_ALPHA], to: *mut f32, stride: usize) {
    for (column, value) in values[..M + 2].iter().enumerate() {
        // SAFETY: the caller says that `to` holds these components.
        unsafe { value.store(to.add((row * (M + 2) + column) * stride)) };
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

/// Lavin and Gray's Bᵀ: from pixels to components.
pub struct InputTransform<const M: usize>;

impl<const M: usize> Transform for InputTransform<M> {
    const INPUTS: usize = M + 2;
    const OUTPUTS: usize = M + 2;

    #[inline(always)]
    fn apply<V: Vector>([a, b, c, d, e, f]: [V; MAX_ALPHA]) -> [V; MAX_ALPHA] {
        if M == 2 {
            return [a - c, b + c, c - b, d - b, e, f];
        }
        // The polynomial at x and at -x shares its even and odd parts.
        let (p2, q2) = (P * P, Q * Q);
        let (p_even, p_odd) = (scale_add(c, -q2, e), scale_add(b, -q2, d));
        let (q_even, q_odd) = (scale_add(c, -p2, e), scale_add(b, -p2, d));
        [
            scale_add(a, p2 * q2, scale_add(c, -p2 - q2, e)),
            scale_add(p_odd, P, p_even),
            scale_add(p_odd, -P, p_even),
            scale_add(q_odd, Q, q_even),
            scale_add(q_odd, -Q, q_even),
            scale_add(b, p2 * q2, scale_add(d, -p2 - q2, f)),
        ]
    }
}

/// Their G: from taps to components.
pub struct FilterTransform<const M: usize>;

impl<const M: usize> Transform for FilterTransform<M> {
    const INPUTS: usize = 3;
    const OUTPUTS: usize = M + 2;

    #[inline(always)]
    fn apply<V: Vector>([a, b, c, _, e, f]: [V; MAX_ALPHA]) -> [V; MAX_ALPHA] {
        if M == 2 {
            return [a, scale(a + c + b, 0.5), scale(a + c - b, 0.5), c, e, f];
        }
        let (p2, q2) = (P * P, Q * Q);
        let (p_even, p_scale) = (scale_add(c, p2, a), 0.5 / (p2 * (p2 - q2)));
        let (q_even, q_scale) = (scale_add(c, q2, a), 0.5 / (q2 * (q2 - p2)));
        [
            scale(a, 1.0 / (p2 * q2)),
            scale(scale_add(b, P, p_even), p_scale),
            scale(scale_add(b, -P, p_even), p_scale),
            scale(scale_add(b, Q, q_even), q_scale),
            scale(scale_add(b, -Q, q_even), q_scale),
            c,
        ]
    }
}

/// Their Aᵀ: from components to output pixels.
pub struct OutputTransform<const M: usize>;

impl<const M: usize> Transform for OutputTransform<M> {
    const INPUTS: usize = M + 2;
    const OUTPUTS: usize = M;

    #[inline(always)]
    fn apply<V: Vector>([a, b, c, d, e, f]: [V; MAX_ALPHA]) -> [V; MAX_ALPHA] {
        if M == 2 {
            return [a + b + c, b - c + d, c, d, e, f];
        }
        let (p_even, p_odd, q_even, q_odd) = (b + c, b - c, d + e, d - e);
        [
            a + p_even + q_even,
            scale_add(q_odd, Q, scale(p_odd, P)),
            scale_add(q_even, Q * Q, scale(p_even, P * P)),
            scale_add(q_odd, Q * Q * Q, scale_add(p_odd, P * P * P, f)),
            e,
            f,
        ]
    }
}

/// Evaluates an expression with the constant `M` set to 2 or 4, and `V` as [`vectorised`](crate::vector) sets it.
macro_rules! with_tile_size {
    ($m:expr, $isa:expr, $M:ident, $V:ident => $body:expr) => {
        if $m == 2 {
            const $M: usize = 2;
            $crate::vector::vectorised!($isa, $V => $body)
        } else {
            const $M: usize = 4;
            $crate::vector::vectorised!($isa, $V => $body)
        }
    };
}

pub(super) use with_tile_size;
