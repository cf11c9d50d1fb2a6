//! The passes, in their order.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::extension_points::{ExtensionPoint, Extensions};
use super::quantizer::{Quantizer, Trains};
use super::{Compiled, Entry, Setup, SyntheticDataMode, Variant, fans, synthetic};
use crate::devices::{Backend, Device, DeviceOptions};
use crate::ir::{BackwardSlice, Graph, Port, TensorId, Variable};
use crate::passes::{
    Simplification, cut, dequantize_late, differentiate, expand, mark_stages, place, prune, recompute, simplify,
};
use crate::program::{Buffer, Program, Storage};
use crate::runtime::Executable;
use crate::tiles::vertex::check_codelet_files;
use crate::trace::{
    Evaluation, Evaluator, Expansion, Guess, LayerKernels, Settings, Values, check_needs_no_host, with_evaluator,
};
use crate::training::names::METRICS;
use crate::training::with_half_products;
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
    quantizer: Arc<Quantizer>,
}

/// All that one program is to do, as a graph of ops.
pub struct Step {
    variant: Variant,
    inputs: Vec<Option<TensorInfo>>,
    graph: Graph,
    declarations: Vec<Arc<Variable>>,
    first_anchor: usize,
    /// The names, types and shapes of what a pipeline sends the host.
    streamed: Option<(Vec<Arc<str>>, Vec<TensorInfo>)>,
    /// The tensors of the trace that the graph takes from stages.
    carried: Vec<TensorId>,
    /// All that the stages must keep, for it and for each other.
    pub kept: BTreeSet<TensorId>,
    /// What a [`Sample`](super::Sample) has of the trace, if its program may be one.
    pub traced: Option<Arc<[f64]>>,
}

impl Compiler {
    /// Checks the setup.
    pub fn new(setup: Setup, entries: Vec<Entry>, trains: Box<Trains>) -> Result<Self> {
        setup.data_flow.check()?;
        setup.input_shapes.check(&setup.model)?;
        let backend = setup.device.backend(setup.options.for_devices()?)?;
        let (extensions, pipeline_depth) =
            (Extensions::new(&setup.options)?, setup.pipeline_depth(entries[0].training)?);
        let quantizer = Arc::new(Quantizer::new(&setup, trains)?);
        Ok(Self { setup, entries, pipeline_depth, backend, extensions, quantizer })
    }

    /// The same settings, under which a trace for these inputs declares the weights as the session holds them.
    pub fn quantizing(&self, inputs: &[Option<TensorInfo>], settings: Settings) -> Settings {
        fans::apply(&self.setup.model, inputs, self.quantizer.apply(&self.setup.model, inputs, settings))
    }

    /// Fails unless the files in `custom_codelets` are linked into the program.
    pub fn check_codelets(&self) -> Result<()> {
        check_codelet_files(&self.setup.options.custom_codelets)
    }

    /// The model's variables for these inputs. The trace looks at `values` to find a shape, or else makes one up.
    pub fn declarations(&self, inputs: &[Option<TensorInfo>], values: Values) -> Result<Vec<Arc<Variable>>> {
        let settings = self.quantizing(inputs, self.settings(0, values));
        let trace = |evaluation| self.setup.model.trace(inputs, Settings { evaluation, ..settings.clone() });
        let graph = trace(Evaluation::Plain).or_else(|error| match error.kind() {
            ErrorKind::NeedsValues => {
                with_evaluator(&mut Guess::default(), || trace(Evaluation::Staged)).or(Err(error))
            }
            _ => Err(error),
        });
        graph.map(|graph| graph.declarations())
    }

    fn settings(&self, entry: usize, values: Values) -> Settings {
        Settings {
            training: Some(self.entries[entry].training),
            values: Some(Arc::new(values)),
            excess_precision: self.backend.capabilities().excess_precision,
            ..Settings::default()
        }
    }

    /// Whether something has to see the whole model in one graph, with all its names.
    fn is_examined(&self) -> bool {
        let is_synthetic = self.setup.options.synthetic_data_mode != SyntheticDataMode::Off;
        self.backend.capabilities().profiles || is_synthetic || !self.extensions.is_empty()
    }

    /// The step for inputs of these types and shapes. The `evaluator` computes what decides other shapes.
    pub fn step(
        &self,
        variant: Variant,
        inputs: &[Option<TensorInfo>],
        values: Values,
        evaluator: &mut dyn Evaluator,
    ) -> Result<Step> {
        let (entry, Setup { model, options, data_flow, .. }) = (&self.entries[variant.entry], &self.setup);
        log::info!(target: "popart::session", "compiling {} for {:?}", model.name(), Vec::from_iter(inputs.iter().flatten()));
        self.report_progress(0)?;
        let settings = Settings {
            evaluation: if self.is_examined() { Evaluation::Repeated } else { Evaluation::Staged },
            omits_names: !(self.is_examined() || variant.is_anchored || self.entries.len() > 1),
            ..self.settings(variant.entry, values)
        };
        let mut graph = with_evaluator(evaluator, || model.trace(inputs, self.quantizing(inputs, settings)))?;
        let (mut declarations, pipeline) = (graph.declarations(), variant.pipeline());
        ensure!(
            pipeline.is_none() || graph.guards.is_empty(),
            "enable_pipelining needs a model whose shapes don't depend on values"
        );
        let lengths = || graph.all_infos().flat_map(|info| info.shape()).map(|&length| length as f64);
        let is_plain = graph.depth == 0 && !self.is_examined() && pipeline.is_none();
        let traced = graph.shape_arithmetic.as_ref().filter(|_| is_plain);
        let traced: Option<Arc<_>> = traced.map(|numbers| numbers.iter().copied().chain(lengths()).collect());
        let mut kept = mark_stages(&mut graph);
        if self.is_examined() {
            graph.staged.clear();
        }

        // The forward graph, as ops.
        if options.synthetic_data_mode != SyntheticDataMode::Off {
            graph = synthetic::without_inputs(&graph, options.synthetic_data_mode)?;
        }
        graph = self.reach(ExtensionPoint::Fwd0, graph, entry)?;
        graph = self.reach(ExtensionPoint::Fwd1, options.patterns.apply_registered(graph)?, entry)?;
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
        let (graph, carried) = cut(graph);
        kept.extend(&carried);
        let traced = traced.filter(|_| carried.is_empty());
        Ok(Step {
            variant,
            inputs: inputs.to_vec(),
            graph,
            declarations,
            first_anchor,
            streamed,
            carried,
            kept,
            traced,
        })
    }

