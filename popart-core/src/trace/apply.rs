//! Recording a node, or its expansion.

use std::panic::Location;

use super::infer::{expand, infer_with_scalars};
use super::recorder::{self, Expansion};
use super::scopes::fail_as;
use super::{contain, excess_precision, intercept, with_origin};
use crate::ir::{Control, Kind, OpCall, Slots, Tensor, Way};
use crate::primitives::{Function, Primitive};
use crate::types::{TensorData, TensorInfo};

/// Records a primitive.
#[track_caller]
pub fn primitive(primitive: Primitive, inputs: &[Tensor]) -> Tensor {
    Slots::from_list(record(Kind::Primitive(primitive), inputs))
}

/// `x`, of which a run can make no use unless `holds` is true throughout. Otherwise the run fails with `message`.
pub fn asserted(x: Tensor, holds: Tensor, message: &'static str) -> Tensor {
    primitive(Primitive::Map(Function::Select), &[primitive(Primitive::Assert(message), &[holds]), x, x])
}

/// A tensor that always has this value.
#[track_caller]
pub fn constant(data: impl Into<TensorData>) -> Tensor {
    Slots::from_list(record(Kind::Constant(data.into()), &[]))
}

/// A `bool` that is true in training mode, for `cond` or `select`. The branch that isn't taken costs nothing.
#[track_caller]
pub fn training() -> Tensor {
    let location = Location::caller();
    let mode = recorder::with(|recorder| {
        let (evaluates, training) = (recorder.origin("", location).marks.evaluates, recorder.settings.training);
        recorder.mode_uses += usize::from(!evaluates && training != Some(false));
        (evaluates, training)
    });
    match mode {
        Ok((true, _)) => false.into(),
        Ok((_, Some(is_training))) => is_training.into(),
        _ => Slots::from_list(record(Kind::Mode, &[])),
    }
}

/// Whether the graph is a training step's, whose gradients flow through blocks in evaluation mode too.
pub fn is_training_step() -> bool {
    recorder::with(|recorder| recorder.settings.training == Some(true)).unwrap_or(false)
}

/// The gradient of the sum of `y` with respect to each of `xs`.
#[track_caller]
pub fn gradient(y: Tensor, xs: &[Tensor]) -> Vec<Tensor> {
    let mut gradients = record(Kind::Gradient, &[&[y], xs].concat());
    gradients.resize(xs.len(), Tensor::POISONED);
    gradients
}

/// Records a node, or its expansion if the settings say so. After an error there are no outputs.
#[track_caller]
pub fn record(kind: Kind, inputs: &[Tensor]) -> Vec<Tensor> {
    record_at(Location::caller(), kind, inputs, None)
}

/// As [`record`]. Knowing the outputs' types saves inferring them.
pub(super) fn record_at(
    location: &'static Location<'static>,
    mut kind: Kind,
    inputs: &[Tensor],
    outputs: Option<Vec<TensorInfo>>,
) -> Vec<Tensor> {
    let op = match &kind {
        Kind::Op(call) => call.schema.function,
        Kind::Gradient => "grad",
        Kind::Control(Control::Call(_)) => "call",
        Kind::Control(Control::Repeat(..)) => "repeat",
        Kind::Control(Control::While(_)) => "while_loop",
        Kind::Control(Control::If(_)) => "cond",
        _ => "",
    };
    recorder::activate_for(inputs.iter().copied());
    let attempt = || {
        let (origin, mut mode, may_widen) = recorder::with(|recorder| {
            (recorder.origin(op, location), recorder.settings.expansion, recorder.settings.excess_precision)
        })?;
        if let (Kind::Op(call @ OpCall { way: None, .. }), Expansion::Preferring(order)) = (&mut kind, mode) {
            call.way = order.iter().copied().find(|&way| call.schema.has(way));
        }
        let widens = may_widen && excess_precision::applies(&kind, inputs, &origin);
        if widens && mode == Expansion::None {
            // Its primitives can tell moving halves from computing with them.
            mode = Expansion::WithoutGradient;
        }
        let (given, is_inline) = (inputs, matches!(&kind, Kind::Op(call) if call.schema.inline));
        let (inputs, outputs) = match (outputs, &kind) {
            (Some(outputs), _) => (inputs.iter().map(|input| input.typed(None)).collect(), Some(outputs)),
            // Its expansion is its only shape rule, and gives the scalars their types.
            (None, Kind::Op(call)) if is_inline && call.schema.infer.is_none() => (inputs.to_vec(), None),
            (None, _) => infer_with_scalars(&kind, inputs).map(|(inputs, outputs)| (inputs, Some(outputs)))?,
        };
        let interceptor = intercept::following(given);
        if let Kind::Op(call) = &kind
            && (expands(call, mode)
                || interceptor.is_some() && call.schema.only_expands() && call.schema.grad.is_none())
        {
            return Ok(contain(|| with_origin(origin, || expand(call, &inputs, outputs))).unwrap_or_default());
        }
        let intercepted = interceptor.map(|interceptor| (interceptor, kind.clone()));
        let outputs = match widens {
            true => excess_precision::record(kind, given, &outputs.unwrap_or_default(), origin)?,
            false => recorder::with(|recorder| recorder.push(kind, &inputs, outputs.unwrap_or_default(), origin))??,
        };
        match intercepted {
            Some((interceptor, kind)) => interceptor.recorded(&kind, &inputs, outputs),
            None => Ok(outputs),
        }
    };
    attempt().map_err(|error| fail_as(op, location, error)).unwrap_or_default()
}

fn expands(&OpCall { schema, way, .. }: &OpCall, mode: Expansion) -> bool {
    let is_wanted = match mode {
        Expansion::None => false,
        Expansion::WithoutGradient => schema.only_expands() && schema.grad.is_none() && !schema.no_grad,
        Expansion::All | Expansion::Preferring(_) => {
            schema.has(Way::Expand) && way.is_none_or(|way| way == Way::Expand)
        }
    };
    schema.inline || is_wanted
}
