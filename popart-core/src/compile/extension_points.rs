//! The points of a compilation at which users can change a graph and look at it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::{SessionOptions, dot};
use crate::ir::Graph;
use crate::passes::Transform;
use crate::trace::verify;
use crate::types::{Error, Result, near_miss};

/// A point of a compilation, under PopART's name. PopART calls these checkpoints, and so do the messages about its options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ExtensionPoint {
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

impl ExtensionPoint {
    /// All of them, in order.
    pub const ALL: [Self; 6] = [Self::Fwd0, Self::Fwd1, Self::Bwd0, Self::PreAlias, Self::MainLoops, Self::Final];

    fn parse(name: &str) -> Result<Self> {
        let names = Self::ALL.map(|point| format!("{point:?}"));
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

/// What is to happen at each point.
#[derive(Debug)]
pub struct Extensions {
    transforms: BTreeMap<ExtensionPoint, Vec<&'static Transform>>,
    drawn: BTreeSet<ExtensionPoint>,
    folder: PathBuf,
}

impl Extensions {
    /// Looks up the names that a session's options give.
    pub fn new(
        SessionOptions { experimental_settings, dot_checks, log_dir: folder, .. }: &SessionOptions,
    ) -> Result<Self> {
        let mut extensions = Self { transforms: BTreeMap::new(), drawn: BTreeSet::new(), folder: folder.into() };
        for (point, names) in &experimental_settings.custom_transform_applier_settings {
            let context = |error: Error| error.context("custom_transform_applier_settings");
            let list = extensions.transforms.entry(ExtensionPoint::parse(point).map_err(context)?).or_default();
            names
                .iter()
                .try_for_each(|name| Transform::find(name).map(|transform| list.push(transform)))
                .map_err(context)?;
        }
        for name in dot_checks {
            match name.eq_ignore_ascii_case("all") {
                true => extensions.drawn.extend(ExtensionPoint::ALL),
                false => {
                    extensions.drawn.extend([ExtensionPoint::parse(name).map_err(|error| error.context("dot_checks"))?])
                }
            }
        }
        Ok(extensions)
    }

    /// Whether nothing is to happen at any.
    pub fn is_empty(&self) -> bool {
        self.transforms.is_empty() && self.drawn.is_empty()
    }

    /// Runs a point's transforms, has what they give `catch_up`, and draws it.
    pub fn run(
        &self,
        point: ExtensionPoint,
        mut graph: Graph,
        catch_up: impl FnOnce(Graph) -> Result<Graph>,
    ) -> Result<Graph> {
        if let Some(transforms) = self.transforms.get(&point) {
            graph = catch_up(transforms.iter().try_fold(graph, |graph, transform| transform.apply(&graph))?)?;
        }
        log::debug!(target: "popart::ir", "{point:?}: {} ops", graph.nodes.len());
        log::trace!(target: "popart::ir", "{graph}");
        if cfg!(debug_assertions) {
            verify(&graph)?;
        }
        if self.drawn.contains(&point) {
            dot::write(&graph, &self.folder, &format!("{point:?}"))?;
        }
        Ok(graph)
    }
}
