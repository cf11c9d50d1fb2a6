//! Finding the program for some inputs: among the recent ones, in the cache, in a family, or else by compiling.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::families::Prober;
use super::stages::Stages;
use super::{Lent, Linked, Session, Shared};
use crate::compile::Variant;
use crate::types::{Result, TensorInfo, lock};

/// How many programs a session finds without the cache.
const RECENT: usize = 4;

impl Session {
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
        let resized = candidates.is_empty().then(|| self.resized(variant, infos)).flatten();
        let linked = match resized {
            Some(linked) => linked,
            None => {
                let stages = Stages::new(self, (variant, infos), inputs.unwrap_or_default(), candidates);
                let linked = stages.run().inspect_err(|error| self.release(Some(error)))?;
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
}
