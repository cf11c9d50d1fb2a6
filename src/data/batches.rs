//! Numbered batches.

use super::dataset::Dataset;
use super::order::Shuffle;
use crate::{Error, Result};

/// A [`Dataset`] cut into batches, which are numbered on from one epoch to the next.
///
/// A batch depends only on its number, so a loop from [`batch_count`](crate::TrainingSession::batch_count) resumes where a
/// checkpoint stopped.
#[derive(Debug)]
pub struct Batches<D> {
    data: D,
    examples: usize,
    batch_size: usize,
    per_epoch: usize,
    multiple: usize,
    shuffle: Option<Shuffle>,
}

impl<D: Dataset> Batches<D> {
    /// Batches of the examples in their order. An epoch's last batch has what is left, and so may be short.
    pub fn new(data: D, batch_size: usize) -> Result<Self> {
        let examples = data.examples()?;
        if examples == 0 {
            return Err(Error::new("the data has no examples"));
        } else if batch_size == 0 {
            return Err(Error::new("the batch size is 0, but must be at least 1"));
        }
        Ok(Self { data, examples, batch_size, per_epoch: examples.div_ceil(batch_size), multiple: 1, shuffle: None })
    }

    /// Gives each epoch a random order of its own. A seed gives the same orders on every machine and in every version.
    #[must_use]
    pub fn shuffle(self, seed: u64) -> Self {
        Self { shuffle: Some(Shuffle::new(seed, self.examples)), ..self }
    }

    /// Leaves out each epoch's last batch if it is short. It is an error if that leaves none.
    pub fn drop_last(self) -> Result<Self> {
        let Self { examples, batch_size, .. } = self;
        match examples / batch_size {
            0 => Err(Error::new(format!(
                "`drop_last` leaves no batch: {examples} examples don't fill one of {batch_size}"
            ))),
            per_epoch => Ok(Self { per_epoch, ..self }),
        }
    }

    /// Rounds up the length of every [`Padded`](super::Padded) part, so that there are fewer shapes to compile.
    pub fn pad_to_multiple_of(self, multiple: usize) -> Result<Self> {
        match multiple {
            0 => Err(Error::new("lengths can't be padded to a multiple of 0")),
            _ => Ok(Self { multiple, ..self }),
        }
    }

    /// How many batches an epoch has.
    pub fn per_epoch(&self) -> u64 {
        self.per_epoch as u64
    }

    /// The batch with this number, counting from 0 through all epochs. Those before it cost nothing.
    pub fn get(&self, number: u64) -> D::Batch {
        self.within(number / self.per_epoch(), (number % self.per_epoch()) as usize)
    }

    /// The batches of one epoch, counting from 0.
    pub fn epoch(&self, epoch: u64) -> impl ExactSizeIterator<Item = D::Batch> {
        (0..self.per_epoch).map(move |index| self.within(epoch, index))
    }

    fn within(&self, epoch: u64, index: usize) -> D::Batch {
        let start = index * self.batch_size;
        let places = start..start + self.batch_size.min(self.examples - start);
        let examples = match &self.shuffle {
            Some(shuffle) => shuffle.examples(epoch, places),
            None => places.collect(),
        };
        self.data.batch(&examples, self.multiple)
    }
}
