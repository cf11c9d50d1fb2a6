//! `popart inspect`.

use std::path::PathBuf;

use clap::Args;

use super::print;
use crate::{Parameter, Result, onnx};

#[derive(Args)]
pub struct Inspect {
    /// The ONNX file
    model: PathBuf,
    /// List every weight, with the first node that reads it, and whether it trains
    #[arg(long)]
    weights: bool,
}

impl Inspect {
    pub fn execute(self) -> Result<()> {
        let summary = onnx::inspect(&self.model)?;
        let declared = |parameter: &Parameter| format!("{}: {parameter}", parameter.name);
        let (optional, needed): (Vec<_>, Vec<_>) = summary.inputs.iter().partition(|input| input.is_optional);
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
            format!(
                "{}: {}{reader} ({})",
                weight.name,
                weight.info,
                if weight.is_trained { "trains" } else { "frozen" }
            )
        });
        let sections: [(_, Vec<_>); _] = [
            ("producer", Some(summary.producer.clone()).into_iter().filter(|name| !name.is_empty()).collect()),
            ("opsets", summary.opsets.iter().map(|(domain, version)| format!("{domain} {version}")).collect()),
            ("inputs", needed.into_iter().map(declared).chain(defaults).collect()),
            ("outputs", summary.outputs.iter().map(declared).collect()),
            ("ops", ops.iter().map(|(op, count)| format!("{count:6} {op}")).collect()),
            ("weights", each.chain([total]).collect()),
            ("unsupported", summary.unsupported.clone()),
        ];
        sections.iter().try_for_each(|(title, lines)| match lines.is_empty() {
            true => print(&format!("{title}: none")),
            false => print(&format!("{title}:\n  {}", lines.join("\n  "))),
        })
    }
}
