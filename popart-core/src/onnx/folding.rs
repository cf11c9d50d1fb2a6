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

    pub fn get(&self, id: ConstantId) -> &TensorData {
        &self.values[id as usize]
    }
}
