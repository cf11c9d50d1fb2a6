//! Ops that grow tile code.

use super::emit::{emit, tables};
use super::machine::Chip;
use super::{TileGraph, View};
use crate::ir::{Attributes, LowerHook, Site, Slots, Tensors};
use crate::program::Value;
use crate::trace::Op;
use crate::trace::hooks::{Probe, rebuild};
use crate::types::{Result, catch_panic, ensure};

/// An op that is tile code, as in PopART's `Opx::grow`. The CPU can run the same code, with the same checks.
pub trait Grow: Op {
    /// Adds code that writes all of the outputs. Both groups of views are arranged as the signature's tensors are.
    ///
    /// They are mapped linearly unless this maps them otherwise. The inputs are the op's own copies, which it may
    /// write.
    fn grow(
        &self,
        graph: &mut TileGraph,
        inputs: <Self as Views>::Inputs,
        outputs: <Self as Views>::Outputs,
    ) -> Result<()>;
}

/// The parameters of an op's [`grow`](Grow::grow): a [`View`] for one tensor, and a tuple such as `(View, Option<View>)`
/// for several.
pub trait Views {
    /// Its inputs.
    type Inputs;
    /// Its outputs.
    type Outputs;
}

impl<O: Op> Views for O {
    type Inputs = <O::Inputs as Tensors>::Of<View>;
    type Outputs = <O::Outputs as Tensors>::Of<View>;
}

impl<O: Grow> Probe<O> {
    /// A schema's `grow`.
    pub const GROW: Option<LowerHook> = Some(|attributes: &Attributes, site| {
        let op = rebuild::<O>(attributes)?;
        lower(site, &|graph, inputs, outputs| op.grow(graph, Slots::from_slots(inputs), Slots::from_list(outputs)))
    });
}

type Body<'a> = dyn Fn(&mut TileGraph, Vec<Option<View>>, Vec<View>) -> Result<()> + 'a;

fn lower(site: Site<'_>, grow: &Body<'_>) -> Result<Vec<Value>> {
    // On a device that has no tiles, the op sees those of the default chip.
    let mut graph = TileGraph::new(tables(site.lowerer).map_or(Chip::default().tiles(), |tables| tables.tiles));
    graph.marks = site.origin.marks;
    let input = |(index, input): (_, &Option<Value>)| {
        Some(graph.add_port(&format!("input {index}"), input.as_ref()?.info.clone(), true, None))
    };
    let inputs = site.inputs.iter().enumerate().map(input).collect();
    let output = |(index, info)| graph.add_port(&format!("output {index}"), info, false, None);
    let outputs = site.outputs.iter().cloned().enumerate().map(output).collect();
    let ports = graph.port_count();
    let grown = catch_panic(|| grow(&mut graph, inputs, outputs));
    // A mistake in the graph explains whatever `grow` went on to do.
    graph.first_error().and(grown)?;
    ensure!(graph.port_count() == ports, "`add_input` and `add_output` are for tile programs: an op has a signature");
    emit(&graph.into_code()?, site)
}
