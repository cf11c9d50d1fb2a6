//! Checking one node's attributes and inputs, and preparing the action that records it.

use super::scope::{Resolved, Scope};
use crate::ir::Schema;
use crate::onnx::body::Handler;
use crate::onnx::operators::table::{Fields, Operator};
use crate::onnx::proto;
use crate::onnx::values::{Value, Values};
use crate::ops::basis::{converted, widened};
use crate::trace::apply;
use crate::types::{DataType, Error, Origin, Result, Source, ensure, near_miss};

pub fn origin(node: &proto::Node, op: &'static str) -> Origin {
    let source = match node.output.iter().find(|name| !name.is_empty()) {
        Some(output) if node.name.is_empty() => Source::Text(format!("the node of '{output}'").into()),
        _ => Source::Node(node.name.as_str().into()),
    };
    Origin::new(op, source)
}

/// The default domain has two spellings.
pub fn domain(name: &str) -> &str {
    if name.is_empty() { "ai.onnx" } else { name }
}

/// An action whose results have another type. If that is `f32`, they aren't rounded to a half on the way.
pub fn with_output_type(action: Handler, data_type: DataType) -> Handler {
    Box::new(move |node| {
        let results = if data_type == DataType::F32 { node.with_inputs(widened, &action)? } else { action(node)? };
        results.iter().map(|result| Ok(Value::Tensor(converted(result.tensor()?, data_type)))).collect()
    })
}

pub enum Meaning {
    Table(&'static Operator, u32),
    Registered(&'static Schema),
}

/// The caller's opsets for the domains that a function doesn't import.
pub fn missing(own: &[proto::Opset], callers: &[proto::Opset]) -> Vec<proto::Opset> {
    callers.iter().filter(|it| own.iter().all(|own| domain(&own.domain) != domain(&it.domain))).cloned().collect()
}

/// A node's attributes, with those of the enclosing function in place of references to them.
pub fn resolve<'s>(node: &'s proto::Node, scope: &'s Scope<'s>) -> Result<Vec<Resolved<'s>>> {
    const MAX_ATTRIBUTES: usize = 1000;
    ensure!(node.attribute.len() <= MAX_ATTRIBUTES, "it has more than {MAX_ATTRIBUTES} attributes");
    let mut resolved: Vec<Resolved<'s>> = Vec::new();
    for attribute in &node.attribute {
        let name = attribute.name.as_str();
        ensure!(resolved.iter().all(|(other, ..)| *other != name), "it has the attribute '{name}' twice");
        match scope.arguments.iter().find(|(formal, ..)| *formal == attribute.reference) {
            _ if attribute.reference.is_empty() => resolved.push((name, attribute, scope)),
            Some(&(_, argument, home)) => resolved.push((name, argument, home)),
            None => {}
        }
    }
    // Some exporters write an empty `auto_pad` for the default. The type of an optional that holds nothing is of no use.
    resolved.retain(|(name, attribute, _)| match *name {
        "auto_pad" => {
            attribute.kind() != proto::AttributeKind::String || attribute.string.iter().any(|it| !it.is_empty())
        }
        _ => node.op_type != "Optional" || attribute.value_type.is_none(),
    });
    Ok(resolved)
}

pub fn prepare(
    operator: &Operator,
    opset: u32,
    node: &proto::Node,
    attributes: &[Resolved<'_>],
    fields: &mut Fields,
) -> Option<Handler> {
    // Until opset 6 any op could say which inputs it may overwrite, which changes no value.
    let is_known = |name: &str| operator.attributes.contains(&name) || (name == "consumed_inputs" && opset < 6);
    for (name, ..) in attributes.iter().filter(|(name, ..)| !is_known(name)) {
        fields.problems.push(Error::new(format!("unknown attribute '{name}'{}", near_miss(name, operator.attributes))));
    }
    let counts = operator.inputs.iter().map(|input| input.count);
    let (least, most) = counts.fold((0, 0usize), |sum, count| (sum.0 + count.0, sum.1.saturating_add(count.1)));
    let given = node.input.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    if !(least..=most).contains(&given) {
        let limit = if given < least { format!("at least {least}") } else { format!("at most {most}") };
        fields.problems.push(Error::new(format!("it takes {limit} inputs, but has {given}")));
    }
    (operator.prepare)(fields)
}

pub fn prepare_registered(schema: &'static Schema, fields: &mut Fields) -> Option<Handler> {
    let graphs = fields.graphs.iter().map(|(name, _)| Error::new(format!("attribute '{name}': it can't be a graph")));
    fields.problems.extend(graphs);
    let attributes = (schema.complete)(&fields.values).map_err(|error| fields.problems.push(error)).ok()?;
    Some(Box::new(move |node| Ok(apply(schema, attributes.clone(), node.collect()).into_values())))
}
