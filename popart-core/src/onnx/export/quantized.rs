//! Putting codes and scales in the place of a file's float weights.
//!
//! Products become onnxruntime's `MatMulNBits` and look-ups its `GatherBlockQuantized`, which runtimes run on the codes. Any
//! other reader gets the floats from a look-up of every row. All other nodes stay as they are.

use rustc_hash::{FxHashMap, FxHashSet};

use super::views::{Reader, Views, defined_names, stored_tensors};
use crate::ir::{Attributes, Parts, QuantizedWeight};
use crate::onnx::annotations::Annotations;
use crate::onnx::tensors::{self, Class};
use crate::onnx::{attributes, proto};
use crate::passes::Use;
use crate::types::{Result, TensorData};

/// The domain of onnxruntime's own ops.
pub const MICROSOFT: &str = "com.microsoft";
/// The `accuracy_level` that lets a product quantise its other operand to 8 bits.
const INT8_ACCURACY: i64 = 4;

/// Replaces the initializers or `Constant`s that have these weights' names.
pub fn replace_weights(model: &mut proto::Model, weights: &[Parts]) -> Result<()> {
    let graph = model.graph.get_or_insert_default();
    // A weight that has had to leave its name to an input stays in floats.
    let stored = stored_tensors(graph);
    let weights = Vec::from_iter(weights.iter().filter(|(weight, _)| stored.contains_key(&*weight.name)));
    if weights.is_empty() {
        return Ok(());
    }
    let views = Views::of(weights.iter().map(|(weight, _)| &*weight.name));
    let mut rewriter = Rewriter::default();
    let mut is_multiplied = vec![false; weights.len()];
    views.clone().walk(graph, &mut |graph, views| {
        rewriter.taken.extend(defined_names(graph).cloned());
        let readers = graph.node.iter().filter_map(|node| views.reader(node));
        readers.for_each(|reader| is_multiplied[reader.weight] |= matches!(reader.usage, Use::Product(_)));
        Ok(())
    })?;
    let floats = graph.initializer.extract_if(.., |tensor| views.get(&tensor.fields.name).is_some());
    let remote = floats.filter(|it| it.fields.metadata.contains(&tensors::remote_note()));
    let remote: FxHashSet<_> = remote.map(|it| it.fields.name).collect();
    graph.input.retain(|input| views.get(&input.name).is_none());
    graph.node.retain(|node| node.output.iter().all(|output| views.get(output).is_none()));
    for (number, (weight, [codes, scales])) in weights.iter().enumerate() {
        // OpenVINO takes a table only straight from an initializer, so one that no product shares is stored in that shape.
        let table = codes.reinterpreted(codes.info().with_shape(table_shape(weight)));
        let (names, parts) = (weight.names(), [if is_multiplied[number] { codes } else { &table }, scales]);
        let names = [0, 1].map(|part| rewriter.initializer(&names[part], parts[part], Class::Buffer));
        if remote.contains(&*weight.name) {
            rewriter
                .initializers
                .iter_mut()
                .rev()
                .take(2)
                .for_each(|it| it.fields.metadata.push(tensors::remote_note()));
        }
        rewriter.tables.extend((!is_multiplied[number]).then(|| (number, names[0].clone())));
        rewriter.weights.push((weight.clone(), names));
    }

    views.walk(graph, &mut |graph, views| rewriter.graph(graph, views))?;
    let mut floats = Vec::new();
    for (number, (weight, _)) in weights.iter().enumerate() {
        if rewriter.read.contains(&*weight.name) {
            floats.extend(rewriter.floats(number)?);
        }
    }
    graph.node.splice(..0, rewriter.preamble.into_iter().chain(floats));
    graph.initializer.extend(rewriter.initializers);
    if model.opset_import.iter().all(|opset| opset.domain != MICROSOFT) {
        model.opset_import.push(proto::Opset { domain: MICROSOFT.into(), version: 1 });
    }
    Ok(())
}

#[derive(Default)]
struct Rewriter {
    /// Each weight, and the names that its parts have in the file.
    weights: Vec<(QuantizedWeight, [String; 2])>,
    /// The names of weights' codes in the shape of a table.
    tables: FxHashMap<usize, String>,
    /// What is added to the start of the main graph.
    preamble: Vec<proto::Node>,
    initializers: Vec<proto::Tensor>,
    /// The names that the rewritten graphs read.
    read: FxHashSet<String>,
    taken: FxHashSet<String>,
}

impl Rewriter {
    /// It goes backwards, so that a transpose is known to have lost all its readers when it is reached.
    fn graph(&mut self, graph: &mut proto::Graph, views: &Views) -> Result<()> {
        self.read.extend(graph.output.iter().map(|output| output.name.clone()));
        for node in std::mem::take(&mut graph.node).into_iter().rev() {
            let nodes = match views.reader(&node).filter(|it| it.usage.axis() == Some(self.weights[it.weight].0.axis)) {
                Some(reader) => self.replacement(node, reader)?,
                None if views.through(&node).is_some() && !self.read.contains(&node.output[0]) => continue,
                None => vec![node],
            };
            self.read.extend(nodes.iter().flat_map(|node| &node.input).cloned());
            graph.node.extend(nodes.into_iter().rev());
        }
        graph.node.reverse();
        Ok(())
    }

