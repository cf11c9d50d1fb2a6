//! An optimiser: an update rule, with the settings that work with any rule.

use std::fmt;
use std::sync::Arc;

use super::update::{Hyperparameter, LEARNING_RATE, UpdateRule};
use super::{Schedule, names};
use crate::ir::Variable;
use crate::types::{Result, bail, ensure, near_miss};

/// The hyper-parameter that [`Optimizer::clip_norm`] adds.
pub(super) const CLIP_NORM: &str = "clip_norm";
/// The hyper-parameter that [`Optimizer::moving_average`] adds.
pub(super) const AVERAGE_DECAY: &str = "average_decay";

mod sealed {
    pub trait Sealed {}
    impl<R: super::UpdateRule> Sealed for R {}
    impl Sealed for super::Configured {}
}

/// Any [`UpdateRule`], with or without the settings that these methods add.
///
/// A pattern is a weight's whole name, in which `*` stands for any text. One that matches no weight is an error.
pub trait Optimizer: sealed::Sealed + Sized {
    /// The one type that holds any optimiser, for choosing among them at run time.
    fn configured(self) -> Configured;

    /// Gives the weights that match `pattern` their own value of a hyper-parameter. The last match counts.
    fn with(self, pattern: &str, hyperparameter: &str, value: impl Into<f64>) -> Configured {
        let mut all = self.configured();
        let (name, pattern) = (hyperparameter.into(), Some(pattern.into()));
        all.settings.retain(|other| (&other.name, &other.pattern) != (&name, &pattern));
        all.settings.push(Setting { name, pattern, value: value.into() });
        all
    }

    /// Leaves the weights that match `pattern` as they are. They get no gradient and no state.
    fn freeze(self, pattern: &str) -> Configured {
        let mut all = self.configured();
        all.trained.push((pattern.into(), false));
        all
    }

    /// Undoes an earlier [`freeze`](Self::freeze), or that of a model with adapters, for the weights that match `pattern`.
    ///
    /// A pattern that undoes none trains the masks and tables of an ONNX file that it matches, which start frozen.
    fn unfreeze(self, pattern: &str) -> Configured {
        let mut all = self.configured();
        all.trained.push((pattern.into(), true));
        all
    }

    /// Updates only the rows that a batch looks up, in the embedding tables that match `pattern`. The other rows and
    /// their state stay as they are, as with PyTorch's `SparseAdam`, so a step's cost doesn't grow with the table.
    fn sparse(self, pattern: &str) -> Configured {
        let mut all = self.configured();
        all.sparse.push(pattern.into());
        all
    }

    /// Scales the gradients down where their joint Euclidean norm exceeds `limit`, the hyper-parameter `clip_norm`.
    fn clip_norm(self, limit: impl Into<f64>) -> Configured {
        self.configured().adding(CLIP_NORM, limit.into())
    }

    /// Multiplies every learning rate by what `schedule` gives for each update.
    fn schedule(self, schedule: Schedule) -> Configured {
        Configured { schedule: Some(schedule), ..self.configured() }
    }

    /// Keeps an exponential moving average of each trained weight, for
    /// [`averaged_weights`](crate::session::TrainingSession::averaged_weights). It starts as the weight after its first
    /// update, and this share of it, the hyper-parameter `average_decay`, lasts from update to update.
    fn moving_average(self, decay: impl Into<f64>) -> Configured {
        self.configured().adding(AVERAGE_DECAY, decay.into())
    }

    /// Lets [`gradient`](crate::session::TrainingSession::gradient) read the gradients of the trained weights that match
    /// `pattern`, or of the input or named tensor whose whole name it is. Each takes its memory for good.
    ///
    /// It also does what [`keep_gradient_norm`](Self::keep_gradient_norm) does.
    fn keep_gradients(self, pattern: &str) -> Configured {
        let mut all = self.keep_gradient_norm();
        all.kept.retain(|other| other != pattern);
        all.kept.push(pattern.into());
        all
    }

    /// Gives each update the metric `gradient_norm`, as [`clip_norm`](Self::clip_norm) does. That reads every gradient once more.
    fn keep_gradient_norm(self) -> Configured {
        Configured { keeps_norm: true, ..self.configured() }
    }
}

