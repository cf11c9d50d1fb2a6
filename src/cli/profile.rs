//! `popart profile`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::inputs::{Files, Lengths, Loaded, declared, run_once};
use super::outputs::{Outputs, in_file, print};
use super::quantize::Quantizing;
use crate::{Chip, Device, ErrorKind, InferenceSession, IpuModel, Result, SessionOptions};

#[derive(Args)]
pub struct Profile {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    lengths: Lengths,
    /// The chip to simulate
    #[arg(long, default_value = "gc200")]
    #[arg(value_parser = PossibleValuesParser::new(["gc2", "gc200", "bow", "c600"]).try_map(|name| name.parse::<Chip>()))]
    target: Chip,
    /// The type in which matrix products and convolutions of f16 add up
    #[arg(long, default_value = "float", value_parser = ["float", "half"])]
    partials: String,
    /// The share of a tile that their temporaries should stay within: availableMemoryProportion [default: 0.6]
    #[arg(long, value_name = "0..1")]
    memory_proportion: Option<String>,
    #[command(flatten)]
    quantizing: Quantizing,
    /// Also list every step, and what is in memory
    #[arg(long, conflicts_with = "json")]
    verbose: bool,
    /// Print JSON in place of the summary
    #[arg(long)]
    json: bool,
    /// Also write a page with a timeline and a map of the tiles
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
        let inputs = model.inputs().iter().zip(&infos);
        let heading: String =
            inputs.filter_map(|(it, info)| Some(format!("Input '{}': {}\n", it.name, info.as_ref()?))).collect();
        let shapes = declared(&model, &infos);
        let (device, options) = (Device::ipu(IpuModel::new(self.target).with_ipus(ipus)), self.options());
        let mut session =
            InferenceSession::builder(model, &device).options(options).input_shape_info(shapes).build()?;

        // Only a model whose shapes or control flow depend on data is run.
        let profile = match session.profile() {
            Ok(profile) if !profile.guesses_control_flow => profile,
            Err(error) if error.kind() != ErrorKind::NeedsValues => return Err(in_file(&self.files.model)(error)),
            _ => run_once(&mut session, given, infos)
                .and_then(|()| session.profile())
                .map_err(in_file(&self.files.model))?,
        };
        self.html.iter().try_for_each(|path| files.stage(path, &[profile.to_html().as_bytes()]))?;
        self.trace.iter().try_for_each(|path| files.stage(path, &[profile.to_chrome_trace().as_bytes()]))?;
        files.commit()?;
        print(&if self.json { profile.to_json() } else { format!("{heading}{profile}") })?;
        profile.check_memory()
    }

    fn options(&self) -> SessionOptions {
        let mut options = SessionOptions::default();
        options.quantization = self.quantizing.option();
        options.matmul_options.insert("partialsType".into(), self.partials.clone());
        let proportion = self.memory_proportion.clone().map(|it| ("availableMemoryProportion".into(), it));
        options.matmul_options.extend(proportion);
        options.convolution_options.clone_from(&options.matmul_options);
        options.engine_options.insert("debug.allowOutOfMemory".into(), "true".into());
        for section in ["showExecutionSteps", "showVarStorage"] {
            options.report_options.insert(section.into(), self.verbose.to_string());
        }
        options
    }
}
