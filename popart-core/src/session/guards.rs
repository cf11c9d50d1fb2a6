//! Finding the program of a model whose shapes depend on values.
//!
//! The guards of the cached programs are checked in order. Traces agree up to the first guard where their values differ, so
//! each value is computed once. Inference on the CPU is also [cut](Cut) at the guards: a large part runs as a program of its
//! own, a small one is interpreted, and the last program takes their results as inputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::compile::Stages;
use super::{Compiled, Session, Shared, SyntheticDataMode, Variant, lock};
use crate::ir::{Graph, Kind, TensorId, Values};
use crate::passes::{Cut, Part, expand, simplify};
use crate::replicas::Link;
use crate::types::{Result, TensorData, TensorInfo};

/// A part that reads fewer elements than this isn't worth compiling.
const COMPILED_FROM: usize = 1 << 16;

/// The values that have been found for some inputs.
type Memo = FxHashMap<TensorId, TensorData>;

/// The programs that come before a cut one, by the number of the guard that each ends in.
pub(super) type Heads = BTreeMap<usize, Arc<Head>>;

/// A part of a graph, compiled.
pub(super) struct Head {
    pub program: Arc<Compiled>,
    results: Vec<TensorId>,
}

impl Shared {
    /// Whether a trace is to be cut. It stays whole for whatever has to see all of it.
    pub(super) fn cuts(&self, variant: Variant, graph: &Graph) -> bool {
        let options = &self.setup.options;
        let is_examined = variant.is_anchored
            || self.setup.device.is_ipu_model()
            || options.synthetic_data_mode != SyntheticDataMode::Off
            || !options.dot_checks.is_empty()
            || !options.experimental_settings.custom_transform_applier_settings.is_empty();
        let has_gradients = || self.entries.len() > 1 || graph.nodes.iter().any(|it| matches!(it.kind, Kind::Gradient));
        !graph.guards.is_empty() && options.replicas.count() == 1 && !is_examined && !has_gradients()
    }

    fn compile_head(&self, variant: Variant, graph: Graph, part: &Part) -> Result<Stages> {
        let patterns = &self.setup.options.patterns;
        let graph = simplify(expand(&patterns.apply_registered(graph)?, false)?, patterns)?;
        Ok(Stages {
            variant,
            input_infos: Vec::new(),
            positions: (0..graph.inputs.len()).collect(),
            carried: part.reads.iter().copied().collect(),
            output_names: Vec::new(),
            output_infos: graph.port_infos(&graph.outputs),
            first_anchor: 0,
            guarded: None,
            variables: Vec::new(),
            executable: self.setup.device.compile(&graph, &self.device_options)?,
            profile: None,
        })
    }
}

impl Session {
    /// The candidate whose guards hold, or else a new program. What it takes from earlier parts is left in `carried`.
    pub(super) fn find_or_compile(
        &mut self,
        variant: Variant,
        infos: &[Option<TensorInfo>],
        mut candidates: Vec<Arc<Compiled>>,
        mut values: Values,
    ) -> Result<Arc<Compiled>> {
        self.watch.head_times.clear();
        let mut memo = Memo::default();
        for candidate in candidates.iter().rev() {
            if self.holds(candidate, &mut values, &mut memo)? {
                return self.carry(candidate, candidate, &values, &mut memo).map(|()| candidate.clone());
            }
        }
        loop {
            let stages = self.shared.compile(variant, infos, values.clone())?;
            let mut compiled = self.link(stages)?;
            compiled.heads = self.heads(&compiled, &candidates)?;
            let compiled = Arc::new(compiled);
            // The trace interpreted the new heads. Their programs round differently, and it is they that count.
            let (known, mut memo) = (values.known.len(), values.known.clone());
            if compiled.heads.is_empty()
                || self.holds(&compiled, &mut values, &mut memo)?
                || values.known.len() == known
            {
                return self.carry(&compiled, &compiled, &values, &mut memo).map(|()| compiled);
            }
            candidates.push(compiled);
        }
    }

    /// The programs for a new trace's large parts. Those that an earlier trace has too are shared.
    fn heads(&self, compiled: &Compiled, earlier: &[Arc<Compiled>]) -> Result<Heads> {
        let Some(graph) = compiled.guarded.as_ref().filter(|graph| self.shared.cuts(compiled.variant, graph)) else {
            return Ok(Heads::new());
        };
        let cut = Cut::new(graph);
        let head = |(number, part): (usize, &Part)| {
            let is_same = |other: &&Arc<Compiled>| {
                other.heads.get(&number).is_some_and(|head| head.results.iter().eq(&part.results))
                    && other.guarded.as_ref().is_some_and(|other| other.guards[..number] == graph.guards[..number])
            };
            if let Some(other) = earlier.iter().find(is_same) {
                return Ok((number, other.heads[&number].clone()));
            }
            let stages = self.shared.compile_head(compiled.variant, cut.graph(number), part)?;
            self.check_budget(&stages)?;
            let program = Compiled::link(stages, &lock(&self.shared.catalogue), &mut lock(&self.shared.derivations));
            Ok((number, Arc::new(Head { program: Arc::new(program), results: part.results.iter().copied().collect() })))
        };
        let parts = cut.parts[..graph.guards.len()].iter().enumerate();
        parts.filter(|(_, part)| part.elements >= COMPILED_FROM).map(head).collect()
    }

    /// Checks a program's guards. What its heads give joins `values`, for any new trace to build on.
    fn holds(&mut self, compiled: &Compiled, values: &mut Values, memo: &mut Memo) -> Result<bool> {
        let Some(graph) = &compiled.guarded else { return Ok(false) };
        for (number, guard) in graph.guards.iter().enumerate() {
            let is_done = |head: &Head| head.results.iter().all(|tensor| values.known.contains_key(tensor));
            if let Some(head) = compiled.heads.get(&number).filter(|head| !is_done(head)) {
                self.carry(&head.program, compiled, values, memo)?;
                for (&tensor, data) in head.results.iter().zip(self.run_head(&head.program)?) {
                    memo.insert(tensor, values.known.entry(tensor).or_insert(data).clone());
                }
            }
            if graph.value_of(guard.tensor, values, memo)? != guard.expected {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Readies the tensors of `whole` that one of its programs takes.
    fn carry(&mut self, program: &Compiled, whole: &Compiled, values: &Values, memo: &mut Memo) -> Result<()> {
        if let Some(graph) = &whole.guarded {
            let value = |&tensor: &TensorId| graph.value_of(tensor, values, memo);
            self.carried = program.carried.iter().map(value).collect::<Result<_>>()?;
        }
        Ok(())
    }

    fn run_head(&mut self, program: &Arc<Compiled>) -> Result<Vec<TensorData>> {
        let mut results = program.output_infos.iter().cloned().map(TensorData::zeros).collect::<Result<Vec<_>>>()?;
        let mut outputs = results.iter_mut().map(TensorData::bytes_mut).collect::<Result<Vec<_>>>()?;
        self.watch.tasks.clear();
        let outcome = self.lend_and_run(program, &[], &mut outputs, None, Link::ALONE);
        self.watch.end_head(program);
        self.release(None);
        outcome.map(|()| results)
    }
}
