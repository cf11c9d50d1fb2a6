//! Ops that make tensors from numbers, or from chance.

use super::prelude::*;
use super::search::last_at_most;
use crate::ops::creation::ones_on_diagonal;
use crate::primitives::Function;
use crate::trace::{cond, random_key};
use crate::types::floats_within;

operators! {
    Constant 1 () [
        value: Option<TensorData>, sparse_value: Option<TensorData>, value_float: Option<f32>,
        value_floats: Option<Vec<f32>>, value_int: Option<i64>, value_ints: Option<Vec<i64>>,
    ] => {
        let given = [
            value.map(Ok),
            sparse_value.map(Ok),
            value_float.map(|float| TensorData::from_slice([], &[float])),
            value_floats.map(|floats| TensorData::from_slice([floats.len()], &floats)),
            value_int.map(|int| TensorData::from_slice([], &[int])),
            value_ints.map(|ints| TensorData::from_slice([ints.len()], &ints)),
        ];
        let mut given = given.into_iter().flatten();
        let (Some(data), None) = (given.next(), given.next()) else { bail!("it must have exactly one value") };
        constant(data?)
    };
    ConstantOfShape 9 (shape: Vec<usize>) [value: Option<TensorData>] => {
        broadcasted(value.map_or_else(|| scalar(DataType::F32, 0.0), |value| reshaped(constant(value), &[])), &shape)
    };
    EyeLike 9 (x) [dtype: Option<Code>, k: i64 = 0] => ones_on_diagonal(like(x, dtype).data_type(), lengths("x", x)?, k);
    Range 11 (start: Setting, limit: Setting, delta: Setting) [stash_type: Code = Code(DataType::F32)] => {
        let data_type = start.0.data_type();
        let stash = if data_type.is_float() && data_type.size() < 4 { stash_type.0 } else { data_type };
        let [start, limit, delta] = [start, limit, delta].map(|bound| converted(reshaped(bound.0, &[]), stash));
        converted(start + iota(stash, range_length(start, limit, delta)?, 0) * delta, data_type)
    };

    RandomUniform 1 () [shape: Vec<usize>, dtype: Code = Code(DataType::F32), low: f64 = 0.0, high: f64 = 1.0, seed: Option<f64>] => {
        uniform(&TensorInfo::new(dtype.0, shape), low, high, seed)?
    };
    RandomUniformLike 1 (x) [dtype: Option<Code>, low: f64 = 0.0, high: f64 = 1.0, seed: Option<f64>] => {
        uniform(&like(x, dtype), low, high, seed)?
    };
    RandomNormal 1 () [shape: Vec<usize>, dtype: Code = Code(DataType::F32), mean: f64 = 0.0, scale: f64 = 1.0, seed: Option<f64>] => {
        converted(normals(&shape, || key(seed)) * scale + mean, dtype.0)
    };
    RandomNormalLike 1 (x) [dtype: Option<Code>, mean: f64 = 0.0, scale: f64 = 1.0, seed: Option<f64>] => {
        converted(normals(&x.dims(), || key(seed)) * scale + mean, like(x, dtype).data_type())
    };
    Bernoulli 15 (x) [dtype: Option<Code>, seed: Option<f64>] => {
        converted(less(fractions(&x.dims(), key(seed)), converted(x, DataType::F32)), like(x, dtype).data_type())
    };
    Multinomial 7 (logits) [dtype: Code = Code(DataType::I32), sample_size: usize = 1, seed: Option<f64>] => {
        let [batch, classes] = lengths("logits", logits)?;
        ensure!(classes > 0, "there are no classes to draw");
        let ends = scanned(softmax(converted(logits, DataType::F32)), Reduction::Sum, 1);
        let draws = fractions(&[batch, sample_size], key(seed)) * sliced(ends, 1, classes - 1, 1);
        converted(last_at_most(draws, classes, |class| gather_elements(ends, class - 1, 1, false)), dtype.0)
    };
    Dropout 1 (x) [is_test: bool = false, ratio: f64 = 0.5] => {
        let (y, mask) = dropped(x, ratio.into(), (!is_test).into(), None);
        (y, converted(mask, x.data_type()))
    };
    // From here until opset 12, it drops only in a runtime's own training mode.
    Dropout 7 (x) [ratio: f64 = 0.5] => (x, ones_like(x));
    Dropout 10 (x) [ratio: f64 = 0.5] => dropped(x, ratio.into(), false.into(), None);
    Dropout 12 (x, ratio: Option<Setting>, training: Option<Tensor>) [seed: Option<i64>] => {
        dropped(x, ratio.map_or(0.5.into(), |it| it.0), training.unwrap_or(false.into()), seed.map(|seed| seed as f64))
    };
}

fn like(x: Tensor, data_type: Option<Code>) -> TensorInfo {
    x.info().with_data_type(data_type.map_or(x.data_type(), |code| code.0))
}

/// How many numbers a range has. The host reads only that, so one trace serves ranges that start elsewhere.
fn range_length(start: Tensor, limit: Tensor, delta: Tensor) -> Result<usize> {
    ensure!(delta.value()?.to_f64s()? != [0.0], "the step can't be 0");
    // Primitives are computed on the spot, where an op would be lowered first.
    let wide = |x: Tensor| if x.data_type().is_float() { x } else { converted(x, DataType::I64) };
    let (distance, delta) = (map(Function::Sub, [wide(limit), wide(start)]), wide(delta));
    let count = if delta.data_type().is_float() {
        // The rounded quotient counts: three steps of a third reach 1, though the exact quotient is a little above 3.
        map(Function::Ceil, [map(Function::Div, [distance, delta])])
    } else {
        let almost_a_step = map(Function::Sub, [delta, map(Function::Sign, [delta])]);
        map(Function::Div, [map(Function::Add, [distance, almost_a_step]), delta])
    };
    Ok(count.value()?.to_f64s()?[0] as usize)
}

/// Draws from `low` up to `high`, which rounding to their type doesn't take them past.
fn uniform(info: &TensorInfo, low: f64, high: f64, seed: Option<f64>) -> Result<Tensor> {
    let data_type = info.data_type();
    ensure!(data_type.is_float(), "it draws floats, not {data_type}");
    let draws = fractions(info.shape(), key(seed));
    let draws = if data_type == DataType::F64 { converted(draws, data_type) } else { draws };
    let (least, most) = floats_within(data_type, low, high);
    Ok(converted(clip(draws * (high - low) + low, least, most), data_type))
}

/// The key of a draw. A seed picks another stream of the session's random numbers.
fn key(seed: Option<f64>) -> Tensor {
    random_key() ^ constant(ndarray::array![seed.map_or(0, f64::to_bits), 0])
}

fn dropped(x: Tensor, ratio: Tensor, is_training: Tensor, seed: Option<f64>) -> (Tensor, Tensor) {
    let keep_all = || (x, filled(&x.info().with_data_type(DataType::Bool), 1.0));
    let drop_some = || {
        let ratio = reshaped(converted(ratio, DataType::F32), &[]);
        let mask = greater_equal(fractions(&x.dims(), key(seed)), ratio);
        (in_floats(x, |x| select(mask, x / converted(1 - ratio, x.data_type()), 0)), mask)
    };
    let is_training = is_training.constant_value().map_or(is_training, |data| data.bytes().contains(&1).into());
    cond(is_training, drop_some, keep_all)
}
