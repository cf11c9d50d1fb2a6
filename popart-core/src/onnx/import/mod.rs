//! From a file's messages to a [`Model`].
//!
//! Whatever doesn't depend on shapes is done once: `graphs` resolves names, `nodes` finds each op and reads its
//! attributes, and `weights` decides what is trained. Tracing then only runs the resulting [`Body`].

mod dataflow;
mod graphs;
mod labels;
mod layers;
mod liveness;
mod nodes;
mod problems;
mod scope;
mod specs;
mod tables;
mod weights;

use std::path::Path;
use std::sync::Arc;

use graphs::Importer;
use rustc_hash::{FxHashMap, FxHashSet};
use scope::Scope;
use specs::spec;
use weights::Initializer;

use super::body::{Body, Frame, Slot};
use super::proto;
use super::summary::{Summary, Weight};
use super::tensors::Class;
use super::values::{Sequence, Value, as_stack};
use crate::ir::{Init, Metadata, Tensor, VariableKind};
use crate::trace::{
    Model, TensorSpec, add_metadata, lists, marked, offer_name, omits_names, or_fail, set_shape_arithmetic, variable,
    with_origin,
};
use crate::types::{Marks, Origin, Result, Source, bail, ensure};

/// The model, which may be traced only if the summary has nothing unsupported.
pub fn import(file: &proto::Model, folder: Option<&Path>) -> Result<(Model, Summary)> {
    let Some(graph) = &file.graph else { bail!("it is not an ONNX model: it has no graph") };
    let mut importer = Importer::default();
    importer.folder = folder;
    for function in &file.functions {
        let key = (nodes::domain(&function.domain), function.name.as_str(), function.overload.as_str());
        let is_new = importer.functions.insert(key, function).is_none();
        ensure!(is_new, "the function '{}' is defined twice", function.name);
    }
    // Opsets came with the format's third version.
    let first = [proto::Opset { domain: String::new(), version: 1 }];
    let opsets =
        if file.opset_import.is_empty() && (1..3).contains(&file.ir_version) { &first } else { &file.opset_import[..] };
    let mut scope = Scope::main(opsets);
    let main = importer.graph(graph, &mut scope)?;
    ensure!(!main.outputs.is_empty(), "the graph has no outputs");

    let defaults: FxHashSet<Slot> =
        importer.initializers.iter().map(|it| it.slot).chain(importer.unusable.keys().copied()).collect();
    let mut declare = |side: &str, value: &proto::ValueInfo, slot| {
        let untyped = TensorSpec::new(&value.name, None, None, false);
        if side == "input" && importer.unusable.contains_key(&slot) {
            return untyped;
        }
        spec(value, importer.labels.of(slot)).unwrap_or_else(|error| {
            importer.problems.add(error, format_args!("{side} '{}'", value.name));
            untyped
        })
    };
    let input = |(value, slot): (_, &Slot)| {
        let (spec, has_default) = (declare("input", value, *slot), defaults.contains(slot));
        TensorSpec { is_optional: spec.is_optional || has_default, has_default, ..spec }
    };
    let inputs: Vec<_> = graph.input.iter().zip(&main.inputs).map(input).collect();
    let outputs: Vec<_> =
        graph.output.iter().zip(&main.outputs).map(|(it, &slot)| declare("output", it, slot)).collect();

    let fed = main.inputs.iter().zip(&inputs).filter(|(_, input)| !input.has_default);
    let fed = fed.map(|(&slot, input)| (slot, input.data_type.is_none_or(|data_type| data_type.is_float())));
    let floats = importer.initializers.iter().filter(|it| it.data.info().data_type().is_float());
    let uses =
        importer.dataflow.analyse(importer.roles.len(), fed, floats.map(|it| (it.slot, it.data.info())), &main.outputs);
    let stored = weights::classify(importer.initializers, &importer.roles, &uses, &file.producer_name);
    let summary = Summary {
        producer: format!("{} {}", file.producer_name, file.producer_version).trim().into(),
        opsets: opsets.iter().map(|opset| (nodes::domain(&opset.domain).into(), opset.version)).collect(),
        inputs: inputs.clone(),
        outputs: outputs.clone(),
        ops: importer.op_counts,
        weights: describe_weights(&stored, &main),
        data_files: importer.data_files,
        ipus: usize::from(importer.last_ipu) + 1,
        unsupported: importer.problems.lines(),
    };
    let names = scope.names.into_iter().filter_map(|(name, slot)| Some((name.into(), slot?))).collect();
    let metadata = Arc::new(Metadata {
        description: file.doc_string.clone(),
        domain: file.domain.clone(),
        version: file.model_version,
        properties: file.metadata_props.iter().map(|it| [it.key.clone(), it.value.clone()]).collect(),
    });
    let stored = stored.into_iter().map(declaration).collect::<Result<_>>()?;
    let has_custom_ops = importer.custom_ops.values().any(Result::is_ok);
    let follows_lengths = !has_custom_ops && inputs.iter().all(|input| !input.is_sequence);
    let (slots, ports) = (importer.roles.len(), [inputs.clone(), outputs.clone()]);
    let recipe = Recipe { main, ports, stored, names, slots, metadata, follows_lengths };
    let name = if graph.name.is_empty() { "the model" } else { &graph.name };
    Ok((Model::declared(name, inputs, outputs, move |inputs| recipe.trace(inputs)), summary))
}

