//! Tile programs with no graph around them.

use std::panic::Location;
use std::sync::Arc;

use super::code::TileCode;
use super::emit::emit;
use super::{TileGraph, View};
use crate::ir::{Attribute, Attributes, Schema};
use crate::trace::{Dimension, Model, TensorSpec, apply, with_origin};
use crate::types::{Origin, Result, TensorInfo, bail};

/// The one op of a tile program's model.
static TILE_PROGRAM: Schema = Schema {
    domain: "popart",
    name: "TileProgram",
    version: 1,
    function: "tile program",
    inputs: 0..=usize::MAX,
    side_effect: true,
    inline: false,
    no_grad: false,
    bounded: &[],
    declared_at: (file!(), line!()),
    complete: |attributes| Ok(attributes.clone()),
    check: |_, _| Ok(Vec::new()),
    infer: Some(|attributes, _| {
        let code = code_in(attributes)?;
        Ok(code.outputs.iter().map(|&output| code.variables[output].info.clone()).collect())
    }),
    expand: None,
    grad: None,
    compute: None,
    grow: None,
    lower: Some(|attributes, site| emit(code_in(attributes)?, site)),
};

fn code_in(attributes: &Attributes) -> Result<&TileCode> {
    match attributes.get("code") {
        Some(Attribute::Opaque(code)) if let Some(code) = code.downcast_ref() => Ok(code),
        _ => bail!("it has no code"),
    }
}

/// Tile programs of their own.
impl TileGraph {
    /// Adds a variable that the host fills before each run. It is mapped linearly unless it is mapped otherwise.
    #[track_caller]
    pub fn add_input(&mut self, name: &str, info: TensorInfo) -> View {
        self.add_port(name, info, true, Some(Location::caller()))
    }

    /// Adds a variable that the host reads after each run. It is mapped linearly unless it is mapped otherwise.
    #[track_caller]
    pub fn add_output(&mut self, name: &str, info: TensorInfo) -> View {
        self.add_port(name, info, false, Some(Location::caller()))
    }

    /// Checks the program, and gives it as a model that a session runs and profiles like any other.
    #[track_caller]
    pub fn finish(self) -> Result<Model> {
        let code = TileCode { is_standalone: true, ..self.into_code()? };
        let parameter = |&input: &usize| {
            let (name, info) = (&code.variables[input].name, &code.variables[input].info);
            let shape = info.shape().iter().copied().map(Dimension::Fixed).collect();
            TensorSpec::new(name, Some(info.data_type()), Some(shape), false)
        };
        let parameters = code.inputs.iter().map(parameter).collect();
        let outputs = code.outputs.iter().map(|&output| code.variables[output].name.to_string()).collect();
        let attributes = Attributes::new().with("code", &Attribute::Opaque(Arc::new(code)));
        let origin = Origin::here(TILE_PROGRAM.function);
        let body = move |inputs| with_origin(origin.clone(), || apply(&TILE_PROGRAM, attributes.clone(), inputs));
        Ok(Model::new("tile_program", parameters, outputs, body))
    }
}
