//! The counter-based random state of stochastic rounding.
//!
//! The key is a pair of counters in a variable. Each run increments the second. Its kernels work on a copy, and each
//! increments the first. So no two roundings draw the same numbers, even in a loop, and a failed run changes nothing.

use crate::ir::{Graph, Init, VariableKind};
use crate::primitives::{Function, Primitive};
use crate::program::{Action, BufferId, Program, Step, Storage, Task, TaskId};
use crate::trace::{self, Settings};
use crate::types::{DataType, Result, TensorData, TensorInfo};

/// The variable whose value at the start of a run keys that run's stochastic rounding.
const ROUNDING_KEY: &str = "popart.rounding_key";

/// The graph with the variable that stochastic rounding needs, which each run increments if it `advances`.
pub fn with_rounding_key(graph: &Graph, advances: bool) -> Result<Graph> {
    trace::trace(Settings::default(), || {
        let first = Init::from_fn(|_, seed| TensorData::from_slice([2], &[seed, 0]));
        let key = trace::variable(VariableKind::Random, ROUNDING_KEY, info(), first);
        if advances {
            let step = trace::constant(ndarray::array![0u64, 1]);
            trace::assign(key, trace::primitive(Primitive::Map(Function::Add), &[key, step]));
        }
        let inputs: Vec<_> =
            graph.inputs.iter().map(|port| trace::input(&port.name, graph.info(port.tensor).clone())).collect();
        let outputs = trace::replay(graph, &inputs, &mut |_, _| None);
        graph.outputs.iter().zip(outputs).for_each(|(port, tensor)| trace::output(&port.name, tensor));
    })
}

pub(super) fn info() -> TensorInfo {
    TensorInfo::new(DataType::U64, [2])
}

/// Makes a program start by filling the kernels' copy of the key.
pub(super) fn fill_first(program: &mut Program, copy: BufferId) {
    let is_key = |storage: &Storage| matches!(storage, Storage::Variable { name, .. } if &**name == ROUNDING_KEY);
    let (key, _) = program.buffers().find(|(_, buffer)| is_key(&buffer.storage)).expect("the graph was given a key");
    let origin = program[copy].origin.clone();
    program.steps.insert(0, Step::Run(TaskId(program.tasks.len())));
    program.tasks.push(Task { origin, fused: Vec::new(), action: Action::Copy, reads: vec![key], writes: vec![copy] });
}
