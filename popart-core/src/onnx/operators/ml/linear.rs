//! Linear models.

use super::lists::{Numbers, Texts};
use super::scores::{Classes, Transform, as_rows, matrix, times};
use crate::onnx::operators::prelude::*;

operators! {
    LinearRegressor 1 (x) [coefficients: TensorData, intercepts: Numbers, targets: usize = 1, post_transform: Transform = Transform::None]
    where model = (Linear::new(&coefficients, intercepts, targets)?, post_transform) => model.1.of(model.0.scores(x)?);

    // `multi_class` says only how it was trained.
    LinearClassifier 1 (x) [
        coefficients: TensorData, intercepts: Numbers, classlabels_ints: Numbers, classlabels_strings: Texts, multi_class: i64 = 0,
        post_transform: Transform = Transform::None,
    ] where model = {
        let classes = Classes::new(classlabels_ints, classlabels_strings)?;
        let rows = intercepts.as_ref().map_or(classes.count, |it| it.info().elements());
        ensure!(rows == classes.count || (rows, classes.count) == (1, 2), "it has {rows} intercepts for {} classes", classes.count);
        (Linear::new(&coefficients, intercepts, rows)?, classes, post_transform)
    } => {
        let (linear, classes, transform) = &*model;
        let scores = linear.scores(x)?;
        match scores.dim(1) == classes.count {
            true => (classes.best(scores), transform.of(scores)),
            false => (classes.above(scores, 0.0), transform.of_second(scores, true)),
        }
    };
}

pub struct Linear {
    /// A column for each score.
    weights: TensorData,
    intercepts: Numbers,
}

impl Linear {
    /// There is an intercept for each of the `scores`, or one for all.
    pub fn new(coefficients: &TensorData, intercepts: Numbers, scores: usize) -> Result<Self> {
        let intercepts = intercepts.filter(|it| it.info().elements() > 0);
        let count = intercepts.as_ref().map_or(1, |it| it.info().elements());
        ensure!([1, scores].contains(&count), "it has {count} intercepts for {scores} scores");
        Ok(Self { weights: matrix("coefficients", coefficients, scores)?.t().into(), intercepts })
    }

    pub fn scores(&self, x: Tensor) -> Result<Tensor> {
        Ok(plus(times(as_rows(x, DataType::F32)?, &self.weights)?, self.intercepts.as_ref().map(constant)))
    }
}
