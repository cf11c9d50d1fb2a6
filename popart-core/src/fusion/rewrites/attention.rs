//! Attention as one operation: from its own primitive, or found by its structure, which is a product of values and the
//! softmax of a scaled and masked product.

use popart_kernels::Layout;
use popart_kernels::attention::{MASKED_SCORE, MAX_MASKS, Zeroed};

use super::products::before_widening;
use crate::fusion::graph::{Candidate, FusionGraph, Node, Op, View};
use crate::ops::basis::invert_order;
use crate::passes::BuiltIn;
use crate::primitives::{Function, Primitive, Real};
use crate::program::{Attention, Mask, Operation};
use crate::types::{DataType, Dims, TensorInfo};

/// A product, scaled and then masked.
struct Scores {
    query: View,
    /// `[…, depth, keys]`.
    key: View,
    scale: f64,
    /// Each with its operand, if it has one.
    masks: Vec<(Mask, Option<View>)>,
}

/// The attention primitive, or the last product of attention whose scores nothing else needs.
pub fn attention(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    match (primitive, operands) {
        (Primitive::Attention { .. }, _) => declared(graph, primitive, operands, info),
        (Primitive::MatMul, [weights, value]) => spelt_out(graph, weights, value, info),
        _ => None,
    }
}

fn declared(graph: &mut FusionGraph<'_>, primitive: &Primitive, operands: &[View], info: &TensorInfo) -> Option<View> {
    let &Primitive::Attention { scale, causal, window, masked } = primitive else { return None };
    let shape = operands[0].layout.shape();
    let (batch, &[queries, depth]) = shape.split_last_chunk().expect("the query is a matrix");
    let with_batch = |view: &View, matrix: [usize; 2]| view.broadcast(&[batch, &matrix].concat());
    let (keys, fill) = (operands[1].layout.shape()[operands[1].rank() - 2], Real::new(f64::NEG_INFINITY));

    let mut masks = Vec::new();
    if masked {
        let is_flags = graph.data_type(&operands[3]) == DataType::Bool;
        let mask = if is_flags { Mask::Select { keeps: true, fill } } else { Mask::Add };
        masks.push((mask, Some(with_batch(&operands[3], [queries, keys]))));
    }
    if causal {
        let offset = operands.get(3 + usize::from(masked));
        let known = |offset| graph.element(offset).map(|bytes| bytemuck::pod_read_unaligned::<i64>(bytes) as isize);
        let ahead = offset.map_or(Some(0), known);
        let operand = offset.filter(|_| ahead.is_none()).map(|offset| with_batch(offset, [1, 1]));
        masks.push((Mask::Causal { ahead, window, fill, is_added: false }, operand));
    }
    let key = with_batch(&operands[1], [keys, depth]).matrix_transposed();
    let scores = Scores { query: operands[0].clone(), key, scale: scale.get(), masks };
    let value = with_batch(&operands[2], [keys, operands[2].layout.inner().length]);
    Some(add(graph, scores, value, Zeroed::MaskedRows, info))
}

fn spelt_out(graph: &mut FusionGraph<'_>, weights: &View, value: &View, info: &TensorInfo) -> Option<View> {
    let unguarded = before_nan_to_zero(graph, weights);
    let softmax = unguarded.or_else(|| graph.sole_producer(weights))?;
    let (shape, last) = (weights.layout.shape(), softmax.info.rank().checked_sub(1)?);
    let (own_batch, &[queries, keys]) = shape.split_last_chunk()?;
    let is_softmax = softmax.primitive() == Some(&Primitive::Softmax { axis: last, log: false });
    let is_plain = info.data_type() == DataType::F32
        && info.elements() > 0
        && shape[..shape.len() - 1] == info.shape()[..info.rank() - 1];
    if !(is_softmax && is_plain && softmax.info.shape()[last] == keys) {
        return None;
    }
    let zeroed = if unguarded.is_some() { Zeroed::NanRows } else { Zeroed::Never };
    let mut scores = scores(graph, &softmax.operands[0], MAX_MASKS)?;

    // Heads may be an axis of their own in some steps and not in others, and a mask needs them to be.
    let masks = scores.masks.iter().flat_map(|(_, operand)| operand);
    let finest = masks.map(|mask| mask.layout.shape()).max_by_key(|shape| shape.len()).unwrap_or_else(|| shape.clone());
    let batch = finest.strip_suffix(&[queries, keys])?;
    let with_batch = |view: &View, matrix: [usize; 2]| {
        let layout =
            view.layout.reshaped(&[batch, &matrix].concat()).filter(|_| view.layout.shape().ends_with(&matrix));
        Some(View { node: view.node, layout: layout? })
    };
    let (depth, values) = (scores.query.layout.inner().length, [keys, value.layout.inner().length]);
    let value = with_batch(&value.broadcast(&[own_batch, &values].concat()), values)?;
    (scores.query, scores.key) =
        (with_batch(&scores.query, [queries, depth])?, with_batch(&scores.key, [depth, keys])?);
    for (mask, operand) in &mut scores.masks {
        let view = operand.take()?;
        let view = View { node: view.node, layout: view.layout.reshaped(&finest)? };
        (*mask, *operand) = as_causal(graph, *mask, &view).map_or((*mask, Some(view)), |causal| (causal, None));
    }
    Some(add(graph, scores, value, zeroed, info))
}

