//! What a graph declares of its inputs and outputs.

use crate::onnx::data_types::{STRING, from_code};
use crate::onnx::proto;
use crate::trace::{Dimension, TensorSpec};
use crate::types::{DataType, MAX_RANK, Result, bail, ensure};

/// A value's declaration. If it has `labels`, text is positions among those, and maps are rows with a column for each.
pub fn spec(value: &proto::ValueInfo, labels: Option<&[String]>) -> Result<TensorSpec> {
    let labels_or_none = labels.unwrap_or_default().to_vec();
    let mut spec =
        TensorSpec { is_lenient: true, labels: labels_or_none, ..TensorSpec::new(&value.name, None, None, false) };
    let Some(mut kind) = value.kind.as_ref() else { return Ok(spec) };
    if let Some(optional) = &kind.optional {
        (spec.is_optional, kind) = (true, &optional.element);
    }
    if let Some(sequence) = &kind.sequence {
        (spec.is_sequence, kind) = (true, &sequence.element);
    }
    let tensor = match (kind, labels) {
        (proto::Type { tensor: Some(tensor), .. }, _) => tensor,
        (proto::Type { map: Some(_), .. }, Some(labels)) => {
            let shape = Some(vec![Dimension::Open(String::new()), Dimension::Fixed(labels.len())]);
            return Ok(TensorSpec { data_type: Some(DataType::F32), shape, is_sequence: false, ..spec });
        }
        (proto::Type { map: Some(_), .. }, None) => bail!("unsupported type: a map"),
        (proto::Type { sequence: None, optional: None, .. }, _) => return Ok(spec),
        _ => bail!("unsupported type: a sequence or an optional inside another"),
    };
    spec.data_type = match tensor.elem_type {
        0 => None,
        STRING if labels.is_some() => Some(DataType::I64),
        code => Some(from_code(code.into())?),
    };
    let dimension = |dim: &proto::Dimension| match dim.value.map(usize::try_from) {
        Some(Ok(length)) => Dimension::Fixed(length),
        _ => Dimension::Open(dim.param.clone()),
    };
    spec.shape = tensor.shape.as_ref().map(|shape| shape.dim.iter().map(dimension).collect());
    let rank = spec.shape.as_ref().map_or(0, Vec::len);
    ensure!(rank <= MAX_RANK, "it has {rank} dimensions, and the limit is {MAX_RANK}");
    Ok(spec)
}
