//! Declaring variables that no substitute is to see.

use super::intercept::substituting;
use super::{recorder, variable, with_origin};
use crate::ir::{Init, Tensor, Variable};
use crate::types::{Result, ensure};

/// Declares a variable as it is but for its initialiser, under its `name` within the enclosing `as "…"`s.
pub fn declare(it: &Variable, name: &str, init: Init) -> Result<Tensor> {
    substituting(None, || with_origin(it.origin.clone(), || variable(it.kind, name, it.info.clone(), init)))
}

/// The value of a variable that belongs to none of the enclosing blocks. The first call declares it.
pub fn global(it: &Variable) -> Result<Tensor> {
    let known = recorder::with(|recorder| {
        let number = *recorder.variable_numbers.get(&it.name)?;
        Some((recorder.declaration(number).clone(), recorder.current(number)))
    })?;
    if let Some((earlier, tensor)) = known {
        ensure!(earlier.info == it.info, "'{}' must be {}, but is {} already", it.name, it.info, earlier.info);
        return Ok(tensor);
    }
    let scope = recorder::with(|recorder| std::mem::take(&mut recorder.scope))?;
    let tensor = declare(it, &it.name, it.init.clone());
    recorder::with(|recorder| recorder.scope = scope)?;
    tensor
}
