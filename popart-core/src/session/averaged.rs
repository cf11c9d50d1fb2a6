//! Using the moving average of a training session's weights.

use super::fit::converted;
use super::sharing::borrowing;
use super::training::first;
use super::{Arrays, Inputs, TrainingSession};
use crate::training::names;
use crate::types::{Result, TensorData, ensure};

impl TrainingSession {
    /// As [`read_weights`](super::Session::read_weights), with each trained weight's
    /// [`moving_average`](crate::training::Optimizer::moving_average) in its place. Frozen weights and buffers are as they are now.
    pub fn averaged_weights(&mut self) -> Result<Arrays> {
        borrowing(self, |this| {
            let mut weights = this.read_weights()?;
            for (number, average) in this.averages()? {
                weights.insert(&*this.store.slots[number].variable.name, average);
            }
            Ok(weights)
        })
    }

    /// As [`evaluate`](Self::evaluate), with the [`averaged_weights`](Self::averaged_weights).
    pub fn evaluate_averaged(&mut self, inputs: impl Inputs) -> Result<f32> {
        borrowing(self, |this| {
            if !this.discover_variables()? {
                // Only a run gives the weights their shapes.
                this.evaluate_borrowed(&inputs)?;
            }
            let averages = this.averages()?;
            let own = averages.iter().map(|&(number, _)| Ok((number, this.whole_value(number)?)));
            let own = own.collect::<Result<_>>()?;
            let loss = this.set_slots(averages).and_then(|()| this.evaluate_borrowed(&inputs));
            this.set_slots(own).and(loss)
        })
    }

    /// The number of each weight that has been averaged, and its average in its own type.
    fn averages(&mut self) -> Result<Vec<(usize, TensorData)>> {
        ensure!(
            self.trainer.optimizer.averages(),
            "the weights have no average: give the optimiser a `moving_average`"
        );
        self.settle_writes(|it| it.per_group().is_some() || it.name.starts_with(&names::state(names::AVERAGE, "")))?;
        let mut averages = Vec::new();
        for (number, slot) in self.store.slots.iter().enumerate() {
            let [count, average] =
                [names::AVERAGE_COUNT, names::AVERAGE].map(|it| names::state(it, &slot.variable.name));
            if self.variable(&count).is_some_and(|count| first(&count) > 0.0) {
                let loaded = || self.store.early.get(&average).cloned();
                let average = self.number(&average).map_or_else(loaded, |number| self.whole_value(number))?;
                let (name, info) = (&slot.variable.name, average.info());
                ensure!(info.shape() == slot.variable.whole().shape(), "the average of '{name}' was loaded as {info}");
                averages.push((number, converted(average, slot.variable.info.data_type())?));
            }
        }
        Ok(averages)
    }

    fn set_slots(&mut self, values: Vec<(usize, TensorData)>) -> Result<()> {
        values.into_iter().try_for_each(|(number, data)| self.store.set(number, data))
    }
}
