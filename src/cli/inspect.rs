//! `popart inspect`.

use clap::{ArgGroup, Args};

use super::inputs::{Files, Lengths, Loaded, declared, run_once};
use super::outputs::{advised, in_file, labels, print};
use super::runtime::Runtime;
use crate::{ErrorKind, InferenceSession, Result, TensorSpec, onnx};

/// The flags that say how the model is traced and compiled.
const COMPILING: [&str; 9] = ["inputs", "f16", "dims", "device", "threads", "patterns", "without", "bf16", "quantize"];

#[derive(Args)]
#[command(group(ArgGroup::new("compiling").args(COMPILING).multiple(true).requires("traced")))]
#[command(group(ArgGroup::new("traced").args(["layers", "program"])))]
pub struct Inspect {
    /// List every weight, with the first node that reads it, and whether it trains
    #[arg(long, conflicts_with = "traced")]
    weights: bool,
    /// Print a table of the layers instead: output shapes, weights, what is frozen, and multiply-adds
    #[arg(long)]
    layers: bool,
    /// Leave out the layers whose names have more parts than this
    #[arg(long, value_name = "N", requires = "layers", conflicts_with_all = ["program", "weights"])]
    depth: Option<usize>,
    /// Print the compiled program instead, one task a line. The flags below are for this and for --layers
    #[arg(long)]
    program: bool,
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    lengths: Lengths,
    #[command(flatten)]
    runtime: Runtime,
}

impl Inspect {
    pub fn execute(self) -> Result<()> {
        if self.layers {
            self.print_traced(|session| Ok(session.summary()?.with_depth(self.depth.unwrap_or(usize::MAX)).to_string()))
        } else if self.program {
            self.print_traced(|session| session.program())
        } else {
            self.print_summary()
        }
    }

    fn print_traced(&self, describe: impl Fn(&mut InferenceSession) -> Result<String>) -> Result<()> {
        let Loaded { model, ipus, inputs: given, .. } = self.files.load()?;
        let infos = self.lengths.infos(&model, &given)?;
        let shapes = declared(&model, &infos);
        let mut session = self.runtime.session(model, ipus).input_shape_info(shapes).build()?;
        // Only a model whose shapes depend on data is run.
        let text = describe(&mut session).or_else(|error| match error.kind() {
            ErrorKind::NeedsValues => run_once(given, infos, |inputs| session.call::<Vec<crate::TensorData>>(inputs))
                .and_then(|()| describe(&mut session)),
            _ => Err(error),
        });
        print(&text.map_err(in_file(&self.files.model))?)
    }

    fn print_summary(&self) -> Result<()> {
        let summary = onnx::inspect(&self.files.model)?;
        let declared = |spec: &TensorSpec| {
            let remark = if spec.is_optional { ", optional" } else { "" };
            format!("{}: {spec}{remark}{}", spec.name, labels(spec))
        };
        let (optional, needed): (Vec<_>, Vec<_>) = summary.inputs.iter().partition(|input| input.has_default);
        let defaults = (!optional.is_empty()).then(|| format!("and {} that have an initializer", optional.len()));
        let mut ops: Vec<_> = summary.ops.iter().collect();
        ops.sort_by(|a, b| b.1.cmp(a.1));
        let (elements, bytes) =
            summary.weights.iter().fold((0, 0), |sum, it| (sum.0 + it.info.elements(), sum.1 + it.info.bytes()));
        let total = format!("{} tensors, {elements} parameters, {:.1} MB", summary.weights.len(), bytes as f64 / 1e6);
        let frozen = summary.weights.iter().filter(|weight| !weight.is_trained).count();
        let total = if frozen > 0 { format!("{total}; training leaves {frozen} of the tensors alone") } else { total };
        let each = summary.weights.iter().filter(|_| self.weights).map(|weight| {
            let reader = weight.reader.as_ref().map_or_else(String::new, |reader| format!(", read by {reader}"));
            let state = if weight.is_trained { "trains" } else { "frozen" };
            format!("{}: {}{reader} ({state})", weight.name, weight.info)
        });
        let sections: [(_, Vec<_>); _] = [
            ("producer", Some(summary.producer.clone()).into_iter().filter(|name| !name.is_empty()).collect()),
            ("opsets", summary.opsets.iter().map(|(domain, version)| format!("{domain} {version}")).collect()),
            ("inputs", needed.into_iter().map(declared).chain(defaults).collect()),
            ("outputs", summary.outputs.iter().map(declared).collect()),
            ("ops", ops.iter().map(|(op, count)| format!("{count:6} {op}")).collect()),
            ("weights", each.chain([total]).collect()),
            ("unsupported", summary.unsupported.iter().map(|line| advised(line)).collect()),
        ];
        sections.iter().try_for_each(|(title, lines)| match lines.is_empty() {
            true => print(&format!("{title}: none")),
            false => print(&format!("{title}:\n  {}", lines.join("\n  "))),
        })
    }
}