    /// What replaces a product or a look-up. The first node takes over its name, and all take its placement.
    fn replacement(&mut self, old: proto::Node, Reader { weight, usage, .. }: Reader) -> Result<Vec<proto::Node>> {
        let mut nodes = match usage {
            Use::LookUp(_) => self.look_up(weight, &old.input[1])?,
            _ => self.product(weight, &old.input[0], old.input.get(2).filter(|bias| !bias.is_empty()))?,
        };
        let annotations = old.attribute.iter().filter(|attribute| Annotations::include(&attribute.name));
        nodes.iter_mut().for_each(|node| node.attribute.extend(annotations.clone().cloned()));
        nodes[0].name = old.name;
        Ok(self.chain(nodes, &old.output[0]))
    }

    fn product(&self, number: usize, x: &str, bias: Option<&String>) -> Result<Vec<proto::Node>> {
        let (weight, [codes, scales]) = &self.weights[number];
        let attributes = widths(weight)
            .with("K", &weight.depth())
            .with("N", &weight.lines())
            .with("accuracy_level", &weight.quantization.allows_int8.then_some(INT8_ACCURACY));
        let product = node(MICROSOFT, "MatMulNBits", &[x, codes, scales], attributes);
        [product].into_iter().chain(bias.map(|bias| node("", "Add", &["", bias], Attributes::new()))).collect()
    }

    fn look_up(&mut self, number: usize, indices: &str) -> Result<Vec<proto::Node>> {
        let (table, (weight, [_, scales])) = (self.table(number)?, self.weights[number].clone());
        let attributes = widths(&weight).with("gather_axis", &0).with("quantize_axis", &1);
        let mut nodes = vec![node(MICROSOFT, "GatherBlockQuantized", &[&table, indices, &scales], attributes)?];
        // The padding of the last block is dropped. Unlike `Slice`, `Gather` has one form in all opsets.
        if !weight.depth().is_multiple_of(weight.quantization.block_size) {
            let columns = self.integers(&format!("{}.columns", weight.name), 0..weight.depth())?;
            nodes.push(node("", "Gather", &["", &columns], Attributes::new().with("axis", &-1))?);
        }
        Ok(nodes)
    }

    /// The nodes that give a weight as floats, under its own name.
    fn floats(&mut self, number: usize) -> Result<Vec<proto::Node>> {
        let weight = self.weights[number].0.clone();
        let rows = self.integers(&format!("{}.rows", weight.name), 0..weight.lines())?;
        let mut nodes = self.look_up(number, &rows)?;
        if weight.axis == 0 {
            nodes.push(node("", "Transpose", &[""], Attributes::new())?);
        }
        Ok(self.chain(nodes, &weight.name))
    }

    /// A weight's codes as a matrix. They are stored once, as a tied product wants them.
    fn table(&mut self, number: usize) -> Result<String> {
        if let Some(table) = self.tables.get(&number) {
            return Ok(table.clone());
        }
        let (weight, [codes, _]) = self.weights[number].clone();
        let shape = self.integers(&format!("{codes}.shape"), table_shape(&weight))?;
        let table = self.claim(&format!("{codes}.table"));
        let reshape = node("", "Reshape", &[&codes, &shape], Attributes::new())?;
        self.preamble.push(proto::Node { output: vec![table.clone()], ..reshape });
        Ok(self.tables.entry(number).or_insert(table).clone())
    }

    /// Makes each node's result the first input of the next, and the last one's `output`.
    fn chain(&mut self, mut nodes: Vec<proto::Node>, output: &str) -> Vec<proto::Node> {
        for next in 1..nodes.len() {
            let name = self.claim(&format!("{output}.{}", nodes[next - 1].op_type));
            (nodes[next - 1].output, nodes[next].input[0]) = (vec![name.clone()], name);
        }
        nodes.last_mut().into_iter().for_each(|last| last.output = vec![output.into()]);
        nodes
    }

    fn integers(&mut self, name: &str, values: impl IntoIterator<Item = usize>) -> Result<String> {
        let values = Vec::from_iter(values.into_iter().map(|value| value as i64));
        Ok(self.initializer(name, &TensorData::from_slice([values.len()], &values)?, Class::Constant))
    }

    fn initializer(&mut self, name: &str, data: &TensorData, class: Class) -> String {
        let name = self.claim(name);
        self.initializers.push_mut(tensors::encode(&name, data)).fields.metadata.push(class.note());
        name
    }

    /// A name that nothing else has, which is `wanted` if it can be.
    fn claim(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while !self.taken.insert(name.clone()) {
            name = format!("{wanted}_{}", self.taken.len());
        }
        name
    }
}

fn table_shape(weight: &QuantizedWeight) -> [usize; 2] {
    [weight.lines(), weight.infos()[0].shape()[1..].iter().product()]
}

fn widths(weight: &QuantizedWeight) -> Attributes {
    Attributes::new().with("bits", &weight.quantization.bits).with("block_size", &weight.quantization.block_size)
}

/// A node that has no output yet.
fn node(domain: &str, op: &str, inputs: &[&str], attributes: Attributes) -> Result<proto::Node> {
    Ok(proto::Node {
        input: inputs.iter().map(|&input| input.into()).collect(),
        op_type: op.into(),
        domain: domain.into(),
        attribute: attributes.iter().map(|(name, value)| attributes::encode(name, value)).collect::<Result<_>>()?,
        ..Default::default()
    })
}
