//! `popart profile`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::ops::DerefMut;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use clap::Args;

use super::inputs::{Files, Lengths, Loaded, declared, run_once};
use super::ipu::Ipu;
use super::outputs::{Outputs, advised, in_file, print};
use super::runtime::Runtime;
use super::training::{Training, with_loss};
use crate::{
    DataFlow, Error, ErrorKind, InferenceSession, IpuModel, Result, Session, SessionBuilder, SessionOptions,
    TensorData, TensorInfo, TrainingSession,
};

/// How many calls are measured by default.
const RUNS: u32 = 9;

#[derive(Args)]
#[command(mut_arg("device", |device| device.default_value("ipu-model")))]
pub struct Profile {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    lengths: Lengths,
    /// On the CPU, how many calls to measure after the first. The median one is reported [default: 9]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    runs: Option<u32>,
    #[command(flatten)]
    runtime: Runtime,
    /// Also list every step, and what is in memory
    #[arg(long, conflicts_with = "json")]
    verbose: bool,
    /// Print JSON in place of the summary
    #[arg(long)]
    json: bool,
    /// Also write a page with a timeline and charts of the memory
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write a trace for Perfetto or Chrome
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    ipu: Ipu,
    #[command(flatten)]
    training: Training,
}

type Inputs = Vec<Option<TensorData>>;

/// What a session is made with, and run on if it must be.
struct Setup {
    options: SessionOptions,
    data_flow: DataFlow,
    given: Inputs,
    infos: Vec<Option<TensorInfo>>,
}

impl Profile {
    pub fn execute(self) -> Result<()> {
        let is_simulated = self.runtime.is_simulated();
        if !is_simulated {
            self.ipu.check_unused()?;
            if self.training.remote_optimizer_state {
                return Err(Error::new("--remote-optimizer-state is for --device ipu-model"));
            }
        } else if self.runs.is_some() {
            return Err(Error::new("--runs is for --device cpu: the IPU model's estimates are the same in every run"));
        }
        let Loaded { model, ipus, inputs: given, paths, .. } = self.files.load()?;
        let mut files = Outputs::new(paths);
        self.html.iter().chain(&self.trace).try_for_each(|path| files.claim(path))?;
        let infos = self.lengths.infos(&model, &given)?;
        let (shapes, mut notes) = (declared(&model, &infos), Vec::new());
        let (options, chips, data_flow) = self.options(ipus, &mut notes)?;
        let is_fitted = options.auto_fit;
        let (device, setup) = (self.runtime.device(chips), Setup { options, data_flow, given, infos });

        let mut title = self.files.model.display().to_string();
        let profile = if self.training.train {
            let (stand_in, batches) = (Arc::new(OnceLock::new()), setup.options.training.accumulation_factor);
            let model = with_loss(model, stand_in.clone());
            let builder = TrainingSession::builder(model, self.training.optimizer(), &device).input_shape_info(shapes);
            let profile = self.take(builder, setup, |session, inputs| {
                (0..batches).try_for_each(|_| session.step(inputs.clone()).map(drop))
            });
            let loss = if stand_in.get().is_some() { " and a stand-in loss" } else { "" };
            title += &format!(", trained with {}{loss}", self.training.optimizer_name());
            notes.extend(stand_in.get().cloned());
            profile
        } else {
            let builder = InferenceSession::builder(model, &device).input_shape_info(shapes);
            self.take(builder, setup, |session, inputs| session.call::<Vec<TensorData>>(inputs).map(drop))
        };
        let mut profile = profile.map_err(in_file(&self.files.model))?;
        profile.model = title;
        notes.extend(is_fitted.then(|| note_on_fit(&profile)).flatten());

        let refusal = profile.check_memory().err().map(|error| advised(&error.to_string()));
        self.html
            .iter()
            .try_for_each(|path| files.stage(path, &[profile.to_html_saying(refusal.clone()).as_bytes()]))?;
        self.trace.iter().try_for_each(|path| files.stage(path, &[profile.to_chrome_trace().as_bytes()]))?;
        files.commit()?;
        let notes: String = notes.iter().map(|note| format!("Note: {note}\n")).collect();
        if self.json {
            _ = write!(io::stderr(), "{notes}");
        }
        print(&if self.json { profile.to_json() } else { format!("{notes}{profile}") })?;
        profile.check_memory()
    }

    /// The settings for a file whose nodes are `placed` on so many chips. It adds `notes` on what the flags imply.
    fn options(&self, placed: usize, notes: &mut Vec<String>) -> Result<(SessionOptions, IpuModel, DataFlow)> {
        let mut options = self.runtime.options();
        options.training = self.training.options();
        for section in ["showExecutionSteps", "showVarStorage"] {
            options.report_options.insert(section.into(), self.verbose.to_string());
        }
        let accumulation = self.training.train.then_some(self.training.accumulate);
        let (chips, data_flow) = self.ipu.configure(placed, accumulation, &mut options, notes)?;
        self.training.check(&options.training)?;
        let batches = options.training.accumulation_factor;
        if batches > 1 && !options.enable_pipelining {
            notes.push(format!("The figures are for the last of an update's {batches} micro-batches, and the update."));
        }
        Ok((options, chips, data_flow))
    }

    /// The profile of a session of either kind, which can `run` on one batch.
    fn take<S: DerefMut<Target = Session>>(
        &self,
        builder: SessionBuilder<S>,
        Setup { options, data_flow, given, infos }: Setup,
        run: impl Fn(&mut S, Inputs) -> Result<()>,
    ) -> Result<crate::Profile> {
        let is_one_batch = data_flow.batches_per_step() == 1 && !options.enable_pipelining;
        let mut session = builder.options(options).data_flow(data_flow).build()?;
        let measure = |session: &mut S| {
            run_once(given.clone(), infos.clone(), |inputs| run(session, inputs)).and_then(|()| session.profile())
        };
        match self.runtime.is_simulated().then(|| session.profile()) {
            // Only a model whose shapes or control flow depend on data is simulated.
            Some(Ok(profile)) if !(profile.guesses_control_flow && is_one_batch) => Ok(profile),
            Some(Err(error)) if error.kind() != ErrorKind::NeedsValues => Err(error),
            Some(Err(_)) if !is_one_batch => Err(Error::new(
                "its shapes depend on data, so only one batch can be profiled: leave out --pipeline, and give --batches 1",
            )),
            Some(_) => measure(&mut session),
            None => median(self.runs.unwrap_or(RUNS), || measure(&mut session)),
        }
    }
}

/// Why the fit has done less than the flags may have led one to expect.
fn note_on_fit(profile: &crate::Profile) -> Option<String> {
    let (ipus, used) = (profile.machine.ipus, BTreeSet::from_iter(profile.steps.iter().map(|step| step.ipu)).len());
    if profile.stages.is_empty() && used < ipus && profile.fits() {
        return Some(format!("Chips take turns without --pipeline, so it is fastest on {used} of the {ipus}."));
    }
    profile.choices.is_empty().then(|| "--auto-fit found nothing better than the file as it is.".into())
}

/// The median of some runs by time. They follow one that isn't counted, since it finds the caches cold.
fn median(runs: u32, mut run: impl FnMut() -> Result<crate::Profile>) -> Result<crate::Profile> {
    run()?;
    let mut profiles = (0..runs).map(|_| run()).collect::<Result<Vec<_>>>()?;
    profiles.sort_by(|a, b| a.seconds().total_cmp(&b.seconds()));
    Ok(profiles.swap_remove(profiles.len() / 2))
}
