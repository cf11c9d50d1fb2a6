//! Quantised weights on the host: floats on their way in and out, and codes and scales in the session and its files.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Arrays;
use crate::ir::{Quantization, QuantizedWeight, Variable};
use crate::types::{DataType, Result, TensorData};

/// The weights that some of these variables are the parts of, by name.
pub(super) fn weights_of(variables: &[Arc<Variable>]) -> BTreeMap<&str, &QuantizedWeight> {
    variables.iter().filter_map(|it| it.init.part_of.as_deref()).map(|it| (&*it.name, it)).collect()
}

/// The names and values of a weight's parts, from its `f32`s.
pub(super) fn parts(
    weight: &QuantizedWeight,
    floats: &TensorData,
) -> Result<impl Iterator<Item = (String, TensorData)> + use<>> {
    Ok(weight.names().into_iter().zip(weight.quantize(floats)?))
}

/// Replaces a weight's parts by the floats that they stand for, if both are there.
pub(super) fn restore_floats(arrays: &mut Arrays, weight: &QuantizedWeight) -> Result<()> {
    if let [Some(codes), Some(scales)] = weight.names().map(|name| arrays.remove(&name)) {
        arrays.insert(&*weight.name, weight.dequantize(&[codes, scales])?);
    }
    Ok(())
}

/// How the weight that a variable stands for is held among some arrays, if it is there as parts.
pub(super) fn find_layout(arrays: &Arrays, variable: &Variable) -> Option<QuantizedWeight> {
    let (name, info) = variable.as_declared();
    if info.rank() != 2 || info.data_type() != DataType::F32 || arrays.contains(name) {
        return None;
    }
    let mut layouts =
        [0, 1].into_iter().flat_map(|axis| [Quantization::int8(), Quantization::int4()].map(|it| (axis, it)));
    layouts.find_map(|(axis, quantization)| {
        let mut weight = QuantizedWeight { name: name.clone(), info: info.clone(), axis, quantization };
        let [codes, scales] = weight.names().map(|name| arrays.find(&name).map(TensorData::info));
        weight.quantization.block_size = codes?.shape().last()?.checked_mul(8)? / quantization.bits;
        weight.quantization.check().ok()?;
        (weight.infos().each_ref() == [codes?, scales?]).then_some(weight)
    })
}
