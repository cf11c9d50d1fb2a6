//! Keeping quantised tensors as they are through the ops that only choose or move elements.

use popart_kernels::Layout;

use crate::fusion::dequantized::{Dequantized, is_ordinary_scale, is_ordinary_zero};
use crate::fusion::graph::{Candidate, FusionGraph, View};
use crate::primitives::{Function, Primitive, Reduction};
use crate::types::DataType;

/// From packed bytes to halves: a shift, a cast to the codes, one to floats, the zero point, the scale and a last cast.
const MAX_DEQUANTIZING_MAPS: usize = 6;

/// The bytes `round(x / scale) + zero`, with one known scale and zero point.
pub struct Quantize {
    /// All of its node, which nothing else reads.
    pub x: View,
    /// `u8` or `i8`.
    pub data_type: DataType,
    /// An [ordinary](is_ordinary_scale) one.
    pub scale: f64,
    /// A whole number.
    pub zero: f64,
}

impl Quantize {
    /// The quantisation that a cast ends.
    pub fn of(graph: &FusionGraph<'_>, (primitive, operands, _): Candidate<'_>) -> Option<Self> {
        let (&Primitive::Map(Function::Cast(data_type @ (DataType::U8 | DataType::I8))), [shifted]) =
            (primitive, operands)
        else {
            return None;
        };
        let (rounded, zero) = graph.unshared_by(Function::Add, shifted).unwrap_or((shifted, 0.0));
        let scaled = &graph.sole_producer(rounded).filter(|it| it.function() == Some(Function::Round))?.operands[0];
        let (x, scale) = graph.unshared_by(Function::Div, scaled).unwrap_or((scaled, 1.0));
        let is_match = graph.data_type(x) == DataType::F32 && is_ordinary_scale(scale) && is_ordinary_zero(zero);
        is_match.then(|| Self { x: x.clone(), data_type, scale, zero })
    }

    /// The same quantisation of another view.
    fn apply(&self, graph: &mut FusionGraph<'_>, x: &View) -> View {
        let [scale, zero] = [self.scale, self.zero].map(|number| graph.scalar(number as f32));
        let scaled = graph.map(Function::Div, &[x.clone(), scale]);
        let rounded = graph.map(Function::Round, &[scaled]);
        let shifted = graph.map(Function::Add, &[rounded, zero]);
        graph.map(Function::Cast(self.data_type), &[shifted])
    }
}

/// Quantising what was dequantised with the same numbers gives the codes back, and a concatenation is quantised in parts.
pub fn requantize(graph: &mut FusionGraph<'_>, candidate: Candidate<'_>) -> Option<View> {
    let (quantize, shape) = (Quantize::of(graph, candidate)?, candidate.2.shape());
    let result = if let Some(x) = Dequantized::of(graph, &quantize.x) {
        let is_same = x.numbers(graph)? == [quantize.scale, quantize.zero];
        Some(x.codes).filter(|codes| is_same && graph.data_type(codes) == quantize.data_type)?
    } else {
        let node = graph.sole_producer(&quantize.x)?;
        let concat = node.primitive().filter(|it| matches!(it, Primitive::Concat { .. }))?.clone();
        let parts = Some(node.operands.clone()).filter(|it| it.iter().all(|x| Dequantized::of(graph, x).is_some()))?;
        let parts: Vec<_> = parts.iter().map(|part| quantize.apply(graph, part)).collect();
        graph.infer_and_push(&concat, &parts)
    };
    Some(graph.reshaped(&result, shape))
}

/// Max pooling of dequantised bytes, as pooling of the bytes.
pub fn max_pool(graph: &mut FusionGraph<'_>, (primitive, operands, _): Candidate<'_>) -> Option<View> {
    let Primitive::Pool { window, reduction: Reduction::Max } = primitive else { return None };
    // A window of nothing but padding has minus infinity, which no code stands for.
    window.iter().all(|it| it.dilation == 1 && it.before.max(it.after) < it.size as isize).then_some(())?;
    let x = Dequantized::of(graph, &operands[0]).filter(|x| graph.data_type(&x.codes).is_integer())?;
    let [scale, zero] = x.numbers(graph).filter(|_| graph.data_type(&operands[0]) == DataType::F32)?;
    let [scale, zero] = [scale, zero].map(|number| graph.scalar(number as f32));
    let codes = graph.infer_and_push(primitive, &[x.codes]);
    let widened = graph.cast(&codes, DataType::F32);
    let centred = graph.map(Function::Sub, &[widened, zero]);
    Some(graph.map(Function::Mul, &[centred, scale]))
}

