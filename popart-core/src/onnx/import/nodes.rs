//! Finding what each node means: a function of the file, an op of the tables, or a registered op.

use std::sync::Arc;

use super::block::Step;
use super::graphs::{Importer, Resolved, Scope};
use super::weights::Initializer;
use super::{Action, Block, Fields, Node, Operator, Role};
use crate::ir::{Attribute, AttributeValue, OperatorIdentifier, Schema, apply, find_op};
use crate::onnx::annotations::Annotations;
use crate::onnx::data_types::Code;
use crate::onnx::{attributes, operators, proto};
use crate::ops::basis::{converted, widened};
use crate::types::{DataType, Error, Marks, Origin, Precision, Result, Source, ensure, near_miss};

pub fn origin(node: &proto::Node, op: &'static str) -> Origin {
    let source = match node.output.iter().find(|name| !name.is_empty()) {
        Some(output) if node.name.is_empty() => Source::Text(format!("the node of '{output}'").into()),
        _ => Source::Node(node.name.as_str().into()),
    };
    Origin { op, source, marks: Marks::default() }
}

/// The default domain has two spellings.
pub fn domain(name: &str) -> &str {
    if name.is_empty() { "ai.onnx" } else { name }
}

impl<'a> Importer<'a> {
    /// Imports a node. One that is unsupported gives no step, and is added to the problems. Nor does one that only holds floats.
    pub fn node(&mut self, node: &proto::Node, scope: &Scope<'_>) -> Result<Option<Step>> {
        let (domain, name) = (domain(&node.domain), node.op_type.as_str());
        let label = if domain == "ai.onnx" { name.into() } else { format!("{domain}.{name}") };
        let mut attributes = resolve(node, scope)?;
        let Annotations { mut marks, output_type, is_implicit_cast } = self.annotations(&mut attributes, node);
        let (mut roles, mut op, mut graphs, mut fields) = (Vec::new(), "", Vec::new(), Fields::default());
        let function = self.functions.get(&(domain, name, node.overload.as_str())).copied();
        let action = match function {
            Some(function) => {
                let body = graphs.push_mut(self.inline(function, node, &attributes, scope)?).clone();
                Ok(Box::new(move |node: Node<'_>| Ok(node.run(&body, &[]))) as Action)
            }
            None => {
                *self.op_counts.entry(label.clone()).or_default() += 1;
                fields = self.fields(&attributes, scope)?;
                graphs.extend(fields.graphs.iter().map(|(_, graph)| graph.clone()));
                let action = self.meaning(domain, name, scope).map(|meaning| match meaning {
                    Meaning::Table(operator, opset) => {
                        roles.extend(operator.inputs.iter().filter(|it| it.count.1 > 0).map(|it| it.role));
                        (op, marks.precision) = (operator.name, Some(Precision::Excess));
                        prepare(operator, opset, node, &attributes, &mut fields)
                    }
                    Meaning::Registered(schema) => {
                        // Its author's casts mean what they do anywhere.
                        (op, marks.precision) = (schema.function, Some(Precision::Strict));
                        prepare_registered(schema, &mut fields)
                    }
                });
                let problems = fields.problems.drain(..).map(|problem| problem.context(&label));
                match action {
                    Ok(Some(action)) if problems.len() == 0 => Ok(action),
                    Ok(_) => Err(problems.collect()),
                    Err(unknown) => Err(vec![unknown]),
                }
            }
        };
        let origin = origin(node, op);
        roles.resize(node.input.len(), Role::Weight);
        let inputs = node.input.iter().zip(&roles).map(|(name, role)| self.read(name, *role, scope));
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        let outputs: Vec<_> =
            node.output.iter().map(|name| scope.names.get(name.as_str()).copied().flatten()).collect();
        let report = |problems: Vec<Error>| problems.iter().for_each(|it| self.problems.add(it, &origin.source));
        let Ok(mut action) = action.map_err(report) else { return Ok(None) };
        if let (true, "Cast", Some(Ok(Code(to)))) =
            (is_implicit_cast, op, fields.values.get("to").map(Code::from_attribute))
        {
            action = Box::new(move |node| Ok(node.flatten().map(|x| converted(x, to)).collect()));
        }
        if let Some(data_type) = output_type {
            action = with_output_type(action, data_type);
        }
        match function {
            Some(_) => self.dataflow.add_call(&graphs[0], &outputs),
            None => self.dataflow.add_node(op, &fields.values, inputs.iter().copied().zip(roles), &outputs, &graphs),
        }
        // Some exporters keep weights in `Constant` nodes. A function's would be one for each call, and so are none.
        if let ("Constant", [Some(slot)], Some(Attribute::Tensor(data))) =
            (op, &outputs[..], fields.values.get("value"))
            && data.data_type().is_float()
            && attributes.len() == 1
            && self.calls.is_empty()
        {
            let (name, data) = (node.output[0].clone(), data.clone());
            self.initializers.push(Initializer { slot: *slot, name, data, class: None, is_node: true });
            return Ok(None);
        }
        Ok(Some(Step { origin, marks, inputs, outputs, action }))
    }

    /// Takes a node's annotations out of its attributes.
    fn annotations(&mut self, attributes: &mut Vec<Resolved<'_>>, node: &proto::Node) -> Annotations {
        let mut annotations = Annotations::default();
        for (name, attribute, _) in attributes.extract_if(.., |(name, ..)| Annotations::include(name)) {
            if let Err(error) = annotations.read(name, attribute) {
                self.problems.add(format_args!("attribute '{name}': {error}"), origin(node, "").source);
            }
        }
        self.last_ipu = self.last_ipu.max(annotations.marks.ipu.unwrap_or(0));
        annotations
    }

    fn meaning(&mut self, domain: &str, name: &str, scope: &Scope<'_>) -> Result<Meaning> {
        let import = scope.opsets.iter().filter(|opset| self::domain(&opset.domain) == domain);
        let opset = import.map(|opset| opset.version.clamp(0, u32::MAX.into()) as u32).max();
        ensure!(opset.is_some() || domain != "ai.onnx", "the file imports no opset of the default domain");
        let opset = opset.unwrap_or(1);
        let unknown = match operators::find(domain, name, opset) {
            Some(Ok(operator)) => return Ok(Meaning::Table(operator, opset)),
            Some(Err(error)) => Some(error),
            None => None,
        };
        let registered =
            self.custom_ops.entry(OperatorIdentifier::new(domain, name, opset)).or_insert_with_key(find_op);
        registered.clone().map(Meaning::Registered).map_err(|error| unknown.unwrap_or(error))
    }

    fn fields(&mut self, attributes: &[Resolved<'_>], scope: &Scope<'_>) -> Result<Fields> {
        let mut fields = Fields::default();
        for &(name, attribute, home) in attributes {
            attribute.tensor.iter().for_each(|tensor| self.note_data_file(tensor));
            match &attribute.graph {
                Some(graph) => fields.graphs.push((name.into(), self.subgraph(graph, home, scope.depth + 1)?)),
                None => match attributes::decode(attribute, self.folder) {
                    Ok(value) => fields.values = std::mem::take(&mut fields.values).with(name.to_owned(), &value),
                    Err(error) => fields.problems.push(error.context(format_args!("attribute '{name}'"))),
                },
            }
        }
        Ok(fields)
    }

    /// Imports a function's body for one call. Its inputs are the caller's own slots.
    fn inline(
        &mut self,
        function: &'a proto::Function,
        node: &proto::Node,
        attributes: &[Resolved<'_>],
        caller: &Scope<'_>,
    ) -> Result<Arc<Block>> {
        let name = &function.name;
        ensure!(!self.calls.iter().any(|open| std::ptr::eq(*open, function)), "the function '{name}' calls itself");
        ensure!(node.input.len() <= function.input.len(), "'{name}' takes {} inputs", function.input.len());
        let declared = || function.attribute.iter().chain(function.defaults.iter().map(|default| &default.name));
        for (unknown, ..) in attributes.iter().filter(|(given, ..)| !declared().any(|other| other == given)) {
            self.problems.add(format_args!("{name}: unknown attribute '{unknown}'"), origin(node, "").source);
        }
        let opsets = [&function.opset_import[..], &missing(&function.opset_import, caller.opsets)].concat();
        let root = Scope::main(&opsets);
        let defaults = function.defaults.iter().map(|default| (default.name.as_str(), default, &root));
        let arguments: Vec<_> = attributes.iter().copied().chain(defaults).collect();
        let mut scope = Scope { arguments: &arguments, depth: caller.depth + 1, ..Scope::main(&opsets) };
        for (position, formal) in function.input.iter().enumerate() {
            let actual = node.input.get(position).map_or("", String::as_str);
            scope.define(formal, self.read(actual, Role::Weight, caller)?)?;
        }
        self.calls.push(function);
        let body = Arc::new(self.body(&function.node, function.output.iter().map(String::as_str), &mut scope)?);
        self.calls.pop();
        Ok(body)
    }
}

/// An action whose results have another type. If that is `f32`, they aren't rounded to a half on the way.
fn with_output_type(action: Action, data_type: DataType) -> Action {
    Box::new(move |node| {
        let results = if data_type == DataType::F32 { node.with_inputs(widened, &action)? } else { action(node)? };
        Ok(results.into_iter().map(|result| converted(result, data_type)).collect())
    })
}

enum Meaning {
    Table(&'static Operator, u32),
    Registered(&'static Schema),
}

/// The caller's opsets for the domains that a function doesn't import.
fn missing(own: &[proto::Opset], callers: &[proto::Opset]) -> Vec<proto::Opset> {
    callers.iter().filter(|it| own.iter().all(|own| domain(&own.domain) != domain(&it.domain))).cloned().collect()
}

/// A node's attributes, with those of the enclosing function in place of references to them.
fn resolve<'s>(node: &'s proto::Node, scope: &'s Scope<'s>) -> Result<Vec<Resolved<'s>>> {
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
    Ok(resolved)
}

fn prepare(
    operator: &Operator,
    opset: u32,
    node: &proto::Node,
    attributes: &[Resolved<'_>],
    fields: &mut Fields,
) -> Option<Action> {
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

fn prepare_registered(schema: &'static Schema, fields: &mut Fields) -> Option<Action> {
    let graphs = fields.graphs.iter().map(|(name, _)| Error::new(format!("attribute '{name}': it can't be a graph")));
    fields.problems.extend(graphs);
    let attributes = (schema.complete)(&fields.values).map_err(|error| fields.problems.push(error)).ok()?;
    Some(Box::new(move |node| Ok(apply(schema, attributes.clone(), node.collect()))))
}
