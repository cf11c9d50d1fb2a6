//! `auto_fit`: a search for the fastest program that fits the IPU model.
//!
//! `blocks` cuts the model's graph up, and a `plan` gives those blocks marks. `layout` finds the best plan by a rough model
//! of their `demand`, which `search` corrects by compiling some. So only a real profile decides that a plan fits. `report`
//! words the result.

mod blocks;
mod demand;
mod layout;
mod plan;
mod report;
mod search;

use super::passes::Passes;
use crate::ir::Graph;
use crate::passes::Recomputation;
use crate::profile::{Choice, Machine};
use crate::training::{is_optimizer_state, mark_remote};
use crate::types::{Marks, Result};
use layout::{Layout, Workload};
use plan::{Placement, Plan, Subject};
use search::Search;

/// What the search has found.
#[derive(Clone)]
pub(super) struct Fit {
    /// Those of each node of the model's graph.
    marks: Vec<Marks>,
    remote_state: bool,
    pub choices: Vec<Choice>,
    /// What would fit, if the plan doesn't.
    pub remedies: Vec<String>,
}

impl Fit {
    /// Searches among the programs that `passes` make of a model's graph.
    pub fn search(passes: Passes<'_>, model: &Graph, machine: Machine) -> Result<Self> {
        let (is_training, is_pipelined) = (passes.entry.training, passes.variant.micro_batches > 1);
        let (subject, options) = (Subject::new(model, machine.ipus, is_pipelined), passes.options());
        let workload = Workload {
            machine,
            is_training,
            is_pipelined,
            batches: if is_training { options.training.accumulation_factor } else { passes.variant.micro_batches },
            may_recompute: is_training && options.training.recomputation == Recomputation::Marked,
        };
        let blocks = &subject.blocks.list;
        let unmarked = Plan { blocks: vec![Placement::default(); blocks.len()], ..Plan::default() };
        let primitives = passes.primitives(passes.step(subject.labelled(&unmarked))?.graph)?;
        let (demands, products) =
            (demand::count(&subject, &primitives, machine.tiles_per_ipu), demand::open_products(&primitives, options));

        // A tied weight's gradient would cross every chip with each batch, unless its readers share one.
        let tail = subject.blocks.tail.filter(|_| is_training && is_pipelined && blocks.len() > 2);
        let layout = Layout { workload, blocks, demands, tail, overheads: vec![0.0; machine.ipus] };
        let compile = |plan: &Plan| passes.profile(step(passes, subject.labelled(plan), plan.remote_state)?);
        let mut search = Search::new(layout, &products, &compile);
        let best = search.run()?;
        Ok(Self {
            choices: report::choices(&subject, &best.plan, &products),
            remedies: if best.profile.fits() { Vec::new() } else { report::remedies(&subject, &search.layout, &best) },
            marks: subject.marked(&best.plan).nodes.iter().map(|node| node.origin.marks).collect(),
            remote_state: best.plan.remote_state,
        })
    }

    /// The step that `passes` make of the same graph under these choices.
    pub fn step(&self, passes: Passes<'_>, mut model: Graph) -> Result<Graph> {
        model.nodes.iter_mut().zip(&self.marks).for_each(|(node, &marks)| node.origin.marks = marks);
        step(passes, model, self.remote_state)
    }
}

/// A model in two stages, so that a device without chips can run the pipeline that `auto_fit` would place.
pub(super) fn halved(model: &Graph) -> Graph {
    let subject = Subject::new(model, 2, true);
    let count = subject.blocks.list.len();
    let blocks = (0..count).map(|block| Placement { chip: u16::from(2 * block >= count), ..Placement::default() });
    subject.marked(&Plan { blocks: blocks.collect(), ..Plan::default() })
}

fn step(passes: Passes<'_>, marked: Graph, remote_state: bool) -> Result<Graph> {
    let mut graph = passes.step(marked)?.graph;
    mark_remote(&mut graph, |variable| remote_state && is_optimizer_state(variable));
    Ok(graph)
}
