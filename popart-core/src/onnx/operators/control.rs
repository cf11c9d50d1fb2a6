//! Branches and loops.
//!
//! They run on the device if every path and iteration has the same shapes. Otherwise tracing follows the data: it takes
//! one branch or unrolls the loop, and the trace is kept for as long as the conditions come out the same.
//!
//! A loop that only appends to a sequence runs on the device too, and stacks what it appends.

use std::sync::Arc;

use super::prelude::*;
use crate::onnx::body::Body;
use crate::onnx::values::{MAX_UNROLLED, Sequence, Value, Values, tensors};
use crate::ops::loops::{repeat_stacking, row, stacked, unrolled, zero_stack};
use crate::trace::{Dimension, Subgraph, TensorSpec, attempt, cond, is_training_step, or_fail, while_loop};

type Flags = Option<Vec<bool>>;
type Axes = Option<Vec<i64>>;

operators! {
    If 1 (node: Node, condition) [then_branch: Arc<Body>, else_branch: Arc<Body>] => {
        then_branch.expect_ports(0, node.output_count())?;
        else_branch.expect_ports(0, node.output_count())?;
        let condition = single(condition, DataType::Bool)?;
        let branch = |holds| node.run_values(if holds { &then_branch } else { &else_branch }, Vec::new());
        let on_device = || Ok(cond(condition, || node.run(&then_branch, &[]), || node.run(&else_branch, &[])).into_values());
        match constant_truth(condition) {
            Some(holds) => branch(holds),
            None => node.on_device_or(on_device, || Ok(branch(truth(condition)?)))?,
        }
    };
    Loop 1 (node: Node, limit: Option<Tensor>, condition: Option<Tensor>, state: Vec<Value>) [body: Arc<Body>] => {
        body.expect_ports(state.len() + 2, state.len() + 1)?;
        let has_limit = limit.is_some();
        let limit = limit.map_or(Ok(Tensor::from(i64::MAX).typed(None)), |limit| single(limit, DataType::I64))?;
        // The body's condition counts even with no first one, as in onnxruntime. ONNX Script writes `break` so.
        let first = condition.map_or(Ok(Tensor::from(true).typed(None)), |it| single(it, DataType::Bool))?;
        let this = Loop { node, body: &body, limit, has_limit, state: [vec![Value::Tensor(first)], state].concat() };
        node.on_device_or(|| this.on_device(), || this.unrolled())?.split_off(1)
    };
    Scan 8 (node: Node, lengths: Option<Vec<usize>>, inputs: Vec<Tensor>)
    [body: Arc<Body>, num_scan_inputs: usize, directions: Flags] => {
        let scan = Scan::new(node, &body, inputs.len(), num_scan_inputs)?;
        scan.batched(&inputs, lengths, &Order { axes: None, backwards: directions })?
    };
    Scan 9 (node: Node, inputs: Vec<Tensor>) [
        body: Arc<Body>, num_scan_inputs: usize,
        scan_input_axes: Axes, scan_input_directions: Flags, scan_output_axes: Axes, scan_output_directions: Flags,
    ] => {
        let reading = Order { axes: scan_input_axes, backwards: scan_input_directions };
        let writing = Order { axes: scan_output_axes, backwards: scan_output_directions };
        Scan::new(node, &body, inputs.len(), num_scan_inputs)?.run(&inputs, &reading, &writing)?
    };
}

fn single(x: Tensor, data_type: DataType) -> Result<Tensor> {
    ensure!(x.data_type() == data_type && x.info().elements() == 1, "expected one {data_type}, but found {}", x.info());
    Ok(reshaped(x, &[]))
}

fn truth(condition: Tensor) -> Result<bool> {
    Ok(condition.value()?.bytes() == [1])
}

fn constant_truth(condition: Tensor) -> Option<bool> {
    Some(condition.constant_value()?.bytes() == [1])
}

