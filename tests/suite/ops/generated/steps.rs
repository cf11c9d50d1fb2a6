//! The steps that graphs are generated from. Each takes the tensor to start from, and gives `None` if that doesn't suit.

use popart::ndarray::Axis;
use popart::ops::*;
use popart::{DataType, Op, Tensor};

use super::graph::{Generated, Kind};
use super::layers::{attention, layer, product, spelt_out, window};
use super::moves::{indexed, joined, sliced, stateful, view};
use super::reference::{self, Array, at, elementwise, larger, moved, tabulate};
use super::step::{Step, map, step};
use crate::ops::{typed, values};

/// Each way to add steps, and how often it is tried.
const KINDS: [(Grow, usize); 13] = [
    (unary, 2),
    (binary, 3),
    (reduction, 1),
    (along_lines, 1),
    (view, 2),
    (joined, 1),
    (indexed, 1),
    (product, 2),
    (stateful, 1),
    (attention, 1),
    (window, 2),
    (layer, 2),
    (spelt_out, 1),
];

type Grow = fn(&mut Generated, usize) -> Option<usize>;

pub fn add_any(graph: &mut Generated, x: usize) -> usize {
    let kinds: Vec<_> = KINDS.iter().flat_map(|&(add, weight)| vec![add; weight]).collect();
    loop {
        if let Some(result) = graph.random.choice(&kinds).unwrap()(graph, x) {
            return result;
        }
    }
}

/// Adds a view of this shape.
pub fn add_view(graph: &mut Generated, shape: &[usize]) -> usize {
    let (shape, axis) = (shape.to_vec(), graph.random.usize(..shape.len().max(1)));
    match graph.random.u8(..4) {
        0 if !shape.is_empty() => {
            let x = graph.operand(&moved(&shape, axis, shape[axis] + 1));
            sliced(graph, x, axis, 1, shape[axis], 1)
        }
        1 => {
            let x = graph.operand(&Vec::from_iter(shape.iter().rev().copied()));
            step!(graph, true, [x] => transpose(x), x.t().to_owned())
        }
        2 => {
            let x = graph.operand(&shape);
            recast(graph, x)
        }
        _ => {
            let x = narrower(graph, &shape);
            step!(graph, true, [x] with shape => broadcast_to(x, &shape), tabulate(&shape, |place| at(x, place)))
        }
    }
}

/// Casts to another type, and back.
fn recast(graph: &mut Generated, x: usize) -> usize {
    use DataType::{BF16, F16, F32, F64};
    let rounds = graph.kind == Kind::Values && graph.data_type.is_float();
    let through = *graph.random.choice(if rounds { &[F16, BF16, F32, F64][..] } else { &[F64] }).unwrap();
    step!(graph, false, [x] with through => cast(cast(x, through), x.data_type()), values(&typed(x, through)))
}

/// A tensor that broadcasts to `shape`.
pub fn narrower(graph: &mut Generated, shape: &[usize]) -> usize {
    let first = if graph.random.bool() { 0 } else { graph.random.usize(..=shape.len()) };
    let narrow: Vec<_> =
        shape[first..].iter().map(|&length| if graph.random.u8(..4) == 0 { 1 } else { length }).collect();
    graph.operand(&narrow)
}

pub fn any_axis(graph: &mut Generated, x: usize) -> Option<(usize, usize)> {
    let shape = graph.shape(x);
    graph.random.choice(0..shape.len()).map(|axis| (axis, shape[axis]))
}

/// How many of `[any type, floats, floats that need not stay finite]` the graph may choose from.
pub fn choose(graph: &mut Generated, [any, floats, wild]: [u8; 3]) -> u8 {
    let count = match (graph.data_type.is_float(), graph.kind) {
        (false, _) => any,
        (true, Kind::Gradients) => any + floats,
        (true, Kind::Values) => any + floats + wild,
    };
    graph.random.u8(..count)
}

pub fn unary(graph: &mut Generated, x: usize) -> Option<usize> {
    let (scalar, logistic) = (graph.random.i32(-1..=2), |x: f64| 1.0 / (1.0 + (-x).exp()));
    Some(match choose(graph, [8, 5, 4]) {
        0 => map!(graph, [x] => -x, -x),
        1 => map!(graph, [x] => abs(x), x.abs()),
        2 | 3 => map!(graph, [x] => relu(x), larger(x, 0.0)),
        4 => map!(graph, [x] with scalar => x * scalar, x * f64::from(scalar)),
        5 => map!(graph, [x] with scalar => scalar + x, f64::from(scalar) + x),
        6 => map!(graph, [x] => clip(x, -1, 2), x.clamp(-1.0, 2.0)),
        7 => recast(graph, x),
        8 => map!(graph, [x] => tanh(x), x.tanh()),
        9 => map!(graph, [x] => sigmoid(x), logistic(x)),
        10 => map!(graph, [x] => silu(x), x * logistic(x)),
        11 => map!(graph, [x] => elu(x), if x > 0.0 { x } else { x.exp_m1() }),
        12 => map!(graph, [x] => Gelu::new().approximate("tanh").apply(x),
            x * logistic((8.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3)))),
        13 => map!(graph, [x] => exp(x), x.exp()),
        14 => map!(graph, [x] => log(x), x.ln()),
        15 => map!(graph, [x] => sqrt(x), x.sqrt()),
        _ => map!(graph, [x] => power(x, 2), x * x),
    })
}

