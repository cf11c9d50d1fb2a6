//! Ops that draw random numbers. Each draw differs from every other, and all follow from the session's seed.

use std::f64::consts::TAU;

use super::prelude::*;
use crate::trace::{cond, random_key, training};

/// Uniform `f32`s from 0 up to 1, for a key from [`random_key`].
pub(crate) fn fractions(shape: &[usize], key: Tensor) -> Tensor {
    converted(primitive(Primitive::RandomBits(shape.into()), &[key]) >> 8, DataType::F32) / (1 << 24)
}

/// `f32`s from the standard normal distribution, by the Box-Muller transform of two draws.
pub(crate) fn normals(shape: &[usize], key: impl Fn() -> Tensor) -> Tensor {
    sqrt(log(1 - fractions(shape, key())) * -2) * cos(fractions(shape, key()) * TAU)
}

const fn random_shape(lengths: Value) -> Ruling {
    listed(lengths, Some(DataType::F32))
}

/// Random `f32`s that are spread evenly from 0 up to 1.
#[custom_op(signature = () -> _, rule = random_shape, inline, no_grad)]
pub struct RandomUniform {
    /// Their shape.
    shape: Vec<usize>,
}

impl Expand for RandomUniform {
    fn expand(&self, (): ()) -> Tensor {
        fractions(&self.shape, random_key())
    }
}

/// Random `f32`s from the standard normal distribution.
#[custom_op(signature = () -> _, rule = random_shape, inline, no_grad)]
pub struct RandomNormal {
    /// Their shape.
    shape: Vec<usize>,
}

impl Expand for RandomNormal {
    fn expand(&self, (): ()) -> Tensor {
        normals(&self.shape, random_key)
    }
}

/// In training mode, `x` with some elements zeroed at random and the others scaled to keep the mean. Otherwise `x`.
#[custom_op(signature = <T: Float>(x: T[..s]) -> T[..s], inline)]
pub struct Dropout {
    /// The probability that an element is zeroed.
    p: f64,
}

impl Expand for Dropout {
    fn expand(&self, x: Tensor) -> Tensor {
        let p = self.p;
        require!((0.0..=1.0).contains(&p), "the probability of dropping is {p}, but must be from 0 to 1");
        let dropped = || {
            let is_kept = greater_equal(fractions(&x.dims(), random_key()), p);
            select(is_kept, x * if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 }, 0)
        };
        if p == 0.0 { x } else { cond(training(), dropped, || x) }
    }
}