    /// The program of a step, and every variable, including those that it doesn't use.
    pub fn compile(&self, step: Step) -> Result<(Compiled, Vec<Arc<Variable>>)> {
        let Step { variant, inputs, mut graph, mut declarations, first_anchor, streamed, carried, .. } = step;
        let (entry, Setup { model, options, .. }) = (&self.entries[variant.entry], &self.setup);
        graph = self.reach(ExtensionPoint::PreAlias, graph, entry)?;

        // Primitives.
        graph = simplify(expanded(&graph, entry, &*self.backend)?, self.simplification(&*self.backend))?;
        graph = recompute(dequantize_late(graph), options.training.recomputation);
        if let Some(pipeline) = variant.pipeline() {
            graph = pipeline.apply(&graph)?;
        }
        graph = self.reach(ExtensionPoint::MainLoops, graph, entry)?;
        // Evaluating in a training session changes nothing.
        graph = self.backend.transform(graph, entry.training || self.entries.len() == 1)?;
        graph = self.reach(ExtensionPoint::Final, graph, entry)?;
        declarations.extend(graph.declarations());

        let mut compiled = self.lower(variant, &graph, &*self.backend)?;
        self.report_progress(STAGES)?;
        self.check_codelets()?;
        if let Some(streamed) = streamed {
            (compiled.output_names, compiled.output_infos) = streamed;
        }
        let own = &graph.inputs[..graph.inputs.len() - carried.len()];
        let own = own.iter().map(|port| model.position_among(&inputs, &port.name));
        let positions = own.chain((inputs.len()..).take(carried.len()).map(Ok)).collect::<Result<_>>()?;
        Ok((Compiled { input_infos: inputs, positions, first_anchor, carried, ..compiled }, declarations))
    }

    /// The program of a stage, which computes `results` by a slice of the trace for these `inputs`.
    pub fn compile_stage(
        &self,
        (variant, inputs): (Variant, &[Option<TensorInfo>]),
        trace: &Graph,
        slice: &BackwardSlice,
        results: Vec<TensorId>,
    ) -> Result<Compiled> {
        let (entry, Setup { model, options, .. }) = (&self.entries[variant.entry], &self.setup);
        // A device that is simulated runs the whole model afterwards, so the host finds its shapes.
        let host = self.backend.capabilities().profiles.then(|| Device::cpu().backend(DeviceOptions::default()));
        let host = host.transpose()?;
        let backend = host.as_deref().unwrap_or(&*self.backend);

        let mut graph = options.patterns.apply_registered(slice.extract(trace, &results))?;
        if let Some(half) = options.training.mixed_precision {
            graph = with_half_products(&graph, half, entry.training)?;
        }
        graph = expanded(&graph, entry, backend)?;
        check_needs_no_host(&graph)?;
        let graph = dequantize_late(simplify(graph, self.simplification(backend))?);
        let compiled = self.lower(variant, &graph, backend)?;
        let mut carried = Vec::new();
        let position = |&tensor: &TensorId| match trace.inputs.iter().find(|port| port.tensor == tensor) {
            Some(port) => model.position_among(inputs, &port.name),
            None => {
                carried.push(tensor);
                Ok(inputs.len() + carried.len() - 1)
            }
        };
        let positions = slice.inputs.iter().map(position).collect::<Result<_>>()?;
        Ok(Compiled { input_infos: inputs.to_vec(), positions, carried, results, ..compiled })
    }

    /// Gives the program of a derived buffer its kernels and its memory.
    pub fn plan(&self, program: &Arc<Program>) -> Result<Executable> {
        let pool = self.setup.device.pool()?;
        Executable::new(program.clone(), &mut |_, it| self.backend.kernel(it, pool), &|_, _| true)
    }

    fn simplification(&self, backend: &dyn Backend) -> Simplification {
        Simplification { on: self.setup.options.patterns.switches(), derives: backend.capabilities().derives }
    }

    /// Has a device compile a graph of primitives, whose inputs and outputs the program then has.
    fn lower(&self, variant: Variant, graph: &Graph, backend: &dyn Backend) -> Result<Compiled> {
        let (executable, profiler) = backend.compile(graph, self.setup.device.pool()?)?;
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
            carried: Vec::new(),
            results: Vec::new(),
            executable,
            profiler: profiler.map(Arc::from),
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
                let expansion = Expansion::Preferring(self.backend.capabilities().ways);
                Ok(prune(expand(
                    &differentiate(graph, entry.training)?,
                    entry.training,
                    expansion,
                    LayerKernels::default(),
                )?))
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

/// A graph of the primitives and the ops that a device runs.
fn expanded(graph: &Graph, entry: &Entry, backend: &dyn Backend) -> Result<Graph> {
    let capabilities = backend.capabilities();
    expand(graph, entry.training, Expansion::Preferring(capabilities.ways), capabilities.layer_kernels)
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
