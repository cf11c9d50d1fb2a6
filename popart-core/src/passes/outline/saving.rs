//! Whether a function is worth its calls: the code that it saves, less the code and the memory that its copies take.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::function::{Function, escapes};
use super::sequence::Sequence;
use crate::ir::{Control, Graph, Kind, Node};
use crate::primitives::Primitive;
use crate::types::TensorInfo;

/// About how many bytes a device's code takes, over all its tiles.
pub trait CodeSizes {
    /// For a primitive's node, which may be fused into the elementwise one before it.
    fn primitive(&self, graph: &Graph, node: &Node, is_fused: bool) -> usize;

    /// For a copy into or out of a function, which may have to change the tensor's layout.
    fn copy(&self, info: &TensorInfo, rearranges: bool) -> usize;
}

/// Bytes on each chip.
type Bytes = FxHashMap<Option<u16>, usize>;

pub(super) struct Savings<'a> {
    sequence: &'a Sequence<'a>,
    sizes: &'a dyn CodeSizes,
    /// The code of the items before each.
    code: Vec<usize>,
    /// For each item, how far its chip is below the most that it holds in the item's graph.
    headroom: Vec<usize>,
}

impl<'a> Savings<'a> {
    /// The `subgraphs` are those that the sequence's first graphs were made from.
    pub fn new(
        sequence: &'a Sequence<'a>,
        subgraphs: &[&Arc<Graph>],
        within_chains: &[bool],
        sizes: &'a dyn CodeSizes,
    ) -> Self {
        let mut code = vec![0];
        for (index, item) in sequence.items.iter().enumerate() {
            code.push(code[index] + sizes.primitive(sequence.graph(index), item.node, within_chains[index]));
        }
        let (mut savings, mut needs) = (Self { sequence, sizes, code, headroom: Vec::new() }, FxHashMap::default());
        for number in 0..sequence.graphs.len() {
            let need = savings.follow(number, &needs);
            needs.extend(subgraphs.get(number).map(|&graph| (Arc::as_ptr(graph), need)));
        }
        savings
    }

    /// The bytes that a function saves, if any, when it replaces the code at these starts.
    pub fn of(&self, function: &Function, starts: &[usize]) -> Option<usize> {
        let (sequence, length) = (self.sequence, function.length);
        let (mut cost, mut excess) = (0, 0);
        for &start in starts {
            // An argument that outlives the call is there twice, from its first use to its last.
            let mut doubled = vec![[0, 0]; length];
            for uses in function.arguments() {
                let ((first, slot), (last, _)) = (uses[0], uses[uses.len() - 1]);
                let operand = sequence.items[start + first].operands[slot];
                let info = sequence.graph(start).info(operand.root);
                // What nothing has computed is laid out for the function.
                cost += self.sizes.copy(info, operand.maker.is_some() && start != starts[0]);
                if sequence.last_read(start, operand.root) >= start + length {
                    doubled[first][0] += info.bytes();
                    doubled[last][1] += info.bytes();
                }
            }
            let results = function.results.iter().filter(|&&offset| escapes(sequence, start, length, offset));
            cost += results.map(|offset| self.sizes.copy(sequence.result(start + offset), false)).sum::<usize>();
            doubled.into_iter().zip(&self.headroom[start..]).fold(0, |held: usize, ([added, freed], &headroom)| {
                excess = excess.max((held + added).saturating_sub(headroom));
                held + added - freed
            });
        }
        let code = self.code[starts[0] + length] - self.code[starts[0]];
        // Copies take cycles too, and the sizes are rough, so a call must repay its code by a half as much again.
        (code * (starts.len() - 1)).checked_sub(cost * 3 / 2 + excess).filter(|&saving| saving > 0)
    }

    /// Follows the temporaries through a graph. Gives the most that it `needs` besides its inputs, as its subgraphs have.
    fn follow(&mut self, number: usize, needs: &FxHashMap<*const Graph, Bytes>) -> Bytes {
        let Sequence { items, spans, roots, last_reads, graphs } = self.sequence;
        let (graph, span, last_reads) = (&graphs[number].graph, spans[number].clone(), &last_reads[number]);
        // The chip of each temporary that is alive. A variable's next value takes the variable's place.
        let mut chips = vec![None; graph.tensor_count()];
        let assigns = graph.nodes.iter().filter(|node| matches!(node.kind, Kind::Assign(_)));
        let assigned: FxHashSet<_> = assigns.map(|node| roots[number][node.inputs[0].index()]).collect();
        let mut live = Bytes::default();
        for item in &items[span.clone()] {
            for input in item.operands.iter().map(|it| it.root).filter(|&it| graph.position(it).is_none()) {
                if chips[input.index()].is_none() {
                    chips[input.index()] = Some(item.node.origin.marks.ipu);
                    *live.entry(item.node.origin.marks.ipu).or_default() += graph.info(input).bytes();
                }
            }
        }
        let (inputs, mut peaks, mut levels) = (live.clone(), live.clone(), Vec::new());
        let mut reach =
            |chip, bytes: usize| _ = peaks.entry(chip).and_modify(|it| *it = bytes.max(*it)).or_insert(bytes);
        for index in span {
            let (item, mut scratch) = (&items[index], 0);
            let (node, chip) = (item.node, item.node.origin.marks.ipu);
            match &node.kind {
                Kind::Control(control) => {
                    for (&inner, need) in control.graphs().iter().filter_map(|it| needs.get(&Arc::as_ptr(it))).flatten()
                    {
                        reach(inner.or(chip), live.get(&inner.or(chip)).unwrap_or(&0) + need);
                    }
                }
                Kind::Primitive(Primitive::Map(_)) => {}
                // Its operands are still there when it has its result, and tiles have fetched copies of them.
                _ => scratch = 2 * node.inputs.iter().map(|&input| graph.info(input).bytes()).sum::<usize>(),
            }
            let is_loop = matches!(node.kind, Kind::Control(Control::Repeat(..) | Control::While(_)));
            for (at, &output) in node.outputs.iter().enumerate().filter(|(_, output)| !assigned.contains(output)) {
                let home = is_loop.then(|| chips[item.operands[at].root.index()]).flatten().unwrap_or(chip);
                chips[output.index()] = Some(home);
                *live.entry(home).or_default() += graph.info(output).bytes();
            }
            for tensor in item.operands.iter().map(|it| it.root).chain(node.outputs.iter().copied()) {
                if let Some(home) = chips[tensor.index()].take_if(|_| last_reads[tensor.index()] <= index) {
                    *live.entry(home).or_default() -= graph.info(tensor).bytes();
                }
            }
            let level = live.get(&chip).unwrap_or(&0) + scratch;
            reach(chip, level);
            levels.push((chip, level));
        }
        self.headroom.extend(levels.into_iter().map(|(chip, level)| peaks[&chip] - level));
        peaks.into_iter().map(|(chip, peak)| (chip, peak - inputs.get(&chip).unwrap_or(&0))).collect()
    }
}
