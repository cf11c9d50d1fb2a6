//! Weights in safetensors files.

mod atomic;
mod format;
mod shards;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use atomic::StagedFile;
pub(crate) use atomic::keep_from_nan;
pub(super) use format::{read, write};

use super::fit::{Supply, converted};
use super::quantized::{parts, weights_of};
use super::{Arrays, Session};
use crate::ir::Variable;
use crate::training::{matches, names};
use crate::types::{DataType, Result, ensure, lock};

/// Weights on disk, and how their names become a model's. A plain path converts into one.
///
/// A pattern is a whole name, in which `*` stands for any text.
#[derive(Clone)]
#[must_use]
pub struct WeightFile {
    path: PathBuf,
    renames: Vec<Arc<Rename>>,
    ignored: Vec<String>,
    optional: Vec<String>,
}

type Rename = dyn Fn(&str) -> String + Send + Sync;

impl WeightFile {
    /// A safetensors file, a checkpoint, the JSON index of some shards, or a folder that has `model.safetensors` or
    /// `model.safetensors.index.json`.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self { path: path.as_ref().into(), renames: Vec::new(), ignored: Vec::new(), optional: Vec::new() }
    }

    /// Takes `prefix` off the names that have it.
    pub fn strip_prefix(self, prefix: &str) -> Self {
        let prefix = prefix.to_owned();
        self.rename(move |name| name.strip_prefix(&prefix).unwrap_or(name).into())
    }

    /// Maps every name, after the changes that were asked for earlier.
    pub fn rename(mut self, rename: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        self.renames.push(Arc::new(rename));
        self
    }

    /// Skips the arrays whose name matches `pattern`, in the file or after the changes.
    pub fn ignore(mut self, pattern: &str) -> Self {
        self.ignored.push(pattern.into());
        self
    }

    /// Lets the model's weights that match `pattern` be missing, and keep their values.
    pub fn allow_missing(mut self, pattern: &str) -> Self {
        self.optional.push(pattern.into());
        self
    }

    /// The arrays under their new names, in the types that the file has. A checkpoint gives its weights and buffers.
    pub fn read(&self) -> Result<Arrays> {
        self.read_for(&[])
    }

    /// Quantises each of these variables' weights as it is read, so that the floats are never all in memory.
    fn read_for(&self, variables: &[Arc<Variable>]) -> Result<Arrays> {
        let (quantized, mut arrays, mut taken) = (weights_of(variables), Arrays::new(), BTreeSet::new());
        shards::read(&self.path, &|name| self.new_name(name).is_some(), &mut |name, data| {
            let Some(new) = self.new_name(&name) else { return Ok(()) };
            ensure!(taken.insert(new.clone()), "'{name}' and another array both become '{new}'");
            let weight =
                quantized.get(&*new).filter(|it| data.data_type().is_float() && it.info.shape() == data.shape());
            match weight.map(|weight| parts(weight, &converted(data.clone(), DataType::F32)?)) {
                Some(Ok(parts)) => arrays.extend(parts),
                // What is wrong with it is listed later, with all the other faults.
                _ => _ = arrays.insert(new, data),
            }
            Ok(())
        })?;
        Ok(arrays)
    }

    fn new_name(&self, name: &str) -> Option<String> {
        let new = self.renames.iter().fold(name.to_owned(), |name, rename| rename(&name));
        let is_ignored = self.ignored.iter().any(|pattern| matches(pattern, name) || matches(pattern, &new));
        (!is_ignored && !name.starts_with(names::RESERVED)).then_some(new)
    }
}

impl<P: AsRef<Path>> From<P> for WeightFile {
    fn from(path: P) -> Self {
        Self::new(path)
    }
}

impl fmt::Debug for WeightFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeightFile").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Arrays {
    /// Writes a safetensors file, which [`WeightFile::read`] reads. If that fails, the path keeps what it had. Arrays
    /// that hold NaN don't replace a file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        // Hugging Face's libraries refuse a file that names no framework.
        write(path.as_ref(), self, ("format", "pt"))
    }
}

impl Session {
    /// Writes every weight and buffer to a safetensors file, as [`Arrays::save`] does. A quantised weight is written as
    /// its codes and scales.
    pub fn save_weights(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.stored_weights()?.save(path)
    }

    /// Replaces every weight and buffer from a path or a [`WeightFile`]. Floats are converted to the model's types,
    /// and one that is too large for its type is an error.
    ///
    /// One error lists all that is missing, unexpected or misshapen, and then nothing is written. Where the shapes depend
    /// on the inputs, the first run makes that check.
    pub fn load_weights(&mut self, file: impl Into<WeightFile>) -> Result<()> {
        let file = file.into();
        self.discover_declarations()?;
        let variables = lock(&self.shared.catalogue).variables.clone();
        self.install(
            file.read_for(&variables)?,
            Supply { file: Some(file.path), optional: file.optional, ..Supply::partial() },
        )
    }
}
