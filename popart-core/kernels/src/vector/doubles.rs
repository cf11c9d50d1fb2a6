//! Elementary functions in `f64`, as scalar code with no branches, which the compiler vectorises.
//!
//! Each is a range reduction and a Taylor series. Unless `FULL`, the series is cut off where the result is to be rounded to
//! `f32`. A function gives NaN for what its reduction can't handle, such as an infinity, and the caller then asks `libm`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, PI};

/// Adding this to a small number rounds it to an integer, and leaves that in the low bits.
const ROUNDING_BIAS: f64 = (3u64 << 51) as f64;
/// What `LN_2` lacks.
const LN_2_LOW: f64 = 2.319_046_813_846_299_6e-17;
/// π / 2 as a sum of three parts.
const QUARTER_TURN: [f64; 3] = [FRAC_PI_2, 6.123_233_995_736_766e-17, -1.497_384_904_859_169_8e-33];

/// The coefficients of a series, each from the one before by its ratio.
macro_rules! series {
    ($first:expr, |$n:ident| $ratio:expr) => {{
        let (mut terms, mut index) = ([$first; 24], 1);
        while index < terms.len() {
            let $n = index as f64;
            terms[index] = terms[index - 1] * $ratio;
            index += 1;
        }
        terms
    }};
}

/// (exp(x) - 1 - x) / x², in x.
const EXP: [f64; 24] = series!(0.5, |n| 1.0 / (n + 2.0));
/// (cos(x) - 1) / x², in x².
const COS: [f64; 24] = series!(-0.5, |n| -1.0 / ((2.0 * n + 1.0) * (2.0 * n + 2.0)));
/// (sin(x) - x) / x³, in x². The next two have the same form.
const SIN: [f64; 24] = series!(-1.0 / 6.0, |n| -1.0 / ((2.0 * n + 2.0) * (2.0 * n + 3.0)));
const ASIN: [f64; 24] = series!(1.0 / 6.0, |n| (2.0 * n + 1.0) * (2.0 * n + 1.0) / ((2.0 * n + 2.0) * (2.0 * n + 3.0)));
const ATANH: [f64; 24] = series!(1.0 / 3.0, |n| (2.0 * n + 1.0) / (2.0 * n + 3.0));
/// (erf(x) - 2x / √π) / x³, in x².
const ERF: [f64; 24] = series!(-FRAC_2_SQRT_PI / 3.0, |n| -(2.0 * n + 1.0) / ((n + 1.0) * (2.0 * n + 3.0)));

/// The first `terms` of a series. The even and the odd ones are summed apart, which halves the latency of Horner's rule.
#[inline(always)]
fn polynomial(x: f64, series: &[f64], terms: usize) -> f64 {
    let (square, mut pair) = (x * x, terms / 2 - 1);
    let (mut even, mut odd) = (series[2 * pair], series[2 * pair + 1]);
    while pair > 0 {
        pair -= 1;
        (even, odd) = (even.mul_add(square, series[2 * pair]), odd.mul_add(square, series[2 * pair + 1]));
    }
    odd.mul_add(x, even)
}

#[inline(always)]
fn only_if(is_handled: bool, value: f64) -> f64 {
    if is_handled { value } else { f64::NAN }
}

/// 2ⁿ, given `n + ROUNDING_BIAS`.
#[inline(always)]
fn power_of_two(biased: f64) -> f64 {
    f64::from_bits(biased.to_bits().wrapping_add(1023) << 52)
}

/// Writes exp(x + low) as 2ⁿ (1 + r + rest), and gives `n + ROUNDING_BIAS`, `r` and the rest.
#[inline(always)]
fn split_exp<const FULL: bool>(x: f64, low: f64) -> [f64; 3] {
    let biased = x.mul_add(LOG2_E, ROUNDING_BIAS);
    let minus_n = ROUNDING_BIAS - biased;
    let r = minus_n.mul_add(LN_2, x);
    let rest = r * r * polynomial(r, &EXP, if FULL { 12 } else { 8 });
    [biased, r, if FULL { minus_n.mul_add(LN_2_LOW, low).mul_add(1.0 + r + rest, rest) } else { rest }]
}

