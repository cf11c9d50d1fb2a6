//! The points of a compilation at which users can change a graph and look at it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::{Transform, dot};
use crate::ir::{Graph, verify};
use crate::types::{Error, Result, near_miss};

/// A point of a compilation, under PopART's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Checkpoint {
    /// The model as it was traced.
    Fwd0,
    /// After the registered patterns.
    Fwd1,
    /// With the gradients and the weight update.
    Bwd0,
    /// Pruned.
    PreAlias,
    /// Expanded into primitives, and simplified.
    MainLoops,
    /// Outlined: what is lowered.
    Final,
}

impl Checkpoint {
    /// All of them, in order.
    pub const ALL: [Self; 6] = [Self::Fwd0, Self::Fwd1, Self::Bwd0, Self::PreAlias, Self::MainLoops, Self::Final];

    fn parse(name: &str) -> Result<Self> {
        let names = Self::ALL.map(|checkpoint| format!("{checkpoint:?}"));
        let unknown = || {
            Error::new(format!(
                "unknown checkpoint '{name}': there are {}{}",
                names.join(", "),
                near_miss(name, &names)
            ))
        };
        names
            .iter()
            .position(|known| known.eq_ignore_ascii_case(name))
            .map(|index| Self::ALL[index])
            .ok_or_else(unknown)
    }
}

/// What is to happen at each checkpoint.
#[derive(Debug)]
pub struct Checkpoints {
    transforms: BTreeMap<Checkpoint, Vec<&'static Transform>>,
    drawn: BTreeSet<Checkpoint>,
    folder: PathBuf,
}

impl Checkpoints {
    /// Looks up the names that a session's options give.
    pub fn new(
        transforms: &BTreeMap<String, Vec<String>>,
        dot_checks: &BTreeSet<String>,
        folder: &Path,
    ) -> Result<Self> {
        let mut checkpoints = Self { transforms: BTreeMap::new(), drawn: BTreeSet::new(), folder: folder.into() };
        for (checkpoint, names) in transforms {
            let context = |error: Error| error.context("custom_transform_applier_settings");
            let list = checkpoints.transforms.entry(Checkpoint::parse(checkpoint).map_err(context)?).or_default();
            names
                .iter()
                .try_for_each(|name| Transform::find(name).map(|transform| list.push(transform)))
                .map_err(context)?;
        }
        for name in dot_checks {
            match name.eq_ignore_ascii_case("all") {
                true => checkpoints.drawn.extend(Checkpoint::ALL),
                false => {
                    checkpoints.drawn.extend([Checkpoint::parse(name).map_err(|error| error.context("dot_checks"))?])
                }
            }
        }
        Ok(checkpoints)
    }

    /// Runs a checkpoint's transforms, `settle`s what they give, and draws it.
    pub fn pass(
        &self,
        checkpoint: Checkpoint,
        mut graph: Graph,
        settle: impl FnOnce(Graph) -> Result<Graph>,
    ) -> Result<Graph> {
        if let Some(transforms) = self.transforms.get(&checkpoint) {
            graph = settle(transforms.iter().try_fold(graph, |graph, transform| transform.apply(&graph))?)?;
        }
        log::debug!(target: "popart::ir", "{checkpoint:?}: {} ops", graph.nodes.len());
        log::trace!(target: "popart::ir", "{graph}");
        if cfg!(debug_assertions) {
            verify(&graph)?;
        }
        if self.drawn.contains(&checkpoint) {
            dot::write(&graph, &self.folder, &format!("{checkpoint:?}"))?;
        }
        Ok(graph)
    }
}
