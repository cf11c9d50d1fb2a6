//! A graph's printed form, with its subgraphs before it.

use std::fmt::{self, Formatter};

use super::{Graph, Kind, TensorId};
use crate::types::Marks;

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.subgraphs().into_iter().map(|graph| &**graph).chain([self]).try_for_each(|graph| print(graph, f))
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        print(self, f)
    }
}

fn print(graph: &Graph, f: &mut Formatter<'_>) -> fmt::Result {
    let labels = graph.labels();
    let label = |tensor: TensorId| match labels[tensor.index()] {
        Some(name) => format!("%{}", name.escape_debug()),
        None => format!("%{}", tensor.index()),
    };
    let typed = |tensor: TensorId| format!("{}: {}", label(tensor), graph.info(tensor));
    let name = if graph.scope().is_empty() { "main" } else { graph.scope() };
    writeln!(f, "graph {name}({}) {{", list(graph.inputs.iter().map(|port| typed(port.tensor))))?;
    for node in &graph.nodes {
        let mut arguments: Vec<_> = node.inputs.iter().map(|&tensor| label(tensor)).collect();
        if let Kind::Op(call) = &node.kind {
            arguments = call.spread(arguments).into_iter().map(|input| input.unwrap_or("_".into())).collect();
            arguments.extend(call.attributes.iter().map(|(name, value)| format!("{name} = {value}")));
        }
        let results = list(node.outputs.iter().map(|&tensor| typed(tensor)));
        write!(f, "    {results}{}{}", if results.is_empty() { "" } else { " = " }, node.kind)?;
        if !arguments.is_empty() {
            write!(f, "({})", arguments.join(", "))?;
        }
        let Marks { ipu, recompute, memory_proportion, partials, remote, .. } = node.origin.marks;
        let marks = [
            ipu.map(|chip| format!("ipu({chip})")),
            recompute.map(|_| "recompute".into()),
            memory_proportion.map(|bits| format!("memory_proportion({})", f32::from_bits(bits))),
            partials.map(|data_type| format!("partials({data_type})")),
            remote.then(|| "remote".into()),
        ];
        marks.iter().flatten().try_for_each(|mark| write!(f, " #[{mark}]"))?;
        writeln!(f)?;
    }
    writeln!(f, "    return {}\n}}", list(graph.outputs.iter().map(|port| label(port.tensor))))
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
