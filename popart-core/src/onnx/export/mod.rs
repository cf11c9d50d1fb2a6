//! From a model to a file's messages.
//!
//! The model is expanded to primitives, so every op is covered by a few cases. `portable` rewrites those that ONNX
//! lacks, and `writer` and `primitives` name the rest. Only ops that don't expand keep their own identifiers.

mod portable;
mod primitives;
mod windows;
mod writer;

use std::io::{self, Write};
use std::path::Path;

use prost::Message;
use rustc_hash::FxHashSet;

use super::{about, proto};
use crate::ir::{Builder, Graph, Kind, Node, Values};
use crate::passes::{lower_to_primitives, prune};
use crate::session::{Session, replace_file};
use crate::types::{Result, TensorInfo, bail, ensure};

/// The largest message that Protocol Buffers' readers accept.
const MAX_MESSAGE: usize = i32::MAX as usize;

impl Session {
    /// Writes the model in evaluation mode, with its current weights, as an ONNX file for inputs of these types and
    /// shapes. Beyond 2 GB, the weights go to a second file, whose name ends in `.data`. Folders are created, and a
    /// failure leaves what was there.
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
        encode(&export("main", self.ir()?.main_graph(), &Values::default())?)
    }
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

fn encode(model: &proto::Model) -> Result<Vec<u8>> {
    ensure!(
        model.encoded_len() <= MAX_MESSAGE,
        "the model takes more than 2 GB, which ONNX allows only for weights in a file"
    );
    Ok(model.encode_to_vec())
}

/// Weights go to a file of their own if the model would otherwise be longer than `limit`.
fn save(mut model: proto::Model, path: &Path, limit: usize) -> Result<()> {
    if model.encoded_len() > limit {
        let data = path.with_added_extension("data");
        let (location, mut offset) = (data.file_name().unwrap_or_default().to_string_lossy(), 0);
        replace_file(&data, |file| {
            for tensor in model.graph.iter_mut().flat_map(|graph| &mut graph.initializer) {
                let Some(bytes) = tensor.raw_data.take().transpose().map_err(io::Error::other)? else { continue };
                let length = bytes.bytes().len();
                let entries = [
                    ("location", location.to_string()),
                    ("offset", offset.to_string()),
                    ("length", length.to_string()),
                ];
                tensor.fields.external_data =
                    entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
                tensor.fields.is_external = true;
                file.write_all(bytes.bytes())?;
                offset += length;
            }
            Ok(())
        })?;
    }
    let bytes = encode(&model)?;
    replace_file(path, |file| file.write_all(&bytes))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::devices::Device;
    use crate::session::InferenceSession;
    use crate::types::DataType;

    #[test]
    fn weights_beyond_the_limit_go_to_a_second_file() -> Result<()> {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorInfo::new(DataType::F32, []));
        let y = x * builder.weight("w", ndarray::array![1f32, 2.0]) + builder.weight("b", ndarray::array![10f32, 20.0]);
        builder.output("y", y);
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.onnx");
        save(export("main", builder.ir()?.main_graph(), &Values::default())?, &path, 0)?;
        assert_eq!(folder.path().join("model.onnx.data").metadata()?.len(), 16);
        let y: ndarray::Array1<f32> = InferenceSession::new(crate::onnx::load(path)?, &Device::cpu())?.call(3f32)?;
        assert_eq!(y, ndarray::array![13.0, 26.0]);
        Ok(())
    }
}
