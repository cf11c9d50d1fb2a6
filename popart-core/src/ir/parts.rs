//! The small parts of a graph: its name, its ports, its guards and its metadata.

use std::fmt;
use std::sync::Arc;

use super::TensorId;
use crate::types::TensorData;

/// A graph's name. The main graph's is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GraphId(Arc<str>);

impl GraphId {
    /// The id with this text.
    pub fn new(name: &str) -> Self {
        Self(name.into())
    }

    /// The text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for GraphId {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl From<&Self> for GraphId {
    fn from(id: &Self) -> Self {
        id.clone()
    }
}

impl fmt::Display for GraphId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An input or an output of a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// What callers know it by.
    pub name: Arc<str>,
    /// Its tensor.
    pub tensor: TensorId,
}

/// What a model's file says about it, which an export says again byte for byte.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    /// Its description.
    pub description: Vec<u8>,
    /// Its namespace, such as `com.example`.
    pub domain: Vec<u8>,
    /// Its version.
    pub version: i64,
    /// Any other keys and values.
    pub properties: Vec<[Vec<u8>; 2]>,
}

/// A value that a trace relied on.
#[derive(Clone, Debug, PartialEq)]
pub struct Guard {
    /// The tensor, in the main graph.
    pub tensor: TensorId,
    /// What it held.
    pub expected: TensorData,
}
