//! What goes into a step and what comes out.

use std::collections::BTreeMap;

use crate::trace::Model;
use crate::types::{Result, TensorInfo, ensure};

/// Which of a tensor's values over the batches of a step are returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AnchorReturnType {
    /// Each batch's.
    All,
    /// Every N-th batch's. N must divide the batches per step.
    EveryN(usize),
    /// The last one.
    Final,
    /// Their sum.
    Sum,
}

/// How many batches one `run` takes, and which tensors it returns: its anchors.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DataFlow {
    batches_per_step: usize,
    pub(crate) anchors: BTreeMap<String, AnchorReturnType>,
}

impl DataFlow {
    /// This many batches. Until it has an anchor, it returns all of the model's outputs.
    pub fn new(batches_per_step: usize) -> Self {
        Self { batches_per_step, anchors: BTreeMap::new() }
    }

    /// Returns the tensor of this name too: an input, an output, a variable, one that was
    /// [`named`](crate::ir::Tensor::named), or in training `Gradient___` and one of those.
    pub fn anchor(mut self, name: &str, return_type: AnchorReturnType) -> Self {
        self.anchors.insert(name.into(), return_type);
        self
    }

    /// How many batches one `run` takes.
    pub fn batches_per_step(&self) -> usize {
        self.batches_per_step
    }

    pub(crate) fn return_type(&self, name: &str) -> AnchorReturnType {
        self.anchors.get(name).copied().unwrap_or(AnchorReturnType::All)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let batches = self.batches_per_step;
        ensure!(batches > 0, "batches per step must be greater than zero");
        for (name, return_type) in &self.anchors {
            if let &AnchorReturnType::EveryN(period) = return_type {
                let is_factor = batches.is_multiple_of(period);
                ensure!(
                    is_factor,
                    "anchor '{name}': the period {period} must be a factor of the {batches} batches per step"
                );
            }
        }
        Ok(())
    }
}

impl Default for DataFlow {
    fn default() -> Self {
        Self::new(1)
    }
}

/// The type and shape of one batch of some inputs, for a model that leaves them open.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InputShapeInfo(pub(crate) BTreeMap<String, TensorInfo>);

impl InputShapeInfo {
    /// No shapes.
    pub fn new() -> Self {
        Self::default()
    }

    /// These shapes, and that of the input of this name.
    pub fn with(mut self, name: &str, info: TensorInfo) -> Self {
        self.0.insert(name.into(), info);
        self
    }

    pub(crate) fn check(&self, model: &Model) -> Result<()> {
        self.0.iter().try_for_each(|(name, info)| model.inputs()[model.position(name)?].check(Some(info)))
    }
}
