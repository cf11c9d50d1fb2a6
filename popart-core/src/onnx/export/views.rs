//! Following matrices of weights through a file's transposes and subgraphs, to the nodes that read them.

use prost::Message;
use rustc_hash::FxHashMap;

use crate::onnx::{file, proto};
use crate::passes::Use;
use crate::types::Result;

/// A value that is one of the weights, by its number, or its transpose.
#[derive(Clone, Copy)]
pub struct View {
    pub weight: usize,
    pub is_transposed: bool,
}

/// The views that a graph can read, by name.
#[derive(Clone)]
pub struct Views(FxHashMap<String, View>);

/// A product or a look-up that can run on a weight's codes.
pub struct Reader {
    /// The weight's position among the node's inputs.
    pub position: usize,
    pub weight: usize,
    pub usage: Use,
}

impl Views {
    /// The weights of these names, numbered in order.
    pub fn of<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        Self(names.enumerate().map(|(weight, name)| (name.into(), View { weight, is_transposed: false })).collect())
    }

    pub fn get(&self, name: &str) -> Option<View> {
        self.0.get(name).copied()
    }

    /// The view that a node gives, if it only passes a weight on.
    pub fn through(&self, node: &proto::Node) -> Option<View> {
        let ([input], [_]) = (&node.input[..], &node.output[..]) else { return None };
        let turns = match standard_op(node)? {
            "Identity" => false,
            "Transpose" => attribute(node, "perm").is_none_or(|order| order.ints != [0, 1]),
            _ => return None,
        };
        self.get(input).map(|view| View { is_transposed: view.is_transposed != turns, ..view })
    }

    /// How a node reads a weight, if that is as its right operand or its table.
    pub fn reader(&self, node: &proto::Node) -> Option<Reader> {
        let int = |name| attribute(node, name).and_then(|it| it.int).unwrap_or(0);
        let is_one = |name| attribute(node, name).is_none_or(|it| it.float == Some(1.0));
        let (position, usage) = match standard_op(node).filter(|_| node.input.len() > 1 && node.output.len() == 1)? {
            "MatMul" => (1, Use::Product(0)),
            "Gemm" if int("transA") == 0 && is_one("alpha") && is_one("beta") => {
                (1, Use::Product(0).transposed(int("transB") != 0))
            }
            "Gather" if matches!(int("axis"), 0 | -2) => (0, Use::LookUp(1)),
            _ => return None,
        };
        let View { weight, is_transposed } = self.get(&node.input[position])?;
        Some(Reader { position, weight, usage: usage.transposed(is_transposed) })
    }

    /// Visits each subgraph of a graph and then that graph, with the views that it can read. Changes are kept.
    pub fn walk(
        mut self,
        graph: &mut proto::Graph,
        visit: &mut dyn FnMut(&mut proto::Graph, &Self) -> Result<()>,
    ) -> Result<()> {
        for node in &graph.node {
            self.0.extend(self.through(node).map(|view| (node.output[0].clone(), view)));
        }
        for encoded in graph.node.iter_mut().flat_map(|node| &mut node.attribute).filter_map(|it| it.graph.as_mut()) {
            let (mut inner, mut visible): (proto::Graph, _) = (file::decode(encoded.clone(), "a graph")?, self.clone());
            defined_names(&inner).for_each(|name| _ = visible.0.remove(name));
            visible.walk(&mut inner, visit)?;
            *encoded = inner.encode_to_vec().into();
        }
        visit(graph, &self)
    }
}

/// The names that a graph itself defines.
pub fn defined_names(graph: &proto::Graph) -> impl Iterator<Item = &String> {
    let stored = graph.initializer.iter().chain(graph.sparse_initializer.iter().map(|it| &it.values));
    let given = graph.input.iter().map(|input| &input.name).chain(stored.map(|tensor| &tensor.fields.name));
    given.chain(graph.node.iter().flat_map(|node| &node.output))
}

/// A graph's initializers and the values of its `Constant`s, by name.
pub fn stored_tensors(graph: &proto::Graph) -> FxHashMap<&str, &proto::Tensor> {
    let constants = graph.node.iter().filter(|node| standard_op(node) == Some("Constant"));
    let constants =
        constants.filter_map(|it| Some((&**it.output.first()?, attribute(it, "value")?.tensor.as_deref()?)));
    graph.initializer.iter().map(|tensor| (&*tensor.fields.name, tensor)).chain(constants).collect()
}

/// A node's op, if that is of the default domain.
fn standard_op(node: &proto::Node) -> Option<&str> {
    matches!(&*node.domain, "" | "ai.onnx").then_some(&node.op_type)
}

fn attribute<'a>(node: &'a proto::Node, name: &str) -> Option<&'a proto::Attribute> {
    node.attribute.iter().find(|attribute| attribute.name == name)
}
