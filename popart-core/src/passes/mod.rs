//! Passes from graph to graph. Each is linear, and none recurses once per op.

mod autodiff;
mod cut;
mod dequantize_late;
mod expansions;
mod fans;
mod outline;
mod patterns;
pub mod pipeline;
mod place;
mod prune;
mod recompute;
mod rewriting;
mod simplify;
mod weight_uses;

pub use autodiff::{backpropagate, differentiate};
pub use cut::{cut, mark_stages};
pub use dequantize_late::dequantize_late;
use expansions::expansions;
pub use fans::fans;
/// Registers a [`Pattern`] or a [`Transform`], anywhere that an item can stand.
pub use inventory::submit as register;
pub use outline::{CodeSizes, outline};
pub use patterns::{BuiltIn, Patterns, Switches};
pub use place::place;
pub use prune::prune;
pub use recompute::{Recomputation, recompute};
pub use rewriting::{Pattern, Transform};
pub use simplify::{Simplification, simplify};
pub use weight_uses::{Use, Uses, weight_uses};

use crate::ir::Graph;
use crate::trace::{Expansion, LayerKernels, Settings, rebuild};
use crate::types::Result;

/// Replaces the ops that `expansion` says by their primitives. A layer that has a kernel stays whole.
pub fn expand(graph: &Graph, training: bool, expansion: Expansion, layer_kernels: LayerKernels) -> Result<Graph> {
    let settings = Settings { training: Some(training), expansion, layer_kernels, ..Settings::default() };
    rebuild(graph, settings, &mut |_, _| None)
}
