//! Constants that follow a dimension: the patterns that a file can compute, each from a few parameters.

use super::fit::{Fitter, is_close, varies};
use super::formula::Formula;
use crate::types::{Result, TensorData, TensorInfo};

/// The most elements that are fitted one by one.
const MAX_LISTED: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Each element is a parameter, and the shape is fixed.
    Listed,
    /// The first element, and what a step along each axis adds. So are a fill, a count and a table of distances.
    Ramp,
    /// Of the last two axes: a diagonal, the value on and below it, and the value above it.
    Triangle,
}

pub struct Table {
    pub pattern: Pattern,
    pub lengths: Vec<Formula>,
    pub parameters: Vec<Formula>,
}

impl Table {
    /// The table that is each of these constants in its own trace.
    pub fn fit(constants: &[&TensorData], fitter: &mut Fitter) -> Option<Self> {
        let info = constants[0].info();
        let length = |axis| fitter.integer(&Vec::from_iter(constants.iter().map(|it| it.shape()[axis] as i64)));
        let lengths = (0..info.rank()).map(length).collect::<Option<Vec<_>>>()?;
        let is_list = info.elements() <= MAX_LISTED && !varies(&Vec::from_iter(constants.iter().map(|it| it.shape())));
        let patterns = if is_list { &[Pattern::Listed][..] } else { &[Pattern::Ramp, Pattern::Triangle] };
        patterns.iter().find_map(|&pattern| {
            let found = constants.iter().map(|data| pattern.parameters(data)).collect::<Option<Vec<_>>>()?;
            let fit = |at: usize| fitter.number(&Vec::from_iter(found.iter().map(|it| it[at])), info.data_type());
            Some(Self {
                pattern,
                lengths: lengths.clone(),
                parameters: (0..found[0].len()).map(fit).collect::<Option<_>>()?,
            })
        })
    }
}

impl Pattern {
    pub fn constant(self, info: TensorInfo, parameters: &[f64]) -> Result<TensorData> {
        TensorData::from_fn(info.clone(), |index| self.element(info.shape(), parameters, index))
    }

    fn element(self, shape: &[usize], parameters: &[f64], index: usize) -> f64 {
        match (self, shape) {
            (Self::Listed, _) => parameters[index],
            (Self::Triangle, [.., rows, columns]) => {
                let diagonal = (index % columns) as f64 - (index / columns % rows) as f64;
                parameters[if diagonal <= parameters[0] { 1 } else { 2 }]
            }
            _ => {
                let (mut value, mut rest) = (parameters[0], index);
                for (length, step) in shape.iter().zip(&parameters[1..]).rev() {
                    (value, rest) = (value + step * (rest % length) as f64, rest / length);
                }
                value
            }
        }
    }

    /// The parameters of a constant, if it has this pattern.
    fn parameters(self, data: &TensorData) -> Option<Vec<f64>> {
        let (values, shape) = (data.to_f64s().ok()?, data.shape());
        let parameters = match self {
            Self::Listed => return Some(values),
            Self::Ramp => {
                let first = *values.first()?;
                let step = |axis: usize| {
                    let last = values[(shape[axis] - 1) * shape[axis + 1..].iter().product::<usize>()];
                    if last == first { 0.0 } else { (last - first) / (shape[axis] - 1) as f64 }
                };
                [first].into_iter().chain((0..shape.len()).map(step)).collect()
            }
            Self::Triangle => {
                let &[rows, columns] = shape.last_chunk().filter(|_| !values.is_empty())?;
                let (below, above) = (values[(rows - 1) * columns], values[columns - 1]);
                let diagonal = match values[..columns].iter().take_while(|value| **value == below).count() {
                    0 => -((0..rows).take_while(|row| values[row * columns] != below).count() as f64),
                    count => count as f64 - 1.0,
                };
                vec![diagonal, below, above]
            }
        };
        let holds = |(index, &value): (usize, &f64)| {
            let element = self.element(shape, &parameters, index);
            element == value || is_close(element, value, data.data_type())
        };
        values.iter().enumerate().all(holds).then_some(parameters)
    }
}
