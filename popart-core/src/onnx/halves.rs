//! Converting a file from `f32` to `f16`.
//!
//! Its inputs and trained weights become `f16`, and so does whatever is computed from them. Everything else stays `f32` until
//! it meets such a value. So arithmetic on shapes stays exact, and masks and rotary angles are made as before and then rounded.

use std::path::Path;

use half::f16;
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use super::data_types::code;
use super::export::Original;
use super::file::{self, about};
use super::{Summary, attributes, import, proto, read_message, supported, tensors, toposort};
use crate::ir::Attribute;
use crate::trace::Model;
use crate::types::{DataType, Result, TensorData, bail, ensure};

/// Ops whose results aren't floats, and those of which only the first is.
const NO_FLOATS: &str = "ArgMax ArgMin Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Multinomial NonMaxSuppression \
    NonZero OptionalHasElement SequenceLength Shape Size BitCast";
const ONE_FLOAT: &str = "Dropout MaxPool TopK Unique";
/// Ops that compute in `f32`, since they deal in coordinates, bits or long sums.
const WIDE: &str = "BitCast CumSum DFT Det GridSample NonMaxSuppression Range ReduceProd ReduceSumSquare RoiAlign STFT";
/// Ops whose results are `f32`, unless an attribute gives their type.
const MAKERS: &str =
    "BlackmanWindow ConstantOfShape HammingWindow HannWindow MelWeightMatrix RandomNormal RandomUniform";
/// Ops that hold floats where they can't be cast later.
const CONTAINERS: &str = "Optional SequenceConstruct SequenceInsert SplitToSequence";

const LARGEST: f32 = f16::MAX.to_f32_const();
const SMALLEST: f32 = f16::MIN_POSITIVE.to_f32_const();

/// As [`load_and_inspect`](super::load_and_inspect), for the file in `f16`.
pub fn load_in_f16(path: &Path) -> Result<(Model, Summary)> {
    about(path, |path| {
        let (mut file, folder) = (read_message(path)?, path.parent());
        Original::read_tensors(&mut file, folder);
        // This finds which initializers are trained, and refuses a file that is broken or nests without end.
        let (_, Summary { inputs, weights, ops, opsets, data_files, .. }) = supported(import::import(&file, folder)?)?;
        let is_quantized = |op: &&String| ["uantize", "QLinear", "Integer", "NBits"].iter().any(|it| op.contains(it));
        if let Some(op) = ops.keys().find(is_quantized) {
            bail!("it is quantised, so it can't be converted to f16: it has {op}");
        }
        let Some(&opset) = opsets.get("ai.onnx") else { bail!("it has no op that could compute in f16") };
        let inputs: FxHashSet<_> = inputs.into_iter().map(|it| it.name).collect();
        let weights = weights.into_iter().filter(|it| it.is_trained || inputs.contains(&it.name));
        let halved = weights.map(|it| (it.name, it.is_trained)).collect();
        let mut converter =
            Converter { folder, opset, halved, functions: std::mem::take(&mut file.functions), made: 0 };
        converter.graph(file.graph.get_or_insert_default(), Scope::default(), None)?;
        file.functions = converter.functions;
        let (model, summary) = supported(import(file, folder)?)?;
        Ok((model, Summary { data_files, ..summary }))
    })
}

/// What a value is once converted. Those of other types have none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Float {
    Single,
    Half,
}

type Kinds = Vec<Option<Float>>;

/// The values that a graph can read.
#[derive(Clone, Default)]
struct Scope {
    kinds: FxHashMap<String, Float>,
    /// The `f32` constants.
    stored: FxHashMap<String, TensorData>,
    /// The name of each value in the other type, if it has been needed so.
    twins: FxHashMap<String, String>,
}

impl Scope {
    fn kind(&self, name: &str) -> Option<Float> {
        self.kinds.get(name).copied()
    }

    fn define(&mut self, name: &str, kind: Option<Float>) {
        _ = (self.kinds.remove(name), self.stored.remove(name), self.twins.remove(name));
        self.kinds.extend(kind.filter(|_| !name.is_empty()).map(|kind| (name.into(), kind)));
    }

