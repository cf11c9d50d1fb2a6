//! Keeping a model's dimensions open.
//!
//! Graph code sees lengths as numbers, so a trace is for one size. `survey` traces at many. `template` fits a formula to
//! each number that varies among the traces that have the same nodes, and the rest are checked against it. A dimension
//! for which that fails is fixed at its sample's size, and the work starts again without it.

mod compare;
mod fit;
mod formula;
mod limits;
mod sizes;
mod survey;
mod tables;
mod template;
mod tracer;

use compare::{are_aligned, check_equivalent, empties, first_difference};
pub use fit::Series;
pub use formula::Formula;
pub use limits::Limit;
use survey::{Objection, Survey};
pub use tables::{Pattern, Table};
use template::Misfit;
pub use template::{Blanks, Template, fill_value};
use tracer::Probe;
pub use tracer::{Dimension, Tracer};

use super::portable::rewrite_fixed;
use crate::ir::Graph;
use crate::types::{Error, Result};

/// A graph to write, and how it follows the dimensions.
pub struct Design {
    pub graph: Graph,
    pub template: Template,
    pub limits: Vec<Limit>,
    /// Why it refuses sizes that the model takes, if it does.
    pub notes: Vec<String>,
}

impl Design {
    /// That of a trace, for its own sizes alone.
    pub fn fixed(trace: &Graph) -> Result<Self> {
        let graph = rewrite_fixed(trace.clone())?;
        Ok(Self { template: Template::fit(&[&graph], &[])?, graph, limits: Vec::new(), notes: Vec::new() })
    }
}

/// The design, unless no dimension can stay open, and why each of those that can't is fixed.
pub fn generalise(tracer: &Tracer<'_>) -> (Option<Design>, Vec<Objection>) {
    let (mut open, mut objections) = (Vec::from_iter(0..tracer.dimensions.len()), Vec::new());
    while !open.is_empty() {
        match attempt(tracer, &open) {
            Ok(design) => return (Some(design), objections),
            Err(objection) => {
                open.retain(|&dimension| dimension != objection.0);
                objections.push(objection);
            }
        }
    }
    (None, objections)
}

fn attempt(tracer: &Tracer<'_>, open: &[usize]) -> Result<Design, Objection> {
    let whole = |survey: &Survey<'_>| design(tracer, survey, &Vec::from_iter(survey.probes.values()));
    let mut survey = Survey::new(tracer, open)?;
    let mut outcome = whole(&survey);
    if let Ok(Design { template: Template { loose_divisor: length @ 1.., .. }, .. }) = outcome {
        survey.add_runs(length);
        outcome = whole(&survey);
    }
    outcome.map_err(|error| {
        // If each dimension can vary alone, the last gives way.
        let alone = |&dimension: &usize| Some((dimension, design(tracer, &survey, &survey.sweep_of(dimension)).err()?));
        open.iter().find_map(alone).unwrap_or((open[open.len() - 1], error))
    })
}

/// The design that is right at each of these probes, or refuses it.
fn design(tracer: &Tracer<'_>, survey: &Survey<'_>, probes: &[&Probe]) -> Result<Design> {
    let graph = survey.graph();
    let (mut aligned, mut right, mut others) = (vec![graph], vec![&survey.centre], Vec::new());
    for &probe in probes {
        match &probe.graph {
            Ok(trace) if are_aligned(graph, trace) => {
                aligned.push(trace);
                right.push(&probe.sizes);
            }
            _ => others.push(probe),
        }
    }
    let series = |points: &[&Vec<usize>]| -> Vec<Series> {
        (0..tracer.dimensions.len()).map(|at| points.iter().map(|sizes| sizes[at] as i64).collect()).collect()
    };
    let template = Template::fit(&aligned, &series(&right))?;

    // A fault shows most plainly where no op takes a short cut.
    others.sort_by_key(|probe| (probe.sizes.iter().any(|&size| size < 2), probe.sizes.iter().sum::<usize>()));
    let mut unwanted = Vec::new();
    for probe @ Probe { sizes, graph: trace, .. } in others {
        match (trace, template.instance(graph, &tracer.inputs(sizes), sizes, trace.is_ok())) {
            (Err(_), Err(Misfit { is_refused: true, .. })) => {}
            // Much code fails on an empty input, for which a file may as well have an answer.
            (Err(_), _) if sizes.contains(&0) => {}
            (Err(error), _) => unwanted.push((probe, error.clone())),
            (Ok(trace), instance) => {
                let instance = instance.map_err(|misfit| first_difference(trace, graph).or(misfit.origin));
                let Err(origin) = instance.and_then(|instance| check_equivalent(trace, &instance)) else {
                    right.push(sizes);
                    continue;
                };
                let [ours, theirs] = [sizes, &survey.centre].map(|sizes| tracer.describe(sizes));
                let error = Error::new(format!("the code for {ours} isn't that for {theirs}"));
                let error = origin.iter().fold(error, Error::at);
                // Ops take short cuts with empty tensors, which are no reason to fix a dimension.
                if *sizes == tracer.sample_sizes() || empties(trace) <= empties(graph) && !sizes.contains(&0) {
                    return Err(error);
                }
                unwanted.push((probe, error));
            }
        }
    }
    let (mut candidates, mut limits) = (limits::candidates(&tracer.dimensions, &series(&right)), Vec::<Limit>::new());
    let mut notes = Vec::new();
    for (Probe { sizes, graph: trace, .. }, error) in unwanted {
        if limits.iter().any(|limit| limit.excludes(sizes)) {
            continue;
        }
        let Some(at) = candidates.iter().position(|limit| limit.excludes(sizes)) else { return Err(error) };
        let limit = limits.push_mut(candidates.remove(at));
        if trace.is_ok() && !sizes.contains(&0) {
            notes.push(format!("in the export {}: {error}", limit.text));
        }
    }
    for (numbers, &most) in &survey.ceilings {
        let limit = limits.push_mut(Limit::at_most(&tracer.dimensions, numbers, most as i64));
        notes.push(format!(
            "in the export {}: the tables that the host computes are too large to check beyond that",
            limit.text
        ));
    }
    Ok(Design { graph: graph.clone(), template, limits, notes })
}
