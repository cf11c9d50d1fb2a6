//! The estimated cycles and tile memory of one program, and the files that report them.

use std::fs;

use super::cost_model::{CostModel, count};
use super::options::IpuOptions;
use crate::devices::backend::Profiler;
use crate::profile::{Machine, Profile};
use crate::runtime::{Decisions, Executable};
use crate::tiles::machine::TileTables;
use crate::types::{Error, Result};

pub(super) struct IpuProfiler {
    options: IpuOptions,
    tables: TileTables,
    /// The profile of one batch, before any run.
    first: Profile,
}

impl IpuProfiler {
    /// Counts one batch.
    pub fn new(machine: Machine, options: &IpuOptions, executable: &Executable, tables: TileTables) -> Self {
        let first =
            Profile { sections: options.report, ..count(CostModel::new(executable, &tables, machine), 1, None) };
        Self { options: options.clone(), tables, first }
    }

    /// Writes the files that the `autoReport` options ask for.
    fn auto_report(&self, profile: &Profile) -> Result<()> {
        let options = &self.options.engine;
        let reports = [
            ("profile.json", options.reports_graph, Profile::to_json as fn(&Profile) -> String),
            ("trace.json", options.reports_execution, Profile::to_chrome_trace),
            ("profile.html", options.reports_graph || options.reports_execution, Profile::to_html),
        ];
        for (name, _, report) in reports.into_iter().filter(|&(_, is_wanted, _)| is_wanted) {
            let path = options.directory.join(name);
            let written = fs::create_dir_all(&options.directory).and_then(|()| fs::write(&path, report(profile)));
            written.map_err(|error| Error::from(error).context(format_args!("can't write {}", path.display())))?;
        }
        Ok(())
    }
}

impl Profiler for IpuProfiler {
    fn publish(&mut self, describe: &mut dyn FnMut(&mut Profile)) -> Result<()> {
        describe(&mut self.first);
        self.auto_report(&self.first)
    }

    fn check_fit(&self) -> Result<()> {
        if self.options.engine.allow_out_of_memory { Ok(()) } else { self.first.check_memory() }
    }

    fn profile(&self, executable: &Executable, batches: usize, decisions: Option<&Decisions>) -> Profile {
        if batches == 1 && !(self.first.guesses_control_flow && decisions.is_some()) {
            return self.first.clone();
        }
        let costs = CostModel::new(executable, &self.tables, self.first.machine);
        let Profile { model, inputs, choices, remedies, sections, .. } = self.first.clone();
        Profile { model, inputs, choices, remedies, sections, ..count(costs, batches, decisions) }
    }

    fn report_run(&self, profile: &dyn Fn() -> Profile) -> Result<()> {
        // Only a run shows how control flow that depends on data goes.
        let has_changed = self.first.guesses_control_flow && self.options.engine.reports_execution;
        if has_changed { self.auto_report(&profile()) } else { Ok(()) }
    }

    fn bytes(&self) -> usize {
        size_of_val(&self.first.memory.tiles[..]) + size_of_val(&self.first.steps[..])
    }
}
