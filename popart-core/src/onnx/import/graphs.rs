//! Checking a file's graphs and resolving their names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::block::{Slot, Step};
use super::dataflow::Dataflow;
use super::problems::Problems;
use super::weights::Initializer;
use super::{Block, Role, order, parameter};
use crate::ir::{MAX_DEPTH, OperatorIdentifier, Parameter, Schema};
use crate::onnx::data_types::from_code;
use crate::onnx::{proto, tensors};
use crate::types::{Error, Result, bail, ensure};

/// The most nodes that inlining functions may make.
const MAX_INLINED: usize = 1_000_000;

/// The domain, name and overload of a function.
pub type FunctionKey<'a> = (&'a str, &'a str, &'a str);

/// What is gathered from all the graphs of a file.
#[derive(Default)]
pub struct Importer<'a> {
    pub folder: Option<&'a Path>,
    pub functions: FxHashMap<FunctionKey<'a>, &'a proto::Function>,
    /// For each slot, what it is to the nodes that read it, if any do.
    pub roles: Vec<Option<Role>>,
    pub initializers: Vec<Initializer>,
    pub dataflow: Dataflow,
    pub data_files: BTreeSet<PathBuf>,
    /// The highest IPU that a node is placed on.
    pub last_ipu: u16,
    pub problems: Problems,
    pub op_counts: BTreeMap<String, usize>,
    pub custom_ops: FxHashMap<OperatorIdentifier, Result<&'static Schema>>,
    /// The functions that are being inlined, and how many nodes inlining has made.
    pub calls: Vec<&'a proto::Function>,
    inlined: usize,
    /// Every read of a slot by the nodes that are being imported, their subgraphs included.
    reads: Vec<Slot>,
}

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

    fn find(&self, name: &str) -> Result<Option<Slot>> {
        let found = std::iter::successors(Some(self), |scope| scope.outer).find_map(|scope| scope.names.get(name));
        found.copied().ok_or_else(|| Error::new(format!("'{name}' is used, but nothing defines it")))
    }
}

impl Importer<'_> {
    /// Imports a graph, and leaves its names in `scope`.
    pub fn graph<'s>(&mut self, graph: &'s proto::Graph, scope: &mut Scope<'s>) -> Result<Block> {
        let inputs = graph.input.iter().map(|input| self.define(&input.name, scope)).collect::<Result<Vec<_>>>()?;
        let mut defaults: FxHashMap<_, _> = graph.input.iter().map(|input| &input.name).zip(&inputs).collect();
        let dense = graph.initializer.iter().map(|tensor| (tensor, None));
        for (tensor, sparse) in dense.chain(graph.sparse_initializer.iter().map(|it| (&it.values, Some(it)))) {
            let name = &tensor.fields.name;
            let slot = defaults.remove(name).map_or_else(|| self.define(name, scope), |slot| Ok(*slot))?;
            if let Err(error) = from_code(tensor.fields.data_type.into()) {
                self.problems.add(error, format_args!("initializer '{name}'"));
                continue;
            }
            let data = match sparse {
                Some(sparse) => tensors::decode_sparse(sparse, self.folder),
                None => tensors::decode(tensor, self.folder),
            };
            let data = data.map_err(|error| error.context(format_args!("initializer '{name}'")))?;
            self.note_data_file(tensor);
            let class = tensors::Class::noted(tensor);
            self.initializers.push(Initializer { slot, name: name.clone(), data, class, is_node: false });
        }
        let block = self.body(&graph.node, graph.output.iter().map(|output| output.name.as_str()), scope)?;
        Ok(Block { inputs, ..block })
    }

    /// Imports the graph of an attribute.
    pub fn subgraph(&mut self, encoded: &prost::bytes::Bytes, outer: &Scope<'_>, depth: usize) -> Result<Arc<Block>> {
        let graph: proto::Graph = crate::onnx::file::decode(encoded.clone(), "a graph")?;
        let block = self.graph(&graph, &mut Scope { depth, ..outer.inner() })?;
        let declared = |values: &[proto::ValueInfo]| {
            let unknown = |_| Parameter::new("", None, None, false);
            values.iter().map(|value| parameter(value, false).unwrap_or_else(unknown)).collect()
        };
        Ok(Arc::new(Block {
            declared_inputs: declared(&graph.input),
            declared_outputs: declared(&graph.output),
            ..block
        }))
    }

    pub fn note_data_file(&mut self, tensor: &proto::Tensor) {
        self.data_files.extend(self.folder.zip(tensors::location(tensor)).map(|(folder, name)| folder.join(name)));
    }

    /// Imports the nodes of a graph or a function, whose inputs are in `scope` already.
    pub fn body<'s>(
        &mut self,
        nodes: &'s [proto::Node],
        outputs: impl Iterator<Item = &'s str>,
        scope: &mut Scope<'s>,
    ) -> Result<Block> {
        ensure!(scope.depth <= MAX_DEPTH, "subgraphs and functions are nested more than {MAX_DEPTH} deep");
        self.inlined += if self.calls.is_empty() { 0 } else { nodes.len() };
        ensure!(self.inlined <= MAX_INLINED, "the file's functions expand to more than {MAX_INLINED} nodes");
        let (first, mut producers) = (self.roles.len(), Vec::new());
        for (position, node) in nodes.iter().enumerate() {
            for name in node.output.iter().filter(|name| !name.is_empty()) {
                self.define(name, scope)?;
                producers.push(position);
            }
        }
        let (mut steps, mut needs) = (Vec::new(), Vec::new());
        for node in nodes {
            let start = self.reads.len();
            let step = self.node(node, scope);
            steps.push(step.map_err(|error| error.at(&super::nodes::origin(node, "")))?);
            let producer = |slot: &Slot| producers.get(slot.checked_sub(first)?).copied();
            needs.push(self.reads[start..].iter().filter_map(producer).collect());
        }
        let order = order::sort(&needs).map_err(|position| {
            Error::new("the graph has a cycle through it").at(&super::nodes::origin(&nodes[position], ""))
        })?;
        let steps: Vec<Step> = order.into_iter().filter_map(|position| steps[position].take()).collect();
        let output = |name| match self.read(name, Role::Weight, scope)? {
            Some(slot) => Ok(slot),
            None => bail!("the output '{name}' has no value"),
        };
        Ok(Block { steps, outputs: outputs.map(output).collect::<Result<_>>()?, ..Block::default() })
    }

    /// The slot of a node's input, unless that is left out.
    pub fn read(&mut self, name: &str, role: Role, scope: &Scope<'_>) -> Result<Option<Slot>> {
        let slot = if name.is_empty() { None } else { scope.find(name)? };
        if let Some(slot) = slot {
            self.roles[slot] = self.roles[slot].max(Some(role));
            self.reads.push(slot);
        }
        Ok(slot)
    }

    fn define<'s>(&mut self, name: &'s str, scope: &mut Scope<'s>) -> Result<Slot> {
        ensure!(!name.is_empty(), "an input or an initializer has no name");
        self.roles.push(None);
        scope.define(name, Some(self.roles.len() - 1)).map(|()| self.roles.len() - 1)
    }
}
