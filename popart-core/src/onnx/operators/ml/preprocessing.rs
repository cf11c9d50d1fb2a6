//! Scaling, filling in, picking and joining features.

use super::lists::{Numbers, Texts};
use super::scores::{Classes, as_rows};
use crate::onnx::operators::prelude::*;
use crate::onnx::operators::views::as_matrix;

operators! {
    Scaler 1 (x) [offset: Numbers, scale: Numbers] => {
        let x = if x.data_type() == DataType::F64 { x } else { converted(x, DataType::F32) };
        let x = offset.map_or(Ok(x), |offset| per_feature("offset", offset, x).map(|offset| x - offset))?;
        converted(scale.map_or(Ok(x), |scale| per_feature("scale", scale, x).map(|scale| x * scale))?, DataType::F32)
    };
    Normalizer 1 (x) [norm: Norm = Norm::Max] => {
        let rows = as_rows(x, DataType::F32)?;
        let size = match norm {
            Norm::Max => reduced(rows, Reduction::Max, &[1]),
            Norm::L1 => summed(abs(rows), &[1]),
            Norm::L2 => sqrt(summed(rows * rows, &[1])),
        };
        reshaped(rows / select(equal(size, 0), 1, size), &x.dims())
    };
    Binarizer 1 (x) [threshold: f64 = 0.0] => {
        converted(greater(if x.data_type().is_float() { x } else { converted(x, DataType::F64) }, threshold), x.data_type())
    };
    Imputer 1 (x) [
        imputed_value_floats: Numbers, replaced_value_float: f64 = 0.0, imputed_value_int64s: Numbers, replaced_value_int64: i64 = 0,
    ] => {
        let (name, values, is_missing) = match x.data_type().is_float() {
            true if replaced_value_float.is_nan() => ("imputed_value_floats", imputed_value_floats, isnan(x)),
            true => ("imputed_value_floats", imputed_value_floats, equal(x, replaced_value_float)),
            false => ("imputed_value_int64s", imputed_value_int64s, equal(x, replaced_value_int64)),
        };
        let Some(values) = values else { bail!("it needs `{name}` for {}", x.info()) };
        select(is_missing, per_feature(name, values, x)?, x)
    };

    ArrayFeatureExtractor 1 (x, indices) => {
        let x = if at_least_rank(x, 1)?.len() == 1 { reshape_axes(x, 0, 0, &[1]) } else { x };
        take_axis(x, reshaped(indices, &[indices.info().elements()]), x.rank() - 1, false)
    };
    FeatureVectorizer 1 (parts: Vec<Tensor>) [inputdimensions: TensorData] => {
        let widths = inputdimensions.to_i64s()?;
        ensure!(widths.len() == parts.len() && !parts.is_empty(), "it has {} widths for {} inputs", widths.len(), parts.len());
        let part = |(x, width): (Tensor, i64)| {
            Ok(fitted(converted(as_matrix(x, (x.rank() > 1).into()), DataType::F32), 1, natural(width)?, 0.0))
        };
        concatenate(&parts.into_iter().zip(widths).map(part).collect::<Result<Vec<_>>>()?, 1)
    };
    // The maps stay rows, and their keys become the output's labels.
    ZipMap 1 (x) [classlabels_int64s: Numbers, classlabels_strings: Texts] => {
        let rows = as_rows(x, DataType::F32)?;
        let count = Classes::new(classlabels_int64s, classlabels_strings)?.count;
        ensure!(rows.dim(1) == count, "it has {count} labels for {}", x.info());
        rows
    };
}

choices!(Norm: Max = "MAX", L1 = "L1", L2 = "L2");

/// A number for each feature, or one for all, in the type of `x`.
fn per_feature(name: &str, numbers: TensorData, x: Tensor) -> Result<Tensor> {
    let (count, features) = (numbers.info().elements(), x.dims().last().copied().unwrap_or(1));
    ensure!([1, features].contains(&count), "`{name}` has {count} numbers for {}", x.info());
    Ok(reshaped(converted(constant(numbers), x.data_type()), &[count][..x.rank().min(1)]))
}
