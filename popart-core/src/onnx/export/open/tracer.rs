//! Tracing a model at sizes that nobody has asked for.

use std::cell::{Cell, RefCell};
use std::panic;
use std::sync::Once;

use crate::ir::{Graph, Kind, Node, VariableKind};
use crate::language::{Outcomes, Thresholds};
use crate::onnx::export::portable;
use crate::trace::{self, Model, Settings};
use crate::types::{Error, Result, TensorInfo, catch_panic};

/// The axes of a model's inputs that have one name, or one open axis that has none.
pub struct Dimension {
    pub name: String,
    /// Each input, counting only those that are given, and its axis.
    pub axes: Vec<(usize, usize)>,
    pub sample: usize,
}

pub struct Tracer<'a> {
    model: &'a Model,
    samples: Vec<Option<TensorInfo>>,
    /// The trace for the samples.
    sampled: &'a Graph,
    settings: Settings,
    pub dimensions: Vec<Dimension>,
}

/// What a model makes of some sizes.
pub struct Probe {
    /// That of each dimension.
    pub sizes: Vec<usize>,
    /// The graph to write.
    pub graph: Result<Graph>,
    /// A measure, in bytes, of what tracing took.
    pub cost: usize,
    pub outcomes: Outcomes,
}

/// What a node counts for in a [`Probe::cost`].
pub const NODE_COST: usize = 4 << 10;
/// The largest table counts in full, and the others this many times less. Each layer of a deep model has its own positions,
/// and those shouldn't keep long inputs from being tried.
const TABLE_DISCOUNT: usize = 16;

impl<'a> Tracer<'a> {
    pub fn new(model: &'a Model, inputs: &[TensorInfo], sampled: &'a Graph, settings: Settings) -> Result<Self> {
        let (samples, mut dimensions) = (model.spread(inputs)?, Vec::<Dimension>::new());
        let given = model.inputs().iter().zip(&samples).filter_map(|(spec, info)| Some((spec, info.as_ref()?)));
        for (input, (spec, info)) in given.enumerate() {
            for (axis, (declared, &sample)) in spec.dimensions(info.shape()).iter().zip(info.shape()).enumerate() {
                let trace::Dimension::Open(name) = declared else { continue };
                match dimensions.iter_mut().find(|it| !name.is_empty() && (&it.name, it.sample) == (name, sample)) {
                    Some(dimension) => dimension.axes.push((input, axis)),
                    None => dimensions.push(Dimension { name: name.clone(), axes: vec![(input, axis)], sample }),
                }
            }
        }
        Ok(Self { model, samples, sampled, settings, dimensions })
    }

    pub fn sample_sizes(&self) -> Vec<usize> {
        self.dimensions.iter().map(|dimension| dimension.sample).collect()
    }

    /// The inputs that are given, at these sizes.
    pub fn inputs(&self, sizes: &[usize]) -> Vec<TensorInfo> {
        let mut inputs: Vec<_> = self.samples.iter().flatten().cloned().collect();
        for (dimension, &size) in self.dimensions.iter().zip(sizes) {
            dimension.axes.iter().for_each(|&(input, axis)| inputs[input] = inputs[input].with_length(axis, size));
        }
        inputs
    }

    /// Those inputs, as messages show them.
    pub fn describe(&self, sizes: &[usize]) -> String {
        Vec::from_iter(self.inputs(sizes).iter().map(TensorInfo::to_string)).join(", ")
    }

    pub fn probe(&self, sizes: Vec<usize>, thresholds: &mut Thresholds) -> Probe {
        let mut cost = 0;
        let trace = || {
            let graph = self.model.trace(&self.model.spread(&self.inputs(&sizes))?, self.settings.clone())?;
            self.check_weights(&graph)?;
            cost = cost_of(&graph);
            portable::rewrite(graph).inspect(|graph| cost = cost.max(cost_of(graph)))
        };
        let (graph, outcomes) = thresholds.watch(|| quietly(trace));
        let graph = graph.map_err(|error| error.note(format_args!("for {}", self.describe(&sizes))));
        Probe { sizes, graph, cost, outcomes }
    }

    /// A session's weights keep their shapes, so it refuses the inputs that would change them.
    fn check_weights(&self, graph: &Graph) -> Result<()> {
        let mut weights =
            graph.variables().filter(|(it, _)| matches!(it.kind, VariableKind::Weight | VariableKind::Buffer));
        let known = |name: &str| self.sampled.names.get(name).and_then(|&tensor| self.sampled.producer(tensor));
        let changed = weights.find(|(weight, _)| {
            matches!(known(&weight.name), Some(node) if matches!(&node.kind, Kind::Variable(it) if it.info != weight.info))
        });
        changed
            .map_or(Ok(()), |(it, _)| Err(Error::new(format!("the shape of '{}' follows it", it.name)).at(&it.origin)))
    }
}

fn cost_of(graph: &Graph) -> usize {
    let bytes = |node: &Node| match &node.kind {
        Kind::Constant(data) => data.bytes().len(),
        Kind::Variable(variable) if variable.init.data().is_some() => variable.info.bytes(),
        _ => 0,
    };
    let tables: Vec<_> = graph.all_nodes().map(bytes).collect();
    tables.len() * NODE_COST + tables.iter().max().unwrap_or(&0) + tables.iter().sum::<usize>() / TABLE_DISCOUNT
}

/// Runs graph code that may well panic, as `n - 1` does at 0. The error gets the panic's line, and nothing is printed.
fn quietly<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    thread_local! {
        static IS_QUIET: Cell<bool> = const { Cell::new(false) };
        static PLACE: RefCell<Option<String>> = const { RefCell::new(None) };
    }
    static HOOK: Once = Once::new();
    if cfg!(panic = "unwind") && !std::thread::panicking() {
        HOOK.call_once(|| {
            let report = panic::take_hook();
            panic::set_hook(Box::new(move |panic| match IS_QUIET.get() {
                true => PLACE.set(panic.location().map(ToString::to_string)),
                false => report(panic),
            }));
        });
    }
    let was_quiet = IS_QUIET.replace(true);
    let outcome = catch_panic(work);
    IS_QUIET.set(was_quiet);
    match PLACE.take() {
        Some(place) => outcome.map_err(|error| error.reworded(|error| format!("{place}: {}", error.message()))),
        None => outcome,
    }
}
