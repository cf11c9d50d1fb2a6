//! What users ask for.

use std::sync::Arc;

use super::adapter::Settings;
use super::selection::Selection;
use super::tracker::Tracker;
use crate::onnx;
use crate::trace::{Model, or_fail};
use crate::types::{Origin, Result, ensure};

/// Low-rank adapters for the matrices that some patterns name. Where a model has `x @ w`, it then also adds
/// `alpha / rank * (x @ a) @ b`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lora {
    settings: Settings,
    patterns: Vec<String>,
}

impl Lora {
    /// Adapters of this rank. A pattern is a weight's whole name within the model, in which `*` stands for any text. In an
    /// ONNX file it may be the name of the node that reads the weight instead.
    ///
    /// Biases and other vectors are passed over. A pattern that matches no matrix is an error.
    pub fn new(rank: usize, patterns: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let patterns = patterns.into_iter().map(|pattern| pattern.as_ref().into()).collect();
        Self { settings: Settings { rank, alpha: 8.0, dropout: 0.0 }, patterns }
    }

    /// An adapter's term is multiplied by `alpha / rank`. The default is 8. It is saved with the weights.
    pub fn alpha(mut self, alpha: impl Into<f64>) -> Self {
        self.settings.alpha = alpha.into();
        self
    }

    /// The probability that an element of an adapter's input is dropped, in training mode. The default is 0.
    pub fn dropout(mut self, probability: impl Into<f64>) -> Self {
        self.settings.dropout = probability.into();
        self
    }

    /// The model with adapters, which change nothing at first. All its own weights start frozen.
    ///
    /// A model is only a recipe, so an error about its weights comes when a session first traces it.
    #[track_caller]
    pub fn adapt(&self, model: impl Into<Model>) -> Result<Model> {
        let (model, settings @ Settings { rank, alpha, dropout }) = (model.into(), self.settings);
        ensure!(rank > 0, "the adapters' rank is 0, but must be at least 1");
        ensure!(alpha > 0.0 && alpha.is_finite(), "the adapters' alpha is {alpha}, but must be positive");
        ensure!(
            (0.0..1.0).contains(&dropout),
            "the adapters' dropout is {dropout}, but must be at least 0 and below 1"
        );
        ensure!(!self.patterns.is_empty(), "the adapters have no pattern for the weights to adapt");
        let readers = onnx::readers(&model).map(|(weight, node)| (weight.into(), node.into())).collect();
        let selection = Arc::new(Selection { patterns: self.patterns.clone(), readers, origin: Origin::here("") });
        Ok(model.wrapped(move |body, inputs| {
            or_fail(Tracker::run(settings, selection.clone(), || body(inputs))).unwrap_or_default()
        }))
    }
}
