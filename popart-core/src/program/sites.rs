//! Whose work a task does. Several layers may share a function, and each call site says whose turn it is.

use super::{CallSite, Program, Step, Task};
use crate::types::Origin;

/// The calls that are under way: the innermost, and those around it.
#[derive(Clone, Copy, Default)]
pub struct CallStack<'a, 'outer>(Option<(&'a CallSite, &'outer CallStack<'a, 'outer>)>);

impl<'a> CallStack<'a, '_> {
    /// The stack within one more call.
    pub fn enter(&self, site: &'a CallSite) -> CallStack<'a, '_> {
        if site.0.is_empty() { *self } else { CallStack(Some((site, self))) }
    }

    /// The origin that stands for a task's.
    pub fn origin(&self, own: &'a Origin) -> &'a Origin {
        self.0.map_or(own, |(site, outer)| outer.origin(site.0.get(own).unwrap_or(own)))
    }
}

impl Program {
    /// Visits the tasks of some steps in the order of the [`timeline`](super::timeline), each with its origin there.
    pub fn visit<'a>(
        &'a self,
        steps: &'a [Step],
        stack: CallStack<'a, '_>,
        visit: &mut dyn FnMut(&'a Task, &'a Origin),
    ) {
        for step in steps {
            match step {
                Step::Run(task) => visit(&self[*task], stack.origin(&self[*task].origin)),
                Step::Repeat(_, body) | Step::While(_, body) => self.visit(body, stack, visit),
                Step::If(_, then, otherwise) => {
                    [then, otherwise].into_iter().for_each(|it| self.visit(it, stack, visit))
                }
                Step::Call(function, site) => self.visit(&self.functions[*function], stack.enter(site), visit),
            }
        }
    }
}
