//! The frozen weights that a checkpoint leaves out, and knows again by their fingerprints.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::weights::ADVICE;
use super::{Arrays, TrainingSession};
use crate::ir::VariableKind;
use crate::types::{Result, TensorData, lock};

/// How many names an error gives. Another base model differs in all of them.
const MAX_NAMES: usize = 4;

/// A fingerprint for each weight's name.
pub(super) type Fingerprints = BTreeMap<String, String>;

impl TrainingSession {
    /// The weights that training doesn't change, so that whoever resumes can load them as this run did.
    pub(super) fn frozen_weights(&self) -> Result<Fingerprints> {
        let (variables, mut changed) = {
            let catalogue = lock(&self.shared.catalogue);
            (catalogue.variables.clone(), catalogue.changed.clone())
        };
        self.sharing.iter().for_each(|member| changed.extend(member.changed()));
        let weights = Vec::from_iter(variables.iter().filter(|it| it.kind == VariableKind::Weight));
        let trained: FxHashSet<_> = self.trainer.optimizer.choose(&weights).iter().map(|it| it.name.clone()).collect();
        let frozen = self.store.slots.iter().filter(|slot| {
            let it = &slot.variable;
            // The model or the host may store to a remote buffer, and no replica has all the groups' values.
            let is_here = it.init.home.is_none() && it.per_group().is_none();
            let is_weight = (it.kind == VariableKind::Weight && is_here) || it.init.part_of.is_some();
            is_weight && !trained.contains(&it.name) && !changed.contains(&it.name)
        });
        frozen.map(|slot| Ok((slot.variable.name.to_string(), fingerprint(&slot.data.get()?)))).collect()
    }

    /// Those of a checkpoint's weights that the session doesn't have already. The next checkpoint may take that one's place, so
    /// it must keep them even if they are frozen now.
    pub(super) fn changed_by(&mut self, weights: &Arrays) -> Result<Vec<Arc<str>>> {
        self.discover_declarations()?;
        let variables = lock(&self.shared.catalogue).variables.clone();
        let first: FxHashMap<_, _> = variables.iter().map(|it| (&*it.name, &it.init)).collect();
        let own = |name: &str| {
            let shared = self.store.table.as_ref().and_then(|table| table.entries.get(name)?.data.get().ok());
            shared.or_else(|| self.variable(name)).or_else(|| first.get(name)?.data()?.get().ok())
        };
        let is_new = |(name, data): &(&String, &TensorData)| own(name).is_none_or(|own| own.bytes() != data.bytes());
        Ok(weights.iter().filter(is_new).map(|(name, _)| name.as_str().into()).collect())
    }

    /// What keeps the session's weights from being those that a checkpoint has left out.
    pub(super) fn frozen_fault(&mut self, left_out: &Fingerprints) -> Result<Option<String>> {
        let is_known = left_out.is_empty() || self.discover_variables()?;
        // Another session may have replaced what this one wrote early.
        let own = |name: &str| self.variable(name).filter(|_| is_known || self.sharing.is_none());
        let differs = |(name, wanted): &(&String, &String)| own(name).is_none_or(|data| fingerprint(&data) != **wanted);
        let names = Vec::from_iter(left_out.iter().filter(differs).map(|(name, _)| format!("'{name}'")));
        if names.is_empty() {
            return Ok(None);
        }
        let (count, all, some) = (names.len(), left_out.len(), names[..names.len().min(MAX_NAMES)].join(", "));
        let more = if count > MAX_NAMES { ", …" } else { "" };
        let shapes = if is_known { String::new() } else { format!(", and since their shapes are open, {ADVICE}") };
        Ok(Some(format!(
            "it leaves out {all} frozen weights, and this session lacks {count} of them or has other values: {some}{more}; \
             first load the weights that it was trained with, or use the same seed{shapes}"
        )))
    }
}

/// An array's type, shape and 64-bit hash. It is part of the file format, and guards against mistakes, not forgery.
fn fingerprint(data: &TensorData) -> String {
    let mix = |hash: u64, word: &[u8; 8]| {
        let mixed = (hash ^ u64::from_le_bytes(*word)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (mixed ^ mixed >> 32).wrapping_mul(0x94d0_49bb_1331_11eb)
    };
    let ((words, rest), mut last) = (data.bytes().as_chunks(), [0; 8]);
    last[..rest.len()].copy_from_slice(rest);
    format!("{} {:016x}", data.info(), words.iter().chain([&last]).fold(1, mix))
}
