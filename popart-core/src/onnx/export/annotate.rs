//! Giving written nodes the names, the placement and the recomputation of the ops that they came from.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ir::{Graph, Kind, Node, TensorId};
use crate::onnx::{annotations, proto};
use crate::primitives::{Function, Primitive};
use crate::types::{Origin, Result, Source};

/// The names that nodes have, each with the number of its last variant. Runtimes refuse a name that comes twice.
#[derive(Default)]
pub struct NodeNames(FxHashMap<String, usize>);

impl NodeNames {
    pub fn claim(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while self.0.contains_key(&name) {
            let number = self.0.entry(wanted.into()).and_modify(|number| *number += 1).or_default();
            name = format!("{wanted}_{number}");
        }
        self.0.insert(name.clone(), 0);
        name
    }
}

/// `makers` has the node of `graph` that each of `written` stands for, if any.
pub fn annotate(
    graph: &Graph,
    makers: &[Option<&Node>],
    written: &mut [proto::Node],
    names: &mut NodeNames,
) -> Result<()> {
    let mut kept = FxHashSet::<TensorId>::default();
    for reader in graph.nodes.iter().filter(|node| node.origin.marks.recompute.is_some()) {
        let is_other_block = |maker: &Node| maker.origin.marks.recompute != reader.origin.marks.recompute;
        kept.extend(reader.inputs.iter().filter(|&&input| graph.producer(input).is_some_and(is_other_block)));
    }
    let pairs = makers.iter().zip(written).filter_map(|(maker, node)| Some(((*maker)?, node)));
    let mut pairs: Vec<_> = pairs.filter(|(_, node)| node.op_type != "Constant").collect();
    // An op may become several nodes. One keeps its name, if possible one of its own type, before any variant is made.
    pairs.sort_by_key(|(maker, node)| node.op_type != maker.origin.op);
    let mut seen = FxHashSet::default();
    let (firsts, others): (Vec<_>, Vec<_>) = pairs.into_iter().partition(|(maker, _)| seen.insert(name(&maker.origin)));
    for (maker, node) in firsts.into_iter().chain(others) {
        node.name = name(&maker.origin).map(|name| names.claim(name)).unwrap_or_default();
        let is_kept = maker.outputs.iter().any(|output| kept.contains(output));
        let casts_to_half = matches!(maker.kind, Kind::Primitive(Primitive::Map(Function::Cast(to))) if to.is_half());
        node.attribute.extend(annotations::encode(maker.origin.marks, is_kept, casts_to_half)?);
    }
    Ok(())
}

/// The name of the node of a file that an op came from.
fn name(origin: &Origin) -> Option<&str> {
    match &origin.source {
        Source::Node(name) if !name.is_empty() => Some(name),
        _ => None,
    }
}
