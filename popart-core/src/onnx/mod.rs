//! Reading and writing ONNX files.

mod annotations;
mod attributes;
mod body;
mod data_files;
mod data_types;
mod export;
mod file;
mod folding;
mod halves;
mod import;
mod operators;
mod proto;
mod summary;
mod tensors;
mod toposort;
mod values;

use std::path::Path;

pub use data_files::{encode_value, read_tensor, read_value};
pub use export::QuantizedFile;
pub(crate) use export::to_bytes;
use export::{Loaded, Original};
use file::{MODEL, about};
pub use halves::load_in_f16;
pub use operators::supported_ops;
pub use summary::{Summary, Weight};

use crate::ir::Quantization;
use crate::trace::Model;
use crate::types::{Result, bail};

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
    Ok(supported(import(file::decode(bytes, MODEL)?, None)?)?.0)
}

/// Describes a file, even one that needs what is unsupported.
pub fn inspect(path: impl AsRef<Path>) -> Result<Summary> {
    about(path.as_ref(), |path| Ok(read(path)?.1))
}

/// Reads a file, and quantises the weights that a session's option `quantization` would.
pub fn quantize(path: &Path, quantization: Quantization) -> Result<QuantizedFile> {
    quantization.check()?;
    about(path, |path| {
        let mut file = read_message(path)?;
        Original::read_tensors(&mut file, path.parent());
        let (_, summary) = supported(import::import(&file, path.parent())?)?;
        QuantizedFile::new(file, summary, quantization)
    })
}

fn read(path: &Path) -> Result<(Model, Summary)> {
    import(read_message(path)?, path.parent())
}

fn read_message(path: &Path) -> Result<proto::Model> {
    if path.is_dir() {
        let files = [path.into(), path.join("onnx")].into_iter().flat_map(std::fs::read_dir).flatten().flatten();
        let found =
            files.map(|entry| entry.path()).filter(|file| file.extension().is_some_and(|it| it == "onnx")).min();
        let hint = found.map_or_else(String::new, |file| format!(", such as {}", file.display()));
        bail!("it is a folder; give the model's .onnx file{hint}");
    }
    file::read(path, MODEL)
}

/// The model keeps what an export needs of its file.
fn import(mut file: proto::Model, folder: Option<&Path>) -> Result<(Model, Summary)> {
    Original::read_tensors(&mut file, folder);
    let (model, summary) = import::import(&file, folder)?;
    let loaded = Loaded { original: Original::new(file, &summary), weights: summary.weights.clone() };
    Ok((model.with_source(loaded), summary))
}

/// The name of the node that first reads each weight of a model, if that is a loaded file.
pub(crate) fn readers(model: &Model) -> impl Iterator<Item = (&str, &str)> {
    let weights = model.source::<Loaded>().into_iter().flat_map(|loaded| &loaded.weights);
    weights.filter_map(|weight| Some((&*weight.name, weight.reader_name()?)))
}

fn supported((model, summary): (Model, Summary)) -> Result<(Model, Summary)> {
    match &summary.unsupported[..] {
        [] => Ok((model, summary)),
        lines => bail!("the model needs what is unsupported:\n  {}", lines.join("\n  ")),
    }
}
