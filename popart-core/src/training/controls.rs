//! The scalars that the updates of all weights share: hyper-parameters, the step count, and whether the step is applied.

use super::names;
use super::optimizer::{AVERAGE_DECAY, CLIP_NORM, Configured};
use super::sparse::Rows;
use super::update::{LEARNING_RATE, Update, if_applied, state_of};
use crate::init;
use crate::ir::{Tensor, VariableKind};
use crate::ops::basis::{converted, widened};
use crate::ops::{equal, select};
use crate::trace::{self, or_fail};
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
            trace::variable(VariableKind::State, names::SCHEDULE, TensorInfo::new(DataType::F64, []), init::ones())
        });
        let settings = optimizer.settings.iter().map(|setting| {
            let value = control(&setting.variable(), setting.value);
            factor.filter(|_| setting.name == LEARNING_RATE).map_or(value, |factor| value * factor)
        });
        let earlier = control(names::STEP, 0i64);
        let controls = Self { optimizer, settings: settings.collect(), step: earlier + 1, is_applied };
        trace::assign(earlier, if_applied(is_applied, controls.step, earlier));
        controls
    }

    pub fn clip_norm(&self) -> Option<Tensor> {
        self.optimizer.settings.iter().position(|it| it.name == CLIP_NORM).map(|position| self.settings[position])
    }

    /// Takes a weight's next value into its moving average, if there is one.
    pub fn average(&self, name: &str, next: Tensor) {
        let position = self.optimizer.averages().then(|| self.optimizer.position(AVERAGE_DECAY, name));
        let Some(position) = position.and_then(or_fail) else { return };
        let next = widened(next);
        let share = converted(1 - self.settings[position], next.data_type());
        // Each weight has its own count, since it may be trained from a later step on.
        let count = control(&names::state(names::AVERAGE_COUNT, name), 0i64);
        let average = state_of(name, names::AVERAGE, next.info());
        // An infinite weight stays so, where the difference would be NaN.
        let moved = select(equal(count, 0) | equal(average, next), next, average + (next - average) * share);
        trace::assign(average, if_applied(self.is_applied, moved, average));
        trace::assign(count, if_applied(self.is_applied, count + 1, count));
    }

    /// A weight's next value. With `has_master`, a half is updated as if it had been kept in `f32`.
    pub fn updated(&self, name: &str, weight: Tensor, gradient: Gradient<'_>, has_master: bool) -> Tensor {
        let info = gradient.whole.info();
        let setting = |hyperparameter: &str| Ok(self.settings[self.optimizer.position(hyperparameter, name)?]);
        let (rule, step, is_applied) = (&*self.optimizer.rule, self.step, self.is_applied);
        let dense = Update { rule, setting: &setting, step, is_applied, weight: name, info: &info, rows: None };
        let is_half = weight.data_type() != info.data_type();
        match (gradient.rows, self.optimizer.is_sparse(name)) {
            (Some((rows, sums)), true) => Update { rows: Some(rows), ..dense }.apply(weight, sums, has_master),
            (None, true) => trace::fail(Error::new(format!(
                "'{name}' can't be `sparse`: only look-ups of its rows may use it, without accumulation"
            ))),
            (Some((rows, sums)), false) if !is_half && let Some(factor) = rule.idle_factor(&dense) => {
                // Rows without a gradient only decay, so the full rule runs on the others alone.
                let used = rows.read(weight);
                let used = if_applied(is_applied, dense.next(used, sums), used);
                let factor = if_applied(is_applied, factor, 1.into());
                rows.write(trace::cond(equal(factor, 1), || weight, || weight * factor), used)
            }
            _ => dense.apply(weight, gradient.whole, has_master),
        }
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
    trace::variable(VariableKind::Optimizer, name, TensorInfo::new(T::DATA_TYPE, []), ndarray::arr0(value))
}
