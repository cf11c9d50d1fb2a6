//! The options that only a training session has.

use crate::passes::Recomputation;
use crate::types::{DataType, Result, ensure};

/// How a training step is computed. An inference session refuses anything but the defaults.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TrainingOptions {
    /// How many batches' gradients make one update. The default is 1.
    pub accumulation_factor: usize,
    /// The float type in which a weight's gradients are summed until then. The default is `f32`, or `f64` for such a weight.
    pub accumulation_type: Option<DataType>,
    /// How those gradients, and those of the replicas, are combined.
    pub gradient_reduction: GradientReduction,
    /// Which activations are computed twice, to save memory.
    pub recomputation: Recomputation,
    /// `F16` or `BF16`, in which the `f32` products and convolutions of both passes are then computed.
    pub mixed_precision: Option<DataType>,
    /// Whether `f16` and `bf16` weights are updated through an `f32` master. The default is true.
    pub master_weights: bool,
    /// How small gradients are kept from vanishing in `f16`.
    pub loss_scaling: LossScaling,
    /// Replicas sum gradients together up to this many bytes, to send fewer messages. The default is 4 MiB.
    pub bucket_bytes: usize,
    /// Whether each replica keeps only its share of the optimiser's state, and gathers the rest for each update.
    pub shard_optimizer_state: bool,
    /// Whether the optimiser's state lives in remote memory, and is on the device only for its weight's update.
    pub remote_optimizer_state: bool,
}

impl Default for TrainingOptions {
    fn default() -> Self {
        Self {
            accumulation_factor: 1,
            accumulation_type: None,
            gradient_reduction: GradientReduction::Mean,
            recomputation: Recomputation::Marked,
            mixed_precision: None,
            master_weights: true,
            loss_scaling: LossScaling::Automatic,
            bucket_bytes: 4 << 20,
            shard_optimizer_state: false,
            remote_optimizer_state: false,
        }
    }
}

impl TrainingOptions {
    /// The type in which the gradients of a weight of this type are accumulated.
    pub(crate) fn sum_type(&self, weight: DataType) -> DataType {
        self.accumulation_type.unwrap_or(if weight.is_half() { DataType::F32 } else { weight })
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(self.accumulation_factor > 0, "accumulation_factor must be at least 1");
        if let Some(data_type) = self.mixed_precision {
            let is_half = data_type.is_half();
            ensure!(is_half, "mixed_precision is {data_type}, but must be f16 or bf16");
        }
        if let Some(data_type) = self.accumulation_type {
            let is_float = data_type.is_half() || matches!(data_type, DataType::F32 | DataType::F64);
            ensure!(is_float, "accumulation_type is {data_type}, but must be f16, bf16, f32 or f64");
        }
        if let LossScaling::Fixed(scale) | LossScaling::Dynamic { initial: scale, .. } = self.loss_scaling {
            ensure!(scale.is_normal() && scale > 0.0, "the loss scale is {scale}, but must be positive and finite");
        }
        let never_grows = matches!(self.loss_scaling, LossScaling::Dynamic { growth_interval: 0, .. });
        ensure!(!never_grows, "the loss scale's growth_interval must be at least 1");
        Ok(())
    }

    /// The loss scaling, unless there is none.
    pub(super) fn scaling(&self) -> Option<LossScaling> {
        match self.loss_scaling {
            LossScaling::Automatic => (self.mixed_precision == Some(DataType::F16)).then_some(LossScaling::DYNAMIC),
            LossScaling::Off => None,
            scaling => Some(scaling),
        }
    }
}

/// How the gradients of several batches become one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GradientReduction {
    /// Their mean, which for a loss that is a mean is the gradient of one large batch.
    #[default]
    Mean,
    /// Their sum.
    Sum,
}

/// What the loss is multiplied by before it is differentiated, and the gradients are divided by afterwards.
///
/// With any scale, an update whose gradients aren't all finite is skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum LossScaling {
    /// [`DYNAMIC`](Self::DYNAMIC) where `mixed_precision` is `f16`, and otherwise `Off`.
    #[default]
    Automatic,
    /// No scale.
    Off,
    /// This scale.
    Fixed(f32),
    /// A scale that halves with each update that is skipped.
    Dynamic {
        /// The first scale.
        initial: f32,
        /// It doubles after this many updates in a row that aren't.
        growth_interval: u32,
    },
}

impl LossScaling {
    /// A dynamic scale with PyTorch's defaults: 65,536 at first, and doubling every 2,000 updates.
    pub const DYNAMIC: Self = Self::Dynamic { initial: 65536.0, growth_interval: 2000 };
}
