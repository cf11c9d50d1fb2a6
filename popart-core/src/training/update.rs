//! The update of one weight, and the scalars that all weights share.

use super::optimizer::{CLIP_NORM, LEARNING_RATE};
use super::{Configured, names};
use crate::init;
use crate::ir::{self, Tensor, Variable, VariableKind, or_fail};
use crate::ops::basis::{converted, widened};
use crate::ops::select;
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
        controls.assign(earlier, controls.step);
        controls
    }

    pub fn clip_norm(&self) -> Option<Tensor> {
        self.optimizer.settings.iter().position(|it| it.name == CLIP_NORM).map(|position| self.settings[position])
    }

    /// Records a weight's update. With `has_master`, a half is updated as if it had been kept in `f32`.
    pub fn apply(&self, variable: &Variable, weight: Tensor, gradient: Tensor, has_master: bool) {
        let (weight, info) = (ir::current(weight), gradient.info());
        let update = Update { controls: self, weight: &variable.name, info: &info };
        let next = |master: Tensor| {
            let next = self.optimizer.rule.update(master, gradient, &update).typed(Some(info.data_type()));
            if next.info() != info {
                let (rule, name) = (self.optimizer.rule.name(), &variable.name);
                ir::fail(Error::new(format!("{rule} gives {} for '{name}', which is {info}", next.info())));
            }
            next
        };
        let round = |master: Tensor| {
            let rounded = converted(master, weight.data_type());
            self.assign(weight, rounded);
            rounded
        };
        if has_master && weight.data_type() != info.data_type() {
            // The master is kept as its distance from the half, so that the half alone says what the weight is.
            update.state(names::RESIDUAL, |residual| {
                let master = next(widened(weight) + residual);
                master - widened(round(master))
            });
        } else {
            round(next(widened(weight)));
        }
    }

    fn assign(&self, variable: Tensor, value: Tensor) {
        ir::assign(variable, self.is_applied.map_or(value, |is_applied| select(is_applied, value, variable)));
    }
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
        let next = advance(state);
        self.controls.assign(state, next);
        next
    }
}
