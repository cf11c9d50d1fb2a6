//! Compiling a formula: instructions, and linear-scan allocation of virtual registers.

use super::accumulator::{self, Operation};
use super::formula::{Evaluation, Formula, NodeKind, Value};
use super::loops::{CHUNK, InnerLoop};
use crate::{Axis, Isa, Layout};

/// The bytes of registers that a task has on its stack.
pub const FRAME_BYTES: usize = 32 << 10;
/// The size of one chunk of the widest type.
const CHUNK_BYTES: usize = CHUNK * size_of::<u64>();
/// The elements in a block, if the registers fit in the frame: enough to hide most of the cost of calling a loop.
pub const BLOCK_LENGTH: usize = 512;
/// Blocks are longer, up to this many elements, while all their registers take a small part of L1.
const MAX_BLOCK_LENGTH: usize = 4096;
const LONG_BLOCKS_BYTES: usize = 8 << 10;
/// A row of this many elements is worth a block, and another for its remainder.
const MIN_LONG_ROW: usize = 256;
/// With this many elements, operands are unlikely to be in L2.
const MIN_PREFETCH_LENGTH: usize = 1 << 16;
/// The least work, in additions, that is worth handing to another thread.
const MIN_TASK_WORK: usize = 1 << 16;

/// A formula's instructions, and where their operands are. A slot is the number of one of its nodes.
#[derive(Clone, Debug)]
pub struct Plan {
    pub isa: Isa,
    pub length: usize,
    pub block_length: usize,
    /// The fewest elements that are worth handing to another thread.
    pub task_length: usize,
    pub slots: Vec<Slot>,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Port>,
    pub root_input: Option<Port>,
    pub root_output: Option<Port>,
    /// A contiguous input that is written to the root unchanged, so that a reduction can read it in place.
    pub passthrough: Option<usize>,
    /// Loop-invariant instructions, whose elements are all equal. A task runs them once, on one chunk.
    pub prelude: Vec<Instruction>,
    pub body: Vec<Instruction>,
    /// The last slot that reads each.
    last_readers: Vec<usize>,
}

#[derive(Clone, Debug)]
pub enum Slot {
    Constant(Box<[u8]>),
    /// A place in the frame, and the bytes from one chunk to the next.
    Register {
        offset: usize,
        advance: usize,
    },
}

/// A slot that points at an operand in memory. Its register holds what can't be used in place.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub slot: usize,
    pub size: usize,
    pub register: usize,
}

#[derive(Clone, Debug)]
pub struct Input {
    pub port: Port,
    pub layout: Layout,
    pub extent: usize,
    pub mode: Addressing,
}

/// How an input's elements are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressing {
    /// They are all the same one.
    Uniform,
    /// They are consecutive.
    Contiguous,
    /// Its rows are long, and contiguous or repeats of one element, so blocks end where rows do.
    Rows,
    /// A short row is repeated, such as a value for each channel. Enough repeats for a block that starts anywhere in the
    /// row are collected in a register of two blocks, and serve the next blocks too.
    Periodic,
    /// They are collected in a register.
    Gathered,
}

#[derive(Clone, Debug)]
pub enum Instruction {
    Loop { inner_loop: InnerLoop, to: usize, from: [usize; 3] },
    Accumulator(Vec<Operation>),
}

/// A register, before the length of a block is known.
#[derive(Clone, Copy)]
enum Register {
    Chunk(usize),
    Block(usize),
}

impl Addressing {
    fn of(layout: &Layout, block_length: usize) -> Self {
        let Axis { length: row, stride } = layout.inner();
        let is_long = row >= if row.is_multiple_of(CHUNK) { MIN_LONG_ROW / 2 } else { MIN_LONG_ROW };
        match layout.axes[..] {
            [Axis { stride: 0, .. }] => Self::Uniform,
            [Axis { stride: 1, .. }] => Self::Contiguous,
            [.., Axis { length, stride: 0 }, _] if row <= block_length && length * row >= 4 * block_length => {
                Self::Periodic
            }
            _ if is_long && matches!(stride, 0 | 1) => Self::Rows,
            _ => Self::Gathered,
        }
    }

    /// How many blocks its register holds.
    fn blocks(self) -> usize {
        match self {
            Self::Uniform | Self::Contiguous | Self::Rows => 0,
            Self::Gathered => 1,
            Self::Periodic => 2,
        }
    }
}

