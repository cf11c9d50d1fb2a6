//! Calls, on a device that shares code.
//!
//! A function has buffers of its own for its arguments and results, and reads what it captures in place. Copies are made
//! just in time: the body is called in parts, each argument is copied in before the first part that reads it, and each
//! result out after the last that uses it. So a layer's weights are never all there twice.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::twins::site_origins;
use crate::ir::Graph;
use crate::program::{BufferId, CallSite, CallStack, Program, Step, TaskId, Value};
use crate::types::{Marks, Origin};

/// A subgraph that has been lowered, for itself and its twins.
pub(super) struct Function {
    graph: Arc<Graph>,
    pub inputs: Vec<Value>,
    outputs: Vec<Value>,
    /// How its inputs and outputs are used, if they are.
    uses: FxHashMap<BufferId, Uses>,
    /// Each part's number among the program's functions, by the position of its first step.
    parts: Vec<(usize, usize)>,
    /// Those of its tasks.
    origins: FxHashSet<Origin>,
}

/// The steps of a body that use a buffer.
struct Uses {
    first: usize,
    end: usize,
    /// The op that is the first to read it, or that makes it.
    origin: Origin,
}

impl Function {
    pub fn new(
        program: &mut Program,
        graph: &Arc<Graph>,
        inputs: Vec<Value>,
        outputs: Vec<Value>,
        body: Vec<Step>,
    ) -> Self {
        let ports: FxHashSet<_> = inputs.iter().chain(&outputs).map(|value| value.buffer).collect();
        let (mut uses, mut origins) = (FxHashMap::default(), FxHashSet::default());
        for (position, step) in body.iter().enumerate() {
            let mut note = |buffer: BufferId, origin: &Origin| {
                let first = || Uses { first: position, end: 0, origin: origin.clone() };
                uses.entry(buffer).or_insert_with(first).end = position + 1;
            };
            program.visit(std::slice::from_ref(step), CallStack::default(), &mut |task, origin| {
                task.reads.iter().chain(&task.writes).filter(|id| ports.contains(id)).for_each(|&id| note(id, origin));
                origins.insert(origin);
            });
            conditions(program, step)
                .into_iter()
                .filter(|id| ports.contains(id))
                .for_each(|id| note(id, &program[id].origin));
        }
        let origins = origins.into_iter().cloned().collect();
        let used = |value: &Value| uses.get(&value.buffer);
        let cuts =
            inputs.iter().filter_map(used).map(|it| it.first).chain(outputs.iter().filter_map(used).map(|it| it.end));
        let (cuts, mut body, mut parts) =
            (BTreeSet::from_iter(cuts.chain([0, body.len()])), body.into_iter(), Vec::new());
        for (&start, &end) in cuts.iter().zip(cuts.iter().skip(1)) {
            parts.push((start, program.functions.len()));
            program.functions.push(body.by_ref().take(end - start).collect());
        }
        Self { graph: graph.clone(), inputs, outputs, uses, parts, origins }
    }

    /// Adds the steps of a call of a twin, whose arguments these tasks copy in.
    pub fn call(
        &self,
        program: &mut Program,
        twin: &Arc<Graph>,
        copies: &[TaskId],
        wanted: &[bool],
        call: &Origin,
    ) -> Vec<Value> {
        let site = CallSite(Arc::new(site_origins(&self.origins, &self.graph, twin, call)));
        // A copy is credited to the op that it serves, but runs on the call's chip and in its stage.
        let credited =
            |op: &Origin| Origin { marks: Marks { backward: op.marks.backward, ..call.marks }, ..op.clone() };
        let serving = |uses: &Uses| credited(site.0.get(&uses.origin).unwrap_or(&uses.origin));

        // At each position, results leave before arguments come, and both before the next part.
        let (mut steps, mut passed, mut results) = (Vec::new(), FxHashMap::default(), FxHashMap::default());
        for &copy in copies {
            let (argument, input) = (program[copy].reads[0], program[copy].writes[0]);
            let (uses, maker) = (self.uses.get(&input), credited(&program[argument].origin));
            program[copy].origin = uses.map_or_else(|| maker.clone(), serving);
            steps.push((uses.map_or((0, 0), |it| (it.first, 2)), Step::Run(copy)));
            passed.insert(input, maker);
        }
        let mut result = |output: BufferId| {
            *results.entry(output).or_insert_with(|| {
                let uses = self.uses.get(&output);
                let origin = passed.get(&output).cloned().or_else(|| uses.map(serving));
                let origin = origin.unwrap_or_else(|| credited(&program[output].origin));
                let result = program.temporary(program[output].info.clone(), &origin).buffer;
                steps.push((
                    (uses.map_or(0, |it| it.end), 1),
                    Step::Run(program.unplaced_copy(output, result, &origin)),
                ));
                result
            })
        };
        let outputs = self.outputs.iter().zip(wanted);
        let values = outputs.map(|(it, &is_wanted)| Value {
            buffer: if is_wanted { result(it.buffer) } else { it.buffer },
            ..it.clone()
        });
        let values = values.collect();
        steps.extend(self.parts.iter().map(|&(start, number)| ((start, 3), Step::Call(number, site.clone()))));
        steps.sort_by_key(|(order, _)| *order);
        program.steps.extend(steps.into_iter().map(|(_, step)| step));
        values
    }
}

/// The buffers that decide a step's loops and branches.
fn conditions(program: &Program, step: &Step) -> Vec<BufferId> {
    let (own, bodies): (_, [&[Step]; 2]) = match step {
        Step::Run(_) => return Vec::new(),
        Step::Repeat(_, body) => (None, [body, &[]]),
        Step::While(condition, body) => (Some(*condition), [body, &[]]),
        Step::If(condition, then, otherwise) => (Some(*condition), [then, otherwise]),
        Step::Call(function, _) => (None, [&program.functions[*function], &[]]),
    };
    bodies.into_iter().flatten().flat_map(|step| conditions(program, step)).chain(own).collect()
}
