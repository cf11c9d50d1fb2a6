//! Writing checked tile code into a program.

mod batches;
mod buffers;
mod compute_set;
mod copy;
mod estimate;

use std::sync::Arc;

use buffers::TaskBuffers;
pub(super) use compute_set::ComputeSetKernel;
use copy::{ViewCopy, Zeros};
pub(super) use estimate::estimates;

use super::code::{Callee, Footprint, Line, Sequence, Statement, TileCode, TileVariable, expanded};
use super::machine::mapping::{Interval, Regions};
use super::machine::{Mapping, TileTables, Work};
use super::view::Elements;
use crate::ir::{Lowerer, Site};
use crate::program::{self, BufferId, Custom, Kernel, Request, Step, Storage, TaskId, Value};
use crate::trace::Expansion;
use crate::types::{Origin, Result, Source, ensure};

/// The device's tables, if it has tiles.
pub(super) fn tables(lowerer: &mut dyn Lowerer) -> Option<&mut TileTables> {
    lowerer.side_tables()?.downcast_mut()
}

/// Writes the code at an op's site, and gives its outputs.
pub(super) fn emit(code: &TileCode, site: Site<'_>) -> Result<Vec<Value>> {
    let Site { lowerer, origin, inputs, .. } = site;
    let tiles = tables(lowerer).map(|tables| tables.tiles);
    if let Some(tiles) = tiles {
        ensure!(code.tiles <= tiles, "it is for {} tiles, but the device has {tiles} that compute", code.tiles);
    }
    let chip = tiles.map(|_| origin.marks.ipu.unwrap_or(0).into());
    let (values, tasks) = (vec![None; code.variables.len()], vec![None; code.sets.len()]);
    let mut emitter = Emitter { code, lowerer, origin, chip, values, tasks };
    code.inputs.iter().zip(inputs.iter().flatten()).for_each(|(&variable, input)| emitter.input(variable, input));
    for variable in (0..code.variables.len()).filter(|&variable| code.variables[variable].usage.needs_zeros) {
        let footprint = Footprint::new([], [code.whole(variable)]);
        let work = chip.map(|chip| Work { chip, ..Work::default() });
        emitter.compute(custom("zeros", Zeros), &footprint, work, origin);
    }
    code.statements.iter().try_for_each(|statement| emitter.statement(statement))?;
    Ok(code.outputs.iter().map(|&variable| emitter.value(variable)).collect())
}

struct Emitter<'a> {
    code: &'a TileCode,
    lowerer: &'a mut dyn Lowerer,
    origin: &'a Origin,
    /// The chip that the code is placed on, if the device has tiles.
    chip: Option<usize>,
    /// For each variable, once it is used.
    values: Vec<Option<Value>>,
    /// For each compute set, once it is executed.
    tasks: Vec<Option<TaskId>>,
}

