//! Runs that take several micro-batches at once.
//!
//! Such a run is given each micro-batch's inputs, one list after another, and gives their outputs in the same way.

use rustc_hash::FxHashMap;

use super::Lent;
use crate::compile::Compiled;
use crate::passes::pipeline::{INPUT_STREAM, OUTPUT_STREAM};
use crate::trace::Model;

/// A pipeline's inputs and outputs, which its program takes and gives as streams.
pub(super) struct MicroBatches<'a, 'b> {
    pub model: &'a Model,
    pub linked: &'a Compiled,
    pub inputs: &'a [Option<Lent<'a>>],
    pub outputs: &'a mut [&'b mut [u8]],
    /// How many items each stream has had.
    pub counts: FxHashMap<String, usize>,
}

impl MicroBatches<'_, '_> {
    /// The next item of a stream, if it is an input's.
    pub fn next_input(&mut self, stream: &str) -> Option<&[u8]> {
        let position = self.model.position(stream.strip_prefix(INPUT_STREAM)?).ok()?;
        let first = self.next(stream) * self.model.inputs().len();
        self.inputs.get(first + position)?.as_ref().map(Lent::bytes)
    }

    /// The room for the next item of a stream, if it is an output's.
    pub fn next_output(&mut self, stream: &str) -> Option<&mut [u8]> {
        let (name, names) = (stream.strip_prefix(OUTPUT_STREAM)?, &self.linked.output_names);
        let position = names.iter().position(|other| **other == *name)?;
        let first = self.next(stream) * names.len() / self.linked.variant.micro_batches;
        self.outputs.get_mut(first + position).map(|bytes| &mut **bytes)
    }

    fn next(&mut self, stream: &str) -> usize {
        *self.counts.entry(stream.into()).and_modify(|count| *count += 1).or_default()
    }
}
