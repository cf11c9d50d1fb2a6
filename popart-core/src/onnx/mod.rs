//! Reading and writing ONNX files.

mod annotations;
mod attributes;
mod data_types;
mod export;
mod file;
mod import;
mod operators;
mod proto;
mod tensors;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

pub use operators::supported_ops;
use prost::Message;

use crate::ir::{Model, Parameter};
use crate::types::{Result, TensorData, TensorInfo, bail, ensure};

const MODEL: &str = "an ONNX model";
const TENSOR: &str = "a TensorProto";

/// Loads a model from a file, with any external data that lie beside it.
///
/// Its float initializers become weights, under their own names. One error lists all that is unsupported.
pub fn load(path: impl AsRef<Path>) -> Result<Model> {
    Ok(load_and_inspect(path.as_ref())?.0)
}

/// What [`load`] and [`inspect`] give, from one reading.
pub fn load_and_inspect(path: &Path) -> Result<(Model, Summary)> {
    about(path, |path| supported(read(path)?))
}

/// As [`load`], from a file's content.
pub fn from_bytes(bytes: &[u8]) -> Result<Model> {
    Ok(supported(import::import(&file::decode(bytes, MODEL)?, None)?)?.0)
}

/// Describes a file, even one that needs what is unsupported.
pub fn inspect(path: impl AsRef<Path>) -> Result<Summary> {
    about(path.as_ref(), |path| Ok(read(path)?.1))
}

fn read(path: &Path) -> Result<(Model, Summary)> {
    if path.is_dir() {
        let files = [path.into(), path.join("onnx")].into_iter().flat_map(std::fs::read_dir).flatten().flatten();
        let found =
            files.map(|entry| entry.path()).filter(|file| file.extension().is_some_and(|it| it == "onnx")).min();
        let hint = found.map_or_else(String::new, |file| format!(", such as {}", file.display()));
        bail!("it is a folder; give the model's .onnx file{hint}");
    }
    import::import(&file::read(path, MODEL)?, path.parent())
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
    /// The initializers and `Constant` nodes that become weights or buffers.
    pub weights: Vec<Weight>,
    /// The files beside it that hold its external data.
    pub data_files: BTreeSet<PathBuf>,
    /// How many IPUs its nodes are placed on, which is at least 1.
    pub ipus: usize,
    /// A line for each op, attribute or type that keeps it from loading.
    pub unsupported: Vec<String>,
}

/// An initializer or a `Constant` node that becomes a weight or a buffer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Weight {
    /// Its name, which it keeps in a session.
    pub name: String,
    /// Its type and shape.
    pub info: TensorInfo,
    /// Whether training updates it unless told otherwise. It leaves masks, other fixed tables and running statistics alone.
    pub is_trained: bool,
    /// The first node of the main graph that reads it, as errors cite that. It tells where a weight belongs that an
    /// exporter has only numbered.
    pub reader: Option<String>,
}

/// Reads a `TensorProto` file.
pub fn read_tensor(path: &Path) -> Result<TensorData> {
    about(path, |path| {
        let tensor: proto::Tensor = file::read(path, TENSOR)?;
        ensure!(tensor.fields.data_type != 0, "it is not {TENSOR}: it has no element type");
        tensors::decode(&tensor, path.parent())
    })
}

/// The content of a `TensorProto` file.
pub fn encode_tensor(name: &str, data: &TensorData) -> Vec<u8> {
    tensors::encode(name, data).encode_to_vec()
}

fn supported((model, summary): (Model, Summary)) -> Result<(Model, Summary)> {
    match &summary.unsupported[..] {
        [] => Ok((model, summary)),
        lines => bail!("the model needs what is unsupported:\n  {}", lines.join("\n  ")),
    }
}

/// Works on a file, which any error then names.
fn about<T>(path: &Path, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    work(path).map_err(|error| error.reworded(|error| format!("{}: {error}", path.display())))
}
