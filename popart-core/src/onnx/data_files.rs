//! Files that hold one input or output, as ONNX's test cases have them.

use std::path::Path;

use prost::Message;

use super::file::{self, about};
use super::{proto, tensors};
use crate::trace::TensorSpec;
use crate::types::{Result, TensorData, ensure};

const TENSOR: &str = "a TensorProto";
/// What a container says that it holds.
const OF_TENSORS: i32 = 1;
const OF_SEQUENCES: i32 = 3;

/// Reads a `TensorProto` file.
pub fn read_tensor(path: &Path) -> Result<TensorData> {
    about(path, |path| {
        let tensor: proto::Tensor = file::read(path, TENSOR)?;
        ensure!(tensor.fields.data_type != 0, "it is not {TENSOR}: it has no element type");
        tensors::decode(&tensor, path.parent())
    })
}

/// Reads the arrays of a `SequenceProto` or an `OptionalProto` file, for an input that is declared as one. There is no list for
/// an optional that holds nothing.
pub fn read_value(path: &Path, spec: &TensorSpec) -> Result<Option<Vec<TensorData>>> {
    about(path, |path| {
        let what = if spec.is_optional { "an OptionalProto" } else { "a SequenceProto" };
        let mut container: proto::Container = file::read(path, what)?;
        ensure!(matches!(container.kind, 0 | OF_TENSORS | OF_SEQUENCES), "it is not {what} of tensors");
        let is_nothing = spec.is_optional && container.tensors.is_empty() && container.sequences.is_empty();
        if spec.is_optional {
            container = container.sequences.pop().unwrap_or(container);
        }
        ensure!(container.sequences.is_empty(), "sequences of sequences are unsupported");
        let arrays = container.tensors.iter().map(|tensor| tensors::decode(tensor, path.parent()));
        (!is_nothing).then(|| arrays.collect()).transpose()
    })
}

/// The content of a file for an output's arrays: a `TensorProto`, a `SequenceProto` or an `OptionalProto`, as it is declared.
pub fn encode_value(spec: &TensorSpec, arrays: &[TensorData]) -> Vec<u8> {
    if let ([array], false) = (arrays, spec.is_sequence || spec.is_optional) {
        return tensors::encode(&spec.name, array).encode_to_vec();
    }
    let container = |kind, tensors, sequences| proto::Container { name: spec.name.clone(), kind, tensors, sequences };
    let list = container(OF_TENSORS, arrays.iter().map(|array| tensors::encode("", array)).collect(), Vec::new());
    match spec.is_sequence && spec.is_optional {
        true => container(OF_SEQUENCES, Vec::new(), Vec::from_iter((!arrays.is_empty()).then_some(list))),
        false => list,
    }
    .encode_to_vec()
}
