//! Folding what follows a product of bytes into it, a map at a time, so that it is done before the sums leave the kernel.

use popart_kernels::Layout;
use popart_kernels::matmul::quantized::{Residual, Sums};

use super::integer_products::{MAX_I32_TERMS, Product, range_of};
use crate::fusion::{Candidate, Dequantized, FusionGraph, Quantize, View};
use crate::primitives::{Function, Primitive};
use crate::types::{DataType, TensorData};

/// A bias for exact sums, their conversion to `f32`, or a scale for those.
pub fn scaling(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let &Primitive::Map(function @ (Function::Add | Function::Mul | Function::Cast(DataType::F32))) = primitive else {
        return None;
    };
    let (side, mut product) = operands.iter().enumerate().find_map(|(side, x)| Some((side, Product::of(graph, x)?)))?;
    let other = || operands.get(1 - side).filter(|it| it.node != operands[side].node);
    match (function, product.sums) {
        (Function::Add, Sums::Exact) if is_zero(graph, &product.bias) => product.bias = product.per_column(other()?)?,
        (Function::Cast(_), Sums::Exact) => product.sums = Sums::Scaled,
        (Function::Mul, Sums::Scaled) if graph.number(&product.scale) == Some(1.0) => {
            product.scale = product.per_column(other()?)?
        }
        _ => return None,
    }
    let result = product.add(graph);
    Some(graph.reshaped(&result, info.shape()))
}

/// Quantising scaled sums, perhaps after a bias and a clamp.
pub fn requantizing(graph: &mut FusionGraph<'_>, candidate: Candidate<'_>) -> Option<View> {
    let quantize @ Quantize { data_type, scale, zero, .. } = &Quantize::of(graph, candidate)?;
    let (x, [least, most]) = before_clamps(graph, quantize);
    let biased = graph.operands_of(Function::Add, x).filter(|_| graph.sole_producer(x).is_some());
    let mut product = Product::of(graph, biased.map_or(x, |it| &it[0])).filter(|it| it.sums == Sums::Scaled)?;
    if let Some([_, bias]) = biased {
        product.shift = product.per_column(bias)?;
        if let Some((whole, rest)) = split_bias(graph, &product) {
            (product.bias, product.shift) = (graph.literal(whole), graph.literal(rest));
        }
    }
    if *scale != 1.0 {
        let divisor = graph.scalar(*scale as f32);
        [product.scale, product.shift] =
            [product.scale, product.shift].map(|it| graph.map(Function::Div, &[it, divisor.clone()]));
    }
    product.sums = Sums::Requantized { data_type: *data_type, zero: *zero as i32, least, most, residual: None };
    let result = product.add(graph);
    Some(graph.reshaped(&result, candidate.2.shape()))
}

/// What is quantised, without the limits that are put on it first, and the least and the most code that those leave.
fn before_clamps<'a>(graph: &'a FusionGraph<'_>, quantize: &'a Quantize) -> (&'a View, [i32; 2]) {
    let (mut x, mut range) = (&quantize.x, range_of(quantize.data_type));
    let limit = |x| {
        [Function::Max, Function::Min].iter().zip(0..).find_map(|(&it, end)| Some((graph.unshared_by(it, x)?, end)))
    };
    // From the outside in, each limit is clamped by those that are applied after it.
    while let Some(((inner, limit), end)) = limit(x).filter(|((_, limit), _)| !limit.is_nan()) {
        let code = f64::from((limit as f32 / quantize.scale as f32).round_ties_even()) + quantize.zero;
        (x, range[end]) = (inner, code.clamp(range[0], range[1]));
    }
    (x, range.map(|code| code as i32))
}

/// Quantising the sum of requantised sums and other bytes, as a residual connection does.
pub fn residual(graph: &mut FusionGraph<'_>, candidate: Candidate<'_>) -> Option<View> {
    let quantize = Quantize::of(graph, candidate)?;
    let (x, [least, most]) = before_clamps(graph, &quantize);
    let (terms, numbers) = dequantized_sum(graph, x, &quantize).or_else(|| weighted_sum(graph, x, &quantize))?;
    terms.iter().all(|term| graph.data_type(term) == quantize.data_type && graph.is_whole(term)).then_some(())?;
    // The later term is the product to add to, unless it is read elsewhere too and would be computed twice.
    let own = usize::from(terms[1].node > terms[0].node);
    graph.operands_of(Function::Add, x).is_none_or(|it| graph.sole_producer(&it[own]).is_some()).then_some(())?;
    let mut product = Product::of(graph, &terms[own]).filter(|_| terms[0].node != terms[1].node)?;
    let Sums::Requantized { residual, .. } = &mut product.sums else { return None };
    *residual = Some(Residual { is_first: own == 1, numbers: numbers.map(f32::to_bits), least, most });
    product.residual = Some(terms[1 - own].clone());
    let result = product.add(graph);
    Some(graph.reshaped(&result, candidate.2.shape()))
}

