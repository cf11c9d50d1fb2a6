//! Sequences and optionals.

use std::sync::Arc;

use super::prelude::*;
use super::table::Operand;
use super::views::joined;
use crate::onnx::body::Body;
use crate::onnx::values::{Sequence, Value, as_stack};

operators! {
    SequenceEmpty 11 () [dtype: Option<Code>] => Sequence::default();
    SequenceConstruct 11 (elements: Vec<Tensor>) => Sequence::of(elements);
    SplitToSequence 11 (x, split: Option<TensorData>) [axis: i64 = 0, keepdims: bool = true] => {
        let (axis, total) = (resolve_axis(x, axis), x.dim(axis));
        // The specification heeds `keepdims` only without a `split`, but PyTorch writes `unbind` with a scalar 1.
        match split.filter(|it| !(it.shape().is_empty() && it.to_i64s().is_ok_and(|it| it == [1]))) {
            Some(split) => pieces(x, axis, &runs(&split, total)?),
            None if keepdims => pieces(x, axis, &[(total, 1)]),
            None => Sequence::of_stacks([moved(x, axis, 0)]),
        }
    };
    ConcatFromSequence 11 (sequence: Sequence) [axis: i64, new_axis: bool = false] => {
        ensure!(sequence.length()? > 0, "the sequence is empty");
        let part = |stack: Tensor| {
            if new_axis {
                return Ok(moved(stack, 0, resolve_axis(stack, axis)));
            }
            let rank = stack.rank() as i64 - 1;
            ensure!((-rank..rank).contains(&axis), "axis {axis} is out of range for elements of rank {rank}");
            let axis = axis.rem_euclid(rank) as usize;
            Ok(reshape_axes(moved(stack, 0, axis), axis, 2, &[count(stack, &[0, axis + 1])]))
        };
        joined(sequence.stacks()?.map(part).collect::<Result<_>>()?, axis)
    };

    SequenceLength 11 (sequence: Sequence) => Tensor::from(sequence.length()?).typed(None);
    SequenceAt 11 (sequence: Sequence, node: Node, position: Setting) => {
        // The device picks the element if all have one shape, so that a loop over them needn't be unrolled.
        match if position.0.constant_value().is_none() { sequence.stacked()? } else { None } {
            Some(stack) => take_axis(stack, shaped("position", position.0, &[])?, 0, true),
            None => {
                let at = index(&sequence, i64::take(&mut { node })?, 0)?;
                squeezed(sequence.part(at, at + 1)?[0], &[0])
            }
        }
    };
    SequenceInsert 11 (sequence: Sequence, x, position: Option<i64>) => match position {
        Some(position) => spliced(&sequence, index(&sequence, position, 1)?, 0, Some(x))?,
        None => sequence.extended([as_stack(x)]),
    };
    SequenceErase 11 (sequence: Sequence, position: Option<i64>) => {
        spliced(&sequence, index(&sequence, position.unwrap_or(-1), 0)?, 1, None)?
    };
    SequenceMap 17 (node: Node, first: Sequence, others: Vec<Value>) [body: Arc<Body>] => {
        body.expect_ports(others.len() + 1, node.output_count())?;
        let length = first.length()?;
        let column = |input: &Value| match input {
            Value::Sequence(sequence) if sequence.length()? != length => bail!("its sequences differ in length"),
            Value::Sequence(sequence) => sequence.elements(),
            _ => Ok(vec![input.tensor()?; length]),
        };
        let columns = [Value::Sequence(first)].iter().chain(&others).map(column).collect::<Result<Vec<_>>>()?;
        let rows = Vec::from_iter((0..length).map(|at| node.run(&body, &Vec::from_iter(columns.iter().map(|it| it[at])))));
        Vec::from_iter((0..body.outputs.len()).map(|at| Value::Sequence(Sequence::of(rows.iter().map(|row| row[at])))))
    };

    Identity 14 (x: Value) => vec![x];
    Optional 15 (x: Option<Value>) => vec![x.unwrap_or(Value::Nothing)];
    OptionalHasElement 15 (x: Option<Value>) => Tensor::from(x.is_some()).typed(None);
    OptionalGetElement 15 (x: Value) => match x {
        Value::Nothing => bail!("the optional holds nothing"),
        _ => vec![x],
    };
}

/// `x` with one axis in another place.
fn moved(x: Tensor, from: usize, to: usize) -> Tensor {
    let mut order: Dims = (0..x.rank()).filter(|&axis| axis != from).collect();
    order.insert(to, from);
    permuted(x, &order)
}

/// The pieces that `split` cuts a length into, as runs of so many that are so long. A scalar is the length of all but the last.
fn runs(split: &TensorData, total: usize) -> Result<Vec<(usize, usize)>> {
    let lengths = split.to_i64s()?.into_iter().map(natural).collect::<Result<Vec<_>>>()?;
    if let ([], &[length]) = (split.shape(), &lengths[..]) {
        ensure!(length > 0, "`split` can't be 0");
        return Ok(vec![(total / length, length), (usize::from(!total.is_multiple_of(length)), total % length)]);
    }
    let sum = lengths.iter().copied().fold(0, usize::saturating_add);
    ensure!(sum == total, "`split` adds up to {sum}, but the axis is {total} long");
    Ok(lengths.chunk_by(|a, b| a == b).map(|run| (run.len(), run[0])).collect())
}

fn pieces(x: Tensor, axis: usize, runs: &[(usize, usize)]) -> Sequence {
    let stack = |start: &mut usize, &(count, length): &(usize, usize)| {
        let run = sliced(x, axis, std::mem::replace(start, *start + count * length), count * length);
        Some(moved(reshape_axes(run, axis, 1, &[count, length]), axis, 0))
    };
    Sequence::of_stacks(runs.iter().filter(|(count, _)| *count > 0).scan(0, stack))
}

/// A position as counted from the start. It may be one of so many `beyond` the last element.
fn index(sequence: &Sequence, position: i64, beyond: usize) -> Result<usize> {
    let length = sequence.length()?;
    match (if position < 0 { length } else { 0 }).checked_add_signed(position as isize) {
        Some(index) if index < length.saturating_add(beyond) => Ok(index),
        _ => bail!("position {position} is out of range for a sequence of {length}"),
    }
}

/// A sequence with so many elements `removed` at an index, and perhaps another put there.
fn spliced(sequence: &Sequence, index: usize, removed: usize, inserted: Option<Tensor>) -> Result<Sequence> {
    let (before, after) = (sequence.part(0, index)?, sequence.part(index + removed, usize::MAX)?);
    Ok(Sequence::of_stacks(before.into_iter().chain(inserted.map(as_stack)).chain(after)))
}
