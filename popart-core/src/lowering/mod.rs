//! From a graph of primitives to a program.
//!
//! Lowering deals with what all devices share: inputs, outputs, variables, control flow and ops that write their own
//! code. It hands the basic blocks between those to a [`Target`], which fuses, packs and partitions as suits its device.

mod calls;
mod target;
mod twins;

use std::any::Any;
use std::sync::Arc;

use calls::Function;
use rustc_hash::{FxHashMap, FxHashSet};
pub use target::{BasicBlock, Plain, Target};
use twins::{Form, Forms};

use crate::ir::{Control, Graph, Kind, Lowerer, Node, OpCall, Port, Site, TensorId, VariableKind, Way};
use crate::program::{BufferId, Program, Step, Storage, Value};
use crate::types::{Origin, Result, Source, TensorInfo, bail, catch_panic, ensure};

/// What is said of an op that has no [`Way`].
pub const NO_WAY: &str = "it can't run: implement `Expand`, `Compute` or `Grow` for it";

/// The program for a main graph whose ops are expanded, for a device that prefers these `ways`. Its inputs and outputs are
/// numbered as the graph's are.
pub fn lower(graph: &Graph, target: &mut dyn Target, ways: &'static [Way], threads: usize) -> Result<Program> {
    let assigned = |node: &Node| if let Kind::Assign(it) = &node.kind { Some(it.name.clone()) } else { None };
    let mut lowering = Lowering {
        target,
        ways,
        threads,
        program: Program::default(),
        assigned: graph.nodes.iter().filter_map(assigned).collect(),
        variables: FxHashMap::default(),
        updates: FxHashMap::default(),
        forms: Forms::default(),
        functions: FxHashMap::default(),
    };
    let mut port = |op: &'static str, port: &Port, storage: Storage| {
        let source = Source::Text(format!("{op} '{}'", port.name).into());
        let origin = Origin::new(op, source);
        let value = lowering.program.buffer(graph.info(port.tensor).clone(), storage, &origin);
        lowering.program[value.buffer].name = Some(port.name.clone());
        value
    };
    let inputs = Vec::from_iter((0..).zip(&graph.inputs).map(|(at, it)| port("input", it, Storage::Input(at))));
    let outputs = Vec::from_iter((0..).zip(&graph.outputs).map(|(at, it)| port("output", it, Storage::Output(at))));
    let results = lowering.graph(graph, &inputs)?;

    // Variables are written last, so that a run which fails leaves them as they were.
    let mut updates: Vec<_> = lowering.updates.drain().map(|(to, from)| (from, to)).collect();
    updates.sort_unstable();
    lowering.copy_all(pairs(&results, &outputs).chain(updates).collect());
    Ok(lowering.program)
}

struct Lowering<'a> {
    target: &'a mut dyn Target,
    ways: &'static [Way],
    threads: usize,
    program: Program,
    /// The names of the variables that the program writes.
    assigned: FxHashSet<Arc<str>>,
    variables: FxHashMap<Arc<str>, BufferId>,
    /// For each variable's buffer, the one that holds its next value.
    updates: FxHashMap<BufferId, BufferId>,
    forms: Forms,
    /// By the forms of their graphs, and the buffers that they capture.
    functions: FxHashMap<(Form, Vec<BufferId>), Function>,
}

