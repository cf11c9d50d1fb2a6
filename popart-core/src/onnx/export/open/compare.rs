//! Comparing two traces of a model.
//!
//! Ops record nothing that does nothing, so a trace's nodes vary with its sizes: there is no sum along an axis of length 1,
//! and no slice of a whole table. Traces that have the same nodes can be fitted together. Any other is compared with what
//! the fit says for its sizes, passing over the nodes that do nothing there.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::fit::is_close;
use super::sizes::with_sizes;
use crate::ir::{Attributes, Control, Graph, Kind, Node, Port, TensorId};
use crate::ops::Resize;
use crate::primitives::{Function, Primitive, SliceAxis};
use crate::trace::Op;
use crate::types::{Origin, TensorData, TensorInfo};

/// Whether they differ only in sizes and constants, and have the same axes of length 0 or 1.
pub fn are_aligned(a: &Graph, b: &Graph) -> bool {
    let are_alike = |(a, b): (&TensorInfo, &TensorInfo)| {
        let mut lengths = a.shape().iter().zip(b.shape());
        a.data_type() == b.data_type() && a.rank() == b.rank() && lengths.all(|(a, b)| a.min(&2) == b.min(&2))
    };
    (a.nodes.len(), a.tensor_count(), &a.inputs, &a.outputs) == (b.nodes.len(), b.tensor_count(), &b.inputs, &b.outputs)
        && a.all_infos().zip(b.all_infos()).all(are_alike)
        && a.nodes.iter().zip(&b.nodes).all(|(a, b)| are_twins(a, b))
}

fn are_twins(a: &Node, b: &Node) -> bool {
    a.inputs == b.inputs
        && a.outputs == b.outputs
        && subgraphs(a).iter().zip(subgraphs(b)).all(|(a, b)| are_aligned(a, b))
        && match (&a.kind, &b.kind) {
            (Kind::Constant(_), Kind::Constant(_)) => true,
            (a, b) => is_same(a, b) || is_same(&with_sizes(a, &mut |_| 0), &with_sizes(b, &mut |_| 0)),
        }
}

/// The first op that one trace has and the other lacks.
pub fn first_difference(a: &Graph, b: &Graph) -> Option<Origin> {
    let (longer, shorter) = if a.nodes.len() < b.nodes.len() { (b, a) } else { (a, b) };
    let common = longer
        .nodes
        .iter()
        .zip(&shorter.nodes)
        .take_while(|(a, b)| a.origin.source == b.origin.source && are_twins(a, b));
    longer.nodes[common.count()..].iter().find_map(|node| blame(Some(node), None))
}

/// How many of its tensors have no elements.
pub fn empties(graph: &Graph) -> usize {
    graph.all_infos().filter(|info| info.elements() == 0).count()
}

pub fn subgraphs(node: &Node) -> &[Arc<Graph>] {
    if let Kind::Control(control) = &node.kind { control.graphs() } else { &[] }
}

/// Whether they do the same, but for their subgraphs.
fn is_same(a: &Kind, b: &Kind) -> bool {
    match (a, b) {
        (Kind::Primitive(a), Kind::Primitive(b)) => a == b,
        (Kind::Op(a), Kind::Op(b)) => {
            let has_all = |a: &Attributes, b: &Attributes| a.iter().all(|(name, value)| b.get(name) == Some(value));
            std::ptr::eq(a.schema, b.schema)
                && a.present == b.present
                && has_all(&a.attributes, &b.attributes)
                && has_all(&b.attributes, &a.attributes)
        }
        (Kind::Constant(a), Kind::Constant(b)) => are_close(a, b),
        (Kind::Variable(a), Kind::Variable(b)) | (Kind::Assign(a), Kind::Assign(b)) => a.name == b.name,
        (Kind::Control(Control::Repeat(a, _)), Kind::Control(Control::Repeat(b, _))) => a == b,
        (Kind::Control(a), Kind::Control(b)) => std::mem::discriminant(a) == std::mem::discriminant(b),
        _ => false,
    }
}

fn are_close(a: &TensorData, b: &TensorData) -> bool {
    let each =
        |(ours, theirs): (Vec<f64>, Vec<f64>)| ours.iter().zip(&theirs).all(|(x, y)| is_close(*x, *y, a.data_type()));
    a == b
        || a.bytes() == b.bytes()
        || (a.data_type().is_float() && a.to_f64s().ok().zip(b.to_f64s().ok()).is_some_and(each))
}

/// Checks that two graphs for the same inputs compute the same. If not, it gives the op where they part, if there is one.
pub fn check_equivalent(a: &Graph, b: &Graph) -> Result<(), Option<Origin>> {
    let (mut walk, mut seen) = (Walk { a, b, pending: Vec::new() }, FxHashSet::default());
    let [ours, theirs] = [a, b].map(|graph| Vec::from_iter(graph.nodes.iter().filter(|it| it.kind.has_side_effect())));
    if ours.len() != theirs.len() || a.outputs.len() != b.outputs.len() {
        return Err(blame(ours.last().copied(), theirs.last().copied()));
    }
    ours.into_iter().zip(theirs).try_for_each(|(ours, theirs)| walk.nodes(ours, theirs))?;
    for (ours, theirs) in a.outputs.iter().zip(&b.outputs) {
        walk.expect(ours.tensor, theirs.tensor, a.producer(ours.tensor).or(b.producer(theirs.tensor)), false)?;
    }
    while let Some((ours, theirs, reader)) = walk.pending.pop() {
        if seen.insert((ours, theirs)) {
            walk.tensors(ours, theirs).map_err(|origin| origin.or(blame(reader, None)))?;
        }
    }
    Ok(())
}

