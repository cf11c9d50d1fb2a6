//! Loss scaling.

use super::controls::control;
use super::{LossScaling, names};
use crate::ir::Tensor;
use crate::ops::{clip, greater_equal, select};
use crate::trace::assign;

/// The loss scale of a step.
pub(super) struct Scale {
    pub value: Tensor,
    growth_interval: Option<u32>,
}

impl Scale {
    pub fn declare(scaling: LossScaling) -> Option<Self> {
        Some(match scaling {
            LossScaling::Automatic | LossScaling::Off => return None,
            LossScaling::Fixed(scale) => Self { value: Tensor::from(scale).typed(None), growth_interval: None },
            LossScaling::Dynamic { initial, growth_interval } => {
                Self { value: control(names::LOSS_SCALE, initial), growth_interval: Some(growth_interval) }
            }
        })
    }

    /// Sets the next step's scale, given whether this one's gradients are finite.
    pub fn adapt(&self, is_finite: Tensor) {
        let Some(interval) = self.growth_interval else { return };
        let earlier = control(names::STEADY_STEPS, 0i64);
        let steady = select(is_finite, earlier + 1, 0);
        let grows = greater_equal(steady, interval);
        assign(earlier, select(grows, 0, steady));
        let next = select(is_finite, select(grows, self.value * 2, self.value), self.value * 0.5);
        // A scale of zero or infinity would stay so for ever.
        assign(self.value, clip(next, 2f32.powi(-64), 2f32.powi(64)));
    }
}
