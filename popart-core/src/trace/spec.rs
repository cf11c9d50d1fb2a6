//! How a model declares its inputs and outputs.

use std::fmt;

use crate::types::{DataType, Error, Result, TensorInfo, ensure};

/// What to tell a user who seems to have passed numbers as they lie in memory.
pub const FLAT_LIST: &str = "a `Vec` or a slice of numbers has no shape, and counts as that many scalar inputs: pass \
    `ndarray::aview1(&values)`, or `Array2::from_shape_vec((rows, columns), values)?`";

/// An input or an output of a model, as it is declared.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorSpec {
    /// Its name.
    pub name: String,
    /// Its element type, unless that is open.
    pub data_type: Option<DataType>,
    /// Its dimensions, unless even their number is open.
    pub shape: Option<Vec<Dimension>>,
    /// Whether it can be left out.
    pub is_optional: bool,
    /// Whether the model then has a value of its own, which is a file's initializer.
    pub has_default: bool,
    /// Whether it is a list of arrays, each of this type and shape.
    pub is_sequence: bool,
    /// For an output that its file declares as text, the texts that its numbers are positions in. For one that it declares
    /// as maps from classes to scores, the class of each column.
    pub labels: Vec<String>,
    /// Whether any array of one element will do for a scalar.
    pub(crate) is_lenient: bool,
    pub(crate) rest: Option<Rest>,
}

/// A shape of any rank: `[before, ..name, after]`. The name may be empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rest {
    pub before: Vec<Dimension>,
    pub name: String,
    pub after: Vec<Dimension>,
}

/// A dimension of a [`TensorSpec`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dimension {
    /// This length.
    Fixed(usize),
    /// Whatever length the input has. The name, which may be empty, is for people.
    Open(String),
}

impl TensorSpec {
    #[doc(hidden)]
    pub fn new(name: &str, data_type: Option<DataType>, shape: Option<Vec<Dimension>>, is_optional: bool) -> Self {
        let (has_default, is_sequence, labels, is_lenient, rest) = Default::default();
        Self { name: name.into(), data_type, shape, is_optional, has_default, is_sequence, labels, is_lenient, rest }
    }

    /// The name of its element at an index, if it is a sequence, and otherwise its own.
    #[doc(hidden)]
    pub fn element_name(&self, index: usize) -> String {
        if self.is_sequence { format!("{}[{index}]", self.name) } else { self.name.clone() }
    }

    /// The index of its element of this name.
    #[doc(hidden)]
    pub fn element_index(&self, name: &str) -> Option<usize> {
        match name.strip_prefix(&self.name)? {
            index if self.is_sequence => index.strip_prefix('[')?.strip_suffix(']')?.parse().ok(),
            rest => rest.is_empty().then_some(0),
        }
    }

    /// Its dimensions when it has this shape. Those of a `..lead` are `lead_0`, `lead_1` and so on.
    pub(crate) fn dimensions(&self, given: &[usize]) -> Vec<Dimension> {
        let Some(Rest { before, name, after }) = &self.rest else {
            let rows = self.is_sequence.then(|| Dimension::Open(String::new()));
            return rows.into_iter().chain(self.shape.iter().flatten().cloned()).collect();
        };
        let middle = given.get(before.len()..given.len().saturating_sub(after.len())).unwrap_or_default();
        let dimension = |(at, &length)| match name.is_empty() {
            true => Dimension::Fixed(length),
            false => Dimension::Open(format!("{name}_{at}")),
        };
        [&before[..], &Vec::from_iter(middle.iter().enumerate().map(dimension)), after].concat()
    }

    /// Its type and shape, if nothing about them is open.
    pub fn info(&self) -> Option<TensorInfo> {
        let length =
            |dimension: &Dimension| if let Dimension::Fixed(length) = dimension { Some(*length) } else { None };
        let shape = self.shape.as_ref().filter(|_| !self.is_sequence)?;
        Some(TensorInfo::new(self.data_type?, shape.iter().map(length).collect::<Option<Vec<_>>>()?))
    }

    /// An array that is given for a sequence has its elements along the first axis.
    pub(crate) fn check(&self, given: Option<&TensorInfo>) -> Result<()> {
        let Some(given) = given else {
            ensure!(self.is_optional, "input '{}' is missing", self.name);
            return Ok(());
        };
        let fits = match given.shape() {
            _ if !self.is_sequence => self.admits(given),
            [] => false,
            [0] => true,
            [_, row @ ..] => self.admits(&given.with_shape(row)),
        };
        if fits {
            return Ok(());
        }
        let error = Error::new(format!("input '{}' must be {self}, but is {given}", self.name));
        let needs_axes = self.shape.as_ref().is_some_and(|shape| !shape.is_empty());
        Err(if needs_axes && given.rank() == 0 { error.note(FLAT_LIST) } else { error })
    }

    /// Whether it, or each of its elements if it is a sequence, can have this type and shape.
    pub(super) fn admits(&self, given: &TensorInfo) -> bool {
        let fits = |(dimension, length): (&Dimension, &usize)| !matches!(dimension, Dimension::Fixed(fixed) if fixed != length);
        let all_fit = |shape: &[_]| shape.len() == given.rank() && shape.iter().zip(given.shape()).all(fits);
        let is_as_scalar = |shape: &[_]| self.is_lenient && shape.is_empty() && given.elements() == 1;
        self.shape.as_deref().is_none_or(|shape| all_fit(shape) || is_as_scalar(shape))
            && self.data_type.is_none_or(|data_type| data_type == given.data_type())
    }
}

/// Its type, as `graph!` spells it.
impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dimension = |dimension: &Dimension| match dimension {
            Dimension::Fixed(length) => length.to_string(),
            Dimension::Open(name) => if name.is_empty() { "_" } else { name }.into(),
        };
        let shape =
            self.shape.as_ref().map_or("..".into(), |shape| shape.iter().map(dimension).collect::<Vec<_>>().join(", "));
        let prefix = if self.is_sequence { "a sequence of " } else { "" };
        write!(f, "{prefix}{}[{shape}]", self.data_type.map_or("_", DataType::name))
    }
}