    /// Whether a node has a constant that `f16` would spoil: an epsilon, or a huge factor. A mask may saturate.
    fn has_extreme(&self, node: &proto::Node) -> bool {
        let mut numbers = node.input.iter().filter_map(|name| self.stored.get(name)?.as_slice::<f32>().ok());
        let scales = is_among(node, "Mul Div Pow Mod");
        numbers.any(|it| matches!(it, &[x] if x != 0.0 && (x.abs() < SMALLEST || (scales && x.abs() > LARGEST))))
    }
}

struct Converter<'a> {
    folder: Option<&'a Path>,
    opset: i64,
    /// The weights that become `f16` themselves, and whether each is trained. The others are inputs too.
    halved: FxHashMap<String, bool>,
    /// The file's functions, and a converted copy of one for each call.
    functions: Vec<proto::Function>,
    /// How many names it has made up.
    made: usize,
}

impl Converter<'_> {
    /// Converts a graph, whose float outputs all become `f16`. A subgraph's last inputs are `given` by its node.
    fn graph(&mut self, graph: &mut proto::Graph, mut scope: Scope, given: Option<&Kinds>) -> Result<Kinds> {
        graph.value_info.clear();
        for (from_end, input) in graph.input.iter_mut().rev().enumerate() {
            let declared = element_type(input).and_then(|it| float_of((*it).into())).map(|_| Float::Half);
            scope.define(
                &input.name,
                given.map_or(declared, |given| given.iter().nth_back(from_end).copied().flatten()),
            );
        }
        for tensor in &mut graph.initializer {
            self.store(&tensor.fields.name.clone(), tensor, &mut scope)?;
        }
        // The caller may give another value.
        graph.input.iter().for_each(|input| _ = scope.stored.remove(&input.name));
        for proto::SparseTensor { values, .. } in &graph.sparse_initializer {
            scope.define(&values.fields.name, float_of(values.fields.data_type.into()));
        }
        let mut nodes = self.nodes(std::mem::take(&mut graph.node), &mut scope)?;
        graph.input.iter_mut().filter(|it| scope.kind(&it.name) == Some(Float::Half)).for_each(halve_type);
        let mut kinds = Kinds::new();
        for output in &mut graph.output {
            let is_other = element_type(output).is_some_and(|it| *it != 0 && float_of((*it).into()).is_none());
            let kind = scope.kind(&output.name).filter(|_| !is_other);
            if kind == Some(Float::Single) {
                let rounded = self.twin(&output.name, &mut scope, &mut nodes)?;
                // The main graph's outputs keep their names, if nodes give them.
                if given.is_none() && nodes.iter().any(|node| node.output.contains(&output.name)) {
                    swap_names(&mut nodes, &output.name, &rounded)?;
                    scope.define(&output.name, Some(Float::Half));
                } else {
                    output.name = rounded;
                }
            }
            kinds.push(kind.map(|_| Float::Half).inspect(|_| halve_type(output)));
        }
        graph.node = nodes;
        Ok(kinds)
    }

    /// Converts a trained weight, and notes a constant.
    fn store(&self, name: &str, tensor: &mut proto::Tensor, scope: &mut Scope) -> Result<()> {
        scope.define(name, float_of(tensor.fields.data_type.into()));
        let is_single = scope.kind(name) == Some(Float::Single);
        let Some(data) = is_single.then(|| tensors::decode(tensor, self.folder).ok()).flatten() else { return Ok(()) };
        let Some(is_trained) = self.halved.get(name) else {
            scope.stored.insert(name.into(), data);
            return Ok(());
        };
        let fits = data.as_slice::<f32>()?.iter().all(|x| x.abs() <= LARGEST || !x.is_finite());
        ensure!(fits || !is_trained, "the weight '{name}' has values beyond {LARGEST}, which f16 can't hold");
        let metadata = std::mem::take(&mut tensor.fields.metadata);
        *tensor = tensors::encode(&tensor.fields.name, &saturated(&data)?);
        tensor.fields.metadata = metadata;
        scope.define(name, Some(Float::Half));
        Ok(())
    }

    fn nodes(&mut self, nodes: Vec<proto::Node>, scope: &mut Scope) -> Result<Vec<proto::Node>> {
        let sums = nodes.iter().filter(|node| is_among(node, "ReduceMean ReduceSum"));
        let summed: FxHashSet<_> = sums.filter_map(|node| node.input.first().cloned()).collect();
        let mut converted = Vec::new();
        for mut node in sorted(nodes) {
            // A norm or a softmax that is spelt out has terms that would overflow.
            let is_square = is_among(&node, "Mul") && node.input.first() == node.input.last();
            let is_term = (is_square || is_among(&node, "Pow Exp")) && node.output.iter().any(|it| summed.contains(it));
            let is_wide = is_term || is_among(&node, WIDE) || node.domain == "ai.onnx.ml" || scope.has_extreme(&node);
            let has_graphs = node.attribute.iter().any(|it| it.graph.is_some());
            let widest = node.input.iter().filter_map(|name| scope.kind(name)).max();
            let function = self
                .functions
                .iter()
                .find(|it| (&it.domain, &it.name, &it.overload) == (&node.domain, &node.op_type, &node.overload));
            if let Some(function) = function.cloned() {
                let kinds = self.call(&mut node, function, scope)?;
                node.output.iter().zip(kinds).for_each(|(name, kind)| scope.define(name, kind));
                converted.push(node);
                continue;
            }
            let common = match widest {
                _ if has_graphs || is_among(&node, CONTAINERS) => widest.map(|_| Float::Half),
                _ if is_among(&node, "Resize Upsample") => node.input.first().and_then(|name| scope.kind(name)),
                _ if is_wide => widest.map(|_| Float::Single),
                _ => widest,
            };
            for at in (0..node.input.len()).filter(|_| !is_among(&node, "CastLike")).collect::<Vec<_>>() {
                // Scales and rates are `f32` whatever the data are.
                let is_setting = at > 0 && is_among(&node, "Resize Upsample Dropout");
                let wanted = if is_setting { Some(Float::Single) } else { common };
                if scope.kind(&node.input[at]).is_some_and(|kind| Some(kind) != wanted) {
                    node.input[at] = self.twin(&node.input[at], scope, &mut converted)?;
                }
            }
            if has_graphs {
                let kinds = self.subgraphs(&mut node, scope)?;
                // A loop's body gives its condition first.
                node.output.iter().rev().zip(kinds.into_iter().rev()).for_each(|(name, kind)| scope.define(name, kind));
            } else {
                self.define_outputs(&mut node, common, scope)?;
            }
            converted.push(node);
        }
        Ok(converted)
    }

    /// Notes the outputs of a node whose float inputs are of the kind `common`.
    fn define_outputs(&self, node: &mut proto::Node, common: Option<Float>, scope: &mut Scope) -> Result<()> {
        let attribute = |names: &[&str]| node.attribute.iter().find(|it| names.contains(&&*it.name));
        let value = attribute(&["value", "sparse_value"]);
        let value = value.and_then(|it| it.tensor.as_deref().or(it.sparse_tensor.as_deref().map(|it| &it.values)));
        let kind = match (attribute(&["to", "dtype", "output_datatype"]), value) {
            _ if is_among(node, NO_FLOATS) => None,
            (Some(named), _) if named.string.as_deref() == Some(b"FLOAT") => Some(Float::Single),
            (Some(named), _) => named.int.and_then(float_of),
            (_, Some(value)) => float_of(value.fields.data_type.into()),
            _ if is_among(node, MAKERS) || attribute(&["value_float", "value_floats"]).is_some() => Some(Float::Single),
            _ if is_among(node, "CastLike OneHot") => node.input.last().and_then(|name| scope.kind(name)),
            // A power of integers is one, whatever the exponent.
            _ if is_among(node, "Pow") => node.input.first().and_then(|name| scope.kind(name)),
            _ => common,
        };
        for (at, name) in node.output.iter().enumerate() {
            let is_index =
                (at > 0 && is_among(node, ONE_FLOAT)) || (at == 1 && is_among(node, "EmbedLayerNormalization"));
            scope.define(name, kind.filter(|_| !is_index));
        }
        match (&*node.op_type, &node.output[..], &mut node.attribute[..]) {
            ("Constant", [name], [proto::Attribute { tensor: Some(tensor), .. }]) => self.store(name, tensor, scope)?,
            ("Constant", [name], [proto::Attribute { float: Some(x), .. }]) => {
                scope.stored.insert(name.clone(), TensorData::from_slice([], &[*x])?);
            }
            _ => {}
        }
        Ok(())
    }

    /// Converts the branches or the body of a node, and gives the kinds of their outputs.
    fn subgraphs(&mut self, node: &mut proto::Node, scope: &Scope) -> Result<Kinds> {
        let (given, mut kinds) = (node.input.iter().map(|name| scope.kind(name)).collect(), Kinds::new());
        for encoded in node.attribute.iter_mut().filter_map(|it| it.graph.as_mut()) {
            let mut graph: proto::Graph = file::decode(encoded.clone(), "a graph")?;
            kinds = self.graph(&mut graph, scope.clone(), Some(&given))?;
            *encoded = graph.encode_to_vec().into();
        }
        Ok(kinds)
    }

    /// Gives a call its own copy of a function, converted for its inputs and attributes.
    fn call(&mut self, node: &mut proto::Node, mut function: proto::Function, outer: &Scope) -> Result<Kinds> {
        let mut scope = Scope::default();
        for (formal, actual) in function.input.iter().zip(&node.input) {
            scope.define(formal, outer.kind(actual));
            scope.stored.extend(outer.stored.get(actual).map(|data| (formal.clone(), data.clone())));
        }
        for attribute in function.node.iter_mut().flat_map(|it| &mut it.attribute).filter(|it| !it.reference.is_empty())
        {
            let given = node.attribute.iter().chain(&function.defaults).find(|it| it.name == attribute.reference);
            if let Some(given) = given.filter(|it| it.graph.is_none() && it.reference.is_empty()) {
                *attribute = proto::Attribute { name: attribute.name.clone(), ..given.clone() };
            }
        }
        function.node = self.nodes(std::mem::take(&mut function.node), &mut scope)?;
        let kinds = function.output.iter().map(|name| scope.kind(name)).collect();
        node.overload = self.new_name(&node.overload);
        self.functions.push(proto::Function { overload: node.overload.clone(), ..function });
        Ok(kinds)
    }

    /// The name of a value in the other type. What is beyond `f16`'s range saturates, so that masks stay finite.
    fn twin(&mut self, name: &str, scope: &mut Scope, nodes: &mut Vec<proto::Node>) -> Result<String> {
        if let Some(twin) = scope.twins.get(name) {
            return Ok(twin.clone());
        }
        let (opset, is_half) = (self.opset, scope.kind(name) == Some(Float::Half));
        let mut add = |op_type: &str, input: Vec<String>, attributes: &[(&str, Attribute)]| -> Result<String> {
            let attribute =
                attributes.iter().map(|(key, value)| attributes::encode(key, value)).collect::<Result<_>>()?;
            // Exporters name a value after its node, so this puts the new node in the same layer.
            let (output, name) = (self.new_name(name), format!("{name} in {}", if is_half { "f32" } else { "f16" }));
            let (op_type, output) = (op_type.into(), vec![output]);
            Ok(nodes.push_mut(proto::Node { op_type, name, input, output, attribute, ..Default::default() }).output[0]
                .clone())
        };
        let to = |data_type| [("to", Attribute::Int(code(data_type).into()))];
        let twin = match scope.stored.get(name) {
            Some(data) => add("Constant", Vec::new(), &[("value", Attribute::Tensor(saturated(data)?))])?,
            None if is_half => add("Cast", vec![name.into()], &to(DataType::F32))?,
            None => {
                let [least, most] = [-LARGEST, LARGEST];
                let clipped = if opset < 11 {
                    let bounds = [("min", Attribute::Float(least.into())), ("max", Attribute::Float(most.into()))];
                    add("Clip", vec![name.into()], &bounds)?
                } else {
                    let mut bound = |x| {
                        add("Constant", Vec::new(), &[("value", Attribute::Tensor(TensorData::from_slice([], &[x])?))])
                    };
                    let inputs = vec![name.into(), bound(least)?, bound(most)?];
                    add("Clip", inputs, &[])?
                };
                add("Cast", vec![clipped], &to(DataType::F16))?
            }
        };
        scope.define(&twin, Some(if is_half { Float::Single } else { Float::Half }));
        scope.twins.insert(name.into(), twin.clone());
        Ok(twin)
    }

    fn new_name(&mut self, old: &str) -> String {
        self.made += 1;
        format!("{old} (converted {})", self.made)
    }
}

