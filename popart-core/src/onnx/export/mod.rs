//! From a model to a file's messages.
//!
//! A loaded file is written again as it was, by `original`. Any other model is traced. `portable` expands all but the
//! `standard` ops to primitives that ONNX has, `open` finds how the graph follows the model's dimensions, and `writer`
//! names the nodes. Only ops that don't expand keep their own identifiers. Either way a quantised weight is written as
//! floats at first, and `quantized` then puts its codes in their place.

mod annotate;
mod layers;
mod lengths;
mod open;
mod original;
mod portable;
mod primitives;
mod quantize_file;
mod quantized;
mod save;
mod standard;
mod views;
mod windows;
mod writer;

use std::path::Path;
use std::sync::Arc;

use open::{Design, Dimension, Tracer, generalise};
pub use original::{Loaded, Original};
pub use quantize_file::QuantizedFile;
use quantized::replace_weights;
use rustc_hash::FxHashSet;

use super::file::about;
use super::proto;
use crate::ir::{Graph, Kind, Node};
use crate::session::Session;
use crate::trace::{Builder, Settings, Values};
use crate::types::{Result, TensorInfo, bail};
use save::{MAX_MESSAGE, encode, save};

impl Session {
    /// Writes the model in evaluation mode, with its current weights, as an ONNX file. `inputs` are samples: the file takes
    /// any length where the model names a dimension. If the code fixes one, a warning says which line does.
    ///
    /// Beyond 2 GB, the weights go to a second file, whose name ends in `.data`. Folders are created, a failure leaves what
    /// was there, and weights that hold NaN don't replace a file.
    pub fn export_onnx(&mut self, path: impl AsRef<Path>, inputs: &[TensorInfo]) -> Result<()> {
        let model = self.export(inputs)?;
        about(path.as_ref(), |path| save(model, path, MAX_MESSAGE))
    }

    /// As [`export_onnx`](Self::export_onnx), but gives the file's content.
    pub fn model_proto(&mut self, inputs: &[TensorInfo]) -> Result<Vec<u8>> {
        encode(&self.export(inputs)?)
    }

    fn export(&mut self, inputs: &[TensorInfo]) -> Result<proto::Model> {
        let model = self.model().clone();
        if let Some(original) = model.source::<Loaded>().and_then(|loaded| loaded.original.as_ref()) {
            let given: Vec<_> = model.positions(inputs.len())?.map(|at| model.inputs()[at].name.as_str()).collect();
            let (declarations, values, quantized) = self.evaluation_graph(&model.declarations(), inputs)?;
            let mut file = original.write(&declarations, &values, &given)?;
            return replace_weights(&mut file, &quantized).map(|()| file);
        }
        let (graph, values, quantized) = self.evaluation_graph(&model, inputs)?;
        check_variables(&graph)?;
        let settings =
            Settings { training: Some(false), values: Some(Arc::new(values.clone())), ..Settings::default() };
        let tracer = Tracer::new(&model, inputs, &graph, settings)?;
        let (design, objections) = generalise(&tracer);
        let design = design.map_or_else(|| Design::fixed(&graph), Ok)?;
        let mut file = writer::model(model.name(), &design, &tracer.dimensions, &values)?;
        let fixed = objections.iter().filter_map(|(at, reason)| {
            let Dimension { name, sample, .. } = &tracer.dimensions[*at];
            (!name.is_empty()).then(|| format!("the export fixes `{name}` at {sample}: {reason}"))
        });
        let notes = Vec::from_iter(fixed.chain(design.notes));
        notes.iter().for_each(|note| warn(&format!("{}: {note}", model.name())));
        file.graph.get_or_insert_default().doc_string = notes.join("\n").into();
        replace_weights(&mut file, &quantized).map(|()| file)
    }
}

/// A program with no logger gets it on standard error, since the file would surprise its users.
fn warn(text: &str) {
    const TARGET: &str = "popart::session";
    match log::logger().enabled(&log::Metadata::builder().level(log::Level::Error).target(TARGET).build()) {
        true => log::warn!(target: TARGET, "{text}"),
        false => eprintln!("warning: {text}"),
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
    check_variables(graph)?;
    writer::model(name, &Design::fixed(graph)?, &[], values)
}

/// A file has one value for each variable. And a trace holds for one value of what decides a shape, so that can't be a
/// variable that changes from run to run.
fn check_variables(graph: &Graph) -> Result<()> {
    if let Some((it, _)) = graph.variables().find(|(it, _)| it.init.grouping.is_some()) {
        bail!(
            "'{}' has a value for each group of replicas, which ONNX can't say; export the model from a session of one replica",
            it.name
        );
    }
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
