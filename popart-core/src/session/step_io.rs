//! The arrays and callbacks of one `run`.

use std::collections::BTreeMap;
use std::fmt;

use super::{Arrays, InputArray, Lent};
use crate::types::{Dims, Result, TensorData, TensorInfo, bail, catch_panic, ensure};

/// Where a `run` gets its inputs and streams from, and where their results go, all by name.
///
/// An array for an input holds all the batches of the step, along a first axis that is left out if there is one batch.
/// An array for a `host_load` holds one item, or several along a first axis.
#[derive(Default)]
#[must_use]
pub struct StepIo<'a> {
    pub(super) sources: BTreeMap<String, Feed<'a>>,
    pub(super) callbacks: BTreeMap<String, Box<dyn FnMut(TensorData) -> Result<()> + Send + 'a>>,
    pub(super) destination: Option<&'a mut Arrays>,
    /// The items for each name that has no callback.
    pub(super) results: BTreeMap<String, Vec<TensorData>>,
}

pub(super) enum Feed<'a> {
    /// An array, and how many items have been taken from it.
    Array(Lent<'a>, usize),
    Callback(Box<dyn FnMut() -> Result<TensorData> + Send + 'a>),
}

impl<'a> StepIo<'a> {
    /// No inputs yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Feeds an input or a stream from an array.
    pub fn input(mut self, name: &str, array: &'a impl InputArray) -> Self {
        self.sources.extend(array.lend().map(|array| (name.into(), Feed::Array(array, 0))));
        self
    }

    /// Feeds an input or a stream from a function, which is called for each batch or item as it is needed.
    pub fn input_with<A: Into<TensorData>>(
        mut self,
        name: &str,
        mut next: impl FnMut() -> Result<A> + Send + 'a,
    ) -> Self {
        self.sources.insert(name.into(), Feed::Callback(Box::new(move || next().map(Into::into))));
        self
    }

    /// Gives an anchor's or a stream's values to a function, one by one as they come, instead of returning them.
    pub fn output_with(mut self, name: &str, take: impl FnMut(TensorData) -> Result<()> + Send + 'a) -> Self {
        self.callbacks.insert(name.into(), Box::new(take));
        self
    }

    /// Puts the results of these names in these arrays, instead of returning them. Types and shapes must match, as those
    /// from [`init_anchor_arrays`](super::Session::init_anchor_arrays) do.
    pub fn outputs(mut self, arrays: &'a mut Arrays) -> Self {
        self.destination = Some(arrays);
        self
    }

    /// The next batch of an input, if it is given. An array has `leading` axes before the batch's own.
    pub(super) fn next_batch(&mut self, name: &str, leading: &[usize]) -> Result<Option<Lent<'a>>> {
        let item = |whole: &TensorInfo| match whole.shape().strip_prefix(leading) {
            Some(shape) => Ok(whole.with_shape(shape)),
            None => bail!("it is {whole}, but must start with {leading:?}, for the batches of a step"),
        };
        let batch = self.sources.get_mut(name).map(|source| source.next(item)).transpose();
        batch.map_err(|error| error.context(format_args!("input '{name}'")))
    }

    /// The next item of a stream.
    pub(super) fn next_item(&mut self, name: &str, info: &TensorInfo) -> Result<Lent<'a>> {
        let Some(source) = self.sources.get_mut(name) else { bail!("the StepIo has nothing for stream '{name}'") };
        let item = |whole: &TensorInfo| {
            let extra = whole.rank().saturating_sub(info.rank());
            Ok(whole.with_shape(&whole.shape()[extra..]))
        };
        let item = source.next(item).map_err(|error| error.context(format_args!("stream '{name}'")))?;
        ensure!(item.info() == info, "stream '{name}' has items of {info}, but was given {}", item.info());
        Ok(item)
    }

    /// Passes on an item of an anchor or a stream.
    pub(super) fn give(&mut self, name: &str, item: TensorData) -> Result<()> {
        match self.callbacks.get_mut(name) {
            Some(take) => {
                catch_panic(|| take(item)).map_err(|error| error.context(format_args!("the callback for '{name}'")))
            }
            None => {
                self.results.entry(name.into()).or_default().push(item);
                Ok(())
            }
        }
    }
}

impl<'a> Feed<'a> {
    /// `item` says what one item of an array is.
    fn next(&mut self, item: impl FnOnce(&TensorInfo) -> Result<TensorInfo>) -> Result<Lent<'a>> {
        let (array, taken) = match self {
            Self::Callback(next) => return catch_panic(next).map(Lent::Owned),
            Self::Array(array, taken) => (array, taken),
        };
        let info = item(array.info())?;
        let leading: Dims = array.info().shape()[..array.info().rank() - info.rank()].into();
        ensure!(*taken < leading.iter().product(), "its array has run out, after {taken} items");
        let bytes = *taken * info.bytes()..(*taken + 1) * info.bytes();
        *taken += 1;
        Ok(match array {
            _ if leading.is_empty() => array.clone(),
            Lent::List(..) => bail!("a `Sequence` is one batch's"),
            Lent::Borrowed(_, all) => Lent::Borrowed(info, &all[bytes]),
            Lent::Owned(all) => Lent::Owned(TensorData::from_bytes(info, &all.bytes()[bytes])?),
        })
    }
}

impl fmt::Debug for StepIo<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StepIo").field("inputs", &self.sources.keys()).finish_non_exhaustive()
    }
}
