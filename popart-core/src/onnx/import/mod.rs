//! From a file's messages to a [`Model`].
//!
//! Whatever doesn't depend on shapes is done once: `graphs` resolves names, `nodes` finds each op and reads its
//! attributes, and `weights` decides what is trained. Tracing then only runs the resulting [`Body`].

mod dataflow;
mod graphs;
mod nodes;
mod problems;
mod scope;
mod tables;
mod toposort;
mod weights;

use std::path::Path;
use std::sync::Arc;

use graphs::{Importer, input_spec};
use rustc_hash::{FxHashMap, FxHashSet};
use scope::Scope;
use weights::Initializer;

use super::body::{Body, Frame, Slot};
use super::proto;
use super::summary::{Summary, Weight};
use super::tensors::Class;
use crate::ir::{Init, Metadata, Tensor, VariableKind};
use crate::trace::{
    Model, TensorSpec, add_metadata, offer_name, omits_names, set_shape_arithmetic, variable, with_origin,
};
use crate::types::{Origin, Result, Source, bail, ensure};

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

    let defaults: FxHashSet<Slot> = importer.initializers.iter().map(|initializer| initializer.slot).collect();
    let mut declare = |side: &str, value: &proto::ValueInfo, is_optional| {
        input_spec(value, is_optional).unwrap_or_else(|error| {
            importer.problems.add(error, format_args!("{side} '{}'", value.name));
            TensorSpec::new(&value.name, None, None, is_optional)
        })
    };
    let inputs =
        graph.input.iter().zip(&main.inputs).map(|(input, slot)| declare("input", input, defaults.contains(slot)));
    let inputs: Vec<_> = inputs.collect();
    let outputs: Vec<_> = graph.output.iter().map(|output| declare("output", output, false)).collect();
    let output_names = outputs.iter().map(|output| output.name.clone()).collect();

    let fed = main.inputs.iter().zip(&inputs).filter(|(_, input)| !input.is_optional);
    let fed = fed.map(|(&slot, input)| (slot, input.data_type.is_none_or(|data_type| data_type.is_float())));
    let floats = importer.initializers.iter().filter(|it| it.data.info().data_type().is_float());
    let uses =
        importer.dataflow.analyse(importer.roles.len(), fed, floats.map(|it| (it.slot, it.data.info())), &main.outputs);
    let stored = weights::classify(importer.initializers, &importer.roles, &uses, &file.producer_name);
    let summary = Summary {
        producer: format!("{} {}", file.producer_name, file.producer_version).trim().into(),
        opsets: opsets.iter().map(|opset| (nodes::domain(&opset.domain).into(), opset.version)).collect(),
        inputs: inputs.clone(),
        outputs,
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
    let recipe = Recipe { main, stored, names, slots: importer.roles.len(), metadata, has_custom_ops };
    let name = if graph.name.is_empty() { "the model" } else { &graph.name };
    Ok((Model::new(name, inputs, output_names, move |inputs| recipe.trace(inputs)), summary))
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
fn declaration(Initializer { slot, name, data, class, is_optional, .. }: Initializer) -> Result<(Slot, Declare)> {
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
    Ok((slot, Box::new(move |frame| frame.set(slot, variable(kind, &name, info.clone(), init.clone())))))
}

struct Recipe {
    main: Body,
    stored: Vec<(Slot, Declare)>,
    /// The main graph's tensors, which a session can be asked for.
    names: Vec<(String, Slot)>,
    slots: usize,
    metadata: Arc<Metadata>,
    has_custom_ops: bool,
}

impl Recipe {
    fn trace(&self, inputs: Vec<Option<Tensor>>) -> Vec<Tensor> {
        let frame = Frame::new(self.slots);
        add_metadata(&self.metadata);
        let given = self.main.inputs.iter().zip(inputs).filter_map(|(&slot, input)| Some((slot, input?)));
        given.for_each(|(slot, input)| frame.set(slot, input));
        let file = Origin { source: Source::Text("the ONNX file".into()), ..Origin::here("") };
        let names = if omits_names() { &[] } else { &self.names[..] };
        with_origin(file, || {
            self.stored.iter().filter(|(slot, _)| !frame.has(*slot)).for_each(|(_, declare)| declare(&frame));
            let outputs = frame.run(&self.main, &[]);
            for (name, slot) in names {
                frame.get(*slot).into_iter().for_each(|tensor| offer_name(tensor, name));
            }
            set_shape_arithmetic(frame.into_shape_arithmetic().filter(|_| !self.has_custom_ops));
            outputs
        })
    }
}
