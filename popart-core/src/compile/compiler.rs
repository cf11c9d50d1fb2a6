//! The passes, in their order.

use std::sync::Arc;

use super::extension_points::{ExtensionPoint, Extensions};
use super::{Compiled, Entry, Setup, SyntheticDataMode, Variant, synthetic};
use crate::devices::Backend;
use crate::ir::{Graph, Kind, Port};
use crate::passes::{Cut, differentiate, expand, place, prune, recompute, simplify};
use crate::program::{Buffer, Storage};
use crate::tiles::vertex::check_codelet_files;
use crate::trace::{Expansion, Settings, Values};
use crate::training::names::METRICS;
use crate::types::memory::check_capacity;
use crate::types::{Error, ErrorKind, Result, TensorInfo, catch_panic, ensure};

/// What progress is counted in: the extension points, and then lowering.
const STAGES: usize = ExtensionPoint::ALL.len() + 1;

/// Compiles one model for one device.
pub struct Compiler {
    pub setup: Setup,
    pub entries: Vec<Entry>,
    /// How many micro-batches `run` passes to the first entry at once.
    pub pipeline_depth: usize,
    pub backend: Box<dyn Backend>,
    extensions: Extensions,
}

impl Compiler {
    /// Checks the setup.
    pub fn new(setup: Setup, entries: Vec<Entry>) -> Result<Self> {
        setup.data_flow.check()?;
        setup.input_shapes.check(&setup.model)?;
        let backend = setup.device.backend(setup.options.for_devices()?)?;
        let (extensions, pipeline_depth) =
            (Extensions::new(&setup.options)?, setup.pipeline_depth(entries[0].training)?);
        Ok(Self { setup, entries, pipeline_depth, backend, extensions })
    }

    /// Fails unless the files in `custom_codelets` are linked into the program.
    pub fn check_codelets(&self) -> Result<()> {
        check_codelet_files(&self.setup.options.custom_codelets)
    }

    /// The model's own graph.
    pub fn trace(&self, entry: usize, inputs: &[Option<TensorInfo>], values: Values) -> Result<Graph> {
        let settings = Settings {
            training: Some(self.entries[entry].training),
            values: Some(Arc::new(values)),
            excess_precision: self.backend.capabilities().excess_precision,
            ..Settings::default()
        };
        self.setup.model.trace(inputs, settings)
    }

    /// The program for inputs of these types and shapes. The trace may look at `values` to find a shape.
    pub fn compile(&self, variant: Variant, inputs: &[Option<TensorInfo>], values: Values) -> Result<Compiled> {
        let (entry, Setup { model, options, data_flow, .. }) = (&self.entries[variant.entry], &self.setup);
        log::info!(target: "popart::session", "compiling {} for {:?}", model.name(), Vec::from_iter(inputs.iter().flatten()));
        self.report_progress(0)?;
        let mut graph = self.trace(variant.entry, inputs, values)?;
        let guarded = (!graph.guards.is_empty()).then(|| graph.clone());
        let (mut declarations, mut carried, is_cut) = (graph.declarations(), Vec::new(), self.cuts(variant, &graph));
        if is_cut {
            let (cut, rest) = (Cut::new(&graph), graph.guards.len());
            carried.extend(&cut.parts[rest].reads);
            graph = cut.graph(rest);
        }

        // The forward graph, as ops.
        if options.synthetic_data_mode != SyntheticDataMode::Off {
            graph = synthetic::without_inputs(&graph, options.synthetic_data_mode)?;
        }
        graph = self.reach(ExtensionPoint::Fwd0, graph, entry)?;
        graph = self.reach(ExtensionPoint::Fwd1, options.patterns.apply_registered(graph)?, entry)?;
        let pipeline = variant.pipeline();
        ensure!(
            pipeline.is_none() || guarded.is_none(),
            "enable_pipelining needs a model whose shapes don't depend on values"
        );
        place(&mut graph);

        // The whole step, with its gradients and all that it returns.
        let anchors: Vec<_> = data_flow.anchors.keys().map(String::as_str).filter(|_| variant.is_anchored).collect();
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
        graph = self.reach(ExtensionPoint::Bwd0, differentiate(graph, entry.training)?, entry)?;
        declarations.extend(graph.declarations());
        graph = self.reach(ExtensionPoint::PreAlias, prune(graph), entry)?;

        // Primitives.
        graph = recompute(self.to_primitives(&graph, entry.training)?, options.training.recomputation);
        if let Some(pipeline) = &pipeline {
            graph = pipeline.apply(&graph)?;
        }
        graph = self.reach(ExtensionPoint::MainLoops, graph, entry)?;
        // Evaluating in a training session changes nothing.
        graph = self.backend.transform(graph, entry.training || self.entries.len() == 1)?;
        graph = self.reach(ExtensionPoint::Final, graph, entry)?;
        declarations.extend(graph.declarations());

        let mut compiled = self.lower(variant, &graph)?;
        self.report_progress(STAGES)?;
        self.check_codelets()?;
        if let Some(streamed) = streamed {
            (compiled.output_names, compiled.output_infos) = streamed;
        }
        let own = graph.inputs[..graph.inputs.len() - carried.len()].iter().map(|port| model.position(&port.name));
        let positions = own.chain((inputs.len()..).take(carried.len()).map(Ok)).collect::<Result<_>>()?;
        let input_infos = inputs.to_vec();
        Ok(Compiled { input_infos, positions, first_anchor, guarded, is_cut, carried, declarations, ..compiled })
    }

