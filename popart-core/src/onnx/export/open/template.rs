//! A graph for any size: one trace, with a formula for each number that differs in the others.

use std::sync::Arc;

use super::compare::subgraphs;
use super::fit::{Fitter, Series, tie, varies};
use super::formula::Formula;
use super::sizes::{sizes, with_sizes};
use super::tables::Table;
use crate::ir::{Graph, Kind, Node, Port, TensorId, Variable};
use crate::onnx::export::standard::check_open;
use crate::trace::expansion;
use crate::types::{Error, Origin, Result, TensorData, TensorInfo, catch_panic, ensure};

/// What varies in a graph.
pub struct Template {
    /// For each node.
    pub nodes: Vec<Blanks>,
    /// The length of each axis of each tensor.
    shapes: Vec<Vec<Series>>,
    dimensions: Vec<Series>,
    /// As [`Fitter::loose_divisor`].
    pub loose_divisor: usize,
}

/// What varies in a node.
#[derive(Default)]
pub struct Blanks {
    /// The formula of each of its [`sizes`].
    pub sizes: Vec<Formula>,
    pub table: Option<Table>,
    pub subgraphs: Vec<Template>,
}

/// The node at which a template has no graph for some sizes.
pub struct Misfit {
    pub origin: Option<Origin>,
    /// Whether the file is sure to fail there too.
    pub is_refused: bool,
}

impl Template {
    /// Fits aligned traces, given each dimension's size in each. The first is the one that the template fills in.
    pub fn fit(traces: &[&Graph], dimensions: &[Series]) -> Result<Self> {
        let graph = traces[0];
        let infos: Vec<Vec<_>> = traces.iter().map(|trace| trace.all_infos().collect()).collect();
        let shape = |tensor: usize| {
            let series = |axis: usize| infos.iter().map(|infos| infos[tensor].shape()[axis] as i64).collect();
            (0..infos[0][tensor].rank()).map(series).collect()
        };
        let shapes: Vec<Vec<Series>> = (0..graph.tensor_count()).map(shape).collect();
        let learn = |fitter: &mut Fitter, tensor: TensorId| {
            let axes = shapes[tensor.index()].iter().enumerate();
            axes.for_each(|(axis, series)| fitter.learn(series, Formula::Axis(tensor, axis)));
        };
        // Of lengths that are tied, one may also be 1 and broadcast. The latest tensor is then the best guide.
        let free = (0..dimensions.len()).filter(|&number| tie(number, dimensions).is_none());
        let (mut fitter, mut nodes) =
            (Fitter::new(free.map(|number| (number, dimensions[number].clone()))), Vec::new());
        graph.inputs.iter().for_each(|port| learn(&mut fitter, port.tensor));
        for (position, node) in graph.nodes.iter().enumerate() {
            let twins: Vec<_> = traces.iter().map(|trace| &trace.nodes[position]).collect();
            if let Kind::Op(call) = &node.kind {
                let operands: Vec<_> = traces.iter().map(|trace| trace.infos(&node.inputs)).collect();
                check_open(call, &operands).map_err(|error| error.at(&node.origin))?;
            }
            let blanks = Blanks::fit(&twins, &mut fitter, dimensions);
            nodes.push(blanks.map_err(|error| error.at(&culprit(graph, node).origin))?);
            node.outputs.iter().for_each(|&output| learn(&mut fitter, output));
        }
        let inner = nodes.iter().flat_map(|blanks| &blanks.subgraphs).map(|template| template.loose_divisor);
        let loose_divisor = inner.fold(fitter.loose_divisor, usize::max);
        Ok(Self { nodes, shapes, dimensions: dimensions.to_vec(), loose_divisor })
    }

    /// The length of each axis of a tensor, in each trace.
    pub fn series(&self, tensor: TensorId) -> &[Series] {
        &self.shapes[tensor.index()]
    }

