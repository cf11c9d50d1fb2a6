//! Finding the formula of a number from its value in each of many traces.
//!
//! A formula is made of lengths that are known already: the dimensions, and the axes of earlier tensors. So what a
//! convolution does to a height needs no fitting. The simplest form that holds in every trace is taken.

use std::sync::Arc;

use num_integer::gcd;

use super::formula::Formula;
use crate::primitives::Function;
use crate::types::{DataType, Element, with_element};

/// The value of an integer in each trace.
pub type Series = Arc<[i64]>;

/// How many of the latest lengths a formula may combine, beside the dimensions.
const RECENT: usize = 10;
/// The most lengths in a product, which are enough for a batch of volumes.
const MAX_DEGREE: usize = 4;
/// The largest divisor of a quotient that is rounded down. To place its steps takes a trace for each remainder.
const MAX_DIVISOR: i64 = 2048;

pub fn varies<T: PartialEq>(values: &[T]) -> bool {
    values.iter().any(|value| *value != values[0])
}

/// Whether a computed number is `wanted`, as far as that type's rounding can tell.
pub fn is_close(found: f64, wanted: f64, data_type: DataType) -> bool {
    let (epsilon, least) = match data_type {
        DataType::F16 => (2f64.powi(-10), 2f64.powi(-24)),
        DataType::BF16 => (2f64.powi(-7), 0.0),
        DataType::F32 => (f32::EPSILON.into(), 0.0),
        DataType::F64 => (f64::EPSILON, 0.0),
        _ => return found == wanted,
    };
    match wanted.is_finite() {
        true => (found - wanted).abs() <= 3.0 * epsilon * wanted.abs() + least,
        false => with_element!(data_type, T => Element::to_f64(<T as Element>::from_f64(found)) == wanted, _ => false),
    }
}

#[derive(Clone)]
struct Length {
    series: Series,
    formula: Formula,
}

/// A product of lengths.
#[derive(Clone)]
struct Monomial<'a>(Vec<&'a Length>);

impl Monomial<'_> {
    fn at(&self, trace: usize) -> i128 {
        self.0.iter().fold(1, |product, length| product.saturating_mul(length.series[trace].into()).min(1 << 62))
    }

    fn formula(&self) -> Formula {
        self.0.iter().fold(1.into(), |product, length| product * length.formula.clone())
    }
}

/// The lengths that formulas can be made of.
#[derive(Default)]
pub struct Fitter {
    dimensions: Vec<Length>,
    /// The latest is the last.
    others: Vec<Length>,
    /// The largest divisor of a quotient whose steps the traces don't place exactly, or 0.
    pub loose_divisor: usize,
}

impl Fitter {
    /// It takes the numbers of the dimensions that it may use, with their sizes.
    pub fn new(dimensions: impl IntoIterator<Item = (usize, Series)>) -> Self {
        let open = dimensions.into_iter().filter(|(_, series)| varies(series));
        let dimensions = open.map(|(number, series)| Length { series, formula: Formula::Dimension(number) }).collect();
        Self { dimensions, ..Self::default() }
    }

    /// Takes note of a tensor's axis. The latest tensor of a length is read, so that earlier ones can be fused away.
    pub fn learn(&mut self, series: &Series, formula: Formula) {
        if varies(series) && self.dimensions.iter().all(|dimension| dimension.series != *series) {
            self.others.retain(|other| other.series != *series);
            self.others.push(Length { series: series.clone(), formula });
        }
    }

    pub fn integer(&mut self, values: &[i64]) -> Option<Formula> {
        if !varies(values) {
            return Some(values[0].into());
        }
        if let Some(same) = self.dimensions.iter().chain(&self.others).find(|length| *length.series == *values) {
            return Some(same.formula.clone());
        }
        let exact = (1..=MAX_DEGREE).flat_map(|degree| self.monomials(degree)).find_map(|it| linear(values, &it));
        let (formula, loose_divisor) = exact.or_else(|| self.sum(values)).map(|it| (it, 0)).or_else(|| {
            // A remainder, or the padding up to a multiple, is a quotient with its dividend added or taken off.
            let with = |length: &Length, sign: i64| {
                let rest: Vec<_> = values.iter().zip(&*length.series).map(|(value, it)| value - sign * it).collect();
                floored(&rest, length).map(|(formula, loose)| (formula + length.formula.clone() * sign, loose))
            };
            [0, 1, -1].into_iter().find_map(|sign| self.lengths().find_map(|length| with(length, sign)))
        })?;
        self.loose_divisor = self.loose_divisor.max(loose_divisor);
        Some(formula)
    }

