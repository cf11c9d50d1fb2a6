//! The update of one weight: the rule that computes it, and what the rule can read and keep.

use std::any::type_name;

use super::names;
use super::sparse::Rows;
use crate::init;
use crate::ir::{Tensor, VariableKind};
use crate::ops::basis::{converted, widened};
use crate::ops::{isfinite, select};
use crate::trace::{self, or_fail};
use crate::types::{Error, Result, TensorInfo};

/// The hyper-parameter that schedules act on.
pub(super) const LEARNING_RATE: &str = "learning_rate";

/// How one weight follows its gradient, as graph code. Implementing it makes a type an [`Optimizer`](super::Optimizer).
pub trait UpdateRule: Send + Sync + 'static {
    /// The numbers that can differ from weight to weight and from step to step, with their first values.
    fn hyperparameters(&self) -> Vec<Hyperparameter>;

    /// The weight's next value. Every tensor here is `f32`, unless the weight is `f64`.
    fn update(&self, weight: Tensor, gradient: Tensor, update: &Update<'_>) -> Tensor;

    /// What an element is multiplied by when its gradient is zero, if the rule treats each element alone and keeps no state.
    /// An embedding's update then costs only the rows that are looked up, as long as this is 1.
    fn idle_factor(&self, _update: &Update<'_>) -> Option<Tensor> {
        None
    }

    /// Refuses settings that don't go together, when a session is built.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// What checkpoints and messages call it. The default is the type's name.
    fn name(&self) -> &str {
        let path = type_name::<Self>().split('<').next().unwrap_or_default();
        path.rsplit("::").next().unwrap_or(path)
    }
}

/// A number that an [`UpdateRule`] reads. It is finite, and not negative.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hyperparameter {
    pub(super) name: &'static str,
    pub(super) value: f64,
    pub(super) limit: f64,
}

impl Hyperparameter {
    /// Its name and first value.
    pub fn new(name: &'static str, value: f64) -> Self {
        Self { name, value, limit: f64::INFINITY }
    }

    /// Requires it to stay below `limit`.
    #[must_use]
    pub fn below(self, limit: f64) -> Self {
        Self { limit, ..self }
    }
}

/// `next`, or `earlier` if loss scaling skips this update.
pub(super) fn if_applied(is_applied: Option<Tensor>, next: Tensor, earlier: Tensor) -> Tensor {
    is_applied.map_or(next, |is_applied| select(is_applied, next, earlier))
}

/// Declares something that is kept for a weight, and starts at zero.
pub(super) fn state_of(weight: &str, state: &str, info: TensorInfo) -> Tensor {
    trace::variable(VariableKind::Optimizer, &names::state(state, weight), info, init::zeros())
}

/// What an [`UpdateRule`] can read and keep for one weight.
pub struct Update<'a> {
    pub(super) rule: &'a dyn UpdateRule,
    /// Finds this weight's value of a hyper-parameter.
    pub(super) setting: &'a (dyn Fn(&str) -> Result<Tensor> + Sync),
    pub(super) step: Tensor,
    /// Whether this update is applied. `None` if it always is.
    pub(super) is_applied: Option<Tensor>,
    pub(super) weight: &'a str,
    pub(super) info: &'a TensorInfo,
    /// The rows that a sparse update changes. `None` for a dense one.
    pub(super) rows: Option<&'a Rows>,
}

impl Update<'_> {
    /// This weight's value of a hyper-parameter, as a scalar. A learning rate includes the schedule's factor.
    #[track_caller]
    pub fn get(&self, hyperparameter: &str) -> Tensor {
        converted(or_fail((self.setting)(hyperparameter)).unwrap_or(0.into()), self.info.data_type())
    }

    /// The number of this update, counted from 1, as a scalar float.
    pub fn step(&self) -> Tensor {
        converted(self.step, self.info.data_type())
    }

    /// Advances a state that has the weight's shape and starts at zero, and gives its new value.
    pub fn state(&self, name: &str, advance: impl FnOnce(Tensor) -> Tensor) -> Tensor {
        let state = state_of(self.weight, name, self.info.clone());
        let next = advance(self.read(state));
        trace::assign(state, self.written(state, next));
        next
    }

    pub(super) fn apply(&self, weight: Tensor, gradient: Tensor, has_master: bool) -> Tensor {
        let (mut next, round) = (widened(self.read(weight)), |master| converted(master, weight.data_type()));
        if has_master && weight.data_type() != self.info.data_type() {
            // The master is kept as its distance from the half, so that the half alone says what the weight is.
            self.state(names::RESIDUAL, |residual| {
                let master = self.next(next + residual, gradient);
                next = round(master);
                let residual = master - widened(next);
                select(isfinite(residual), residual, 0)
            });
        } else {
            next = round(self.next(next, gradient));
        }
        self.written(weight, next)
    }

    pub(super) fn next(&self, weight: Tensor, gradient: Tensor) -> Tensor {
        let (next, info) = (self.rule.update(weight, gradient, self).typed(Some(weight.data_type())), weight.info());
        if next.info() != info {
            let (rule, weight) = (self.rule.name(), self.weight);
            trace::fail(Error::new(format!("{rule} gives {} for '{weight}', which is {info}", next.info())));
        }
        next
    }

    fn read(&self, variable: Tensor) -> Tensor {
        self.rows.map_or(variable, |rows| rows.read(variable))
    }

    /// The whole of a variable, with `next` in place of what [`read`](Self::read) gives.
    fn written(&self, variable: Tensor, next: Tensor) -> Tensor {
        let next = if_applied(self.is_applied, next, self.read(variable));
        self.rows.map_or(next, |rows| rows.write(variable, next))
    }
}