impl Emitter<'_> {
    /// An input is read where it lies, unless the code writes it or cares where it is.
    fn input(&mut self, variable: usize, input: &Value) {
        let TileVariable { usage, tiles, .. } = &self.code.variables[variable];
        if !usage.is_written && tiles.is_none() {
            self.values[variable] = Some(input.clone());
        } else {
            let buffer = self.mapped(variable);
            self.lowerer.program().copy(input.buffer, buffer, self.origin);
        }
    }

    fn statement(&mut self, (statement, line): &(Statement, Line)) -> Result<()> {
        let step = match statement {
            Statement::Execute(set) => return self.execute(*set, &self.origin_at("execute", line)),
            Statement::Copy(from, to) => {
                self.copy(from, to, &self.origin_at("copy", line));
                return Ok(());
            }
            Statement::Call(callee, inputs, outputs) => return self.call(callee, inputs, outputs, line),
            Statement::Repeat(0, _) => return Ok(()),
            Statement::Repeat(count, body) => Step::Repeat(*count, self.block(body)?),
            Statement::While(flag, body) => Step::While(self.value(*flag).buffer, self.block(body)?),
            Statement::If(flag, a, b) => Step::If(self.value(*flag).buffer, self.block(a)?, self.block(b)?),
        };
        self.lowerer.program().steps.push(step);
        Ok(())
    }

    fn block(&mut self, statements: &Sequence) -> Result<Vec<Step>> {
        let outer = self.lowerer.program().open_block();
        let outcome = statements.iter().try_for_each(|statement| self.statement(statement));
        let steps = self.lowerer.program().close_block(outer);
        outcome.map(|()| steps)
    }

    fn execute(&mut self, index: usize, origin: &Origin) -> Result<()> {
        let set = &self.code.sets[index];
        if let Some(task) = self.tasks[index] {
            self.lowerer.program().steps.push(Step::Run(task));
        } else if !set.vertices.is_empty() {
            let threads = self.lowerer.threads();
            let (kernel, work) = match self.chip {
                Some(chip) => {
                    ComputeSetKernel::for_chip(set.clone(), chip, threads).map(|(it, work)| (it, Some(work)))?
                }
                None => (ComputeSetKernel::for_host(set.clone(), threads), None),
            };
            let name = format!("compute set {}, {} vertices", set.name, kernel.vertex_count());
            self.tasks[index] = Some(self.compute(custom(&name, kernel), set.footprint(), work, origin));
        }
        Ok(())
    }

    fn copy(&mut self, from: &Elements, to: &Elements, origin: &Origin) {
        match (&from.regions[..], &to.regions[..]) {
            ([], _) => {}
            ([(_, a)], [(_, b)]) if *a == self.code.whole(a.variable) && *b == self.code.whole(b.variable) => {
                let (from, to) = (self.value(a.variable).buffer, self.value(b.variable).buffer);
                self.lowerer.program().copy(from, to, origin);
            }
            _ => {
                let footprint = &Footprint::new(from.regions(), to.regions());
                let copy = ViewCopy::new(from, to, footprint);
                let work = self.chip.map(|chip| {
                    let held = |&variable: &usize| (variable, mapping(self.code, variable, chip).regions.intervals());
                    copy.work(from, &copy.buffers.writes.iter().map(held).collect(), chip)
                });
                self.compute(custom("copy of views", copy), footprint, work, origin);
            }
        }
    }

    fn call(&mut self, callee: &Callee, inputs: &[usize], outputs: &[usize], line: Line) -> Result<()> {
        let origin = self.origin_at("call", line);
        let inputs: Vec<_> = inputs.iter().map(|&variable| self.value(variable)).collect();
        let outputs: Vec<_> = outputs.iter().map(|&variable| self.value(variable).buffer).collect();
        match callee {
            Callee::Host(handle) => {
                let (request, reads) = (Request::Function(handle.clone()), inputs.iter().map(|it| it.buffer).collect());
                self.lowerer.program().run(program::Action::Host(request), reads, outputs, &origin);
            }
            Callee::Ops(graph) => {
                let graph = expanded(graph, Expansion::Preferring(self.lowerer.ways()))?;
                for (result, output) in self.lowerer.inline(&graph, &inputs)?.into_iter().zip(outputs) {
                    self.lowerer.program().copy(result.buffer, output, &origin);
                }
            }
        }
        Ok(())
    }

    fn compute(&mut self, code: Custom, footprint: &Footprint, work: Option<Work>, origin: &Origin) -> TaskId {
        let TaskBuffers { mut reads, writes } = TaskBuffers::new(footprint);
        // A partial write must preserve the other elements, so it also counts as a read.
        for (&variable, ranges) in &footprint.writes {
            if ranges.first() != Some(&self.code.whole(variable).elements) && !footprint.reads.contains_key(&variable) {
                reads.push(variable);
            }
        }
        let writes = writes.into_iter().map(|variable| self.mapped(variable)).collect();
        let reads = reads.into_iter().map(|variable| self.value(variable).buffer).collect();
        let task = self.lowerer.program().run(program::Action::Custom(code), reads, writes, origin);
        if let (Some(tables), Some(work)) = (tables(self.lowerer), work) {
            tables.work.insert(task, work);
        }
        task
    }

    fn value(&mut self, index: usize) -> Value {
        if let Some(value) = &self.values[index] {
            return value.clone();
        }
        let TileVariable { name, info, line, constant, tiles, .. } = &self.code.variables[index];
        let origin = line.map_or_else(|| self.origin.clone(), |line| self.origin_at("variable", line));
        let program = self.lowerer.program();
        let value =
            program.buffer(info.clone(), constant.clone().map_or(Storage::Temporary, Storage::Constant), &origin);
        program[value.buffer].name = line.map(|_| name.clone());
        let value = self.values[index].insert(value).clone();
        if tiles.is_some() {
            self.mapped(index);
        }
        value
    }

    /// A variable's buffer. Unless that has a mapping or the device has no tiles, it now gets the variable's.
    fn mapped(&mut self, variable: usize) -> BufferId {
        let buffer = self.value(variable).buffer;
        if let (Some(tables), Some(chip)) = (tables(self.lowerer), self.chip) {
            tables.mappings.entry(buffer).or_insert_with(|| mapping(self.code, variable, chip));
        }
        buffer
    }

    /// An op's tile code is credited to the op, and a program of its own to each of its lines.
    fn origin_at(&self, op: &'static str, line: Line) -> Origin {
        match self.code.is_standalone {
            true => Origin { op, source: Source::Code(line), ..self.origin.clone() },
            false => self.origin.clone(),
        }
    }
}

/// Where a variable is, or else a linear mapping.
fn mapping(code: &TileCode, variable: usize, chip: usize) -> Mapping {
    let TileVariable { info, tiles, .. } = &code.variables[variable];
    let linear = Mapping::linear(chip, info.data_type(), info.elements(), code.tiles);
    let Some(tiles) = tiles else { return linear };
    let intervals: Vec<_> = tiles.iter().map(|(range, &tile)| Interval { elements: range.clone(), tile }).collect();
    // Prefer a grid, since built-in ops can keep such a mapping, but must rearrange a list of intervals.
    let is_linear = *linear.regions.intervals() == *intervals;
    if is_linear { linear } else { Mapping { chip, regions: Regions::listed(intervals) } }
}

fn custom(name: &str, kernel: impl Kernel + 'static) -> Custom {
    Custom { name: name.into(), kernel: Arc::new(kernel) }
}
