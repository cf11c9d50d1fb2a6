//! The norm of all the gradients together, which clipping and loss scaling go by.

use std::collections::BTreeMap;

use super::replicated::Replicated;
use super::sparse::Rows;
use super::trained::Trained;
use crate::ir::Tensor;
use crate::ops::basis::converted;
use crate::ops::{sqrt, square, sum};
use crate::trace;
use crate::types::{DataType, Marks, Precision};

/// The Euclidean norm, as an `f64`. Each group's value of a weight counts once.
pub(super) fn joint_norm(trained: &[Trained], rows: &[Option<(Rows, Tensor)>], replicas: Option<Replicated>) -> Tensor {
    // Each chip sums its own weights' squares, so that only its total crosses a link.
    let (mut common, mut own) = (BTreeMap::new(), BTreeMap::new());
    for (it, rows) in trained.iter().zip(rows) {
        // The mark keeps this widening from being merged with the update's, which would keep every gradient in `f32`.
        let apart = Marks { precision: Some(Precision::Strict), ..Marks::default() };
        let gradient = rows.as_ref().map_or_else(|| trace::marked(apart, || it.gradient()), |(_, sums)| *sums);
        it.record(|| {
            let squares = converted(sum(square(gradient)), DataType::F64);
            let (totals, part) = match it.variable.per_group() {
                Some(spread) => (&mut own, squares / spread.groups.size),
                None => (&mut common, squares),
            };
            totals.entry(it.variable.origin.marks.ipu).and_modify(|total| *total += part).or_insert(part);
        });
    }
    let own = own.into_values().reduce(|total, part| total + part);
    let parts = common.into_values().chain(replicas.zip(own).map(|(replicas, own)| replicas.total(own)));
    sqrt(parts.fold(Tensor::from(0.0).typed(Some(DataType::F64)), |total, part| total + part))
}