    /// The length of each axis of a tensor, for the nodes after it.
    pub fn lengths(&self, tensor: TensorId) -> Vec<Formula> {
        let length = |(axis, series): (usize, &Series)| {
            if varies(series) { Formula::Axis(tensor, axis) } else { series[0].into() }
        };
        self.series(tensor).iter().enumerate().map(length).collect()
    }

    /// The same for its declaration, with the dimension that an axis equals.
    pub fn declared(&self, tensor: TensorId) -> Vec<Formula> {
        let dimension = |series: &Series| self.dimensions.iter().position(|it| it == series && varies(series));
        let lengths = self.series(tensor).iter().zip(self.lengths(tensor));
        lengths.map(|(series, length)| dimension(series).map_or(length, Formula::Dimension)).collect()
    }

    /// The graph that the file stands for at these sizes. Unless it `has_tables`, only its shapes mean anything.
    pub fn instance(
        &self,
        graph: &Graph,
        inputs: &[TensorInfo],
        sizes: &[usize],
        has_tables: bool,
    ) -> Result<Graph, Misfit> {
        let (mut instance, mut tensors) = (Graph::new(""), vec![None; graph.tensor_count()]);
        // The file is written for the axes that never vary to stay as they are.
        let stays = |(series, &length): (&Series, &usize)| series[0] == length as i64 || varies(series);
        let fits = |(&tensor, info): (&TensorId, &TensorInfo)| self.series(tensor).iter().zip(info.shape()).all(stays);
        for (port, info) in graph.inputs.iter().zip(inputs) {
            if !fits((&port.tensor, info)) {
                return Err(Misfit { origin: None, is_refused: true });
            }
            let tensor = *tensors[port.tensor.index()].insert(instance.add_tensor(info.clone()));
            instance.inputs.push(Port { tensor, ..port.clone() });
        }
        for (node, blanks) in graph.nodes.iter().zip(&self.nodes) {
            let misfit = |is_refused| Misfit { origin: Some(node.origin.clone()), is_refused };
            let new = |tensor: &TensorId| tensors[tensor.index()].expect("a tensor is defined before it is read");
            let value =
                |formula: &Formula| formula.at(sizes, &|tensor, axis| instance.info(new(&tensor)).shape()[axis]);
            let natural = |formula| Some(value(formula)).filter(|it| *it >= 0.0).map(|it| it as usize);
            let naturals =
                |formulas| <[_]>::iter(formulas).map(natural).collect::<Option<Vec<_>>>().ok_or_else(|| misfit(false));
            let inputs: Vec<_> = node.inputs.iter().map(new).collect();
            let (mut own, operands) = (naturals(&blanks.sizes)?.into_iter(), instance.infos(&inputs));
            let mut kind = with_sizes(&node.kind, &mut |size| own.next().unwrap_or(size));
            let results = match (&mut kind, &blanks.table) {
                (Kind::Constant(data), Some(Table { pattern, lengths, parameters })) => {
                    let info = data.info().with_shape(naturals(lengths)?);
                    if has_tables {
                        let parameters: Vec<_> = parameters.iter().map(value).collect();
                        *data = pattern.constant(info.clone(), &parameters).map_err(|_| misfit(false))?;
                    }
                    vec![info]
                }
                (Kind::Control(control), _) => {
                    let arguments = &operands[operands.len() - control.graphs()[0].inputs.len()..];
                    let pairs = blanks.subgraphs.iter().zip(control.graphs());
                    let filled = pairs.map(|(template, graph)| template.instance(graph, arguments, sizes, has_tables));
                    // A branch that isn't taken doesn't fail.
                    let filled =
                        filled.collect::<Result<Vec<_>, _>>().map_err(|inner| Misfit { is_refused: false, ..inner })?;
                    let (results, mut filled) = (filled[0].port_infos(&filled[0].outputs), filled.into_iter());
                    *control = control.map(|old| filled.next().map_or_else(|| old.clone(), Arc::new));
                    results
                }
                // Runtimes differ on the rules of ops, as for a window that doesn't fit.
                (kind, _) => infer(kind, &operands).map_err(|_| misfit(matches!(kind, Kind::Primitive(_))))?,
            };
            if !node.outputs.iter().zip(&results).all(fits) {
                return Err(misfit(false));
            }
            let outputs = &instance.push(kind, &inputs, results, node.origin.clone()).outputs;
            node.outputs.iter().zip(outputs).for_each(|(old, &new)| tensors[old.index()] = Some(new));
        }
        let output = |port: &Port| Some(Port { tensor: tensors[port.tensor.index()]?, ..port.clone() });
        instance.outputs = graph.outputs.iter().filter_map(output).collect();
        Ok(instance)
    }
}