impl<R: UpdateRule> Optimizer for R {
    fn configured(self) -> Configured {
        let setting = |it: Hyperparameter| Setting { name: it.name.into(), pattern: None, value: it.value };
        let settings = self.hyperparameters().into_iter().map(setting).collect();
        let (trained, sparse, schedule, kept, keeps_norm) = Default::default();
        Configured { rule: Arc::new(self), settings, trained, sparse, schedule, kept, keeps_norm }
    }
}

impl Optimizer for Configured {
    fn configured(self) -> Configured {
        self
    }
}

/// An [`UpdateRule`] with the settings that [`Optimizer`]'s methods add.
#[derive(Clone)]
#[must_use]
pub struct Configured {
    pub(crate) rule: Arc<dyn UpdateRule>,
    /// A later one overrides an earlier one.
    pub(crate) settings: Vec<Setting>,
    /// Patterns, and whether their weights are trained.
    trained: Vec<(String, bool)>,
    /// Patterns for the tables whose unused rows rest.
    sparse: Vec<String>,
    pub(crate) schedule: Option<Schedule>,
    /// Patterns for the gradients that the host can read.
    pub(super) kept: Vec<String>,
    keeps_norm: bool,
}

/// The first value of a hyper-parameter, for all weights or for those that match a pattern.
#[derive(Clone, Debug)]
pub(crate) struct Setting {
    pub name: String,
    pub pattern: Option<String>,
    pub value: f64,
}

impl Setting {
    pub fn variable(&self) -> String {
        names::hyperparameter(&self.name, self.pattern.as_deref())
    }
}

impl Configured {
    /// With a hyper-parameter that isn't the rule's. What `with` has set for it still overrides it.
    fn adding(mut self, name: &str, value: f64) -> Self {
        self.settings.retain(|other| other.name != name || other.pattern.is_some());
        let position = self.settings.iter().position(|other| other.name == name).unwrap_or(self.settings.len());
        self.settings.insert(position, Setting { name: name.into(), pattern: None, value });
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        self.rule.check().map_err(|error| error.context(self.rule.name()))?;
        for Setting { name, pattern, value } in &self.settings {
            ensure!(name != CLIP_NORM || pattern.is_none(), "{CLIP_NORM} is one limit for all weights together");
            self.check_value(name, *value)?;
        }
        self.schedule.as_ref().map_or(Ok(()), |_| self.find(LEARNING_RATE, None).map(drop))
    }

    pub(crate) fn check_value(&self, name: &str, value: f64) -> Result<()> {
        self.find(name, None)?;
        let mut all =
            self.rule.hyperparameters().into_iter().chain([Hyperparameter::new(AVERAGE_DECAY, 0.0).below(1.0)]);
        let limit = all.find(|it| it.name == name).map_or(f64::INFINITY, |it| it.limit);
        let bound = if limit.is_finite() { format!("below {limit}") } else { "finite".into() };
        let rule = self.rule.name();
        ensure!((0.0..limit).contains(&value), "{rule}: {name} is {value}, but must be at least 0 and {bound}");
        Ok(())
    }

    /// The setting that was made for exactly this pattern.
    pub(crate) fn find(&self, name: &str, pattern: Option<&str>) -> Result<&Setting> {
        let found = self.settings.iter().find(|it| it.name == name && it.pattern.as_deref() == pattern);
        match (found, pattern) {
            (Some(setting), _) => Ok(setting),
            (None, Some(pattern)) => bail!("the optimiser wasn't built `with` a {name} for '{pattern}'"),
            (None, None) => {
                let names: Vec<_> =
                    self.settings.iter().filter(|it| it.pattern.is_none()).map(|it| &*it.name).collect();
                let (rule, hint) = (self.rule.name(), near_miss(name, &names));
                bail!("{rule} has no hyper-parameter '{name}', only {}{hint}", names.join(", "))
            }
        }
    }

    /// The position of the setting that gives a weight this hyper-parameter.
    pub(super) fn position(&self, name: &str, weight: &str) -> Result<usize> {
        let applies = |it: &Setting| it.name == name && it.pattern.as_ref().is_none_or(|it| matches(it, weight));
        self.settings.iter().rposition(applies).map_or_else(|| self.find(name, None).map(|_| 0), Ok)
    }

    /// Whether `freeze` has the last word on a weight.
    pub(crate) fn freezes(&self, weight: &str) -> bool {
        last_word(&self.trained, weight) == Some(false)
    }

