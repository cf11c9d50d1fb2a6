//! The names, opsets and function arguments that a graph's nodes can refer to.

use rustc_hash::FxHashMap;

use crate::onnx::body::Slot;
use crate::onnx::proto;
use crate::types::{Error, Result, ensure};

/// An attribute under the name that a node gives it, and the scope in which it was written.
pub type Resolved<'s> = (&'s str, &'s proto::Attribute, &'s Scope<'s>);

/// What a graph's nodes can refer to.
pub struct Scope<'s> {
    /// An input of a function that its call leaves out has no slot.
    pub names: FxHashMap<&'s str, Option<Slot>>,
    pub outer: Option<&'s Scope<'s>>,
    pub opsets: &'s [proto::Opset],
    /// The attributes of the enclosing function.
    pub arguments: &'s [Resolved<'s>],
    pub depth: usize,
}

impl<'s> Scope<'s> {
    pub fn main(opsets: &'s [proto::Opset]) -> Self {
        Self { names: FxHashMap::default(), outer: None, opsets, arguments: &[], depth: 0 }
    }

    pub fn inner(&'s self) -> Self {
        Self { names: FxHashMap::default(), outer: Some(self), depth: self.depth + 1, ..*self }
    }

    pub fn define(&mut self, name: &'s str, slot: Option<Slot>) -> Result<()> {
        ensure!(self.names.insert(name, slot).is_none(), "the name '{name}' is defined twice");
        Ok(())
    }

    pub fn find(&self, name: &str) -> Result<Option<Slot>> {
        let found = std::iter::successors(Some(self), |scope| scope.outer).find_map(|scope| scope.names.get(name));
        found.copied().ok_or_else(|| Error::new(format!("'{name}' is used, but nothing defines it")))
    }
}
