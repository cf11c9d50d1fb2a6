//! Writing a loaded file again, with its own nodes and the session's weights.
//!
//! That is right at any size, and keeps whatever runtimes fuse or quantise in the original.

use std::path::Path;

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use super::quantized::MICROSOFT;
use super::save::MIN_EXTERNAL_BYTES;
use crate::ir::{Graph, Variable};
use crate::onnx::annotations::OUTPUT_TYPE;
use crate::onnx::data_types::from_code;
use crate::onnx::operators::ml::ML;
use crate::onnx::tensors::{self, Class};
use crate::onnx::{Summary, Weight, file, proto};
use crate::trace::{TensorSpec, Values};
use crate::types::{Result, bail};

/// The opsets that other runtimes have.
pub const OPSETS: std::ops::RangeInclusive<i64> = 7..=26;
/// The version of the format from which an initializer can say what it is.
const IR_VERSION: i64 = 10;

/// What a model keeps of its file.
pub struct Loaded {
    /// The file, if it can be written again.
    pub original: Option<Original>,
    pub weights: Vec<Weight>,
}

/// A file without its weights.
pub struct Original {
    /// All but what follows, encoded, since messages take several times the room.
    outline: Vec<u8>,
    /// These share their bytes with the model.
    initializers: Vec<proto::Tensor>,
    large_constants: Vec<proto::Node>,
    weights: Vec<String>,
}

impl Original {
    /// Reads the main graph's tensors into their messages, so that importing shares them and no file is needed later.
    pub fn read_tensors(model: &mut proto::Model, folder: Option<&Path>) {
        if let Some(graph) = &mut model.graph {
            graph.drop_repeated_initializers();
            graph.initializer.iter_mut().for_each(|it| tensors::read_in(it, folder));
        }
    }

    /// What to keep of an imported file, unless it needs what only popart has, or has weights in its subgraphs.
    pub fn new(mut model: proto::Model, summary: &Summary) -> Option<Self> {
        let is_typed = |it: &TensorSpec| it.data_type.is_some() && (it.shape.is_some() || it.is_sequence);
        let mut domains = summary.ops.keys().filter_map(|op| Some(op.rsplit_once('.')?.0));
        let is_usual = summary.opsets.get("ai.onnx").is_some_and(|opset| OPSETS.contains(opset))
            && summary.inputs.iter().chain(&summary.outputs).all(is_typed);
        // Converters of classical models declare little, and the lowest opset that will do, or none.
        let is_standard = (is_usual || domains.clone().any(|domain| domain == ML))
            && domains.all(|domain| [MICROSOFT, ML].contains(&domain));
        let (graph, mut read) = (model.graph.as_mut().filter(|_| is_standard)?, FxHashSet::default());
        note_reads(&graph.node, &mut read)?;
        model.functions.iter().try_for_each(|function| note_reads(&function.node, &mut FxHashSet::default()))?;
        read.extend(graph.input.iter().chain(&graph.output).map(|value| value.name.clone()));

        let mut unseen: FxHashSet<_> = summary.weights.iter().map(|weight| weight.name.as_str()).collect();
        graph.initializer.retain(|it| !unseen.remove(&*it.fields.name) && read.contains(&it.fields.name));
        graph.sparse_initializer.retain(|it| !unseen.remove(&*it.values.fields.name));
        graph.node.retain(|it| it.op_type != "Constant" || !it.output.iter().any(|name| unseen.remove(&**name)));
        let weights = summary.weights.iter().map(|weight| weight.name.clone()).collect();
        let is_large = |node: &mut proto::Node| node.op_type == "Constant" && node.encoded_len() >= MIN_EXTERNAL_BYTES;
        let (initializers, large_constants) =
            (std::mem::take(&mut graph.initializer), graph.node.extract_if(.., is_large).collect());
        let is_whole = unseen.is_empty() && !graph.sparse_initializer.iter().any(is_external);
        is_whole.then(|| Self { outline: model.encode_to_vec(), initializers, large_constants, weights })
    }

    /// The file, with the values of the variables that a graph declares. `given` are the inputs that have samples.
    pub fn write(&self, declarations: &Graph, values: &Values, given: &[&str]) -> Result<proto::Model> {
        let mut model: proto::Model = file::decode(&self.outline[..], file::MODEL)?;
        let graph = model.graph.get_or_insert_default();
        if graph.name.is_empty() {
            graph.name = "main".into();
        }
        let noted = |name: &str, data, notes| {
            let mut tensor = tensors::encode(name, &data);
            tensor.fields.metadata = notes;
            tensor
        };
        graph.node.splice(..0, self.large_constants.iter().cloned());
        for tensor in &self.initializers {
            graph.initializer.push(match from_code(tensor.fields.data_type.into()) {
                Ok(_) => noted(&tensor.fields.name, tensors::decode(tensor, None)?, vec![Class::Constant.note()]),
                Err(_) => tensor.clone(),
            });
        }
        let variables: FxHashMap<&str, &Variable> =
            declarations.variables().map(|(it, _)| (&*it.name, &**it)).collect();
        for name in &self.weights {
            let Some(variable) = variables.get(&**name) else { bail!("the model doesn't declare its weight '{name}'") };
            graph.initializer.push(noted(name, values.variable(variable)?, tensors::notes(variable).collect()));
        }
        // Before the format's fourth version, every initializer had to be an input too.
        if model.ir_version < 4 {
            graph.input.retain(|input| given.contains(&&*input.name));
        }
        Ok(proto::Model { ir_version: model.ir_version.max(IR_VERSION), ..model.by_popart() })
    }
}

fn is_external(tensor: &proto::SparseTensor) -> bool {
    tensor.values.fields.is_external || tensor.indices.fields.is_external
}

/// Whether a graph refers to a data file, other than in its subgraphs or for tensors that have been read in.
pub fn has_external_data(graph: &proto::Graph) -> bool {
    let attributes = graph.node.iter().flat_map(|node| &node.attribute);
    let mut tensors =
        attributes.clone().flat_map(|it| it.tensor.as_deref().into_iter().chain(&it.tensors)).chain(&graph.initializer);
    let mut sparse = attributes.filter_map(|it| it.sparse_tensor.as_deref()).chain(&graph.sparse_initializer);
    tensors.any(|it| it.fields.is_external && !it.is_read_in) || sparse.any(is_external)
}

/// Adds the names that nodes and their subgraphs read. It gives `None` if they can't be written as they are.
fn note_reads(nodes: &[proto::Node], read: &mut FxHashSet<String>) -> Option<()> {
    for node in nodes {
        read.extend(node.input.iter().cloned());
        for attribute in &node.attribute {
            let graph = attribute.graph.clone().map(|bytes| file::decode::<proto::Graph>(bytes, "a graph"));
            let graph = graph.transpose().ok()?.unwrap_or_default();
            let mut tensors =
                attribute.tensor.as_deref().into_iter().chain(&attribute.tensors).chain(&graph.initializer);
            let mut sparse = attribute.sparse_tensor.as_deref().into_iter().chain(&graph.sparse_initializer);
            if attribute.name == OUTPUT_TYPE || tensors.any(|it| it.fields.is_external) || sparse.any(is_external) {
                return None;
            }
            read.extend(graph.output.iter().map(|output| output.name.clone()));
            note_reads(&graph.node, read)?;
        }
    }
    Some(())
}
