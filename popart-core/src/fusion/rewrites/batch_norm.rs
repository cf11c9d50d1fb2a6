//! Folding batch norm, which in inference is a scale and a shift for each filter, into the convolution before it.

use popart_kernels::Layout;

use crate::fusion::graph::{Candidate, FusionGraph, Op, View};
use crate::primitives::{Function, Primitive};
use crate::program::Operation;

/// An NHWC convolution, or one plus a bias, combined with a weight for each filter: as another convolution plus a bias.
pub fn fold(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    use Function::*;
    let &Primitive::Map(function) = primitive else { return None };
    let (x, weight) = match (function, operands) {
        (Add | Mul, [weight, x]) if graph.is_fixed(weight) => (x, weight),
        (Add | Sub | Mul | Div, [x, weight]) => (x, weight),
        _ => return None,
    };
    let (mut sums, bias) = match graph.operands_of(Add, x).filter(|_| graph[x.node].extra_uses == 0) {
        Some([sums, bias]) => (sums.clone(), Some(per_filter(graph, bias)?)),
        _ => (x.clone(), None),
    };
    let node = graph.sole_producer(&sums).filter(|node| node.info.shape() == info.shape())?;
    let (Op::Compute(conv @ Operation::Conv { .. }), [images, filters]) = (&node.op, &node.operands[..]) else {
        return None;
    };
    let weight = per_filter(graph, weight).filter(|_| graph.is_fixed(filters))?;
    let (conv, images, filters, origin) = (conv.clone(), images.clone(), filters.clone(), node.origin.clone());

    let bias = match (bias, function) {
        (Some(bias), _) => Some(graph.map(function, &[bias, weight.clone()])),
        // That is a bias already.
        (None, Add) => return None,
        (None, Sub) => Some(graph.map(Neg, std::slice::from_ref(&weight))),
        (None, _) => None,
    };
    if matches!(function, Mul | Div) {
        let filters = graph.map(function, &[filters, weight]);
        // The new convolution's time is still the old one's.
        let outer = std::mem::replace(&mut graph.origin, origin);
        sums = graph.add(conv, [images, filters], info.clone());
        graph.origin = outer;
    }
    Some(bias.into_iter().fold(sums, |sums, bias| graph.map(Add, &[sums, bias])))
}

/// The last axis of a view that depends only on weights, and varies along that axis alone.
fn per_filter(graph: &FusionGraph<'_>, view: &View) -> Option<View> {
    let (last, others) = view.layout.axes.split_last()?;
    let is_per_filter = graph.is_fixed(view) && others.iter().all(|axis| axis.length == 1 || axis.stride == 0);
    is_per_filter.then(|| View { node: view.node, layout: Layout { axes: [*last][..].into(), ..view.layout } })
}