fn is_among(node: &proto::Node, ops: &str) -> bool {
    ops.split_whitespace().any(|op| op == node.op_type)
}

fn float_of(element_type: i64) -> Option<Float> {
    let kinds = [(DataType::F32, Float::Single), (DataType::F16, Float::Half)];
    kinds.into_iter().find(|&(data_type, _)| i64::from(code(data_type)) == element_type).map(|(_, kind)| kind)
}

/// The declared type of a tensor's elements, or of those of the tensors in a sequence or an optional.
fn element_type(value: &mut proto::ValueInfo) -> Option<&mut i32> {
    let mut kind = value.kind.as_mut()?;
    while kind.tensor.is_none() {
        kind = &mut kind.sequence.as_mut().or(kind.optional.as_mut())?.element;
    }
    kind.tensor.as_mut().map(|tensor| &mut tensor.elem_type)
}

fn halve_type(value: &mut proto::ValueInfo) {
    element_type(value).into_iter().for_each(|it| *it = code(DataType::F16));
}

fn saturated(data: &TensorData) -> Result<TensorData> {
    let round = |&x: &f32| f16::from_f32(if x.is_finite() { x.clamp(-LARGEST, LARGEST) } else { x });
    TensorData::from_slice(data.shape(), &Vec::from_iter(data.as_slice()?.iter().map(round)))
}