impl Plan {
    pub fn new(mut formula: Formula) -> Self {
        let root_source = formula.root_output.map(|value| value.node);
        give_outputs_own_ops(&mut formula);
        let written: Vec<_> = formula.outputs.iter().chain(&formula.root_output).map(|value| value.node).collect();
        let (uniform, last_readers) = (uniform_nodes(&formula, &written), last_readers(&formula));
        let widest = formula.nodes.iter().map(|node| node.size).max().unwrap_or(1);
        // Blocks are shortened if the registers wouldn't otherwise fit in the frame.
        let fit = |length: usize| {
            let (registers, [chunks, blocks]) = allocate(&formula, length, &written, &uniform, &last_readers);
            let bytes = blocks * length * widest;
            let limit = if length > BLOCK_LENGTH { LONG_BLOCKS_BYTES } else { FRAME_BYTES };
            (bytes <= limit && chunks * CHUNK_BYTES + bytes <= FRAME_BYTES).then_some((registers, chunks, length))
        };
        let longest = MAX_BLOCK_LENGTH.min(formula.length.next_power_of_two()).max(BLOCK_LENGTH);
        let mut lengths = std::iter::successors(Some(longest), |&length| (length > CHUNK).then_some(length / 2));
        let (registers, chunks, block_length) =
            lengths.find_map(fit).expect("a formula has too many values in use at once");
        let offset = |slot: usize| match registers[slot] {
            Register::Chunk(index) => index * CHUNK_BYTES,
            Register::Block(index) => chunks * CHUNK_BYTES + index * block_length * widest,
        };
        let port = |slot: usize| Port { slot, size: formula.nodes[slot].size, register: offset(slot) };

        let mut plan = Self {
            isa: formula.isa,
            length: formula.length,
            block_length,
            task_length: (MIN_TASK_WORK / (formula.nodes.len() + formula.extra_work).max(1)).max(4 * BLOCK_LENGTH),
            slots: Vec::with_capacity(formula.nodes.len()),
            inputs: Vec::new(),
            outputs: formula.outputs.iter().map(|value| port(value.node)).collect(),
            root_input: None,
            root_output: formula.root_output.map(|value| port(value.node)),
            passthrough: None,
            prelude: Vec::new(),
            body: Vec::new(),
            last_readers,
        };
        for (slot, node) in formula.nodes.iter().enumerate() {
            plan.add(&node.kind, port(slot), uniform[slot], &written);
        }
        if plan.length >= MIN_PREFETCH_LENGTH {
            plan.add_prefetches();
        }
        let mut inputs = plan.inputs.iter();
        plan.passthrough = inputs.position(|it| Some(it.port.slot) == root_source && it.mode == Addressing::Contiguous);
        assert!(plan.root_input.zip(plan.root_output).is_none_or(|(input, output)| input.size == output.size));
        plan
    }

    fn add(&mut self, kind: &NodeKind, port: Port, uniform: bool, written: &[usize]) {
        match kind {
            NodeKind::Constant(chunk) => return self.slots.push(Slot::Constant(chunk.clone())),
            NodeKind::Root => assert!(self.root_input.replace(port).is_none(), "a formula has one root"),
            NodeKind::Input(layout) => {
                let (extent, mode) = (layout.extent(), Addressing::of(layout, self.block_length));
                self.inputs.push(Input { port, layout: layout.clone(), extent, mode });
            }
            // A comparison that only selections use has been replaced by a mask.
            NodeKind::Op(..) if self.last_readers[port.slot] == 0 && !written.contains(&port.slot) => {}
            &NodeKind::Op(method, from) => {
                let (list, to) = (if uniform { &mut self.prelude } else { &mut self.body }, port.slot);
                match method {
                    Evaluation::Loop(inner_loop) => list.push(Instruction::Loop { inner_loop, to, from }),
                    Evaluation::Accumulator(function) => {
                        let mut operations = match list.pop_if(|last| matches!(last, Instruction::Accumulator(_))) {
                            Some(Instruction::Accumulator(operations)) => operations,
                            _ => Vec::new(),
                        };
                        let is_dead = |slot: usize| self.last_readers[slot] == to && !written.contains(&slot);
                        accumulator::append(&mut operations, function, from, to, is_dead);
                        list.push(Instruction::Accumulator(operations));
                    }
                }
            }
        }
        self.slots.push(Slot::Register { offset: port.register, advance: if uniform { 0 } else { CHUNK * port.size } });
    }