/// The bytes and the numbers of a [`Residual`], from a sum of two dequantised tensors.
fn dequantized_sum(graph: &FusionGraph<'_>, sum: &View, to: &Quantize) -> Option<([View; 2], [f32; 3])> {
    let [a, b] = graph.through(Function::Add, sum).filter(|_| graph.sole_producer(sum).is_some())?.map(|term| {
        let x = Dequantized::of(graph, &term)?;
        x.numbers(graph).map(|[scale, zero]| (x.codes, scale as f32 / to.scale as f32, zero as f32))
    });
    let ((a, a_ratio, a_zero), (b, b_ratio, b_zero)) = (a?, b?);
    Some(([a, b], [a_ratio, b_ratio, to.zero as f32 - a_ratio.mul_add(a_zero, b_ratio * b_zero)]))
}

/// The same from the two multiply-adds themselves.
fn weighted_sum(graph: &FusionGraph<'_>, sum: &View, to: &Quantize) -> Option<([View; 2], [f32; 3])> {
    let [a, a_ratio, rest] = graph.through(Function::MulAdd, sum).filter(|_| (to.scale, to.zero) == (1.0, 0.0))?;
    let [b, b_ratio, constant] = graph.through(Function::MulAdd, &rest)?;
    let [[a], [b]] =
        [graph.through(Function::Cast(DataType::F32), &a)?, graph.through(Function::Cast(DataType::F32), &b)?];
    let [a_ratio, b_ratio, constant] = [a_ratio, b_ratio, constant].map(|it| Some(graph.number(&it)? as f32));
    Some(([a, b], [a_ratio?, b_ratio?, constant?]))
}

/// A known shift as a bias for the exact sums, in the columns where it is a multiple of their scale, and as what is left.
///
/// QDQ graphs hold a bias so, and other runtimes add it so.
fn split_bias(graph: &FusionGraph<'_>, product: &Product) -> Option<(TensorData, TensorData)> {
    let terms = product.operands[1].layout.count() / product.spec.filters;
    let room = (MAX_I32_TERMS.checked_sub(terms).filter(|_| is_zero(graph, &product.bias))? * 255 * 255) as f64;
    let [shifts, scales] = [&product.shift, &product.scale].map(|it| numbers(graph, it, product.spec.filters));
    let split = |(shift, scale): (f64, f64)| {
        let (exact, whole) = (shift / scale, (shift / scale).round());
        let is_whole = (exact - whole).abs() <= exact.abs() * 4.0 * f64::from(f32::EPSILON);
        if is_whole && whole.abs() <= room { (whole as i32, 0.0) } else { (0, shift as f32) }
    };
    let (whole, rest): (Vec<_>, Vec<_>) = shifts?.into_iter().zip(scales?).map(split).unzip();
    Some((ndarray::Array1::from(whole).into(), ndarray::Array1::from(rest).into()))
}

/// The elements of a list of constants, or of products of those, repeated to this length.
fn numbers(graph: &FusionGraph<'_>, list: &View, length: usize) -> Option<Vec<f64>> {
    if let Some([a, b]) = graph.through(Function::Mul, list) {
        return Some(numbers(graph, &a, length)?.iter().zip(numbers(graph, &b, length)?).map(|(a, b)| a * b).collect());
    }
    let (all, Layout { offset, axes }) = (graph.constant(list)?.to_f64s().ok()?, list.layout.broadcast(&[length]));
    Some((0..length as isize).map(|index| all[offset.wrapping_add_signed(index * axes[0].stride)]).collect())
}

fn is_zero(graph: &FusionGraph<'_>, integers: &View) -> bool {
    graph.element(integers) == Some(&[0; 4])
}
