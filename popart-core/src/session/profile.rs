//! What a session's programs take: estimated by the device, or measured.

use std::sync::Arc;
use std::time::Duration;

use super::Session;
use super::linked::Linked;
use crate::compile::Variant;
use crate::devices::Profiler;
use crate::profile::Profile;
use crate::types::{Origin, Result, bail, ensure};

impl Session {
    /// The estimated cycles and memory of the program that the IPU model last ran or compiled, over all the batches
    /// of that step. It is there even if the program didn't fit.
    ///
    /// If there is none yet, one is compiled for the shapes that the model or its
    /// [`InputShapeInfo`](crate::compile::InputShapeInfo) gives. That needs no data, and nothing is run.
    pub fn profile(&mut self) -> Result<Profile> {
        let linked = self.latest()?;
        let Some(profiler) = &linked.profiler else { bail!("only a session on the IPU model has a profile") };
        Ok(self.profile_of(&linked, &**profiler))
    }

    /// The estimated cycles of the last `call`, `step` or `run` on the IPU model. It needs the option
    /// `instrument_with_hardware_cycle_counter`.
    pub fn cycle_count(&self) -> Result<u64> {
        let is_counting = self.options().instrument_with_hardware_cycle_counter;
        ensure!(is_counting, "cycle_count needs the option instrument_with_hardware_cycle_counter");
        ensure!(self.shared.compiler.backend.capabilities().profiles, "only a session on the IPU model counts cycles");
        ensure!(!self.watch.tallies.is_empty(), "cycle_count needs a run before it");
        let programs = self.watch.tallies.iter().map(|tally| &tally.linked);
        Ok(programs.filter_map(|it| Some(self.profile_of(it, it.profiler.as_deref()?).cycles.total)).sum())
    }

    /// Tells the device's profiler that a run has ended.
    pub(super) fn report_run(&self, linked: &Arc<Linked>) -> Result<()> {
        linked.profiler.iter().try_for_each(|profiler| profiler.report_run(&|| self.profile_of(linked, &**profiler)))
    }

    /// A program's profile as it ran in the last step, or else as it would in one.
    fn profile_of(&self, linked: &Arc<Linked>, profiler: &dyn Profiler) -> Profile {
        if let Some(tally) = self.watch.tallies.iter().find(|tally| Arc::ptr_eq(&tally.linked, linked)) {
            return profiler.profile(&linked.executable, tally.batches, Some(&tally.decisions));
        }
        let (Variant { entry, micro_batches, .. }, compiler) = (linked.variant, &self.shared.compiler);
        // Outside training, a pipeline takes all the batches of a step at once.
        let at_once = if compiler.entries[entry].training { 1 } else { micro_batches };
        profiler.profile(&linked.executable, compiler.setup.data_flow.batches_per_step() / at_once, None)
    }

    /// How long it has spent compiling so far.
    #[doc(hidden)]
    pub fn compile_time(&self) -> Duration {
        self.watch.compile_time
    }

    /// Makes later runs time their tasks.
    #[doc(hidden)]
    pub fn time_tasks(&mut self) {
        self.watch.is_timing = true;
    }

    /// Where each task of the last step came from, and how long it took.
    #[doc(hidden)]
    pub fn task_times(&self) -> impl Iterator<Item = (&Origin, Duration)> {
        let tasks = self.recent.iter().take(1).flat_map(|linked| &linked.executable.program.tasks);
        let stages = self.watch.stage_times.iter().map(|(origin, time)| (origin, *time));
        stages.chain(tasks.zip(&self.watch.tasks).map(|(task, (_, time))| (&task.origin, *time)))
    }
}
