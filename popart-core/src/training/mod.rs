//! Training as graph code: optimisers, and the step that is made of a model's graph.

mod controls;
mod forward;
mod kept;
mod norm;
mod offload;
mod optimizer;
mod options;
mod precision;
mod remote;
mod replicated;
mod rules;
mod scaling;
mod schedule;
mod sparse;
mod step;
mod trained;
mod update;

pub(crate) use offload::{is_optimizer_state, mark_remote};
pub(crate) use optimizer::matches;
pub use optimizer::{Configured, Optimizer};
pub use options::{GradientReduction, LossScaling, TrainingOptions};
pub(crate) use precision::with_half_products;
pub use rules::{Adadelta, Adagrad, Adam, AdamW, Adamax, Lamb, RmsProp, Sgd};
pub use schedule::Schedule;
pub(crate) use step::{Phase, Trainer};
pub(crate) use trained::UPDATE;
pub use update::{Hyperparameter, Update, UpdateRule};

/// The names of the variables that belong to training.
pub(crate) mod names {
    /// What they all start with.
    pub const RESERVED: &str = "popart.";
    /// How many updates have been applied.
    pub const STEP: &str = "popart.step";
    /// What the schedule multiplies learning rates by in this update.
    pub const SCHEDULE: &str = "popart.schedule";
    pub const LOSS_SCALE: &str = "popart.loss_scale";
    /// How many updates in a row have had finite gradients at this scale.
    pub const STEADY_STEPS: &str = "popart.steady_steps";
    /// The state that holds a weight's gradients since the last update.
    pub const ACCUMULATED: &str = "accumulated";
    /// The state that holds what rounding to a half took from a weight.
    pub const RESIDUAL: &str = "residual";
    /// The states that hold a weight's moving average, and how many updates that has seen.
    pub const AVERAGE: &str = "moving_average";
    pub const AVERAGE_COUNT: &str = "average_count";

    /// The outputs that an update may add to the model's.
    pub const METRICS: [&str; 2] = [GRADIENT_NORM_METRIC, LOSS_SCALE_METRIC];
    pub const GRADIENT_NORM_METRIC: &str = "gradient_norm";
    pub const LOSS_SCALE_METRIC: &str = "loss_scale";

    /// A hyper-parameter of all weights, or of those that match a pattern.
    pub fn hyperparameter(name: &str, pattern: Option<&str>) -> String {
        format!("{RESERVED}{name}{}", pattern.map_or_else(String::new, |pattern| format!("[{pattern}]")))
    }

    /// Something that is kept for each weight.
    pub fn state(state: &str, weight: &str) -> String {
        format!("{RESERVED}{state}/{weight}")
    }

    /// The weight that a variable is kept for, if it is a [`state`].
    pub fn owner(variable: &str) -> Option<&str> {
        variable.split_once('/').filter(|(state, _)| !state.contains('[')).map(|(_, weight)| weight)
    }
}

/// What a tensor's name is put after to name its gradient.
pub const GRADIENT_PREFIX: &str = "Gradient___";
