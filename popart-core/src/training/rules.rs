//! The built-in optimisers, with PyTorch's formulas and defaults.
//!
//! Factors are grouped so that scalars meet each other before they meet a weight, and all weights then share them.

use super::update::{Hyperparameter, LEARNING_RATE, Update, UpdateRule};
use crate::ir::Tensor;
use crate::ops::{abs, equal, expm1, greater, less, log, maximum, norm, select, sqrt, square};
use crate::types::{Result, ensure};

/// Declares an optimiser: its hyper-parameters with their defaults and limits, what fixes its formula, and its rule.
macro_rules! optimizer {
    ($(#[$doc:meta])* $Name:ident {
        $($(#[$about:meta])* $name:ident = $default:literal $(below $limit:literal)?,)*
    } $({
        $(#[$about_momentum:meta])* $momentum:ident: Option<f64>,
        $(#[$about_switch:meta])* $switch:ident: bool,
    })? impl { $($rule:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[must_use]
        pub struct $Name {
            learning_rate: f64,
            $($name: f64,)*
            $($momentum: Option<f64>, $switch: bool,)?
        }

        impl $Name {
            /// With this learning rate, and the defaults.
            pub fn new(learning_rate: impl Into<f64>) -> Self {
                Self { learning_rate: learning_rate.into(), $($name: $default,)* $($momentum: None, $switch: false,)? }
            }

            $(
                $(#[$about])*
                #[doc = concat!(" The default is ", stringify!($default), ".")]
                pub fn $name(self, value: impl Into<f64>) -> Self {
                    Self { $name: value.into(), ..self }
                }
            )*

            $(
                $(#[$about_momentum])*
                pub fn $momentum(self, value: impl Into<f64>) -> Self {
                    Self { $momentum: Some(value.into()), ..self }
                }

                $(#[$about_switch])*
                pub fn $switch(self, $switch: bool) -> Self {
                    Self { $switch, ..self }
                }
            )?
        }

        impl UpdateRule for $Name {
            fn hyperparameters(&self) -> Vec<Hyperparameter> {
                let rate = Hyperparameter::new(LEARNING_RATE, self.learning_rate);
                let all = [rate, $(Hyperparameter::new(stringify!($name), self.$name)$(.below($limit))?),*].into_iter();
                all$(.chain(self.$momentum.map(|value| Hyperparameter::new("momentum", value))))?.collect()
            }

            $($rule)*
        }
    };
}

/// The gradient with the L2 penalty's.
fn decayed(weight: Tensor, gradient: Tensor, update: &Update<'_>) -> Tensor {
    gradient + finite_part(weight) * update.get("weight_decay")
}

/// A weight with zeros in place of its infinities, which ban a class or mask a score, and stay as they are.
fn finite_part(weight: Tensor) -> Tensor {
    select(less(abs(weight), f64::INFINITY), weight, 0)
}

/// An exponential moving average of `value`, which is kept as `state`.
fn average(update: &Update<'_>, state: &str, decay: Tensor, value: Tensor) -> Tensor {
    update.state(state, |average| average * decay + value * (1 - decay))
}

/// `1 - decay ^ step`, by which an average that began at zero is too small.
fn bias(update: &Update<'_>, decay: Tensor) -> Tensor {
    -expm1(log(decay) * update.step())
}

optimizer! {
    /// Stochastic gradient descent, with or without momentum.
    Sgd {
        /// The share of each weight that is added to its gradient.
        weight_decay = 0.0,
        /// The share of each gradient but the first that is kept out of the velocity.
        dampening = 0.0,
    } {
        /// Keeps a velocity, of which this share lasts from step to step. Without this call there is no state, and no
        /// momentum to change later.
        momentum: Option<f64>,
        /// Whether the momentum is Nesterov's. The default is false.
        nesterov: bool,
    } impl {
        fn update(&self, weight: Tensor, gradient: Tensor, update: &Update<'_>) -> Tensor {
            let mut direction = decayed(weight, gradient, update);
            if self.momentum.is_some() {
                let momentum = update.get("momentum");
                let share = select(equal(update.step(), 1) | equal(momentum, 0), 1, 1 - update.get("dampening"));
                let velocity = update.state("velocity", |velocity| velocity * momentum + direction * share);
                direction = if self.nesterov { direction + velocity * momentum } else { velocity };
            }
            weight - direction * update.get(LEARNING_RATE)
        }

        fn idle_factor(&self, update: &Update<'_>) -> Option<Tensor> {
            self.momentum.is_none().then(|| 1 - update.get(LEARNING_RATE) * update.get("weight_decay"))
        }

        fn check(&self) -> Result<()> {
            let has_momentum = self.momentum.is_some_and(|momentum| momentum > 0.0);
            ensure!(!self.nesterov || (has_momentum && self.dampening == 0.0), "nesterov needs momentum, and no dampening");
            ensure!(self.momentum.is_some() || self.dampening == 0.0, "dampening needs momentum");
            Ok(())
        }
    }
}

/// Declares an optimiser that keeps two moments.
macro_rules! with_moments {
    ($(#[$doc:meta])* $Name:ident(eps = $eps:literal, weight_decay = $decay:literal: $about:literal)
        = |$weight:ident, $gradient:ident, $update:ident| $body:expr) => {
        optimizer! {
            $(#[$doc])*
            $Name {
                /// How much of the gradients' mean lasts from step to step.
                beta1 = 0.9 below 1.0,
                /// How much of the gradients' size lasts from step to step.
                beta2 = 0.999 below 1.0,
                /// What is added to that size before dividing by it.
                eps = $eps,
                #[doc = $about]
                weight_decay = $decay,
            } impl {
                fn update(&self, $weight: Tensor, $gradient: Tensor, $update: &Update<'_>) -> Tensor {
                    $body
                }
            }
        }
    };
}

/// `rate` times the ratio of Adam's two moments, each corrected for its bias.
fn adam_step(gradient: Tensor, rate: Tensor, update: &Update<'_>) -> Tensor {
    let (beta1, beta2) = (update.get("beta1"), update.get("beta2"));
    let (mean, mean_square) =
        (average(update, "mean", beta1, gradient), average(update, "square", beta2, square(gradient)));
    let correction = sqrt(bias(update, beta2));
    mean * (rate * correction / bias(update, beta1)) / (sqrt(mean_square) + update.get("eps") * correction)
}

with_moments! {
    /// Adam, which divides the gradients' mean by their root mean square.
    Adam(eps = 1e-8, weight_decay = 0.0: "The share of each weight that is added to its gradient.")
        = |weight, gradient, update| weight - adam_step(decayed(weight, gradient, update), update.get(LEARNING_RATE), update)
}

with_moments! {
    /// [`Adam`] with a weight decay that bypasses the moments.
    AdamW(eps = 1e-8, weight_decay = 0.01: "The share of each weight that it loses, times the learning rate.")
        = |weight, gradient, update| {
        let rate = update.get(LEARNING_RATE);
        weight * (1 - rate * update.get("weight_decay")) - adam_step(gradient, rate, update)
    }
}

with_moments! {
    /// [`Adam`] with a fading maximum in place of the root mean square.
    Adamax(eps = 1e-8, weight_decay = 0.0: "The share of each weight that is added to its gradient.")
        = |weight, gradient, update| {
        let (gradient, beta1) = (decayed(weight, gradient, update), update.get("beta1"));
        let size = abs(gradient) + update.get("eps");
        let peak = update.state("peak", |peak| maximum(peak * update.get("beta2"), size));
        weight - average(update, "mean", beta1, gradient) * (update.get(LEARNING_RATE) / bias(update, beta1)) / peak
    }
}

with_moments! {
    /// [`AdamW`]'s direction, scaled to each weight's own norm (You and others, "Large Batch Optimization for Deep
    /// Learning").
    Lamb(eps = 1e-6, weight_decay = 0.01: "The share of each weight that is added to its direction.")
        = |weight, gradient, update| {
        let direction = decayed(weight, adam_step(gradient, 1.into(), update), update);
        let (size, length) = (norm(finite_part(weight)), norm(direction));
        let trust = select(greater(size, 0) & greater(length, 0), size / length, 1);
        weight - direction * (update.get(LEARNING_RATE) * trust)
    }
}

optimizer! {
    /// RMSProp, which divides each gradient by their recent root mean square.
    RmsProp {
        /// How much of the averages lasts from step to step.
        alpha = 0.99 below 1.0,
        /// What is added to the root before dividing by it.
        eps = 1e-8,
        /// The share of each weight that is added to its gradient.
        weight_decay = 0.0,
    } {
        /// Keeps a velocity, as [`Sgd::momentum`] does.
        momentum: Option<f64>,
        /// Whether it divides by the gradients' standard deviation instead. The default is false.
        centered: bool,
    } impl {
        fn update(&self, weight: Tensor, gradient: Tensor, update: &Update<'_>) -> Tensor {
            let (gradient, alpha) = (decayed(weight, gradient, update), update.get("alpha"));
            let mut spread = average(update, "square", alpha, square(gradient));
            if self.centered {
                // Rounding can take a steady gradient's variance below zero.
                spread = maximum(spread - square(average(update, "mean", alpha, gradient)), 0);
            }
            let mut direction = gradient / (sqrt(spread) + update.get("eps"));
            if self.momentum.is_some() {
                direction = update.state("velocity", |velocity| velocity * update.get("momentum") + direction);
            }
            weight - direction * update.get(LEARNING_RATE)
        }
    }
}

optimizer! {
    /// Adagrad, which divides each gradient by the root of the sum of all their squares.
    Adagrad {
        /// The learning rate is divided by 1 plus this times the number of earlier updates.
        lr_decay = 0.0,
        /// What the sum starts from.
        initial_accumulator_value = 0.0,
        /// What is added to the root before dividing by it.
        eps = 1e-10,
        /// The share of each weight that is added to its gradient.
        weight_decay = 0.0,
    } impl {
        fn update(&self, weight: Tensor, gradient: Tensor, update: &Update<'_>) -> Tensor {
            let gradient = decayed(weight, gradient, update);
            let sum = update.state("square", |sum| sum + square(gradient)) + update.get("initial_accumulator_value");
            let rate = update.get(LEARNING_RATE) / (1 + (update.step() - 1) * update.get("lr_decay"));
            weight - gradient * rate / (sqrt(sum) + update.get("eps"))
        }
    }
}

optimizer! {
    /// Adadelta, which scales each gradient by the ratio of recent changes to recent gradients. Its usual rate is 1.
    Adadelta {
        /// How much of the averages lasts from step to step.
        rho = 0.9 below 1.0,
        /// What is added to each mean square.
        eps = 1e-6,
        /// The share of each weight that is added to its gradient.
        weight_decay = 0.0,
    } impl {
        fn update(&self, weight: Tensor, gradient: Tensor, update: &Update<'_>) -> Tensor {
            let (mut change, rho, eps) = (decayed(weight, gradient, update), update.get("rho"), update.get("eps"));
            let mean_square = average(update, "square", rho, square(change));
            update.state("change", |earlier| {
                change *= sqrt((earlier + eps) / (mean_square + eps));
                earlier * rho + square(change) * (1 - rho)
            });
            weight - change * update.get(LEARNING_RATE)
        }
    }
}
