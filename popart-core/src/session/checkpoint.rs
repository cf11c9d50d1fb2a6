//! Checkpoints: safetensors files of the weights and buffers, and of training's own variables under `popart.`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::fit::{Supply, converted, is_saved, overflow_fault};
use super::frozen::Fingerprints;
use super::sharing::borrowing;
use super::{Arrays, TrainingSession, files};
use crate::ir::{Variable, VariableKind};
use crate::training::names;
use crate::types::{Error, Result, TensorData, bail, ensure, lock};

/// The key of the [`Manifest`] among a file's notes.
const KEY: &str = "popart.checkpoint";
/// Version 2 may leave weights out. A file that doesn't is written as version 1, which more releases read.
const VERSION: u64 = 2;

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u64,
    optimizer: String,
    /// The variables that hold its hyper-parameters.
    settings: Vec<String>,
    /// What the variables that nothing has used yet will start from.
    seed: u64,
    /// How many batches' gradients wait for the next update.
    accumulated: usize,
    /// How many batches have been trained on. The first release left this out.
    batches: Option<u64>,
    /// The type and shape of each of training's own variables.
    variables: BTreeMap<String, String>,
    /// The weights that are left out.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    frozen: Fingerprints,
}

fn is_progress(variable: &Variable) -> bool {
    matches!(variable.kind, VariableKind::Optimizer | VariableKind::Random)
}

