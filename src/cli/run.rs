//! `popart run`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use popart_core::onnx::write_tensor;

use super::inputs::{Files, check_all_given};
use super::{Runtime, in_file, npy, print};
use crate::{Result, TensorData, onnx};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    files: Files,
    /// The folder for output_0, output_1 and so on, which is created if it is missing
    #[arg(long, value_name = "DIR", default_value = ".")]
    output_dir: PathBuf,
    /// NumPy's format, or TensorProto
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t = Format::Npy)]
    output_format: Format,
    #[command(flatten)]
    runtime: Runtime,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Npy,
    Pb,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let model = onnx::load(&self.files.model)?;
        let inputs = self.files.read(&model)?;
        check_all_given(&model, &inputs)?;
        let mut session = self.runtime.session(model)?;
        let outputs: Vec<TensorData> = session.call(inputs).map_err(in_file(&self.files.model))?;
        std::fs::create_dir_all(&self.output_dir).map_err(in_file(&self.output_dir))?;
        for (index, output) in outputs.iter().enumerate() {
            let (name, extension) =
                (session.model().output_name(index), if self.output_format == Format::Pb { "pb" } else { "npy" });
            let path = self.output_dir.join(format!("output_{index}.{extension}"));
            match self.output_format {
                Format::Npy => npy::write(&path, output)?,
                Format::Pb => write_tensor(&path, &name, output)?,
            }
            print(&format!("{}: {name} {}", path.display(), output.info()))?;
        }
        Ok(())
    }
}
