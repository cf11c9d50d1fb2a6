//! Writing a graph's nodes as messages.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use super::annotate::{NodeNames, annotate};
use super::open::{Blanks, Design, Dimension, Formula, Template, fill_value};
use super::save::MIN_EXTERNAL_BYTES;
use super::standard;
use crate::ir::{Attributes, Control, Graph, Kind, Metadata, Node, OpCall, Port, TensorId, Variable, VariableKind};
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
    pub dimensions: &'a [Dimension],
    /// The names of the model's inputs.
    pub inputs: Vec<String>,
    pub scope: Scope,
    /// How many nodes and outputs read each name.
    reads: FxHashMap<String, usize>,
    /// The constants that are initializers of the main graph, where they can go to external data.
    large_constants: FxHashMap<TensorData, String>,
    initializers: Vec<proto::Tensor>,
    taken: FxHashSet<String>,
    node_names: NodeNames,
    opsets: BTreeMap<&'static str, u32>,
    /// The domain, name and version of each op that is written as itself.
    custom_ops: BTreeSet<(&'static str, &'static str, u32)>,
}

/// The graph that is being written, and what it has computed already.
#[derive(Default)]
pub struct Scope {
    graph: proto::Graph,
    constants: FxHashMap<TensorData, String>,
    pub formulas: FxHashMap<(Vec<Formula>, DataType), String>,
}

/// A node that is being written.
pub struct Site<'a> {
    pub graph: &'a Graph,
    pub template: &'a Template,
    /// For each tensor of the graph, its name so far, and how many nodes and outputs read it.
    pub names: &'a [String],
    pub readers: &'a [usize],
    pub node: &'a Node,
    blanks: &'a Blanks,
}

impl Site<'_> {
    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        (0..self.node.inputs.len()).map(|at| self.input(at))
    }

    pub fn input(&self, at: usize) -> &str {
        &self.names[self.node.inputs[at].index()]
    }

    /// An input's type, and its shape at one size. An axis of length 1 is that at every size.
    pub fn operand(&self, at: usize) -> &TensorInfo {
        self.graph.info(self.node.inputs[at])
    }

    /// The same of the first output.
    pub fn result(&self) -> &TensorInfo {
        self.graph.info(self.node.outputs[0])
    }

    /// An input's shape at any size.
    pub fn lengths(&self, at: usize) -> Vec<Formula> {
        self.template.lengths(self.node.inputs[at])
    }

    pub fn sizes(&self) -> &[Formula] {
        &self.blanks.sizes
    }
}

/// The model whose main graph this is.
pub fn model(name: &str, design: &Design, dimensions: &[Dimension], values: &Values) -> Result<proto::Model> {
    let (graph, opsets) = (&design.graph, [("", OPSET)].into());
    let (inputs, scope, reads, large_constants, initializers, taken, node_names, custom_ops) = Default::default();
    let mut writer = Writer {
        values,
        dimensions,
        inputs,
        scope,
        reads,
        large_constants,
        initializers,
        taken,
        node_names,
        opsets,
        custom_ops,
    };
    writer.main(design)?;
    writer.check_versions()?;
    let first = graph.metadata.first().map(|it| Metadata::clone(it)).unwrap_or_default();
    let mut keys = FxHashSet::default();
    let properties = graph.metadata.iter().flat_map(|it| &it.properties).filter(|[key, _]| keys.insert(key));
    let opset =
        |(domain, version): (&&str, &u32)| proto::Opset { domain: (*domain).into(), version: (*version).into() };
    let model = proto::Model {
        ir_version: match writer.opsets[""] {
            ..23 => 10,
            23 => 11,
            24 => 12,
            _ => 13,
        },
        opset_import: writer.opsets.iter().map(opset).collect(),
        domain: first.domain,
        model_version: first.version,
        doc_string: first.description,
        metadata_props: properties.cloned().map(|[key, value]| proto::Property { key, value }).collect(),
        graph: Some(proto::Graph { name: name.into(), initializer: writer.initializers, ..writer.scope.graph }),
        ..Default::default()
    };
    Ok(model.by_popart())
}

