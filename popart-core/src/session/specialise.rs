//! Finding the program for some inputs, first of all among those that ran last.

use std::sync::Arc;

use super::stages::Stages;
use super::{Lent, Linked, Session};
use crate::compile::Variant;
use crate::types::{Result, TensorInfo};

/// How many programs a session finds without the cache.
const RECENT: usize = 4;

impl Session {
    /// The program for these inputs, which list all of the model's for each micro-batch.
    pub(super) fn specialise(&mut self, variant: Variant, inputs: &[Option<Lent<'_>>]) -> Result<Arc<Linked>> {
        loop {
            let linked = self.find_program(variant, inputs)?;
            if self.claim_weights(&linked)? {
                return Ok(linked);
            }
        }
    }

    fn find_program(&mut self, variant: Variant, inputs: &[Option<Lent<'_>>]) -> Result<Arc<Linked>> {
        let inputs = &inputs[..inputs.len() / variant.micro_batches];
        let infos = || inputs.iter().map(|input| input.as_ref().map(Lent::info));
        let suits = |it: &Arc<Linked>| {
            it.variant == variant
                && it.stages.is_empty()
                && it.input_infos.len() == inputs.len()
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
        let run = |this: &mut Self| Stages::new(this, (variant, infos), inputs.unwrap_or_default()).run();
        let linked = self.borrowing(run).inspect_err(|error| self.release(Some(error)))?;
        self.recent.retain(|other| !Arc::ptr_eq(other, &linked));
        self.recent.truncate(RECENT - 1);
        self.recent.insert(0, linked.clone());
        self.held.prune();
        self.others.iter_mut().for_each(|other| other.held.prune());
        Ok(linked)
    }
}
