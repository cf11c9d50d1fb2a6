//! What the host can read of a training session's last step or evaluation.

use std::sync::Arc;

use smallvec::SmallVec;

use super::replicated::as_one_batch;
use super::{Linked, OutputArray};
use crate::training::{GRADIENT_PREFIX, GradientReduction, names};
use crate::types::{Error, Result, TensorData, TensorInfo, bail, ensure, near_miss};

#[derive(Debug, Default)]
pub(super) struct Metrics {
    /// The outputs of the last `step` or `evaluate`, whose arrays the next uses again.
    pub names: Vec<Arc<str>>,
    pub values: Vec<TensorData>,
    pub rates: Vec<Rate>,
}

/// One of the optimiser's learning rates. The host knows it, so it costs the program nothing.
#[derive(Debug)]
pub(super) struct Rate {
    /// The variable that holds it, and what that starts as.
    pub variable: String,
    pub first: f64,
    /// What it was in the last step, with the schedule's factor.
    pub latest: Option<f32>,
}

impl Rate {
    fn metric(&self) -> Option<(&str, f32)> {
        self.variable.strip_prefix(names::RESERVED).zip(self.latest)
    }
}

impl Metrics {
    pub fn metric<A: OutputArray>(&self, name: &str) -> Result<A> {
        let rates = || self.rates.iter().filter_map(Rate::metric);
        let rate = rates().find(|rate| rate.0 == name).map(|(_, rate)| TensorData::from_slice([], &[rate]));
        if let Some(value) = self.find(name).cloned().map(Ok).or(rate) {
            return copy(&value?).map_err(|error| error.context(format_args!("metric '{name}'")));
        }
        ensure!(!self.names.is_empty(), "there are no metrics until a step or an evaluation has succeeded");
        let outputs = self.names[1..].iter().map(|name| &**name).filter(|name| !name.starts_with(GRADIENT_PREFIX));
        let known = Vec::from_iter(outputs.chain(rates().map(|rate| rate.0)));
        let hint = match name {
            names::GRADIENT_NORM_METRIC => {
                "; a step has it if it updates the weights, under the optimiser's `keep_gradient_norm` or `clip_norm`"
                    .into()
            }
            names::LOSS_SCALE_METRIC => "; a step has it if it updates the weights, under `loss_scaling`".into(),
            _ => near_miss(name, &known),
        };
        bail!("there is no metric '{name}', only {known:?}{hint}")
    }

    /// `is_kept` says whether the optimiser asks for it.
    pub fn gradient<A: OutputArray>(&self, name: &str, is_kept: bool) -> Result<A> {
        if let Some(value) = self.find(&format!("{GRADIENT_PREFIX}{name}")) {
            return copy(value).map_err(|error| error.context(format_args!("the gradient of '{name}'")));
        }
        ensure!(is_kept, "the gradient of '{name}' isn't kept; give the optimiser `.keep_gradients({name:?})`");
        let hint = near_miss(name, self.names.iter().filter_map(|name| name.strip_prefix(GRADIENT_PREFIX)));
        bail!(
            "there is no gradient of '{name}': it is there right after a `step`, and for a weight only if that step has \
             updated it{hint}"
        )
    }

    fn find(&self, name: &str) -> Option<&TensorData> {
        self.names.iter().position(|other| **other == *name).map(|position| &self.values[position])
    }

    /// Keeps the replicas' outputs as if they were one batch's. The loss is reduced as its gradients are, and other
    /// scalar floats are averaged.
    pub fn combine(&mut self, linked: &Linked, results: &[TensorData], reduction: GradientReduction) -> Result<()> {
        let combine = |(index, (all, each)): (usize, (&TensorData, &TensorInfo))| {
            // The replicas have summed these already.
            if linked.output_names[index].starts_with(GRADIENT_PREFIX) {
                return TensorData::from_bytes(each.clone(), &all.bytes()[..each.bytes()]);
            }
            if index > 0 && !(each.data_type().is_float() && each.rank() == 0) {
                return Ok(as_one_batch(all, each));
            }
            let numbers = all.to_f64s()?;
            let divisor = if index == 0 && reduction == GradientReduction::Sum { 1 } else { numbers.len() };
            TensorData::from_fn(each.clone(), |_| numbers.iter().sum::<f64>() / divisor as f64)
        };
        self.values = results.iter().zip(&linked.output_infos).enumerate().map(combine).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn room_for(&mut self, linked: &Linked) -> Result<SmallVec<[&mut [u8]; 8]>, Error> {
        if !self.values.iter().map(TensorData::info).eq(&linked.output_infos) {
            self.values = linked.output_infos.iter().cloned().map(TensorData::zeros).collect::<Result<_>>()?;
        }
        self.values.iter_mut().map(TensorData::bytes_mut).collect()
    }
}

fn copy<A: OutputArray>(value: &TensorData) -> Result<A> {
    let mut buffer = A::allocate(std::slice::from_ref(value.info()))?;
    A::bytes(&mut buffer).into_iter().for_each(|bytes| bytes.copy_from_slice(value.bytes()));
    Ok(A::finish(buffer))
}
