//! The scalars that the updates of all weights share: hyper-parameters, the step count, and whether the step is applied.

use super::names;
use super::optimizer::{CLIP_NORM, Configured};
use super::sparse::Rows;
use super::update::{LEARNING_RATE, Update, if_applied};
use crate::init;
use crate::ir::{Tensor, VariableKind};
use crate::ops::equal;
use crate::trace;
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
