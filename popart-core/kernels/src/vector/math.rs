//! Elementary functions of vectors, by range reduction and a polynomial.
//!
//! The exponential's reduction, with ln 2 in two parts, is from Cody and Waite, "Software Manual for the Elementary
//! Functions" (1980). Error bounds are stated on [`Function`](crate::function::Function).

use std::f32::consts::{LOG2_E, SQRT_2};

use super::traits::Vector;

/// Adding this to a small number rounds it to an integer, and leaves that integer, biased as exponents are, in the low
/// bits.
const ROUNDING_BIAS: f32 = (3 << 22) as f32 + 127.0;
/// From here up, every `f32` is an integer.
const TWO_POW_23: f32 = (1 << 23) as f32;
/// The leading bits of ln 2, few enough that multiplying by an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// Horner's rule, from the coefficient of the highest power down.
#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = x.constant(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, x.constant(coefficient));
    }
    sum
}

#[inline(always)]
pub fn neg<V: Vector>(x: V) -> V {
    x.xor_bits(x.constant(-0.0))
}

#[inline(always)]
pub fn abs<V: Vector>(x: V) -> V {
    x.xor_bits(sign_bit(x))
}

#[inline(always)]
fn sign_bit<V: Vector>(x: V) -> V {
    x.and_bits(x.constant(-0.0))
}

#[inline(always)]
fn copy_sign<V: Vector>(magnitude: V, sign: V) -> V {
    abs(magnitude).xor_bits(sign_bit(sign))
}

#[inline(always)]
pub fn sign<V: Vector>(x: V) -> V {
    let zero = x.constant(0.0);
    zero.if_less(x, x.constant(1.0), x.if_less(zero, x.constant(-1.0), x + zero))
}

/// [`Vector::round`], where there is no instruction for it.
#[inline(always)]
pub fn round_by_adding<V: Vector>(x: V) -> V {
    let whole = x.constant(TWO_POW_23);
    abs(x).if_less(whole, copy_sign(abs(x) + whole - whole, x), x)
}

#[inline(always)]
pub fn floor<V: Vector>(x: V) -> V {
    let nearest = x.round();
    x.if_less(nearest, nearest - x.constant(1.0), nearest)
}

#[inline(always)]
pub fn ceil<V: Vector>(x: V) -> V {
    neg(floor(neg(x)))
}

/// Writes `exp(x)` as `2^n * (1 + excess)`, and gives `n + ROUNDING_BIAS` and the excess.
#[inline(always)]
fn split_exp<V: Vector>(x: V) -> (V, V) {
    let biased = x.mul_add(x.constant(LOG2_E), x.constant(ROUNDING_BIAS));
    let n = biased - x.constant(ROUNDING_BIAS);
    let rest = n.mul_add(x.constant(-LN_2_LOW), n.mul_add(x.constant(-LN_2_HIGH), x));
    let series = polynomial(rest, [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5]);
    (biased, (rest * rest).mul_add(series, rest))
}

#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    let (biased, excess) = split_exp(x.at_least(x.constant(-105.0)).at_most(x.constant(89.0)));
    // The power of two is applied in halves, because the whole may not be a normal number.
    let rounder = x.constant(ROUNDING_BIAS);
    let half = (biased - rounder).mul_add(x.constant(0.5), rounder);
    let (first, second) = (half.shift_to_exponent(), (biased - half + rounder).shift_to_exponent());
    excess.mul_add(first, first) * second
}

/// A quicker [`exp`] for `x` up to 88, which may give zero for results below the smallest normal number.
#[inline(always)]
pub fn exp_flushed<V: Vector>(x: V) -> V {
    let (biased, excess) = split_exp(x.at_least(x.constant(-88.0)));
    let power = biased.shift_to_exponent();
    excess.mul_add(power, power)
}

/// `2^x` within 3 ULPs for `x` from -127 to 127, which may give zero for results below the smallest normal number.
#[inline(always)]
pub fn exp2_bounded<V: Vector>(x: V) -> V {
    /// A minimax fit between -0.5 and 0.5.
    #[expect(clippy::approx_constant, reason = "the best linear term is a little below ln 2")]
    const FIT: [f32; 6] = [1.326_474_2e-3, 9.671_518e-3, 5.550_733_6e-2, 0.240_222_42, 0.693_147, 1.0];
    let biased = x + x.constant(ROUNDING_BIAS);
    polynomial(x - (biased - x.constant(ROUNDING_BIAS)), FIT) * biased.shift_to_exponent()
}

