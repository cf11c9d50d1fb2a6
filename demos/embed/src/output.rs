//! The folder that a tuned model goes to.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// The ONNX file.
pub const MODEL: &str = "model.onnx";
/// What its scores stand for.
pub const LABELS: &str = "labels.txt";
/// Some inputs and their scores.
pub const SAMPLE: &str = "sample.safetensors";

/// A folder in which nothing is lost but an earlier result that the user has named.
pub struct Output {
    folder: PathBuf,
    is_named: bool,
}

impl Output {
    /// The folder that is `named`, or else `tuned`. It is checked now, before the time that training takes.
    pub fn open(named: Option<PathBuf>, inputs: &[&Path]) -> Result<Self> {
        let (is_named, folder) = (named.is_some(), named.unwrap_or_else(|| "tuned".into()));
        // Every result has a sample, and published models have none.
        let is_result = folder.join(SAMPLE).exists();
        for path in [MODEL, LABELS, SAMPLE].map(|name| folder.join(name)) {
            let (Ok(real), shown) = (path.canonicalize(), path.display()) else { continue };
            let is_input = inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == real));
            ensure!(!is_input, "{shown} is an input, and the result would replace it; choose another --output");
            ensure!(is_result, "{shown} isn't from finetune, and the result would replace it; choose another --output");
            ensure!(is_named, "{shown} is an earlier result; choose an --output, which may be that folder");
        }
        fs::create_dir_all(&folder).context(folder.display().to_string())?;
        Ok(Self { folder, is_named })
    }

    /// Has `fill` write to a hidden folder, and moves its files only if all went well. Gives the model's path.
    pub fn write(&self, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let model = self.folder.join(MODEL);
        let write = || -> Result<()> {
            let staged = tempfile::tempdir_in(&self.folder)?;
            fill(staged.path())?;
            let mut files: Vec<_> = fs::read_dir(&staged)?.map(|it| Ok(it?.file_name())).collect::<Result<_>>()?;
            // The old model goes first and the new one comes last, so neither ever stands beside the other's labels.
            files.sort_by_key(|name| (name != SAMPLE, name == MODEL));
            if model.exists() {
                ensure!(self.is_named, "another run has written there in the meantime; choose an --output");
                fs::remove_file(&model)?;
            }
            files.iter().try_for_each(|name| Ok(fs::rename(staged.path().join(name), self.folder.join(name))?))
        };
        write().context(self.folder.display().to_string())?;
        Ok(model)
    }
}
