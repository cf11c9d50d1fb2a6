//! Tracing a model, and making a device's program of the trace.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use super::extension_points::Extensions;
use super::fit::{self, Fit};
use super::passes::{Passes, STAGES, Whole};
use super::quantizer::{Quantizer, Trains};
use super::{Compiled, Entry, Setup, SyntheticDataMode, Variant, fans};
use crate::devices::{Backend, Device, DeviceOptions, Profiler};
use crate::ir::{BackwardSlice, Graph, TensorId, Variable};
use crate::passes::mark_stages;
use crate::profile::Machine;
use crate::program::{Buffer, Program, Storage};
use crate::runtime::Executable;
use crate::tiles::vertex::check_codelet_files;
use crate::trace::{Evaluation, Evaluator, Guess, Settings, Values, check_needs_no_host, with_evaluator};
use crate::training::with_half_products;
use crate::types::memory::check_capacity;
use crate::types::{Error, ErrorKind, Result, TensorInfo, ensure, lock};

/// Compiles one model for one device.
pub struct Compiler {
    pub setup: Setup,
    pub entries: Vec<Entry>,
    /// How many micro-batches `run` passes to the first entry at once.
    pub pipeline_depth: usize,
    pub backend: Box<dyn Backend>,
    extensions: Extensions,
    quantizer: Arc<Quantizer>,
    /// What `auto_fit` found last, with the variant and the forward graph's tensors that it was for.
    fitted: Mutex<Option<(Variant, Vec<TensorInfo>, Fit)>>,
}

/// A model that has been traced for one program.
pub struct Step {
    variant: Variant,
    inputs: Vec<Option<TensorInfo>>,
    whole: Whole,
    /// The forward graph, and the chips that it is to be fitted to.
    unfitted: Option<(Graph, Machine)>,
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
        Ok(Self { setup, entries, pipeline_depth, backend, extensions, quantizer, fitted: Mutex::default() })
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
        let (passes, Setup { model, options, .. }) = (self.passes(variant), &self.setup);
        log::info!(target: "popart::session", "compiling {} for {:?}", model.name(), Vec::from_iter(inputs.iter().flatten()));
        passes.report_progress(0)?;
        let settings = Settings {
            evaluation: if self.is_examined() { Evaluation::Repeated } else { Evaluation::Staged },
            omits_names: !(self.is_examined() || variant.is_anchored || self.entries.len() > 1),
            ..self.settings(variant.entry, values)
        };
        let mut graph = with_evaluator(evaluator, || model.trace(inputs, self.quantizing(inputs, settings)))?;
        let (declarations, pipeline) = (graph.declarations(), variant.pipeline());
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

        let (mut graph, mut unfitted) = (passes.forward(graph)?, None);
        match (options.auto_fit, self.backend.machine()) {
            (true, Some(machine)) => unfitted = Some((graph.clone(), machine)),
            (true, None) if pipeline.is_some() => graph = fit::halved(&graph),
            _ => {}
        }
        let mut whole = passes.step(graph)?;
        whole.declarations.splice(..0, declarations);
        kept.extend(&whole.carried);
        let traced = traced.filter(|_| whole.carried.is_empty());
        Ok(Step { variant, inputs: inputs.to_vec(), whole, unfitted, kept, traced })
    }

    /// The program of a step, and every variable, including those that it doesn't use.
    pub fn compile(
        &self,
        Step { variant, inputs, whole, unfitted, .. }: Step,
    ) -> Result<(Compiled, Vec<Arc<Variable>>)> {
        let Whole { mut graph, mut declarations, first_anchor, streamed, carried } = whole;
        let (passes, model, mut fit) = (self.passes(variant), &self.setup.model, None);
        if let Some((forward, machine)) = unfitted {
            let fit = fit.insert(self.fit(variant, &forward, machine)?);
            graph = fit.step(Passes { progress: None, ..passes }, forward)?;
        }
        let graph = passes.scheduled(graph)?;
        declarations.extend(graph.declarations());

        let (executable, mut profiler) = self.backend.compile(&graph, self.setup.device.pool()?)?;
        if let Some(profiler) = &mut profiler {
            profiler.publish(&mut |profile| {
                profile.set_title(model, &inputs);
                if let Some(Fit { choices, remedies, .. }) = fit.take() {
                    (profile.choices, profile.remedies) = (choices, remedies);
                }
            })?;
        }
        let mut compiled = self.packaged(variant, &graph, (executable, profiler))?;
        passes.report_progress(STAGES)?;
        self.check_codelets()?;
        if let Some(streamed) = streamed {
            (compiled.output_names, compiled.output_infos) = streamed;
        }
        let own = &graph.inputs[..graph.inputs.len() - carried.len()];
        let own = own.iter().map(|port| model.position_among(&inputs, &port.name));
        let positions = own.chain((inputs.len()..).take(carried.len()).map(Ok)).collect::<Result<_>>()?;
        Ok((Compiled { input_infos: inputs, positions, first_anchor, carried, ..compiled }, declarations))
    }

    /// The choices of `auto_fit`. A step that only accumulates gradients takes those of the update, which needs more.
    fn fit(&self, variant: Variant, forward: &Graph, machine: Machine) -> Result<Fit> {
        let variant = if self.entries[variant.entry].training { Variant { entry: 0, ..variant } } else { variant };
        let (infos, mut fitted) = (Vec::from_iter(forward.all_infos().cloned()), lock(&self.fitted));
        if let Some((.., fit)) = fitted.as_ref().filter(|last| last.0 == variant && last.1 == infos) {
            return Ok(fit.clone());
        }
        let fit = Fit::search(Passes { progress: None, ..self.passes(variant) }, forward, machine)?;
        Ok(fitted.insert((variant, infos, fit)).2.clone())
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
        let passes = Passes { backend: host.as_deref().unwrap_or(&*self.backend), ..self.passes(variant) };

        let mut graph = options.patterns.apply_registered(slice.extract(trace, &results))?;
        if let Some(half) = options.training.mixed_precision {
            graph = with_half_products(&graph, half, entry.training)?;
        }
        graph = passes.expanded(&graph)?;
        check_needs_no_host(&graph)?;
        let graph = passes.simplified(graph)?;
        let compiled = self.packaged(variant, &graph, passes.backend.compile(&graph, self.setup.device.pool()?)?)?;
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

    fn passes(&self, variant: Variant) -> Passes<'_> {
        let Self { setup, entries, extensions, .. } = self;
        let (entry, progress) = (&entries[variant.entry], setup.options.compilation_progress_logger.as_ref());
        let has_effects = entry.training || entries.len() == 1;
        Passes { setup, entry, variant, has_effects, backend: &*self.backend, extensions, progress }
    }

    /// What a device has made of a graph of primitives, whose inputs and outputs the program has.
    fn packaged(
        &self,
        variant: Variant,
        graph: &Graph,
        (executable, profiler): (Executable, Option<Box<dyn Profiler>>),
    ) -> Result<Compiled> {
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
}
