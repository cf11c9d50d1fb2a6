//! Finding how a graph of primitives uses its matrices of weights, which decides whether and how they are quantised.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Control, Graph, Kind, Node, Quantization, QuantizedWeight, TensorId};
use crate::primitives::Primitive;
use crate::types::TensorInfo;

/// A product with this many outputs is taken to score a vocabulary. Those of hidden layers are narrower.
const VOCABULARY: usize = 30_000;

/// One use of a matrix.
#[derive(Clone, Copy, Debug)]
pub enum Use {
    /// As the right operand of a product that sums over this axis.
    Product(usize),
    /// As a table whose rows lie along this axis.
    LookUp(usize),
    /// Any other.
    Other,
}

impl Use {
    /// The axis that blocks must lie along, for it to run on the codes.
    pub fn axis(self) -> Option<usize> {
        if let Self::Product(axis) | Self::LookUp(axis) = self { Some(axis) } else { None }
    }

    /// The same use, of the matrix whose transpose it may be a use of.
    pub fn transposed(self, is_transposed: bool) -> Self {
        match self {
            Self::Product(axis) if is_transposed => Self::Product(1 - axis),
            Self::LookUp(axis) if is_transposed => Self::LookUp(1 - axis),
            _ => self,
        }
    }
}

/// All that reads a matrix, directly or through transposes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Uses {
    /// That of the first product or look-up.
    pub axis: Option<usize>,
    /// Whether it is given a new value.
    pub is_assigned: bool,
    is_multiplied: bool,
    /// Whether another op reads it, or a product or a look-up along the other axis.
    needs_floats: bool,
}

impl Uses {
    /// Notes a use.
    pub fn add(&mut self, usage: Use) {
        self.axis = self.axis.or(usage.axis());
        self.is_multiplied |= matches!(usage, Use::Product(_));
        self.needs_floats |= usage.axis().is_none() || usage.axis() != self.axis;
    }

    /// How the matrix is held when a whole model is quantised, unless it wouldn't gain.
    pub fn layout(&self, name: &str, info: &TensorInfo, quantization: Quantization) -> Option<QuantizedWeight> {
        let axis = self.axis.filter(|_| !self.needs_floats && !self.is_assigned)?;
        let mut weight = QuantizedWeight { name: name.into(), info: info.clone(), axis, quantization };
        // Errors in a language model's output layer go straight into its choice of token. llama.cpp keeps that wider too.
        if self.is_multiplied && weight.lines() >= VOCABULARY {
            weight.quantization.bits = 8;
        }
        // A shorter line would be mostly padding.
        (weight.depth() >= quantization.block_size).then_some(weight)
    }
}

/// A tensor whose last two axes are a variable's, and whose others have length 1.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct View<'a> {
    variable: &'a str,
    is_transposed: bool,
}

/// The uses of each variable that is a matrix, by its name.
pub fn weight_uses(graph: &Graph) -> FxHashMap<&str, Uses> {
    let matrices = graph.variables().filter(|(it, _)| it.info.rank() == 2);
    let views = matrices.map(|(it, tensor)| (tensor, View { variable: &it.name, is_transposed: false })).collect();
    let mut survey = Survey::default();
    survey.graph(graph, views);
    survey.uses
}

#[derive(Default)]
struct Survey<'a> {
    uses: FxHashMap<&'a str, Uses>,
    /// Each subgraph and the views that it was given, so that calls within calls don't multiply the work.
    seen: FxHashSet<(*const Graph, Vec<(TensorId, View<'a>)>)>,
}

impl<'a> Survey<'a> {
    fn graph(&mut self, graph: &'a Graph, mut views: FxHashMap<TensorId, View<'a>>) {
        for node in &graph.nodes {
            let read = node.inputs.iter().enumerate().filter_map(|(at, input)| Some((at, *views.get(input)?)));
            let read: Vec<_> = read.collect();
            match &node.kind {
                Kind::Assign(variable) => self.of(&variable.name).is_assigned = true,
                Kind::Control(control) => {
                    self.control(control, &read);
                    continue;
                }
                _ => {}
            }
            for (position, view) in read {
                match transposes(graph, node) {
                    Some(turns) => {
                        _ = views.insert(node.outputs[0], View { is_transposed: view.is_transposed != turns, ..view })
                    }
                    None => self.of(view.variable).add(use_by(graph, node, position).transposed(view.is_transposed)),
                }
            }
        }
        graph
            .outputs
            .iter()
            .filter_map(|port| views.get(&port.tensor))
            .for_each(|view| self.of(view.variable).add(Use::Other));
    }

    fn control(&mut self, control: &'a Control, read: &[(usize, View<'a>)]) {
        for graph in control.graphs().iter().filter(|_| !read.is_empty()) {
            let views = read
                .iter()
                .filter_map(|&(at, view)| Some((graph.inputs[at.checked_sub(control.own_inputs())?].tensor, view)));
            if self.seen.insert((Arc::as_ptr(graph), views.clone().collect())) {
                self.graph(graph, views.collect());
            }
        }
    }

    fn of(&mut self, variable: &'a str) -> &mut Uses {
        self.uses.entry(variable).or_default()
    }
}

/// If a node gives another view of the matrix that it reads, whether it exchanges the axes.
fn transposes(graph: &Graph, node: &Node) -> Option<bool> {
    let matrix = |tensor: TensorId| graph.info(tensor).shape().last_chunk::<2>();
    match &node.kind {
        Kind::Primitive(Primitive::Reshape(_)) if matrix(node.inputs[0]) == matrix(node.outputs[0]) => Some(false),
        Kind::Primitive(Primitive::Transpose(order)) => {
            let &[rows, columns] = order.last_chunk()?;
            (rows.min(columns) == order.len() - 2).then_some(rows > columns)
        }
        _ => None,
    }
}

/// How a node uses the matrix at this position among its inputs.
fn use_by(graph: &Graph, node: &Node, position: usize) -> Use {
    let takes_whole_rows = || graph.info(node.inputs[1]).shape().last() == Some(&1);
    match (&node.kind, position) {
        (Kind::Primitive(Primitive::MatMul), 1) => Use::Product(0),
        (Kind::Primitive(Primitive::Gather { .. }), 0) if takes_whole_rows() => Use::LookUp(1),
        _ => Use::Other,
    }
}