/// exp(x + low), where `low` is a rounding error of `x`.
#[inline(always)]
fn exp_of_sum<const FULL: bool>(x: f64, low: f64) -> f64 {
    if !FULL {
        let [biased, r, rest] = split_exp::<FULL>(x.clamp(-700.0, 700.0), low);
        return (1.0 + r + rest) * power_of_two(biased);
    }
    let [biased, r, rest] = split_exp::<FULL>(x.clamp(-750.0, 710.0), low);
    // The power of two is applied in halves, because the whole may not be a normal number.
    let (sum, half) = (1.0 + r, (biased - ROUNDING_BIAS).mul_add(0.5, ROUNDING_BIAS));
    (sum + (1.0 - sum + r + rest)) * power_of_two(half) * power_of_two(biased - half + ROUNDING_BIAS)
}

/// It handles every argument.
#[inline(always)]
pub fn exp<const FULL: bool>(x: f64) -> f64 {
    exp_of_sum::<FULL>(x, 0.0)
}

#[inline(always)]
pub fn expm1<const FULL: bool>(x: f64) -> f64 {
    let [biased, r, rest] = split_exp::<FULL>(if x < -40.0 { -40.0 } else { x }, 0.0);
    let power = power_of_two(biased);
    only_if(x < 709.0, rest.mul_add(power, r.mul_add(power, power - 1.0)).copysign(x))
}

/// Writes a positive, normal `x` as 2ⁿ (1 + excess) with the mantissa between √½ and √2, and gives `n` and the excess.
#[inline(always)]
fn split_log(x: f64) -> [f64; 2] {
    let exponent = x.to_bits().wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits()) >> 52;
    let mantissa = f64::from_bits(x.to_bits().wrapping_sub(exponent.wrapping_sub(1023) << 52));
    [f64::from_bits(ROUNDING_BIAS.to_bits() | exponent) - (ROUNDING_BIAS + 1023.0), mantissa - 1.0]
}

#[inline(always)]
#[allow(clippy::manual_range_contains)] // That would branch.
fn is_positive_normal(x: f64) -> bool {
    (x >= f64::MIN_POSITIVE) & (x <= f64::MAX)
}

/// log(x) + `low`, which is small.
#[inline(always)]
fn log_plus<const FULL: bool>(x: f64, low: f64) -> f64 {
    // ln(1 + e) is 2 atanh(s), where s is e / (2 + e), and 2s is e - se.
    let [n, excess] = split_log(x);
    let s = excess / (excess + 2.0);
    let series = s * s * polynomial(s * s, &ATANH, if FULL { 10 } else { 6 });
    let small = s.mul_add(series.mul_add(2.0, -excess), n.mul_add(LN_2_LOW, low));
    only_if(is_positive_normal(x), n.mul_add(LN_2, small + excess))
}

#[inline(always)]
pub fn log<const FULL: bool>(x: f64) -> f64 {
    log_plus::<FULL>(x, 0.0)
}

#[inline(always)]
pub fn log1p<const FULL: bool>(x: f64) -> f64 {
    // What rounding `1 + x` lost comes back as a first-order correction. In `f32` that matters only near zero.
    let sum = 1.0 + x;
    let lost = x - (sum - 1.0);
    log_plus::<FULL>(sum, if FULL { lost / sum } else { lost.clamp(-f64::EPSILON, f64::EPSILON) }).copysign(x)
}

/// The rounded sum, and its rounding error. `a` is zero or the larger.
#[inline(always)]
fn fast_two_sum(a: f64, b: f64) -> [f64; 2] {
    [a + b, b - ((a + b) - a)]
}

/// A logarithm in two parts, whose sum is within about 10⁻¹⁸ of it.
#[inline(always)]
fn log_in_parts(x: f64) -> [f64; 2] {
    /// Few enough of the leading bits that multiplying by an exponent is exact.
    const LN_2_HEAD: f64 = f64::from_bits(LN_2.to_bits() >> 12 << 12);
    let [n, excess] = split_log(x);
    let reciprocal = 1.0 / (excess + 2.0);
    let s = excess * reciprocal;
    let s_low = s.mul_add(-excess, s.mul_add(-2.0, excess)) * reciprocal;
    let series = (s * s).mul_add(s.mul_add(polynomial(s * s, &ATANH, 12), s_low), s_low);
    let [high, low] = fast_two_sum(n * LN_2_HEAD, s + s);
    fast_two_sum(high, series.mul_add(2.0, n.mul_add(LN_2 - LN_2_HEAD + LN_2_LOW, low)))
}