fn describe_weights(stored: &[Initializer], main: &Body) -> Vec<Weight> {
    let reads = main.instructions.iter().rev().flat_map(|it| it.inputs.iter().flatten().map(move |slot| (slot, it)));
    let first_readers: FxHashMap<_, _> = reads.collect();
    let describe = |it: &Initializer| Weight {
        name: it.name.clone(),
        info: it.data.info().clone(),
        is_trained: it.class == Some(Class::Weight),
        reader: first_readers.get(&it.slot).map(|instruction| instruction.origin.source.to_string()),
    };
    stored.iter().filter(|it| it.class != Some(Class::Constant)).map(describe).collect()
}

type Declare = Box<dyn Fn(&Frame) + Send + Sync>;

/// A variable's array is held by its `Init` alone, so that a session can replace it with a packed copy.
fn declaration(
    Initializer { slot, name, data, class, is_optional, is_remote, .. }: Initializer,
) -> Result<(Slot, Declare)> {
    let kind = match class {
        Some(Class::Weight | Class::Table) => VariableKind::Weight,
        Some(Class::Buffer) => VariableKind::Buffer,
        _ => {
            let data = data.get()?;
            return Ok((slot, Box::new(move |frame| frame.set_constant(slot, &data))));
        }
    };
    let (info, mut init) = (data.info().clone(), Init::stored(data));
    (init.is_frozen, init.is_optional) = (class == Some(Class::Table), is_optional);
    let marks = Marks { remote: is_remote, ..Marks::default() };
    let declare = move || marked(marks, || variable(kind, &name, info.clone(), init.clone()));
    Ok((slot, Box::new(move |frame| frame.set(slot, Value::Tensor(declare())))))
}

struct Recipe {
    main: Body,
    /// Its inputs and its outputs.
    ports: [Vec<TensorSpec>; 2],
    stored: Vec<(Slot, Declare)>,
    /// The main graph's tensors, which a session can be asked for.
    names: Vec<(String, Slot)>,
    slots: usize,
    metadata: Arc<Metadata>,
    /// Whether its arithmetic on shapes tells all of how a trace follows the lengths.
    follows_lengths: bool,
}

impl Recipe {
    fn trace(&self, inputs: Vec<Option<Tensor>>) -> Vec<Vec<Tensor>> {
        let frame = Frame::new(self.slots);
        add_metadata(&self.metadata);
        let [specs, outputs] = &self.ports;
        let file = Origin { source: Source::Text("the ONNX file".into()), ..Origin::here("") };
        let names = if omits_names() { &[] } else { &self.names[..] };
        with_origin(file, || {
            for (((spec, &slot), input), list) in
                specs.iter().zip(&self.main.inputs).zip(&inputs).zip(lists(specs, &inputs))
            {
                input.iter().for_each(|&input| frame.set(slot, input_value(spec, input, list)));
            }
            self.stored.iter().filter(|(slot, _)| !frame.has(*slot)).for_each(|(_, declare)| declare(&frame));
            let values = frame.run(&self.main, Vec::new());
            for (name, slot) in names {
                frame.get(*slot).tensor().into_iter().for_each(|tensor| offer_name(tensor, name));
            }
            set_shape_arithmetic(frame.into_shape_arithmetic().filter(|_| self.follows_lengths));
            let tensors = |(spec, value): (&TensorSpec, _)| {
                or_fail(
                    output_tensors(spec, value).map_err(|error| error.context(format_args!("output '{}'", spec.name))),
                )
            };
            outputs.iter().zip(values).filter_map(tensors).collect()
        })
    }
}

/// A sequence is the rows of its array, and then the elements of its list.
fn input_value(spec: &TensorSpec, array: Tensor, list: &[Option<Tensor>]) -> Value {
    match spec.is_sequence {
        true => Value::Sequence(Sequence::of_stacks([array]).extended(list.iter().flatten().copied().map(as_stack))),
        false => Value::Tensor(array),
    }
}

fn output_tensors(spec: &TensorSpec, value: Value) -> Result<Vec<Tensor>> {
    match value {
        Value::Nothing if spec.is_optional => Ok(Vec::new()),
        _ if spec.is_sequence => value.sequence()?.elements(),
        _ => Ok(vec![value.tensor()?]),
    }
}
