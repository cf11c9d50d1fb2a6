//! The way from a model to a program.

use std::sync::Arc;

use super::{Entry, Shared, SyntheticDataMode, Variant, synthetic};
use crate::devices::ipu::Profile;
use crate::ir::{Graph, Port, Settings, TensorId, Values, Variable};
use crate::passes::{Checkpoint, Cut, differentiate, expand, outline, place, prune, recompute, simplify};
use crate::program::Executable;
use crate::training::names::METRICS;
use crate::types::{Result, TensorInfo, catch_panic, ensure};

/// The checkpoints, and then lowering.
const STAGES: usize = Checkpoint::ALL.len() + 1;

/// What compiling gives, before it is linked to a session's variables.
pub(super) struct Stages {
    pub variant: Variant,
    pub input_infos: Vec<Option<TensorInfo>>,
    /// For each input of the program, its position among the parameters and, after those, what is `carried`.
    pub positions: Vec<usize>,
    pub carried: Vec<TensorId>,
    pub output_names: Vec<Arc<str>>,
    pub output_infos: Vec<TensorInfo>,
    pub first_anchor: usize,
    pub guarded: Option<Graph>,
    /// Every variable, including those that the program doesn't use.
    pub variables: Vec<Arc<Variable>>,
    pub executable: Executable,
    pub profile: Option<Profile>,
}

impl Shared {
    /// The model's own graph.
    pub(super) fn trace(&self, entry: usize, inputs: &[Option<TensorInfo>], values: Values) -> Result<Graph> {
        let settings = Settings {
            training: Some(self.entries[entry].training),
            values: Some(Arc::new(values)),
            // A chip's memory and cycles are those of the types that the model has.
            excess_precision: !self.setup.device.is_ipu_model(),
            ..Settings::default()
        };
        self.setup.model.trace(inputs, settings)
    }

    pub(super) fn compile(&self, variant: Variant, inputs: &[Option<TensorInfo>], values: Values) -> Result<Stages> {
        let (entry, options, device) = (&self.entries[variant.entry], &self.setup.options, &self.setup.device);
        log::info!(target: "popart::session", "compiling {} for {:?}", self.setup.model.name(), Vec::from_iter(inputs.iter().flatten()));
        self.report_progress(0)?;
        let mut graph = self.trace(variant.entry, inputs, values)?;
        let guarded = (!graph.guards.is_empty()).then(|| graph.clone());
        let (mut variables, mut carried) = (declarations(&graph), Vec::new());
        if self.cuts(variant, &graph) {
            let (cut, rest) = (Cut::new(&graph), graph.guards.len());
            carried.extend(&cut.parts[rest].reads);
            graph = cut.graph(rest);
        }

        if options.synthetic_data_mode != SyntheticDataMode::Off {
            graph = synthetic::without_inputs(&graph, options.synthetic_data_mode)?;
        }
        graph = self.reach(Checkpoint::Fwd0, graph, entry)?;
        graph = self.reach(Checkpoint::Fwd1, options.patterns.apply_registered(graph)?, entry)?;
        let pipeline = variant.pipeline();
        ensure!(
            pipeline.is_none() || guarded.is_none(),
            "enable_pipelining needs a model whose shapes don't depend on values"
        );
        place(&mut graph);
        let anchors: Vec<_> =
            self.setup.data_flow.anchors.keys().map(String::as_str).filter(|_| variant.is_anchored).collect();
        if let Some(extend) = &entry.extend {
            graph = extend(&graph, &anchors)?;
        }
        let mut first_anchor = graph.outputs.len();
        add_anchors(&mut graph, &anchors)?;
        let mut streamed = None;
        if let Some(pipeline) = &pipeline {
            // It sends the host only what `run` returns.
            graph.outputs.drain(..if variant.is_anchored { std::mem::take(&mut first_anchor) } else { 0 });
            graph.outputs.retain(|port| variant.is_anchored || !entry.training || !METRICS.contains(&&*port.name));
            let ports = (0..pipeline.micro_batches).flat_map(|_| &graph.outputs);
            streamed = Some(ports.map(|port| (port.name.clone(), graph.info(port.tensor).clone())).unzip());
            pipeline.keep_assignments(&mut graph);
        }
        graph = self.reach(Checkpoint::Bwd0, differentiate(graph, entry.training)?, entry)?;
        variables.extend(declarations(&graph));
        graph = self.reach(Checkpoint::PreAlias, prune(graph), entry)?;
        graph = simplify(expand(&graph, entry.training)?, &options.patterns)?;
        graph = recompute(graph, options.training.recomputation);
        if let Some(pipeline) = &pipeline {
            graph = pipeline.apply(&graph)?;
        }
        graph = self.reach(Checkpoint::MainLoops, graph, entry)?;
        // Evaluating in a training session changes nothing.
        graph = device.equip(graph, &self.device_options, entry.training || self.entries.len() == 1)?;
        // The CPU has no code to save, and fuses more without calls.
        if options.enable_outlining && device.is_ipu_model() {
            graph = outline(graph);
        }
        graph = self.reach(Checkpoint::Final, graph, entry)?;
        variables.extend(declarations(&graph));

        let executable = device.compile(&graph, &self.device_options)?;
        let profile = device.profile(&executable, &self.device_options, 1, None);
        profile.iter().try_for_each(|profile| profile.auto_report(&self.device_options.ipu.engine))?;
        let (tasks, bytes) = (executable.program.tasks.len(), executable.arena_bytes);
        log::debug!(target: "popart::devicex", "{tasks} tasks, in an arena of {bytes} bytes");
        self.report_progress(STAGES)?;

        let names = graph.outputs.iter().map(|port| port.name.clone());
        let (output_names, output_infos) =
            streamed.unwrap_or_else(|| (names.collect(), graph.port_infos(&graph.outputs)));
        let parameters = &graph.inputs[..graph.inputs.len() - carried.len()];
        let positions = parameters.iter().map(|port| self.setup.model.position(&port.name));
        Ok(Stages {
            variant,
            input_infos: inputs.to_vec(),
            positions: positions.chain((inputs.len()..).take(carried.len()).map(Ok)).collect::<Result<_>>()?,
            carried,
            output_names,
            output_infos,
            first_anchor,
            guarded,
            variables,
            executable,
            profile,
        })
    }

    fn reach(&self, checkpoint: Checkpoint, graph: Graph, entry: &Entry) -> Result<Graph> {
        // What a transform adds must come as far as the rest of the graph has.
        let settle = |graph| match checkpoint {
            Checkpoint::Fwd0 | Checkpoint::Fwd1 => Ok(graph),
            Checkpoint::Bwd0 | Checkpoint::PreAlias => differentiate(graph, entry.training),
            Checkpoint::MainLoops | Checkpoint::Final => {
                Ok(prune(expand(&differentiate(graph, entry.training)?, entry.training)?))
            }
        };
        let graph = self.checkpoints.pass(checkpoint, graph, settle)?;
        self.report_progress(checkpoint as usize + 1).map(|()| graph)
    }

    fn report_progress(&self, done: usize) -> Result<()> {
        let Some(logger) = &self.setup.options.compilation_progress_logger else { return Ok(()) };
        let report = || {
            (logger.0)(done, STAGES);
            Ok(())
        };
        catch_panic(report).map_err(|error| error.context("compilation_progress_logger"))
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

pub(super) fn declarations(graph: &Graph) -> Vec<Arc<Variable>> {
    graph.variables().map(|(variable, _)| variable.clone()).collect()
}