impl TrainingSession {
    /// Writes all that training needs to go on with the same bits: weights, buffers, the optimiser's state and
    /// hyper-parameters, the counts of steps and batches, the loss scale and the random state.
    ///
    /// If that fails, or the process dies, the path keeps what it had, as it does if a weight holds NaN. Under MPI all
    /// ranks call this, and rank 0 writes.
    pub fn save_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        borrowing(self, |this| this.save(path.as_ref(), false))
    }

    /// As [`save_checkpoint`](Self::save_checkpoint), but the file has only a fingerprint of each frozen weight.
    ///
    /// A session that resumes must have those weights already, as from the same [`load_weights`](super::Session::load_weights)
    /// or ONNX file. If it has others, [`load_checkpoint`](Self::load_checkpoint) fails.
    pub fn save_checkpoint_without_frozen(&mut self, path: impl AsRef<Path>) -> Result<()> {
        borrowing(self, |this| this.save(path.as_ref(), true))
    }

    fn save(&mut self, path: &Path, omits_frozen: bool) -> Result<()> {
        let replicas = self.options().replicas.clone();
        let is_whole = self.accumulated == 0 || !self.is_replicated();
        ensure!(is_whole, "replicas can save a checkpoint only after an update, not while they accumulate gradients");
        let frozen = self
            .require_variables()
            .and_then(|()| if omits_frozen { self.frozen_weights() } else { Ok(Fingerprints::new()) });
        let frozen = replicas.agree_after(frozen, |_| format!("saves a checkpoint\n{}", self.list_variables()))?;
        let progress = self.read_variables(is_progress)?;
        let weights = self.read_variables(|it| is_saved(it) && !frozen.contains_key(&*it.name));
        let written = weights.and_then(|weights| match replicas.local().start {
            0 => self.write_checkpoint(path, weights, frozen, progress),
            _ => Ok(()),
        });
        replicas.agree_after(written, |()| "has saved a checkpoint".into())
    }

    fn write_checkpoint(&self, path: &Path, weights: Arrays, frozen: Fingerprints, declared: Arrays) -> Result<()> {
        let mut progress = Arrays::new();
        for setting in &self.trainer.optimizer.settings {
            progress.insert(setting.variable(), TensorData::from_slice([], &[setting.value])?);
        }
        progress.extend(self.store.early.iter().filter(|(name, _)| *name != names::SCHEDULE));
        progress.extend(declared);
        let manifest = Manifest {
            version: if frozen.is_empty() { 1 } else { VERSION },
            optimizer: self.trainer.optimizer.rule.name().into(),
            settings: self.trainer.optimizer.settings.iter().map(|setting| setting.variable()).collect(),
            seed: self.store.seed,
            accumulated: self.accumulated,
            batches: Some(self.batches),
            variables: progress.iter().map(|(name, data)| (name.clone(), data.info().to_string())).collect(),
            frozen,
        };
        progress.extend(weights);
        files::write(path, &progress, (KEY, &serde_json::to_string(&manifest).map_err(Error::other)?))
    }

    /// Goes on from a checkpoint of the same model and kind of optimiser, whose hyper-parameters replace this session's.
    ///
    /// One error lists all that doesn't suit, and then nothing is changed.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let mut arrays = Arrays::new();
        let notes = files::read(path, &|_| true, &mut |name, data| {
            arrays.insert(name, data);
            Ok(())
        })?;
        let mut manifest = self.manifest(&notes).map_err(|error| error.context(path.display()))?;
        let (mut progress, weights): (Arrays, Arrays) =
            arrays.into_iter().partition(|(name, _)| name.starts_with(names::RESERVED));
        let mut faults = self.convert_sums(&mut manifest, &mut progress, &weights)?;
        faults.extend(self.faults(&manifest, &progress));
        faults.extend(borrowing(self, |this| this.frozen_fault(&manifest.frozen))?);
        let changed = match manifest.frozen.is_empty() {
            true => borrowing(self, |this| this.changed_by(&weights))?,
            false => weights.names().map(Arc::from).collect(),
        };
        let optional = self.left_out(&manifest);
        self.install(weights, Supply { file: Some(path.into()), optional, faults, may_shard: false })?;
        self.sharing.iter().for_each(|member| member.note_changed(&changed));
        lock(&self.shared.catalogue).changed.extend(changed);

        self.store.seed = manifest.seed;
        self.store.early.retain(|name| !name.starts_with(names::RESERVED));
        self.reset_variables(|variable| !is_saved(variable) && !progress.contains(&variable.name))?;
        self.accumulated = manifest.accumulated;
        let trainer = self.trainer.clone();
        let variables = lock(&self.shared.catalogue).variables.clone();
        let untrained = variables.iter().filter(|it| !trainer.optimizer.trains(it));
        let untrained: FxHashSet<_> = untrained.map(|it| &**it.as_declared().0).collect();
        let is_frozen = |weight: &str| trainer.optimizer.freezes(weight) || untrained.contains(weight);
        let is_used = |name: &str| !names::owner(name).is_some_and(is_frozen);
        let mut used = progress.into_iter().filter(|(name, _)| is_used(name));
        used.try_for_each(|(name, data)| self.set_variable(&name, data))?;
        let counted = self.step_count().saturating_mul(trainer.options.accumulation_factor as u64);
        self.batches =
            manifest.batches.unwrap_or(counted.saturating_add(self.accumulated as u64)).max(self.accumulated as u64);
        Ok(())
    }

    /// Gives a checkpoint's accumulated gradients this session's `accumulation_type`, and lists those that it can't hold.
    fn convert_sums(&self, manifest: &mut Manifest, progress: &mut Arrays, weights: &Arrays) -> Result<Vec<String>> {
        let mut faults = Vec::new();
        for (weight, data) in weights {
            let name = names::state(names::ACCUMULATED, weight);
            let (Some(saved), Some(listed)) = (progress.find(&name), manifest.variables.get_mut(&name)) else {
                continue;
            };
            if *listed == saved.info().to_string() {
                let sum = converted(saved.clone(), self.trainer.options.sum_type(data.data_type()))?;
                faults.extend(overflow_fault(&name, saved, &sum)?);
                *listed = sum.info().to_string();
                progress.insert(name, sum);
            }
        }
        Ok(faults)
    }

    /// The names that the model has for the weights which a checkpoint leaves out.
    fn left_out(&self, manifest: &Manifest) -> Vec<String> {
        let declared = |name: &String| Some(self.store.slots[self.number(name)?].variable.as_declared().0.to_string());
        manifest.frozen.keys().map(|name| declared(name).unwrap_or_else(|| name.clone())).collect()
    }

    fn manifest(&self, notes: &BTreeMap<String, String>) -> Result<Manifest> {
        let Some(text) = notes.get(KEY) else {
            bail!("it holds weights but is no checkpoint; `load_weights` reads it")
        };
        let invalid = |error| Error::other(error).context("its manifest is invalid");
        let fields: serde_json::Value = serde_json::from_str(text).map_err(invalid)?;
        let version = &fields["version"];
        let is_known = version.as_u64().is_some_and(|version| (1..=VERSION).contains(&version));
        ensure!(is_known, "its format is version {version}, and this popart reads up to version {VERSION}");
        let manifest @ Manifest { accumulated, .. } = Manifest::deserialize(fields).map_err(invalid)?;
        let (theirs, ours) = (&manifest.optimizer, self.trainer.optimizer.rule.name());
        ensure!(theirs == ours, "it was trained with {theirs}, not {ours}; `load_weights` takes its weights alone");
        let factor = self.trainer.options.accumulation_factor;
        ensure!(accumulated < factor, "it has accumulated {accumulated} batches, but accumulation_factor is {factor}");
        ensure!(accumulated == 0 || !self.is_replicated(), "it has accumulated gradients, which replicas can't divide");
        Ok(manifest)
    }

    /// What is wrong with training's own variables in a checkpoint.
    fn faults(&self, manifest: &Manifest, progress: &Arrays) -> Vec<String> {
        let optimizer = &self.trainer.optimizer;
        let mut wanted = manifest.variables.clone();
        manifest.settings.iter().for_each(|setting| _ = wanted.remove(setting));
        wanted.extend(optimizer.settings.iter().map(|setting| (setting.variable(), "f64[]".into())));
        let missing = wanted.iter().filter(|(name, _)| !progress.contains(name));
        let mut faults: Vec<_> = missing.map(|(name, info)| format!("'{name}' is missing: {info}")).collect();
        for (name, data) in progress {
            let declared = self.variable_info(name).map(ToString::to_string);
            let setting = optimizer.settings.iter().find(|setting| setting.variable() == *name);
            let value = setting.map_or(Ok(()), |it| optimizer.check_value(&it.name, super::training::first(data)));
            match (wanted.get(name).map(|listed| declared.as_ref().unwrap_or(listed)), data.info().to_string()) {
                (None, _) => faults.push(format!("'{name}' is unexpected")),
                (Some(info), found) if *info != found => {
                    faults.push(format!("'{name}' must be {info}, but is {found}"))
                }
                _ => faults.extend(value.err().map(|error| error.to_string())),
            }
        }
        faults
    }
}