fn binary(graph: &mut Generated, x: usize) -> Option<usize> {
    let shape = graph.shape(x);
    let other = narrower(graph, &shape);
    let (a, b) = if graph.random.bool() { (x, other) } else { (other, x) };
    Some(match choose(graph, [8, 0, 2]) {
        0 | 1 => map!(graph, [a, b] => a + b, a + b),
        2 => map!(graph, [a, b] => a - b, a - b),
        3 | 4 => map!(graph, [a, b] => a * b, a * b),
        5 => map!(graph, [a, b] => maximum(a, b), larger(a, b)),
        6 => map!(graph, [a, b] => minimum(a, b), -larger(-a, -b)),
        7 | 8 => {
            let (c, d) = (narrower(graph, &shape), narrower(graph, &shape));
            let choice = |x: &[f64]| if x[0] < x[1] { x[2] } else { x[3] };
            step!(graph, true, [c, d, a, b] => select(less(c, d), a, b), elementwise(&[c, d, a, b].map(Array::clone), choice))
        }
        _ => map!(graph, [a, b] => a / b, a / b),
    })
}

fn reduction(graph: &mut Generated, x: usize) -> Option<usize> {
    let (rank, keep) = (graph.shape(x).len(), graph.random.bool());
    let axes = (0..rank).filter(|_| graph.random.u8(..5) < 2).collect();
    let choice = [Fold::Sum, Fold::Max, Fold::Mean][usize::from(choose(graph, [2, 1, 0]))];
    folded(graph, x, choice, axes, keep)
}

#[derive(Clone, Copy)]
pub enum Fold {
    Sum,
    Max,
    Mean,
}

pub fn folded(graph: &mut Generated, x: usize, choice: Fold, axes: Vec<usize>, keep: bool) -> Option<usize> {
    let count = axes.iter().map(|&axis| graph.shape(x)[axis]).product::<usize>();
    let fold = move |x: &Array, axes: &[usize], first, combine| {
        let dropped = axes.iter().rev().filter(|_| !keep);
        dropped.fold(reference::reduce(x, axes, first, combine), |x, &axis| x.remove_axis(Axis(axis)))
    };
    Some(match choice {
        Fold::Sum => step!(graph, false, [x] with axes => Sum::new().axis(&axes).keepdims(keep).apply(x),
            fold(x, &axes, 0.0, |a, b| a + b)),
        _ if count == 0 => return None,
        Fold::Max => step!(graph, false, [x] with axes => Max::new().axis(&axes).keepdims(keep).apply(x),
            fold(x, &axes, f64::NEG_INFINITY, larger)),
        Fold::Mean => step!(graph, false, [x] with axes => Mean::new().axis(&axes).keepdims(keep).apply(x),
            fold(x, &axes, 0.0, |a, b| a + b) / count as f64),
    })
}

pub fn softmax_along(graph: &mut Generated, x: usize, axis: usize) -> usize {
    step!(graph, false, [x] with axis => Softmax::new().axis(axis).apply(x), reference::lines(x, axis, reference::log_softmax).exp())
}

fn along_lines(graph: &mut Generated, x: usize) -> Option<usize> {
    let ((axis, _), last) = (any_axis(graph, x)?, graph.shape(x).len().saturating_sub(1));
    let running = |line: &[f64]| (1..=line.len()).map(|end| line[..end].iter().sum()).collect();
    let sorted = |line: &[f64]| {
        let mut line = line.to_vec();
        line.sort_by(|a, b| a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan())));
        line
    };
    Some(match choose(graph, [2, 3, 0]) {
        0 => step!(graph, false, [x] with axis => Cumsum::new().axis(axis).apply(x),
            reference::lines(x, axis, running)),
        1 => step!(graph, true, [x] with axis => Sort::new().axis(axis).apply(x), reference::lines(x, axis, sorted)),
        2 => softmax_along(graph, x, axis),
        // Near zero its error is absolute, and that of a step is taken to be relative.
        3 => step!(graph, false, [x] with axis => LogSoftmax::new().axis(axis).apply(x) - 1,
            reference::lines(x, axis, reference::log_softmax) - 1.0),
        _ => step!(graph, false, [x] => LayerNorm::new().eps(0.1).apply((x, None, None)),
            reference::lines(x, last, |line| reference::standardise(line, 0.1))),
    })
}
