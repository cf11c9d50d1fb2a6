//! Watching runs: counting their batches and decisions, and checking their floats.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::linked::Linked;
use crate::compile::SessionOptions;
use crate::program::{Action, BufferId, Program, Storage, TaskId};
use crate::runtime::{Decisions, Observer};
use crate::types::{Bits, DataType, Element, Result, TensorData, bail, with_element};

/// What has been seen of a session's runs.
#[derive(Default)]
pub(super) struct Watch {
    /// How many have got as far as writing their variables.
    pub runs: u64,
    /// What has gone into making programs.
    pub compile_time: Duration,
    /// The programs that the last step ran, if they have profilers, the latest last.
    pub tallies: Vec<Tally>,
    checks_floats: bool,
    /// The buffers whose infinities come from a constant, as a mask's do.
    meant_infinite: FxHashSet<BufferId>,
}

/// How one program ran in the last step.
pub(super) struct Tally {
    pub linked: Arc<Linked>,
    pub batches: usize,
    pub decisions: Decisions,
}

impl Watch {
    pub fn begin_step(&mut self) {
        self.tallies.clear();
    }

    /// The observer for a run, if anything needs one.
    pub fn observer(&mut self, linked: &Arc<Linked>, options: &SessionOptions) -> Option<&mut dyn Observer> {
        let program = &linked.executable.program;
        if linked.profiler.is_some() {
            let earlier = self.tallies.iter().position(|tally| Arc::ptr_eq(&tally.linked, linked));
            let (batches, decisions) = earlier
                .map(|at| self.tallies.remove(at))
                .map_or_else(Default::default, |tally| (tally.batches, tally.decisions));
            self.tallies.push(Tally { linked: linked.clone(), batches: batches + 1, decisions });
        }
        self.checks_floats = options.enable_floating_point_checks;
        if !(self.checks_floats || linked.profiler.is_some()) {
            return None;
        }
        let is_infinite = |data: &TensorData| non_finite(data.data_type(), data.bytes()).is_some();
        let buffers = program.buffers().filter(|_| self.checks_floats);
        let meant = buffers.filter(|(_, it)| matches!(&it.storage, Storage::Constant(data) if is_infinite(data)));
        self.meant_infinite = meant.map(|(id, _)| id).collect();
        Some(self)
    }
}

impl Observer for Watch {
    fn decided(&mut self, condition: BufferId, holds: bool) {
        if let Some(tally) = self.tallies.last_mut() {
            tally.decisions.entry(condition).or_default()[usize::from(holds)] += 1;
        }
    }

    fn ran(&mut self, program: &Program, id: TaskId, writes: &[&mut [u8]]) -> Result<()> {
        let task = &program[id];
        if !self.checks_floats {
            return Ok(());
        }
        let is_meant = task.reads.iter().any(|read| self.meant_infinite.contains(read));
        for (&write, bytes) in task.writes.iter().zip(writes) {
            match non_finite(program[write].info.data_type(), bytes) {
                Some((_, value)) if is_meant && value.is_infinite() => _ = self.meant_infinite.insert(write),
                Some((index, value)) if !matches!(task.action, Action::Copy) => {
                    bail!("floating-point check: element {index} of {} is {value}", program[write].info)
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// The position and value of the first NaN, or else of the first infinity.
fn non_finite(data_type: DataType, bytes: &[u8]) -> Option<(usize, f64)> {
    with_element!(data_type, T => {
        let values = T::from_bytes(bytes).iter().map(|&element| Element::to_f64(element)).enumerate();
        values.filter(|(_, value)| data_type.is_float() && !value.is_finite()).min_by_key(|(_, value)| !value.is_nan())
    }, _ => None)
}
