//! Variables in streaming memory, which tiles hold only while they use them.

use std::mem::take;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::program::{Action, Buffer, BufferId, Operation, Program, Step, Storage, TaskId};
use crate::tiles::machine::TileTables;

/// What streams through an elementwise compute set takes at most one part in this many of a tile.
const MEMORY_SHARE: usize = 16;

/// Takes the variables that are marked `remote` off the tiles. The copies to and from them then cross the host's link.
pub(super) fn move_off_chip(program: &mut Program, tables: &mut TileTables, tile_bytes: usize) {
    let remote: Vec<_> = program.buffers().filter(|(_, buffer)| is_remote(buffer)).map(|(id, _)| id).collect();
    if remote.is_empty() {
        return;
    }
    store_early(program);
    for function in 0..program.functions.len() {
        let steps = take(&mut program.functions[function]);
        program.functions[function] = with_loads(program, tables, steps);
    }
    let steps = take(&mut program.steps);
    program.steps = with_loads(program, tables, steps);
    remote.iter().for_each(|id| _ = tables.mappings.remove(id));
    split_serially(program, tables, tile_bytes / MEMORY_SHARE);
}

/// A scalar isn't worth a transfer.
fn is_remote(buffer: &Buffer) -> bool {
    buffer.origin.marks.remote && matches!(buffer.storage, Storage::Variable { .. }) && buffer.info.elements() > 1
}

/// Variables are written last. So that their next values needn't wait on the tiles, each leaves as soon as it is made.
fn store_early(program: &mut Program) {
    let mut writers = vec![0; program.buffers.len()];
    program.tasks.iter().flat_map(|task| &task.writes).for_each(|id| writers[id.0] += 1);
    let mut stores = FxHashMap::<_, Vec<_>>::default();
    for (id, task) in program.tasks.iter().enumerate().filter(|(_, task)| task.action == Action::Copy) {
        if is_remote(&program[task.writes[0]]) && writers[task.reads[0].0] == 1 {
            stores.entry(task.reads[0]).or_default().push(TaskId(id));
        }
    }
    for step in take(&mut program.steps) {
        let written = if let Step::Run(task) = step { program[task].writes.clone() } else { Vec::new() };
        program.steps.push(step);
        for (next, store) in
            written.into_iter().flat_map(|id| stores.get(&id).into_iter().flatten().map(move |it| (id, it)))
        {
            let staged = like(program, program[*store].writes[0]);
            program.copy(next, staged, &program[next].origin.clone());
            program[*store].reads[0] = staged;
        }
    }
}

/// The same steps, with a load before each task that reads a remote variable.
fn with_loads(program: &mut Program, tables: &mut TileTables, steps: Vec<Step>) -> Vec<Step> {
    let outer = program.open_block();
    for step in steps {
        let mut nested = |steps| with_loads(program, tables, steps);
        let step = match step {
            Step::Repeat(rounds, body) => Step::Repeat(rounds, nested(body)),
            Step::While(condition, body) => Step::While(condition, nested(body)),
            Step::If(condition, then, otherwise) => Step::If(condition, nested(then), nested(otherwise)),
            // A copy is a load as it is.
            Step::Run(task) if program[task].action != Action::Copy => {
                let (origin, mut loaded) = (program[task].origin.clone(), FxHashMap::default());
                for index in 0..program[task].reads.len() {
                    let variable = program[task].reads[index];
                    if is_remote(&program[variable]) {
                        program[task].reads[index] = *loaded.entry(variable).or_insert_with(|| {
                            let copy = like(program, variable);
                            tables.mappings.insert(copy, tables.mappings[&variable].clone());
                            program.copy(variable, copy, &origin);
                            copy
                        });
                    }
                }
                step
            }
            step => step,
        };
        program.steps.push(step);
    }
    program.close_block(outer)
}

/// An elementwise compute set needs only a slice at a time of what is loaded for it, or is stored straight after it. So the
/// optimiser's state of a large table is never whole on the tiles.
fn split_serially(program: &Program, tables: &mut TileTables, limit: usize) {
    let (mut readers, mut is_moved) = (vec![0; program.buffers.len()], vec![false; program.buffers.len()]);
    for task in &program.tasks {
        FxHashSet::from_iter(&task.reads).into_iter().for_each(|id| readers[id.0] += 1);
        if task.action == Action::Copy {
            let [from, to] = [task.reads[0], task.writes[0]];
            is_moved[to.0] |= is_remote(&program[from]);
            is_moved[from.0] |= !tables.mappings.contains_key(&to);
        }
    }
    for task in &program.tasks {
        let Action::Compute(computation) = &task.action else { continue };
        let is_streamed = |id: &&BufferId| {
            is_moved[id.0] && readers[id.0] == 1 && program[**id].info.elements() == computation.result.elements()
        };
        let all = task.reads.iter().chain(&task.writes).filter(|_| computation.operation == Operation::Map);
        let streamed: FxHashSet<_> = all.filter(is_streamed).collect();
        let bytes: usize = streamed.iter().map(|&&id| program[id].info.bytes()).sum();
        let slices = (bytes / tables.tiles).div_ceil(limit);
        tables.slices.extend(streamed.into_iter().filter(|_| slices > 1).map(|&id| (id, slices)));
    }
}

/// A temporary that reports list under a variable's name.
fn like(program: &mut Program, variable: BufferId) -> BufferId {
    program.buffers.push(Buffer { storage: Storage::Temporary, ..program[variable].clone() });
    BufferId(program.buffers.len() - 1)
}
