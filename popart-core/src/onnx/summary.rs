//! The description of a file that `inspect` gives.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::trace::TensorSpec;
use crate::types::TensorInfo;

/// What an ONNX file holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// The program that wrote it.
    pub producer: String,
    /// The version of each domain.
    pub opsets: BTreeMap<String, i64>,
    /// Its inputs. Those that have an initializer are optional.
    pub inputs: Vec<TensorSpec>,
    /// Its outputs, as it declares them.
    pub outputs: Vec<TensorSpec>,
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

impl Weight {
    /// That node's own name, if it has one.
    pub(super) fn reader_name(&self) -> Option<&str> {
        self.reader.as_ref()?.strip_prefix("node '")?.strip_suffix('\'')
    }
}
