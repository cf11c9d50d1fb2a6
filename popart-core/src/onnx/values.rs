//! What flows between a file's nodes.
//!
//! Sequences and optionals exist only while tracing. How long a sequence is, and whether an optional holds anything, is then
//! known just as a shape is, so devices see nothing but tensors.

use std::rc::Rc;

use crate::ir::{Slots, Tensor};
use crate::ops::basis::{concatenate, reshape_axes, sliced, squeezed};
use crate::types::{Result, bail, ensure};

/// The most rounds of a loop, or elements of a sequence, that are recorded one by one.
pub const MAX_UNROLLED: usize = 100_000;

/// An optional is what it holds.
#[derive(Clone)]
pub enum Value {
    Tensor(Tensor),
    Sequence(Sequence),
    Nothing,
}

impl Value {
    fn kind(&self) -> &'static str {
        match self {
            Self::Tensor(_) => "a tensor",
            Self::Sequence(_) => "a sequence",
            Self::Nothing => "nothing",
        }
    }

    pub fn tensor(&self) -> Result<Tensor> {
        if let Self::Tensor(tensor) = self {
            Ok(*tensor)
        } else {
            bail!("expected a tensor, but found {}", self.kind())
        }
    }

    pub fn sequence(&self) -> Result<&Sequence> {
        if let Self::Sequence(it) = self { Ok(it) } else { bail!("expected a sequence, but found {}", self.kind()) }
    }
}

/// Values that must all be tensors.
pub fn tensors(values: &[Value]) -> Result<Vec<Tensor>> {
    values.iter().map(Value::tensor).collect()
}

/// What an op can give.
pub trait Values {
    fn into_values(self) -> Vec<Value>;
}

impl<T: Slots<Tensor>> Values for T {
    fn into_values(self) -> Vec<Value> {
        self.into_slots().into_iter().flatten().map(Value::Tensor).collect()
    }
}

impl Values for Vec<Value> {
    fn into_values(self) -> Self {
        self
    }
}

impl Values for Sequence {
    fn into_values(self) -> Vec<Value> {
        vec![Value::Sequence(self)]
    }
}

/// A list of tensors, held as stacks whose rows are its elements.
///
/// What a split or a loop makes is one stack. So the graph doesn't grow with its length, and an index can be left to the device.
#[derive(Clone, Default)]
pub struct Sequence {
    /// Each has a row at least, and is kept with the number of them.
    stacks: Rc<Vec<(Tensor, usize)>>,
    /// Inside a loop on the device, the stacks follow what earlier rounds have added to this input of the body.
    after: Option<usize>,
}

impl Sequence {
    pub fn of_stacks(stacks: impl IntoIterator<Item = Tensor>) -> Self {
        Self::default().extended(stacks)
    }

    pub fn of(elements: impl IntoIterator<Item = Tensor>) -> Self {
        Self::of_stacks(elements.into_iter().map(as_stack))
    }

    /// What a loop's body takes as this input when it is recorded once for all rounds. It can only be added to.
    pub fn carried(input: usize) -> Self {
        Self { after: Some(input), ..Self::default() }
    }

    /// What one round has added to that, unless it has added nothing.
    pub fn added_to(&self, input: usize) -> Result<Option<Tensor>> {
        ensure!(self.after == Some(input), "a round replaces a sequence");
        let stack = Self { after: None, ..self.clone() }.stacked()?;
        ensure!(stack.is_some() || self.stacks.is_empty(), "a round adds elements of several shapes");
        Ok(stack)
    }

    /// The same, followed by the rows of more stacks.
    pub fn extended(&self, stacks: impl IntoIterator<Item = Tensor>) -> Self {
        let more = stacks.into_iter().map(|stack| (stack, stack.dim(0))).filter(|(_, rows)| *rows > 0);
        Self { stacks: Rc::new(self.stacks.iter().copied().chain(more).collect()), after: self.after }
    }

    fn counted(&self) -> Result<&[(Tensor, usize)]> {
        ensure!(self.after.is_none(), "it reads a sequence that changes from round to round");
        Ok(&self.stacks)
    }

    pub fn stacks(&self) -> Result<impl Iterator<Item = Tensor>> {
        Ok(self.counted()?.iter().map(|(stack, _)| *stack))
    }

    pub fn length(&self) -> Result<usize> {
        Ok(self.counted()?.iter().map(|(_, rows)| *rows).fold(0, usize::saturating_add))
    }

    /// All its elements as one stack, if it has any and they are alike.
    pub fn stacked(&self) -> Result<Option<Tensor>> {
        let stacks = Vec::from_iter(self.stacks()?);
        let is_alike = stacks.array_windows().all(|[a, b]| a.info().with_length(0, 0) == b.info().with_length(0, 0));
        Ok((is_alike && !stacks.is_empty()).then(|| concatenate(&stacks, 0)))
    }

    /// The stacks that hold its elements from `start` up to `end`.
    pub fn part(&self, start: usize, end: usize) -> Result<Vec<Tensor>> {
        let (mut part, mut first) = (Vec::new(), 0);
        for &(stack, rows) in self.counted()? {
            let [from, to] = [start, end].map(|bound| bound.saturating_sub(first).min(rows));
            part.extend((from < to).then(|| sliced(stack, 0, from, to - from)));
            first = first.saturating_add(rows);
        }
        Ok(part)
    }

    pub fn elements(&self) -> Result<Vec<Tensor>> {
        ensure!(self.length()? <= MAX_UNROLLED, "the sequence has more than {MAX_UNROLLED} elements");
        let rows = |&(stack, rows): &(Tensor, usize)| (0..rows).map(move |at| squeezed(sliced(stack, 0, at, 1), &[0]));
        Ok(self.stacks.iter().flat_map(rows).collect())
    }
}

/// A stack of one element.
pub fn as_stack(element: Tensor) -> Tensor {
    reshape_axes(element, 0, 0, &[1])
}
