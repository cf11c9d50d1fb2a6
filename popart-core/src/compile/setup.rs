//! What is compiled.

use super::{DataFlow, InputShapeInfo, SessionOptions};
use crate::devices::Device;
use crate::ir::Graph;
use crate::passes::pipeline::Pipeline;
use crate::trace::{Model, TensorSpec};
use crate::training::names;
use crate::types::{Result, TensorInfo, bail, ensure};

/// What a session is built from.
pub struct Setup {
    pub model: Model,
    pub device: Device,
    pub options: SessionOptions,
    pub data_flow: DataFlow,
    pub input_shapes: InputShapeInfo,
}

impl Setup {
    /// The type and shape of each input, where the model or the session's `InputShapeInfo` gives them all.
    pub fn declared_inputs(&self) -> Result<Vec<Option<TensorInfo>>> {
        let declared = |spec: &TensorSpec| match self.input_shapes.0.get(&spec.name) {
            Some(info) => Ok(Some(info.clone())),
            None if spec.is_optional => Ok(None),
            None if spec.info().is_some() => Ok(spec.info()),
            None => bail!("input '{}' is {spec}, so its shape must be given in an InputShapeInfo", spec.name),
        };
        self.model.inputs().iter().map(declared).collect()
    }

    /// How many micro-batches `run` passes to a program at once.
    pub fn pipeline_depth(&self, is_training: bool) -> Result<usize> {
        let (name, depth) = match is_training {
            _ if !self.options.enable_pipelining => return Ok(1),
            true => ("training.accumulation_factor", self.options.training.accumulation_factor),
            false => ("the data flow's batches per step", self.data_flow.batches_per_step()),
        };
        ensure!(depth > 1, "enable_pipelining needs at least 2 micro-batches to overlap, and takes them from {name}");
        Ok(depth)
    }
}

/// Makes a whole step of the model's graph. It is told the anchors, so that it can name the gradients among them.
pub type Extend = dyn Fn(&Graph, &[&str]) -> Result<Graph> + Send + Sync;

/// One of the things that a session can do with its model, such as a training step or an evaluation.
pub struct Entry {
    /// What it does, as a verb.
    pub purpose: String,
    /// The mode that the model is traced in.
    pub training: bool,
    /// Without this, the model's graph is the whole program.
    pub extend: Option<Box<Extend>>,
}

/// An entry, by its number, and whether its program returns the anchors too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub entry: usize,
    pub is_anchored: bool,
    /// How many its program takes at once. More than one make a pipeline.
    pub micro_batches: usize,
}

impl Variant {
    /// For one batch, without anchors.
    pub fn plain(entry: usize) -> Self {
        Self { entry, is_anchored: false, micro_batches: 1 }
    }

    /// The pass that makes it a pipeline, if it is one.
    pub fn pipeline(self) -> Option<Pipeline> {
        let Self { micro_batches, .. } = self;
        (micro_batches > 1).then(|| Pipeline { micro_batches, totals: names::state(names::ACCUMULATED, "") })
    }
}