struct Loop<'a> {
    node: Node<'a>,
    body: &'a Arc<Body>,
    limit: Tensor,
    has_limit: bool,
    /// The first values of what is carried, after that of the condition.
    state: Vec<Value>,
}

/// A loop's body on the device. It takes the round's number and the tensors of the state. It gives their next values, then
/// what the loop stacks, and then what it appends to sequences.
struct Round {
    graph: Subgraph,
    /// Whether its condition can't turn false.
    stays_true: bool,
    /// The places in the state of the sequences that it appends to.
    growing: Vec<usize>,
}

impl Loop<'_> {
    /// The next state, and what is stacked.
    fn iteration(&self, number: Tensor, state: &[Value]) -> Result<(Vec<Value>, Vec<Tensor>)> {
        // The number and the condition have the rank that the body declares.
        let ranked =
            |x, at: usize| reshaped(x, &vec![1; self.body.declared_inputs[at].shape.as_ref().map_or(0, Vec::len)]);
        let (number, condition) = (ranked(number, 0), ranked(state[0].tensor()?, 1));
        let mut next = self.node.run_values(self.body, [&(number, condition).into_values(), &state[1..]].concat());
        let goes_on = next[0].tensor()?;
        next[0] =
            if goes_on.key() == condition.key() { state[0].clone() } else { Value::Tensor(reshaped(goes_on, &[])) };
        let rows = tensors(&next.split_off(state.len()))?;
        Ok((next, rows))
    }

    /// The tensors among the first values of the state.
    fn first_tensors(&self) -> Vec<Tensor> {
        self.state.iter().filter_map(|value| value.tensor().ok()).collect()
    }

    /// The state with these tensors in place of its own, and with `other(place)` for the rest.
    fn state_of(&self, tensors: &[Tensor], other: impl Fn(usize) -> Value) -> Vec<Value> {
        let mut tensors = tensors.iter().copied().map(Value::Tensor);
        let value = |(at, first): (usize, &Value)| {
            first.tensor().ok().and_then(|_| tensors.next()).unwrap_or_else(|| other(at))
        };
        self.state.iter().enumerate().map(value).collect()
    }

    /// The body, recorded for the shapes that the loop starts with.
    fn record_body(&self) -> Round {
        let (number, mut stays_true, mut growing) = (TensorInfo::new(DataType::I64, []), false, Vec::new());
        let infos: Vec<_> =
            [number].into_iter().chain(self.first_tensors().iter().map(|tensor| tensor.info())).collect();
        let slot = |place: usize| self.body.inputs[place + 1];
        let mut round = |inputs: &[Tensor]| {
            let state = self.state_of(&inputs[1..], |place| match self.state[place] {
                Value::Sequence(_) => Value::Sequence(Sequence::carried(slot(place))),
                _ => Value::Nothing,
            });
            let ((next, mut rows), mut carried) = (self.iteration(inputs[0], &state)?, Vec::new());
            for (place, (first, next)) in state.iter().zip(&next).enumerate() {
                match first {
                    Value::Tensor(_) => carried.push(next.tensor()?),
                    Value::Sequence(_) => {
                        rows.extend(next.sequence()?.added_to(slot(place))?.inspect(|_| growing.push(place)))
                    }
                    Value::Nothing => ensure!(matches!(next, Value::Nothing), "a round fills an optional"),
                }
            }
            stays_true = carried[0].key() == inputs[1].key() || constant_truth(carried[0]) == Some(true);
            Ok([carried, rows].concat())
        };
        let graph = Subgraph::new("loop", &infos, |inputs| or_fail(round(inputs)).unwrap_or_default());
        Round { graph, stays_true, growing }
    }

    fn on_device(&self) -> Result<Vec<Value>> {
        let (Round { graph, stays_true, growing }, first) = (self.record_body(), self.first_tensors());
        let is_counted = stays_true && constant_truth(first[0]) == Some(true);
        let mut last = self.rounds(&graph, &first, is_counted)?;
        let appended = last.split_off(last.len() - growing.len());
        let mut state = self.state_of(&last, |place| self.state[place].clone());
        for (place, stack) in growing.into_iter().zip(appended) {
            let rows = reshape_axes(stack, 0, 2, &[count(stack, &[0, 1])]);
            state[place] = Value::Sequence(state[place].sequence()?.extended([rows]));
        }
        Ok([state, last.split_off(first.len()).into_values()].concat())
    }

    /// The last values of the tensors that a body carries, and then its stacks.
    fn rounds(&self, body: &Subgraph, first: &[Tensor], is_counted: bool) -> Result<Vec<Tensor>> {
        let (zero, carried) = (scalar(DataType::I64, 0.0), first.len());
        ensure!(self.has_limit || !is_counted, "it would never end");
        // Stacking needs the number of iterations, and so does a gradient.
        let is_trained = is_training_step() && first.iter().any(|it| it.data_type().is_float());
        let needs_count = is_trained || body.result_infos().len() > carried;
        let count = if is_counted && (needs_count || self.limit.constant_value().is_some()) {
            self.limit
        } else {
            let goes_on = |(number, state): (Tensor, Vec<Tensor>)| less(number, self.limit) & (state[0] | is_counted);
            let next = |(number, state): (Tensor, Vec<Tensor>)| {
                (number + 1, body.call(&[&[number], &state[..]].concat())[..carried].to_vec())
            };
            // If the count is needed, this loop only finds it, and a counted loop then runs the body again.
            let (count, last) = while_loop((zero, first.to_vec()), goes_on, next);
            if !needs_count {
                return Ok(last);
            }
            count
        };
        Ok(repeat_stacking(count.value()?.to_i64s()?[0].max(0) as usize, first, body))
    }

    fn unrolled(&self) -> Result<Vec<Value>> {
        let (limit, mut state, mut rows) = (self.limit.value()?.to_i64s()?[0], self.state.clone(), Vec::new());
        while (rows.len() as i64) < limit && truth(state[0].tensor()?)? {
            let cause = if self.has_limit { "its shapes vary" } else { "it has no count" };
            ensure!(rows.len() < MAX_UNROLLED, "{cause}, and it has more than {MAX_UNROLLED} rounds");
            let (next, row) = self.iteration(scalar(DataType::I64, rows.len() as f64), &state)?;
            state = next;
            rows.push(row);
        }
        let stacks = if rows.is_empty() { self.empty_stacks() } else { stacked(&rows, rows[0].len()) };
        Ok([state, stacks.into_values()].concat())
    }

    /// The stacks after no iterations. Their rows' shapes are the body's if it can be recorded, or else as declared.
    fn empty_stacks(&self) -> Vec<Tensor> {
        let declared = |row: &TensorSpec| {
            let length = |dimension: &Dimension| if let Dimension::Fixed(length) = dimension { *length } else { 0 };
            let shape = Vec::from_iter(row.shape.iter().flatten().map(length));
            TensorInfo::new(row.data_type.unwrap_or(DataType::F32), shape)
        };
        let specs = &self.body.declared_outputs[self.state.len()..];
        let rows = attempt(|| self.record_body().graph.result_infos().split_off(self.first_tensors().len()))
            .unwrap_or_else(|_| specs.iter().map(declared).collect());
        rows.iter().take(specs.len()).map(|row| zero_stack(0, row)).collect()
    }
}

