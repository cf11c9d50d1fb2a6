//! Each form of the language once, for the lints to see.

use tensors::prelude::*;
use tensors::{Expand, Grad};

/// `x` where it is positive, and otherwise `alpha * x`.
#[custom_op(signature = <T: Float>(x: T[..s]) -> T[..s])]
#[derive(Debug)]
pub struct Leaky {
    /// The slope below zero.
    #[default(0.01)]
    alpha: f32,
}

/// Sizes of a model.
#[derive(Clone, Debug)]
pub struct Config {
    /// How many layers it has.
    pub layers: usize,
}

graph! {
    impl Expand for Leaky {
        fn expand(&self, x: T[..s]) -> T[..s] {
            select(x > 0.0, x, self.alpha * x)
        }
    }

    impl Grad for Leaky {
        fn grad(&self, x: Tensor, _: Tensor, dy: Tensor) -> Tensor {
            select(x > 0.0, dy, dy * self.alpha)
        }
    }

    /// A layer that starts as the identity.
    #[must_use]
    pub fn dense(x: f32[batch, inputs], width: usize) -> f32[batch, width] {
        var w: f32[inputs, width] = init::eye();
        leaky(x @ w, alpha = 0.5)
    }

    /// Some layers, and what they last gave.
    #[must_use]
    pub fn layers(x: f32[batch, 2], mask: Option<bool[batch, 2]>, config: &Config) -> (f32[batch, 2], i32[]) {
        state last: f32[4, 2] = init::zeros();
        buffer calls: i32[] = init::zeros();
        let mut h = if let Some(mask) = mask { x * mask as f32 } else { x };
        for i in 0..config.layers {
            if i > 0 {
                h += 1.0 - (h - detach(h)) * (2.0 + h);
            }
            h = #[recompute] { dense(h, 2) as "h.{i}" };
        }
        let at = calls % 4;
        let row: f32[1, 2] = h[..1];
        last[at..at + 1] = row;
        calls += 1;
        h[0] = last[at, ..];
        (reshape(flip(h)[.., ..;-1], [batch, -1]), calls)
    }

    #[unchecked]
    fn flip<T: Float>(x: T[..lead, d]) -> T[..lead, d] {
        reshape(x, [..lead, d])[..., ..;-1]
    }

    #[cfg(any())]
    fn absent(x: Missing[n]) -> Missing[n] {
        missing(x)
    }
}
