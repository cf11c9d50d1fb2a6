//! Recording a call of an op, whose outputs' lengths may depend on the data.
//!
//! The op's node gives such outputs at their bounds, and its last output has their true lengths. Those are computed while
//! tracing, and kept as a guard, so what follows sees an ordinary slice. A run that computes them again checks them.

use std::panic::Location;

use super::recorder::Evaluation;
use super::scopes::fail_as;
use super::{asserted, constant, primitive, record, recorder, with_origin};
use crate::ir::{Attributes, Kind, OpCall, Schema, Tensor};
use crate::primitives::{Function, Primitive, Reduction, SliceAxis};
use crate::types::{Dims, ErrorKind, Result, bail, ensure};

const NO_VALUES: &str = "its result is bounded, and only a session's call can find the length: not an export, a \
    `Builder` or the expansion of an op that isn't `inline`";
const ROUNDED_OTHERWISE: &str = "its result's length isn't the one that was found beforehand, on the CPU: \
    its input lies within rounding of a threshold, or its ways to run disagree";

/// Records an op. Its attributes must be complete. After an error there are no outputs.
#[track_caller]
pub fn apply(schema: &'static Schema, attributes: Attributes, inputs: Vec<Option<Tensor>>) -> Vec<Tensor> {
    call(OpCall::new(schema, attributes, &inputs), &Vec::from_iter(inputs.into_iter().flatten()))
}

/// Records an op, and cuts its bounded outputs to their lengths.
#[track_caller]
pub fn call(call: OpCall, inputs: &[Tensor]) -> Vec<Tensor> {
    let (schema, location) = (call.schema, Location::caller());
    let outputs = record(Kind::Op(call), inputs);
    truncate(schema, outputs, location).map_err(|error| fail_as(schema.function, location, error)).unwrap_or_default()
}

/// An op's outputs, each bounded axis cut to its length.
fn truncate(schema: &Schema, mut outputs: Vec<Tensor>, location: &'static Location<'static>) -> Result<Vec<Tensor>> {
    let (Some(&last), axes @ 1..) = (outputs.last(), schema.bounded.len()) else { return Ok(outputs) };
    let info = last.info();
    let fits = info.data_type().is_integer() && [1, axes].contains(&info.elements());
    ensure!(fits, "its last output must be an integer, or one for each of its {axes} bounded axes, but is {info}");
    // A subgraph computes its lengths again, as a graph that isn't staged does.
    let (origin, is_repeated) = recorder::with(|recorder| {
        let is_repeated = recorder.settings.evaluation != Evaluation::Staged || recorder.frames.len() > 1;
        (recorder.origin(schema.function, location), is_repeated)
    })?;
    let traced = last.value().map_err(|error| match error.kind() {
        ErrorKind::NeedsValues => error.note(NO_VALUES),
        _ => error,
    })?;
    let compare = || {
        let are_equal = primitive(Primitive::Map(Function::Equal), &[last, constant(traced.clone())]);
        let all = Primitive::Reduce { reduction: Reduction::Min, axes: (0..info.rank()).collect() };
        primitive(Primitive::Reshape(Dims::new()), &[primitive(all, &[are_equal])])
    };
    let is_as_traced = is_repeated.then(|| with_origin(origin.clone(), compare));
    for (&(index, axis), &length) in schema.bounded.iter().zip(traced.to_i64s()?.iter().cycle()) {
        let shape = outputs[index].dims();
        let Some(axis) = (0..shape.len()).find(|&it| [it as isize, it as isize - shape.len() as isize].contains(&axis))
        else {
            bail!("output {index} is {}, which lacks its bounded axis", outputs[index].info())
        };
        let bound = shape[axis];
        ensure!((0..=bound as i64).contains(&length), "it gives a length of {length}, but its bound is {bound}");
        let mut kept: Vec<_> = shape.iter().map(|&length| SliceAxis { start: 0, length, step: 1 }).collect();
        kept[axis].length = length as usize;
        outputs[index] = with_origin(origin.clone(), || {
            let kept = primitive(Primitive::Slice(kept.into()), &[outputs[index]]);
            is_as_traced.map_or(kept, |holds| asserted(kept, holds, ROUNDED_OTHERWISE))
        });
    }
    Ok(outputs)
}