    /// The formula of numbers that have been rounded to a type.
    pub fn number(&mut self, values: &[f64], data_type: DataType) -> Option<Formula> {
        if !varies(values) {
            return Some(Formula::number(values[0]));
        }
        let whole = |&value: &f64| Formula::number(value).fixed().filter(|it| it.unsigned_abs() < 1 << 53);
        let exact = values.iter().map(whole).collect::<Option<Vec<_>>>().and_then(|values| self.integer(&values));
        exact.or_else(|| data_type.is_float().then(|| self.real(values, data_type))?)
    }

    fn lengths(&self) -> impl Iterator<Item = &Length> {
        self.dimensions.iter().chain(self.others.iter().rev().take(RECENT))
    }

    fn monomials(&self, degree: usize) -> Vec<Monomial<'_>> {
        let lengths: Vec<_> = self.lengths().collect();
        let mut choices = vec![Vec::new()];
        for _ in 0..degree {
            let longer = |chosen: &Vec<usize>| {
                Vec::from_iter((*chosen.last().unwrap_or(&0)..lengths.len()).map(|next| [chosen, &[next][..]].concat()))
            };
            choices = choices.iter().flat_map(longer).collect();
        }
        choices.into_iter().map(|chosen| Monomial(chosen.into_iter().map(|at| lengths[at]).collect())).collect()
    }

    /// `a * x + b * y + c`, for a length `y`, and an `x` that is one or the product of two.
    fn sum(&self, values: &[i64]) -> Option<Formula> {
        let (singles, pairs) = (self.monomials(1), self.monomials(2));
        let solve = |x: &Monomial<'_>, y: &Monomial<'_>| {
            let rise = |at: usize| [x.at(at) - x.at(0), y.at(at) - y.at(0), i128::from(values[at] - values[0])];
            let [x1, y1, v1] = (0..values.len()).map(rise).find(|[x, ..]| *x != 0)?;
            let [x2, y2, v2] = (0..values.len()).map(rise).find(|[x, y, _]| x1 * y != x * y1)?;
            let determinant = x1 * y2 - x2 * y1;
            let [a, b] = [v1 * y2 - v2 * y1, x1 * v2 - x2 * v1].map(|it| i32::try_from(it / determinant).ok());
            let (a, b) = (i64::from(a?), i64::from(b?));
            let rest = |at: usize| i128::from(values[at]) - i128::from(a) * x.at(at) - i128::from(b) * y.at(at);
            let c = i64::try_from(rest(0)).ok().filter(|_| (0..values.len()).all(|at| rest(at) == rest(0)))?;
            Some(x.formula() * a + y.formula() * b + c)
        };
        singles.iter().chain(&pairs).find_map(|x| singles.iter().find_map(|y| solve(x, y)))
    }

    /// `a * f(x + k) + b`, where `f` is a power or the logarithm, or else `a * (x + k) / (y + l)`.
    fn real(&self, values: &[f64], data_type: DataType) -> Option<Formula> {
        const SHIFTS: [i64; 5] = [0, -1, 1, -2, 2];
        let power = |base, exponent| match exponent {
            1.0 => base,
            _ => Formula::apply(Function::Pow, [base, Formula::number(exponent)]),
        };
        let shifted = |degrees| {
            let monomials = (1..=degrees).flat_map(|degree| self.monomials(degree));
            Vec::from_iter(monomials.flat_map(|monomial| SHIFTS.map(|shift| (monomial.clone(), shift))))
        };
        let value = |(x, shift): &(Monomial<'_>, i64), at| (x.at(at) + i128::from(*shift)) as f64;
        let formula = |(x, shift): &(Monomial<'_>, i64)| x.formula() + *shift;
        let (terms, lengths) = (shifted(MAX_DEGREE - 1), shifted(1));
        [false, true].into_iter().find_map(|has_offset| {
            let fit = |curve: &dyn Fn(usize) -> f64| scaled(values, curve, has_offset, data_type);
            let of_one = terms.iter().find_map(|x| {
                let raised = |exponent| Some((fit(&|at| value(x, at).powf(exponent))?, power(formula(x), exponent)));
                let logarithm = || Some((fit(&|at| value(x, at).ln())?, Formula::apply(Function::Log, [formula(x)])));
                [1.0, -1.0, 0.5, -0.5, 2.0, -2.0].into_iter().find_map(raised).or_else(logarithm)
            });
            let ratio = |x, y| Some((fit(&|at| value(x, at) / value(y, at))?, formula(x) * power(formula(y), -1.0)));
            let of_two = || lengths.iter().find_map(|x| lengths.iter().find_map(|y| ratio(x, y)));
            of_one.or_else(of_two).map(|([a, b], curve)| curve * Formula::number(a) + Formula::number(b))
        })
    }
}

/// The formula of a dimension that varies, if the others determine it.
pub fn tie(number: usize, dimensions: &[Series]) -> Option<Formula> {
    let others = dimensions.iter().cloned().enumerate().filter(|(other, _)| *other != number);
    Fitter::new(others).integer(&dimensions[number]).filter(|formula| formula.fixed().is_none())
}

/// `(a * x + b) / d`, with no remainder.
fn linear(values: &[i64], x: &Monomial<'_>) -> Option<Formula> {
    let other = values.iter().position(|value| *value != values[0])?;
    let (rise, run) = (values[other] - values[0], i64::try_from(x.at(other) - x.at(0)).ok().filter(|run| *run != 0)?);
    let (a, d) = (rise * run.signum() / gcd(rise, run), run.abs() / gcd(rise, run));
    let rest = |at: usize| i128::from(d) * i128::from(values[at]) - i128::from(a) * x.at(at);
    let b = i64::try_from(rest(0)).ok().filter(|_| (0..values.len()).all(|at| rest(at) == rest(0)))?;
    Some((x.formula() * a + b).quotient(d))
}

/// `m * ((p * x + a) / d) + b`, rounded down, and `d` too if the traces allow more than one `a`.
fn floored(values: &[i64], x: &Length) -> Option<(Formula, usize)> {
    let traces = || 0..values.len();
    let (least, most) = (traces().min_by_key(|&at| x.series[at])?, traces().max_by_key(|&at| x.series[at])?);
    let rise = values[most] - values[least];
    let m = values.iter().fold(0, |m, value| gcd(m, value - values[least])) * rise.signum();
    // A step or two could as well be a branch.
    let steps = rise.checked_div(m).filter(|steps| *steps > 2)?;
    let with = |p: i64, d: i64| {
        let lowest = |at: usize| d.saturating_mul((values[at] - values[least]) / m).saturating_sub(p * x.series[at]);
        let (low, high) = (traces().map(lowest).max()?, traces().map(lowest).min()?.saturating_add(d - 1));
        let b = |a: i64| values[least] + m * a.div_euclid(d);
        // The traces may lack the multiples of `d`, if an op does nothing there. Then it adds nothing either.
        let a = (low..=high).min_by_key(|&a| (b(a) != 0, a % d != 0))?;
        let quotient = (x.formula.clone() * p + a.rem_euclid(d)).quotient(d);
        Some((quotient * m + b(a), if low < high { d as usize } else { 0 }))
    };
    (1..10).find_map(|p| {
        let run = p * (x.series[most] - x.series[least]);
        ((run / (steps + 1)).max(2)..=(run / (steps - 1) + 1).min(MAX_DIVISOR)).find_map(|d| with(p, d))
    })
}

/// The `a` and `b` for which `a * curve + b` is close to the values. Unless it `has_offset`, `b` is 0.
fn scaled(values: &[f64], curve: &dyn Fn(usize) -> f64, has_offset: bool, data_type: DataType) -> Option<[f64; 2]> {
    let mut usable = (0..values.len()).filter(|&at| values[at].is_normal() && curve(at).is_finite());
    let first = usable.next()?;
    let a = match has_offset {
        true => {
            let far = usable
                .max_by(|&a, &b| (values[a] - values[first]).abs().total_cmp(&(values[b] - values[first]).abs()))?;
            (values[far] - values[first]) / (curve(far) - curve(first))
        }
        false => values[first] / curve(first),
    };
    // Rounding has blurred what is often a whole number.
    [a.round(), a.recip().round().recip(), a].into_iter().find_map(|a| {
        let b = if has_offset { values[first] - a * curve(first) } else { 0.0 };
        (0..values.len()).all(|at| is_close(a * curve(at) + b, values[at], data_type)).then_some([a, b])
    })
}
