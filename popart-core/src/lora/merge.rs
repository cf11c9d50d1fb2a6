//! Adding adapters into their weights.

use super::layout::{Layout, MARK};
use crate::primitives::{Function, Primitive};
use crate::session::Arrays;
use crate::types::{DataType, Result, TensorData, bail, ensure};

/// The weights of an adapted model as those of the original, with each adapter added into its matrix.
///
/// `weights` are what [`read_weights`](crate::session::Session::read_weights) gives, which has quantised matrices as floats.
pub fn merge(weights: &Arrays) -> Result<Arrays> {
    let mut merged = weights.clone();
    for (name, weight) in weights.iter().filter(|(_, weight)| weight.info().rank() == 2) {
        for layout in Layout::ALL {
            let names = layout.names(name);
            if merged.contains(&names[0]) {
                let parts = take(&mut merged, &names, layout, weight);
                let sum = parts.and_then(|parts| added(weight, layout, parts));
                merged.insert(name, sum.map_err(|error| error.context(format_args!("the adapter of '{name}'")))?);
            }
        }
    }
    ensure!(weights.names().any(|name| name.contains(MARK)), "there is no adapter among the weights");
    if let Some(stray) = merged.names().find(|name| name.contains(MARK)) {
        bail!("'{stray}' has no matrix to be merged into: merge all that `read_weights` gives for the adapted model");
    }
    Ok(merged)
}

/// Takes out `A`, `B` and `alpha`, if they suit the weight.
fn take(arrays: &mut Arrays, names: &[String; 3], layout: Layout, weight: &TensorData) -> Result<[TensorData; 3]> {
    ensure!(weight.data_type().is_float(), "the weight is {}, and not a matrix of floats", weight.info());
    let rank = arrays[&names[0]].shape().first().map_or(1, |&rank| rank.max(1));
    let shapes = layout.shapes(weight.shape(), rank);
    let [a, b, alpha] = [0, 1, 2].map(|part| {
        let (name, shape) = (&names[part], &shapes[part]);
        let Some(data) = arrays.remove(name) else { bail!("'{name}' is missing") };
        ensure!(data.shape() == shape, "'{name}' must have the shape {shape:?}, but is {}", data.info());
        Ok(data)
    });
    Ok([a?, b?, alpha?])
}

/// `weight + alpha / rank * B @ A`, which is rounded to halves only once.
fn added(weight: &TensorData, layout: Layout, [a, b, alpha]: [TensorData; 3]) -> Result<TensorData> {
    let map = |function, operands: &[TensorData]| Primitive::Map(function).evaluate(operands);
    let cast = |x: TensorData, to| if x.data_type() == to { Ok(x) } else { map(Function::Cast(to), &[x]) };
    let transposed = |x| Primitive::Transpose([1, 0][..].into()).evaluate(&[x]);

    let wide = if weight.data_type() == DataType::F64 { DataType::F64 } else { DataType::F32 };
    let scale = cast(TensorData::from_slice([], &[alpha.to_f64s()?[0] / a.shape()[0] as f64])?, wide)?;
    let (a, b) = (cast(a, wide)?, map(Function::Mul, &[cast(b, wide)?, scale])?);
    let factors = if layout.input_axis() == 1 { [b, a] } else { [transposed(a)?, transposed(b)?] };
    let sum = map(Function::Add, &[cast(weight.clone(), wide)?, Primitive::MatMul.evaluate(&factors)?])?;
    cast(sum, weight.data_type())
}
