//! Writing a graph's nodes as messages.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use super::annotate::{NodeNames, annotate};
use super::save::MIN_EXTERNAL_BYTES;
use crate::ir::{Attributes, Control, Graph, Kind, Metadata, Node, OpCall, TensorId, Variable, VariableKind};
use crate::onnx::data_types::{code, first_opset};
use crate::onnx::proto::{self, AttributeKind};
use crate::onnx::tensors::Class;
use crate::onnx::{attributes, tensors};
use crate::trace::{OperatorIdentifier, Values, find_op};
use crate::types::{DataType, Result, TensorData, TensorInfo, bail, ensure};

/// The opset that is written, unless a type or an op needs a later one.
const OPSET: u32 = 21;

pub struct Writer<'a> {
    values: &'a Values,
    /// The graph that is being written, and the constants that it has.
    graph: proto::Graph,
    constants: FxHashMap<TensorData, String>,
    /// The constants that are initializers of the main graph, where they can go to external data.
    large_constants: FxHashMap<TensorData, String>,
    initializers: Vec<proto::Tensor>,
    taken: FxHashSet<String>,
    node_names: NodeNames,
    opsets: BTreeMap<&'static str, u32>,
    /// The domain, name and version of each op that is written as itself.
    custom_ops: BTreeSet<(&'static str, &'static str, u32)>,
}

/// The model whose main graph this is.
pub fn model(name: &str, graph: &Graph, values: &Values) -> Result<proto::Model> {
    let (main, opsets) = (proto::Graph { name: name.into(), ..Default::default() }, [("", OPSET)].into());
    let (constants, large_constants, initializers, taken, node_names, custom_ops) = Default::default();
    let mut writer =
        Writer { values, graph: main, constants, large_constants, initializers, taken, node_names, opsets, custom_ops };
    writer.main(graph)?;
    writer.check_versions()?;
    let first = graph.metadata.first().map(|it| Metadata::clone(it)).unwrap_or_default();
    let mut keys = FxHashSet::default();
    let properties = graph.metadata.iter().flat_map(|it| &it.properties).filter(|[key, _]| keys.insert(key));
    let opset =
        |(domain, version): (&&str, &u32)| proto::Opset { domain: (*domain).into(), version: (*version).into() };
    Ok(proto::Model {
        ir_version: match writer.opsets[""] {
            ..23 => 10,
            23 => 11,
            24 => 12,
            _ => 13,
        },
        producer_name: "popart".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        opset_import: writer.opsets.iter().map(opset).collect(),
        domain: first.domain,
        model_version: first.version,
        doc_string: first.description,
        metadata_props: properties.cloned().map(|[key, value]| proto::Property { key, value }).collect(),
        graph: Some(proto::Graph { initializer: writer.initializers, ..writer.graph }),
        functions: Vec::new(),
    })
}