/// The nodes, each after those whose outputs it takes.
fn sorted(nodes: Vec<proto::Node>) -> Vec<proto::Node> {
    let outputs = nodes.iter().enumerate().flat_map(|(at, node)| node.output.iter().map(move |name| (name, at)));
    let makers: FxHashMap<_, _> = outputs.filter(|(name, _)| !name.is_empty()).collect();
    let needs = |node: &proto::Node| node.input.iter().filter_map(|name| makers.get(name).copied()).collect();
    let Ok(order) = toposort::sort(&Vec::from_iter(nodes.iter().map(needs))) else { return nodes };
    let mut nodes = Vec::from_iter(nodes.into_iter().map(Some));
    order.into_iter().filter_map(|at| nodes[at].take()).collect()
}

/// Gives two values each other's names, in subgraphs too.
fn swap_names(nodes: &mut [proto::Node], one: &str, other: &str) -> Result<()> {
    let swap = |name: &mut String| match &**name {
        found if found == one => *name = other.into(),
        found if found == other => *name = one.into(),
        _ => {}
    };
    for node in nodes {
        node.input.iter_mut().chain(&mut node.output).for_each(swap);
        for encoded in node.attribute.iter_mut().filter_map(|it| it.graph.as_mut()) {
            let mut graph: proto::Graph = file::decode(encoded.clone(), "a graph")?;
            swap_names(&mut graph.node, one, other)?;
            graph.input.iter_mut().chain(&mut graph.output).for_each(|value| swap(&mut value.name));
            *encoded = graph.encode_to_vec().into();
        }
    }
    Ok(())
}
