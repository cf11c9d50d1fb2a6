//! Inputs that the device makes up.

use super::SyntheticDataMode;
use crate::ir::{Graph, Kind, Node, Tensor, VariableKind};
use crate::trace::{self, Settings};
use crate::types::{Result, TensorInfo};
use crate::{init, ops};

/// The same graph with no inputs: each is a `state` of made-up values. What it would load from a stream is zeros.
pub(super) fn without_inputs(graph: &Graph, mode: SyntheticDataMode) -> Result<Graph> {
    let made_up = |name: &str, info: TensorInfo| {
        let init = match mode {
            SyntheticDataMode::RandomNormal if info.data_type().is_float() => init::normal(0.0, 1.0),
            SyntheticDataMode::RandomUniform if info.data_type().is_float() => init::uniform(0.0, 1.0),
            _ => init::zeros(),
        };
        trace::variable(VariableKind::State, &format!("popart.synthetic.{name}.{info}"), info, init)
    };
    let without_loads = &mut |node: &Node, inputs: &[Tensor]| match &node.kind {
        Kind::Op(call) if call.schema.name == "HostLoad" => Some(vec![ops::zeros_like(inputs[0])]),
        _ => None,
    };
    trace::trace(Settings::default(), || trace::replay_main(graph, made_up, without_loads))
}
