//! Elementwise functions that have a quicker form.

use std::f64::consts::FRAC_1_SQRT_2;

use crate::fusion::graph::{Candidate, FusionGraph, View};
use crate::primitives::{Function, Primitive};
use crate::types::DataType;

/// `x * (1 + erf(x / √2)) / 2` as GELU, wherever the halving is done.
pub fn gelu(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    if *primitive != Primitive::Map(Function::Mul) || info.data_type() != DataType::F32 {
        return None;
    }
    let unshared = |view| Some(view).filter(|view: &&View| graph[view.node].extra_uses == 0);
    let (factors, outer) = match graph.and_number(operands) {
        Some((product, outer)) => (graph.operands_of(Function::Mul, unshared(product)?)?, outer),
        None => (operands, 1.0),
    };
    // The product is `outer * (own * x) * inner * (slope * erf(spread * x) + offset)`, with either factor first.
    let x = [0, 1].into_iter().find_map(|side| {
        let (sum, inner) = graph.multiple_of(unshared(&factors[side])?).unwrap_or((&factors[side], 1.0));
        let (term, offset) = graph.and_number(graph.operands_of(Function::Add, unshared(sum)?)?)?;
        let (erf, slope) = graph.multiple_of(unshared(term)?).unwrap_or((term, 1.0));
        let (x, spread) = graph.multiple_of(&graph.operands_of(Function::Erf, unshared(erf)?)?[0])?;
        let is_x = |view: &View| view.merged() == x.merged();
        let other = &factors[1 - side];
        let (_, own) = if is_x(other) { (other, 1.0) } else { graph.multiple_of(other).filter(|(x, _)| is_x(x))? };
        let is_half = slope == offset && outer * inner * offset * own == 0.5;
        (is_half && (spread - FRAC_1_SQRT_2).abs() <= f32::EPSILON.into()).then_some(x)
    })?;
    let x = View { node: x.node, layout: x.layout.reshaped(info.shape())? };
    Some(graph.map(Function::Gelu, &[x]))
}

/// `select(0 < x, x, x * slope)` as the larger of the two, if the slope is between 0 and 1. That needs no mask.
pub fn leaky_relu(graph: &mut FusionGraph<'_>, (primitive, operands, _): Candidate<'_>) -> Option<View> {
    let (Primitive::Map(Function::Select), [is_positive, x, leak]) = (primitive, operands) else { return None };
    let [zero, compared] = graph.operands_of(Function::Less, is_positive)? else { return None };
    let (scaled, slope) = graph.and_number(graph.operands_of(Function::Mul, leak)?)?;
    let is_match = graph.number(zero) == Some(0.0) && [compared, scaled].iter().all(|it| it.merged() == x.merged());
    (is_match && 0.0 < slope && slope < 1.0).then(|| graph.map(Function::Max, &[x.clone(), leak.clone()]))
}

/// A square or a cube as the products that `Pow` makes of it. A cube of halves stays, since `Pow` rounds it only once.
pub fn power(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let (Primitive::Map(Function::Pow), [x, exponent]) = (primitive, operands) else { return None };
    let exponent = graph.number(exponent)?;
    let is_cube = exponent == 3.0 && !info.data_type().is_half();
    let square = (is_cube || exponent == 2.0).then(|| graph.map(Function::Mul, &[x.clone(), x.clone()]))?;
    Some(if is_cube { graph.map(Function::Mul, &[square, x.clone()]) } else { square })
}
