//! Quantising a file's weights as it stands, with no trace, so that it keeps its open dimensions and all else that it says.

use std::collections::BTreeMap;
use std::path::Path;

use super::original::{OPSETS, has_external_data};
use super::quantized::replace_weights;
use super::save::{MAX_MESSAGE, save};
use super::views::{Views, stored_tensors};
use crate::ir::Quantization;
use crate::onnx::file::about;
use crate::onnx::{Summary, Weight, proto, tensors};
use crate::passes::{Use, Uses};
use crate::types::{DataType, Result, bail, ensure};

/// The version of the format from which an initializer needn't be an input too.
const IR_VERSION: i64 = 4;

/// A file whose weights have been quantised, ready to be written.
pub struct QuantizedFile {
    model: proto::Model,
    /// What the original has.
    pub original: Summary,
    /// How many matrices were quantised to each number of bits.
    pub matrices: BTreeMap<usize, usize>,
    /// The bytes that they took as floats.
    pub bytes_before: usize,
    /// The bytes of their codes and scales.
    pub bytes_after: usize,
}

impl QuantizedFile {
    /// Quantises what a session's option would. The file's tensors must have been read in.
    pub(crate) fn new(mut model: proto::Model, original: Summary, quantization: Quantization) -> Result<Self> {
        let (first, opset) = (*OPSETS.start(), original.opsets.get("ai.onnx").copied().unwrap_or_default());
        ensure!(
            opset >= first,
            "its opset is {opset}, and runtimes that have quantised products need {first} or later"
        );
        let graph = model.graph.get_or_insert_default();
        let stored = stored_tensors(graph);
        let candidates = original.weights.iter().filter(|it| it.is_trained && Quantization::suits(&it.info));
        let candidates = candidates.filter_map(|it| Some((it, (*stored.get(&*it.name)?).clone())));
        let (candidates, floats): (Vec<_>, Vec<_>) = candidates.unzip();

        let mut weights = Vec::new();
        for ((Weight { name, info, .. }, floats), uses) in candidates.iter().zip(floats).zip(uses(graph, &candidates)?)
        {
            if let Some(weight) = uses.layout(name, info, quantization) {
                let parts = weight.quantize(&tensors::decode(&floats, None)?)?;
                weights.push((weight, parts));
            }
        }
        if weights.is_empty() {
            bail!("there is nothing to quantise: {}", why_none(&original));
        }
        if model.ir_version < IR_VERSION {
            let stored = Vec::from_iter(graph.initializer.iter().map(|tensor| &tensor.fields.name));
            graph.input.retain(|input| !stored.contains(&&input.name));
            model.ir_version = IR_VERSION;
        }
        for tensor in graph.initializer.iter_mut().filter(|tensor| tensor.is_read_in) {
            (tensor.fields.is_external, tensor.fields.external_data) = Default::default();
        }
        replace_weights(&mut model, &weights)?;
        let bytes_before = weights.iter().map(|(weight, _)| weight.info.bytes()).sum();
        let bytes_after = weights.iter().flat_map(|(_, parts)| parts).map(|part| part.bytes().len()).sum();
        let mut matrices = BTreeMap::new();
        weights.iter().for_each(|(weight, _)| *matrices.entry(weight.quantization.bits).or_default() += 1);
        Ok(Self { model, original, matrices, bytes_before, bytes_after })
    }

    /// Writes it as [`export_onnx`](crate::session::Session::export_onnx) would.
    pub fn save(self, path: &Path) -> Result<()> {
        about(path, |path| save(self.model, path, MAX_MESSAGE))
    }
}

/// What reads each of these weights.
fn uses(graph: &mut proto::Graph, weights: &[&Weight]) -> Result<Vec<Uses>> {
    let mut uses = vec![Uses::default(); weights.len()];
    Views::of(weights.iter().map(|weight| &*weight.name)).walk(graph, &mut |graph, views| {
        ensure!(!has_external_data(graph), "it has external data outside the main graph's initializers");
        for node in graph.node.iter().filter(|node| views.through(node).is_none()) {
            let reader = views.reader(node);
            for (position, view) in node.input.iter().enumerate().filter_map(|(at, it)| Some((at, views.get(it)?))) {
                uses[view.weight]
                    .add(reader.as_ref().filter(|it| it.position == position).map_or(Use::Other, |it| it.usage));
            }
        }
        graph
            .output
            .iter()
            .filter_map(|output| views.get(&output.name))
            .for_each(|view| uses[view.weight].add(Use::Other));
        Ok(())
    })?;
    Ok(uses)
}

fn why_none(Summary { weights, ops, .. }: &Summary) -> &'static str {
    let is_quantized =
        |op: &String| ["quantize", "integer", "qlinear", "nbits"].iter().any(|it| op.to_lowercase().contains(it));
    match weights.iter().max_by_key(|weight| weight.info.bytes()).map(|weight| weight.info.data_type()) {
        _ if ops.keys().any(is_quantized) => "its weights are quantised already",
        Some(DataType::F16 | DataType::BF16 | DataType::F64) => {
            "its weights aren't f32; give an f32 export of the model"
        }
        _ => "it has no large f32 matrix of weights that only MatMul, Gemm and Gather read",
    }
}
