//! The values of the weights that some sessions share.

use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::ir::Variable;
use crate::session::Arrays;
use crate::session::fit::{Supply, is_saved};
use crate::types::{Error, Result, Stored, bail, ensure};

/// Shared weights and buffers, by name. Clones share their bytes.
#[derive(Clone, Default)]
pub(crate) struct Table {
    pub entries: FxHashMap<Arc<str>, Entry>,
    /// The first declaration of each, by the name that it has in the model.
    declarations: FxHashMap<Arc<str>, Arc<Variable>>,
    /// What was written for weights whose shapes no session knew yet.
    pub early: Arc<Arrays>,
    /// The file that the last of those came from.
    file: Option<PathBuf>,
}

/// A variable and its value.
#[derive(Clone)]
pub(crate) struct Entry {
    pub variable: Arc<Variable>,
    pub data: Stored,
    /// Whether any session has used it as it is, after which no packing takes its place.
    pub is_lent: bool,
}

impl Table {
    /// Refuses a weight or buffer that can't be shared, or that another session holds in another form.
    pub fn check(&self, variable: &Variable) -> Result<()> {
        let (name, info) = variable.as_declared();
        ensure!(variable.init.home.is_none(), "'{name}' lives in a remote buffer, which sessions can't share");
        let Some(first) = self.declarations.get(name) else { return Ok(()) };
        let shared = first.as_declared().1;
        let fault = match (&first.init.part_of, &variable.init.part_of) {
            _ if shared != info => format!("is {shared} among the shared weights, but {info} in this model"),
            (None, None) => return Ok(()),
            (Some(theirs), Some(ours)) if (theirs.names(), theirs.infos()) == (ours.names(), ours.infos()) => {
                return Ok(());
            }
            _ => "is shared, so it must be quantised in the same way in every session, or in none".into(),
        };
        Err(Error::new(format!("'{name}' {fault}")).at(&variable.origin))
    }

    /// Refuses to serve untrained weights when all of a model's are here under one prefix, and none under its own name.
    pub fn check_names(&self, variables: &[Arc<Variable>]) -> Result<()> {
        let own = Vec::from_iter(variables.iter().filter(|it| is_saved(it)));
        let has_value = |it: &&Arc<Variable>| {
            self.entries.contains_key(&it.name) || self.early.contains(it.as_declared().0) || it.init.data().is_some()
        };
        let Some(first) = own.first().filter(|_| !own.iter().any(has_value)).map(|it| &*it.name) else { return Ok(()) };
        let has_all = |prefix: &&str| {
            let twin = |name: &str| self.entries.get(&*format!("{prefix}.{name}"));
            own.iter().all(|it| twin(&it.name).is_some_and(|twin| twin.variable.info == it.info))
        };
        match self.entries.keys().filter_map(|name| name.strip_suffix(first)?.strip_suffix('.')).filter(has_all).min() {
            Some(prefix) => bail!(
                "this model has '{first}' where the shared weights have '{prefix}.{first}', so it would run untrained; \
                 give the session a function that calls it `as \"{prefix}\"`"
            ),
            None => Ok(()),
        }
    }

    /// What was written early for those of `variables` that have no entry, in their types.
    pub fn early_values(&self, variables: &[Arc<Variable>]) -> Result<Arrays> {
        let is_new = |it: &&Arc<Variable>| is_saved(it) && !self.entries.contains_key(&it.name);
        let supply = Supply { file: self.file.clone(), ..Supply::partial() };
        supply.fit_some(&self.early, &Vec::from_iter(variables.iter().filter(is_new).cloned()))
    }

    /// Gives a variable that has passed the [`check`](Self::check) its value.
    pub fn insert(&mut self, variable: &Arc<Variable>, data: Stored, is_lent: bool) {
        if self.entries.insert(variable.name.clone(), Entry { variable: variable.clone(), data, is_lent }).is_none() {
            let name = variable.as_declared().0;
            self.declarations.entry(name.clone()).or_insert_with(|| variable.clone());
            if self.early.contains(name) {
                Arc::make_mut(&mut self.early).remove(name);
            }
        }
    }

    /// Writes all of some arrays that suit `variables`, or none.
    pub fn write(&mut self, weights: &Arrays, variables: &[Arc<Variable>]) -> Result<()> {
        let written = Vec::from_iter(variables.iter().filter_map(|it| Some((it, weights.find(&it.name)?))));
        written.iter().try_for_each(|(variable, _)| self.check(variable))?;
        for (variable, data) in written {
            let is_lent = self.entries.get(&variable.name).is_some_and(|entry| entry.is_lent);
            self.insert(variable, data.clone().into(), is_lent);
        }
        Ok(())
    }

    /// The same for a session that doesn't know its shapes yet. Those that other sessions know are checked now.
    pub fn write_early(&mut self, weights: &Arrays, file: Option<PathBuf>) -> Result<()> {
        let known = Vec::from_iter(self.entries.values().map(|entry| entry.variable.clone()));
        let supply = Supply { file, ..Supply::partial() };
        self.write(&supply.fit_some(weights, &known)?, &known)?;
        let unknown = weights.iter().filter(|(name, _)| !self.declarations.contains_key(name.as_str()));
        Arc::make_mut(&mut self.early).extend(unknown);
        self.file = supply.file.or(self.file.take());
        Ok(())
    }
}