/// Adds attention whose operands all have one batch, and whose result has the elements of `info`.
fn add(graph: &mut FusionGraph<'_>, scores: Scores, value: View, zeroed: Zeroed, info: &TensorInfo) -> View {
    let (masks, mask_operands): (Vec<_>, Vec<_>) = scores.masks.into_iter().unzip();
    let (query, key) = scaling_the_query(graph, scores.query, scores.key);
    let operands: Vec<_> = [query, key, value].into_iter().chain(mask_operands.into_iter().flatten()).collect();
    let mut operands = grouped(graph, &operands).unwrap_or(operands);
    // The kernel widens a block at a time, so a cache of halves needn't be cast.
    for operand in operands[1..3].iter_mut().filter(|_| graph.is_on(BuiltIn::HalfWeights)) {
        *operand = before_widening(graph, operand).unwrap_or_else(|| operand.clone());
    }
    let operands: Vec<_> = operands.iter().map(|operand| graph.forwards(operand)).collect();
    let (mut shape, last) = (operands[0].layout.shape(), operands[0].rank() - 1);
    shape[last] = operands[2].layout.inner().length;
    // The result lies as the queries do, which usually cancels the transpose that follows.
    let order = operands[0].memory_order().filter(|order| order[last] == last).unwrap_or_else(|| (0..=last).collect());
    let stored: Dims = order.iter().map(|&axis| shape[axis]).collect();
    let layout = Layout::contiguous(&stored).transposed(&invert_order(&order));
    let operand_type = graph.data_type(&operands[0]);
    let bf16_products =
        operand_type == DataType::BF16 || (graph.options.bf16_products && operand_type == DataType::F32);
    let attention = Attention { scale: Real::new(scores.scale), masks, zeroed, bf16_products, result: layout.clone() };
    let result = graph.add(Operation::Attention(attention), operands, TensorInfo::new(DataType::F32, stored));
    graph.push(&Primitive::Reshape(info.shape().into()), &[View { layout, ..result }], info)
}

/// A query and a key with the same product. PyTorch's exporter scales both, and scaling the keys copies a whole cache.
fn scaling_the_query(graph: &mut FusionGraph<'_>, query: View, key: View) -> (View, View) {
    let node = &graph[key.node];
    let unscaled = || {
        let (unscaled, factor) = graph.and_number(&node.operands)?;
        let other = node.operands.iter().find(|operand| *operand != unscaled)?;
        let factor = Some(other).filter(|_| factor.abs() <= 1.0 && graph.data_type(other) == DataType::F32)?;
        let factor =
            View { node: factor.node, layout: Layout { offset: factor.layout.offset, ..Layout::contiguous(&[]) } };
        Some((through(&key, unscaled)?, factor))
    };
    let is_worthwhile = node.is_computed() && query.layout.count() < key.layout.count();
    match (node.function() == Some(Function::Mul) && is_worthwhile).then(unscaled).flatten() {
        Some((key, factor)) => (graph.map(Function::Mul, &[query, factor]), key),
        None => (query, key),
    }
}

/// The operands with their heads in groups, if the keys and values are copies that repeat each head for its group. They are
/// then read from before those copies.
fn grouped(graph: &FusionGraph<'_>, operands: &[View]) -> Option<Vec<View>> {
    let copied = |view: &View| {
        let node = &graph[view.node];
        matches!(node.primitive(), Some(Primitive::Reshape(_))).then(|| &node.operands[0])
    };
    let sources = [copied(&operands[1])?, copied(&operands[2])?];
    let group = sources[0].layout.axes.iter().rfind(|axis| axis.stride == 0 && axis.length > 1)?.length;
    let split = |view: &View| {
        let shape = view.layout.shape();
        let (batch, &[heads, rows, columns]) = shape.split_last_chunk()?;
        let shape = heads.is_multiple_of(group).then(|| [batch, &[heads / group, group, rows, columns]].concat())?;
        Some(View { node: view.node, layout: view.layout.reshaped(&shape)? })
    };
    let mut operands = operands.iter().map(split).collect::<Option<Vec<_>>>()?;
    for (operand, source) in operands[1..].iter_mut().zip(sources) {
        *operand = through(operand, source)?;
    }
    Some(operands)
}

