//! Reading and writing ONNX files.

mod attributes;
mod data_types;
mod export;
mod file;
mod import;
mod operators;
mod proto;
mod tensors;

use std::collections::BTreeMap;
use std::path::Path;

pub use operators::supported_ops;
use prost::Message;

use crate::ir::{Model, Parameter};
use crate::types::{Error, Result, TensorData, TensorInfo, bail, ensure};

const MODEL: &str = "an ONNX model";

/// Loads a model from a file, with any external data that lie beside it.
///
/// Its float initializers become weights, under their own names. One error lists all that is unsupported.
pub fn load(path: impl AsRef<Path>) -> Result<Model> {
    about(path.as_ref(), |path| supported(import::import(&file::read(path, MODEL)?, path.parent())?))
}

/// As [`load`], from a file's content.
pub fn from_bytes(bytes: &[u8]) -> Result<Model> {
    supported(import::import(&file::decode(bytes, MODEL)?, None)?)
}

/// Describes a file, even one that needs what is unsupported.
pub fn inspect(path: impl AsRef<Path>) -> Result<Summary> {
    about(path.as_ref(), |path| Ok(import::import(&file::read(path, MODEL)?, path.parent())?.1))
}

/// What an ONNX file holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// The program that wrote it.
    pub producer: String,
    /// The version of each domain.
    pub opsets: BTreeMap<String, i64>,
    /// Its inputs. Those that have an initializer are optional.
    pub inputs: Vec<Parameter>,
    /// Its outputs, as it declares them.
    pub outputs: Vec<Parameter>,
    /// How many nodes there are of each op, with functions inlined.
    pub ops: BTreeMap<String, usize>,
    /// The initializers that become weights or buffers.
    pub weights: Vec<Weight>,
    /// A line for each op, attribute or type that keeps it from loading.
    pub unsupported: Vec<String>,
}

/// An initializer that becomes a weight or a buffer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Weight {
    /// Its name, which it keeps in a session.
    pub name: String,
    /// Its type and shape.
    pub info: TensorInfo,
    /// The first node of the main graph that reads it, as errors cite that. It tells where a weight belongs that an
    /// exporter has only numbered.
    pub reader: Option<String>,
}

/// Reads a `TensorProto` file.
pub fn read_tensor(path: &Path) -> Result<TensorData> {
    about(path, |path| {
        let tensor: proto::Tensor = file::read(path, "a TensorProto")?;
        ensure!(tensor.fields.data_type != 0, "it is not a TensorProto: it has no element type");
        tensors::decode(&tensor, path.parent())
    })
}

/// Writes a `TensorProto` file.
pub fn write_tensor(path: &Path, name: &str, data: &TensorData) -> Result<()> {
    about(path, |path| Ok(std::fs::write(path, tensors::encode(name, data).encode_to_vec())?))
}

fn supported((model, summary): (Model, Summary)) -> Result<Model> {
    match &summary.unsupported[..] {
        [] => Ok(model),
        lines => bail!("the model needs what is unsupported:\n  {}", lines.join("\n  ")),
    }
}

/// Works on a file, which any error then names.
fn about<T>(path: &Path, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    work(path).map_err(|error| Error::of(error.kind(), format_args!("{}: {error}", path.display())))
}
