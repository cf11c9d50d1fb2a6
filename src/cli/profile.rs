//! `popart profile`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::inputs::{Files, Lengths, Loaded, declared, run_once};
use super::outputs::{Outputs, in_file, print};
use super::runtime::Runtime;
use crate::{Chip, Error, ErrorKind, InferenceSession, IpuModel, Result, SessionOptions};

/// How many calls are measured by default.
const RUNS: u32 = 9;

#[derive(Args)]
#[command(mut_arg("device", |device| device.default_value("ipu-model")))]
pub struct Profile {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    lengths: Lengths,
    /// The chip to simulate [default: gc200]
    #[arg(long)]
    #[arg(value_parser = PossibleValuesParser::new(["gc2", "gc200", "bow", "c600"]).try_map(|name| name.parse::<Chip>()))]
    target: Option<Chip>,
    /// The type in which matrix products and convolutions of f16 add up [default: float]
    #[arg(long, value_parser = ["float", "half"])]
    partials: Option<String>,
    /// The share of a tile that their temporaries should stay within: availableMemoryProportion [default: 0.6]
    #[arg(long, value_name = "0..1")]
    memory_proportion: Option<String>,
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
}

impl Profile {
    pub fn execute(self) -> Result<()> {
        let Loaded { model, ipus, inputs: given, paths, .. } = self.files.load()?;
        let mut files = Outputs::new(paths);
        self.html.iter().chain(&self.trace).try_for_each(|path| files.claim(path))?;
        let infos = self.lengths.infos(&model, &given)?;
        let shapes = declared(&model, &infos);
        let device = self.runtime.device(IpuModel::new(self.target.unwrap_or_default()).with_ipus(ipus));
        let options = self.options(device.is_ipu_model())?;
        let mut session =
            InferenceSession::builder(model, &device).options(options).input_shape_info(shapes).build()?;

        let run = |session: &mut InferenceSession| {
            run_once(session, given.clone(), infos.clone()).and_then(|()| session.profile())
        };
        let profile = match device.is_ipu_model().then(|| session.profile()) {
            // Only a model whose shapes or control flow depend on data is simulated.
            Some(Ok(profile)) if !profile.guesses_control_flow => Ok(profile),
            Some(Err(error)) if error.kind() != ErrorKind::NeedsValues => Err(error),
            Some(_) => run(&mut session),
            None => median(self.runs.unwrap_or(RUNS), || run(&mut session)),
        };
        let profile = profile.map_err(in_file(&self.files.model))?;
        self.html.iter().try_for_each(|path| files.stage(path, &[profile.to_html().as_bytes()]))?;
        self.trace.iter().try_for_each(|path| files.stage(path, &[profile.to_chrome_trace().as_bytes()]))?;
        files.commit()?;
        print(&if self.json { profile.to_json() } else { profile.to_string() })?;
        profile.check_memory()
    }

    fn options(&self, is_simulated: bool) -> Result<SessionOptions> {
        let of_ipu = self.target.is_some() || self.partials.is_some() || self.memory_proportion.is_some();
        if of_ipu && !is_simulated {
            return Err(Error::new("--target, --partials and --memory-proportion are for --device ipu-model"));
        } else if self.runs.is_some() && is_simulated {
            return Err(Error::new("--runs is for --device cpu: the IPU model's estimates are the same in every run"));
        }
        let mut options = self.runtime.options();
        options.matmul_options.extend(self.partials.clone().map(|it| ("partialsType".into(), it)));
        let proportion = self.memory_proportion.clone().map(|it| ("availableMemoryProportion".into(), it));
        options.matmul_options.extend(proportion);
        options.convolution_options.clone_from(&options.matmul_options);
        options.engine_options.insert("debug.allowOutOfMemory".into(), "true".into());
        for section in ["showExecutionSteps", "showVarStorage"] {
            options.report_options.insert(section.into(), self.verbose.to_string());
        }
        Ok(options)
    }
}

/// The median of some runs by time. They follow one that isn't counted, since it finds the caches cold.
fn median(runs: u32, mut run: impl FnMut() -> Result<crate::Profile>) -> Result<crate::Profile> {
    run()?;
    let mut profiles = (0..runs).map(|_| run()).collect::<Result<Vec<_>>>()?;
    profiles.sort_by(|a, b| a.seconds().total_cmp(&b.seconds()));
    Ok(profiles.swap_remove(profiles.len() / 2))
}
