//! What a session's programs would take on an IPU.

use std::sync::Arc;

use super::{Compiled, Session, Variant};
use crate::devices::ipu::{Decisions, Profile};
use crate::types::{Error, Result, ensure};

/// How one program ran in the last step on the IPU model.
pub(super) struct Tally {
    pub compiled: Arc<Compiled>,
    pub batches: usize,
    pub decisions: Decisions,
}

impl Session {
    /// The estimated cycles and tile memory of the program that the IPU model last ran or compiled, over all the batches
    /// of that step. It is there even if the program didn't fit.
    ///
    /// If there is none yet, one is compiled for the shapes that the model or its [`InputShapeInfo`](super::InputShapeInfo)
    /// gives. That needs no data, and nothing is run.
    pub fn profile(&mut self) -> Result<Profile> {
        let compiled = match self.recent.first() {
            Some(compiled) => compiled.clone(),
            None => self.specialise_for(self.anchored(0), &self.declared_inputs()?, None)?,
        };
        match self.watch.tallies.iter().find(|tally| Arc::ptr_eq(&tally.compiled, &compiled)) {
            Some(tally) => self.count(&compiled, tally.batches, Some(&tally.decisions)),
            None => self.count(&compiled, self.runs_per_step(&compiled), None),
        }
    }

    /// The estimated cycles of the last `call`, `step` or `run` on the IPU model. It needs the option
    /// `instrument_with_hardware_cycle_counter`.
    pub fn cycle_count(&self) -> Result<u64> {
        let is_counting = self.options().instrument_with_hardware_cycle_counter;
        ensure!(is_counting, "cycle_count needs the option instrument_with_hardware_cycle_counter");
        ensure!(self.shared.setup.device.is_ipu_model(), "only a session on the IPU model counts cycles");
        ensure!(!self.watch.tallies.is_empty(), "cycle_count needs a run before it");
        let cycles =
            |tally: &Tally| Ok(self.count(&tally.compiled, tally.batches, Some(&tally.decisions))?.cycles.total);
        self.watch.tallies.iter().map(cycles).sum()
    }

    /// Fails if a program doesn't fit the device's tiles.
    pub(super) fn check_fit(&self, compiled: &Compiled) -> Result<()> {
        match &compiled.profile {
            Some(profile) if !self.shared.device_options.ipu.engine.allow_out_of_memory => profile.check_memory(),
            _ => Ok(()),
        }
    }

    /// Writes the `autoReport` files again, if the run that has just ended has shown how their control flow goes.
    pub(super) fn report_run(&mut self, compiled: &Compiled) -> Result<()> {
        let shared = self.shared.clone();
        let engine = &shared.device_options.ipu.engine;
        match &compiled.profile {
            Some(profile) if profile.guesses_control_flow && engine.reports_execution => {
                self.profile()?.auto_report(engine)
            }
            _ => Ok(()),
        }
    }

    /// Outside training, a pipeline takes all the batches of a step at once.
    fn runs_per_step(&self, compiled: &Compiled) -> usize {
        let Variant { entry, micro_batches, .. } = compiled.variant;
        let batches = self.shared.setup.data_flow.batches_per_step();
        if self.shared.entries[entry].training { batches } else { batches / micro_batches }
    }

    fn count(&self, compiled: &Compiled, batches: usize, decisions: Option<&Decisions>) -> Result<Profile> {
        let (device, options) = (&self.shared.setup.device, &self.shared.device_options);
        let known = compiled
            .profile
            .as_ref()
            .filter(|known| batches == 1 && !(known.guesses_control_flow && decisions.is_some()));
        let counted = known.cloned().or_else(|| device.profile(&compiled.executable, options, batches, decisions));
        counted.ok_or_else(|| Error::new("only a session on the IPU model has a profile"))
    }
}
