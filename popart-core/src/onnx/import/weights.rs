//! Deciding which of the tensors that a file holds are trained.
//!
//! ONNX doesn't say: exporters store masks and tables of positions just as they do weights, and some store weights in
//! `Constant` nodes. So an initializer trains unless its use and its values show it to be a table.

use rustc_hash::FxHashSet;

use super::dataflow::Uses;
use super::tables::{
    has_masked, is_additive_mask, is_binary, is_open_mask, is_progression, is_root_of_length, is_sinusoidal,
};
use crate::onnx::body::Slot;
use crate::onnx::operators::table::Role;
use crate::onnx::tensors::Class;
use crate::types::Stored;

/// A part of quantised weights that has no more elements stays a constant, which rewrites can read.
const MAX_CONSTANT_PART: usize = 1 << 12;

pub struct Initializer {
    pub slot: Slot,
    pub name: String,
    pub data: Stored,
    /// What it becomes, once the file or [`classify`] has said.
    pub class: Option<Class>,
    /// Whether it is the value of a `Constant` node.
    pub is_node: bool,
    /// Whether a file of weights may leave it out.
    pub is_optional: bool,
    /// Whether it is marked `#[remote]`.
    pub is_remote: bool,
}

impl Initializer {
    pub fn new(slot: Slot, name: String, data: Stored, class: Option<Class>, is_node: bool) -> Self {
        Self { slot, name, data, class, is_node, is_optional: is_node, is_remote: false }
    }
}

/// The initializers that are read, each with its class and with a name that no other variable has.
pub fn classify(mut all: Vec<Initializer>, roles: &[Option<Role>], uses: &Uses, producer: &str) -> Vec<Initializer> {
    all.retain(|it| roles[it.slot].is_some());
    all.iter_mut().for_each(|it| it.is_optional |= roles[it.slot] == Some(Role::Quantized));
    for it in all.iter_mut().filter(|it| it.class.is_none()) {
        it.class = Some(match roles[it.slot] {
            Some(Role::Target) if !it.is_node => Class::Buffer,
            Some(Role::Quantized) if it.data.info().elements() > MAX_CONSTANT_PART => Class::Buffer,
            _ if !it.data.info().data_type().is_float() || it.data.info().shape().is_empty() => Class::Constant,
            Some(Role::Weight) if is_table(it, uses) => Class::Table,
            Some(Role::Weight) => Class::Weight,
            Some(Role::Statistic) => Class::Buffer,
            _ => Class::Constant,
        });
    }
    let has_initializers = all.iter().any(|it| !it.is_node && it.class == Some(Class::Weight));
    // These two keep every weight in an initializer, so their `Constant`s are literals from the model's source.
    let are_literals = producer == "popart" || (producer == "pytorch" && has_initializers);
    for it in all.iter_mut().filter(|it| it.is_node) {
        let is_many = it.data.info().elements() > 1;
        let is_learnt = uses.in_layer[it.slot]
            || uses.is_bias[it.slot]
            || (is_many && (uses.is_looked_up[it.slot] || !has_initializers));
        if are_literals || !is_learnt || it.class != Some(Class::Weight) {
            it.class = Some(Class::Constant);
        }
    }
    // Subgraphs can reuse a name. Initializers have the first claim, since weight files know them by it.
    let mut names = FxHashSet::default();
    all.sort_by_key(|it| it.is_node);
    for it in all.iter_mut().filter(|it| it.class != Some(Class::Constant)) {
        while !names.insert(it.name.clone()) {
            it.name = format!("{}.{}", it.name, it.slot);
        }
    }
    all
}

fn is_table(&Initializer { slot, ref data, .. }: &Initializer, uses: &Uses) -> bool {
    let Stored::Plain(data) = data else { unreachable!("floats are stored as they are") };
    if !uses.has_gradient[slot] || uses.is_fixed[slot] {
        true
    } else if uses.in_angle[slot] && (uses.meets_positions[slot] || is_progression(data)) {
        // Rotary frequencies.
        true
    } else if uses.in_layer[slot] || uses.is_bias[slot] {
        // A layer may start from any values, but a mask or a position encoding may be added where its bias would be.
        is_additive_mask(data) || (uses.is_bias[slot] && is_sinusoidal(data))
    } else if uses.in_scores[slot] && (is_progression(data) || is_open_mask(data)) {
        true
    } else {
        // PyTorch's exporter stores attention's scale as a vector.
        let is_scale = (uses.in_scores[slot] || uses.in_queries[slot]) && is_root_of_length(data);
        is_scale || has_masked(data) || is_binary(data) || is_sinusoidal(data)
    }
}
