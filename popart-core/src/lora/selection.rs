//! Which of a model's variables get adapters.

use rustc_hash::FxHashMap;

use crate::ir::{Variable, VariableKind};
use crate::training::matches;
use crate::types::{Origin, Result, TensorInfo, bail, ensure, near_miss};

pub(super) struct Selection {
    pub patterns: Vec<String>,
    /// For a file, the node that first reads each weight. Exporters number many weights, but name their nodes.
    pub readers: FxHashMap<String, String>,
    /// The user's call, which takes the blame.
    pub origin: Origin,
}

/// A variable that a model has declared.
pub(super) struct Seen {
    /// Its name within the model.
    pub name: String,
    pub info: TensorInfo,
    /// Whether a pattern that matches it is meant for it. One for a whole layer isn't meant for its biases and masks.
    is_candidate: bool,
}

impl Seen {
    pub fn new(name: &str, Variable { kind, info, init, .. }: &Variable) -> Self {
        let is_learnt = *kind == VariableKind::Weight && !init.is_frozen;
        // A file's codes are the only buffers of integers that a file of weights may leave out.
        let is_quantized = init.quantization.is_some() || (init.is_optional && !info.data_type().is_float());
        Self { name: name.into(), info: info.clone(), is_candidate: info.rank() > 1 && (is_learnt || is_quantized) }
    }
}

impl Selection {
    fn names(&self, pattern: &str, Seen { name, .. }: &Seen) -> bool {
        matches(pattern, name) || self.readers.get(name).is_some_and(|node| matches(pattern, node))
    }

    /// Whether a variable is to be adapted. It is an error if it is to be, and can't.
    pub fn picks(&self, seen: &Seen, variable: &Variable) -> Result<bool> {
        if !seen.is_candidate || !self.patterns.iter().any(|pattern| self.names(pattern, seen)) {
            return Ok(false);
        }
        let (Variable { name, info, init, kind, .. }, data_type) = (variable, seen.info.data_type());
        ensure!(
            data_type.is_float() || *kind == VariableKind::Weight,
            "'{name}' can't be adapted: it holds a file's quantised codes; adapt the file of floats, with the option `quantization`"
        );
        let is_matrix = info.rank() == 2 && data_type.is_float() && data_type.is_number();
        ensure!(is_matrix, "'{name}' can't be adapted: it is {info}, and not a matrix of floats");
        ensure!(init.home.is_none(), "'{name}' can't be adapted: it lives in a remote buffer");
        ensure!(init.grouping.is_none(), "'{name}' can't be adapted: it has a value for each group of replicas");
        Ok(true)
    }

    /// Refuses a pattern that has picked none of a model's variables.
    pub fn check(&self, all: &[Seen]) -> Result<()> {
        let candidates = || all.iter().filter(|seen| seen.is_candidate);
        let is_used = |pattern: &str| candidates().any(|seen| self.names(pattern, seen));
        let Some(pattern) = self.patterns.iter().find(|pattern| !is_used(pattern)) else { return Ok(()) };
        if let Some(Seen { name, info, .. }) = all.iter().find(|seen| self.names(pattern, seen)) {
            bail!(
                "the adapters' pattern '{pattern}' matches no matrix that is learnt, only the like of '{name}': {info}"
            );
        }
        let bare = pattern.trim_matches('*');
        let wider = [format!("{bare}.*"), format!("*.{bare}"), format!("*.{bare}.*"), format!("*{bare}*")];
        let mut hint = match wider.iter().find(|wider| is_used(wider)) {
            Some(wider) => format!("; did you mean '{wider}'?"),
            None => near_miss(pattern, candidates().map(|seen| &seen.name)),
        };
        if let (true, Some(Seen { name, .. })) = (hint.is_empty(), candidates().next_back()) {
            hint = format!("; the model has names like '{name}'");
        }
        bail!("the adapters' pattern '{pattern}' matches no weight{hint}")
    }
}
