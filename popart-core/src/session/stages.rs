//! Finding or compiling the program of a call, and running its stages on the way if its shapes depend on values.
//!
//! Each guard of a trace ends a stage: a program that computes the guarded value, and keeps the tensors that later programs
//! need. A call runs the stages of a cached program for as long as their values are the expected ones. Otherwise the model is
//! traced, and any stage that is new is compiled and run as the trace reaches its guard.
//!
//! What a stage must keep shows only once the trace has ended. So it keeps what the last trace needed, and if that turns out
//! wrong, the model is traced again. The programs of a call then follow from its inputs, and from nothing that ran before.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::families::{Prober, Range};
use super::linked::{Linked, Stage, StageResults};
use super::{Lent, Session};
use crate::compile::{Sample, Step, Variant};
use crate::ir::{BackwardSlice, Graph, Kind, TensorId};
use crate::replicas::Link;
use crate::trace::{Evaluator, Guess};
use crate::types::{Error, Result, TensorData, TensorInfo, lock};

/// After this many traces, stages only ever keep more, so that tracing ends even if rounding moves a size to and fro.
const EXACT_TRACES: usize = 3;

/// One call's way through its stages.
pub(super) struct Stages<'a> {
    session: &'a mut Session,
    variant: Variant,
    infos: &'a [Option<TensorInfo>],
    /// Empty if there are no values.
    inputs: &'a [Option<Lent<'a>>],
    /// The cached programs for these shapes, the latest last.
    candidates: Vec<Arc<Linked>>,
    ran: Vec<Stage>,
    results: StageResults,
    /// What new stages keep.
    kept: BTreeSet<TensorId>,
    running_time: Duration,
}

impl<'a> Stages<'a> {
    pub fn new(
        session: &'a mut Session,
        (variant, infos): (Variant, &'a [Option<TensorInfo>]),
        inputs: &'a [Option<Lent<'a>>],
    ) -> Self {
        let candidates = lock(&session.shared.cache).candidates(variant, infos);
        let (ran, results, kept, running_time) = Default::default();
        Self { session, variant, infos, inputs, candidates, ran, results, kept, running_time }
    }

    /// Runs the stages, and gives the program that follows them. The session is lent what that takes from them.
    pub fn run(mut self) -> Result<Arc<Linked>> {
        let linked = if let Some(linked) = self.cached()? {
            lock(&self.session.shared.cache).touch(&linked);
            linked
        } else if let Some(linked) = self.resized()? {
            linked
        } else {
            let (started, earlier) = (Instant::now(), self.running_time);
            let linked = self.compile()?;
            lock(&self.session.shared.cache).touch(&linked);
            self.session.watch.compile_time += started.elapsed() - (self.running_time - earlier);
            linked
        };
        self.carry(&linked);
        self.session.spare = self.results;
        Ok(linked)
    }

    fn cached(&mut self) -> Result<Option<Arc<Linked>>> {
        for candidate in self.candidates.clone().into_iter().rev() {
            if self.follow(&candidate.stages)? {
                return Ok(Some(candidate));
            }
        }
        Ok(None)
    }

    /// The program of a family that has these inputs in its range. It is too cheap to be worth caching.
    fn resized(&mut self) -> Result<Option<Arc<Linked>>> {
        let shared = self.session.shared.clone();
        let mut prober = Prober { compiler: &shared.compiler, values: &|| self.session.values(), time: Duration::ZERO };
        let range = shared.families.find(self.variant, self.infos, &mut prober);
        let probing_time = prober.time;
        self.session.watch.compile_time += probing_time;
        let Some(Range { family, stages, .. }) = range else { return Ok(None) };
        if !self.follow(&stages)? {
            return Ok(None);
        }
        // The session's own copy is resized in place, so a decoder has one program from token to token.
        let mut linked = match self.session.recent.iter().position(|linked| family.has(linked)) {
            Some(position) => self.session.recent.remove(position),
            None => Arc::new(shared.link(family.original())?),
        };
        let own = Arc::make_mut(&mut linked);
        own.stages = stages;
        Ok(family.resize(Arc::make_mut(&mut own.compiled), &self.infos.to_vec(), &shared.compiler).map(|()| linked))
    }

    /// Runs some stages for as long as they give their values, and says whether all do.
    fn follow(&mut self, stages: &[Stage]) -> Result<bool> {
        if stages.iter().zip(&self.ran).any(|(stage, ran)| stage.value != ran.value) {
            return Ok(false);
        }
        for (number, stage) in stages.iter().enumerate() {
            if self.run_stage(number, &stage.program)? != stage.value {
                return Ok(false);
            }
        }
        self.forget_from(stages.len());
        Ok(true)
    }

    fn compile(&mut self) -> Result<Arc<Linked>> {
        // Weights that were loaded before any trace are checked against a whole one. The stages use a copy of the store.
        let unchecked = self.session.store.unchecked.is_some().then(|| self.session.store.clone());
        let step = self.settled_step();
        unchecked.into_iter().for_each(|store| self.session.store = store);
        let (step, shared) = (step?, self.session.shared.clone());
        let traced = step.traced.clone();
        let (compiled, variables) = shared.compiler.compile(step)?;
        let mut linked = self.session.link(compiled, &variables)?;
        if let Some(traced) = traced {
            let mut prober =
                Prober { compiler: &shared.compiler, values: &|| self.session.values(), time: Duration::ZERO };
            shared.families.learn(&Sample { compiled: linked.compiled.clone(), traced }, &self.ran, &mut prober);
        }
        linked.stages = self.ran.clone();
        Ok(Arc::new(linked))
    }