/// Where a view's elements lie in `source`, whose elements its node has in order. The view must have them all, once each.
fn through(view: &View, source: &View) -> Option<View> {
    let order = view.memory_order()?;
    let stored = view.layout.transposed(&order);
    let is_whole = stored.offset == 0 && stored.is_contiguous() && stored.count() == source.layout.count();
    let layout = is_whole.then(|| source.layout.reshaped(&stored.shape()))??;
    Some(View { node: source.node, layout: layout.transposed(&invert_order(&order)) })
}

/// `x`, if `view` is `select(x != x, 0, x)` and nothing else needs either.
fn before_nan_to_zero<'g>(graph: &'g FusionGraph<'_>, view: &View) -> Option<&'g Node> {
    graph.sole_producer(view)?;
    let [is_nan, zero, x] = graph.operands_of(Function::Select, view)? else { return None };
    let tests_x = graph.operands_of(Function::NotEqual, is_nan)?.iter().all(|operand| operand.merged() == x.merged());
    graph.producer(x).filter(|node| tests_x && node.extra_uses == 2 && graph.number(zero) == Some(0.0))
}

/// What a view is, if it is a product under at most `max_maps` scalings and masks.
fn scores(graph: &FusionGraph<'_>, view: &View, max_maps: usize) -> Option<Scores> {
    let node = graph.sole_producer(view)?;
    let below = |view: &View| scores(graph, view, max_maps.checked_sub(1)?);
    let masked = |view: &View, mask: Mask, operand: &View| {
        let mut scores = below(view)?;
        scores.masks.push((mask, Some(operand.clone())));
        Some(scores)
    };
    let selected = |scores: &View, flags: &View, keeps: bool, fill: &View| {
        masked(scores, Mask::Select { keeps, fill: Real::new(graph.number(fill)?) }, flags)
    };
    match (&node.op, node.function(), &node.operands[..]) {
        (Op::Compute(Operation::MatMul { .. }), _, [query, key]) if !graph.is_weight_matrix(key) => {
            Some(Scores { query: query.clone(), key: key.clone(), scale: 1.0, masks: Vec::new() })
        }
        (_, Some(Function::Add), [a, b]) => masked(a, Mask::Add, b).or_else(|| masked(b, Mask::Add, a)),
        (_, Some(Function::Select), [flags, a, b]) => {
            selected(a, flags, true, b).or_else(|| selected(b, flags, false, a))
        }
        _ => {
            let (unscaled, factor) = graph.multiple_of(view)?;
            let scores = below(unscaled).filter(|scores| scores.masks.is_empty())?;
            Some(Scores { scale: scores.scale * factor, ..scores })
        }
    }
}

/// The same mask without its operand, if that is a constant which hides each query's later keys.
fn as_causal(graph: &FusionGraph<'_>, mask: Mask, operand: &View) -> Option<Mask> {
    let (shown, hidden, ahead) = triangle(graph, operand)?;
    let (shows, fill) = match mask {
        Mask::Select { keeps, fill } => (graph.element(&shown)? == [u8::from(keeps)], fill),
        _ => (graph.number(&shown)? == 0.0, Real::new(graph.number(&hidden)?)),
    };
    let causal = Mask::Causal { ahead: Some(ahead as isize), window: None, fill, is_added: mask == Mask::Add };
    (shows && fill.get() as f32 <= MASKED_SCORE).then_some(causal)
}

/// If a constant is one matrix with one element up to some diagonal and another after it: those, and the diagonal.
fn triangle(graph: &FusionGraph<'_>, view: &View) -> Option<(View, View, usize)> {
    let Op::Constant(data, _) = &graph[view.node].op else { return None };
    let (batch, [rows, columns]) = view.layout.axes.split_last_chunk()?;
    if batch.iter().any(|axis| axis.length > 1 && axis.stride != 0) || rows.stride <= 0 || columns.stride != 1 {
        return None;
    }
    let (size, keys) = (data.data_type().size(), columns.length);
    let row =
        |row: usize| &data.bytes()[(view.layout.offset + row * rows.stride.unsigned_abs()) * size..][..keys * size];
    let shown = row(0).chunks(size).position(|element| element != &row(0)[..size])?;
    // Each row must be a window on one line of shown and then hidden elements.
    let line = [0, shown].map(|column| row(0)[column * size..][..size].repeat(keys)).concat();
    let is_triangle =
        (0..rows.length).all(|index| line[keys.saturating_sub(shown + index) * size..].starts_with(row(index)));
    let element = |column| View {
        node: view.node,
        layout: Layout { offset: view.layout.offset + column, ..Layout::contiguous(&[]) },
    };
    is_triangle.then(|| (element(0), element(shown), shown - 1))
}