/// `exp(x) - 1` for `x` between -88 and 88.
#[inline(always)]
fn expm1_bounded<V: Vector>(x: V) -> V {
    let (biased, excess) = split_exp(x);
    let power = biased.shift_to_exponent();
    excess.mul_add(power, power - x.constant(1.0))
}

#[inline(always)]
pub fn expm1<V: Vector>(x: V) -> V {
    copy_sign(x.if_less(x.constant(20.0), expm1_bounded(x.at_least(x.constant(-20.0))), exp(x)), x)
}

#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    let (small, one) = (exp_flushed(neg(abs(x))), x.constant(1.0));
    x.if_less(x.constant(0.0), small, one) / (one + small)
}

#[inline(always)]
pub fn tanh<V: Vector>(x: V) -> V {
    let lack = expm1_bounded(abs(x).at_most(x.constant(10.0)) * x.constant(-2.0));
    copy_sign(lack / (lack + x.constant(2.0)), x)
}

#[inline(always)]
pub fn erf<V: Vector>(x: V) -> V {
    /// A minimax fit of `ln(1 - erf(x)) / x` between 0 and 4, where `erf` rounds to one.
    const FIT: [f32; 9] = [
        7.295_255_3e-6,
        -1.016_889_6e-4,
        5.817_571e-4,
        -1.584_670_7e-3,
        8.942_856e-5,
        1.918_501_4e-2,
        -0.102_784_604,
        -0.636_618_85,
        -std::f32::consts::FRAC_2_SQRT_PI,
    ];
    let size = abs(x).at_most(x.constant(4.0));
    copy_sign(expm1_bounded(size * polynomial(size, FIT)), x)
}

/// `max(x, 0)`, less `|x|` times the probability that a standard normal variable is above that.
#[inline(always)]
pub fn gelu<V: Vector>(x: V) -> V {
    /// A fit of that probability's binary logarithm, minimax in the probability.
    const FIT: [f32; 9] = [
        -2.834_921_4e-6,
        3.937_779_5e-5,
        -1.861_807_4e-4,
        -1.369_351_2e-4,
        7.063_418_6e-3,
        -5.249_617_6e-2,
        -0.459_208_2,
        -1.151_105_2,
        -1.0,
    ];
    /// Where the fit comes to -127, and so the probability to zero.
    const CUTOFF: f32 = 9.957;
    let size = abs(x).at_most(x.constant(CUTOFF));
    // Minus infinity times a probability of zero is NaN, as it is where the definition is spelt out.
    x.at_least(x.constant(0.0)) - neg(x).at_least(size) * exp2_bounded(polynomial(size, FIT))
}

#[inline(always)]
pub fn log<V: Vector>(x: V) -> V {
    let (zero, one, infinity) = (x.constant(0.0), x.constant(1.0), x.constant(f32::INFINITY));
    let min_normal = x.constant(f32::MIN_POSITIVE);
    // Scale subnormal numbers up, and then split `x` into an exponent and a mantissa between √½ and √2.
    let normal = x.if_less(min_normal, x * x.constant(TWO_POW_23), x);
    let bias = x.if_less(min_normal, x.constant(TWO_POW_23 + 127.0 + 23.0), x.constant(TWO_POW_23 + 127.0));
    let exponent = normal.shift_from_exponent().xor_bits(x.constant(TWO_POW_23)) - bias;
    let mantissa = normal.and_bits(x.constant(f32::from_bits(0x7f_ffff))).xor_bits(one);
    let exponent = mantissa.if_less(x.constant(SQRT_2), exponent, exponent + one);
    let excess = mantissa.if_less(x.constant(SQRT_2), mantissa, mantissa * x.constant(0.5)) - one;

    // ln(1 + e) is 2 atanh(s), where s is e / (2 + e), and 2s is e - se.
    let s = excess / (excess + x.constant(2.0));
    let series = s * s * polynomial(s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]);
    let small = s.mul_add(series - excess, exponent * x.constant(LN_2_LOW)) + excess;
    let of_positive = x.if_less(infinity, exponent.mul_add(x.constant(LN_2_HIGH), small), x);
    zero.if_less(x, of_positive, x.if_less(zero, x.constant(f32::NAN), x - infinity))
}

#[inline(always)]
pub fn log1p<V: Vector>(x: V) -> V {
    let (zero, one) = (x.constant(0.0), x.constant(1.0));
    let sum = x + one;
    // What rounding `1 + x` lost comes back as a first-order correction.
    let lost = (x - (sum - one)) / sum;
    copy_sign(log(sum) + abs(lost).if_less(one, lost, zero), x)
}
