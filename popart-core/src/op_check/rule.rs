//! Checking that a shape rule is sound on what `cargo check` gives it.

use crate::ir::{Attribute, Attributes, OpCall};
use crate::shape::{Dim, Shape, conform};
use crate::types::{Error, Result, TensorInfo, catch_panic, ensure};

/// With any one thing unknown, the rule must still accept the inputs, and say nothing untrue of the outputs.
pub fn check(call: &OpCall, inputs: &[TensorInfo], traced: Vec<TensorInfo>) -> Result<()> {
    let OpCall { schema, attributes, .. } = call;
    // The rule gives a bounded output at its bound.
    let outputs = schema.infer.map_or(Ok(traced), |infer| infer(attributes, &call.spread(inputs.iter().cloned())))?;
    let holds = |attributes: &Attributes, shapes: &[Shape], unknown: &str| {
        let outcome =
            catch_panic(|| (schema.check)(attributes, &call.spread(shapes.iter().copied()))).and_then(|claims| {
                (0..).zip(claims).zip(&outputs).try_for_each(|((number, claim), output)| {
                    let is_true = conform("", output.into(), claim).into_result().is_ok();
                    ensure!(is_true, "it says that output {number} is {claim}, but that is {output}");
                    Ok(())
                })
            });
        let shapes = || Vec::from_iter(shapes.iter().map(Shape::to_string)).join(", ");
        outcome.map_err(|error: Error| error.context(format_args!("given ({}){unknown}", shapes())))
    };

    let known: Vec<_> = inputs.iter().map(Shape::from).collect();
    holds(attributes, &known, "")?;
    for (position, &shape) in known.iter().enumerate() {
        let each_length = (0..shape.dims().len()).map(|axis| shape.with_dim(axis, Dim::Unknown));
        for vague in
            each_length.chain([shape.with_type(None), shape.without_lengths(), shape.without_dims(), Shape::UNKNOWN])
        {
            let mut shapes = known.clone();
            shapes[position] = vague;
            holds(attributes, &shapes, "")?;
        }
    }
    attributes.iter().try_for_each(|(name, _)| {
        let hidden = (**attributes).clone().with(name.to_owned(), &Attribute::Opaque(std::sync::Arc::new(())));
        holds(&hidden, &known, &format!(" and an unknown `{name}`"))
    })
}
