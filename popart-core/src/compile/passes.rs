//! The passes, in their order: from a model's graph to the primitives that a device lowers.

use std::sync::Arc;

use super::extension_points::{ExtensionPoint, Extensions};
use super::{Entry, ProgressLogger, SessionOptions, Setup, SyntheticDataMode, Variant, synthetic};
use crate::devices::Backend;
use crate::ir::{Graph, Port, TensorId, Variable};
use crate::passes::{Simplification, cut, dequantize_late, differentiate, expand, place, prune, recompute, simplify};
use crate::profile::Profile;
use crate::trace::{Expansion, LayerKernels};
use crate::training::names::METRICS;
use crate::types::{Result, TensorInfo, catch_panic};

/// What progress is counted in: the extension points, and then lowering.
pub(super) const STAGES: usize = ExtensionPoint::ALL.len() + 1;

/// The passes for one variant of a program.
#[derive(Clone, Copy)]
pub(super) struct Passes<'a> {
    pub setup: &'a Setup,
    pub entry: &'a Entry,
    pub variant: Variant,
    /// Whether a run may change variables. Evaluating in a training session doesn't.
    pub has_effects: bool,
    pub backend: &'a dyn Backend,
    pub extensions: &'a Extensions,
    pub progress: Option<&'a ProgressLogger>,
}

/// All that one program is to do, as a graph of ops.
pub(super) struct Whole {
    pub graph: Graph,
    pub declarations: Vec<Arc<Variable>>,
    pub first_anchor: usize,
    /// The names, types and shapes of what a pipeline sends the host.
    pub streamed: Option<(Vec<Arc<str>>, Vec<TensorInfo>)>,
    /// The tensors of the trace that the graph takes from stages.
    pub carried: Vec<TensorId>,
}

impl Passes<'_> {
    pub fn options(&self) -> &SessionOptions {
        &self.setup.options
    }

    /// The forward graph of a trace, as ops.
    pub fn forward(&self, mut graph: Graph) -> Result<Graph> {
        let options = self.options();
        if options.synthetic_data_mode != SyntheticDataMode::Off {
            graph = synthetic::without_inputs(&graph, options.synthetic_data_mode)?;
        }
        graph = self.reach(ExtensionPoint::Fwd0, graph)?;
        self.reach(ExtensionPoint::Fwd1, options.patterns.apply_registered(graph)?)
    }

    /// The whole step of a forward graph, with its gradients and all that it returns.
    pub fn step(&self, mut graph: Graph) -> Result<Whole> {
        let Self { entry, variant, .. } = *self;
        place(&mut graph);
        let anchors = self.setup.data_flow.anchors.keys();
        let anchors: Vec<_> = anchors.map(String::as_str).filter(|_| variant.is_anchored).collect();
        if let Some(extend) = &entry.extend {
            graph = extend(&graph, &anchors)?;
        }
        let mut first_anchor = graph.outputs.len();
        add_anchors(&mut graph, &anchors)?;
        let mut streamed = None;
        if let Some(pipeline) = variant.pipeline() {
            // It sends the host only what `run` returns.
            graph.outputs.drain(..if variant.is_anchored { std::mem::take(&mut first_anchor) } else { 0 });
            graph.outputs.retain(|port| variant.is_anchored || !entry.training || !METRICS.contains(&&*port.name));
            let ports = (0..pipeline.micro_batches).flat_map(|_| &graph.outputs);
            streamed = Some(ports.map(|port| (port.name.clone(), graph.info(port.tensor).clone())).unzip());
            pipeline.keep_assignments(&mut graph);
        }
        graph = self.reach(ExtensionPoint::Bwd0, differentiate(graph, entry.training)?)?;
        let declarations = graph.declarations();
        let (graph, carried) = cut(graph);
        Ok(Whole { graph, declarations, first_anchor, streamed, carried })
    }

    /// A step as simplified primitives.
    pub fn primitives(&self, step: Graph) -> Result<Graph> {
        let graph = self.reach(ExtensionPoint::PreAlias, step)?;
        self.simplified(self.expanded(&graph)?)
    }

    /// A graph of the primitives and the ops that the device runs.
    pub fn expanded(&self, graph: &Graph) -> Result<Graph> {
        let capabilities = self.backend.capabilities();
        expand(graph, self.entry.training, Expansion::Preferring(capabilities.ways), capabilities.layer_kernels)
    }

    pub fn simplified(&self, graph: Graph) -> Result<Graph> {
        let (on, derives) = (self.options().patterns.switches(), self.backend.capabilities().derives);
        simplify(graph, Simplification { on, derives }).map(dequantize_late)
    }

    /// A step as the device lowers it: recomputed, pipelined, and after the device's own passes.
    pub fn scheduled(&self, step: Graph) -> Result<Graph> {
        let mut graph = recompute(self.primitives(step)?, self.options().training.recomputation);
        if let Some(pipeline) = self.variant.pipeline() {
            graph = pipeline.apply(&graph)?;
        }
        graph = self.reach(ExtensionPoint::MainLoops, graph)?;
        self.reach(ExtensionPoint::Final, self.backend.transform(graph, self.has_effects)?)
    }

    /// What a step takes, on a device that profiles.
    pub fn profile(&self, step: Graph) -> Result<Profile> {
        let (executable, profiler) = self.backend.compile(&self.scheduled(step)?, self.setup.device.pool()?)?;
        Ok(profiler.expect("the device profiles").profile(&executable, 1, None))
    }

    pub fn report_progress(&self, done: usize) -> Result<()> {
        let Some(logger) = self.progress else { return Ok(()) };
        let report = || {
            (logger.0)(done, STAGES);
            Ok(())
        };
        catch_panic(report).map_err(|error| error.context("compilation_progress_logger"))
    }

    fn reach(&self, point: ExtensionPoint, graph: Graph) -> Result<Graph> {
        let training = self.entry.training;
        // What a transform adds must come as far as the rest of the graph has.
        let catch_up = |graph| match point {
            ExtensionPoint::Fwd0 | ExtensionPoint::Fwd1 => Ok(graph),
            ExtensionPoint::Bwd0 | ExtensionPoint::PreAlias => differentiate(graph, training),
            ExtensionPoint::MainLoops | ExtensionPoint::Final => {
                let expansion = Expansion::Preferring(self.backend.capabilities().ways);
                Ok(prune(expand(&differentiate(graph, training)?, training, expansion, LayerKernels::default())?))
            }
        };
        let graph = self.extensions.run(point, graph, catch_up)?;
        self.report_progress(point as usize + 1).map(|()| graph)
    }
}

fn add_anchors(graph: &mut Graph, anchors: &[&str]) -> Result<()> {
    for &name in anchors {
        let output = graph.outputs.iter().find(|port| *port.name == *name).map(|port| Ok(port.tensor));
        let tensor =
            output.unwrap_or_else(|| graph.find(name)).map_err(|error| error.context("an anchor is unknown"))?;
        graph.outputs.push(Port { name: name.into(), tensor });
    }
    Ok(())
}