    /// The step for these inputs, whose stages have run and have kept just what it needs.
    fn settled_step(&mut self) -> Result<Step> {
        let (shared, values) = (self.session.shared.clone(), self.session.values());
        let (variant, infos) = (self.variant, self.infos);
        let step = |evaluator: &mut dyn Evaluator| shared.compiler.step(variant, infos, values.clone(), evaluator);
        match self.candidates.last().cloned().or_else(|| lock(&shared.cache).latest(self.variant)) {
            Some(last) => self.kept = last.stages.iter().flat_map(|stage| &stage.program.results).copied().collect(),
            // A model's first trace shows what its stages must keep before any has run.
            None => {
                let mut guess = Guess::default();
                match step(&mut guess) {
                    step if !guess.is_used => return step,
                    step => self.kept = step.map(|step| step.kept).unwrap_or_default(),
                }
            }
        }
        let mut traces = 0;
        loop {
            let mut tracing = Tracing { stages: self, guards: 0 };
            let step = step(&mut tracing)?;
            let guards = tracing.guards;
            self.forget_from(guards);
            traces += 1;
            let has_all = step.kept.iter().all(|tensor| self.results.contains_key(tensor));
            if has_all && (step.kept.len() == self.results.len() || traces > EXACT_TRACES) {
                return Ok(step);
            }
            self.kept.retain(|_| traces >= EXACT_TRACES);
            self.kept.extend(step.kept);
        }
    }

    /// The program of the stage that ends in the next guard of a trace.
    fn program(&mut self, trace: &Graph, guard: TensorId) -> Result<Arc<Linked>> {
        let number = trace.guards.len();
        let is_known = |it| trace.is_computed(it) && self.results.get(&it).is_some_and(|(stage, _)| *stage < number);
        let slice = BackwardSlice::new(trace, guard, is_known);
        let computed = slice.nodes.iter().flat_map(|&position| &trace.nodes[position].outputs);
        let kept =
            computed.filter(|&&it| it != guard && self.kept.contains(&it) && trace.is_computed(it) && !is_known(it));
        let results: Vec<_> = [guard].into_iter().chain(kept.copied()).collect();

        // Traces that have had the same values so far are the same.
        let paths = [&self.ran].into_iter().chain(self.candidates.iter().map(|candidate| &candidate.stages));
        let mut twins = paths.filter(|path| path.starts_with(&self.ran[..number])).filter_map(|path| path.get(number));
        if let Some(stage) = twins.find(|stage| stage.program.results == results) {
            return Ok(stage.program.clone());
        }
        let compiler = &self.session.shared.compiler;
        let compiled = compiler.compile_stage((self.variant, self.infos), trace, &slice, results)?;
        let variables = slice.nodes.iter().filter_map(|&position| match &trace.nodes[position].kind {
            Kind::Variable(variable) => Some(variable.clone()),
            _ => None,
        });
        self.session.link_stage(compiled, &variables.collect::<Vec<_>>()).map(Arc::new)
    }

    /// Runs the stage of this number, unless this very program has run as that, and gives its guard's value.
    fn run_stage(&mut self, number: usize, program: &Arc<Linked>) -> Result<TensorData> {
        if let Some(stage) = self.ran.get(number).filter(|stage| Arc::ptr_eq(&stage.program, program)) {
            return Ok(stage.value.clone());
        }
        self.forget_from(number);
        self.check_inputs(program)?;
        self.carry(program);
        let (started, session) = (Instant::now(), &mut *self.session);
        // The last call's arrays are used again, since fresh memory takes page faults.
        let room = |(tensor, info): (&TensorId, &TensorInfo)| match session.spare.remove(tensor) {
            Some((_, data)) if data.info() == info => Ok(data),
            _ => TensorData::zeros(info.clone()),
        };
        let mut results = program.results.iter().zip(&program.output_infos).map(room).collect::<Result<Vec<_>>>()?;
        let mut outputs = results.iter_mut().map(TensorData::bytes_mut).collect::<Result<Vec<_>>>()?;
        let outcome = session.lend_and_run(program, self.inputs, &mut outputs, None, Link::ALONE);
        session.release(None);
        self.running_time += started.elapsed();
        outcome?;

        let value = results[0].clone();
        for (&tensor, data) in program.results.iter().zip(results) {
            self.results.entry(tensor).or_insert((number, data));
        }
        self.ran.push(Stage { program: program.clone(), value: value.clone() });
        Ok(value)
    }

    /// Fails if a stage reads an input that has only a shape.
    fn check_inputs(&self, program: &Linked) -> Result<()> {
        let is_given = |at: usize| self.inputs.get(at)?.as_ref().map(|it| it.bytes().len() == it.info().bytes());
        let mut read = program.positions.iter().filter_map(|&at| Some((at, self.session.model().inputs().get(at)?)));
        read.find(|(at, _)| is_given(*at) != Some(true)).map_or(Ok(()), |(_, it)| Err(Error::needs_input(&it.name)))
    }

    fn carry(&mut self, program: &Linked) {
        self.session.loans.carried = program.carried.iter().map(|tensor| self.results[tensor].1.clone()).collect();
    }

    fn forget_from(&mut self, number: usize) {
        if number < self.ran.len() {
            self.ran.truncate(number);
            self.results.retain(|_, (stage, _)| *stage < number);
        }
    }
}

/// Runs a stage for each guard of one trace.
struct Tracing<'s, 'a> {
    stages: &'s mut Stages<'a>,
    guards: usize,
}

impl Evaluator for Tracing<'_, '_> {
    fn value(&mut self, graph: &Graph, tensor: TensorId) -> Result<TensorData> {
        let program = self.stages.program(graph, tensor)?;
        self.stages.run_stage(self.guards, &program).inspect(|_| self.guards += 1)
    }
}
