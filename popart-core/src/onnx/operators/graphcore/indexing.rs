//! Ops that gather, scatter, rank and count.

use std::sync::Arc;

use crate::onnx::body::Body;
use crate::onnx::operators::prelude::*;
use crate::ops::loops::{looped, row};

operators! {
    GroupedGather 1 (x, indices) [axis: i64 = 0, group_size: usize = 1] => {
        if group_size == 1 { Take::new().axis(axis).apply((x, indices)) } else { by_group(x, indices, axis, group_size)? }
    };
    ScatterReduce 1 (updates, indices, initial: Option<Tensor>) [
        axis_size: usize, axis: i64 = -1, reduction: Combine = Combine::Sum, group_size: usize = 1,
        enable_index_broadcast: bool = true,
    ] => {
        let (axis, shape) = (resolve_axis(updates, axis), at_least_rank(updates, indices.rank().max(1))?);
        ensure!(group_size == 1 || (axis > 0 && shape[0] == group_size), "{} doesn't lead with {group_size} groups", updates.info());
        let result = updates.info().with_length(axis, axis_size);
        ensure!(initial.is_none_or(|it| it.info() == result), "the initial values must be {result}");
        let indices = if enable_index_broadcast { spread(indices, &shape, axis) } else { indices };
        let updates = indices.dims().into_iter().enumerate().fold(updates, |x, (axis, length)| sliced(x, axis, 0, length));
        reduction.scatter(initial, indices, updates, axis, &result)
    };
    SequenceSlice 1 (source, target, counts, from, to) [zeroUnused: bool = false] => {
        copied_rows(source, if zeroUnused { zeros_like(target) } else { target }, [counts, from, to])?
    };
    PackedDataBlock 1 (node: Node, inputs: Vec<Tensor>)
    [maxSequenceLengths: Vec<u32>, resultSize: usize, callbackBatchSize: usize, callback: Arc<Body>] => {
        let (packs, &[offsets, lengths]) = inputs.as_chunks() else { bail!("it takes triples of inputs, and two more") };
        let fits = [maxSequenceLengths.len(), callback.inputs.len(), callback.outputs.len()] == [packs.len(), packs.len(), 1];
        ensure!(fits, "each of its {} inputs needs a length and an input of the graph, which has one output", packs.len());
        let (count, batch) = (offsets.info().elements(), callbackBatchSize);
        ensure!(count.checked_rem(batch) == Some(0), "{count} sequences don't make batches of {batch}");
        let batches = |(&pack, longest)| unpacked(pack, longest as usize).map(|x| reshape_axes(x, 0, 1, &[count / batch, batch]));
        let batches = packs.iter().zip(maxSequenceLengths).map(batches).collect::<Result<Vec<_>>>()?;
        let iteration = |number, _: &[Tensor]| node.run(&callback, &Vec::from_iter(batches.iter().map(|&it| row(it, number))));
        let results = looped(count / batch, &[], iteration)[0];
        let longest = at_least_rank(results, 3)?[2];
        let rows = reshape_axes(results, 0, 3, &[count * longest]);
        let zeros = filled(&rows.info().with_length(0, resultSize), 0.0);
        copied_rows(rows, zeros, [lengths, iota(DataType::I64, count, 0) * longest, offsets])?
    };

    // Every sort is stable.
    Sort 1 (x) [axis: i64 = -1, descending: bool = false, stable: bool = false] => {
        let order = Argsort::new().axis(axis).descending(descending).apply(x);
        (gather_elements(x, order, resolve_axis(x, axis), false), converted(order, DataType::I32))
    };
    ReduceMedian 1 (x) [axes: Option<Vec<i64>>, keepdims: bool = true] => {
        let mut axes = distinct_axes(x, axes.as_deref())?;
        axes.sort_unstable();
        let kept: Dims = (0..x.rank()).filter(|axis| !axes.contains(axis)).collect();
        let (length, last) = (count(x, &axes), kept.len());
        ensure!(length > 0, "{} has no median", x.info());
        let lines = reshape_axes(permuted(x, &[&kept[..], &axes].concat()), last, axes.len(), &[length]);
        let middle = sliced(argsort(lines), last, (length - 1) / 2, 1);
        let shape = if keepdims { axes.iter().fold(x.info(), |info, &axis| info.with_length(axis, 1)) } else { squeezed(middle, &[last]).info() };
        [gather_elements(lines, middle, last, false), converted(middle, DataType::I32)].map(|it| reshaped(it, shape.shape()))
    };
    Bucketize 1 (x, bounds: Setting) [right: bool = false] => buckets(x, bounds.0, right)?;
    Histogram 1 (x) [levels: Vec<f64>, absoluteOfInput: bool = false] => {
        let x = widened(flatten(if absoluteOfInput { abs(x) } else { x }));
        let bins = buckets(x, constant_from_fn(x.info().with_shape([levels.len()]), |at| levels[at]), true)?;
        let counts = |length, value| filled(&TensorInfo::new(DataType::U32, [length]), value);
        scatter_elements(counts(levels.len() + 1, 0.0), bins, counts(x.dim(0), 1.0), 0, Some(Reduction::Sum))
    };
}