#[inline(always)]
pub fn pow<const FULL: bool>(x: f64, y: f64) -> f64 {
    let magnitude = if FULL {
        // The exponent multiplies the logarithm's error too.
        let [high, low] = log_in_parts(x.abs());
        let power = exp_of_sum::<FULL>(y * high, y.mul_add(low, y.mul_add(high, -(y * high))));
        only_if(is_positive_normal(x.abs()) & (y.abs() <= 32.0), power)
    } else {
        only_if(y.abs() <= f64::MAX, exp::<FULL>(y * log::<FULL>(x.abs())))
    };
    let magnitude = if (x == 0.0) & (y > 0.0) { 0.0 } else { magnitude };
    let (is_whole, is_even) = (y.trunc() == y, (0.5 * y).trunc() == 0.5 * y);
    only_if(is_whole | (x >= 0.0), if is_whole & !is_even { magnitude.copysign(x) } else { magnitude })
}

/// The remainder with the sign of `x`, which is exact.
#[inline(always)]
pub fn fmod<const FULL: bool>(x: f64, y: f64) -> f64 {
    let quotient = (x.abs() / y.abs()).trunc();
    let rest = quotient.mul_add(-y.abs(), x.abs());
    // Rounding may have carried the quotient up to a whole number.
    only_if(quotient < 1e15, if rest < 0.0 { rest + y.abs() } else { rest }.copysign(x))
}

/// The sine and the cosine, by Cody and Waite's reduction to an eighth of a turn either way.
#[inline(always)]
fn sin_cos<const FULL: bool>(x: f64) -> [f64; 2] {
    let biased = x.abs().mul_add(FRAC_2_PI, ROUNDING_BIAS);
    let (minus_n, [high, middle, low]) = (ROUNDING_BIAS - biased, QUARTER_TURN);
    let r = minus_n.mul_add(middle, minus_n.mul_add(high, x.abs()));
    let r = only_if(x.abs() < 1e9, if FULL { minus_n.mul_add(low, r) } else { r });
    let sine = (r * r * r).mul_add(polynomial(r * r, &SIN, if FULL { 8 } else { 4 }), r);
    let cosine = (r * r).mul_add(polynomial(r * r, &COS, if FULL { 8 } else { 6 }), 1.0);
    let quarters = biased.to_bits();
    let [sine, cosine] = if quarters & 1 == 0 { [sine, cosine] } else { [cosine, -sine] };
    let flipped = |value: f64, sign: u64| f64::from_bits(value.to_bits() ^ (sign & 1 << 63));
    [flipped(sine, quarters << 62 ^ x.to_bits()), flipped(cosine, quarters << 62)]
}

#[inline(always)]
pub fn sin<const FULL: bool>(x: f64) -> f64 {
    sin_cos::<FULL>(x)[0]
}

#[inline(always)]
pub fn cos<const FULL: bool>(x: f64) -> f64 {
    sin_cos::<FULL>(x)[1]
}

#[inline(always)]
pub fn tan<const FULL: bool>(x: f64) -> f64 {
    let [sine, cosine] = sin_cos::<FULL>(x);
    sine / cosine
}

/// asin(|x|) if that is at most π / 6, and otherwise half of acos(|x|).
#[inline(always)]
fn small_arc<const FULL: bool>(x: f64) -> f64 {
    let (size, half_gap) = (x.abs(), x.abs().mul_add(-0.5, 0.5));
    let root = half_gap.sqrt();
    let [sine, square] = if size <= 0.5 { [size, size * size] } else { [root, half_gap] };
    (sine * square).mul_add(polynomial(square, &ASIN, if FULL { 24 } else { 10 }), sine)
}

#[inline(always)]
pub fn asin<const FULL: bool>(x: f64) -> f64 {
    let arc = small_arc::<FULL>(x);
    if x.abs() <= 0.5 { arc } else { arc.mul_add(-2.0, FRAC_PI_2) }.copysign(x)
}

#[inline(always)]
pub fn acos<const FULL: bool>(x: f64) -> f64 {
    let arc = small_arc::<FULL>(x).copysign(x);
    if x.abs() <= 0.5 { FRAC_PI_2 - arc } else { arc.mul_add(2.0, if x < 0.0 { PI } else { 0.0 }) }
}

