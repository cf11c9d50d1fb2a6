//! Text, as far as classifiers give it.
//!
//! No tensor holds text. A label is an `i64`, its position in a list that is known at loading and that the model's output
//! carries. So only ops that move elements about can read one.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::ir::Attributes;
use crate::onnx::body::Slot;
use crate::onnx::operators::ml::labels_given_by;
use crate::onnx::proto;
use crate::types::{DataType, Result, TensorData, TensorInfo, bail, ensure};

/// The ops whose outputs have only elements of their first input.
const MOVING: &str = "ArrayFeatureExtractor Expand Flatten Gather Identity Reshape Slice Squeeze Transpose Unsqueeze";

/// The list of each slot that has one.
#[derive(Default)]
pub struct Labels(FxHashMap<Slot, Rc<[String]>>);

impl Labels {
    pub fn of(&self, slot: Slot) -> Option<&[String]> {
        self.0.get(&slot).map(|labels| &**labels)
    }

    /// Notes an initializer of text, and gives the positions that stand for it.
    pub fn store(&mut self, slot: Slot, tensor: &proto::TensorFields) -> Result<TensorData> {
        let shape = Vec::from_iter(tensor.dims.iter().map(|&length| usize::try_from(length).unwrap_or(usize::MAX)));
        let (info, count) = (TensorInfo::new(DataType::I64, shape), tensor.string_data.len());
        info.check()?;
        ensure!(info.elements() == count, "it has the shape {:?}, but {count} strings", tensor.dims);
        self.0.insert(slot, tensor.string_data.iter().map(|text| String::from_utf8_lossy(text).into()).collect());
        TensorData::from_fn(info, |position| position as f64)
    }

    /// Passes lists through a node, and says whether its first output has one.
    pub fn follow(
        &mut self,
        (op, attributes): (&str, &Attributes),
        inputs: &[Option<Slot>],
        output: Option<Slot>,
    ) -> Result<bool> {
        let mut read = inputs.iter().map(|slot| self.0.get(&(*slot)?));
        let labels = match (read.next().flatten(), read.any(|labels| labels.is_some())) {
            (None, false) => labels_given_by(op, attributes)?.map(Rc::from),
            (Some(labels), false) if MOVING.split(' ').any(|other| other == op) => Some(labels.clone()),
            _ => bail!("it reads a string or a map, which can only be reshaped, indexed and output"),
        };
        Ok(output.zip(labels).map(|(slot, labels)| self.0.insert(slot, labels)).is_some())
    }
}
