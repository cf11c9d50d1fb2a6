//! The way from a model to a program.

use std::sync::Arc;

use super::{Shared, Variant};
use crate::devices::ipu::Profile;
use crate::ir::{Expansion, Graph, Port, Settings, Values, Variable, verify};
use crate::passes::{differentiate, expand, simplify};
use crate::program::Executable;
use crate::types::{Result, TensorInfo};

/// What compiling gives, before it is linked to a session's variables.
pub(super) struct Stages {
    pub variant: Variant,
    pub input_infos: Vec<Option<TensorInfo>>,
    /// For each input of the program, the position of its parameter.
    pub positions: Vec<usize>,
    pub output_names: Vec<Arc<str>>,
    pub output_infos: Vec<TensorInfo>,
    pub first_anchor: usize,
    pub guarded: Option<Graph>,
    /// Every variable, including those that the program doesn't use.
    pub variables: Vec<Arc<Variable>>,
    pub executable: Executable,
    pub profile: Option<Profile>,
}

impl Shared {
    /// The model's own graph.
    pub(super) fn trace(&self, entry: usize, inputs: &[Option<TensorInfo>], values: Values) -> Result<Graph> {
        let training = Some(self.entries[entry].training);
        self.setup
            .model
            .trace(inputs, Settings { training, expansion: Expansion::None, values: Some(Arc::new(values)) })
    }

    pub(super) fn compile(&self, variant: Variant, inputs: &[Option<TensorInfo>], values: Values) -> Result<Stages> {
        let (entry, options, device) = (&self.entries[variant.entry], &self.setup.options, &self.setup.device);
        let mut graph = self.trace(variant.entry, inputs, values)?;
        let guarded = (!graph.guards.is_empty()).then(|| graph.clone());
        let mut variables = declarations(&graph);

        let anchors: Vec<_> =
            self.setup.data_flow.anchors.keys().map(String::as_str).filter(|_| variant.is_anchored).collect();
        if let Some(extend) = &entry.extend {
            graph = extend(&graph, &anchors)?;
        }
        let first_anchor = graph.outputs.len();
        for name in anchors {
            let output = graph.outputs.iter().find(|port| *port.name == *name).map(|port| Ok(port.tensor));
            let tensor =
                output.unwrap_or_else(|| graph.find(name)).map_err(|error| error.context("an anchor is unknown"))?;
            graph.outputs.push(Port { name: name.into(), tensor });
        }
        graph = expand(&differentiate(graph, entry.training)?, entry.training)?;
        variables.extend(declarations(&graph));
        graph = simplify(graph, &options.patterns)?;
        // Evaluating in a training session changes nothing.
        graph = device.equip(graph, &self.device_options, entry.training || self.entries.len() == 1)?;
        variables.extend(declarations(&graph));
        if cfg!(debug_assertions) {
            verify(&graph)?;
        }

        let executable = device.compile(&graph, &self.device_options)?;
        let profile = device.profile(&executable, &self.device_options, 1, None);
        profile.iter().try_for_each(|profile| profile.auto_report(&self.device_options.ipu.engine))?;

        Ok(Stages {
            variant,
            input_infos: inputs.to_vec(),
            positions: graph.inputs.iter().map(|port| self.setup.model.position(&port.name)).collect::<Result<_>>()?,
            output_names: graph.outputs.iter().map(|port| port.name.clone()).collect(),
            output_infos: graph.port_infos(&graph.outputs),
            first_anchor,
            guarded,
            variables,
            executable,
            profile,
        })
    }
}

pub(super) fn declarations(graph: &Graph) -> Vec<Arc<Variable>> {
    graph.variables().map(|(variable, _)| variable.clone()).collect()
}
