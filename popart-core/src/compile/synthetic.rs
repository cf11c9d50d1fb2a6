//! Inputs that the device makes up.

use super::SyntheticDataMode;
use crate::init;
use crate::ir::{self, Graph, Kind, Settings, VariableKind};
use crate::types::{Result, TensorInfo};

/// The same graph with no inputs: each is a `state` of made-up values. What it would load from a stream is zeros.
pub(super) fn without_inputs(graph: &Graph, mode: SyntheticDataMode) -> Result<Graph> {
    let made_up = |name: &str, info: &TensorInfo| {
        let init = match mode {
            SyntheticDataMode::RandomNormal if info.data_type().is_float() => init::normal(0.0, 1.0),
            SyntheticDataMode::RandomUniform if info.data_type().is_float() => init::uniform(0.0, 1.0),
            _ => init::zeros(),
        };
        ir::variable(VariableKind::State, &format!("popart.synthetic.{name}.{info}"), info.clone(), init)
    };
    ir::trace(Settings::default(), || {
        let inputs: Vec<_> = graph.inputs.iter().map(|port| made_up(&port.name, graph.info(port.tensor))).collect();
        let outputs = ir::replay(graph, &inputs, &mut |node, inputs| match &node.kind {
            Kind::Op(call) if call.schema.name == "HostLoad" => Some(vec![crate::ops::zeros_like(inputs[0])]),
            _ => None,
        });
        graph.outputs.iter().zip(outputs).for_each(|(port, tensor)| ir::output(&port.name, tensor));
    })
}