/// The angle of a point in the first quadrant.
#[inline(always)]
fn angle<const FULL: bool>(y: f64, x: f64) -> f64 {
    const ATAN_OF_HALF: f64 = 0.463_647_609_000_806_1;
    let [short, long] = if y > x { [x, y] } else { [y, x] };
    // Turning the point back by the nearest of three known angles leaves a tangent below 0.24.
    let [slope, base] = if short > 0.236 * long { [0.5, ATAN_OF_HALF] } else { [0.0, 0.0] };
    let [slope, base]: [f64; 2] = if short > 0.72 * long { [1.0, FRAC_PI_4] } else { [slope, base] };
    let t = slope.mul_add(-long, short) / slope.mul_add(short, long);
    let angle = base + (-t * t * t).mul_add(polynomial(-t * t, &ATANH, if FULL { 12 } else { 6 }), t);
    only_if((long > 1e-300) & (long < 1e300), if y > x { FRAC_PI_2 - angle } else { angle })
}

#[inline(always)]
pub fn atan<const FULL: bool>(x: f64) -> f64 {
    angle::<FULL>(x.abs(), 1.0).copysign(x)
}

#[inline(always)]
pub fn atan2<const FULL: bool>(y: f64, x: f64) -> f64 {
    let angle = angle::<FULL>(y.abs(), x.abs());
    if x < 0.0 { PI - angle } else { angle }.copysign(y)
}

#[inline(always)]
pub fn sinh<const FULL: bool>(x: f64) -> f64 {
    let excess = expm1::<FULL>(x.abs());
    (0.5 * (excess + excess / (excess + 1.0))).copysign(x)
}

#[inline(always)]
pub fn cosh<const FULL: bool>(x: f64) -> f64 {
    let power = exp::<FULL>(x.abs());
    only_if(x.abs() < 700.0, power.mul_add(0.5, 0.5 / power))
}

#[inline(always)]
pub fn tanh<const FULL: bool>(x: f64) -> f64 {
    let lack = expm1::<FULL>(-2.0 * x.abs());
    (lack / (lack + 2.0)).copysign(x)
}

#[inline(always)]
pub fn asinh<const FULL: bool>(x: f64) -> f64 {
    log1p::<FULL>(x.abs() + x * x / (1.0 + x.mul_add(x, 1.0).sqrt())).copysign(x)
}

#[inline(always)]
pub fn acosh<const FULL: bool>(x: f64) -> f64 {
    let excess = x - 1.0;
    only_if(x >= 1.0, log1p::<FULL>(excess + excess.mul_add(excess, excess + excess).sqrt()))
}

#[inline(always)]
pub fn atanh<const FULL: bool>(x: f64) -> f64 {
    (0.5 * log1p::<FULL>(2.0 * x.abs() / (1.0 - x.abs()))).copysign(x)
}

#[inline(always)]
pub fn sigmoid<const FULL: bool>(x: f64) -> f64 {
    1.0 / (1.0 + exp::<FULL>(-x))
}

/// erf(|x|) if `|x|` is below 1, and otherwise 1 - erf(|x|).
#[inline(always)]
fn erf_or_tail(x: f64) -> f64 {
    /// A Chebyshev fit of exp(x²) (1 - erf(x)) / t in t - 3 / 8, where t is 3 / (x + 3), for x from 1 to 30.
    #[rustfmt::skip]
    const TAIL: [f64; 20] = [
        0.295212367288183, 0.4263657271860755, 0.5306612938490463, 0.5538810731641477, 0.4604710927583074,
        0.26934043915610417, 0.061270002192065035, -0.06573692056298823, -0.07062205448054323, -0.005046289006695222,
        0.03774589683044842, 0.018029341037763404, -0.019168224235461745, -0.017526822190435918, 0.011111311233256744,
        0.014757733019553283, -0.008422459565942312, -0.010127718254347511, 0.006986789548823873, 0.001430918628247546,
    ];
    let size = if x.abs() > 30.0 { 30.0 } else { x.abs() };
    let (square, t) = (size * size, 3.0 / (size + 3.0));
    let tail = exp_of_sum::<true>(-square, size.mul_add(-size, square)) * t * polynomial(t - 0.375, &TAIL, 20);
    if size < 1.0 { size * square.mul_add(polynomial(square, &ERF, 18), FRAC_2_SQRT_PI) } else { tail }
}

#[inline(always)]
pub fn erf<const FULL: bool>(x: f64) -> f64 {
    let part = erf_or_tail(x);
    if x.abs() < 1.0 { part } else { 1.0 - part }.copysign(x)
}

#[inline(always)]
pub fn gelu<const FULL: bool>(x: f64) -> f64 {
    let scaled = x * FRAC_1_SQRT_2;
    let part = erf_or_tail(scaled);
    let tail = if scaled.abs() < 1.0 { 1.0 - part } else { part };
    0.5 * x * if x < 0.0 { tail } else { 2.0 - tail }
}
