//! The layer of each node. ONNX has no layers, but exporters leave their modules' names in those of nodes and weights.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::onnx::proto;

/// What follows a layer's name in those of its weights, where no dot does.
const SUFFIXES: [&str; 6] = ["_weight", "_bias", "_gamma", "_beta", "_w", "_b"];

/// The layer that each node's name gives, or else that of the first of its `weights` to give one.
pub fn layers(nodes: &[proto::Node], weights: &FxHashSet<&str>) -> Vec<Option<Arc<str>>> {
    let by_weight = |node: &proto::Node| {
        node.input.iter().filter(|name| weights.contains(name.as_str())).find_map(|name| of_weight(name)).map(Arc::from)
    };
    let own: Vec<_> = nodes.iter().map(|node| of_node(&node.name).or_else(|| by_weight(node))).collect();
    // PyTorch's exporter loses the name of a matrix that it transposes, but not that of the bias which is added next.
    let biased = nodes.iter().zip(&own).filter(|(node, _)| node.op_type == "Add");
    let biased = biased.filter_map(|(node, layer)| Some((node, layer.as_ref().filter(|_| by_weight(node).is_some())?)));
    let biased: FxHashMap<_, _> =
        biased.flat_map(|(node, layer)| node.input.iter().map(move |it| (it, layer))).collect();
    let by_bias = |node: &proto::Node| biased.get(node.output.first().filter(|_| node.op_type == "MatMul")?).copied();
    nodes.iter().zip(&own).map(|(node, layer)| layer.as_ref().or_else(|| by_bias(node)).cloned()).collect()
}

/// `/stages/stages.0/conv/Conv` is in `stages.0.conv`.
fn of_node(name: &str) -> Option<Arc<str>> {
    let parts: Vec<_> = name.rsplit_once('/')?.0.split('/').filter(|part| !part.is_empty()).collect();
    let is_repeated = |at: usize| {
        parts.get(at + 1).and_then(|next| next.strip_prefix(parts[at])).is_some_and(|it| it.starts_with('.'))
    };
    let kept: Vec<_> = (0..parts.len()).filter(|&at| !is_repeated(at)).map(|at| parts[at]).collect();
    (!kept.is_empty()).then(|| kept.join(".").into())
}

/// `head.weight` and `head_weight` are in `head`. A name with a slash is made from a node's.
fn of_weight(name: &str) -> Option<&str> {
    let dotted =
        name.rsplit_once('.').filter(|(_, last)| last.starts_with(char::is_alphabetic)).map(|(layer, _)| layer);
    let layer = dotted.or_else(|| SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)))?;
    Some(layer).filter(|layer| !layer.is_empty() && !name.contains('/'))
}
