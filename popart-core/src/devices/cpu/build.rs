//! Adding primitives to a flow.
//!
//! Views make no node. What doesn't depend on the order of its axes is computed in the order in which its operands lie,
//! and gives a transposed view, so a transpose is put off until it cancels or a kernel absorbs it.

use popart_kernels::Layout;

use super::flow::{Flow, Op, View};
use crate::primitives::{Function, Primitive};
use crate::types::{Dims, TensorInfo};

/// The least elements for which a map's transposed operand is worth a copy of its own, which goes square by square.
const TRANSPOSED_ELEMENTS: usize = 1 << 10;

impl Flow<'_> {
    /// Adds a primitive whose result is of type `info`.
    pub fn push(&mut self, primitive: &Primitive, operands: &[View], info: &TensorInfo) -> View {
        use Primitive::*;
        let special = match primitive {
            Transpose(order) => self.transposed_product(&operands[0], order),
            MatMul => {
                self.attention(&operands[0], &operands[1], info).or_else(|| self.product(&operands[0], &operands[1]))
            }
            _ => self.window(primitive, operands, info),
        };
        if let Some(view) = special {
            return view;
        }
        if let Some(layout) = primitive.view(&operands[0].layout) {
            return View { node: operands[0].node, layout };
        }
        match primitive {
            Reshape(shape) => View { node: self.whole(&operands[0]).node, layout: Layout::contiguous(shape) },
            Map(_) => {
                let operands: Vec<_> = operands.iter().map(|operand| operand.broadcast(info.shape())).collect();
                self.push_in_order(primitive, &operands, info)
            }
            Reduce { .. } | Concat { .. } | Pad(_) => self.push_in_order(primitive, operands, info),
            _ => {
                let operands: Vec<_> = operands.iter().map(|operand| self.whole(operand)).collect();
                self.add(Op::Primitive(primitive.clone()), operands, info.clone())
            }
        }
    }

    /// Adds a function of operands that broadcast.
    pub fn map(&mut self, function: Function, operands: &[View]) -> View {
        self.infer_and_push(&Primitive::Map(function), operands)
    }

    /// Adds a primitive that its operands suit.
    pub fn infer_and_push(&mut self, primitive: &Primitive, operands: &[View]) -> View {
        let infos: Vec<_> = operands.iter().map(|operand| self.info(operand)).collect();
        self.push(primitive, operands, &primitive.infer(&infos).expect("the operands suit the primitive"))
    }

    fn push_in_order(&mut self, primitive: &Primitive, operands: &[View], info: &TensorInfo) -> View {
        let counted = if let Primitive::Pad(_) = primitive { &operands[..1] } else { operands };
        let order = shared_order(counted, info.rank());
        let back = inverse(&order);
        let mut turned: Vec<_> = counted.iter().map(|operand| operand.transposed(&order)).collect();
        turned.extend_from_slice(&operands[counted.len()..]);
        let info = info.with_shape(order.iter().map(|&axis| info.shape()[axis]).collect::<Dims>());
        let primitive = match primitive {
            Primitive::Map(function) => return self.push_map(*function, &turned, info).transposed(&back),
            Primitive::Reduce { reduction, axes } => {
                let axes = (0..order.len()).filter(|&axis| axes.contains(&order[axis])).collect();
                Primitive::Reduce { reduction: *reduction, axes }
            }
            Primitive::Concat { axis } => Primitive::Concat { axis: back[*axis] },
            Primitive::Pad(axes) => Primitive::Pad(order.iter().map(|&axis| axes[axis]).collect()),
            other => unreachable!("{other:?} depends on the order of its axes"),
        };
        self.add(Op::Primitive(primitive), turned, info).transposed(&back)
    }

    fn push_map(&mut self, function: Function, operands: &[View], info: TensorInfo) -> View {
        self.folded(function, operands).or_else(|| self.recognise(function, operands, &info)).unwrap_or_else(|| {
            let readable = |x: &View| if is_crosswise(&x.layout) { self.whole(x) } else { x.clone() };
            let operands: Vec<_> = operands.iter().map(readable).collect();
            self.add(Op::Primitive(Primitive::Map(function)), operands, info)
        })
    }
}

/// The axes from the one with the longest stride to the one with the shortest, unless some are repeats. Those of length
/// one stay where they are.
pub fn memory_order(layout: &Layout) -> Option<Dims> {
    let stride = |axis: &usize| layout.axes[*axis].stride.unsigned_abs();
    let is_long = |axis: &usize| layout.axes[*axis].length > 1;
    let mut order: Dims = (0..layout.axes.len()).collect();
    let mut long: Dims = order.iter().copied().filter(is_long).collect();
    long.sort_by_key(|axis| std::cmp::Reverse(stride(axis)));
    order.iter_mut().filter(|axis| is_long(axis)).zip(&long).for_each(|(place, &axis)| *place = axis);
    long.iter().all(|axis| stride(axis) > 0).then_some(order)
}

/// The order in which the operands lie if they agree, and otherwise the order in which the axes are written.
fn shared_order(operands: &[View], rank: usize) -> Dims {
    let mut orders = operands.iter().filter_map(|operand| memory_order(&operand.layout));
    orders.next().filter(|first| orders.all(|other| other == *first)).unwrap_or_else(|| (0..rank).collect())
}

/// The order that undoes `order`.
pub fn inverse(order: &[usize]) -> Dims {
    let mut back = Dims::from_slice(order);
    order.iter().enumerate().for_each(|(place, &axis)| back[axis] = place);
    back
}

/// Whether reading a view in order would go across its runs, though it repeats nothing.
fn is_crosswise(layout: &Layout) -> bool {
    let merged = layout.merged();
    let has_stride = |stride| merged.axes.iter().any(|axis| axis.stride == stride);
    merged.count() >= TRANSPOSED_ELEMENTS && merged.inner().stride != 1 && has_stride(1) && !has_stride(0)
}
