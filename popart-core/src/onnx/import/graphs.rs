//! The recursive walk over a file's graphs, their nodes, and the subgraphs and functions that those hold.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::dataflow::Dataflow;
use super::labels::Labels;
use super::layers::layers;
use super::liveness::{Imported, runnable};
use super::nodes::{Meaning, domain, missing, origin, prepare, prepare_registered, resolve, with_output_type};
use super::problems::Problems;
use super::scope::{Resolved, Scope};
use super::specs::spec;
use super::weights::Initializer;
use crate::ir::{Attribute, AttributeValue, Attributes, Schema};
use crate::onnx::annotations::Annotations;
use crate::onnx::body::{Body, Handler, Instruction, Node, Slot};
use crate::onnx::data_types::{Code, STRING, from_code};
use crate::onnx::folding::Foldable;
use crate::onnx::operators::ml::ML;
use crate::onnx::operators::table::{Fields, Operator, Role};
use crate::onnx::values::Value;
use crate::onnx::{attributes, operators, proto, tensors, toposort};
use crate::ops::basis::converted;
use crate::trace::{MAX_DEPTH, OperatorIdentifier, TensorSpec, find_op};
use crate::types::{Error, Origin, Precision, Result, bail, ensure};

/// The most nodes that inlining functions may make.
const MAX_INLINED: usize = 1_000_000;

/// The domain, name and overload of a function.
pub type FunctionKey<'a> = (&'a str, &'a str, &'a str);

/// What is wrong with an initializer, which matters only if it is read.
pub enum Unusable {
    Unsupported { name: String, problem: Error },
    Broken(Error),
}

/// What is gathered from all the graphs of a file.
#[derive(Default)]
pub struct Importer<'a> {
    pub folder: Option<&'a Path>,
    pub functions: FxHashMap<FunctionKey<'a>, &'a proto::Function>,
    /// For each slot, what it is to the nodes that read it, if any do.
    pub roles: Vec<Option<Role>>,
    pub initializers: Vec<Initializer>,
    pub unusable: FxHashMap<Slot, Unusable>,
    pub labels: Labels,
    pub dataflow: Dataflow,
    pub data_files: BTreeSet<PathBuf>,
    /// The highest IPU that a node is placed on.
    pub last_ipu: u16,
    pub problems: Problems,
    pub op_counts: BTreeMap<String, usize>,
    pub custom_ops: FxHashMap<OperatorIdentifier, Result<&'static Schema>>,
    /// A number for each distinct function that a foldable node computes.
    foldables: FxHashMap<(*const Operator, Attributes, Vec<bool>), usize>,
    /// The functions that are being inlined, and how many nodes inlining has made.
    calls: Vec<&'a proto::Function>,
    inlined: usize,
    /// Every read of a slot by the nodes that are being imported, their subgraphs included.
    reads: Vec<Slot>,
    /// The layer of the node that is being imported, which its subgraphs and its function are in too.
    layer: Option<Arc<str>>,
}

