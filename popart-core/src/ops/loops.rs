//! Loops that carry a state and stack what each iteration yields, for scans and recurrent layers.
//!
//! The body is given the iteration's number, an `i64`, and the state. It gives the next state and then what it yields.
//! A loop gives the last state and then the stacks.

use super::prelude::*;
use crate::trace::{Subgraph, repeat};

/// A loop on the device.
pub fn looped(count: usize, state: &[Tensor], body: impl FnOnce(Tensor, &[Tensor]) -> Vec<Tensor>) -> Vec<Tensor> {
    repeat_stacking(count, state, &round(state, body))
}

/// As [`looped`], but the numbers may count down, and each stack is in their order. The body gives the next state apart from
/// what it yields, and so does the loop.
pub fn sweep(
    count: usize,
    counts_down: bool,
    state: &[Tensor],
    body: impl FnOnce(Tensor, &[Tensor]) -> (Vec<Tensor>, Vec<Tensor>),
) -> (Vec<Tensor>, Vec<Tensor>) {
    let body = round(state, |number, state| <[_; 2]>::from(body(number, state)).concat());
    let mut last = stacking(count, counts_down, state, &body);
    let stacks = last.split_off(state.len());
    (last, stacks)
}

/// As [`looped`], with a body that is recorded already.
pub fn repeat_stacking(count: usize, state: &[Tensor], body: &Subgraph) -> Vec<Tensor> {
    stacking(count, false, state, body)
}

fn round(state: &[Tensor], body: impl FnOnce(Tensor, &[Tensor]) -> Vec<Tensor>) -> Subgraph {
    let infos: Vec<_> =
        [TensorInfo::new(DataType::I64, [])].into_iter().chain(state.iter().map(|it| it.info())).collect();
    Subgraph::new("round", &infos, |inputs| body(inputs[0], &inputs[1..]))
}

fn stacking(count: usize, counts_down: bool, state: &[Tensor], body: &Subgraph) -> Vec<Tensor> {
    let yields = body.result_infos().split_off(state.len());
    let stacks = yields.iter().map(|info| zero_stack(count, info));
    let first: Vec<_> = state.iter().copied().chain(stacks).collect();
    if count == 0 {
        return first;
    }
    let (start, step) = if counts_down { (count - 1, -1) } else { (0, 1) };
    let next = |(number, carried): (Tensor, Vec<Tensor>)| {
        let mut outputs = body.call(&[&[number], &carried[..state.len()]].concat());
        for (output, &stack) in outputs.iter_mut().zip(&carried).skip(state.len()) {
            *output = dynamic_update(stack, reshape_axes(*output, 0, 0, &[1]), number);
        }
        (number + step, outputs)
    };
    repeat(count, (scalar(DataType::I64, start as f64), first), next).1
}

/// Zeros with room for `count` rows of this type and shape.
pub fn zero_stack(count: usize, row: &TensorInfo) -> Tensor {
    filled(&row.with_shape([&[count], row.shape()].concat()), 0.0)
}

/// A loop whose iterations are recorded one after another, each of which yields `yields` tensors.
pub fn unrolled(
    count: usize,
    state: &[Tensor],
    yields: usize,
    body: impl Fn(Tensor, &[Tensor]) -> Vec<Tensor>,
) -> Vec<Tensor> {
    let (mut next, mut rows) = (state.to_vec(), Vec::new());
    for number in 0..count {
        next = body(scalar(DataType::I64, number as f64), &next);
        rows.push(next.split_off(state.len()));
    }
    [next, stacked(&rows, yields)].concat()
}

/// Each column of some rows, stacked. With no rows nothing tells a stack's type, and it is `f32[0]`.
pub fn stacked(rows: &[Vec<Tensor>], columns: usize) -> Vec<Tensor> {
    let column = |at: usize| rows.iter().map(|row| row[at]).collect::<Vec<_>>();
    (0..columns).map(|at| if rows.is_empty() { zeros([0]) } else { stack(column(at)) }).collect()
}

/// The row of a sequence for an iteration.
pub fn row(sequence: Tensor, number: Tensor) -> Tensor {
    let known = number.literal().and_then(|data| data.to_i64s().ok());
    let row = match known {
        // A loop of no iterations is still recorded, to find its shapes.
        _ if sequence.dim(0) == 0 => filled(&sequence.info().with_length(0, 1), 0.0),
        Some(number) => sliced(sequence, 0, number[0] as usize, 1),
        None => dynamic_slice(sequence, number, 1),
    };
    squeezed(row, &[0])
}

/// Each element combined with those before it along an axis, by an associative function.
///
/// This is the Hillis–Steele scan, whose depth is logarithmic in the length.
pub fn associative_scan(x: Tensor, axis: usize, combine: impl Fn(Tensor, Tensor) -> Tensor) -> Tensor {
    let length = x.dims()[axis];
    (0..usize::BITS).map(|power| 1 << power).take_while(|distance| *distance < length).fold(x, |x, distance| {
        let [earlier, later] = [0, distance].map(|start| sliced(x, axis, start, length - distance));
        concatenate(&[sliced(x, axis, 0, distance), combine(earlier, later)], axis)
    })
}
