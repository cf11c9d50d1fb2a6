//! Giving each value of a formula a place.

use super::floats::{self, Operation};
use super::formula::{Formula, Kind, Value, Work};
use super::steps::{CHUNK, Step};
use crate::{Isa, Layout};

/// The bytes of registers that a task has on its stack.
pub const FRAME_BYTES: usize = 32 << 10;
/// Room for one chunk of any type.
const CHUNK_BYTES: usize = CHUNK * size_of::<u64>();
/// The most elements in a block: enough to hide the cost of calling a step.
const BLOCK_LENGTH: usize = 512;
/// The least elements that are unlikely to be in the second-level cache.
const FETCHED_LENGTH: usize = 1 << 16;
/// The least work, in elements times steps, that is worth handing to another thread.
const TASK_WORK: usize = 1 << 16;

/// A formula's steps, and where their operands are. A slot is the number of one of its nodes.
#[derive(Clone, Debug)]
pub struct Plan {
    pub isa: Isa,
    pub length: usize,
    pub block_length: usize,
    pub slots: Vec<Slot>,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Port>,
    pub block_input: Option<Port>,
    pub block_output: Option<Port>,
    /// The input that is a run and is written to the block as it is.
    pub passed_on: Option<usize>,
    /// The steps whose elements are all equal, which a task runs once, on one chunk.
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

/// A slot that is pointed at memory. Its register holds what can't be used where it lies.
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
    pub access: Access,
}

/// How an input's elements are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// They are all the same one.
    Uniform,
    /// They are consecutive.
    Run,
    /// Its rows are long runs, or long repeats of one element, so blocks end where rows do.
    Rows,
    /// They are collected in a register.
    Gathered,
}

#[derive(Clone, Debug)]
pub enum Instruction {
    Step { step: Step, to: usize, from: [usize; 3] },
    Floats(Vec<Operation>),
}

/// A register, before the length of a block is known.
#[derive(Clone, Copy)]
enum Register {
    Chunk(usize),
    Block(usize),
}

impl Access {
    fn of(layout: &Layout) -> Self {
        let inner = layout.inner();
        let is_long = inner.length >= 2 * BLOCK_LENGTH || (inner.length >= 128 && inner.length.is_multiple_of(CHUNK));
        match (layout.axes.len(), inner.stride) {
            (1, 0) => Self::Uniform,
            (1, 1) => Self::Run,
            (_, 0 | 1) if is_long => Self::Rows,
            _ => Self::Gathered,
        }
    }
}

impl Plan {
    pub fn new(mut formula: Formula) -> Self {
        let block_source = formula.block_output.map(|value| value.node);
        give_outputs_own_steps(&mut formula);
        let written: Vec<_> = formula.outputs.iter().chain(&formula.block_output).map(|value| value.node).collect();
        let (uniform, last_readers) = (uniform_nodes(&formula, &written), last_readers(&formula));
        let (registers, [chunks, blocks]) = allocate(&formula, &written, &uniform, &last_readers);

        let widest = formula.nodes.iter().map(|node| node.size).max().unwrap_or(1);
        let room = FRAME_BYTES.saturating_sub(chunks * CHUNK_BYTES) / (blocks.max(1) * widest);
        assert!(room >= CHUNK, "a formula has too many values in use at once");
        let block_length = BLOCK_LENGTH.min(1 << room.ilog2());
        let offset = |slot: usize| match registers[slot] {
            Register::Chunk(index) => index * CHUNK_BYTES,
            Register::Block(index) => chunks * CHUNK_BYTES + index * block_length * widest,
        };
        let port = |slot: usize| Port { slot, size: formula.nodes[slot].size, register: offset(slot) };

        let mut plan = Self {
            isa: formula.isa,
            length: formula.length,
            block_length,
            slots: Vec::with_capacity(formula.nodes.len()),
            inputs: Vec::new(),
            outputs: formula.outputs.iter().map(|value| port(value.node)).collect(),
            block_input: None,
            block_output: formula.block_output.map(|value| port(value.node)),
            passed_on: None,
            prelude: Vec::new(),
            body: Vec::new(),
            last_readers,
        };
        for (slot, node) in formula.nodes.iter().enumerate() {
            plan.add(&node.kind, port(slot), uniform[slot], &written);
        }
        if plan.length >= FETCHED_LENGTH {
            plan.add_fetches();
        }
        plan.passed_on =
            plan.inputs.iter().position(|input| Some(input.port.slot) == block_source && input.access == Access::Run);
        assert!(plan.block_input.zip(plan.block_output).is_none_or(|(input, output)| input.size == output.size));
        plan
    }

