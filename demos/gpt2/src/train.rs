//! Fine-tuning on a text file.

use std::fs;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use popart::prelude::*;

use crate::model::loss;
use crate::output::{Output, Run};
use crate::pretrained::Pretrained;

#[derive(clap::Args)]
pub struct Train {
    /// The text to learn from
    file: PathBuf,
    /// The folder for the checkpoint and the tuned model [default: FILE's stem and "-gpt2"]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// How many updates to make in all
    #[arg(long, value_name = "N", default_value = "100")]
    steps: NonZeroU64,
    /// How many updates there are between checkpoints
    #[arg(long, value_name = "N", default_value = "20")]
    save_every: NonZeroU64,
    /// How many passages each update sees
    #[arg(long, value_name = "N", default_value = "2")]
    batch: NonZeroUsize,
    /// The most tokens in a passage
    #[arg(long, value_name = "N", default_value = "128")]
    length: NonZeroUsize,
    /// The rate that a warm-up rises to, and that a cosine then falls from
    #[arg(long, value_name = "RATE", default_value_t = 1e-4)]
    learning_rate: f64,
    /// Go on from the folder's checkpoint even if it is from another text, model or settings
    #[arg(long)]
    force_resume: bool,
}

impl Train {
    pub fn run(&self, pretrained: &Pretrained) -> Result<()> {
        let text = fs::read_to_string(&self.file).context(self.file.display().to_string())?;
        // An editor's byte order mark and line endings are no part of what is to be learnt.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let tokens = pretrained.encode(&text)?;
        ensure!(tokens.len() > 1, "{}: there must be two tokens or more to learn from", self.file.display());
        let named_after_file = || format!("{}-gpt2", self.file.file_stem().unwrap_or_default().display()).into();
        let folder = self.output.clone().unwrap_or_else(named_after_file);
        let run = Run {
            file: self.file.display().to_string(),
            text_sha256: hub::sha256(text.as_bytes())?,
            model_sha256: pretrained.sha256()?,
            batch: self.batch.get(),
            length: self.length.get(),
            learning_rate: self.learning_rate.to_string(),
        };
        let mut output = Output::open(&folder, &run, self.force_resume).context(folder.display().to_string())?;
        let (checkpoint, steps) = (output.checkpoint.clone(), self.steps.get());
        let mut training = self.session(pretrained, &checkpoint)?;
        output.record(&run).context(folder.display().to_string())?;
        match steps - training.batch_count() {
            0 => eprintln!("No steps are left: raise --steps to go on, or choose another --output to start again"),
            left => eprintln!("Training for {left} steps on {} tokens", tokens.len()),
        }

        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {msg}, {eta} left")?;
        let bar = ProgressBar::new(steps).with_style(style).with_position(training.batch_count());
        bar.reset_eta();
        let length = self.length.get().min(pretrained.config.n_positions).min(tokens.len() - 1);
        for step in training.batch_count() + 1..=steps {
            let loss = training.step(self.passages(&tokens, length, step))?;
            bar.set_message(format!("loss {loss:.3}"));
            bar.inc(1);
            if step % self.save_every == 0 || step == steps {
                training.save_checkpoint(&checkpoint)?;
                bar.suspend(|| eprintln!("step {step}: loss {loss:.3}, saved {}", checkpoint.display()));
            }
        }
        bar.finish_and_clear();
        pretrained.save(&mut training, &folder)?;
        eprintln!("The tuned model is in {0}; generate with --model {0}", folder.display());
        Ok(())
    }

    /// A session at the checkpoint if there is one, and otherwise at the pretrained weights.
    fn session(&self, pretrained: &Pretrained, checkpoint: &Path) -> Result<TrainingSession> {
        let (steps, warm_up) = (self.steps.get(), self.steps.get() / 10);
        let optimizer = AdamW::new(self.learning_rate)
            .with("*.bias", "weight_decay", 0)
            .with("*ln_*", "weight_decay", 0)
            .clip_norm(1)
            .schedule(Schedule::cosine(steps - warm_up, 0.1).warm_up(warm_up));
        let mut training = TrainingSession::new(loss::model(&pretrained.config), optimizer, &Device::cpu())?;
        if checkpoint.exists() {
            training.load_checkpoint(checkpoint)?;
            training.set_hyperparameter("learning_rate", self.learning_rate)?;
            let (step, path) = (training.batch_count(), checkpoint.display());
            ensure!(
                step <= steps,
                "{path} is at step {step}, past --steps {steps}: raise it, or choose another --output"
            );
            eprintln!("Resuming from step {step} in {path}");
        } else {
            training.load_weights(pretrained.weights())?;
        }
        Ok(training)
    }

    /// Random passages and their successors. They follow from the step alone, so a resumed run sees the same.
    fn passages(&self, tokens: &[u32], length: usize, step: u64) -> [Array2<u32>; 2] {
        let mut random = fastrand::Rng::with_seed(step);
        let starts: Vec<_> = (0..self.batch.get()).map(|_| random.usize(..tokens.len() - length)).collect();
        [0, 1].map(|shift| Array2::from_shape_fn((starts.len(), length), |(row, at)| tokens[starts[row] + at + shift]))
    }
}
