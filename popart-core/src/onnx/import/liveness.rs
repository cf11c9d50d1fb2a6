//! Leaving out the nodes that are unsupported, where nothing needs them.

use super::problems::Problems;
use crate::onnx::body::Instruction;

/// A node that has been imported, or has failed to be.
#[derive(Default)]
pub struct Imported {
    pub instruction: Option<Instruction>,
    /// What is unsupported in it or in its subgraphs.
    pub problems: Problems,
    /// Whether it gives one of its graph's outputs, or gives nothing and so must have an effect.
    pub is_needed: bool,
}

/// The instructions that can run, in an `order` in which each node follows those that it `needs`, and the problems that matter.
pub fn runnable(mut nodes: Vec<Imported>, needs: &[Vec<usize>], order: &[usize]) -> (Vec<Instruction>, Problems) {
    for &position in order.iter().rev() {
        let Imported { instruction, problems, is_needed } = &nodes[position];
        let may_have_effect = problems.is_empty() && instruction.as_ref().is_some_and(|it| it.foldable.is_none());
        if *is_needed || may_have_effect {
            needs[position].iter().for_each(|&other| nodes[other].is_needed = true);
        }
    }
    let (mut instructions, mut all, mut is_left_out) = (Vec::new(), Problems::default(), vec![false; nodes.len()]);
    for &position in order {
        let Imported { instruction, problems, is_needed } = std::mem::take(&mut nodes[position]);
        is_left_out[position] = !problems.is_empty() || needs[position].iter().any(|&other| is_left_out[other]);
        instructions.extend(instruction.filter(|_| !is_left_out[position]));
        all.extend(if is_needed { problems } else { Problems::default() });
    }
    (instructions, all)
}
