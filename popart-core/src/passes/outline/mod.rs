//! Outlining: repeated sequences of primitives become calls of a function, whose code a tile holds once.
//!
//! `sequence` lists the nodes of all graphs, once `prepare` has put them in order, and `chains` says where that list may be
//! cut. `repeats` finds the ranges which are alike, `function` says what they take and give, `saving` weighs that, and
//! `rewrite` makes the calls.
//!
//! Each call gets a subgraph of its own, so that every op keeps its origin. Lowering gives such twins one body.

mod chains;
mod function;
mod prepare;
mod repeats;
mod rewrite;
mod saving;
mod scalars;
mod sequence;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::ir::{Graph, Kind};
use prepare::Prepared;
use rewrite::Rewriter;
pub use saving::CodeSizes;
use saving::Savings;
use sequence::Sequence;

/// Outlines a main graph of primitives, and its subgraphs.
pub fn outline(main: Graph, sizes: &dyn CodeSizes) -> Graph {
    let subgraphs = main.subgraphs();
    let graphs: Vec<_> = subgraphs.iter().map(|graph| &***graph).chain([&main]).map(Prepared::new).collect();
    let sequence = Sequence::of(&graphs);
    let decodes = chains::decodings(&sequence);
    let within_chains = chains::within_chains(&sequence, &decodes);
    let savings = Savings::new(&sequence, &subgraphs, &within_chains, sizes);
    let functions = repeats::find(&sequence, sequence.tokens(&decodes), &within_chains, &savings);
    if functions.is_empty() {
        return main;
    }
    let (rewriter, mut outlined) = (Rewriter::new(&sequence, &functions), FxHashMap::default());
    let rewritten = |number, outlined: &FxHashMap<_, Arc<Graph>>| {
        let mut graph = rewriter.graph(number);
        for node in &mut graph.nodes {
            let Kind::Control(control) = &mut node.kind else { continue };
            *control = control.map(|old| outlined.get(&Arc::as_ptr(old)).unwrap_or(old).clone());
            graph.depth = control.graphs().iter().fold(graph.depth, |depth, inner| depth.max(inner.depth + 1));
        }
        graph
    };
    for (number, &old) in subgraphs.iter().enumerate() {
        outlined.insert(Arc::as_ptr(old), Arc::new(rewritten(number, &outlined)));
    }
    rewritten(subgraphs.len(), &outlined)
}
