//! Editing a graph's inputs and outputs by name. Only the lists change: a tensor stays in its graph.

use super::{Graph, Port};
use crate::types::{Error, Result, TensorInfo, ensure};

impl Graph {
    /// Adds a tensor of this name as the last input.
    pub fn add_input(&mut self, name: &str, info: TensorInfo) -> Result<()> {
        self.add_input_at(self.inputs.len(), name, info, false)
    }

    /// Adds a tensor of this name as input `index`, in place of the one there if `overwrite`, and otherwise before it.
    pub fn add_input_at(&mut self, index: usize, name: &str, info: TensorInfo, overwrite: bool) -> Result<()> {
        info.check()?;
        ensure!(!self.names.contains_key(name), "{} has a tensor '{name}' already", self.graph_string());
        self.side("input").check_place(index)?;
        let tensor = self.add_tensor(info);
        self.add_name(name.into(), tensor)?;
        place(&mut self.inputs, index, Port { name: name.into(), tensor }, overwrite);
        Ok(())
    }

    /// The inputs' names, in order.
    pub fn input_ids(&self) -> Vec<&str> {
        self.inputs.iter().map(|port| &*port.name).collect()
    }

    /// The name of input `index`.
    pub fn input_id(&self, index: usize) -> Result<&str> {
        self.side("input").name(index)
    }

    /// The position of the input of this name.
    pub fn input_index(&self, name: &str) -> Result<usize> {
        self.side("input").index(name)
    }

    /// Whether an input has this name.
    pub fn has_input_id(&self, name: &str) -> bool {
        self.input_index(name).is_ok()
    }

    /// Takes the input of this name off the list.
    pub fn remove_input(&mut self, name: &str) -> Result<()> {
        self.remove_input_at(self.input_index(name)?)
    }

    /// Takes input `index` off the list.
    pub fn remove_input_at(&mut self, index: usize) -> Result<()> {
        self.input_id(index)?;
        self.inputs.remove(index);
        Ok(())
    }

    /// Makes the tensor of this name the last output.
    pub fn mark_as_output(&mut self, name: &str) -> Result<()> {
        self.mark_as_output_at(self.outputs.len(), name, false)
    }

    /// Makes the tensor of this name output `index`, in place of the one there if `overwrite`, and otherwise before it.
    pub fn mark_as_output_at(&mut self, index: usize, name: &str, overwrite: bool) -> Result<()> {
        let port = Port { name: name.into(), tensor: self.find(name)? };
        self.side("output").check_place(index)?;
        place(&mut self.outputs, index, port, overwrite);
        Ok(())
    }

    /// The outputs' names, in order.
    pub fn output_ids(&self) -> Vec<&str> {
        self.outputs.iter().map(|port| &*port.name).collect()
    }

    /// The name of output `index`.
    pub fn output_id(&self, index: usize) -> Result<&str> {
        self.side("output").name(index)
    }

    /// The position of the first output of this name.
    pub fn output_index(&self, name: &str) -> Result<usize> {
        self.side("output").index(name)
    }

    /// Whether an output has this name.
    pub fn has_output_id(&self, name: &str) -> bool {
        self.output_index(name).is_ok()
    }

    /// Takes the first output of this name off the list.
    pub fn remove_output(&mut self, name: &str) -> Result<()> {
        self.remove_output_at(self.output_index(name)?)
    }

    /// Takes output `index` off the list.
    pub fn remove_output_at(&mut self, index: usize) -> Result<()> {
        self.output_id(index)?;
        self.outputs.remove(index);
        Ok(())
    }

    fn side(&self, noun: &'static str) -> Side<'_> {
        Side { graph: self, noun, ports: if noun == "input" { &self.inputs } else { &self.outputs } }
    }
}

/// The inputs or the outputs of a graph.
struct Side<'a> {
    graph: &'a Graph,
    noun: &'static str,
    ports: &'a [Port],
}

impl<'a> Side<'a> {
    fn name(&self, index: usize) -> Result<&'a str> {
        self.ports.get(index).map(|port| &*port.name).ok_or_else(|| self.out_of_range(index))
    }

    fn index(&self, name: &str) -> Result<usize> {
        let missing = || Error::new(format!("{} has no {} '{name}'", self.graph.graph_string(), self.noun));
        self.ports.iter().position(|port| *port.name == *name).ok_or_else(missing)
    }

    fn check_place(&self, index: usize) -> Result<()> {
        if index <= self.ports.len() { Ok(()) } else { Err(self.out_of_range(index)) }
    }

    fn out_of_range(&self, index: usize) -> Error {
        let Self { graph, noun, ports } = self;
        Error::new(format!("{noun} index {index} is out of range: {} has {}", graph.graph_string(), ports.len()))
    }
}

fn place(ports: &mut Vec<Port>, index: usize, port: Port, overwrite: bool) {
    match ports.get_mut(index) {
        Some(old) if overwrite => *old = port,
        _ => ports.insert(index, port),
    }
}