/// A look-up in a dequantised table, as the dequantisation of the rows that it takes.
pub fn look_up(graph: &mut FusionGraph<'_>, (primitive, operands, info): Candidate<'_>) -> Option<View> {
    let (Primitive::Gather { .. }, [table, indices]) = (primitive, operands) else { return None };
    let ([1, rows, _], [1, _, 1]) = (&table.layout.shape()[..], &indices.layout.shape()[..]) else { return None };
    Dequantized::source(graph, table).filter(|_| *rows > 1 && info.elements() > 0)?;
    let rows = gathered(graph, &table.transposed(&[1, 2]), (primitive, indices), MAX_DEQUANTIZING_MAPS)?;
    Some(rows.broadcast(&[&[1], &rows.layout.shape()[..]].concat()))
}

/// Some rows of a view. Those of a map are that map of its operands' rows, to a depth of so many `maps`.
fn gathered(
    graph: &mut FusionGraph<'_>,
    view: &View,
    (gather, indices): (&Primitive, &View),
    maps: usize,
) -> Option<View> {
    let (mut layout, node) = (view.layout.clone(), &graph[view.node]);
    let rows = std::mem::replace(&mut layout.axes[0].length, indices.layout.count());
    let row = usize::try_from(layout.axes[0].stride).ok()?;
    if row == 0 {
        return Some(View { node: view.node, layout });
    }
    (rows * row == node.info.elements() && layout.axes.iter().all(|axis| axis.stride >= 0)).then_some(())?;
    let shape = node.info.shape();
    let inner = (1..=shape.len()).find(|&axis| shape[axis..].iter().product::<usize>() == row);
    let result = match node.function().zip(inner).filter(|_| maps > 0) {
        Some((function, inner)) => {
            let (shape, operands) = ([&[rows], &shape[inner..]].concat(), node.operands.clone());
            let of = |x: &View| {
                gathered(graph, &View { layout: x.layout.reshaped(&shape)?, ..*x }, (gather, indices), maps - 1)
            };
            let operands = operands.iter().map(of).collect::<Option<Vec<_>>>()?;
            graph.map(function, &operands)
        }
        None => {
            let operands = [View { node: view.node, layout: Layout::contiguous(&[1, rows, row]) }, indices.clone()];
            graph.plain(gather, &operands)
        }
    };
    Some(View { node: graph.contiguous(&result).node, layout })
}

/// A fused multiply-add that is [spelt out](crate::ops::quantization::mul_add) in `f64`, as one function.
pub fn mul_add(graph: &mut FusionGraph<'_>, (primitive, operands, _): Candidate<'_>) -> Option<View> {
    let (Primitive::Map(Function::Cast(DataType::F32)), [sum]) = (primitive, operands) else { return None };
    let [product, c] = graph.through(Function::Add, sum).filter(|_| graph.data_type(sum) == DataType::F64)?;
    let [a, b] = graph.through(Function::Mul, &product)?;
    let narrow = |wide: View| match graph.through(Function::Cast(DataType::F64), &wide) {
        Some([x]) => matches!(graph.data_type(&x), DataType::F32 | DataType::U8 | DataType::I8).then_some(x),
        None => graph.number(&wide).is_some_and(|it| f64::from(it as f32) == it).then_some(wide),
    };
    let operands = [narrow(a)?, narrow(b)?, narrow(c)?].map(|x| match graph.number(&x) {
        Some(number) => graph.scalar(number as f32).broadcast(&x.layout.shape()),
        None => graph.cast(&x, DataType::F32),
    });
    Some(graph.map(Function::MulAdd, &operands))
}
