//! Finding the program for some inputs, and running it.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::arrays::LentList;
use super::families::Prober;
use super::fit::{Supply, is_saved};
use super::host::Services;
use super::pipelined::MicroBatches;
use super::replicated::{Division, as_one_batch};
use super::stages::Stages;
use super::store::Store;
use super::{Inputs, Lent, Linked, Outputs, Session, Shared, StepIo};
use crate::compile::{Compiled, Setup, Variant};
use crate::ir::Variable;
use crate::replicas::Link;
use crate::runtime::Context;
use crate::trace::Values;
use crate::types::memory::check_room;
use crate::types::{Error, ErrorKind, Result, TensorInfo, ensure, lock};

/// How many programs a session finds without the cache.
const RECENT: usize = 4;

impl Session {
    pub(super) fn call<O: Outputs>(&mut self, variant: Variant, inputs: &impl Inputs) -> Result<O> {
        let inputs = self.arrange(inputs.lend_all())?;
        if self.is_replicated() {
            self.watch.begin_step();
            let (linked, results) = self.run_replicas(variant, &inputs, Division::Rows, None)?;
            let joined: Vec<_> =
                results.iter().zip(&linked.output_infos).map(|(it, each)| as_one_batch(it, each)).collect();
            let infos: Vec<_> = joined.iter().map(|result| result.info().clone()).collect();
            let mut buffers = self.allocate::<O>(&linked.output_names, &infos)?;
            O::all_bytes(&mut buffers).into_iter().zip(&joined).for_each(|(to, from)| to.copy_from_slice(from.bytes()));
            return Ok(O::finish_all(buffers));
        }
        let linked = self.specialise(variant, &inputs)?;
        self.watch.begin_step();
        self.execute_into(&linked, &inputs, None)
    }

