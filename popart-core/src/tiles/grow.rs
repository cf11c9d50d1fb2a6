//! Ops that grow tile code.

use super::emit::{emit, tables};
use super::{TileGraph, View};
use crate::ir::{Attributes, LowerHook, Site, Slots, Tensors};
use crate::program::Value;
use crate::trace::Op;
use crate::trace::hooks::{Probe, rebuild};
use crate::types::{Result, catch_panic, ensure};

/// The tiles that `grow` is given on a device that has none: those of the default chip.
const PRETENDED_TILES: usize = 1472;

/// An op that is tile code, as in PopART's `Opx::grow`. The CPU runs the same code, with the same checks.
pub trait Grow: Op {
    /// Adds code that writes all of the outputs. Both groups of views are arranged as the signature's tensors are.
    ///
    /// They are mapped linearly unless this maps them otherwise. The inputs are the op's own copies, which it may write.
    fn grow(
        &self,
        graph: &mut TileGraph,
        inputs: <Self::Inputs as Tensors>::Of<View>,
        outputs: <Self::Outputs as Tensors>::Of<View>,
    ) -> Result<()>;
}

impl<O: Grow> Probe<O> {
    /// A schema's `lower`.
    pub const GROW: Option<LowerHook> = Some(|attributes: &Attributes, site| {
        let op = rebuild::<O>(attributes)?;
        lower(site, &|graph, inputs, outputs| op.grow(graph, Slots::from_slots(inputs), Slots::from_list(outputs)))
    });
}

type Body<'a> = dyn Fn(&mut TileGraph, Vec<Option<View>>, Vec<View>) -> Result<()> + 'a;

fn lower(site: Site<'_>, grow: &Body<'_>) -> Result<Vec<Value>> {
    let mut graph = TileGraph::new(tables(site.lowerer).map_or(PRETENDED_TILES, |tables| tables.tiles));
    graph.marks = site.origin.marks;
    let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
    for (index, input) in site.inputs.iter().enumerate() {
        inputs.push(
            input.as_ref().map(|input| graph.add_port(&format!("input {index}"), input.info.clone(), true, None)),
        );
    }
    for (index, info) in site.outputs.iter().enumerate() {
        outputs.push(graph.add_port(&format!("output {index}"), info.clone(), false, None));
    }
    let ports = graph.port_count();
    let grown = catch_panic(|| grow(&mut graph, inputs, outputs));
    // A mistake in the graph explains whatever `grow` went on to do.
    graph.first_error().and(grown)?;
    ensure!(graph.port_count() == ports, "`add_input` and `add_output` are for tile programs: an op has a signature");
    emit(&graph.into_code()?, site)
}
