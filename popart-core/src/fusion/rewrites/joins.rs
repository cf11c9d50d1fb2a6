//! Finding concatenations that are spelt as sums of zero-padded parts.
//!
//! One product often gives the queries, keys and values side by side. The gradients of its slices are such parts.

use crate::fusion::graph::{Candidate, FusionGraph, View};
use crate::primitives::{Function, PadAxis, Primitive};

/// `a + b` as their parts joined, if each is a part padded with zeros and one part ends where the other starts.
pub fn join(graph: &mut FusionGraph<'_>, (primitive, operands, _): Candidate<'_>) -> Option<View> {
    let (Primitive::Map(Function::Add), [a, b]) = (primitive, operands) else { return None };
    let mut both = [padded_part(graph, a)?, padded_part(graph, b)?];
    both.sort_by_key(|part| part.padding.before);
    let [first, second] = both;
    let (axis, length) = (first.axis, first.view.layout.axes[first.axis].length);
    if second.axis != axis || first.padding.before + length != second.padding.before {
        return None;
    }
    let parts = [first.view, second.view].map(|view| parts_along(graph, axis, view)).concat();
    let joined = graph.infer_and_push(&Primitive::Concat { axis }, &parts);
    let rest = PadAxis { after: second.padding.after, ..first.padding };
    if rest == PadAxis::default() {
        return Some(joined);
    }
    let padding = (0..joined.rank()).map(|other| if other == axis { rest } else { PadAxis::default() });
    Some(graph.infer_and_push(&Primitive::Pad(padding.collect()), &[joined, first.zero]))
}

fn padded_part(graph: &FusionGraph<'_>, view: &View) -> Option<Padded> {
    let node = graph.exact_producer(view)?;
    let (Primitive::Pad(axes), [part, zero]) = (node.primitive()?, &node.operands[..]) else { return None };
    let mut padded = axes.iter().enumerate().filter(|(_, padding)| **padding != PadAxis::default());
    let (axis, &padding) = padded.next()?;
    let is_part = padded.next().is_none() && padding.between == 0 && graph.number(zero) == Some(0.0);
    is_part.then(|| Padded { view: part.clone(), zero: zero.clone(), axis, padding })
}

/// What a view is the concatenation of, which may be only itself.
fn parts_along(graph: &FusionGraph<'_>, axis: usize, view: View) -> Vec<View> {
    let concat = graph.exact_producer(&view).filter(|node| node.primitive() == Some(&Primitive::Concat { axis }));
    concat.map_or_else(|| vec![view.clone()], |node| node.operands.to_vec())
}

/// A view, and the zeros that are put around it along one axis.
struct Padded {
    view: View,
    zero: View,
    axis: usize,
    padding: PadAxis,
}