    /// Puts inputs that are given in order at their positions among the model's.
    pub(super) fn arrange<'a>(&self, given: LentList<'a>) -> Result<LentList<'a>> {
        let specs = self.model().inputs().len();
        if given.len() == specs {
            return Ok(given);
        }
        let mut inputs: LentList<'_> = smallvec::smallvec![None; specs];
        self.model().positions(given.len())?.zip(given).for_each(|(position, input)| inputs[position] = input);
        Ok(inputs)
    }

    /// The program for these inputs, which list all of the model's for each micro-batch.
    pub(super) fn specialise(&mut self, variant: Variant, inputs: &[Option<Lent<'_>>]) -> Result<Arc<Linked>> {
        let inputs = &inputs[..inputs.len() / variant.micro_batches];
        let infos = || inputs.iter().map(|input| input.as_ref().map(Lent::info));
        let suits = |it: &Arc<Linked>| {
            it.variant == variant
                && it.stages.is_empty()
                && it.input_infos.iter().zip(infos()).all(|(a, b)| a.as_ref() == b)
        };
        match self.recent.iter().position(suits) {
            Some(position) => {
                self.recent[..=position].rotate_right(1);
                Ok(self.recent[0].clone())
            }
            None => self.specialise_for(variant, &infos().map(Option::<&_>::cloned).collect::<Vec<_>>(), Some(inputs)),
        }
    }

    /// As `specialise`. Without the inputs' values, a model whose shapes depend on them is an error.
    pub(super) fn specialise_for(
        &mut self,
        variant: Variant,
        infos: &[Option<TensorInfo>],
        inputs: Option<&[Option<Lent<'_>>]>,
    ) -> Result<Arc<Linked>> {
        let candidates = lock(&self.shared.cache).candidates(variant, infos);
        let linked = match candidates.first() {
            None if let Some(linked) = self.resized(variant, infos) => linked,
            only => {
                let linked = match only.filter(|only| only.stages.is_empty()) {
                    Some(only) => only.clone(),
                    None => Stages::new(self, (variant, infos), inputs.unwrap_or_default(), candidates.clone())
                        .run()
                        .inspect_err(|error| self.release(Some(error)))?,
                };
                lock(&self.shared.cache).touch(&linked);
                linked
            }
        };
        self.recent.retain(|other| !Arc::ptr_eq(other, &linked));
        self.recent.truncate(RECENT - 1);
        self.recent.insert(0, linked.clone());
        self.held.prune();
        self.others.iter_mut().for_each(|other| other.held.prune());
        Ok(linked)
    }

    /// The program for these inputs from a family that has them in its range. It is too cheap to be worth caching.
    fn resized(&mut self, variant: Variant, infos: &[Option<TensorInfo>]) -> Option<Arc<Linked>> {
        let (Shared { compiler, families, .. }, started) = (&*self.shared, Instant::now());
        let has_probed = Cell::new(false);
        let values = &|| {
            has_probed.set(true);
            self.values()
        };
        let family = families.find(variant, infos, &Prober { compiler, values });
        self.watch.compile_time += if has_probed.get() { started.elapsed() } else { Duration::ZERO };
        // The session's own copy is resized in place, so a decoder has one program from token to token.
        let family = family?;
        let mut linked = match self.recent.iter().position(|linked| family.has(linked)) {
            Some(position) => self.recent.remove(position),
            None => Arc::new(self.shared.link(family.original()).ok()?),
        };
        family.resize(Arc::make_mut(&mut Arc::make_mut(&mut linked).compiled), &infos.to_vec(), compiler)?;
        Some(linked)
    }

    /// What a trace may look at to find a shape.
    pub(super) fn values(&self) -> Values {
        let early = self.store.early.iter().map(|(name, data)| (name.as_str().into(), data.clone().into()));
        let declared = self.store.slots.iter().map(|slot| (slot.variable.name.clone(), slot.data.clone()));
        Values {
            variables: early.chain(declared).collect(),
            seed: self.store.seed,
            replicas: self.options().replicas.count(),
            cancelled: self.cancelled.clone(),
            ..Values::default()
        }
    }

    /// Accepts a new program's variables, and ties it to them.
    pub(super) fn link(&mut self, compiled: Compiled, variables: &[Arc<Variable>]) -> Result<Linked> {
        self.accept_variables(variables)?;
        self.check_updatable_buffers()?;
        let linked = self.shared.link(Arc::new(compiled))?;
        self.check_broadcast_inputs(&linked).map(|()| linked)
    }

    /// Ties a stage to its `variables`, though the trace that declares them hasn't ended.
    pub(super) fn link_stage(&mut self, compiled: Compiled, variables: &[Arc<Variable>]) -> Result<Linked> {
        let mut catalogue = lock(&self.shared.catalogue);
        if let Store { early, unchecked: Some(supply), .. } = &mut self.store {
            let loaded =
                variables.iter().filter(|it| is_saved(it)).filter_map(|it| Some((&*it.name, early.find(&it.name)?)));
            early.extend(Supply { file: supply.file.clone(), ..Supply::partial() }.fit(loaded.collect(), variables)?);
        }
        catalogue.add(variables)?;
        self.store.fill(&catalogue.variables)?;
        drop(catalogue);
        self.shared.link(Arc::new(compiled))
    }

    /// Runs a program into new arrays.
    pub(super) fn execute_into<O: Outputs>(
        &mut self,
        linked: &Arc<Linked>,
        inputs: &[Option<Lent<'_>>],
        io: Option<&mut StepIo<'_>>,
    ) -> Result<O> {
        let mut buffers = self.allocate::<O>(&linked.output_names, &linked.output_infos)?;
        self.execute(linked, inputs, &mut O::all_bytes(&mut buffers), io)?;
        Ok(O::finish_all(buffers))
    }

    fn allocate<O: Outputs>(&self, names: &[Arc<str>], infos: &[TensorInfo]) -> Result<O::Buffers> {
        let (asked, mut infos) = (O::COUNT.unwrap_or(names.len()), infos.iter());
        let (model, count) = (self.model().name(), names.len());
        ensure!(asked == count, "{model} has {count} outputs, but {asked} were asked for");
        let buffers = O::allocate_all(&mut infos);
        buffers.map_err(|error| error.context(format_args!("output '{}'", names[names.len() - infos.len() - 1])))
    }

    /// Runs a program. Unless that adds to `watch.runs`, weights and buffers are as they were.
    pub(super) fn execute(
        &mut self,
        linked: &Arc<Linked>,
        inputs: &[Option<Lent<'_>>],
        outputs: &mut [&mut [u8]],
        io: Option<&mut StepIo<'_>>,
    ) -> Result<()> {
        self.check_runnable(linked)?;
        let outcome = self.lend_and_run(linked, inputs, outputs, io, Link::ALONE);
        self.conclude(linked, outcome)
    }

    pub(super) fn check_runnable(&mut self, linked: &Arc<Linked>) -> Result<()> {
        self.check_handles(linked)?;
        linked.profiler.iter().try_for_each(|profiler| profiler.check_fit())
    }

    /// Takes note of a run that has ended, on all the replicas of this process.
    pub(super) fn conclude(&mut self, linked: &Arc<Linked>, outcome: Result<()>) -> Result<()> {
        self.release(outcome.as_ref().err());
        self.workspace.end_call();
        self.others.iter_mut().for_each(|other| other.workspace.end_call());
        self.watch.runs += u64::from(outcome.is_ok());
        outcome.and_then(|()| self.report_run(linked))
    }

    /// Lets go of what a program was lent, and of any cancellation that it has obeyed.
    pub(super) fn release(&mut self, failure: Option<&Error>) {
        self.loans.carried.clear();
        self.loans.derived.clear();
        self.others.iter_mut().for_each(|other| other.loans.derived.clear());
        if failure.is_some_and(|error| error.kind() == ErrorKind::Cancelled) {
            self.cancelled.store(false, Ordering::Relaxed);
        }
    }

    /// Runs a program as one replica.
    pub(super) fn lend_and_run(
        &mut self,
        linked: &Arc<Linked>,
        inputs: &[Option<Lent<'_>>],
        outputs: &mut [&mut [u8]],
        io: Option<&mut StepIo<'_>>,
        link: Link<'_>,
    ) -> Result<()> {
        if self.store.slots.len() < linked.declared {
            self.fill_store()?;
        }
        self.store.claim_states(&linked.states)?;
        let pool = self.device.pool()?;
        for used in &linked.derived {
            let value = self.loans.derived.push_mut(self.held.value(&used.derived, &self.store, pool)?);
            if let Some((number, unpack)) = &used.replaces {
                self.store.slots[*number].replace_by(value, unpack);
            }
        }

        // Neither the outputs nor a new arena have been touched yet, so the system hasn't counted them.
        let growth = self.workspace.growth(linked.executable.needs());
        let untouched = outputs.iter().map(|bytes| bytes.len()).fold(growth, usize::saturating_add);
        check_room(untouched, "the outputs and temporaries")?;
        let mut memory = self.workspace.open(linked.executable.needs())?;
        for &(block, at) in &linked.inputs {
            match at.checked_sub(linked.input_infos.len()) {
                None => memory.lend(block, inputs[at].as_ref().map_or(&[], Lent::bytes)),
                Some(carried) => memory.lend(block, self.loans.carried[carried].bytes()),
            }
        }
        // A pipeline has no blocks for its outputs, and streams them instead.
        let (outputs, streamed) = outputs.split_at_mut(linked.outputs.len());
        linked.outputs.iter().zip(outputs).for_each(|(&block, bytes)| memory.lend_mut(block, bytes));
        linked.constants().for_each(|(block, data)| memory.lend(block, data.bytes()));
        linked.derived.iter().zip(&self.loans.derived).for_each(|(used, data)| memory.lend(used.block, data.bytes()));
        let Store { slots, remote, .. } = &mut self.store;
        let (mut slots, mut next) = (slots.iter_mut(), 0);
        for used in &linked.variables {
            let slot = slots.nth(used.number - next).expect("the store has been filled");
            next = used.number + 1;
            if used.is_written {
                memory.lend_mut(used.block, slot.lend()?.bytes_mut()?);
            } else {
                memory.lend(used.block, slot.lend()?.bytes());
            }
        }

        let Setup { model, options, .. } = &self.shared.compiler.setup;
        let micro_batches = MicroBatches { model, linked, inputs, outputs: streamed, counts: FxHashMap::default() };
        let host = &mut Services { micro_batches, functions: &self.functions, remote, io, link, pool, options };
        let observer = self.watch.observer(linked, options);
        linked.executable.run(&mut memory, &mut Context { pool, host, observer, cancelled: &self.cancelled })
    }
}
