//! What the occurrences of a repeat take and give.

use rustc_hash::FxHashMap;

use super::sequence::{Operand, Sequence, literal};

/// An operand in a function: its item's distance from the start, and its number there.
pub(super) type Use = (usize, usize);

/// Ranges of the sequence that have the same tokens, and are wired alike.
pub(super) struct Function {
    pub length: usize,
    /// Where each range starts. Those inside the other calls of an enclosing function are listed too.
    pub starts: Vec<usize>,
    /// The uses of each input. What has none of these, and isn't made inside, is the same scalar constant in every range.
    pub inputs: Vec<Vec<Use>>,
    /// How many of the last inputs are the same tensor in every range, so that they need no copy.
    pub captures: usize,
    /// The items whose results are read after any of the ranges, by their distance from the start.
    pub results: Vec<usize>,
}

impl Function {
    pub fn new(sequence: &Sequence<'_>, starts: Vec<usize>, length: usize) -> Self {
        let (mut inputs, mut numbers) = (Vec::<(bool, Vec<Use>)>::new(), FxHashMap::default());
        for offset in 0..length {
            let operands = sequence.items[starts[0] + offset].operands.iter().enumerate();
            for (slot, _) in operands.filter(|(_, operand)| !operand.is_made_since(starts[0])) {
                let items = || starts.iter().map(|start| &sequence.items[start + offset]);
                let roots: Vec<_> = items().map(|item| (item.graph, item.operands[slot].root)).collect();
                let literal = |&(graph, root): &(usize, _)| literal(&sequence.graphs[graph].graph, root);
                if literal(&roots[0]).is_none_or(|first| roots.iter().any(|root| literal(root) != Some(first))) {
                    let is_captured = roots.iter().all(|root| *root == roots[0]);
                    let number = *numbers.entry(roots).or_insert_with(|| {
                        inputs.push((is_captured, Vec::new()));
                        inputs.len() - 1
                    });
                    inputs[number].1.push((offset, slot));
                }
            }
        }
        inputs.sort_by_key(|&(is_captured, _)| is_captured);
        let captures = inputs.iter().filter(|(is_captured, _)| *is_captured).count();
        let results =
            (0..length).filter(|&it| starts.iter().any(|&start| escapes(sequence, start, length, it))).collect();
        Self { length, starts, inputs: inputs.into_iter().map(|(_, uses)| uses).collect(), captures, results }
    }

    /// The inputs that each call copies.
    pub fn arguments(&self) -> &[Vec<Use>] {
        &self.inputs[..self.inputs.len() - self.captures]
    }
}

/// Whether the result of the item at this distance from a range's start is read after the range.
pub(super) fn escapes(sequence: &Sequence<'_>, start: usize, length: usize, offset: usize) -> bool {
    sequence.last_read(start, sequence.items[start + offset].node.outputs[0]) >= start + length
}

impl Operand<'_> {
    pub fn is_made_since(&self, start: usize) -> bool {
        self.maker.is_some_and(|maker| maker >= start)
    }
}
