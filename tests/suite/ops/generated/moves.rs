//! The steps that move elements about, which is where views and shared storage can go wrong.

use popart::ndarray::{self, Array1, Axis};
use popart::ops::*;
use popart::{Op, Tensor, VariableKind, assign, constant, init, repeat, variable};

use super::graph::Generated;
use super::reference::{Array, elementwise, larger, moved, tabulate};
use super::step::{Step, step};
use super::steps::any_axis;

pub fn sliced(graph: &mut Generated, x: usize, axis: usize, start: usize, count: usize, step: isize) -> usize {
    let (shape, stop) = (moved(&graph.shape(x), axis, count), start as isize + count as isize * step);
    let stop = (stop >= 0).then_some(stop as i64);
    step!(graph, true, [x] with axis, start, step => Slice::new().axis(axis).start(start).stop(stop).step(step).apply(x),
        tabulate(&shape, |place| x[&*moved(place, axis, start.wrapping_add_signed(place[axis] as isize * step))]))
}

pub fn view(graph: &mut Generated, x: usize) -> Option<usize> {
    let mut shape = graph.shape(x);
    let mut order = Vec::from_iter(0..shape.len());
    graph.random.shuffle(&mut order);
    match graph.random.u8(..4) {
        0 => {
            return Some(
                step!(graph, true, [x] with order => Transpose::new().axes(&order).apply(x), x.clone().permuted_axes(&*order)),
            );
        }
        1 => {
            let (axis, length) = any_axis(graph, x)?;
            let (start, step) = (graph.random.choice(0..length)?, graph.random.choice([1isize, 1, 2, 3, -1, -2])?);
            let most = if step > 0 { length - start } else { start + 1 }.div_ceil(step.unsigned_abs());
            let count = if graph.random.bool() { most } else { graph.random.usize(..=most) };
            return Some(sliced(graph, x, axis, start, count, step));
        }
        2 if shape.len() < 5 => {
            shape.insert(graph.random.usize(..=shape.len()), 1);
            graph.random.shuffle(&mut shape);
        }
        _ => {
            let axis = graph.random.choice(1..shape.len())?;
            shape[axis - 1] *= shape.remove(axis);
        }
    }
    Some(step!(graph, true, [x] with shape => reshape(x, &shape), x.to_shape(&*shape).unwrap().to_owned()))
}

pub fn joined(graph: &mut Generated, x: usize) -> Option<usize> {
    let ((axis, _), shape) = (any_axis(graph, x)?, graph.shape(x));
    if graph.random.bool() {
        let length = graph.random.usize(..4);
        let y = graph.operand(&moved(&shape, axis, length));
        return Some(step!(graph, true, [y, x] with axis => Concat::new().axis(axis).apply(vec![y, x]),
            ndarray::concatenate(Axis(axis), &[y.view(), x.view()]).unwrap()));
    }
    let mut width = || graph.random.choice([0usize, 0, 0, 1, 1, 2]).unwrap();
    let (widths, value) = (shape.iter().map(|_| [width(), width()]).collect::<Vec<_>>(), width() as f64);
    let padded: Vec<_> = shape.iter().zip(&widths).map(|(length, [before, after])| before + length + after).collect();
    Some(step!(graph, true, [x] with widths => Pad::new(&widths).value(value).apply(x), tabulate(&padded, |place| {
        let inner: Vec<_> = place.iter().zip(&widths).map(|(at, [before, _])| at.wrapping_sub(*before)).collect();
        x.get(&*inner).copied().unwrap_or(value)
    })))
}

pub fn indexed(graph: &mut Generated, x: usize) -> Option<usize> {
    let (axis, length) = any_axis(graph, x).filter(|(_, length)| *length > 0)?;
    let (count, start) = (graph.random.usize(..=length.min(4)), graph.random.usize(..length));
    let (rows, shape) =
        (Vec::from_iter((0..count).map(|_| graph.random.usize(..length))), moved(&graph.shape(x), axis, count));
    let (start, trailing) = (start.min(length - count), shape.len() - axis - 1);
    let indices = move |rows: &[usize]| {
        constant(Array1::from_iter(rows.iter().map(|&row| row as i32 - (row % 2 * length) as i32)))
    };
    let written = move |x: &Array, y: &Array, rows: &[usize], combine: fn(f64, f64) -> f64| {
        let mut result = x.clone();
        for (from, &to) in rows.iter().enumerate() {
            result
                .index_axis_mut(Axis(axis), to)
                .zip_mut_with(&y.index_axis(Axis(axis), from), |old, &new| *old = combine(*old, new));
        }
        result
    };
    let spread = move |list: Tensor, like: Tensor| {
        broadcast_to(reshape(list, [vec![count], vec![1; trailing]].concat()), like.shape())
    };
    Some(match graph.random.u8(..5) {
        0 | 1 => step!(graph, true, [x] with axis, rows => Take::new().axis(axis).apply((x, indices(&rows))),
            tabulate(&shape, |place| x[&*moved(place, axis, rows[place[axis]])])),
        2 => step!(graph, true, [x] with axis, start => DynamicSlice::new(count).axis(axis).apply((x, start.into())),
            tabulate(&shape, |place| x[&*moved(place, axis, start + place[axis])])),
        3 => {
            let y = graph.operand(&shape);
            step!(graph, true, [x, y] with axis, start => DynamicUpdate::new().axis(axis).apply((x, y, start.into())),
                written(x, y, &Vec::from_iter(start..start + count), |_, new| new))
        }
        _ => {
            let y = graph.operand(&shape);
            step!(graph, false, [x, y] with axis, rows => Scatter::new().axis(axis).reduction("sum").apply((x, spread(indices(&rows), y), y)),
                written(x, y, &rows, |old, new| old + new))
        }
    })
}

/// Steps that tempt the memory planner to write over a value that is still needed.
pub fn stateful(graph: &mut Generated, x: usize) -> Option<usize> {
    let (y, rounds) = (graph.operand(&graph.shape(x)), graph.random.usize(..4));
    let flipped = |x: &Array| x.slice_each_axis(|_| ndarray::Slice::new(0, None, -1)).to_owned();
    if graph.random.bool() {
        return Some(step!(graph, false, [x, y] with rounds => repeat(rounds, (x, y), |(a, b)| (b, flip(a) - b)).0,
            (0..rounds).fold((x.clone(), y.clone()), |(a, b), _| (b.clone(), flipped(&a) - b)).0));
    }
    let name = format!("state{}", graph.random.u64(..));
    Some(step!(graph, false, [x, y] with name => {
        let earlier = assign(variable(VariableKind::State, &name, x.info(), init::zeros()), x);
        assign(earlier, maximum(earlier, y)) - flip(earlier)
    }, elementwise(&[x.clone(), y.clone()], |pair| larger(pair[0], pair[1])) - flipped(x)))
}
