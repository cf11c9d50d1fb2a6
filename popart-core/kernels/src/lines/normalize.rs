//! Softmax and normalisation, on rows of `f32` or `f64`.
//!
//! Softmax takes three passes, and subtracts the maximum so that no exponential overflows. The variance takes two
//! passes, so that a large mean doesn't cancel it.

use std::ops::Add;

use crate::number::Sum;
use crate::reduce::fold_line;
use crate::scratch::zip_rows;
use crate::vector::{Vector, doubles, math, rows, vectorised};
use crate::{DataType, Isa};

pub fn softmax(isa: Isa, data_type: DataType, from: &[u8], to: &mut [u8], length: usize, log: bool) {
    if data_type == DataType::F64 {
        // SAFETY: there is an `Isa`.
        return unsafe {
            vectorised!(isa, V => for (from, to) in zip_rows(from, to, length) {
                softmax_of_doubles::<V>(from, to, log);
            })
        };
    }
    // SAFETY: there is an `Isa`.
    unsafe {
        vectorised!(isa, V => for (from, to) in zip_rows(from, to, length) {
            softmax_of_floats(V::splat(f32::NEG_INFINITY), from, to, log);
        });
    }
}

#[inline(always)]
fn softmax_of_floats<V: Vector>(lowest: V, from: &[f32], to: &mut [f32], log: bool) {
    // A NaN is missed here, but it makes the sum NaN.
    let largest = rows::fold(from, lowest, |x| x, V::at_least);
    let mut sum = lowest.constant(0.0);
    rows::map(
        Some(from),
        to,
        lowest,
        #[inline(always)]
        |x| {
            let power = math::exp_flushed(x - largest);
            sum = sum + power;
            power
        },
    );
    let sum = sum.fold(Add::add);
    if log {
        let shift = math::log(sum);
        rows::map(
            Some(from),
            to,
            lowest,
            #[inline(always)]
            |x| x - largest - shift,
        );
    } else {
        let factor = sum.constant(1.0) / sum;
        rows::map(
            None,
            to,
            sum,
            #[inline(always)]
            |x| x * factor,
        );
    }
}

#[inline(always)]
fn softmax_of_doubles<V: Vector>(from: &[f64], to: &mut [f64], log: bool) {
    let largest = fold_line(from, f64::LOWEST, f64::larger);
    for (to, x) in to.iter_mut().zip(from) {
        *to = if V::HAS_FMA { doubles::exp::<true>(x - largest) } else { libm::exp(x - largest) };
    }
    let sum = fold_line(to, 0.0, f64::add);
    if log {
        let shift = libm::log(sum);
        to.iter_mut().zip(from).for_each(|(to, x)| *to = x - largest - shift);
    } else {
        to.iter_mut().for_each(|to| *to /= sum);
    }
}

pub fn normalize(isa: Isa, data_type: DataType, from: &[u8], to: &mut [u8], length: usize, epsilon: f64, centre: bool) {
    if data_type == DataType::F64 {
        // SAFETY: there is an `Isa`.
        return unsafe {
            vectorised!(isa, V => for (from, to) in zip_rows(from, to, length) {
                normalize_doubles(from, to, epsilon, centre);
            })
        };
    }
    // SAFETY: there is an `Isa`.
    unsafe {
        vectorised!(isa, V => for (from, to) in zip_rows(from, to, length) {
            normalize_floats(from, to, V::splat(epsilon as f32), centre);
        });
    }
}

#[inline(always)]
fn normalize_floats<V: Vector>(from: &[f32], to: &mut [f32], epsilon: V, centre: bool) {
    let (zero, count) = (epsilon.constant(0.0), epsilon.constant(from.len() as f32));
    let mean = if centre { rows::fold(from, zero, |x| x, Add::add) / count } else { zero };
    let squares = rows::fold(
        from,
        mean,
        #[inline(always)]
        |x| (x - mean) * (x - mean),
        Add::add,
    );
    let factor = zero.constant(1.0) / (squares / count + epsilon).sqrt();
    rows::map(
        Some(from),
        to,
        mean,
        #[inline(always)]
        |x| (x - mean) * factor,
    );
}

#[inline(always)]
fn normalize_doubles(from: &[f64], to: &mut [f64], epsilon: f64, centre: bool) {
    let count = from.len() as f64;
    let mean = if centre { fold_line(from, 0.0, f64::add) / count } else { 0.0 };
    to.iter_mut().zip(from).for_each(|(to, x)| *to = (x - mean) * (x - mean));
    let factor = 1.0 / (fold_line(to, 0.0, f64::add) / count + epsilon).sqrt();
    to.iter_mut().zip(from).for_each(|(to, x)| *to = (x - mean) * factor);
}
