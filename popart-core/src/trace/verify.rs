//! The verifier. In a graph that it accepts:
//!
//! - each tensor is an input or the output of one node, and is defined before it is read or returned;
//! - each node's outputs have the types and shapes that its shape rule gives;
//! - only the main graph reads and assigns variables, each declared once;
//! - subgraphs take and give what the nodes that run them do.

use rustc_hash::FxHashSet;

use super::infer::infer;
use crate::ir::{Graph, Ir, Kind, Node};
use crate::types::{Result, ensure};

impl Ir {
    /// Checks that every graph is well formed and that every type follows from the shape rules.
    pub fn verify(&self) -> Result<()> {
        [self.main_graph()].into_iter().chain(&self.created).try_for_each(verify)
    }
}

/// Checks a graph and those under it.
pub fn verify(graph: &Graph) -> Result<()> {
    verify_one(graph, true)?;
    graph.subgraphs().into_iter().try_for_each(|subgraph| verify_one(subgraph, false))
}

fn verify_one(graph: &Graph, is_main: bool) -> Result<()> {
    let mut defined = vec![false; graph.tensor_count()];
    graph.inputs.iter().for_each(|port| defined[port.tensor.index()] = true);
    let mut variables = FxHashSet::default();
    for node in &graph.nodes {
        let mut check = || {
            ensure!(node.inputs.iter().all(|tensor| defined[tensor.index()]), "reads a tensor that nothing defines");
            ensure!(!node.outputs.iter().any(|tensor| defined[tensor.index()]), "defines a tensor a second time");
            match &node.kind {
                Kind::Variable(it) => ensure!(is_main && variables.insert(&it.name), "'{}' is out of place", it.name),
                Kind::Assign(it) => ensure!(variables.contains(&it.name), "'{}' isn't declared", it.name),
                _ => {}
            }
            verify_types(graph, node)
        };
        check().map_err(|error| error.at(&node.origin).note(format_args!("in {}", graph.graph_string())))?;
        node.outputs.iter().for_each(|tensor| defined[tensor.index()] = true);
    }
    for port in &graph.outputs {
        ensure!(defined[port.tensor.index()], "nothing defines output '{}' of {}", port.name, graph.graph_string());
    }
    Ok(())
}

fn verify_types(graph: &Graph, node: &Node) -> Result<()> {
    let (expected, found) = (infer(&node.kind, &graph.infos(&node.inputs))?, graph.infos(&node.outputs));
    ensure!(expected == found, "gives {found:?}, but its shape rule says {expected:?}");
    Ok(())
}