impl<'a> Importer<'a> {
    /// Imports a graph, and leaves its names in `scope`.
    pub fn graph<'s>(&mut self, graph: &'s proto::Graph, scope: &mut Scope<'s>) -> Result<Body> {
        let inputs = graph.input.iter().map(|input| self.define(&input.name, scope)).collect::<Result<Vec<_>>>()?;
        let mut defaults: FxHashMap<_, _> = graph.input.iter().map(|input| &input.name).zip(&inputs).collect();
        let dense = graph.initializer.iter().map(|tensor| (tensor, None));
        for (tensor, sparse) in dense.chain(graph.sparse_initializer.iter().map(|it| (&it.values, Some(it)))) {
            let name = &tensor.fields.name;
            let slot = defaults.remove(name).map_or_else(|| self.define(name, scope), |slot| Ok(*slot))?;
            let data = match (from_code(tensor.fields.data_type.into()), sparse) {
                (_, None) if tensor.fields.data_type == STRING => {
                    self.labels.store(slot, &tensor.fields).map(Into::into)
                }
                (Err(problem), _) => {
                    self.unusable.insert(slot, Unusable::Unsupported { name: name.clone(), problem });
                    continue;
                }
                (_, Some(sparse)) => tensors::decode_sparse(sparse, self.folder).map(Into::into),
                (_, None) => tensors::at_rest(tensor, self.folder),
            };
            self.note_data_file(tensor);
            let class = tensors::Class::noted(tensor);
            let is_remote = tensor.fields.metadata.contains(&tensors::remote_note());
            match data {
                Ok(data) => self
                    .initializers
                    .push(Initializer { is_remote, ..Initializer::new(slot, name.clone(), data, class, false) }),
                Err(error) => {
                    _ = self
                        .unusable
                        .insert(slot, Unusable::Broken(error.context(format_args!("initializer '{name}'"))))
                }
            }
        }
        let weights = graph.initializer.iter().map(|tensor| tensor.fields.name.as_str()).collect();
        let body = self.body(&graph.node, &weights, graph.output.iter().map(|output| output.name.as_str()), scope)?;
        let defaults = graph.input.iter().rev().take_while(|input| !defaults.contains_key(&input.name)).count();
        Ok(Body { inputs, defaults, ..body })
    }

    /// Imports the graph of an attribute.
    fn subgraph(&mut self, encoded: &prost::bytes::Bytes, outer: &Scope<'_>, depth: usize) -> Result<Arc<Body>> {
        let mut graph: proto::Graph = crate::onnx::file::decode(encoded.clone(), "a graph")?;
        graph.drop_repeated_initializers();
        let body = self.graph(&graph, &mut Scope { depth, ..outer.inner() })?;
        let declared = |values: &[proto::ValueInfo]| {
            let unknown = |_| TensorSpec::new("", None, None, false);
            values.iter().map(|value| spec(value, None).unwrap_or_else(unknown)).collect()
        };
        let (declared_inputs, declared_outputs) = (declared(&graph.input), declared(&graph.output));
        Ok(Arc::new(Body { declared_inputs, declared_outputs, ..body }))
    }

    fn note_data_file(&mut self, tensor: &proto::Tensor) {
        self.data_files.extend(self.folder.zip(tensors::location(tensor)).map(|(folder, name)| folder.join(name)));
    }

    /// Imports the nodes of a graph or a function, whose inputs are in `scope` already.
    fn body<'s>(
        &mut self,
        nodes: &'s [proto::Node],
        weights: &FxHashSet<&str>,
        outputs: impl Iterator<Item = &'s str>,
        scope: &mut Scope<'s>,
    ) -> Result<Body> {
        ensure!(scope.depth <= MAX_DEPTH, "subgraphs and functions are nested more than {MAX_DEPTH} deep");
        self.inlined += if self.calls.is_empty() { 0 } else { nodes.len() };
        ensure!(self.inlined <= MAX_INLINED, "the file's functions expand to more than {MAX_INLINED} nodes");
        // Nodes may be listed in any order, so all their outputs are defined before any is read.
        let (first, mut producers) = (self.roles.len(), Vec::new());
        for (position, node) in nodes.iter().enumerate() {
            for name in node.output.iter().filter(|name| !name.is_empty()) {
                self.define(name, scope)?;
                producers.push(position);
            }
        }
        let producer = |slot: &Slot| producers.get(slot.checked_sub(first)?).copied();
        let (mut imported, mut needs, outer) = (Vec::new(), Vec::new(), self.layer.take());
        for (node, layer) in nodes.iter().zip(layers(nodes, weights)) {
            self.layer = outer.clone().or(layer);
            // A node also depends on whatever its subgraphs read from this graph.
            let (start, earlier) = (self.reads.len(), std::mem::take(&mut self.problems));
            let instruction = self.node(node, scope).map_err(|error| error.at(&origin(node, "")))?;
            let problems = std::mem::replace(&mut self.problems, earlier);
            imported.push(Imported { instruction, problems, is_needed: node.output.iter().all(String::is_empty) });
            needs.push(self.reads[start..].iter().filter_map(producer).collect());
        }
        self.layer = outer;
        let order = toposort::sort(&needs)
            .map_err(|position| Error::new("the graph has a cycle through it").at(&origin(&nodes[position], "")))?;
        let output = |name| match self.read(name, Role::Weight, scope)? {
            Some(slot) => Ok(slot),
            None => bail!("the output '{name}' has no value"),
        };
        let outputs: Vec<_> = outputs.map(output).collect::<Result<_>>()?;
        if scope.depth > 0 && outputs.iter().any(|&slot| self.labels.of(slot).is_some()) {
            self.problems.add("only the main graph can give a string or a map", "a subgraph or a function");
        }
        outputs.iter().filter_map(producer).for_each(|position| imported[position].is_needed = true);
        let (instructions, problems) = runnable(imported, &needs, &order);
        self.problems.extend(problems);
        Ok(Body { instructions, outputs, ..Body::default() })
    }

    /// The slot of a node's input, unless that is left out.
    fn read(&mut self, name: &str, role: Role, scope: &Scope<'_>) -> Result<Option<Slot>> {
        let slot = if name.is_empty() { None } else { scope.find(name)? };
        if let Some(slot) = slot {
            self.roles[slot] = self.roles[slot].max(Some(role));
            self.reads.push(slot);
            match self.unusable.get(&slot) {
                Some(Unusable::Unsupported { name, problem }) => {
                    self.problems.add(problem, format_args!("initializer '{name}'"))
                }
                Some(Unusable::Broken(error)) => return Err(error.clone()),
                None => {}
            }
        }
        Ok(slot)
    }

    fn define<'s>(&mut self, name: &'s str, scope: &mut Scope<'s>) -> Result<Slot> {
        ensure!(!name.is_empty(), "an input or an initializer has no name");
        self.roles.push(None);
        scope.define(name, Some(self.roles.len() - 1)).map(|()| self.roles.len() - 1)
    }

    /// Imports a node. There is no instruction for an unsupported one, which is added to the problems, or for a
    /// `Constant` of floats, which becomes an initializer.
    fn node(&mut self, node: &proto::Node, scope: &Scope<'_>) -> Result<Option<Instruction>> {
        let (domain, mut name) = (domain(&node.domain), node.op_type.as_str());
        let label = if domain == "ai.onnx" { name.into() } else { format!("{domain}.{name}") };
        let mut attributes = resolve(node, scope)?;
        if self.is_cast_of_text_to_text(node, scope) {
            (name, attributes) = ("Identity", Vec::new());
        }
        let Annotations { mut marks, output_type, is_implicit_cast } = self.annotations(&mut attributes, node);
        let (mut roles, mut op, mut graphs, mut fields) = (Vec::new(), "", Vec::new(), Fields::default());
        let mut pure = None;
        let function = self.functions.get(&(domain, name, node.overload.as_str())).copied();
        let action = match function {
            Some(function) => {
                let body = graphs.push_mut(self.inline(function, node, &attributes, scope)?).clone();
                Ok(Box::new(move |node: Node<'_>| Ok(node.run_values(&body, Vec::new()))) as Handler)
            }
            None => {
                *self.op_counts.entry(label.clone()).or_default() += 1;
                fields = self.fields(&attributes, domain, scope)?;
                graphs.extend(fields.graphs.iter().map(|(_, graph)| graph.clone()));
                let action = self.meaning(domain, name, scope).map(|meaning| match meaning {
                    Meaning::Table(operator, opset) => {
                        roles.extend(operator.inputs.iter().filter(|it| it.count.1 > 0).map(|it| it.role));
                        (op, marks.precision) = (operator.name, Some(Precision::Excess));
                        let is_plain = graphs.is_empty() && output_type.is_none() && !is_implicit_cast;
                        pure = (is_plain && matches!(domain, "ai.onnx" | "com.microsoft" | ML)).then_some(operator);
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
        let origin = Origin { layer: self.layer.clone(), ..origin(node, op) };
        roles.resize(node.input.len(), Role::Weight);
        let is_setting: Vec<_> = roles.iter().map(|role| *role == Role::Setting).collect();
        let inputs = node.input.iter().zip(&roles).map(|(name, role)| self.read(name, *role, scope));
        let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
        let outputs: Vec<_> =
            node.output.iter().map(|name| scope.names.get(name.as_str()).copied().flatten()).collect();
        let report = |problems: Vec<Error>| problems.iter().for_each(|it| self.problems.add(it, &origin.source));
        let Ok(mut action) = action.map_err(report) else { return Ok(None) };
        // A function's body reads its inputs itself.
        let (read, first) = (if function.is_some() { &[] } else { &inputs[..] }, outputs.first().copied().flatten());
        match self.labels.follow((op, &fields.values), read, first) {
            Err(error) => self.problems.add(error.context(&label), &origin.source),
            Ok(true) if first.is_some_and(|slot| self.roles[slot].is_some()) => {
                self.problems
                    .add("it gives a string or a map, and is listed after a node that reads that", &origin.source);
            }
            Ok(_) => {}
        }
        if let (true, "Cast", Some(Ok(Code(to)))) =
            (is_implicit_cast, op, fields.values.get("to").map(Code::from_attribute))
        {
            action = Box::new(move |node| Ok(node.flatten().map(|x| Value::Tensor(converted(x, to))).collect()));
        }
        if let Some(data_type) = output_type {
            action = with_output_type(action, data_type);
        }
        match function {
            Some(_) => self.dataflow.add_call(&graphs[0], &outputs),
            None => {
                let inputs = inputs.iter().copied().zip(roles);
                self.dataflow.add_node((domain, op), &fields.values, inputs, &outputs, &graphs);
            }
        }
        // Some exporters keep weights in `Constant` nodes. Those in a function stay constants, since each call would
        // otherwise have its own copy.
        if let ("Constant", [Some(slot)], Some(Attribute::Tensor(data))) =
            (op, &outputs[..], fields.values.get("value"))
            && data.data_type().is_float()
            && attributes.len() == 1
            && self.calls.is_empty()
        {
            let (name, data) = (node.output[0].clone(), data.clone());
            self.initializers.push(Initializer::new(*slot, name, data.into(), None, true));
            return Ok(None);
        }
        let foldable = pure.map(|operator| {
            let key = (std::ptr::from_ref(operator), fields.values, outputs.iter().map(Option::is_some).collect());
            let next = self.foldables.len();
            Foldable::new(op, *self.foldables.entry(key).or_insert(next), is_setting.into_iter())
        });
        Ok(Some(Instruction { origin, marks, inputs, outputs, action, foldable }))
    }

    fn is_cast_of_text_to_text(&self, node: &proto::Node, scope: &Scope<'_>) -> bool {
        let is_text =
            |name: &String| scope.find(name).ok().flatten().is_some_and(|slot| self.labels.of(slot).is_some());
        node.op_type == "Cast"
            && node.attribute.iter().any(|it| it.name == "to" && it.int == Some(STRING.into()))
            && node.input.iter().all(is_text)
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
        let built_in = operators::find(domain, name, opset);
        // A program's own op comes before one of onnxruntime's of that name.
        if let Some(Ok(operator)) = built_in
            && domain != "com.microsoft"
        {
            return Ok(Meaning::Table(operator, opset));
        }
        let registered =
            self.custom_ops.entry(OperatorIdentifier::new(domain, name, opset)).or_insert_with_key(find_op);
        match (registered.clone(), built_in) {
            (Err(_), Some(built_in)) => built_in.map(|operator| Meaning::Table(operator, opset)),
            (registered, _) => registered.map(Meaning::Registered),
        }
    }

    fn fields(&mut self, attributes: &[Resolved<'_>], domain: &str, scope: &Scope<'_>) -> Result<Fields> {
        let mut fields = Fields::default();
        let decode = if domain == ML { attributes::decode_compactly } else { attributes::decode };
        for &(name, attribute, home) in attributes {
            attribute.tensor.iter().for_each(|tensor| self.note_data_file(tensor));
            match &attribute.graph {
                Some(graph) => fields.graphs.push((name.into(), self.subgraph(graph, home, scope.depth + 1)?)),
                None => match decode(attribute, self.folder) {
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
    ) -> Result<Arc<Body>> {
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
        let outputs = function.output.iter().map(String::as_str);
        let body = Arc::new(self.body(&function.node, &FxHashSet::default(), outputs, &mut scope)?);
        self.calls.pop();
        Ok(body)
    }
}