impl Writer<'_> {
    fn main(&mut self, graph: &Graph) -> Result<()> {
        let mut names = vec![String::new(); graph.tensor_count()];
        for port in &graph.inputs {
            names[port.tensor.index()] = self.claim(&port.name);
            let input = self.declaration(&names[port.tensor.index()], graph.info(port.tensor));
            self.graph.input.push(input);
        }
        for (variable, tensor) in graph.variables() {
            names[tensor.index()] = self.variable(variable)?;
        }
        let outputs = outputs(graph);
        let mut labels = Vec::new();
        for (name, tensor) in &outputs {
            let own = &mut names[tensor.index()];
            let label = labels.push_mut(if own == name { name.clone() } else { self.claim(name) });
            if own.is_empty() {
                own.clone_from(label);
            }
        }
        for (own, label) in names.iter_mut().zip(graph.labels()).filter(|(own, _)| own.is_empty()) {
            *own = label.map(|label| self.claim(label)).unwrap_or_default();
        }
        self.nodes(graph, &mut names)?;
        for ((_, tensor), label) in outputs.iter().zip(labels) {
            self.output(&names[tensor.index()], label, graph.info(*tensor))?;
        }
        Ok(())
    }

    /// A variable is an initializer. State is an input too, so that the caller can carry it from run to run.
    fn variable(&mut self, variable: &Variable) -> Result<String> {
        ensure!(variable.init.home.is_none(), "'{}' lives in a remote buffer, which ONNX can't say", variable.name);
        let name = self.claim(&variable.name);
        let declaration = self.declaration(&name, &variable.info);
        let mut initializer = tensors::encode(&name, &self.values.variable(variable)?);
        match variable.kind {
            VariableKind::State => self.graph.input.push(declaration),
            _ => initializer.fields.metadata.push(Class::of(variable).note()),
        }
        self.initializers.push(initializer);
        Ok(name)
    }

    /// Writes a graph's nodes. A tensor that has no name yet is given one.
    fn nodes(&mut self, graph: &Graph, names: &mut [String]) -> Result<()> {
        let mut makers = vec![None; self.graph.node.len()];
        for node in &graph.nodes {
            let inputs: Vec<_> = node.inputs.iter().map(|input| names[input.index()].as_str()).collect();
            let outputs = self.translate(graph, node, &inputs).map_err(|error| error.at(&node.origin))?;
            for (tensor, made) in node.outputs.iter().zip(outputs) {
                self.need_opset(first_opset(graph.info(*tensor).data_type()));
                match &mut names[tensor.index()] {
                    unnamed if unnamed.is_empty() => *unnamed = made,
                    wanted if matches!(node.kind, Kind::Constant(_)) => self.alias(&made, wanted)?,
                    wanted => self.rename(&made, wanted),
                }
            }
            makers.resize(self.graph.node.len(), Some(node).filter(|node| !matches!(node.kind, Kind::Constant(_))));
        }
        annotate(graph, &makers, &mut self.graph.node, &mut self.node_names)
    }

    fn translate(&mut self, graph: &Graph, node: &Node, inputs: &[&str]) -> Result<Vec<String>> {
        match &node.kind {
            Kind::Variable(_) | Kind::Assign(_) => Ok(Vec::new()),
            Kind::Constant(data) => Ok(vec![self.constant(data)?]),
            Kind::Primitive(primitive) => {
                Ok(vec![self.primitive(primitive, inputs, &graph.infos(&node.inputs), graph.info(node.outputs[0]))?])
            }
            Kind::Op(call) => self.custom(call, inputs, node.outputs.len()),
            Kind::Control(Control::If([then, otherwise])) => {
                let (then, otherwise) = (self.branch(then, &inputs[1..])?, self.branch(otherwise, &inputs[1..])?);
                let branches = [("then_branch", then), ("else_branch", otherwise)];
                self.control("If", &inputs[..1], node.outputs.len(), branches)
            }
            Kind::Control(Control::Repeat(count, body)) => {
                let count = self.constant(&TensorData::from_slice([], &[*count as i64])?)?;
                self.repeat([&count, ""], body, inputs)
            }
            Kind::Control(Control::While(body)) => {
                let condition = self.shaped("Reshape", inputs[0], &[])?;
                self.repeat(["", &condition], body, inputs)
            }
            other => bail!("{other} has no ONNX form"),
        }
    }

    fn custom(&mut self, call: &OpCall, inputs: &[&str], outputs: usize) -> Result<Vec<String>> {
        self.custom_ops.insert((call.schema.domain, call.schema.name, call.schema.version));
        let opset = self.opsets.entry(call.schema.domain).or_default();
        *opset = call.schema.version.max(*opset);
        let inputs: Vec<_> = call.spread(inputs.iter().copied()).into_iter().map(Option::unwrap_or_default).collect();
        self.node(call.schema.domain, call.schema.name, &inputs, outputs, &call.attributes)
    }

    /// A file has one opset for each domain, which must lead back to the versions that were written.
    fn check_versions(&self) -> Result<()> {
        self.custom_ops.iter().try_for_each(|&(domain, name, version)| {
            let opset = self.opsets[domain];
            let found = find_op(&OperatorIdentifier::new(domain, name, opset))?.version;
            ensure!(
                found == version,
                "{domain}.{name}:{version} would load as version {found}, since another op needs opset {opset}"
            );
            Ok(())
        })
    }

    fn branch(&mut self, graph: &Graph, inputs: &[&str]) -> Result<proto::Graph> {
        self.subgraph(|writer| writer.body(graph, inputs))
    }

    /// A `Loop`, which has a count or a condition. The body reads what doesn't change from the graph around it.
    fn repeat(&mut self, limits: [&str; 2], graph: &Graph, inputs: &[&str]) -> Result<Vec<String>> {
        let (carried, fixed) = inputs.split_at(graph.outputs.len());
        let [iteration, condition] = [DataType::I64, DataType::Bool].map(|data_type| TensorInfo::new(data_type, []));
        let body = self.subgraph(|writer| {
            let mut formals = Vec::new();
            for info in [&iteration, &condition].into_iter().chain(&graph.port_infos(&graph.outputs)) {
                let name = formals.push_mut(writer.claim(""));
                let input = writer.declaration(name, info);
                writer.graph.input.push(input);
            }
            let inputs: Vec<_> = formals[2..].iter().map(String::as_str).chain(fixed.iter().copied()).collect();
            writer.body(graph, &inputs)?;
            let goes_on = if limits[1].is_empty() { formals[1].clone() } else { writer.graph.output[0].name.clone() };
            let goes_on = writer.shaped("Reshape", &goes_on, &[])?;
            let output = writer.declaration(&goes_on, &condition);
            writer.graph.output.insert(0, output);
            Ok(())
        })?;
        self.control("Loop", &[&limits, carried].concat(), carried.len(), [("body", body)])
    }

    fn subgraph(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) -> Result<proto::Graph> {
        let inner = proto::Graph { name: self.claim("body"), ..Default::default() };
        let (outer, constants) = (std::mem::replace(&mut self.graph, inner), std::mem::take(&mut self.constants));
        write(self)?;
        self.constants = constants;
        Ok(std::mem::replace(&mut self.graph, outer))
    }

    fn body(&mut self, graph: &Graph, inputs: &[&str]) -> Result<()> {
        let mut names = vec![String::new(); graph.tensor_count()];
        graph.inputs.iter().zip(inputs).for_each(|(port, &name)| names[port.tensor.index()] = name.into());
        self.nodes(graph, &mut names)?;
        graph.outputs.iter().try_for_each(|port| {
            let label = self.claim("");
            self.output(&names[port.tensor.index()], label, graph.info(port.tensor))
        })
    }

    fn control<const N: usize>(
        &mut self,
        op: &str,
        inputs: &[&str],
        outputs: usize,
        graphs: [(&str, proto::Graph); N],
    ) -> Result<Vec<String>> {
        let outputs = self.node("", op, inputs, outputs, &Attributes::new())?;
        let attribute = |(name, graph): (&str, proto::Graph)| proto::Attribute {
            name: name.into(),
            kind: AttributeKind::Graph.into(),
            graph: Some(graph.encode_to_vec().into()),
            ..Default::default()
        };
        self.last_node().attribute.extend(graphs.map(attribute));
        Ok(outputs)
    }

    fn output(&mut self, source: &str, label: String, info: &TensorInfo) -> Result<()> {
        let output = self.declaration(&label, info);
        self.graph.output.push(output);
        if source == label { Ok(()) } else { self.alias(source, &label) }
    }

    fn alias(&mut self, source: &str, name: &str) -> Result<()> {
        self.op("Identity", &[source], Attributes::new()).map(|made| self.rename(&made, name))
    }

    /// Renames an output of the last node.
    fn rename(&mut self, made: &str, name: &str) {
        self.last_node().output.iter_mut().filter(|output| *output == made).for_each(|output| *output = name.into());
    }

    fn last_node(&mut self) -> &mut proto::Node {
        self.graph.node.last_mut().expect("a node was just written")
    }

    /// Writes a node, and gives the names of its outputs.
    pub fn node(
        &mut self,
        domain: &str,
        op: &str,
        inputs: &[&str],
        outputs: usize,
        attributes: &Attributes,
    ) -> Result<Vec<String>> {
        let output: Vec<_> = (0..outputs).map(|_| self.claim("")).collect();
        self.graph.node.push(proto::Node {
            input: inputs.iter().map(|&input| input.into()).collect(),
            output: output.clone(),
            op_type: op.into(),
            domain: domain.into(),
            attribute: attributes.iter().map(|(name, value)| attributes::encode(name, value)).collect::<Result<_>>()?,
            ..Default::default()
        });
        Ok(output)
    }

    /// Writes a standard op that has one output.
    pub fn op(&mut self, op: &str, inputs: &[&str], attributes: Attributes) -> Result<String> {
        Ok(self.node("", op, inputs, 1, &attributes)?.swap_remove(0))
    }

    /// A small constant is a node, which no tool takes for a weight.
    pub fn constant(&mut self, data: &TensorData) -> Result<String> {
        if let Some(name) = self.constants.get(data).or_else(|| self.large_constants.get(data)) {
            return Ok(name.clone());
        }
        if data.bytes().len() < MIN_EXTERNAL_BYTES {
            let name = self.op("Constant", &[], Attributes::new().with("value", data))?;
            return Ok(self.constants.entry(data.clone()).or_insert(name).clone());
        }
        let name = self.claim("");
        self.initializers.push_mut(tensors::encode(&name, data)).fields.metadata.push(Class::Constant.note());
        Ok(self.large_constants.entry(data.clone()).or_insert(name).clone())
    }

    pub fn need_opset(&mut self, version: u32) {
        self.opsets.entry("").and_modify(|opset| *opset = version.max(*opset));
    }

    fn declaration(&mut self, name: &str, info: &TensorInfo) -> proto::ValueInfo {
        self.need_opset(first_opset(info.data_type()));
        let dimension = |&length: &usize| proto::Dimension { value: Some(length as i64), ..Default::default() };
        let shape = proto::Shape { dim: info.shape().iter().map(dimension).collect() };
        let tensor = proto::TensorType { elem_type: code(info.data_type()), shape: Some(shape) };
        proto::ValueInfo { name: name.into(), kind: Some(proto::Type { tensor: Some(tensor), ..Default::default() }) }
    }

    /// A name that nothing else has, which is `wanted` if it can be.
    fn claim(&mut self, wanted: &str) -> String {
        let mut name = String::from(wanted);
        while name.is_empty() || !self.taken.insert(name.clone()) {
            name = format!("{name}_{}", self.taken.len());
        }
        name
    }
}

/// The graph's outputs, and then the next value of each variable that it assigns.
fn outputs(graph: &Graph) -> Vec<(String, TensorId)> {
    let next = |node: &Node| match &node.kind {
        Kind::Assign(it) if it.kind != VariableKind::Random => Some((format!("{}.next", it.name), node.inputs[0])),
        _ => None,
    };
    let assigned: BTreeMap<_, _> = graph.nodes.iter().filter_map(next).collect();
    graph.outputs.iter().map(|port| (port.name.to_string(), port.tensor)).chain(assigned).collect()
}
