//! Passes from graph to graph. Each is linear, and none recurses once per op.

mod autodiff;
mod checkpoints;
mod cut;
mod dot;
mod outline;
mod patterns;
pub mod pipeline;
mod place;
mod prune;
mod recompute;
mod rewriting;
mod simplify;

pub use autodiff::{backpropagate, differentiate};
pub use checkpoints::{Checkpoint, Checkpoints};
pub use cut::{Cut, Part};
/// Registers a [`Pattern`] or a [`Transform`], anywhere that an item can stand.
pub use inventory::submit as register;
pub use outline::outline;
pub use patterns::Patterns;
pub use place::place;
pub use prune::prune;
pub use recompute::{Recomputation, recompute};
pub use rewriting::{Pattern, Transform};
pub use simplify::simplify;

use crate::ir::{Expansion, Graph, Settings, rebuild};
use crate::types::Result;

/// Replaces every op that has an expansion by its primitives.
pub fn expand(graph: &Graph, training: bool) -> Result<Graph> {
    rebuild(
        graph,
        Settings { training: Some(training), expansion: Expansion::All, ..Settings::default() },
        &mut |_, _| None,
    )
}

/// A graph of primitives that is ready to be lowered, by way of the default passes.
pub fn lower_to_primitives(graph: &Graph, training: bool) -> Result<Graph> {
    simplify(expand(&differentiate(graph.clone(), training)?, training)?, &Patterns::default())
}
