//! `popart run`.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use popart_core::onnx::encode_tensor;

use super::inputs::{Files, Loaded, check_all_given};
use super::npy;
use super::outputs::{Outputs, in_file, print};
use super::runtime::Runtime;
use crate::{Result, TensorData};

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

impl Format {
    fn extension(self) -> &'static str {
        if self == Self::Pb { "pb" } else { "npy" }
    }
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let Loaded { model, ipus, outputs: count, inputs, paths } = self.files.load()?;
        check_all_given(&model, &inputs)?;
        let mut files = Outputs::new(paths);
        (0..count).try_for_each(|index| files.claim(&self.path(index, self.output_format)))?;
        let mut session = self.runtime.session(model, ipus).build()?;
        let outputs: Vec<TensorData> = session.call(inputs).map_err(in_file(&self.files.model))?;

        std::fs::create_dir_all(&self.output_dir).map_err(in_file(&self.output_dir))?;
        let mut lines = Vec::new();
        for (index, output) in outputs.iter().enumerate() {
            let (name, path) = (session.model().output_name(index), self.path(index, self.output_format));
            match self.output_format {
                Format::Npy => {
                    files.stage(&path, &[&npy::preamble(output).map_err(in_file(&path))?, output.bytes()])?
                }
                Format::Pb => files.stage(&path, &[&encode_tensor(&name, output)])?,
            }
            lines.push(format!("{}: {name} {}", path.display(), output.info()));
        }
        files.commit()?;
        // An earlier model's further outputs would pass for this one's.
        for entry in std::fs::read_dir(&self.output_dir).map_err(in_file(&self.output_dir))? {
            let path = entry?.path();
            if self.index_of(&path).is_some_and(|index| index >= count) && path.is_file() && !files.is_source(&path) {
                std::fs::remove_file(&path).map_err(in_file(&path))?;
                lines.push(format!("{}: removed, since it isn't this model's", path.display()));
            }
        }
        print(&lines.join("\n"))
    }

    fn path(&self, index: usize, format: Format) -> PathBuf {
        self.output_dir.join(format!("output_{index}.{}", format.extension()))
    }

    /// The number of the output that has this path, in either format.
    fn index_of(&self, path: &Path) -> Option<usize> {
        let index = path.file_stem()?.to_str()?.strip_prefix("output_")?.parse().ok()?;
        [Format::Npy, Format::Pb].iter().any(|&format| self.path(index, format) == path).then_some(index)
    }
}
