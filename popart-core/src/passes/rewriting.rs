//! Users' own patterns and transforms.

use crate::ir::{self, Graph, Kind, Slots, Tensor};
use crate::trace::{self, Op, Settings, hooks, rebuild, verify};
use crate::types::{Result, bail, catch_panic, ensure, near_miss};

/// A local rewrite. Register one with `popart::register!(Pattern::new("name", function))`.
///
/// Its function is shown each op's result once, in order, and may record a replacement of the same type and shape. It is
/// never shown its own work, so rewriting always ends.
#[derive(Debug)]
pub struct Pattern {
    pub(super) name: &'static str,
    pub(super) is_default: bool,
    rewrite: fn(Tensor) -> Option<Tensor>,
}

inventory::collect!(Pattern);

impl Pattern {
    /// A pattern that is among the default ones.
    pub const fn new(name: &'static str, rewrite: fn(Tensor) -> Option<Tensor>) -> Self {
        Self { name, is_default: true, rewrite }
    }

    /// The same pattern, but it runs only where [`Patterns`](super::Patterns) names it.
    pub const fn opt_in(self) -> Self {
        Self { is_default: false, ..self }
    }

    /// Every registered pattern, by name.
    pub(super) fn all() -> Vec<&'static Self> {
        let mut patterns: Vec<_> = inventory::iter::<Self>().collect();
        patterns.sort_by_key(|pattern| pattern.name);
        patterns
    }

    pub(super) fn apply(&self, graph: &Graph) -> Result<Graph> {
        log::debug!(target: "popart::pattern", "applying {}", self.name);
        checked(graph, |graph| graph.rewrite(self.rewrite))
            .map_err(|error| error.context(format_args!("pattern '{}'", self.name)))
    }
}

/// A rewrite of a whole graph, which runs where a session's options name it. Register one with
/// `popart::register!(Transform::new("name", function))`.
#[derive(Debug)]
pub struct Transform {
    name: &'static str,
    apply: fn(&Graph) -> Result<Graph>,
}

inventory::collect!(Transform);

impl Transform {
    /// A transform whose function gives a graph with the same inputs and outputs, usually through [`Graph::rewrite`].
    pub const fn new(name: &'static str, apply: fn(&Graph) -> Result<Graph>) -> Self {
        Self { name, apply }
    }

    pub(crate) fn find(name: &str) -> Result<&'static Self> {
        match inventory::iter::<Self>().filter(|transform| transform.name == name).collect::<Vec<_>>()[..] {
            [transform] => Ok(transform),
            [] => bail!("unknown transform '{name}'{}", near_miss(name, inventory::iter::<Self>().map(|it| it.name))),
            _ => bail!("transform '{name}' is registered twice"),
        }
    }

    pub(crate) fn apply(&self, graph: &Graph) -> Result<Graph> {
        log::debug!(target: "popart::transform", "applying {}", self.name);
        checked(graph, self.apply).map_err(|error| error.context(format_args!("transform '{}'", self.name)))
    }
}

fn checked(old: &Graph, rewrite: impl FnOnce(&Graph) -> Result<Graph>) -> Result<Graph> {
    let new = catch_panic(|| rewrite(old))?;
    verify(&new)?;
    for (noun, before, after) in [("inputs", &old.inputs, &new.inputs), ("outputs", &old.outputs, &new.outputs)] {
        let describe = |graph: &Graph, ports: &[ir::Port]| {
            let ports = ports.iter().map(|port| format!("{}: {}", port.name, graph.info(port.tensor)));
            Vec::from_iter(ports).join(", ")
        };
        let (before, after) = (describe(old, before), describe(&new, after));
        ensure!(before == after, "it changes the {noun} from ({before}) to ({after})");
    }
    Ok(new)
}

impl Graph {
    /// A copy, subgraphs and all, in which `rule` has been shown each op's result, and may have recorded a replacement.
    pub fn rewrite(&self, mut rule: impl FnMut(Tensor) -> Option<Tensor>) -> Result<Self> {
        rebuild(self, Settings::default(), &mut |node, inputs| {
            let is_op = matches!(node.kind, Kind::Op(_) | Kind::Primitive(_));
            let replace = |old: Tensor| rule(old).map_or(old, |new| new.typed(Some(old.data_type())));
            is_op.then(|| trace::record(node.kind.clone(), inputs).into_iter().map(replace).collect())
        })
    }
}

impl Tensor {
    /// The op that gives this tensor, and its inputs, if that op is an `O`.
    pub fn made_by<O: Op>(self) -> Option<(O, O::Inputs)> {
        let (node, inputs) = self.producer()?;
        let Kind::Op(call) = &node.kind else { return None };
        let op = std::ptr::eq(call.schema, O::schema()).then(|| hooks::rebuild(&call.attributes).ok())??;
        Some((op, Slots::from_slots(call.spread(inputs))))
    }
}