    fn add(&mut self, kind: &Kind, port: Port, uniform: bool, written: &[usize]) {
        match kind {
            Kind::Constant(chunk) => return self.slots.push(Slot::Constant(chunk.clone())),
            Kind::Block => assert!(self.block_input.replace(port).is_none(), "a formula has one block"),
            Kind::Input(layout) => {
                let (extent, access) = (layout.extent(), Access::of(layout));
                self.inputs.push(Input { port, layout: layout.clone(), extent, access });
            }
            &Kind::Step(work, from) => {
                let (list, to) = (if uniform { &mut self.prelude } else { &mut self.body }, port.slot);
                match work {
                    Work::Alone(step) => list.push(Instruction::Step { step, to, from }),
                    Work::Floats(function) => {
                        let mut operations = match list.pop_if(|last| matches!(last, Instruction::Floats(_))) {
                            Some(Instruction::Floats(operations)) => operations,
                            _ => Vec::new(),
                        };
                        let is_spent = |slot: usize| self.last_readers[slot] == to && !written.contains(&slot);
                        floats::append(&mut operations, function, [from[0], from[1]], to, is_spent);
                        list.push(Instruction::Floats(operations));
                    }
                }
            }
        }
        self.slots.push(Slot::Register { offset: port.register, advance: if uniform { 0 } else { CHUNK * port.size } });
    }

    /// Has the first use of each run of memory ask for what comes later, since a loop uses memory in bursts.
    fn add_fetches(&mut self) {
        let runs = self.inputs.iter().filter(|input| input.access == Access::Run).map(|input| &input.port);
        let mut slots: Vec<_> = runs.chain(&self.outputs).map(|port| port.slot).collect();
        for instruction in &mut self.body {
            let Instruction::Floats(operations) = instruction else { continue };
            for operation in std::mem::take(operations) {
                operations.push(operation);
                if let Some(index) = slots.iter().position(|&slot| operation.slot() == Some(slot)) {
                    operations.push(Operation::Fetch(slots.swap_remove(index)));
                }
            }
        }
    }

    pub fn may_share(&self, input: usize, output: usize) -> bool {
        let (input, output) = (&self.inputs[input], self.outputs[output]);
        (input.access, input.layout.offset, input.port.size) == (Access::Run, 0, output.size)
            && self.last_readers[input.port.slot] <= output.slot
    }

    /// The size of the block's elements, if the formula uses it.
    pub fn block_size(&self) -> Option<usize> {
        self.block_input.or(self.block_output).map(|port| port.size)
    }

    pub fn task_length(&self) -> usize {
        (TASK_WORK / self.slots.len().max(1)).max(16 * BLOCK_LENGTH).next_multiple_of(BLOCK_LENGTH)
    }
}

/// Adds copies, so that each output is written by a step of its own, and the block only after it has been read.
fn give_outputs_own_steps(formula: &mut Formula) {
    let is_unclaimed = |formula: &Formula, value: Value, earlier: usize| {
        matches!(formula.nodes[value.node].kind, Kind::Step(..))
            && formula.outputs[..earlier].iter().all(|other| other.node != value.node)
    };
    for index in 0..formula.outputs.len() {
        if !is_unclaimed(formula, formula.outputs[index], index) {
            formula.outputs[index] = formula.copy(formula.outputs[index]);
        }
    }
    if let Some(value) = formula.block_output {
        let block = formula.nodes.iter().position(|node| matches!(node.kind, Kind::Block));
        let is_early = block.is_some_and(|block| last_readers(formula)[block] > value.node);
        if is_early || !is_unclaimed(formula, value, formula.outputs.len()) {
            formula.block_output = Some(formula.copy(value));
        }
    }
}

fn last_readers(formula: &Formula) -> Vec<usize> {
    let mut readers = vec![0; formula.nodes.len()];
    for (reader, node) in formula.nodes.iter().enumerate() {
        if let Kind::Step(_, from) = node.kind {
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
            Kind::Input(layout) => Access::of(layout) == Access::Uniform,
            Kind::Block => false,
            Kind::Constant(_) => true,
            Kind::Step(_, from) => !written.contains(&index) && from.iter().all(|&operand| uniform[operand]),
        });
    }
    uniform
}

/// A register for each node, and how many of a chunk's and of a block's size that takes.
fn allocate(formula: &Formula, written: &[usize], uniform: &[bool], readers: &[usize]) -> (Vec<Register>, [usize; 2]) {
    let (mut registers, mut chunks, mut blocks, mut free) = (Vec::new(), 0, 0, Vec::new());
    let next = |count: &mut usize| std::mem::replace(count, *count + 1);
    for (index, node) in formula.nodes.iter().enumerate() {
        registers.push(match &node.kind {
            Kind::Constant(_) => Register::Chunk(0),
            // Inputs are all gathered before the first step, so they can't take over a step's register.
            Kind::Input(layout) if Access::of(layout) == Access::Gathered => Register::Block(next(&mut blocks)),
            Kind::Step(..) if !uniform[index] && !written.contains(&index) => {
                Register::Block(free.pop().unwrap_or_else(|| next(&mut blocks)))
            }
            _ => Register::Chunk(next(&mut chunks)),
        });
        let Kind::Step(_, from) = node.kind else { continue };
        for operand in from.into_iter().filter(|&operand| readers[operand] == index) {
            if let Register::Block(register) = registers[operand]
                && !free.contains(&register)
            {
                free.push(register);
            }
        }
    }
    (registers, [chunks, blocks])
}
