//! Blocks of graph code: the names, marks and origin that hold inside them, and where their errors go.

use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};

use super::recorder::{self, Scope};
use crate::ir::{Slot, Tensor};
use crate::types::{Error, Marks, Origin, Result, panic_message};

/// What an error unwinds with. It bypasses the panic hook, so nothing is printed.
struct Failed;

/// Records an error of the graph that is being built, unless it has one already.
///
/// Inside a model this doesn't return, so that no code runs on with meaningless shapes. Beside a
/// [`Builder`](super::Builder) it gives a tensor that makes every op do nothing.
#[track_caller]
pub fn fail(error: Error) -> Tensor {
    fail_as("", Location::caller(), error);
    Tensor::missing()
}

/// The value, or else [`fail`].
#[track_caller]
pub fn or_fail<T>(result: Result<T>) -> Option<T> {
    let location = Location::caller();
    result.map_err(|error| fail_as("", location, error)).ok()
}

pub(super) fn fail_as(op: &'static str, location: &'static Location<'static>, error: Error) {
    let must_unwind = recorder::with(|recorder| {
        let own_sources = file!().strip_suffix("scopes.rs").map(|folder| &folder[..folder.len() - "trace/".len()]);
        let is_users = recorder.scope.credited.is_none()
            && !own_sources.is_some_and(|sources| location.file().starts_with(sources));
        let origin = recorder.origin(op, location);
        let is_inner = is_users && origin.source.location() != Some(location) && error.location().is_none();
        let error = if is_inner { error.note(format_args!("at {location}")) } else { error };
        recorder.error.get_or_insert(error.at(&origin));
        recorder.scope.is_guarded
    });
    if must_unwind.unwrap_or(false) && cfg!(panic = "unwind") {
        resume_unwind(Box::new(Failed));
    }
}

/// Runs graph code, and returns its error or its panic instead of keeping it. What it recorded stays.
#[track_caller]
pub fn attempt<T>(body: impl FnOnce() -> T) -> Result<T> {
    let location = Location::caller();
    let (scope, depth, earlier) = recorder::with(|recorder| {
        let scope = recorder.scope.clone();
        recorder.scope.is_guarded = true;
        (scope, recorder.frames.len(), recorder.error.take())
    })?;
    let outcome = catch_unwind(AssertUnwindSafe(body));
    recorder::with(|recorder| {
        let outcome = match (std::mem::replace(&mut recorder.error, earlier), outcome) {
            (Some(error), _) => Err(error),
            (None, Ok(value)) => Ok(value),
            (None, Err(panic)) if recorder.scope.pinned.is_none() => Err(Error::new(panic_message(&*panic))),
            (None, Err(panic)) => Err(Error::new(panic_message(&*panic)).at(&recorder.origin("", location))),
        };
        recorder.frames.truncate(depth);
        recorder.scope = scope;
        outcome
    })?
}

/// Runs graph code that stops at its first error, which is then kept as any other.
#[track_caller]
pub fn contain<T>(body: impl FnOnce() -> T) -> Option<T> {
    match recorder::with(|recorder| recorder.scope.is_guarded && cfg!(panic = "unwind")) {
        Ok(true) => Some(body()),
        _ => or_fail(attempt(body)),
    }
}

/// Runs `body` with `name` and a dot before the name of each weight that it declares. `graph!` spells this `as "name"`.
#[track_caller]
pub fn named<T>(name: &str, body: impl FnOnce() -> T) -> T {
    let enter = |scope: &mut Scope| {
        let length = scope.prefix.len();
        scope.prefix.extend([name, "."].into_iter().filter(|_| !name.is_empty()));
        length
    };
    called(|| within(enter, body, |scope, length| scope.prefix.truncate(length)))
}

/// Gives a tensor this name, under the enclosing `as "…"`s, unless another has it.
pub fn offer_name(tensor: Tensor, name: &str) {
    _ = recorder::with(|recorder| recorder.name(tensor, recorder.scoped(name)));
}

/// Runs `body`, noting the caller's place for the error about a name that is made twice.
#[track_caller]
pub fn called<T>(body: impl FnOnce() -> T) -> T {
    let location = Location::caller();
    within(|scope| scope.calls.push(location), body, |scope, ()| _ = scope.calls.pop())
}

/// As [`called`], for a function that is marked `#[track_caller]`.
#[track_caller]
pub fn credited<T>(body: impl FnOnce() -> T) -> T {
    let location = Location::caller();
    called(|| credited_to(location, body))
}

/// Runs `body` as if all of it were written at `location`, unless an enclosing call has asked for the same.
pub fn credited_to<T>(location: &'static Location<'static>, body: impl FnOnce() -> T) -> T {
    let enter = |scope: &mut Scope| {
        let outer = scope.credited;
        scope.credited = outer.or(Some(location));
        outer
    };
    within(enter, body, |scope, outer| scope.credited = outer)
}

/// Runs `body`, in which declaring a variable that exists gives that variable.
pub fn sharing<T>(body: impl FnOnce() -> T) -> T {
    within(|scope| std::mem::replace(&mut scope.shares, true), body, |scope, outer| scope.shares = outer)
}

/// Runs `body`, giving these marks to what it records. In an op's expansion they lie within those of the op.
pub fn marked<T>(marks: Marks, body: impl FnOnce() -> T) -> T {
    let enter = |scope: &mut Scope| {
        let nest = |outer: &mut Marks| std::mem::replace(outer, marks.within(*outer));
        (nest(&mut scope.marks), scope.pinned.as_mut().map(|origin| nest(&mut origin.marks)))
    };
    within(enter, body, |scope, (outer, pinned)| {
        scope.marks = outer;
        scope.pinned.iter_mut().zip(pinned).for_each(|(origin, marks)| origin.marks = marks);
    })
}

/// Runs `body`, giving this origin to what it records and to its errors.
pub fn with_origin<T>(origin: Origin, body: impl FnOnce() -> T) -> T {
    within(|scope| scope.pinned.replace(origin), body, |scope, outer| scope.pinned = outer)
}

/// After an unwinding, `attempt` restores the scope instead of `leave`.
fn within<S, T>(enter: impl FnOnce(&mut Scope) -> S, body: impl FnOnce() -> T, leave: impl FnOnce(&mut Scope, S)) -> T {
    let saved = recorder::with(|recorder| enter(&mut recorder.scope));
    let value = body();
    _ = saved.and_then(|saved| recorder::with(|recorder| leave(&mut recorder.scope, saved)));
    value
}
