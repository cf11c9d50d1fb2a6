//! Arithmetic on shapes, which is most of the nodes of an exported model.
//!
//! Small constants stay on the host, and nodes that read only those are computed there. Layers repeat the same few sums, so
//! each distinct one is computed once in a trace, and none reaches the graph.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::types::{TensorData, TensorInfo};

/// A constant with more elements is an ordinary tensor.
const MAX_ELEMENTS: usize = 64;

/// A small constant's number in its trace. Equal constants have equal numbers.
pub type ConstantId = u32;
/// The inputs or the outputs of a node.
pub type ConstantIds = SmallVec<[Option<ConstantId>; 5]>;

/// What is known of a node whose outputs follow from its inputs alone.
#[derive(Clone, Copy)]
pub struct Foldable {
    /// A number that it shares with the nodes of the same op and attributes.
    pub function: usize,
    /// A bit for each input whose value may decide the outputs' shapes.
    pub settings: u32,
}

/// The small constants of one trace, and what nodes have made of them.
#[derive(Default)]
pub struct Constants {
    values: Vec<TensorData>,
    ids: FxHashMap<TensorData, ConstantId>,
    /// By function and inputs. A node that can't be folded has no outputs.
    pub results: FxHashMap<(usize, ConstantIds), Option<ConstantIds>>,
    /// The numbers that have been computed from shapes.
    pub arithmetic: Vec<f64>,
}

impl Constants {
    /// Whether a constant of this type and shape stays on the host. Halves don't, as they may have excess precision.
    pub fn takes(info: &TensorInfo) -> bool {
        info.elements() <= MAX_ELEMENTS && !info.data_type().is_half()
    }

    pub fn intern(&mut self, data: &TensorData) -> ConstantId {
        self.ids.get(data).copied().unwrap_or_else(|| {
            let id = self.values.len() as ConstantId;
            self.values.push(data.clone());
            *self.ids.entry(data.clone()).or_insert(id)
        })
    }

    /// Notes what an op has made of some shapes.
    pub fn note(&mut self, op: &str, inputs: &ConstantIds, outputs: &ConstantIds) {
        let numbers = |id: &ConstantId| self.values[*id as usize].to_f64s().unwrap_or_default();
        let mut noted: Vec<_> =
            outputs.iter().flatten().filter(|id| !self.is_float_table(**id)).flat_map(numbers).collect();
        // Two lengths that differ at both ends of a range can still cross inside it.
        if let ("Equal", [Some(left), Some(right)]) = (op, &inputs[..]) {
            let right = numbers(right);
            noted.extend(numbers(left).iter().flat_map(|left| right.iter().map(move |right| f64::from(left < right))));
        }
        self.arithmetic.extend(noted);
    }

    pub fn is_float_table(&self, id: ConstantId) -> bool {
        self.get(id).data_type().is_float() && self.get(id).info().elements() > 1
    }

    pub fn get(&self, id: ConstantId) -> &TensorData {
        &self.values[id as usize]
    }
}
