//! A step of several batches, with arrays by name.

use std::collections::BTreeMap;
use std::ops::DerefMut;
use std::sync::Arc;

use super::arrays::LentList;
use super::fit::converted;
use super::replicated::{Division, stacked};
use super::{Arrays, Lent, Linked, Session, StepIo};
use crate::compile::{AnchorReturnType, SyntheticDataMode, Variant};
use crate::primitives::{Function, Primitive};
use crate::program::Request;
use crate::types::{DataType, Dims, Result, TensorData, bail, ensure, near_miss};

/// What one batch gave, by name.
pub(super) type Batch = Vec<(Arc<str>, TensorData)>;

/// Runs a step. `batch` is called once for each index of `inner`, within each of the data flow's batches, or with
/// a pipeline once for as many as that takes.
pub(super) fn step<S: DerefMut<Target = Session>>(
    session: &mut S,
    mut io: StepIo<'_>,
    inner: &[usize],
    mut batch: impl FnMut(&mut S, &[Option<Lent<'_>>], &mut StepIo<'_>) -> Result<Batch>,
) -> Result<Arrays> {
    let shared = session.shared.clone();
    let data_flow = &shared.compiler.setup.data_flow;
    let (batches, each) = (data_flow.batches_per_step(), inner.iter().product::<usize>());
    let mut kept = BTreeMap::<Arc<str>, (DataType, TensorData)>::new();
    let mut anchors = Vec::new();
    session.watch.begin_step();
    for first in (0..batches * each).step_by(shared.compiler.pipeline_depth) {
        let inputs = session.next_micro_batches(&mut io, &leading(batches, inner))?;
        let results = batch(session, &inputs, &mut io)?;
        anchors =
            results[..results.len() / shared.compiler.pipeline_depth].iter().map(|(name, _)| name.clone()).collect();
        for (position, (name, value)) in results.into_iter().enumerate() {
            let index = first + position / anchors.len();
            match data_flow.return_type(&name) {
                AnchorReturnType::EveryN(period) if !(index / each + 1).is_multiple_of(period) => {}
                AnchorReturnType::All | AnchorReturnType::EveryN(_) => io.give(&name, value)?,
                AnchorReturnType::Final => _ = kept.insert(name, (value.data_type(), value)),
                AnchorReturnType::Sum => {
                    let (data_type, earlier) = (value.data_type(), kept.remove(&name).map(|(_, sum)| sum));
                    let sum = added(earlier, value).map_err(|error| error.context(format_args!("anchor '{name}'")))?;
                    kept.insert(name, (data_type, sum));
                }
            }
        }
    }
    kept.into_iter().try_for_each(|(name, (data_type, value))| io.give(&name, converted(value, data_type)?))?;

    let mut returned = Arrays::new();
    for (name, items) in io.results {
        let is_anchor = anchors.iter().any(|anchor| **anchor == name);
        let axes = if is_anchor {
            anchor_axes(data_flow.return_type(&name), batches, inner)
        } else {
            leading(items.len(), &[])
        };
        let array = stack(items, &axes).map_err(|error| error.context(format_args!("'{name}'")))?;
        match &mut io.destination {
            Some(arrays) if arrays.contains(&name) => {
                let (given, found) = (arrays[&name].info(), array.info());
                ensure!(given == found, "the array for '{name}' is {given}, but the run gives {found}");
                arrays.insert(name, array)
            }
            _ => returned.insert(name, array),
        };
    }
    Ok(returned)
}

/// Floats are summed in `f64`, since a sum of halves stops growing after some hundreds of batches.
fn added(sum: Option<TensorData>, term: TensorData) -> Result<TensorData> {
    let term = if term.data_type().is_float() { converted(term, DataType::F64)? } else { term };
    match sum {
        Some(sum) => Primitive::Map(Function::Add).evaluate(&[sum, term]),
        None => Ok(term),
    }
}

/// The axes that come before a batch's own. Those of length 1 are left out.
fn leading(batches: usize, inner: &[usize]) -> Dims {
    [batches].iter().chain(inner).copied().filter(|&length| length != 1).collect()
}

fn anchor_axes(return_type: AnchorReturnType, batches: usize, inner: &[usize]) -> Dims {
    match return_type {
        AnchorReturnType::All => leading(batches, inner),
        AnchorReturnType::EveryN(period) => leading(batches / period, inner),
        AnchorReturnType::Final | AnchorReturnType::Sum => Dims::new(),
    }
}

fn stack(mut items: Vec<TensorData>, leading: &[usize]) -> Result<TensorData> {
    let item = items[0].info().clone();
    if items.len() == 1 {
        return Ok(items.remove(0));
    }
    if let Some(other) = items.iter().find(|other| *other.info() != item) {
        bail!("one batch gives {item} and another {}, which make no array; take them with `output_with`", other.info());
    }
    let mut stacked = TensorData::zeros(item.with_shape([leading, item.shape()].concat()))?;
    let rows = stacked.bytes_mut()?.chunks_mut(item.bytes().max(1));
    rows.zip(&items).for_each(|(row, item)| row.copy_from_slice(item.bytes()));
    Ok(stacked)
}

impl Session {
    /// Zeroed arrays of the types and shapes that a `run` returns its anchors in.
    pub fn init_anchor_arrays(&mut self) -> Result<Arrays> {
        let linked = self.specialise_for(self.anchored(0), &self.setup().declared_inputs()?, None)?;
        let data_flow = &self.setup().data_flow;
        let zeros = |index: usize| {
            let name = &linked.output_names[index];
            let info = stacked(&linked.output_infos[index], self.options().seen_replicas().len());
            let axes =
                anchor_axes(data_flow.return_type(name), data_flow.batches_per_step(), &self.options().micro_batches());
            Ok((&**name, TensorData::zeros(info.with_shape([&axes, info.shape()].concat()))?))
        };
        linked.returned().map(zeros).collect()
    }

    /// The variant of an entry that `run` uses.
    pub(super) fn anchored(&self, entry: usize) -> Variant {
        let is_anchored = !self.setup().data_flow.anchors.is_empty();
        Variant { entry, is_anchored, micro_batches: self.shared.compiler.pipeline_depth }
    }

    /// Runs one batch, and gives what `run` returns of it.
    pub(super) fn run_batch(
        &mut self,
        variant: Variant,
        inputs: &[Option<Lent<'_>>],
        io: &mut StepIo<'_>,
    ) -> Result<Batch> {
        let (linked, outputs) = if self.is_replicated() {
            self.run_replicas(variant, inputs, Division::Stacked, Some(io))?
        } else {
            let linked = self.specialise(variant, inputs)?;
            self.check_names(&linked, io)?;
            (linked.clone(), self.execute_into(&linked, inputs, Some(io))?)
        };
        Ok(linked.returned().map(|index| (linked.output_names[index].clone(), outputs[index].clone())).collect())
    }

    /// The inputs of as many micro-batches as a program takes at once.
    fn next_micro_batches<'a>(&self, io: &mut StepIo<'a>, leading: &[usize]) -> Result<LentList<'a>> {
        let infos =
            |inputs: &[Option<Lent<'_>>]| Vec::from_iter(inputs.iter().flatten().map(|input| input.info().clone()));
        let mut all = self.next_inputs(io, leading)?;
        for _ in 1..self.shared.compiler.pipeline_depth {
            let next = self.next_inputs(io, leading)?;
            let (first, found) = (infos(&all[..next.len()]), infos(&next));
            ensure!(
                first == found,
                "a pipeline's micro-batches must be alike, but one is {first:?} and another {found:?}"
            );
            all.extend(next);
        }
        Ok(all)
    }

    fn next_inputs<'a>(&self, io: &mut StepIo<'a>, leading: &[usize]) -> Result<LentList<'a>> {
        if self.options().synthetic_data_mode != SyntheticDataMode::Off && io.sources.is_empty() {
            let infos = self.setup().declared_inputs()?;
            return Ok(infos.into_iter().map(|info| Some(Lent::Borrowed(info?, &[]))).collect());
        }
        let mut inputs = LentList::new();
        for spec in self.model().inputs() {
            let (name, input) = (&spec.name, io.next_batch(&spec.name, leading)?);
            if input.is_none() && !spec.is_optional {
                bail!(
                    "the StepIo has nothing for input '{name}', only for {:?}",
                    io.sources.keys().collect::<Vec<_>>()
                );
            }
            inputs.push(input);
        }
        self.arrange(inputs)
    }

    /// Fails if `io` has a name that the program doesn't, or lacks a stream.
    pub(super) fn check_names(&self, linked: &Linked, io: &StepIo<'_>) -> Result<()> {
        let mut taken: Vec<&str> = self.model().inputs().iter().map(|spec| &*spec.name).collect();
        let mut given: Vec<&str> = linked.returned().map(|index| &*linked.output_names[index]).collect();
        for request in &linked.requests {
            match request {
                Request::Load(name, _) => taken.push(name),
                Request::Store(name, _) => given.push(name),
                _ => {}
            }
        }
        if let Some(name) = io.sources.keys().find(|name| !taken.contains(&name.as_str())) {
            bail!("there is no input or stream '{name}'{}", near_miss(name, taken));
        }
        let mut wanted =
            io.callbacks.keys().map(String::as_str).chain(io.destination.iter().flat_map(|arrays| arrays.names()));
        match wanted.find(|name| !given.contains(name)) {
            Some(name) => bail!("there is no anchor or stream '{name}'{}", near_miss(name, given)),
            None => Ok(()),
        }
    }
}