    /// The program of a prefix: the part of a graph that has been cut which ends in this guard.
    pub fn compile_prefix(&self, variant: Variant, cut: &Cut<'_>, guard: usize) -> Result<Compiled> {
        let graph = self.to_primitives(&self.setup.options.patterns.apply_registered(cut.graph(guard))?, false)?;
        Ok(Compiled { carried: cut.parts[guard].reads.iter().copied().collect(), ..self.lower(variant, &graph)? })
    }

    /// Whether a trace is to be cut at its guards. It stays whole for whatever has to see all of it.
    fn cuts(&self, variant: Variant, graph: &Graph) -> bool {
        let options = &self.setup.options;
        let is_examined = variant.is_anchored
            || self.backend.capabilities().profiles
            || options.synthetic_data_mode != SyntheticDataMode::Off
            || !self.extensions.is_empty();
        let has_gradients = || self.entries.len() > 1 || graph.nodes.iter().any(|it| matches!(it.kind, Kind::Gradient));
        !graph.guards.is_empty() && options.replicas.count() == 1 && !is_examined && !has_gradients()
    }

    fn to_primitives(&self, graph: &Graph, training: bool) -> Result<Graph> {
        let graph = expand(graph, training, self.expansion(), self.backend.capabilities().attention)?;
        simplify(graph, self.setup.options.patterns.switches())
    }

    fn expansion(&self) -> Expansion {
        Expansion::Preferring(self.backend.capabilities().ways)
    }

    /// Has the device compile a graph of primitives, whose inputs and outputs the program then has.
    fn lower(&self, variant: Variant, graph: &Graph) -> Result<Compiled> {
        let (executable, profiler) = self.backend.compile(graph, self.setup.device.pool()?)?;
        let (tasks, bytes) = (executable.program.tasks.len(), executable.arena_bytes);
        log::debug!(target: "popart::devicex", "{tasks} tasks, in an arena of {bytes} bytes");
        log::trace!(target: "popart::devicex", "{}", executable.program);
        let compiled = Compiled {
            variant,
            input_infos: Vec::new(),
            positions: (0..graph.inputs.len()).collect(),
            output_names: graph.outputs.iter().map(|port| port.name.clone()).collect(),
            output_infos: graph.port_infos(&graph.outputs),
            first_anchor: 0,
            guarded: None,
            is_cut: false,
            carried: Vec::new(),
            declarations: Vec::new(),
            executable,
            profiler,
        };
        self.check_budget(&compiled).map(|()| compiled)
    }

    fn check_budget(&self, compiled: &Compiled) -> Result<()> {
        let executable = &compiled.executable;
        let external = executable.externals().map(|(_, id)| &executable.program[id]);
        let (inputs, kept): (Vec<_>, Vec<_>) = external.partition(|buffer| matches!(buffer.storage, Storage::Input(_)));
        let total = |buffers: &[&Buffer]| buffers.iter().map(|it| it.info.bytes()).fold(0, usize::saturating_add);
        let temporary = executable.arena_bytes.saturating_add(executable.scratch_bytes);
        // A device that profiles can do so for what the host has no room to run.
        if compiled.profiler.is_none() {
            // A packing may take its weight's place.
            let all = kept.iter().copied().chain(inputs).filter(|it| !matches!(it.storage, Storage::Derived(_)));
            check_capacity(total(&Vec::from_iter(all)).saturating_add(temporary), "the program")?;
        }
        let budget = self.setup.options.memory_budget.unwrap_or(usize::MAX);
        let kept = total(&kept);
        if kept.saturating_add(temporary) <= budget {
            return Ok(());
        }
        let needs = format!("{kept} bytes for weights and outputs and {temporary} for temporaries");
        Err(Error::of(ErrorKind::OutOfMemory, format!("the program needs {needs}, but memory_budget is {budget}")))
    }

    fn reach(&self, point: ExtensionPoint, graph: Graph, entry: &Entry) -> Result<Graph> {
        // What a transform adds must come as far as the rest of the graph has.
        let catch_up = |graph| match point {
            ExtensionPoint::Fwd0 | ExtensionPoint::Fwd1 => Ok(graph),
            ExtensionPoint::Bwd0 | ExtensionPoint::PreAlias => differentiate(graph, entry.training),
            ExtensionPoint::MainLoops | ExtensionPoint::Final => {
                Ok(prune(expand(&differentiate(graph, entry.training)?, entry.training, self.expansion(), false)?))
            }
        };
        let graph = self.extensions.run(point, graph, catch_up)?;
        self.report_progress(point as usize + 1).map(|()| graph)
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
