//! What a session's programs take: estimated by the device, or measured.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Session;
use super::linked::Linked;
use crate::compile::Variant;
use crate::devices::Profiler;
use crate::ir::VariableKind;
use crate::profile::{Allocation, Footprint, Profile};
use crate::program::{Buffer, Program, Storage};
use crate::types::{Error, Result, ensure, lock};

impl Session {
    /// Where the time and the memory of the last run went.
    ///
    /// On the CPU it is the measured time of the last batch, by op, source line and layer. Every run is timed, so it needs
    /// no option, and asking runs nothing.
    ///
    /// On the IPU model it is the estimated cycles of the program that last ran or was compiled, over all the batches of that
    /// step, and is there even if the program didn't fit. If there is none yet, one is compiled for the shapes that the model
    /// or its [`InputShapeInfo`](crate::compile::InputShapeInfo) gives. That needs no data.
    pub fn profile(&mut self) -> Result<Profile> {
        let estimates = self.shared.compiler.backend.capabilities().profiles;
        let linked = estimates.then(|| self.latest()).transpose()?;
        let estimate = linked.and_then(|linked| Some(self.profile_of(&linked, linked.profiler.as_deref()?)));
        estimate.map_or_else(|| self.host_profile(), Ok)
    }

    /// What the host took over the last batch, even if it was simulating another device.
    #[doc(hidden)]
    pub fn host_profile(&self) -> Result<Profile> {
        let unmeasured = || {
            Error::new("a profile on the CPU is measured, so it must follow a `call`, `run` or `step` that succeeded")
                .note("only the IPU model estimates one beforehand")
        };
        let latest = self.recent.first().ok_or_else(unmeasured)?;
        let programs: Vec<&Linked> = latest.stages.iter().map(|stage| &*stage.program).chain([&**latest]).collect();
        let runs = programs.iter().map(|it| Some((&it.executable, self.workspace.timing(it.executable.needs())?)));
        let runs: Vec<_> = runs.collect::<Option<_>>().ok_or_else(unmeasured)?;
        let (pool, (held, variables)) = (self.device.pool()?, self.held_by(&programs));
        let threads = if pool.threads() == 1 { "1 thread".into() } else { format!("{} threads", pool.threads()) };
        let mut profile = Profile::of_runs(format!("the CPU ({}, {threads})", pool.isa()), &runs, held, variables);
        profile.set_title(self.model(), &latest.input_infos);
        Ok(Profile { sections: self.options().for_devices()?.ipu.report, ..profile })
    }

    /// What programs are lent: in sums, and one by one. What several of them use counts once.
    fn held_by(&self, programs: &[&Linked]) -> (Footprint, Vec<Allocation>) {
        let (mut bytes, mut things) = (Footprint::default(), Vec::new());
        let (mut inputs, mut variables, mut derived) = <(FxHashSet<_>, FxHashSet<_>, FxHashSet<_>)>::default();
        let catalogue = lock(&self.shared.catalogue);
        for linked in programs {
            let program = &linked.executable.program;
            let numbers: FxHashMap<_, _> = linked.variables.iter().map(|it| (it.block, it.number)).collect();
            let forms: FxHashMap<_, _> = linked.derived.iter().map(|it| (it.block, Arc::as_ptr(&it.derived))).collect();
            for (block, id) in linked.executable.externals() {
                let (buffer, name) = (&program[id], weight_name(program, &program[id]).unwrap_or("a constant"));
                let port = |kind: &str| format!("{kind} {}", buffer.name.as_deref().unwrap_or_default());
                let (sum, name) = match buffer.storage {
                    // What comes after the model's inputs is the output of a stage.
                    Storage::Input(at)
                        if linked.positions[at] < linked.input_infos.len() && inputs.insert(linked.positions[at]) =>
                    {
                        (&mut bytes.inputs_and_outputs, port("input"))
                    }
                    Storage::Output(_) => (&mut bytes.inputs_and_outputs, port("output")),
                    Storage::Constant(_) => (&mut bytes.constants, name.into()),
                    Storage::Derived(_) if derived.insert(forms[&block]) => {
                        (&mut bytes.packed, format!("{name}, packed"))
                    }
                    // A weight whose packing has taken its place isn't lent.
                    Storage::Variable { .. } => {
                        match numbers.get(&block).copied().filter(|&number| variables.insert(number)) {
                            Some(number) => match catalogue.variables[number].kind {
                                VariableKind::Weight | VariableKind::Buffer => (&mut bytes.weights, name.into()),
                                VariableKind::Optimizer => (&mut bytes.optimizer_state, name.into()),
                                VariableKind::State | VariableKind::Random => (&mut bytes.state, name.into()),
                            },
                            None => continue,
                        }
                    }
                    _ => continue,
                };
                *sum += buffer.info.bytes();
                things.push(Allocation::of(&name, buffer));
            }
        }
        (bytes, things)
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
        let batches = compiler.setup.data_flow.batches_per_step() / at_once;
        profiler.profile(&linked.executable, batches, None)
    }

    /// How long it has spent compiling so far.
    #[doc(hidden)]
    pub fn compile_time(&self) -> Duration {
        self.watch.compile_time
    }
}

/// The name of a variable, or of the one that a buffer is derived from.
fn weight_name<'a>(program: &'a Program, buffer: &'a Buffer) -> Option<&'a str> {
    match &buffer.storage {
        Storage::Variable { name, .. } => Some(name),
        Storage::Derived(derivation) => derivation.sources.iter().find_map(|&id| weight_name(program, &program[id])),
        _ => None,
    }
}
