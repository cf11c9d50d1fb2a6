//! Writing a command's files: all or none, and never over a file that the command reads.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use popart_core::session::StagedFile;

use crate::{Error, Result, TensorSpec};

/// The files that a command has read, and those that wait to take their places.
pub struct Outputs {
    sources: BTreeSet<PathBuf>,
    claimed: BTreeSet<PathBuf>,
    staged: Vec<StagedFile>,
}

impl Outputs {
    pub fn new(sources: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        let sources = sources.into_iter().map(|path| resolved(path.as_ref())).collect();
        Self { sources, claimed: BTreeSet::new(), staged: Vec::new() }
    }

    /// Whether the command reads this file, under any name.
    pub fn is_source(&self, path: &Path) -> bool {
        self.sources.contains(&resolved(path))
    }

    /// Refuses a path that would destroy an input or another output. It comes before the work, which may be long.
    pub fn claim(&mut self, path: &Path) -> Result<()> {
        let cause = match path {
            _ if self.is_source(path) => "the command reads this file, and would overwrite it",
            _ if !self.claimed.insert(resolved(path)) => "two outputs would go to this file",
            _ => return Ok(()),
        };
        Err(Error::new(format!("{}: {cause}; write to another place", path.display())))
    }

    /// Writes a file, which stays hidden until [`commit`](Self::commit).
    pub fn stage(&mut self, path: &Path, parts: &[&[u8]]) -> Result<()> {
        let write = |file: &mut dyn Write| parts.iter().try_for_each(|part| file.write_all(part));
        // A terminal or a pipe has nothing to lose, and can't be replaced.
        if path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
            return File::create(path).and_then(|mut file| write(&mut file)).map_err(in_file(path));
        }
        self.staged.push(StagedFile::new(&resolved(path), |file| write(file)).map_err(in_file(path))?);
        Ok(())
    }

    pub fn commit(&self) -> Result<()> {
        StagedFile::commit_all(&self.staged).map_err(|error| error.reworded(|it| format!("no file was written: {it}")))
    }
}

/// Writes a line to standard output, whose reader may have left.
pub fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// What follows an output's type, if it has labels.
pub fn labels(spec: &TensorSpec) -> String {
    if spec.labels.is_empty() { String::new() } else { format!(", labels {:?}", spec.labels) }
}

/// What the library's messages say in terms of Rust, and the same for the command. A phrase comes before its words.
const IN_FLAGS: &[(&str, &str)] = &[
    (popart_core::trace::UNLINKED, "; export the model without it (`popart ops` lists the ops that load)"),
    (": map tensors more evenly, or for many small streams set create_host_transferable_tensor_with_offset", ""),
    ("keep weights in f16", "keep weights in f16 (--f16)"),
    ("place layers on several IPUs, or mark them #[remote]", "or use more chips (--ipus)"),
    (", or loop on the device with `repeat`", ""),
    ("- more chips:", "- more chips (--ipus):"),
    ("- a smaller batch:", "- a smaller batch (--dim):"),
    ("- f16 in place of f32", "- --f16"),
    ("- f16 would", "- --f16 would"),
    ("a smaller batch or f16", "a smaller batch (--dim) or --f16"),
    ("accumulate gradients or recompute activations", "give --accumulate or --recompute"),
    ("availableMemoryProportion in matmul_options and convolution_options", "--memory-proportion"),
    ("set partialsType to half", "give --partials half"),
    ("set remote_optimizer_state", "give --remote-optimizer-state"),
    ("set auto_fit", "give --auto-fit"),
    ("auto_fit", "--auto-fit"),
    ("enable_pipelining", "--pipeline"),
    ("num_io_tiles", "--io-tiles"),
];

/// A message whose advice suits someone who has only the command.
pub fn advised(message: &str) -> String {
    IN_FLAGS.iter().fold(message.into(), |message, (rust, flags)| message.replace(rust, flags))
}

/// An error that names a file.
pub fn in_file<E: Into<Error>>(path: &Path) -> impl Fn(E) -> Error {
    move |error| error.into().reworded(|error| format!("{}: {error}", path.display()))
}

/// A path without links or dots, as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let mut resolved = PathBuf::new();
    for part in path.components() {
        match part {
            std::path::Component::ParentDir => _ = resolved.pop(),
            _ => resolved.push(part),
        }
        resolved = resolved.canonicalize().unwrap_or(resolved);
    }
    resolved
}
