//! Gives buffers their tile mappings, and tasks their supersteps, while the program is being lowered.
//!
//! A buffer is mapped for its first user. Buffers that are copied from each other before that are joined in a
//! union-find forest, so that they get one mapping and the copy needs no exchange.
//!
//! A copy of a view, a concatenation and a padding are scheduled only once their first reader is known. A product then
//! chooses their layout, so that they are the rearrangement that it would need anyway.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::implementation::Implementation;
use super::model::IpuModel;
use super::options::IpuOptions;
use super::partition::TileMapper;
use super::schedule::{MappedTensor, MappingPolicy, Scheduler};
use crate::primitives::Primitive;
use crate::program::{Action, BufferId, Operation, Program, Storage, TaskId, Value};
use crate::tiles::machine::{Mapping, TileTables};
use crate::types::{Error, Origin, Result, TensorInfo};

pub(super) struct Placement {
    pub tables: TileTables,
    pub model: IpuModel,
    staggers_transfers: bool,
    mapper: TileMapper,
    /// How many of the program's tasks have been looked at.
    seen: usize,
    /// The union-find forest: each buffer's parent. A root keeps the mapping of its tree.
    parents: FxHashMap<BufferId, BufferId>,
    /// What the host or remote memory fills.
    transferred: FxHashSet<BufferId>,
    /// The tasks that wait for their first reader, by their results.
    waiting: BTreeMap<BufferId, Unscheduled>,
}

/// A compute set that has no work yet. Its first reads are `operands`, and its first writes are `results`.
pub(super) struct Unscheduled {
    pub task: TaskId,
    pub how: Arc<Implementation>,
    pub ipu: usize,
    pub operands: Vec<Value>,
    pub results: Vec<BufferId>,
}

impl Placement {
    pub fn new(model: IpuModel, options: &IpuOptions) -> Self {
        Self {
            tables: TileTables { tiles: model.tiles - options.io_tiles, ..TileTables::default() },
            model,
            staggers_transfers: options.staggers_transfers,
            mapper: TileMapper::new(model.chip, model.tiles - options.io_tiles),
            seen: 0,
            parents: FxHashMap::default(),
            transferred: FxHashSet::default(),
            waiting: BTreeMap::new(),
        }
    }

    /// The chip on which an op runs: where it was placed, or else where its largest operand lies.
    pub fn chip_for(&mut self, program: &Program, origin: &Origin, operands: &[Value]) -> Result<usize> {
        let mut placed = Vec::new();
        for value in operands.iter().rev() {
            placed.extend(self.chip_of(program, value.buffer)?.map(|chip| (value.info.bytes(), chip)));
        }
        let inherited = placed.into_iter().max_by_key(|&(bytes, _)| bytes).map_or(0, |(_, chip)| chip);
        Ok(self.marked_chip(origin)?.unwrap_or(inherited))
    }

    /// The chip that a buffer is tied to, if it is yet.
    pub fn chip_of(&mut self, program: &Program, id: BufferId) -> Result<Option<usize>> {
        match (self.mapping(id), &program[id].storage) {
            (Some(mapping), _) => Ok((self.policy(program, id) != MappingPolicy::Immediate).then_some(mapping.chip)),
            (None, Storage::Variable { .. }) => self.marked_chip(&program[id].origin),
            (None, _) => Ok(self.waiting.get(&id).map(|set| set.ipu)),
        }
    }

    /// Gives a compute set its work, now or once its result is read.
    pub fn schedule(&mut self, program: &Program, set: Unscheduled) {
        let read = Vec::from_iter(set.operands.iter().map(|operand| operand.buffer));
        if set.how.plan.is_some() {
            self.give_work(program, &set);
        }
        read.into_iter().for_each(|id| self.settle(program, id));
        match set.how.problem.computation.operation {
            _ if set.how.plan.is_some() => {}
            Operation::Primitive(Primitive::Reshape(_) | Primitive::Concat { .. } | Primitive::Pad(_)) => {
                self.waiting.insert(set.results[0], set);
            }
            _ => self.give_work(program, &set),
        }
    }

    /// Schedules the tasks whose results nothing has read yet.
    pub fn settle_all(&mut self, program: &Program) {
        std::mem::take(&mut self.waiting).values().for_each(|set| self.give_work(program, set));
    }

    /// Schedules the task that writes a buffer, if that is waiting.
    fn settle(&mut self, program: &Program, id: BufferId) {
        self.waiting.remove(&id).inspect(|set| self.give_work(program, set));
    }

