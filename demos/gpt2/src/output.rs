//! The folder that a run trains into, which belongs to that run alone.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::pretrained;

const RECORD: &str = "checkpoint.json";
const ADVICE: &str = "choose another --output to start afresh, or add --force-resume to go on from its checkpoint";

/// What a checkpoint follows from. The number of steps is left out, so that a run can be extended.
#[derive(Serialize, Deserialize)]
pub struct Run {
    /// Only for messages: a text may move.
    pub file: String,
    pub text_sha256: String,
    pub model_sha256: String,
    pub batch: usize,
    pub length: usize,
    /// As text, which reads back exactly.
    pub learning_rate: String,
}

impl Run {
    /// What this run had that the other doesn't.
    fn differences(&self, other: &Self) -> Vec<String> {
        let all = [
            (self.text_sha256 != other.text_sha256, format!("another text (what {} held then)", self.file)),
            (self.model_sha256 != other.model_sha256, "another --model".into()),
            (self.batch != other.batch, format!("--batch {}", self.batch)),
            (self.length != other.length, format!("--length {}", self.length)),
            (self.learning_rate != other.learning_rate, format!("--learning-rate {}", self.learning_rate)),
        ];
        all.into_iter().filter_map(|(differs, text)| differs.then_some(text)).collect()
    }
}

pub struct Output {
    pub checkpoint: PathBuf,
    /// It holds the checkpoint's [`Run`], and its lock keeps other processes out.
    record: File,
    is_recorded: bool,
}

impl Output {
    /// Fails, and changes nothing, if the folder has the work of another run.
    pub fn open(folder: &Path, run: &Run, force_resume: bool) -> Result<Self> {
        let (checkpoint, path) = (folder.join("checkpoint.safetensors"), folder.join(RECORD));
        if checkpoint.exists() {
            ensure!(force_resume || path.exists(), "no {RECORD} says which run its checkpoint is from; {ADVICE}");
        } else if let Some(name) = pretrained::FILES.iter().find(|name| folder.join(name).exists()) {
            bail!("it has a {name} that training would replace, and no checkpoint; choose another --output");
        }
        fs::create_dir_all(folder)?;
        let mut record = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        match record.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another process is training into it"),
            outcome => outcome?,
        }
        let is_recorded = checkpoint.exists() && !force_resume;
        if is_recorded {
            let mut json = Vec::new();
            record.read_to_end(&mut json)?;
            let earlier = serde_json::from_slice::<Run>(&json).ok();
            let differences = earlier.with_context(|| format!("its {RECORD} is invalid; {ADVICE}"))?.differences(run);
            ensure!(differences.is_empty(), "it holds a run with {}; {ADVICE}", differences.join(" and "));
        }
        Ok(Self { checkpoint, record, is_recorded })
    }

    /// Makes the folder this run's, once it is known that the run can start.
    pub fn record(&mut self, run: &Run) -> Result<()> {
        if !self.is_recorded {
            self.record.set_len(0)?;
            writeln!(self.record, "{}", serde_json::to_string_pretty(run)?)?;
            self.record.sync_all()?;
        }
        Ok(())
    }
}