impl Lowering<'_> {
    fn graph(&mut self, graph: &Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        let mut values = vec![None; graph.tensor_count()];
        graph.inputs.iter().zip(inputs).for_each(|(port, input)| values[port.tensor.index()] = Some(input.clone()));
        let last_reads = &last_reads(graph);
        let value = |values: &[Option<Value>], id: &TensorId| {
            values[id.index()].clone().expect("a tensor is lowered before it is read")
        };
        let mut start = 0;
        loop {
            let ends_block =
                |node: &Node| matches!(node.kind, Kind::Op(_) | Kind::Control(_) | Kind::Mode | Kind::Gradient);
            let end =
                graph.nodes[start..].iter().position(ends_block).map_or(graph.nodes.len(), |length| start + length);
            let nodes = self.primitives(graph, &graph.nodes[start..end], &mut values);
            if !nodes.is_empty() {
                let (nodes, program, values, assigned) = (&nodes, &mut self.program, &mut values, &self.assigned);
                self.target.lower(&mut BasicBlock { graph, nodes, program, values, last_reads, end, assigned })?;
            }
            let Some(node) = graph.nodes.get(end) else { break };
            let inputs: Vec<_> = node.inputs.iter().map(|id| value(&values, id)).collect();
            let wanted: Vec<_> = node.outputs.iter().map(|id| last_reads[id.index()] > end).collect();
            let outputs = self.node(node, inputs, &graph.infos(&node.outputs), &wanted);
            let outputs = outputs.map_err(|error| error.at(&node.origin))?;
            node.outputs.iter().zip(outputs).for_each(|(id, output)| values[id.index()] = Some(output));
            start = end + 1;
        }
        for node in &graph.nodes {
            if let Kind::Assign(variable) = &node.kind {
                self.updates.insert(self.variables[&variable.name], value(&values, &node.inputs[0]).buffer);
            }
        }
        for (label, value) in graph.labels().into_iter().zip(&values) {
            if let (Some(label), Some(value)) = (label, value) {
                self.program[value.buffer].name.get_or_insert_with(|| label.clone());
            }
        }
        Ok(graph.outputs.iter().map(|port| value(&values, &port.tensor)).collect())
    }

    /// The primitives among `nodes`. The constants and variables among them get their buffers.
    fn primitives<'g>(&mut self, graph: &Graph, nodes: &'g [Node], values: &mut [Option<Value>]) -> Vec<&'g Node> {
        for node in nodes {
            let storage = match &node.kind {
                Kind::Constant(data) => Storage::Constant(data.clone()),
                Kind::Variable(it) => Storage::Variable {
                    name: it.name.clone(),
                    is_atomic: it.kind != VariableKind::State || it.init.is_atomic,
                },
                _ => continue,
            };
            let value = self.program.buffer(graph.info(node.outputs[0]).clone(), storage, &node.origin);
            if let Kind::Variable(variable) = &node.kind {
                self.program[value.buffer].name = Some(variable.name.clone());
                self.variables.insert(variable.name.clone(), value.buffer);
            }
            values[node.outputs[0].index()] = Some(value);
        }
        nodes.iter().filter(|node| matches!(node.kind, Kind::Primitive(_))).collect()
    }

    fn node(&mut self, node: &Node, inputs: Vec<Value>, outputs: &[TensorInfo], wanted: &[bool]) -> Result<Vec<Value>> {
        let origin = &node.origin;
        match &node.kind {
            Kind::Op(call) => self.op(call, inputs, outputs, origin),
            Kind::Control(Control::Call(graph)) if self.target.shares_code() => {
                self.call(graph, &inputs, wanted, origin)
            }
            Kind::Control(Control::Call(graph)) => self.graph(graph, &inputs),
            Kind::Control(Control::Repeat(count, body)) => {
                self.looped(body, &inputs, origin, |_, steps| Step::Repeat(*count, steps))
            }
            Kind::Control(Control::While(body)) => {
                self.looped(body, &inputs, origin, |carried, steps| Step::While(carried[0].buffer, steps))
            }
            Kind::Control(Control::If([then, otherwise])) => {
                let results = self.program.temporaries(outputs, origin);
                let (then, otherwise) =
                    (self.block(then, &inputs[1..], &results)?, self.block(otherwise, &inputs[1..], &results)?);
                self.program.steps.push(Step::If(inputs[0].buffer, then, otherwise));
                Ok(results)
            }
            kind => bail!("'{kind}' should have been resolved before lowering"),
        }
    }

    fn op(&mut self, call: &OpCall, inputs: Vec<Value>, outputs: &[TensorInfo], origin: &Origin) -> Result<Vec<Value>> {
        let hook = match call.way {
            Some(Way::Compute) => call.schema.compute,
            Some(Way::Grow) => call.schema.grow,
            _ => call.schema.lower,
        };
        let Some(hook) = hook else { bail!("{NO_WAY}") };
        let site = Site { lowerer: self, origin, inputs: &call.spread(inputs), outputs };
        let values = catch_panic(|| hook(&call.attributes, site))?;
        let found: Vec<_> = values.iter().map(|value| value.info.clone()).collect();
        ensure!(found == outputs, "it gives {found:?}, but its shape rule says {outputs:?}");
        Ok(values)
    }

    /// A result that isn't `wanted` is left in the function.
    fn call(&mut self, graph: &Arc<Graph>, arguments: &[Value], wanted: &[bool], call: &Origin) -> Result<Vec<Value>> {
        let (arguments, captured) = arguments.split_at(arguments.len().saturating_sub(graph.captures));
        let key = (self.forms.of(graph), captured.iter().map(|value| value.buffer).collect());
        let inputs = match self.functions.get(&key) {
            Some(function) => function.inputs.clone(),
            None => self.program.temporaries(&graph.port_infos(&graph.inputs[..arguments.len()]), call),
        };
        // The copies are the first tasks, so that the body finds its inputs laid out as the first call's arguments are.
        let copy_in = |(from, to): (&Value, &Value)| self.program.unplaced_copy(from.buffer, to.buffer, call);
        let copies: Vec<_> = arguments.iter().zip(&inputs).map(copy_in).collect();
        if !self.functions.contains_key(&key) {
            let outer = self.program.open_block();
            let outputs = self.graph(graph, &[&inputs, captured].concat())?;
            let body = self.program.close_block(outer);
            self.functions.insert(key.clone(), Function::new(&mut self.program, graph, inputs, outputs, body));
        }
        Ok(self.functions[&key].call(&mut self.program, graph, &copies, wanted, call))
    }

    fn looped(
        &mut self,
        body: &Graph,
        inputs: &[Value],
        origin: &Origin,
        step: impl FnOnce(&[Value], Vec<Step>) -> Step,
    ) -> Result<Vec<Value>> {
        let carried = self.program.temporaries(&body.port_infos(&body.outputs), origin);
        self.copy_all(pairs(inputs, &carried).collect());
        let steps = self.block(body, &[&carried, &inputs[carried.len()..]].concat(), &carried)?;
        self.program.steps.push(step(&carried, steps));
        Ok(carried)
    }

    /// The steps that compute a subgraph and leave its outputs in `results`.
    fn block(&mut self, graph: &Graph, inputs: &[Value], results: &[Value]) -> Result<Vec<Step>> {
        let outer = self.program.open_block();
        let outputs = self.graph(graph, inputs)?;
        self.copy_all(pairs(&outputs, results).collect());
        Ok(self.program.close_block(outer))
    }

    /// Copies from each first buffer to each second, as if all at once.
    fn copy_all(&mut self, mut copies: Vec<(BufferId, BufferId)>) {
        copies.retain(|(from, to)| from != to);
        let overwritten: FxHashSet<_> = copies.iter().map(|(_, to)| *to).collect();
        for (from, _) in copies.iter_mut().filter(|(from, _)| overwritten.contains(from)) {
            let (info, origin) = (self.program[*from].info.clone(), self.program[*from].origin.clone());
            let staged = self.program.temporary(info, &origin).buffer;
            self.program.copy(std::mem::replace(from, staged), staged, &origin);
        }
        for (from, to) in copies {
            let origin = self.program[to].origin.clone();
            self.program.copy(from, to, &origin);
        }
    }
}

impl Lowerer for Lowering<'_> {
    fn program(&mut self) -> &mut Program {
        &mut self.program
    }

    fn ways(&self) -> &'static [Way] {
        self.ways
    }

    fn threads(&self) -> usize {
        self.threads
    }

    fn side_tables(&mut self) -> Option<&mut dyn Any> {
        self.target.side_tables()
    }

    fn inline(&mut self, graph: &Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        self.graph(graph, inputs)
    }
}

fn pairs(from: &[Value], to: &[Value]) -> impl Iterator<Item = (BufferId, BufferId)> {
    from.iter().zip(to).map(|(from, to)| (from.buffer, to.buffer))
}

/// For each tensor, the position of the last node that reads it. Outputs and assignments are read after all nodes.
fn last_reads(graph: &Graph) -> Vec<usize> {
    let mut last = vec![0; graph.tensor_count()];
    for (position, node) in graph.nodes.iter().enumerate() {
        let position = if matches!(node.kind, Kind::Assign(_)) { usize::MAX } else { position };
        node.inputs.iter().for_each(|input| last[input.index()] = position.max(last[input.index()]));
    }
    graph.outputs.iter().for_each(|port| last[port.tensor.index()] = usize::MAX);
    last
}