    fn give_work(&mut self, program: &Program, Unscheduled { task, how, ipu, operands, results }: &Unscheduled) {
        let reads = operands.iter().map(|value| self.operand(program, value.buffer, &value.info)).collect();
        let writes = results.iter().map(|&id| self.operand(program, id, &program[id].info)).collect();
        let mut scheduler = Scheduler::new(&mut self.mapper, *ipu, reads, writes);
        self.tables.work.insert(*task, scheduler.run(&how.problem, how.plan.as_ref()));
        let Scheduler { reads, result, further_results, .. } = scheduler;
        let buffers = operands.iter().map(|value| value.buffer).chain(results.iter().copied());
        for (id, operand) in buffers.zip(reads.into_iter().chain([result]).chain(further_results)) {
            self.map(id, operand.mapping);
        }
    }

    /// Visits the tasks added since the last call. If either end of a copy is unmapped, it gets the other's mapping.
    pub fn catch_up(&mut self, program: &Program) -> Result<()> {
        for task in (std::mem::replace(&mut self.seen, program.tasks.len())..self.seen).map(TaskId) {
            let task = &program[task];
            match task.action {
                Action::Host(_) => self.transferred.extend(&task.writes),
                Action::Copy => {
                    let (from, to, chip) = (task.reads[0], task.writes[0], self.marked_chip(&task.origin)?);
                    self.settle(program, from);
                    // A variable stays on its own chip, though another is the first to read it.
                    if let Some(home) = self.chip_of(program, from)?.filter(|&home| chip.is_some_and(|it| it != home)) {
                        self.spread(program, from, home);
                    }
                    match (self.mapping(from), self.mapping(to)) {
                        (Some(_), Some(_)) => {}
                        (Some(source), None) => {
                            self.map(to, Some(Mapping { chip: chip.unwrap_or(source.chip), ..source }))
                        }
                        (None, destination @ Some(_)) => self.map(from, destination),
                        (None, None) => {
                            let (from, to) = (self.root(from), self.root(to));
                            self.parents.extend((from != to).then_some((to, from)));
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Spreads the buffers that are still unmapped.
    pub fn finish(&mut self, program: &Program) -> Result<()> {
        self.catch_up(program)?;
        for id in (0..program.buffers.len()).map(BufferId) {
            self.spread(program, id, self.marked_chip(&program[id].origin)?.unwrap_or(0));
            // Copy the root's mapping to the buffer's own row of the table.
            self.map(id, None);
        }
        Ok(())
    }

    /// Spreads a buffer over a chip, unless it is mapped already.
    fn spread(&mut self, program: &Program, id: BufferId, chip: usize) {
        if self.mapping(id).is_none() {
            let mut grid = self.mapper.even_grid(&program[id].info);
            if self.policy(program, id) != MappingPolicy::Plain {
                grid = self.mapper.staggered(grid);
            }
            self.map(id, Some(Mapping { chip, regions: grid.into() }));
        }
    }

    fn marked_chip(&self, origin: &Origin) -> Result<Option<usize>> {
        match (origin.marks.ipu.map(usize::from), self.model.ipus) {
            (Some(chip), ipus) if chip >= ipus => {
                Err(Error::new(format_args!("it is placed on IPU {chip}, but the device has only {ipus}")).at(origin))
            }
            (chip, _) => Ok(chip),
        }
    }

    fn operand(&mut self, program: &Program, id: BufferId, info: &TensorInfo) -> MappedTensor {
        MappedTensor { info: info.clone(), mapping: self.mapping(id), policy: self.policy(program, id) }
    }

    fn policy(&self, program: &Program, id: BufferId) -> MappingPolicy {
        match program[id].storage {
            Storage::Constant(_) if program[id].info.elements() == 1 => MappingPolicy::Immediate,
            Storage::Constant(_) | Storage::Variable { .. } => MappingPolicy::Staggered,
            Storage::Input(_) if self.staggers_transfers => MappingPolicy::Offset,
            _ if self.staggers_transfers && self.transferred.contains(&id) => MappingPolicy::Offset,
            _ => MappingPolicy::Plain,
        }
    }

    fn mapping(&mut self, id: BufferId) -> Option<Mapping> {
        let root = self.root(id);
        self.tables.mappings.get(&id).or_else(|| self.tables.mappings.get(&root)).cloned()
    }

    /// Maps a buffer and its copies, unless it is mapped already.
    fn map(&mut self, id: BufferId, mapping: Option<Mapping>) {
        let Some(mapping) = self.mapping(id).or(mapping) else { return };
        for id in [id, self.root(id)] {
            self.tables.mappings.entry(id).or_insert_with(|| mapping.clone());
        }
    }

    /// The root of a buffer's tree, which then becomes its parent.
    fn root(&mut self, id: BufferId) -> BufferId {
        let mut root = id;
        while let Some(&source) = self.parents.get(&root) {
            root = source;
        }
        self.parents.extend((root != id).then_some((id, root)));
        root
    }
}
