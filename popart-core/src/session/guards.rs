//! Finding the program of a model whose shapes depend on values.
//!
//! The guards of the cached programs are checked in order. Traces agree up to the first guard where their values differ, so
//! each value is computed once. Inference on the CPU is also [cut](Cut) at the guards: a large part runs as a program of its
//! own, which is called a prefix, a small one runs with plain kernels, and the last program takes their results as inputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Session;
use super::linked::{Linked, Prefix};
use crate::compile::Variant;
use crate::ir::TensorId;
use crate::passes::{Cut, Part};
use crate::replicas::Link;
use crate::trace::Values;
use crate::types::{Result, TensorData, TensorInfo, lock};

/// A part that reads fewer elements than this isn't worth compiling.
const COMPILED_FROM: usize = 1 << 16;

/// The values that have been found for some inputs.
type Memo = FxHashMap<TensorId, TensorData>;

impl Session {
    /// The candidate whose guards hold, or else a new program. What it takes from earlier parts is left in `carried`.
    pub(super) fn find_or_compile(
        &mut self,
        variant: Variant,
        infos: &[Option<TensorInfo>],
        mut candidates: Vec<Arc<Linked>>,
        mut values: Values,
    ) -> Result<Arc<Linked>> {
        self.watch.prefix_times.clear();
        let mut memo = Memo::default();
        for candidate in candidates.iter().rev() {
            if self.holds(candidate, &mut values, &mut memo)? {
                return self.carry(candidate, candidate, &values, &mut memo).map(|()| candidate.clone());
            }
        }
        loop {
            let started = std::time::Instant::now();
            let mut linked = self.link(self.shared.compiler.compile(variant, infos, values.clone())?)?;
            linked.prefixes = self.prefixes(&linked, &candidates)?;
            let linked = Arc::new(linked);
            self.watch.compile_time += started.elapsed();
            // A compiled prefix may round differently from the plain kernels that the trace used, so check the guards on
            // its results.
            let (known, mut memo) = (values.known.len(), values.known.clone());
            if linked.prefixes.is_empty() || self.holds(&linked, &mut values, &mut memo)? || values.known.len() == known
            {
                return self.carry(&linked, &linked, &values, &mut memo).map(|()| linked);
            }
            candidates.push(linked);
        }
    }

    /// The programs for a new trace's large parts. Those that an earlier trace has too are shared.
    fn prefixes(&self, linked: &Linked, earlier: &[Arc<Linked>]) -> Result<BTreeMap<usize, Arc<Prefix>>> {
        let Some(graph) = linked.guarded.as_ref().filter(|_| linked.is_cut) else {
            return Ok(BTreeMap::new());
        };
        let cut = Cut::new(graph);
        let prefix = |(number, part): (usize, &Part)| {
            let is_same = |other: &&Arc<Linked>| {
                other.prefixes.get(&number).is_some_and(|prefix| prefix.results.iter().eq(&part.results))
                    && other.guarded.as_ref().is_some_and(|other| other.guards[..number] == graph.guards[..number])
            };
            if let Some(other) = earlier.iter().find(is_same) {
                return Ok((number, other.prefixes[&number].clone()));
            }
            let program = self.shared.compiler.compile_prefix(linked.variant, &cut, number)?;
            let program = Linked::new(program, &lock(&self.shared.catalogue), &mut lock(&self.shared.derivations));
            let results = part.results.iter().copied().collect();
            Ok((number, Arc::new(Prefix { program: Arc::new(program), results })))
        };
        let parts = cut.parts[..graph.guards.len()].iter().enumerate();
        parts.filter(|(_, part)| part.elements >= COMPILED_FROM).map(prefix).collect()
    }

    /// Checks a program's guards. What its prefixes give joins `values`, for any new trace to build on.
    fn holds(&mut self, linked: &Linked, values: &mut Values, memo: &mut Memo) -> Result<bool> {
        let Some(graph) = &linked.guarded else { return Ok(false) };
        for (number, guard) in graph.guards.iter().enumerate() {
            let is_done = |prefix: &Prefix| prefix.results.iter().all(|tensor| values.known.contains_key(tensor));
            if let Some(prefix) = linked.prefixes.get(&number).filter(|prefix| !is_done(prefix)) {
                self.carry(&prefix.program, linked, values, memo)?;
                for (&tensor, data) in prefix.results.iter().zip(self.run_prefix(&prefix.program)?) {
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
    fn carry(&mut self, program: &Linked, whole: &Linked, values: &Values, memo: &mut Memo) -> Result<()> {
        if let Some(graph) = &whole.guarded {
            let value = |&tensor: &TensorId| graph.value_of(tensor, values, memo);
            self.loans.carried = program.carried.iter().map(value).collect::<Result<_>>()?;
        }
        Ok(())
    }

    fn run_prefix(&mut self, program: &Arc<Linked>) -> Result<Vec<TensorData>> {
        let mut results = program.output_infos.iter().cloned().map(TensorData::zeros).collect::<Result<Vec<_>>>()?;
        let mut outputs = results.iter_mut().map(TensorData::bytes_mut).collect::<Result<Vec<_>>>()?;
        self.watch.tasks.clear();
        let outcome = self.lend_and_run(program, &[], &mut outputs, None, Link::ALONE);
        self.watch.end_prefix(program);
        self.release(None);
        outcome.map(|()| results)
    }
}
