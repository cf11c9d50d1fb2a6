//! From a model to a file's messages.
//!
//! The model is expanded to primitives, so every op is covered by a few cases. `portable` rewrites those that ONNX
//! lacks, and `writer` and `primitives` name the rest. Only ops that don't expand keep their own identifiers.

mod annotate;
mod portable;
mod primitives;
mod save;
mod windows;
mod writer;

use std::path::Path;

use rustc_hash::FxHashSet;

use super::file::about;
use super::proto;
use crate::ir::{Graph, Kind, Node};
use crate::passes::{lower_to_primitives, prune};
use crate::session::Session;
use crate::trace::{Builder, Values};
use crate::types::{Result, TensorInfo, bail};
use save::{MAX_MESSAGE, encode, save};

impl Session {
    /// Writes the model in evaluation mode, with its current weights, as an ONNX file for inputs of these types and
    /// shapes. Beyond 2 GB, the weights go to a second file, whose name ends in `.data`. Folders are created, a
    /// failure leaves what was there, and weights that hold NaN don't replace a file.
    pub fn export_onnx(&mut self, path: impl AsRef<Path>, inputs: &[TensorInfo]) -> Result<()> {
        let model = self.export(inputs)?;
        about(path.as_ref(), |path| save(model, path, MAX_MESSAGE))
    }

    /// As [`export_onnx`](Self::export_onnx), but gives the file's content.
    pub fn model_proto(&mut self, inputs: &[TensorInfo]) -> Result<Vec<u8>> {
        encode(&self.export(inputs)?)
    }

    fn export(&mut self, inputs: &[TensorInfo]) -> Result<proto::Model> {
        let (graph, values) = self.evaluation_graph(inputs)?;
        export(self.model().name(), &graph, &values)
    }
}

impl Builder {
    /// What has been recorded so far, as the content of an ONNX file, or the first error.
    pub fn model_proto(&self) -> Result<Vec<u8>> {
        to_bytes("main", self.ir()?.main_graph(), &Values::default())
    }
}

/// A traced graph as the content of a file.
pub fn to_bytes(name: &str, graph: &Graph, values: &Values) -> Result<Vec<u8>> {
    encode(&export(name, graph, values)?)
}

fn export(name: &str, graph: &Graph, values: &Values) -> Result<proto::Model> {
    check_guards(graph)?;
    writer::model(name, &prune(portable::rewrite(lower_to_primitives(graph, false)?)?), values)
}

/// A file's shapes are fixed, so they can't follow a variable that changes from run to run.
fn check_guards(graph: &Graph) -> Result<()> {
    let assigned = |node: &Node| if let Kind::Assign(it) = &node.kind { Some(it.name.clone()) } else { None };
    let assigned: FxHashSet<_> = graph.nodes.iter().filter_map(assigned).collect();
    let mut follows = vec![None; graph.tensor_count()];
    for node in &graph.nodes {
        let variable = match &node.kind {
            Kind::Variable(variable) => assigned.get(&variable.name),
            _ => node.inputs.iter().find_map(|input| follows[input.index()]),
        };
        node.outputs.iter().for_each(|output| follows[output.index()] = variable);
    }
    match graph.guards.iter().find_map(|guard| follows[guard.tensor.index()]) {
        Some(name) => bail!("a shape depends on the value of '{name}', which changes from run to run"),
        None => Ok(()),
    }
}