/// For each sequence of a scan, the axis that it runs along, and whether it runs backwards.
#[derive(Default)]
struct Order {
    axes: Axes,
    backwards: Flags,
}

impl Order {
    /// Turns sequences so that they run forwards along the first axis, or else `undoes` that.
    fn apply(&self, sequences: &[Tensor], undoes: bool) -> Result<Vec<Tensor>> {
        let axes = self.axes.clone().unwrap_or_else(|| vec![0; sequences.len()]);
        let backwards = self.backwards.clone().unwrap_or_else(|| vec![false; sequences.len()]);
        let is_even = [axes.len(), backwards.len()] == [sequences.len(); 2];
        ensure!(is_even, "it needs an axis and a direction for each sequence");
        let turn = |((&x, axis), is_backwards): ((&Tensor, i64), bool)| {
            let mut order: Dims = (0..x.rank()).collect();
            order[..=resolve_axis(x, axis)].rotate_right(1);
            let flip = |x| if is_backwards { flipped(x, &[0]) } else { x };
            if undoes { permuted(flip(x), &invert_order(&order)) } else { flip(permuted(x, &order)) }
        };
        Ok(sequences.iter().zip(axes).zip(backwards).map(turn).collect())
    }
}

struct Scan<'a> {
    node: Node<'a>,
    body: &'a Arc<Body>,
    carried: usize,
}

