//! Updates of only the rows of a table that a batch has looked up.

use super::trained::in_range;
use crate::ir::{Kind, Tensor};
use crate::ops::basis::*;
use crate::ops::collectives::exchanges::gathered_from;
use crate::ops::{less, less_equal, not_equal, select};
use crate::primitives::{Function, Primitive, Reduction};
use crate::program::Groups;
use crate::trace;
use crate::types::DataType;

/// The rows that have a gradient. There is a slot for each look-up, and those after the distinct rows' hold zeros.
pub(super) struct Rows {
    /// The row of each look-up, rising.
    sorted: Tensor,
    /// The slot of each of those.
    slots: Tensor,
    /// Each slot's row.
    distinct: Tensor,
    is_filled: Tensor,
}

impl Rows {
    /// The rows and each slot's gradient, if a table's gradient comes from look-ups along its first axis alone. Those of
    /// all the replicas in a group count.
    pub fn of(gradient: Tensor, groups: Groups) -> Option<(Self, Tensor)> {
        let table = *gradient.dims().first()?;
        let (ids, parts): (Vec<_>, Vec<_>) = look_ups(gradient, table)?.into_iter().unzip();
        let [ids, parts] = [ids, parts].map(|own| {
            let own = concatenate(&own, 0);
            reshape_axes(gathered_from(own, groups), 0, 2, &[groups.size * own.dim(0)])
        });
        Some(in_range(|| {
            let ids = select(less(ids, 0), ids + table, ids);
            // Sorting brings equal rows together. A running count of where they change gives each its slot.
            let order = trace::primitive(Primitive::Sort { axis: 0, descending: false, count: None }, &[ids]);
            let sorted = take_axis(ids, order, 0, false);
            let starts = converted(not_equal(sorted, shifted(sorted, 0, 1, -1.0)), DataType::I64);
            let slots = scanned(starts, Reduction::Sum, 0) - 1;
            let distinct = put(filled(&ids.info(), 0.0), slots, sorted, None);
            let is_filled = less_equal(iota(DataType::I64, ids.dim(0), 1), reduced(slots, Reduction::Max, &[0]));
            let sums = put(filled(&parts.info(), 0.0), slots, take_axis(parts, order, 0, false), Some(Reduction::Sum));
            (Self { sorted, slots, distinct, is_filled }, sums)
        }))
    }

    /// Each slot's row of a table, as a matrix.
    pub fn read(&self, table: Tensor) -> Tensor {
        let rows = in_range(|| take_axis(table, self.distinct, 0, false));
        select(self.is_filled, reshaped(rows, &[rows.dim(0), table.dims()[1..].iter().product()]), 0)
    }

    /// The table with `rows` in place of what [`read`](Self::read) gives.
    pub fn write(&self, table: Tensor, rows: Tensor) -> Tensor {
        in_range(|| put(table, self.sorted, take_axis(rows, self.slots, 0, false), None))
    }
}

fn put(table: Tensor, ids: Tensor, rows: Tensor, reduction: Option<Reduction>) -> Tensor {
    let operands = [table, ids, rows].map(|operand| collapse_around(operand, 0));
    reshaped(trace::primitive(Primitive::Scatter { wrap: false, reduction }, &operands), &table.dims())
}

/// The indices and the rows that a gradient adds to zeros, if it is a sum of nothing else.
fn look_ups(gradient: Tensor, table: usize) -> Option<Vec<(Tensor, Tensor)>> {
    let (mut pending, mut found) = (vec![gradient], Vec::new());
    while let Some(tensor) = pending.pop() {
        let (node, inputs) = tensor.producer()?;
        let Kind::Primitive(primitive) = node.kind else { return None };
        match (primitive, &inputs[..]) {
            (Primitive::Reshape(_) | Primitive::Map(Function::Add | Function::Cast(_)), _) => pending.extend(inputs),
            (Primitive::Scatter { reduction: Some(Reduction::Sum), .. }, &[zeros, ids, rows])
                if zeros.dims()[..2] == [1, table] && ids.dim(2) == 1 && is_zero(zeros) =>
            {
                found.push((converted(reshaped(ids, &[ids.dim(1)]), DataType::I64), widened(squeezed(rows, &[0]))));
            }
            _ => return None,
        }
    }
    Some(found)
}

fn is_zero(tensor: Tensor) -> bool {
    let narrow = tensor.producer().filter(|(node, _)| matches!(node.kind, Kind::Primitive(Primitive::Broadcast(_))));
    let data = narrow.map_or(tensor, |(_, inputs)| inputs[0]).literal();
    data.is_some_and(|data| data.bytes().iter().all(|&byte| byte == 0))
}
