//! `popart run`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use popart_core::onnx::encode_value;

use super::arrays::List;
use super::inputs::{Files, Loaded, check_all_given};
use super::outputs::{Outputs, in_file, labels, print};
use super::runtime::Runtime;
use super::{npy, npz};
use crate::{Result, Sequence, TensorSpec};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    files: Files,
    /// The folder for output_0, output_1 and so on, which is created if it is missing
    #[arg(long, value_name = "DIR", default_value = ".")]
    output_dir: PathBuf,
    /// A NumPy file for each output, one NumPy archive for all, or ONNX's messages
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t = Format::Npy)]
    output_format: Format,
    #[command(flatten)]
    runtime: Runtime,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Npy,
    Npz,
    Pb,
}

const EXTENSIONS: [&str; 3] = ["npy", "npz", "pb"];

impl Run {
    pub fn execute(self) -> Result<()> {
        let Loaded { model, ipus, inputs, paths } = self.files.with_lists(self.files.read()?)?;
        check_all_given(&model, &inputs)?;
        let (specs, mut files) = (model.outputs(), Outputs::new(paths));
        let paths = Vec::from_iter(specs.iter().enumerate().map(|(index, spec)| self.path(index, spec)));
        paths.chunk_by(PathBuf::eq).try_for_each(|same| files.claim(&same[0]))?;
        let mut session = self.runtime.session(model.clone(), ipus).build()?;
        let outputs: Vec<List> = session.call(inputs).map_err(in_file(&self.files.model))?;

        std::fs::create_dir_all(&self.output_dir).map_err(in_file(&self.output_dir))?;
        let (mut lines, mut archive, mut archived) = (Vec::new(), Vec::new(), BTreeSet::new());
        for ((spec, Sequence(arrays)), path) in specs.iter().zip(&outputs).zip(&paths) {
            match (self.output_format, &arrays[..]) {
                (Format::Pb, _) => files.stage(path, &[&encode_value(spec, arrays)])?,
                // A file may list an output twice.
                (Format::Npz, _) if !archived.insert(&spec.name) => {}
                (Format::Npz, _) => archive.extend((0..).map(|index| spec.element_name(index)).zip(arrays)),
                (Format::Npy, [array]) if !is_list(spec) => {
                    files.stage(path, &[&npy::preamble(array).map_err(in_file(path))?, array.bytes()])?
                }
                (Format::Npy, _) => {
                    files.stage(path, &[&npz::encode((0..).map(npz::unnamed).zip(arrays)).map_err(in_file(path))?])?
                }
            }
            let infos = Vec::from_iter(arrays.iter().map(|array| array.info().to_string())).join(", ");
            let infos = if is_list(spec) { format!("[{infos}]") } else { infos };
            lines.push(format!("{}: {} {infos}{}", path.display(), spec.name, labels(spec)));
        }
        if self.output_format == Format::Npz {
            files.stage(&paths[0], &[&npz::encode(archive).map_err(in_file(&paths[0]))?])?;
        }
        files.commit()?;
        // An earlier model's further outputs would pass for this one's.
        for entry in std::fs::read_dir(&self.output_dir).map_err(in_file(&self.output_dir))? {
            let path = entry?.path();
            if index_of(&path).is_some_and(|index| index >= specs.len()) && path.is_file() && !files.is_source(&path) {
                std::fs::remove_file(&path).map_err(in_file(&path))?;
                lines.push(format!("{}: removed, since it isn't this model's", path.display()));
            }
        }
        print(&lines.join("\n"))
    }

    fn path(&self, index: usize, spec: &TensorSpec) -> PathBuf {
        self.output_dir.join(match self.output_format {
            Format::Npy if is_list(spec) => format!("output_{index}.npz"),
            Format::Npy => format!("output_{index}.npy"),
            Format::Npz => "outputs.npz".into(),
            Format::Pb => format!("output_{index}.pb"),
        })
    }
}

fn is_list(spec: &TensorSpec) -> bool {
    spec.is_sequence || spec.is_optional
}

/// The number of the output that has this path, in any format.
fn index_of(path: &Path) -> Option<usize> {
    let (number, extension) = path.file_name()?.to_str()?.strip_prefix("output_")?.split_once('.')?;
    number.parse().ok().filter(|index: &usize| index.to_string() == number && EXTENSIONS.contains(&extension))
}
