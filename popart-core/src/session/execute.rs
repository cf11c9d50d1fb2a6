//! Running a program.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use popart_kernels::memory::expect_to_allocate;
use rustc_hash::FxHashMap;

use super::arrays::LentList;
use super::host::Services;
use super::pipelined::MicroBatches;
use super::replicated::{Division, as_one_batch};
use super::store::Store;
use super::{Inputs, Lent, Linked, Outputs, Session, StepIo};
use crate::compile::{Setup, Variant};
use crate::replicas::Link;
use crate::runtime::Context;
use crate::trace::FLAT_LIST;
use crate::types::memory::check_room;
use crate::types::{Error, ErrorKind, Result, TensorInfo, ensure};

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

    /// Puts inputs that are given in order at their positions among the model's, and the elements of lists after those.
    pub(super) fn arrange<'a>(&self, given: LentList<'a>) -> Result<LentList<'a>> {
        let (specs, mut inputs) = (self.model().inputs(), given);
        if inputs.len() != specs.len() {
            let given = std::mem::replace(&mut inputs, smallvec::smallvec![None; specs.len()]);
            let is_flat = given.len() > specs.len() && given.iter().flatten().all(|input| input.info().rank() == 0);
            let positions = self
                .model()
                .positions(given.len())
                .map_err(|error| if is_flat { error.note(FLAT_LIST) } else { error });
            positions?.zip(given).for_each(|(position, input)| inputs[position] = input);
        }
        let mut elements = Vec::new();
        for (spec, input) in specs.iter().zip(&mut inputs) {
            match input {
                Some(Lent::List(_, list)) if spec.is_sequence => elements.extend(list.drain(..).map(Some)),
                Some(Lent::List(_, list)) => {
                    ensure!(list.len() < 2, "input '{}' must be {spec}, but is a list of {}", spec.name, list.len());
                    *input = list.pop();
                }
                _ => {}
            }
            elements.extend(spec.is_sequence.then_some(None));
        }
        if elements.iter().any(Option::is_some) {
            let is_whole = !self.is_replicated() && self.shared.compiler.pipeline_depth == 1;
            ensure!(is_whole, "replicas and pipelines take a sequence as the rows of one array, and not as a list");
            inputs.extend(elements);
        }
        Ok(inputs)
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
        let (model, count) = (self.model().name(), self.model().output_lengths(names).count());
        let asked = O::COUNT.unwrap_or(count);
        ensure!(asked == count, "{model} has {count} outputs, but {asked} were asked for");
        expect_to_allocate(infos.iter().map(TensorInfo::bytes));
        let (mut latest, mut taken) = (0..0, 0);
        let buffers = O::allocate_all(&mut self.model().output_lengths(names).map(|length| {
            (latest, taken) = (latest.end..latest.end + length, taken + 1);
            &infos[latest.clone()]
        }));
        buffers.map_err(|error| match &names[latest] {
            [name] => error.context(format_args!("output '{name}'")),
            _ => error.context(format_args!("output '{}'", self.model().output_name(taken - 1))),
        })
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
        let (mut memory, timing) = self.workspace.open(linked.executable.needs())?;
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
        linked.executable.run(&mut memory, &mut Context { pool, host, observer, timing, cancelled: &self.cancelled })
    }
}
