//! The update of one weight, and the scalars that all weights share.

use super::optimizer::{CLIP_NORM, LEARNING_RATE};
use super::sparse::Rows;
use super::{Configured, names};
use crate::init;
use crate::ir::{self, Tensor, VariableKind, or_fail};
use crate::ops::basis::{converted, widened};
use crate::ops::{equal, isfinite, select};
use crate::types::{DataType, Error, TensorInfo};

/// What the updates of all weights read.
pub(super) struct Controls<'a> {
    optimizer: &'a Configured,
    /// One for each of the optimiser's settings.
    settings: Vec<Tensor>,
    step: Tensor,
    /// Whether this update is applied, unless all are.
    is_applied: Option<Tensor>,
}

impl<'a> Controls<'a> {
    /// Declares the hyper-parameters, and counts the update.
    pub fn declare(optimizer: &'a Configured, is_applied: Option<Tensor>) -> Self {
        let factor = optimizer.schedule.as_ref().map(|_| {
            ir::variable(VariableKind::State, names::SCHEDULE, TensorInfo::new(DataType::F64, []), init::ones())
        });
        let settings = optimizer.settings.iter().map(|setting| {
            let value = control(&setting.variable(), setting.value);
            factor.filter(|_| setting.name == LEARNING_RATE).map_or(value, |factor| value * factor)
        });
        let earlier = control(names::STEP, 0i64);
        let controls = Self { optimizer, settings: settings.collect(), step: earlier + 1, is_applied };
        ir::assign(earlier, controls.if_applied(controls.step, earlier));
        controls
    }

    pub fn clip_norm(&self) -> Option<Tensor> {
        self.optimizer.settings.iter().position(|it| it.name == CLIP_NORM).map(|position| self.settings[position])
    }

    /// A weight's next value. With `has_master`, a half is updated as if it had been kept in `f32`.
    pub fn updated(&self, name: &str, weight: Tensor, gradient: Gradient<'_>, has_master: bool) -> Tensor {
        let info = gradient.whole.info();
        let dense = Update { controls: self, weight: name, info: &info, rows: None };
        let is_half = weight.data_type() != info.data_type();
        match (gradient.rows, self.optimizer.is_sparse(name)) {
            (Some((rows, sums)), true) => Update { rows: Some(rows), ..dense }.apply(weight, sums, has_master),
            (None, true) => ir::fail(Error::new(format!(
                "'{name}' can't be `sparse`: only look-ups of its rows may use it, without accumulation"
            ))),
            (Some((rows, sums)), false) if !is_half && let Some(factor) = self.optimizer.rule.idle_factor(&dense) => {
                let used = rows.read(weight);
                let used = self.if_applied(dense.next(used, sums), used);
                let factor = self.if_applied(factor, 1.into());
                rows.write(ir::cond(equal(factor, 1), || weight, || weight * factor), used)
            }
            _ => dense.apply(weight, gradient.whole, has_master),
        }
    }

    pub fn if_applied(&self, next: Tensor, earlier: Tensor) -> Tensor {
        self.is_applied.map_or(next, |is_applied| select(is_applied, next, earlier))
    }
}

/// A weight's gradient, of which an update uses one form. The other is pruned.
#[derive(Clone, Copy)]
pub(super) struct Gradient<'a> {
    pub whole: Tensor,
    /// The only rows in which it isn't zero, and its values there.
    pub rows: Option<(&'a Rows, Tensor)>,
}

/// Declares a scalar that checkpoints hold.
pub(super) fn control<T: crate::types::Element>(name: &str, value: T) -> Tensor {
    ir::variable(VariableKind::Optimizer, name, TensorInfo::new(T::DATA_TYPE, []), ndarray::arr0(value))
}

/// Declares something that is kept for a weight, and starts at zero.
pub(super) fn state_of(weight: &str, state: &str, info: TensorInfo) -> Tensor {
    ir::variable(VariableKind::Optimizer, &names::state(state, weight), info, init::zeros())
}

/// What an [`UpdateRule`](super::UpdateRule) can read and keep for one weight.
pub struct Update<'a> {
    controls: &'a Controls<'a>,
    weight: &'a str,
    info: &'a TensorInfo,
    /// The part of the weight that is updated, unless all is.
    rows: Option<&'a Rows>,
}

impl Update<'_> {
    /// This weight's value of a hyper-parameter, as a scalar. A learning rate includes the schedule's factor.
    #[track_caller]
    pub fn get(&self, hyperparameter: &str) -> Tensor {
        let position = or_fail(self.controls.optimizer.position(hyperparameter, self.weight));
        converted(position.map_or(0.into(), |position| self.controls.settings[position]), self.info.data_type())
    }

    /// The number of this update, counted from 1, as a scalar float.
    pub fn step(&self) -> Tensor {
        converted(self.controls.step, self.info.data_type())
    }

    /// Advances a state that has the weight's shape and starts at zero, and gives its new value.
    pub fn state(&self, name: &str, advance: impl FnOnce(Tensor) -> Tensor) -> Tensor {
        let state = state_of(self.weight, name, self.info.clone());
        let next = advance(self.read(state));
        ir::assign(state, self.written(state, next));
        next
    }

    fn apply(&self, weight: Tensor, gradient: Tensor, has_master: bool) -> Tensor {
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

    fn next(&self, weight: Tensor, gradient: Tensor) -> Tensor {
        let rule = &self.controls.optimizer.rule;
        let (next, info) = (rule.update(weight, gradient, self).typed(Some(weight.data_type())), weight.info());
        if next.info() != info {
            ir::fail(Error::new(format!(
                "{} gives {} for '{}', which is {info}",
                rule.name(),
                next.info(),
                self.weight
            )));
        }
        next
    }

    fn read(&self, variable: Tensor) -> Tensor {
        self.rows.map_or(variable, |rows| rows.read(variable))
    }

    /// The whole of a variable, with `next` in place of what [`read`](Self::read) gives.
    fn written(&self, variable: Tensor, next: Tensor) -> Tensor {
        let next = self.controls.if_applied(next, self.read(variable));
        self.rows.map_or(next, |rows| rows.write(variable, next))
    }
}
