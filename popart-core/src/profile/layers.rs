//! A model by layer: the figures, and their table.

use std::fmt::{self, Display, Formatter};

use super::grouped;
use crate::ir::VariableKind;
use crate::types::TensorInfo;

/// How many of the model's inputs the table shows, and of a layer's outputs.
const MAX_INPUTS: usize = 4;
const MAX_OUTPUTS: usize = 2;

/// What each layer of a model gives, holds and computes, for one set of input shapes. `Display` gives it as a table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelSummary {
    /// The inputs that it is for, with their names.
    pub inputs: Vec<(String, TensorInfo)>,
    /// The whole model, under its own name.
    pub total: Layer,
    /// In order of first use, each before those inside it.
    pub layers: Vec<Layer>,
    /// Every weight, buffer and state, in the order declared.
    pub variables: Vec<Variable>,
    /// Whether there are products in loops or branches that depend on data. Each such loop is counted once, and of two
    /// branches the costlier.
    pub guesses_control_flow: bool,
}

/// What is written under one `as "name"`, or what a file's names put together. Its figures include the layers inside it.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Layer {
    /// Its full name, which its weights' names start with.
    pub name: String,
    /// What it computes and the rest of the model uses.
    pub outputs: Vec<TensorInfo>,
    /// How many elements its weights have. A weight that is shared belongs to the layer that declares it.
    pub weights: usize,
    /// How many of those are frozen.
    pub frozen: usize,
    /// Those of the matrix products and convolutions that define its ops, in one forward pass and over all its calls.
    pub multiply_adds: u64,
}

/// A weight, a buffer or a state.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Variable {
    /// Its full name.
    pub name: String,
    /// The innermost layer that it belongs to, or nothing.
    pub layer: String,
    /// Which of the three it is.
    pub kind: VariableKind,
    /// Its type and shape, as declared.
    pub info: TensorInfo,
    /// What it takes, which is less if it is quantised.
    pub bytes: usize,
    /// Whether it is a weight that training leaves alone.
    pub is_frozen: bool,
}

impl Layer {
    /// How many layers are around it.
    fn depth(&self) -> usize {
        self.name.matches('.').count()
    }

    fn row(&self, title: String) -> [String; 5] {
        let outputs = listed(self.outputs.iter().map(TensorInfo::to_string), MAX_OUTPUTS);
        let count = |count: u64| if count == 0 { "-".into() } else { grouped(count) };
        [title, outputs, count(self.weights as u64), count(self.frozen as u64), count(self.multiply_adds)]
    }
}

impl ModelSummary {
    /// The layer of this full name.
    pub fn layer(&self, name: &str) -> Option<&Layer> {
        self.layers.iter().find(|layer| layer.name == name)
    }

    /// The same with only the layers whose names have at most so many parts. The figures don't change.
    #[must_use]
    pub fn with_depth(mut self, depth: usize) -> Self {
        self.layers.retain(|layer| layer.depth() < depth);
        self
    }

    /// What is in no layer, so that the outermost rows add up to the total.
    fn rest(&self) -> Layer {
        let mut rest = Layer { outputs: Vec::new(), ..self.total.clone() };
        for layer in self.layers.iter().filter(|layer| layer.depth() == 0) {
            rest.weights = rest.weights.saturating_sub(layer.weights);
            rest.frozen = rest.frozen.saturating_sub(layer.frozen);
            rest.multiply_adds = rest.multiply_adds.saturating_sub(layer.multiply_adds);
        }
        rest
    }

    fn write_table(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut rows = vec![["Layer", "Output", "Weights", "Frozen", "Multiply-adds"].map(String::from)];
        rows.extend(self.layers.iter().map(|layer| layer.row("  ".repeat(layer.depth()) + &layer.name)));
        let rest = Some(self.rest()).filter(|it| !self.layers.is_empty() && (it.weights > 0 || it.multiply_adds > 0));
        rows.extend(rest.map(|rest| rest.row("(in no layer)".into())));
        rows.push(self.total.row("Total".into()));
        let [a, b, c, d, e] =
            std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
        for (at, [layer, outputs, weights, frozen, multiply_adds]) in rows.iter().enumerate() {
            if at == 1 || at + 1 == rows.len() {
                writeln!(f, "{}", "-".repeat(a + b + c + d + e + 8))?;
            }
            // A format's width can't be above 65,535, and a file's names can.
            let [layer, outputs] = [(layer, a), (outputs, b)]
                .map(|(text, width)| text.clone() + &" ".repeat(width - text.chars().count()));
            writeln!(f, "{layer}  {outputs}  {weights:>c$}  {frozen:>d$}  {multiply_adds:>e$}")?;
        }
        Ok(())
    }
}

impl Display for ModelSummary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let inputs = listed(self.inputs.iter().map(|(name, info)| format!("{name}: {info}")), MAX_INPUTS);
        writeln!(f, "{}({inputs})\n", self.total.name)?;
        self.write_table(f)?;
        let bytes =
            |kind| self.variables.iter().filter(|it| it.kind == kind).map(|it| it.bytes).fold(0, usize::saturating_add);
        let trainable = grouped(self.total.weights.saturating_sub(self.total.frozen));
        write!(
            f,
            "\n{trainable} weights can train. All the weights take {} bytes",
            grouped(bytes(VariableKind::Weight))
        )?;
        for (name, kind) in [("buffers", VariableKind::Buffer), ("state", VariableKind::State)] {
            if bytes(kind) > 0 {
                write!(f, ", {name} {}", grouped(bytes(kind)))?;
            }
        }
        writeln!(f, ".")?;
        if self.guesses_control_flow {
            writeln!(f, "Loops on data count once, and the costlier branch is taken.")?;
        }
        Ok(())
    }
}

/// The first few items, and how many others there are.
fn listed(items: impl ExactSizeIterator<Item = String>, most: usize) -> String {
    let rest = (items.len() > most).then(|| format!("and {} more", items.len() - most));
    Vec::from_iter(items.take(most).chain(rest)).join(", ")
}