    /// Whether it trains a weight that is no mask or table.
    pub(crate) fn trains(&self, weight: &Variable) -> bool {
        !is_frozen(&self.trained, weight)
    }

    /// Those of a model's weights that are trained.
    pub(crate) fn choose(&self, weights: &[&Arc<Variable>]) -> Vec<Arc<Variable>> {
        // A pattern that undoes a `freeze` is meant for the weights that this froze, and not for the masks among them.
        let is_for_tables = |&position: &usize| {
            let ((pattern, unfreezes), earlier) = (&self.trained[position], &self.trained[..position]);
            let thaws =
                |it: &&Arc<Variable>| !it.init.is_frozen && matches(pattern, &it.name) && is_frozen(earlier, it);
            !*unfreezes || !weights.iter().any(thaws)
        };
        let for_tables: Vec<_> = (0..self.trained.len()).filter(is_for_tables).map(|at| &self.trained[at]).collect();
        let is_trained = |it: &&Arc<Variable>| match it.init.is_frozen {
            true => for_tables.iter().rfind(|(pattern, _)| matches(pattern, &it.name)).is_some_and(|last| last.1),
            false => self.trains(it),
        };
        weights.iter().copied().filter(|it| it.info.data_type().is_float()).filter(is_trained).cloned().collect()
    }

    /// Whether an update gives the gradients' norm.
    pub(super) fn reports_norm(&self) -> bool {
        self.keeps_norm || self.settings.iter().any(|it| it.name == CLIP_NORM)
    }

    pub(crate) fn keeps_gradient(&self, name: &str) -> bool {
        self.kept.iter().any(|pattern| matches(pattern, name))
    }

    pub(crate) fn averages(&self) -> bool {
        self.settings.iter().any(|it| it.name == AVERAGE_DECAY)
    }

    pub(crate) fn learning_rates(&self) -> impl Iterator<Item = &Setting> {
        self.settings.iter().filter(|it| it.name == LEARNING_RATE)
    }

    pub(super) fn is_sparse(&self, weight: &str) -> bool {
        self.sparse.iter().any(|pattern| matches(pattern, weight))
    }

    /// Refuses a pattern that matches none of these weights.
    pub(super) fn check_patterns(&self, weights: &[&str]) -> Result<()> {
        let (set, trained) = (self.settings.iter().flat_map(|it| &it.pattern), self.trained.iter().map(|it| &it.0));
        let is_used = |pattern: &str| weights.iter().any(|weight| matches(pattern, weight));
        let Some(pattern) = set.chain(trained).chain(&self.sparse).find(|pattern| !is_used(pattern)) else {
            return Ok(());
        };
        let wider = [format!("{pattern}.*"), format!("*.{pattern}"), format!("{pattern}*"), format!("*{pattern}*")];
        let hint = match wider.iter().find(|wider| is_used(wider)) {
            Some(wider) => format!("; did you mean '{wider}'?"),
            None => near_miss(pattern, weights),
        };
        bail!("the optimiser's pattern '{pattern}' matches no weight{hint}")
    }
}

impl fmt::Debug for Configured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(self.rule.name()).field("settings", &self.settings).finish_non_exhaustive()
    }
}

/// Whether the last pattern that matches a weight has it trained.
fn last_word(patterns: &[(String, bool)], weight: &str) -> Option<bool> {
    patterns.iter().rfind(|(pattern, _)| matches(pattern, weight)).map(|&(_, is_trained)| is_trained)
}

fn is_frozen(patterns: &[(String, bool)], weight: &Variable) -> bool {
    last_word(patterns, &weight.name).map_or(weight.init.is_base, |is_trained| !is_trained)
}

/// Whether `name` is `pattern` with some text in place of each `*`.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = parts.next().and_then(|first| name.strip_prefix(first)) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)).is_some_and(|rest| rest.ends_with(last))
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn patterns_match_whole_names() {
        for pattern in ["h.1.w", "*", "h.*", "*.w", "h.*.w", "*1*", "h*.*w", "h.1.w*"] {
            assert!(matches(pattern, "h.1.w"), "{pattern}");
        }
        for pattern in ["", "h.1", "1.w", "*.b", "h.1*1.w", "*w*w", "H.*"] {
            assert!(!matches(pattern, "h.1.w"), "{pattern}");
        }
    }
}