fn by_group(x: Tensor, indices: Tensor, axis: i64, groups: usize) -> Result<Tensor> {
    let (axis, shape, index_shape) = (resolve_axis(x, axis), at_least_rank(x, 2)?, at_least_rank(indices, 1)?);
    let fits = axis > 0 && [shape[0], index_shape[0]] == [groups; 2];
    ensure!(fits, "{} and {} must lead with {groups} groups, and the axis can't be theirs", x.info(), indices.info());
    let [between, count] = [&shape[1..axis], &index_shape[1..]].map(|lengths| lengths.iter().product());
    let indices = broadcasted(reshaped(indices, &[groups, 1, count, 1]), &[groups, between, count, 1]);
    let rows = gather_rows(collapse_around(x, axis), collapse_around(indices, 2), true);
    Ok(reshaped(rows, &[&shape[..axis], &index_shape[1..], &shape[axis + 1..]].concat()))
}

/// A vector of indices lies along the axis. Any others have the leading axes.
fn spread(indices: Tensor, shape: &[usize], axis: usize) -> Tensor {
    let indices = reshape_axes(indices, 0, 0, &vec![1; if indices.rank() == 1 { axis } else { 0 }]);
    broadcasted(reshape_axes(indices, indices.rank(), 0, &vec![1; shape.len() - indices.rank()]), shape)
}

choices!(Combine: Sum = "sum", Product = "mul", Max = "max", Min = "min", Replace = "none");

impl Combine {
    /// Without initial values, a place that no index names is 0, or 1 in a product.
    fn scatter(
        self,
        initial: Option<Tensor>,
        indices: Tensor,
        updates: Tensor,
        axis: usize,
        result: &TensorInfo,
    ) -> Tensor {
        let scatter = |table, name| Scatter::new().axis(axis as i64).reduction(name).apply((table, indices, updates));
        let name = if self == Self::Product { "prod" } else { self.word() };
        let first = || match self {
            Self::Max | Self::Min => detach(scatter(filled(result, 0.0), "none")),
            _ => filled(result, (self == Self::Product).into()),
        };
        scatter(initial.unwrap_or_else(first), name)
    }
}

/// `target` with `counts[k]` rows of `source`, from row `from[k]` on, put at row `to[k]`.
fn copied_rows(source: Tensor, target: Tensor, runs: [Tensor; 3]) -> Result<Tensor> {
    let shape = at_least_rank(target, 1)?;
    let fits = at_least_rank(source, 1)?[1..] == shape[1..];
    ensure!(fits, "the rows of {} don't fit {}", source.info(), target.info());
    let [counts, from, to] = runs.map(|it| flatten(converted(it, DataType::I64)));
    let offsets = iota(DataType::I64, shape[0], 1) - to;
    let is_copied = greater_equal(offsets, 0) & less(offsets, counts);
    let rows = select(is_copied, from + offsets + shape[0], iota(DataType::I64, shape[0], 1));
    Ok(take_axis(concatenate(&[target, source], 0), squeezed(reduced(rows, Reduction::Max, &[1]), &[1]), 0, false))
}

/// Packed sequences as `[sequences, longest, …]`, with zeros after the end of each.
fn unpacked([data, offsets, lengths]: [Tensor; 3], longest: usize) -> Result<Tensor> {
    let count = offsets.info().elements();
    at_least_rank(data, 1)?;
    let zeros = filled(&data.info().with_length(0, count.saturating_mul(longest)), 0.0);
    let rows = copied_rows(data, zeros, [lengths, offsets, iota(DataType::I64, count, 0) * longest])?;
    Ok(reshape_axes(rows, 0, 1, &[count, longest]))
}

/// How many of some rising bounds each element is above, or if `is_closed` not below. NaN is above all.
fn buckets(x: Tensor, bounds: Tensor, is_closed: bool) -> Result<Tensor> {
    let ([_], last) = (lengths("bounds", bounds)?, x.rank());
    let x = reshape_axes(x, last, 0, &[1]);
    let is_below = if is_closed { less(x, bounds) } else { less_equal(x, bounds) };
    Ok(squeezed(summed(converted(!is_below, DataType::I32), &[last]), &[last]))
}
