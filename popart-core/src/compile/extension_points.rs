//! The points of a compilation at which users can change a graph and look at it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::{SessionOptions, dot};
use crate::ir::Graph;
use crate::passes::Transform;
use crate::trace::verify;
use crate::types::{Error, Result, bail, near_miss};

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
        match names.iter().position(|known| known.eq_ignore_ascii_case(name)) {
            Some(index) => Ok(Self::ALL[index]),
            None => bail!("unknown checkpoint '{name}': there are {}{}", names.join(", "), near_miss(name, &names)),
        }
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
    pub fn new(options: &SessionOptions) -> Result<Self> {
        let (mut transforms, mut drawn) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        for (point, names) in &options.experimental_settings.custom_transform_applier_settings {
            let context = |error: Error| error.context("custom_transform_applier_settings");
            let list = transforms.entry(ExtensionPoint::parse(point).map_err(context)?).or_default();
            for name in names {
                list.push(Transform::find(name).map_err(context)?);
            }
        }
        for name in &options.dot_checks {
            match name.eq_ignore_ascii_case("all") {
                true => drawn.extend(ExtensionPoint::ALL),
                false => _ = drawn.insert(ExtensionPoint::parse(name).map_err(|error| error.context("dot_checks"))?),
            }
        }
        Ok(Self { transforms, drawn, folder: options.log_dir.clone() })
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
