//! Gives buffers their chips and tiles, and tasks their work, as the program grows.

use rustc_hash::{FxHashMap, FxHashSet};

use super::layout::Layouts;
use super::model::IpuModel;
use super::options::IpuOptions;
use super::recipes::Recipe;
use super::schedule::{Operand, Placing, Schedule};
use crate::program::{Action, BufferId, Program, Storage, TaskId, Value};
use crate::tiles::machine::{Mapping, TileTables};
use crate::types::{Error, Origin, Result, TensorInfo};

pub(super) struct Placement {
    pub tables: TileTables,
    pub model: IpuModel,
    offsets_transfers: bool,
    layouts: Layouts,
    /// How many of the program's tasks have been looked at.
    seen: usize,
    /// Buffers that were copied from others before either had a mapping. They will share their first user's.
    copied_from: FxHashMap<BufferId, BufferId>,
    /// What the host or remote memory fills.
    transferred: FxHashSet<BufferId>,
}

impl Placement {
    pub fn new(model: IpuModel, options: &IpuOptions) -> Self {
        Self {
            tables: TileTables { tiles: model.tiles - options.io_tiles, ..TileTables::default() },
            model,
            offsets_transfers: options.offsets_transfers,
            layouts: Layouts::new(model.tiles - options.io_tiles),
            seen: 0,
            copied_from: FxHashMap::default(),
            transferred: FxHashSet::default(),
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
            (Some(mapping), _) => Ok((self.placing(program, id) != Placing::Immediate).then_some(mapping.chip)),
            (None, Storage::Variable { .. }) => self.marked_chip(&program[id].origin),
            (None, _) => Ok(None),
        }
    }

    /// Gives a task its work. Its first reads are `operands`, and its first write is the result.
    pub fn schedule(&mut self, program: &Program, task: TaskId, recipe: &Recipe, ipu: usize, operands: &[Value]) {
        let written = program[task].writes[0];
        let reads = operands.iter().map(|value| self.operand(program, value.buffer, &value.info)).collect();
        let result = self.operand(program, written, &program[written].info);
        let mut schedule = Schedule::new(&mut self.layouts, self.model.chip, ipu, reads, result);
        self.tables.work.insert(task, schedule.run(&recipe.problem.primitive, recipe.plan.as_ref()));
        let Schedule { reads, result, .. } = schedule;
        for (id, operand) in operands.iter().map(|value| value.buffer).zip(reads).chain([(written, result)]) {
            self.map(id, operand.mapping);
        }
    }

    /// Looks at the tasks that have been added meanwhile. A copy's two buffers are laid out alike, if either still can be.
    pub fn catch_up(&mut self, program: &Program) -> Result<()> {
        for task in (std::mem::replace(&mut self.seen, program.tasks.len())..self.seen).map(TaskId) {
            let task = &program[task];
            match task.action {
                Action::Host(_) => self.transferred.extend(&task.writes),
                Action::Copy => {
                    let (from, to, chip) = (task.reads[0], task.writes[0], self.marked_chip(&task.origin)?);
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
                            let (from, to) = (self.leader(from), self.leader(to));
                            self.copied_from.extend((from != to).then_some((to, from)));
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Spreads the buffers that nothing has laid out.
    pub fn finish(&mut self, program: &Program) -> Result<()> {
        self.catch_up(program)?;
        for id in (0..program.buffers.len()).map(BufferId) {
            self.spread(program, id, self.marked_chip(&program[id].origin)?.unwrap_or(0));
            self.map(id, None);
        }
        Ok(())
    }

    /// Spreads a buffer over a chip, unless it is mapped already.
    fn spread(&mut self, program: &Program, id: BufferId, chip: usize) {
        if self.mapping(id).is_none() {
            let mut grid = self.layouts.even_grid(&program[id].info);
            if self.placing(program, id) != Placing::Plain {
                grid = self.layouts.moved_along(grid);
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

    fn operand(&mut self, program: &Program, id: BufferId, info: &TensorInfo) -> Operand {
        Operand { info: info.clone(), mapping: self.mapping(id), placing: self.placing(program, id) }
    }

    fn placing(&self, program: &Program, id: BufferId) -> Placing {
        match program[id].storage {
            Storage::Constant(_) if program[id].info.elements() == 1 => Placing::Immediate,
            Storage::Constant(_) | Storage::Variable { .. } => Placing::Staggered,
            Storage::Input(_) if self.offsets_transfers => Placing::Offset,
            _ if self.offsets_transfers && self.transferred.contains(&id) => Placing::Offset,
            _ => Placing::Plain,
        }
    }

    fn mapping(&mut self, id: BufferId) -> Option<Mapping> {
        let leader = self.leader(id);
        self.tables.mappings.get(&id).or_else(|| self.tables.mappings.get(&leader)).cloned()
    }

    /// Maps a buffer and its copies, unless it is mapped already.
    fn map(&mut self, id: BufferId, mapping: Option<Mapping>) {
        let Some(mapping) = self.mapping(id).or(mapping) else { return };
        for id in [id, self.leader(id)] {
            self.tables.mappings.entry(id).or_insert_with(|| mapping.clone());
        }
    }

    /// The buffer that keeps the mapping for all of a set of copies.
    fn leader(&mut self, id: BufferId) -> BufferId {
        let mut leader = id;
        while let Some(&source) = self.copied_from.get(&leader) {
            leader = source;
        }
        self.copied_from.extend((leader != id).then_some((id, leader)));
        leader
    }
}