impl<'a> Scan<'a> {
    fn new(node: Node<'a>, body: &'a Arc<Body>, inputs: usize, sequences: usize) -> Result<Self> {
        ensure!((1..=inputs).contains(&sequences), "it has {inputs} inputs, so {sequences} can't be scanned");
        body.expect_ports(inputs, inputs - sequences)?;
        Ok(Self { node, body, carried: inputs - sequences })
    }

    fn run(&self, inputs: &[Tensor], reading: &Order, writing: &Order) -> Result<Vec<Tensor>> {
        let (state, sequences) = (&inputs[..self.carried], reading.apply(&inputs[self.carried..], false)?);
        let count = sequences[0].dim(0);
        ensure!(sequences.iter().all(|sequence| sequence.dim(0) == count), "its sequences differ in length");
        let body = |number, state: &[Tensor]| {
            let inputs: Vec<_> = state.iter().copied().chain(sequences.iter().map(|&it| row(it, number))).collect();
            self.node.run(self.body, &inputs)
        };
        let on_device = || Ok(crate::ops::loops::looped(count, state, body));
        let mut outputs = self.node.on_device_or(on_device, || {
            ensure!(count <= MAX_UNROLLED, "its shapes vary, and it has more than {MAX_UNROLLED} rounds");
            Ok(unrolled(count, state, self.body.outputs.len() - self.carried, body))
        })?;
        let stacks = writing.apply(&outputs.split_off(self.carried), true)?;
        Ok([outputs, stacks].concat())
    }

    /// The form of opset 8, in which everything has a batch axis, and each sequence may stop early.
    fn batched(&self, inputs: &[Tensor], lengths: Option<Vec<usize>>, reading: &Order) -> Result<Vec<Tensor>> {
        let shape = at_least_rank(inputs[self.carried], 2)?;
        ensure!(shape[0] <= MAX_UNROLLED, "its batch is larger than {MAX_UNROLLED}");
        let lengths = lengths.unwrap_or_else(|| vec![shape[1]; shape[0]]);
        let fits = lengths.len() == shape[0] && lengths.iter().all(|length| *length <= shape[1]);
        ensure!(fits, "the lengths {lengths:?} don't fit {}", inputs[self.carried].info());
        let example = |(example, length): (usize, usize)| {
            let mut inputs: Vec<_> = inputs.iter().map(|&it| row(it, scalar(DataType::I64, example as f64))).collect();
            inputs[self.carried..].iter_mut().for_each(|sequence| *sequence = sliced(*sequence, 0, 0, length));
            let mut outputs = self.run(&inputs, reading, &Order::default())?;
            outputs[self.carried..].iter_mut().for_each(|stack| *stack = fitted(*stack, 0, shape[1], 0.0));
            Ok(outputs)
        };
        Ok(stacked(&lengths.into_iter().enumerate().map(example).collect::<Result<Vec<_>>>()?, self.body.outputs.len()))
    }
}