fn infer(kind: &Kind, operands: &[TensorInfo]) -> Result<Vec<TensorInfo>> {
    match kind {
        Kind::Primitive(primitive) => Ok(vec![primitive.infer(operands)?]),
        Kind::Constant(data) => Ok(vec![data.info().clone()]),
        Kind::Variable(variable) => Ok(vec![variable.info.clone()]),
        Kind::Op(call) => match call.schema.infer {
            Some(rule) => catch_panic(|| rule(&call.attributes, &call.spread(operands.iter().cloned()))),
            None => expansion(call, operands).map(|graph| graph.port_infos(&graph.outputs)),
        },
        _ => Ok(Vec::new()),
    }
}

/// The node whose line to show for one that can't be fitted. A host scalar has none of its own.
fn culprit<'a>(graph: &'a Graph, node: &'a Node) -> &'a Node {
    let is_scalar = matches!(&node.kind, Kind::Constant(data) if data.info().rank() == 0);
    graph.nodes.iter().find(|reader| is_scalar && reader.inputs.contains(&node.outputs[0])).unwrap_or(node)
}

impl Blanks {
    /// Fits one node, as it is in each trace.
    fn fit(twins: &[&Node], fitter: &mut Fitter, dimensions: &[Series]) -> Result<Self> {
        let constants: Vec<_> =
            twins.iter().filter_map(|it| if let Kind::Constant(data) = &it.kind { Some(data) } else { None }).collect();
        if varies(&constants) {
            let what = if constants[0].info().rank() == 0 { "a number" } else { "a table" };
            let unknown = || Error::new(format!("{what} that the host computes follows it in no known way"));
            return Ok(Self { table: Some(Table::fit(&constants, fitter).ok_or_else(unknown)?), ..Self::default() });
        }
        let found: Vec<_> = twins.iter().map(|node| sizes(&node.kind)).collect();
        if let (Kind::Variable(variable), true) = (&twins[0].kind, varies(&found)) {
            fill_value(variable)?;
        }
        let size = |at: usize| {
            let formula = fitter.integer(&Vec::from_iter(found.iter().map(|sizes| sizes[at] as i64)));
            formula.ok_or_else(|| Error::new("a size that the host computes follows it in no known way"))
        };
        let subgraph =
            |at: usize| Template::fit(&Vec::from_iter(twins.iter().map(|node| &*subgraphs(node)[at])), dimensions);
        Ok(Self {
            sizes: (0..found[0].len()).map(size).collect::<Result<_>>()?,
            table: None,
            subgraphs: (0..subgraphs(twins[0]).len()).map(subgraph).collect::<Result<_>>()?,
        })
    }
}

/// The one number that a `state` starts as, which is all that a file can say of one whose shape varies.
pub fn fill_value(variable: &Variable) -> Result<TensorData> {
    let (data, info) = (variable.initial_value(0)?, variable.info.with_shape([]));
    let (first, rest) = data.bytes().split_at(info.bytes().min(data.bytes().len()));
    ensure!(rest == &data.bytes()[..rest.len()], "'{}' follows it, and doesn't start as one number", variable.name);
    TensorData::from_bytes(info, first)
}
