//! Runs that take several micro-batches at once.
//!
//! Such a run is given each micro-batch's inputs, one list after another, and gives their outputs in the same way.

use rustc_hash::FxHashMap;

use super::{Compiled, Lent, Setup, Variant};
use crate::ir::Model;
use crate::passes::pipeline::{INPUT_STREAM, OUTPUT_STREAM, Pipeline};
use crate::training::names;
use crate::types::{Result, ensure};

impl Setup {
    /// How many micro-batches `run` passes to a program at once.
    pub(super) fn pipeline_depth(&self, is_training: bool) -> Result<usize> {
        let (name, depth) = match is_training {
            _ if !self.options.enable_pipelining => return Ok(1),
            true => ("training.accumulation_factor", self.options.training.accumulation_factor),
            false => ("the data flow's batches per step", self.data_flow.batches_per_step()),
        };
        ensure!(depth > 1, "enable_pipelining needs at least 2 micro-batches to overlap, and takes them from {name}");
        Ok(depth)
    }
}

impl Variant {
    pub(super) fn pipeline(self) -> Option<Pipeline> {
        let Self { micro_batches, .. } = self;
        (micro_batches > 1).then(|| Pipeline { micro_batches, totals: names::state(names::ACCUMULATED, "") })
    }
}

/// A pipeline's inputs and outputs, which its program takes and gives as streams.
pub(super) struct MicroBatches<'a, 'b> {
    pub model: &'a Model,
    pub compiled: &'a Compiled,
    pub inputs: &'a [Option<Lent<'a>>],
    pub outputs: &'a mut [&'b mut [u8]],
    /// How many items each stream has had.
    pub counts: FxHashMap<String, usize>,
}

impl MicroBatches<'_, '_> {
    /// The next item of a stream, if it is an input's.
    pub fn next_input(&mut self, stream: &str) -> Option<&[u8]> {
        let position = self.model.position(stream.strip_prefix(INPUT_STREAM)?).ok()?;
        let first = self.next(stream) * self.model.parameters().len();
        self.inputs.get(first + position)?.as_ref().map(Lent::bytes)
    }

    /// The room for the next item of a stream, if it is an output's.
    pub fn next_output(&mut self, stream: &str) -> Option<&mut [u8]> {
        let (name, names) = (stream.strip_prefix(OUTPUT_STREAM)?, &self.compiled.output_names);
        let position = names.iter().position(|other| **other == *name)?;
        let first = self.next(stream) * names.len() / self.compiled.variant.micro_batches;
        self.outputs.get_mut(first + position).map(|bytes| &mut **bytes)
    }

    fn next(&mut self, stream: &str) -> usize {
        *self.counts.entry(stream.into()).and_modify(|count| *count += 1).or_default()
    }
}
