//! The layers of networks, as runs of steps that a device may fuse or recognise, and near misses of those.

use popart::ops::*;
use popart::{DataType, Op, Tensor};

use super::graph::Generated;
use super::reference::{self, Array, Window, elementwise, larger, moved};
use super::step::{Step, map, step};
use super::steps::{Fold, any_axis, choose, folded, narrower, softmax_along, unary};

/// A product or a window, and then some of a bias, a scale, a residual and an activation.
pub fn layer(graph: &mut Generated, x: usize) -> Option<usize> {
    let is_image = graph.shape(x).len() == 4;
    let mut y = if is_image { window(graph, x) } else { product(graph, x) }?;
    let shape = graph.shape(y);
    let per_channel = if is_image { vec![shape[1], 1, 1] } else { vec![shape[shape.len() - 1]] };
    for _ in 0..graph.random.usize(1..5) {
        y = match graph.random.u8(..5) {
            0 | 1 => {
                let bias = graph.weight(&per_channel);
                map!(graph, [y, bias] => y + bias, y + bias)
            }
            2 => {
                let scale = graph.weight(&per_channel);
                map!(graph, [y, scale] => scale * y, scale * y)
            }
            3 => {
                let residual = graph.operand(&shape);
                map!(graph, [y, residual] => residual + y, residual + y)
            }
            _ => unary(graph, y)?,
        };
    }
    Some(y)
}

/// A softmax or a normalisation as exporters write it. Each statistic is usually, but not always, of the last axis.
pub fn spelt_out(graph: &mut Generated, x: usize) -> Option<usize> {
    // Fused, their steps don't overflow where those of `f16` would.
    let is_wide = graph.data_type.is_float() && graph.data_type != DataType::F16;
    let last = graph.shape(x).len().checked_sub(1).filter(|_| is_wide && !graph.shape(x).contains(&0))?;
    let statistic = |graph: &mut Generated, x, fold| {
        let axis = if graph.random.u8(..6) == 0 { any_axis(graph, x)?.0 } else { last };
        folded(graph, x, fold, vec![axis], true)
    };
    let less = |graph: &mut Generated, x, fold| {
        let centre = statistic(graph, x, fold)?;
        Some(map!(graph, [x, centre] => x - centre, x - centre))
    };
    let (y, scale) = if graph.random.bool() {
        let y = less(graph, x, Fold::Max)?;
        let y = map!(graph, [y] => exp(y), y.exp());
        (y, statistic(graph, y, Fold::Sum)?)
    } else {
        let y = if graph.random.bool() { less(graph, x, Fold::Mean)? } else { x };
        let squares = map!(graph, [y] => y * y, y * y);
        let variance = statistic(graph, squares, Fold::Mean)?;
        (y, map!(graph, [variance] => sqrt(variance + 0.125), (variance + 0.125).sqrt()))
    };
    Some(map!(graph, [y, scale] => y / scale, y / scale))
}

fn multiplied(graph: &mut Generated, a: usize, b: usize) -> usize {
    step!(graph, false, [a, b] => matmul(a, b), reference::matmul(a, b))
}

pub fn product(graph: &mut Generated, x: usize) -> Option<usize> {
    let (shape, length) = (graph.shape(x), graph.any_length());
    let (batch, &[rows, columns]) = shape.split_last_chunk()?;
    let batch = &batch[graph.random.choice([0, batch.len(), batch.len() / 2])?..];
    let is_left = graph.random.u8(..4) > 0;
    let other = graph.operand(&[batch, &if is_left { [columns, length] } else { [length, rows] }].concat());
    Some(if is_left { multiplied(graph, x, other) } else { multiplied(graph, other, x) })
}

pub fn attention(graph: &mut Generated, x: usize) -> Option<usize> {
    let (shape, keys) = (graph.shape(x), graph.any_length().min(17));
    let last = shape.len().checked_sub(2).filter(|_| graph.data_type.is_float() && graph.random.bool())? + 1;
    let [k, v] = [(); 2].map(|()| graph.operand(&moved(&shape, last - 1, keys)));
    let k = step!(graph, true, [k] => swapaxes(k, -1, -2),
        k.clone().permuted_axes([Vec::from_iter(0..last - 1), vec![last, last - 1]].concat()));
    let scores = multiplied(graph, x, k);
    let mut scores = map!(graph, [scores] => scores * 0.25, scores * 0.25);
    if graph.random.bool() {
        let mask = narrower(graph, &graph.shape(scores));
        scores = map!(graph, [scores, mask] => scores + mask, scores + mask);
    }
    let weights = softmax_along(graph, scores, last);
    Some(multiplied(graph, weights, v))
}

pub fn window(graph: &mut Generated, x: usize) -> Option<usize> {
    let shape = Some(graph.shape(x)).filter(|shape| shape.len() == 4 && shape[2] * shape[3] > 0)?;
    let mut pair = |choices: &[usize]| {
        let (first, second) = (*graph.random.choice(choices).unwrap(), *graph.random.choice(choices).unwrap());
        [first, if graph.random.bool() { first } else { second }]
    };
    let (size, stride, padding, dilation) = (pair(&[1, 2, 3, 3]), pair(&[1, 1, 2]), pair(&[0, 1]), pair(&[1, 1, 1, 2]));
    let conv = Some(Window { size, stride, padding, dilation }).filter(|it| !it.positions(&shape).contains(&0))?;
    let pool = Window { padding: [0, 1].map(|axis| padding[axis].min(size[axis] / 2)), dilation: [1, 1], ..conv };
    Some(match choose(graph, [4, 1, 0]) {
        0..3 => {
            let groups =
                graph.random.choice([1, 1, 2, shape[1]]).filter(|&groups| shape[1].checked_rem(groups) == Some(0))?;
            let filters = groups * if groups > 2 { graph.random.usize(1..3) } else { graph.any_length().min(17) };
            // Whether padding times infinity makes a NaN is left open.
            let w = Some(graph.operand(&[[filters, shape[1] / groups], size].concat()))
                .filter(|&w| padding == [0, 0] || graph.is_finite(w))?;
            step!(graph, false, [x, w] with conv, groups =>
                Conv2d::new().stride(stride).padding(conv.padding).dilation(dilation).groups(groups).apply((x, w, None)),
                conv.convolve(x, w, groups))
        }
        _ if pool.positions(&shape).contains(&0) => return None,
        3 => step!(graph, false, [x] with pool => MaxPool2d::new(size).stride(stride).padding(pool.padding).apply(x),
            pool.pool(x, f64::NEG_INFINITY, larger)),
        _ => step!(graph, false, [x] with pool => AvgPool2d::new(size).stride(stride).padding(pool.padding).apply(x),
            pool.pool(x, 0.0, |a, b| a + b) / (size[0] * size[1]) as f64),
    })
}