    /// Adds a prefetch after the first use of each contiguous operand, since the loop touches memory in bursts.
    fn add_prefetches(&mut self) {
        let inputs = self.inputs.iter().filter(|input| input.mode == Addressing::Contiguous).map(|input| &input.port);
        let (reads, writes) = (
            inputs.map(|port| (port.slot, Operation::Prefetch(port.slot))),
            self.outputs.iter().map(|port| (port.slot, Operation::PrefetchForWrite(port.slot))),
        );
        let mut prefetches: Vec<_> = reads.chain(writes).collect();
        for instruction in &mut self.body {
            let Instruction::Accumulator(operations) = instruction else { continue };
            for operation in std::mem::take(operations) {
                operations.push(operation);
                operations.extend(prefetches.extract_if(.., |(slot, _)| operation.uses(*slot)).map(|it| it.1));
            }
        }
    }

    pub fn may_share(&self, input: usize, output: usize) -> bool {
        let (input, output) = (&self.inputs[input], self.outputs[output]);
        (input.mode, input.layout.offset, input.port.size) == (Addressing::Contiguous, 0, output.size)
            && self.last_readers[input.port.slot] <= output.slot
    }

    /// The size of the root's elements, if the formula uses it.
    pub fn root_size(&self) -> Option<usize> {
        self.root_input.or(self.root_output).map(|port| port.size)
    }
}

/// Adds copies, so that each output is written by an op of its own, and the root only after it has been read.
fn give_outputs_own_ops(formula: &mut Formula) {
    let is_unclaimed = |formula: &Formula, value: Value, earlier: usize| {
        matches!(formula.nodes[value.node].kind, NodeKind::Op(..))
            && formula.outputs[..earlier].iter().all(|other| other.node != value.node)
    };
    for index in 0..formula.outputs.len() {
        if !is_unclaimed(formula, formula.outputs[index], index) {
            formula.outputs[index] = formula.copy(formula.outputs[index]);
        }
    }
    if let Some(value) = formula.root_output {
        let root = formula.nodes.iter().position(|node| matches!(node.kind, NodeKind::Root));
        let is_early = root.is_some_and(|root| last_readers(formula)[root] > value.node);
        if is_early || !is_unclaimed(formula, value, formula.outputs.len()) {
            formula.root_output = Some(formula.copy(value));
        }
    }
}

fn last_readers(formula: &Formula) -> Vec<usize> {
    let mut readers = vec![0; formula.nodes.len()];
    for (reader, node) in formula.nodes.iter().enumerate() {
        if let NodeKind::Op(_, from) = node.kind {
            from.into_iter().for_each(|operand| readers[operand] = reader);
        }
    }
    readers
}

/// Which nodes need only one chunk computed.
fn uniform_nodes(formula: &Formula, written: &[usize]) -> Vec<bool> {
    let mut uniform: Vec<bool> = Vec::with_capacity(formula.nodes.len());
    for (index, node) in formula.nodes.iter().enumerate() {
        uniform.push(match &node.kind {
            NodeKind::Input(layout) => Addressing::of(layout, CHUNK) == Addressing::Uniform,
            NodeKind::Root => false,
            NodeKind::Constant(_) => true,
            NodeKind::Op(_, from) => !written.contains(&index) && from.iter().all(|&operand| uniform[operand]),
        });
    }
    uniform
}

/// A register for each node, and how many of a chunk's and of a block's size that takes.
fn allocate(
    formula: &Formula,
    block_length: usize,
    written: &[usize],
    uniform: &[bool],
    readers: &[usize],
) -> (Vec<Register>, [usize; 2]) {
    let (mut registers, mut chunks, mut blocks, mut free) = (Vec::new(), 0, 0, Vec::new());
    let next = |count: &mut usize| std::mem::replace(count, *count + 1);
    for (index, node) in formula.nodes.iter().enumerate() {
        registers.push(match &node.kind {
            NodeKind::Constant(_) => Register::Chunk(0),
            // Inputs are all gathered before the first loop, so they can't take over a loop's register.
            NodeKind::Input(layout) if let count @ 1.. = Addressing::of(layout, block_length).blocks() => {
                blocks += count;
                Register::Block(blocks - count)
            }
            NodeKind::Op(..) if !uniform[index] && !written.contains(&index) => {
                Register::Block(free.pop().unwrap_or_else(|| next(&mut blocks)))
            }
            _ => Register::Chunk(next(&mut chunks)),
        });
        let NodeKind::Op(_, from) = node.kind else { continue };
        // Operands are freed after the result has its register.
        for operand in from.into_iter().filter(|&operand| readers[operand] == index) {
            let is_kept = matches!(&formula.nodes[operand].kind, NodeKind::Input(it) if Addressing::of(it, block_length) == Addressing::Periodic);
            if let Register::Block(register) = registers[operand]
                && !is_kept
                && !free.contains(&register)
            {
                free.push(register);
            }
        }
    }
    (registers, [chunks, blocks])
}
