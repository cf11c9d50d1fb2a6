//! What the models share: rows of features in, and scores and labels out.

use std::f64::consts::{PI, SQRT_2};

use super::lists::{Numbers, Texts};
use crate::onnx::operators::prelude::*;

choices!(Transform: None = "NONE", Softmax = "SOFTMAX", Logistic = "LOGISTIC", SoftmaxZero = "SOFTMAX_ZERO", Probit = "PROBIT");

impl Transform {
    /// Of each row.
    pub fn of(self, scores: Tensor) -> Tensor {
        match self {
            Self::None => scores,
            Self::Softmax => softmax(scores),
            Self::Logistic => sigmoid(scores),
            Self::SoftmaxZero => {
                let is_zero = less_equal(abs(scores), 1e-7);
                softmax(select(is_zero, f64::NEG_INFINITY, scores))
            }
            // Winitzki's approximation of the inverse error function, which ONNX's reference and onnxruntime both use.
            Self::Probit => {
                const A: f64 = 0.147;
                let x = scores * 2 - 1;
                let logarithm = log((1 - x) * (1 + x));
                let middle = logarithm * 0.5 + 2.0 / (PI * A);
                sign(x) * sqrt(relu(sqrt(middle * middle - logarithm / A) - middle)) * SQRT_2
            }
        }
    }

    /// The scores of two classes, from a column for the second. That may be a probability, unless it is about to become one.
    pub fn of_second(self, score: Tensor, is_probability: bool) -> Tensor {
        match self {
            Self::Logistic => sigmoid(concatenate(&[-score, score], 1)),
            _ => concatenate(&[if is_probability { 1 - score } else { -score }, score], 1),
        }
    }
}

/// A classifier's labels. Those that are text are given as their positions.
pub struct Classes {
    pub count: usize,
    /// Unless they are their positions.
    numbers: Option<TensorData>,
}

impl Classes {
    pub fn new(numbers: Numbers, texts: Texts) -> Result<Self> {
        let this = match (texts.filter(|texts| !texts.is_empty()), numbers) {
            (Some(texts), _) => Self { count: texts.len(), numbers: None },
            (None, numbers) => {
                let list = numbers.map_or(Ok(Vec::new()), |numbers| numbers.to_i64s())?;
                let numbers = TensorData::from_slice([list.len()], &list)?;
                Self { count: list.len(), numbers: (!(0..list.len() as i64).eq(list)).then_some(numbers) }
            }
        };
        ensure!(this.count > 0, "it has no class labels");
        Ok(this)
    }

    fn at(&self, positions: Tensor) -> Tensor {
        self.numbers.as_ref().map_or(positions, |numbers| take_axis(constant(numbers), positions, 0, false))
    }

    /// For each row, the first class that has the highest score.
    pub fn best(&self, scores: Tensor) -> Tensor {
        self.at(Argmax::new().axis(1).apply(scores))
    }

    /// For each row, the second class if a column is above a threshold, and otherwise the first.
    pub fn above(&self, score: Tensor, threshold: f64) -> Tensor {
        self.at(converted(greater(squeezed(score, &[1]), threshold), DataType::I64))
    }
}

/// A batch of rows. A vector is one row.
pub fn as_rows(x: Tensor, data_type: DataType) -> Result<Tensor> {
    ensure!(matches!(x.rank(), 1 | 2), "{} isn't a row of features, or a batch of rows", x.info());
    Ok(converted(if x.rank() == 1 { reshape_axes(x, 0, 0, &[1]) } else { x }, data_type))
}

/// Floats, as a matrix with so many rows.
pub fn matrix(name: &str, numbers: &TensorData, rows: usize) -> Result<ndarray::Array2<f32>> {
    let numbers = numbers.as_slice::<f32>()?;
    let is_whole = !numbers.is_empty() && numbers.len().checked_rem(rows) == Some(0);
    ensure!(is_whole, "`{name}` has {} numbers, which don't make {rows} rows", numbers.len());
    Ok(ndarray::Array2::from_shape_vec((rows, numbers.len() / rows), numbers.to_vec())?)
}

/// The product of rows with a constant matrix, which has a row for each feature.
pub fn times(x: Tensor, matrix: &TensorData) -> Result<Tensor> {
    ensure!(x.dim(1) == matrix.shape()[0], "it takes {} features, but is given {}", matrix.shape()[0], x.info());
    Ok(matmul(x, constant(matrix)))
}