impl Writer<'_> {
    fn main(&mut self, Design { graph, template, limits, .. }: &Design) -> Result<()> {
        let mut names = vec![String::new(); graph.tensor_count()];
        for (input, port) in graph.inputs.iter().enumerate() {
            // Dimensions that are always equal keep their own names.
            let mut lengths = template.declared(port.tensor);
            for (number, dimension) in self.dimensions.iter().enumerate() {
                for &(_, axis) in dimension.axes.iter().filter(|(other, _)| *other == input) {
                    lengths[axis] = lengths[axis].fixed().map_or(Formula::Dimension(number), Formula::Integer);
                }
            }
            let name = self.claim(&port.name);
            let declaration = self.declaration(&name, graph.info(port.tensor).data_type(), &lengths);
            self.scope.graph.input.push(declaration);
            self.inputs.push(name.clone());
            names[port.tensor.index()] = name;
        }
        for (variable, tensor) in graph.variables() {
            names[tensor.index()] = self.variable(variable, &template.declared(tensor))?;
        }
        let outputs = outputs(graph);
        let mut labels = Vec::new();
        for (name, tensor) in &outputs {
            let (own, is_limited) = (&mut names[tensor.index()], labels.is_empty() && !limits.is_empty());
            let is_input =
                graph.producer(*tensor).is_none() || template.declared(*tensor).iter().all(|it| it.fixed().is_some());
            let label =
                labels.push_mut(if own == name && is_input && !is_limited { name.clone() } else { self.claim(name) });
            if own.is_empty() && !is_limited {
                own.clone_from(label);
            }
        }
        for (own, label) in names.iter_mut().zip(graph.labels()).filter(|(own, _)| own.is_empty()) {
            *own = label.map(|label| self.claim(label)).unwrap_or_default();
        }
        self.nodes(graph, template, &mut names)?;
        for (at, ((_, tensor), label)) in outputs.iter().zip(labels).enumerate() {
            let mut source = names[tensor.index()].clone();
            if at == 0 && !limits.is_empty() {
                source = self.limited(&source, limits)?;
            }
            self.output(&source, label, graph.info(*tensor).data_type(), &template.declared(*tensor))?;
        }
        self.drop_unread_nodes();
        Ok(())
    }

    /// A variable is an initializer. State is an input too, so that the caller can carry it from run to run.
    fn variable(&mut self, variable: &Variable, lengths: &[Formula]) -> Result<String> {
        ensure!(variable.init.home.is_none(), "'{}' lives in a remote buffer, which ONNX can't say", variable.name);
        let name = self.claim(&variable.name);
        let declaration = self.declaration(&name, variable.info.data_type(), lengths);
        // Along an open axis it has one element, which is broadcast.
        let least = variable.info.with_shape(Vec::from_iter(lengths.iter().map(|it| it.fixed().unwrap_or(1) as usize)));
        let data = match least == variable.info {
            true => self.values.variable(variable)?,
            false => TensorData::from_bytes(least.clone(), &fill_value(variable)?.bytes().repeat(least.elements()))?,
        };
        let mut initializer = tensors::encode(&name, &data);
        initializer.fields.metadata.extend(tensors::notes(variable));
        if variable.kind == VariableKind::State {
            self.scope.graph.input.push(declaration);
        }
        self.initializers.push(initializer);
        Ok(name)
    }

    /// Writes a graph's nodes. A tensor that has no name yet is given one.
    fn nodes(&mut self, graph: &Graph, template: &Template, names: &mut [String]) -> Result<()> {
        let (mut makers, mut readers) = (vec![None; self.scope.graph.node.len()], vec![0; graph.tensor_count()]);
        let reads =
            graph.nodes.iter().flat_map(|node| &node.inputs).chain(graph.outputs.iter().map(|port| &port.tensor));
        reads.for_each(|tensor| readers[tensor.index()] += 1);
        for (node, blanks) in graph.nodes.iter().zip(&template.nodes) {
            let site = Site { graph, template, names, readers: &readers, node, blanks };
            let outputs = self.translate(&site).map_err(|error| error.at(&node.origin))?;
            for (tensor, made) in node.outputs.iter().zip(outputs) {
                self.need_opset(first_opset(graph.info(*tensor).data_type()));
                match &mut names[tensor.index()] {
                    own if own.is_empty() || matches!(node.kind, Kind::Variable(_)) => *own = made,
                    wanted => self.rename(&made, wanted)?,
                }
            }
            makers
                .resize(self.scope.graph.node.len(), Some(node).filter(|node| !matches!(node.kind, Kind::Constant(_))));
        }
        annotate(graph, &makers, &mut self.scope.graph.node, &mut self.node_names)
    }

    fn translate(&mut self, site: &Site<'_>) -> Result<Vec<String>> {
        let (node, inputs) = (site.node, &Vec::from_iter(site.inputs())[..]);
        let result = match &node.kind {
            Kind::Variable(_) if site.sizes().iter().any(|size| size.fixed().is_none()) => {
                self.shaped("Expand", &site.names[node.outputs[0].index()], site, site.sizes())
            }
            Kind::Variable(_) | Kind::Assign(_) => return Ok(Vec::new()),
            Kind::Constant(_) if let Some(table) = &site.blanks.table => self.table(table, site),
            Kind::Constant(data) => self.constant(data),
            Kind::Primitive(primitive) => self.primitive(primitive, site),
            Kind::Op(call) => {
                return match standard::form(call, &site.graph.infos(&node.inputs)) {
                    Some(form) => self.standard(form, call, site),
                    None => self.custom(call, inputs, node.outputs.len()),
                };
            }
            Kind::Control(Control::If(branches)) => {
                let [then, otherwise] = [0, 1].map(|at| {
                    self.subgraph(|writer| writer.body(&branches[at], &site.blanks.subgraphs[at], &inputs[1..]))
                });
                let branches = [("then_branch", then?), ("else_branch", otherwise?)];
                return self.control("If", &inputs[..1], node.outputs.len(), branches);
            }
            Kind::Control(Control::Repeat(_, body)) => {
                let count = self.integer(site, &site.sizes()[0])?;
                return self.repeat([&count, ""], body, &site.blanks.subgraphs[0], inputs);
            }
            Kind::Control(Control::While(body)) => {
                let condition = self.reshape(inputs[0], &[])?;
                return self.repeat(["", &condition], body, &site.blanks.subgraphs[0], inputs);
            }
            other => bail!("{other} has no ONNX form"),
        };
        Ok(vec![result?])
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

    /// A `Loop`, which has a count or a condition. The body reads what doesn't change from the graph around it.
    fn repeat(
        &mut self,
        limits: [&str; 2],
        graph: &Graph,
        template: &Template,
        inputs: &[&str],
    ) -> Result<Vec<String>> {
        let (carried, fixed) = inputs.split_at(graph.outputs.len());
        let body = self.subgraph(|writer| {
            let state =
                graph.outputs.iter().map(|port| (graph.info(port.tensor).data_type(), template.declared(port.tensor)));
            let mut formals = Vec::new();
            for (data_type, lengths) in
                [(DataType::I64, Vec::new()), (DataType::Bool, Vec::new())].into_iter().chain(state)
            {
                let name = formals.push_mut(writer.claim(""));
                let input = writer.declaration(name, data_type, &lengths);
                writer.scope.graph.input.push(input);
            }
            let inputs: Vec<_> = formals[2..].iter().map(String::as_str).chain(fixed.iter().copied()).collect();
            writer.body(graph, template, &inputs)?;
            let goes_on = if limits[1].is_empty() { &formals[1] } else { &writer.scope.graph.output[0].name }.clone();
            let goes_on = writer.reshape(&goes_on, &[])?;
            writer.output(&goes_on, goes_on.clone(), DataType::Bool, &[])?;
            writer.scope.graph.output.rotate_right(1);
            Ok(())
        })?;
        self.control("Loop", &[&limits, carried].concat(), carried.len(), [("body", body)])
    }

    fn subgraph(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) -> Result<proto::Graph> {
        let outer = std::mem::take(&mut self.scope);
        self.scope.graph.name = self.claim("body");
        write(self)?;
        self.drop_unread_nodes();
        Ok(std::mem::replace(&mut self.scope, outer).graph)
    }

    fn body(&mut self, graph: &Graph, template: &Template, inputs: &[&str]) -> Result<()> {
        let mut names = vec![String::new(); graph.tensor_count()];
        graph.inputs.iter().zip(inputs).for_each(|(port, &name)| names[port.tensor.index()] = name.into());
        self.nodes(graph, template, &mut names)?;
        graph.outputs.iter().try_for_each(|&Port { tensor, .. }| {
            let label = self.claim("");
            self.output(&names[tensor.index()], label, graph.info(tensor).data_type(), &template.declared(tensor))
        })
    }

    /// Such are the product that went into a `Gemm`, and what would give a result that nobody wants.
    fn drop_unread_nodes(&mut self) {
        let (nodes, reads) = (&mut self.scope.graph.node, &mut self.reads);
        nodes.reverse();
        nodes.retain(|node| {
            let may_have_effect = !node.domain.is_empty() || node.attribute.iter().any(|it| it.graph.is_some());
            let stays =
                may_have_effect || node.output.iter().any(|name| reads.get(name).is_some_and(|count| *count > 0));
            node.input.iter().filter(|_| !stays).for_each(|name| _ = reads.get_mut(name).map(|count| *count -= 1));
            stays
        });
        nodes.reverse();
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

    fn output(&mut self, source: &str, label: String, data_type: DataType, lengths: &[Formula]) -> Result<()> {
        let output = self.declaration(&label, data_type, lengths);
        self.scope.graph.output.push(output);
        *self.reads.entry(label.clone()).or_default() += 1;
        if source == label { Ok(()) } else { self.alias(source, &label) }
    }

    fn alias(&mut self, source: &str, name: &str) -> Result<()> {
        self.op("Identity", &[source], Attributes::new())?;
        self.last_node().output[0] = name.into();
        Ok(())
    }

    /// Gives another name to what has just been written. A constant may be read again, and keeps its own too.
    fn rename(&mut self, made: &str, name: &str) -> Result<()> {
        let maker = self.scope.graph.node.iter_mut().rev().find(|node| node.output.iter().any(|output| output == made));
        match maker.filter(|node| node.op_type != "Constant") {
            Some(node) => node.output.iter_mut().filter(|output| *output == made).for_each(|it| *it = name.into()),
            None => self.alias(made, name)?,
        }
        Ok(())
    }

    pub fn name_last_node(&mut self, name: &str) {
        self.last_node().name = self.node_names.claim(name);
    }

    fn last_node(&mut self) -> &mut proto::Node {
        self.scope.graph.node.last_mut().expect("a node was just written")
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
        let inputs = &inputs[..inputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1)];
        inputs.iter().for_each(|&name| *self.reads.entry(name.into()).or_default() += 1);
        self.scope.graph.node.push(proto::Node {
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
        if let Some(name) = self.scope.constants.get(data).or_else(|| self.large_constants.get(data)) {
            return Ok(name.clone());
        }
        if data.bytes().len() < MIN_EXTERNAL_BYTES {
            let name = self.op("Constant", &[], Attributes::new().with("value", data))?;
            return Ok(self.scope.constants.entry(data.clone()).or_insert(name).clone());
        }
        let name = self.claim("");
        self.initializers.push_mut(tensors::encode(&name, data)).fields.metadata.push(Class::Constant.note());
        Ok(self.large_constants.entry(data.clone()).or_insert(name).clone())
    }

    pub fn need_opset(&mut self, version: u32) {
        self.opsets.entry("").and_modify(|opset| *opset = version.max(*opset));
    }

    fn declaration(&mut self, name: &str, data_type: DataType, lengths: &[Formula]) -> proto::ValueInfo {
        self.need_opset(first_opset(data_type));
        let dimension = |length: &Formula| proto::Dimension {
            value: length.fixed(),
            param: if let Formula::Dimension(number) = length {
                self.dimensions[*number].name.clone()
            } else {
                String::new()
            },
        };
        let shape = proto::Shape { dim: lengths.iter().map(dimension).collect() };
        let tensor = proto::TensorType { elem_type: code(data_type), shape: Some(shape) };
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
