//! Running graph code to get a graph, and what that code can ask of the graph that is open.

use std::sync::Arc;

use super::recorder::{self, LayerKernels, Settings};
use super::{attempt, or_fail};
use crate::ir::{Graph, Metadata, Node, Port, Tensor};
use crate::types::{Result, TensorInfo};

/// The main graph that `body` records, or its first error. It declares [`input`]s and [`output`]s.
pub fn trace(settings: Settings, body: impl FnOnce()) -> Result<Graph> {
    let main = recorder::open(settings);
    let outcome = attempt(body);
    let mut recorder = recorder::close(main).expect("a trace's recorder stays open");
    outcome.map(|()| recorder.frames.swap_remove(0).graph)
}

/// Adds an input to the main graph.
#[track_caller]
pub fn input(name: &str, info: TensorInfo) -> Tensor {
    let added = recorder::with(|recorder| {
        let main = &mut recorder.frames[0];
        main.graph.add_input(name, info)?;
        Ok(main.id.tensor(main.graph.find(name)?))
    });
    or_fail(added.flatten()).unwrap_or(Tensor::POISONED)
}

/// Adds an output to the main graph. Its tensor takes the name too, unless another has it.
#[track_caller]
pub fn output(name: &str, tensor: Tensor) {
    let tensor = tensor.typed(None);
    let added = recorder::with(|recorder| {
        let port = Port { name: name.into(), tensor: recorder.resolve(tensor)? };
        let graph = &mut recorder.frame().graph;
        graph.names.entry(port.name.clone()).or_insert(port.tensor);
        graph.outputs.push(port);
        Ok(())
    });
    or_fail(added.flatten());
}

/// Notes that the main graph has a part which a file describes so.
pub fn add_metadata(metadata: &Arc<Metadata>) {
    _ = recorder::with(|recorder| {
        let known = &mut recorder.frames[0].graph.metadata;
        known.extend((!known.iter().any(|other| Arc::ptr_eq(other, metadata))).then(|| metadata.clone()));
    });
}

/// Notes the numbers that a file has computed from shapes, or that some other code has had a say in the main graph.
pub fn set_shape_arithmetic(numbers: Option<Vec<f64>>) {
    _ = recorder::with(|recorder| recorder.frames[0].graph.shape_arithmetic = numbers);
}

/// The handle that the innermost graph has for a tensor, which it captures if need be.
#[track_caller]
pub fn local(tensor: Tensor) -> Tensor {
    let tensor = tensor.typed(None);
    or_fail(recorder::with(|recorder| recorder.resolve(tensor).map(|id| recorder.frame().id.tensor(id))).flatten())
        .unwrap_or(tensor)
}

/// How many replicas will run the graph, if a session is tracing it.
pub fn replicas() -> Option<usize> {
    recorder::with(|recorder| recorder.settings.values.as_ref().map(|values| values.replicas))
        .ok()?
        .filter(|&it| it > 0)
}

/// The layers that are to be recorded as primitives of their own.
pub fn layer_kernels() -> LayerKernels {
    recorder::with(|recorder| recorder.settings.layer_kernels).unwrap_or_default()
}

/// Whether a file's inner tensors are to go without names.
pub fn omits_names() -> bool {
    recorder::with(|recorder| recorder.settings.omits_names).unwrap_or(false)
}

/// A number that rises whenever a side effect or an assignment is recorded, as by a random draw.
pub fn side_effects() -> usize {
    recorder::with(|recorder| recorder.side_effects).unwrap_or_default()
}

/// A number that tells the innermost graph from all others.
pub fn open_graph() -> u32 {
    recorder::with(|recorder| recorder.frame().id.0).unwrap_or_default()
}

/// A node with its inputs and its outputs.
type Recorded = (Node, Vec<Tensor>, Vec<Tensor>);

/// The nodes of the innermost graph that lie on a path from one of `sources` to one of `sinks`, in order.
/// A path goes only through tensors that `passes` accepts.
pub fn recorded_between(
    sources: &[Tensor],
    sinks: &[Tensor],
    passes: fn(&TensorInfo) -> bool,
) -> Result<Vec<Recorded>> {
    recorder::with(|recorder| {
        let mut resolve =
            |tensors: &[Tensor]| tensors.iter().map(|&tensor| recorder.resolve(tensor)).collect::<Result<Vec<_>>>();
        let (sources, sinks) = (resolve(sources)?, resolve(sinks)?);
        let recorder::Frame { id: frame, graph, .. } = recorder.frame();
        let first = sources.iter().map(|&source| graph.position(source).unwrap_or(0)).min().unwrap_or(0);
        let mut depends = vec![false; graph.tensor_count()];
        sources.iter().for_each(|source| depends[source.index()] = true);
        let mut onward = Vec::new();
        for node in &graph.nodes[first..] {
            if node.inputs.iter().any(|input| depends[input.index()]) {
                node.outputs.iter().for_each(|&output| depends[output.index()] |= passes(graph.info(output)));
                onward.push(node);
            }
        }
        let mut matters = vec![false; graph.tensor_count()];
        sinks.iter().for_each(|sink| matters[sink.index()] = true);
        let mut between = Vec::new();
        for node in onward.into_iter().rev() {
            if node.outputs.iter().any(|output| matters[output.index()] && depends[output.index()]) {
                node.inputs.iter().for_each(|input| matters[input.index()] = true);
                let handles = |ids: &[_]| ids.iter().map(|&id| frame.tensor(id)).collect();
                between.push((node.clone(), handles(&node.inputs), handles(&node.outputs)));
            }
        }
        between.reverse();
        Ok(between)
    })?
}
