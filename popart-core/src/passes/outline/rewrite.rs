//! Writes graphs again, with a call in place of each range of a function.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::function::{Function, Use};
use super::sequence::{Operand, Sequence};
use crate::ir::{Control, Graph, Kind, Node, Port, TensorId};
use crate::primitives::Primitive;
use crate::types::{Origin, TensorInfo};

pub(super) struct Rewriter<'a> {
    sequence: &'a Sequence<'a>,
    functions: &'a [Function],
    /// The functions that have a range which starts at an item, the outermost first.
    starting: FxHashMap<usize, Vec<usize>>,
}

impl<'a> Rewriter<'a> {
    pub fn new(sequence: &'a Sequence<'a>, functions: &'a [Function]) -> Self {
        let mut starting = FxHashMap::<_, Vec<_>>::default();
        for (number, function) in functions.iter().enumerate() {
            function.starts.iter().for_each(|&start| starting.entry(start).or_default().push(number));
        }
        Self { sequence, functions, starting }
    }

    /// One of the sequence's graphs, over the same tensors.
    pub fn graph(&self, number: usize) -> Graph {
        let (prepared, roots) = (&self.sequence.graphs[number], &self.sequence.roots[number]);
        let (old, mut graph, mut reshaped) = (&prepared.graph, prepared.graph.clone(), FxHashSet::default());
        let mut define = |nodes: &mut Vec<Node>, tensor: TensorId| {
            if roots[tensor.index()] != tensor && reshaped.insert(tensor) {
                let reshape = old.producer(tensor).expect("a view has a node");
                nodes.push(Node { inputs: [roots[tensor.index()]][..].into(), ..reshape.clone() });
            }
            tensor
        };
        let (mut nodes, mut indices, mut resume) = (Vec::new(), self.sequence.spans[number].clone().peekable(), 0);
        for node in old.nodes.iter().filter(|node| !prepared.is_view(node)) {
            let Some(index) = indices.next_if(|&index| std::ptr::eq(self.sequence.items[index].node, node)) else {
                node.inputs.iter().for_each(|&input| _ = define(&mut nodes, input));
                nodes.push(node.clone());
                continue;
            };
            if index < resume {
                continue;
            }
            let (mut node, operands, length) = self.statement(index, None);
            let input = |(_, operand): (Use, Operand<'_>)| {
                let tensor = define(&mut nodes, operand.tensor);
                operand.transpose.map_or(tensor, |transpose| nodes.push_mut(transpose.clone()).outputs[0])
            };
            node.inputs = operands.into_iter().map(input).collect();
            nodes.push(node);
            resume = index + length;
        }
        old.outputs.iter().for_each(|port| _ = define(&mut nodes, port.tensor));
        graph.edit_nodes(|_| nodes);
        graph
    }

    /// The item at an index, or the call that starts there, within a range of the `outer` function. It comes with its
    /// operands, which are yet to be made its inputs, and with how many items it stands for.
    fn statement(&self, index: usize, outer: Option<usize>) -> (Node, Vec<(Use, Operand<'a>)>, usize) {
        let items = &self.sequence.items[index..];
        let Some(&number) = self.starting.get(&index).into_iter().flatten().find(|&&number| Some(number) > outer)
        else {
            return (items[0].node.clone(), (0..).map(|slot| (0, slot)).zip(items[0].operands.clone()).collect(), 1);
        };
        let function = &self.functions[number];
        let call = Node {
            kind: Kind::Control(Control::Call(Arc::new(self.body(number, index)))),
            inputs: Default::default(),
            outputs: function.results.iter().map(|&offset| items[offset].node.outputs[0]).collect(),
            // Its ops have their own layers.
            origin: Origin { op: "call", layer: None, ..items[0].node.origin.clone() },
        };
        let operand =
            |(offset, slot): Use| ((offset, slot), Operand { transpose: None, ..items[offset].operands[slot] });
        (call, function.inputs.iter().map(|uses| operand(uses[0])).collect(), function.length)
    }

    /// The subgraph for one range of a function.
    fn body(&self, number: usize, start: usize) -> Graph {
        let (function, old, items) =
            (&self.functions[number], self.sequence.graph(start), &self.sequence.items[start..]);
        let (mut body, port) = (Graph::new(&*format!("outlined_{number}")), |tensor| Port { name: "".into(), tensor });
        let (mut formals, mut values) = (FxHashMap::default(), FxHashMap::default());
        for uses in &function.inputs {
            let formal = body.add_tensor(old.info(items[uses[0].0].operands[uses[0].1].tensor).clone());
            formals.extend(uses.iter().map(|&it| (it, formal)));
            body.inputs.push(port(formal));
        }
        let mut offset = 0;
        while offset < function.length {
            let (node, operands, length) = self.statement(start + offset, Some(number));
            let mut push = |kind, inputs: &[_], info: &TensorInfo| {
                let known = inputs
                    .first()
                    .filter(|&&it| matches!(kind, Kind::Primitive(Primitive::Reshape(_))) && body.info(it) == info);
                known
                    .copied()
                    .unwrap_or_else(|| body.push(kind, inputs, vec![info.clone()], node.origin.clone()).outputs[0])
            };
            let input = |((distance, slot), operand): (Use, Operand<'_>)| {
                let info = old.info(operand.tensor);
                let known = formals.get(&(offset + distance, slot)).or(values.get(&operand.root)).copied();
                let constant = || old.producer(operand.root).expect("a constant has a node").kind.clone();
                let root = known.unwrap_or_else(|| push(constant(), &[], old.info(operand.root)));
                let tensor = push(Kind::Primitive(Primitive::Reshape(info.shape().into())), &[root], info);
                operand.transpose.map_or(tensor, |it| push(it.kind.clone(), &[tensor], old.info(it.outputs[0])))
            };
            let inputs: Vec<_> = operands.into_iter().map(input).collect();
            let made = body.push(node.kind, &inputs, old.infos(&node.outputs), node.origin);
            values.extend(node.outputs.into_iter().zip(made.outputs.iter().copied()));
            offset += length;
        }
        body.outputs = function.results.iter().map(|&offset| port(values[&items[offset].node.outputs[0]])).collect();
        body.captures = function.captures;
        body
    }
}