/// A walk through two graphs together, from their outputs back.
struct Walk<'a> {
    a: &'a Graph,
    b: &'a Graph,
    /// Tensors that must be equal, with a node that reads one of them.
    pending: Vec<(TensorId, TensorId, Option<&'a Node>)>,
}

impl<'a> Walk<'a> {
    /// Notes two tensors that must be equal. Where they `broadcast`, leading axes of length 1 make no difference.
    fn expect(
        &mut self,
        ours: TensorId,
        theirs: TensorId,
        reader: Option<&'a Node>,
        broadcast: bool,
    ) -> Result<(), Option<Origin>> {
        let [x, y] = [self.a.info(ours), self.b.info(theirs)];
        if x != y && !(broadcast && trimmed(x) == trimmed(y)) {
            return Err(blame(self.a.producer(ours), self.b.producer(theirs)).or(blame(reader, None)));
        }
        self.pending.push((ours, theirs, reader));
        Ok(())
    }

    fn tensors(&mut self, ours: TensorId, theirs: TensorId) -> Result<(), Option<Origin>> {
        let Self { a, b, .. } = *self;
        if a.info(ours).elements() == 0 {
            return Ok(());
        }
        let (ours, theirs) = (source(a, ours), source(b, theirs));
        let port = |ports: &[Port], tensor| ports.iter().position(|port| port.tensor == tensor);
        let output = |node: &Node, tensor| node.outputs.iter().position(|output| *output == tensor);
        match (a.producer(ours), b.producer(theirs)) {
            (None, None) if port(&a.inputs, ours) == port(&b.inputs, theirs) => Ok(()),
            (Some(x), Some(y)) if output(x, ours) == output(y, theirs) => self.nodes(x, y),
            (x, y) => Err(blame(x, y)),
        }
    }

    fn nodes(&mut self, ours: &'a Node, theirs: &'a Node) -> Result<(), Option<Origin>> {
        use Primitive::{Broadcast, Map, Reduce, Slice};
        let have_same_results = || trimmed(self.a.info(ours.outputs[0])) == trimmed(self.b.info(theirs.outputs[0]));
        let take_the_same = |(a, b): (&SliceAxis, &SliceAxis)| a.start == b.start && (a.step == b.step || a.length < 2);
        let agree = match (&ours.kind, &theirs.kind) {
            // The shapes tell which axes matter.
            (Kind::Primitive(Reduce { reduction: a, .. }), Kind::Primitive(Reduce { reduction: b, .. })) => {
                a == b && have_same_results()
            }
            (Kind::Primitive(Slice(a)), Kind::Primitive(Slice(b))) => {
                a.iter().zip(b).all(take_the_same) && have_same_results()
            }
            (a, b) => is_same(a, b),
        };
        if !agree || ours.inputs.len() != theirs.inputs.len() {
            return Err(blame(Some(ours), Some(theirs)));
        }
        let broadcast = matches!(ours.kind, Kind::Primitive(Broadcast(_) | Map(_) | Reduce { .. }));
        ours.inputs.iter().zip(&theirs.inputs).try_for_each(|(&a, &b)| self.expect(a, b, Some(ours), broadcast))?;
        subgraphs(ours).iter().zip(subgraphs(theirs)).try_for_each(|(a, b)| check_equivalent(a, b))
    }
}

fn trimmed(info: &TensorInfo) -> TensorInfo {
    info.with_shape(&info.shape()[info.shape().iter().take_while(|length| **length == 1).count()..])
}

/// The line to show for two nodes that differ. A host scalar has none of its own.
fn blame(a: Option<&Node>, b: Option<&Node>) -> Option<Origin> {
    let has_line = |node: &&Node| !matches!(&node.kind, Kind::Constant(data) if data.info().rank() == 0);
    let is_variable = |node: &&Node| matches!(node.kind, Kind::Variable(_));
    a.into_iter().chain(b).filter(has_line).min_by_key(is_variable).map(|node| node.origin.clone())
}

/// The first tensor that has the same elements in the same order.
fn source(graph: &Graph, mut tensor: TensorId) -> TensorId {
    while let Some(earlier) = unchanged(graph, tensor) {
        tensor = earlier;
    }
    tensor
}

/// The tensor whose elements this one's node only passes on.
fn unchanged(graph: &Graph, tensor: TensorId) -> Option<TensorId> {
    let (Node { kind, inputs, .. }, result) = (graph.producer(tensor)?, graph.info(tensor));
    let operands = match kind {
        Kind::Primitive(
            Primitive::Reshape(_) | Primitive::Broadcast(_) | Primitive::Reduce { .. } | Primitive::Pad(_),
        ) => 1,
        Kind::Primitive(Primitive::Slice(axes)) if axes.iter().all(|axis| axis.step > 0 || axis.length == 1) => 1,
        Kind::Primitive(Primitive::Concat { .. }) => inputs.len(),
        Kind::Primitive(Primitive::DynamicUpdate { .. }) => {
            return Some(inputs[1]).filter(|&it| graph.info(it) == result);
        }
        Kind::Op(call) if std::ptr::eq(call.schema, Resize::schema()) && graph.info(inputs[0]) == result => 1,
        // What did nothing may have done it in a wider type.
        Kind::Primitive(Primitive::Map(Function::Cast(own))) => {
            let Node { kind: Kind::Primitive(Primitive::Map(Function::Cast(wide))), inputs, .. } =
                graph.producer(source(graph, inputs[0]))?
            else {
                return None;
            };
            let is_exact = wide.is_float() == own.is_float()
                && (wide.size() > own.size() || (wide.is_integer() && wide.size() == 8));
            return Some(inputs[0]).filter(|&narrow| is_exact && graph.info(narrow).data_type() == *own);
        }
        _ => 0,
    };
    inputs[..operands].iter().copied().find(|&input| graph.info(input).elements() == result.elements())
}
