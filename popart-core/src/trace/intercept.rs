//! Changing what some graph code records, by following its variables to the nodes that read them.
//!
//! This happens while recording and not in a pass, so that the values which decide shapes are the ones that will run.

use std::cell::RefCell;
use std::rc::Rc;

use super::{attempt, recorder};
use crate::ir::{FrameId, Kind, Tensor, Variable};
use crate::types::{Error, Result};

/// What follows some tensors through graph code.
pub trait Interceptor {
    /// May change a variable that is about to be declared.
    fn declaring(&self, variable: &mut Variable);

    /// Is told of each variable, and of the tensor that stands for it.
    fn declared(&self, variable: &Variable, tensor: Tensor) -> Result<()>;

    /// Whether it is to see the nodes that read a tensor.
    fn follows(&self, tensor: Tensor) -> bool;

    /// Is given such a node once that is recorded, and gives what is to stand for its outputs. An op comes as its primitives,
    /// unless that would lose a gradient or a way to run of its own.
    fn recorded(&self, kind: &Kind, inputs: &[Tensor], outputs: Vec<Tensor>) -> Result<Vec<Tensor>>;

    /// The error for a tensor that it follows and that is assigned, or is a graph's result.
    fn lost(&self, tensor: Tensor) -> Error;
}

thread_local! {
    /// Each has its main graph, since a trace may start others.
    static INTERCEPTORS: RefCell<Vec<(FrameId, Rc<dyn Interceptor>)>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn active() -> Option<Rc<dyn Interceptor>> {
    let (main, interceptor) = INTERCEPTORS.with_borrow(|all| all.last().cloned())?;
    recorder::with(|recorder| recorder.frames[0].id == main).ok()?.then_some(interceptor)
}

/// Whether the running graph code is intercepted.
pub fn is_intercepted() -> bool {
    active().is_some()
}

/// The interceptor, if it follows any of these tensors.
pub(super) fn following(tensors: &[Tensor]) -> Option<Rc<dyn Interceptor>> {
    active().filter(|interceptor| tensors.iter().any(|&tensor| interceptor.follows(tensor)))
}

/// Fails if one of a graph's results is followed, since what reads it outside wouldn't be seen.
pub(super) fn check_results(results: &[Tensor]) -> Result<()> {
    let Some(interceptor) = active() else { return Ok(()) };
    results.iter().find(|&&result| interceptor.follows(result)).map_or(Ok(()), |&lost| Err(interceptor.lost(lost)))
}

/// Runs a model's graph code under an interceptor, and gives the tensors of each output.
pub fn intercepted(
    interceptor: Rc<dyn Interceptor>,
    body: impl FnOnce() -> Vec<Vec<Tensor>>,
) -> Result<Vec<Vec<Tensor>>> {
    let main = recorder::with(|recorder| recorder.frames[0].id)?;
    INTERCEPTORS.with_borrow_mut(|all| all.push((main, interceptor)));
    let outcome = attempt(body).and_then(|outputs| {
        check_results(&outputs.concat())?;
        check_results(&assignments()?).map(|()| outputs)
    });
    INTERCEPTORS.with_borrow_mut(Vec::pop);
    outcome
}

/// Each variable that has been assigned, and each value that it was given.
fn assignments() -> Result<Vec<Tensor>> {
    recorder::with(|recorder| {
        let main = &recorder.frames[0];
        let pairs = main.graph.nodes.iter().filter_map(|node| match &node.kind {
            Kind::Assign(it) => Some((recorder.variable_numbers[&it.name], main.id.tensor(node.inputs[0]))),
            _ => None,
        });
        Vec::from_iter(pairs).into_iter().flat_map(|(number, value)| [recorder.current(number), value]).collect()
    })
}

/// The names of the enclosing `as "…"`s, each followed by a dot.
pub fn prefix() -> Result<String> {
    recorder::with(|recorder| recorder.scope.prefix.clone())
}
