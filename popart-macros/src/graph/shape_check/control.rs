//! Host control flow in the shape check: which code can run, and which bindings it leaves unknown.

use proc_macro2::{Ident, TokenStream};
use quote::quote;
use syn::visit::{self, Visit};
use syn::{Block, Expr, ExprClosure, ExprForLoop, ExprIf, ExprMatch, Macro};

use super::{Checker, Known, or_unknown};
use crate::graph::forms;
use crate::syntax::names;

/// Macros that never return, and others that can't change or make a binding.
const DIVERGING: &[&str] = &["panic", "todo", "unimplemented", "unreachable"];
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "assert", "assert_eq", "assert_ne", "debug_assert", "debug_assert_eq", "debug_assert_ne",
    "dbg", "eprint", "eprintln", "format", "matches", "print", "println",
];

impl Checker<'_> {
    pub(super) fn branch(&mut self, branch: &ExprIf) -> Known {
        let is_free = self.is_free(&branch.cond);
        let before = (self.live.clone(), self.scope.clone());
        let condition = or_unknown(self.expr(&branch.cond));
        let reaches = |truth: bool| quote!(__popart::shape_check::may_be(#condition, #truth, #is_free));

        self.narrow(&before.0, &reaches(true));
        let then = or_unknown(self.block(&branch.then_branch));
        let after_then = self.live.clone();
        // The `else` starts from the bindings as they were before the `if`.
        self.scope = before.1;
        self.skip(|changes| changes.visit_expr(&branch.cond));

        self.narrow(&before.0, &reaches(false));
        let otherwise = or_unknown(branch.else_branch.as_ref().and_then(|(_, otherwise)| self.expr(otherwise)));
        let after_else = self.live.clone();

        let exits = self.forget(|changes| changes.visit_expr_if(branch));
        self.live = before.0.clone();
        // After an early exit, the code that follows is live only if one of the branches reaches its end.
        if exits {
            self.narrow(&before.0, &quote!((#after_then || #after_else)));
        }
        Some(self.define(quote!(__popart::shape_check::either(#condition, #then, #otherwise))))
    }

    pub(super) fn arms(&mut self, choice: &ExprMatch) -> Known {
        let (value, is_free) = (self.expr(&choice.expr), self.is_free(&choice.expr));
        let (live, scope) = (self.live.clone(), self.scope.clone());
        // Patterns aren't evaluated, so an arm is known to be reachable only if the caller chooses the value.
        for arm in choice.arms.iter().filter(|arm| is_free && arm.guard.is_none() && arm.attrs.is_empty()) {
            self.bind(&arm.pat, value.clone(), true);
            self.expr(&arm.body);
            (self.live, self.scope) = (live.clone(), scope.clone());
        }
        if self.forget(|changes| changes.visit_expr_match(choice)) && !is_free {
            self.live = quote!(false);
        }
        None
    }

    pub(super) fn for_loop(&mut self, for_loop: &ExprForLoop) -> Known {
        let (mut runs, mut item) = (quote!(true), None);
        if let Expr::Range(range) = names::peel(&for_loop.expr) {
            let [start, end] =
                [&range.start, &range.end].map(|end| or_unknown(end.as_ref().and_then(|end| self.expr(end))));
            let order = if let syn::RangeLimits::Closed(_) = range.limits { "<=" } else { "<" };
            runs = quote!(__popart::shape_check::may_be(__popart::constants::arithmetic(#order, #start, #end), true, true));
            item = Some(self.define(quote!(__popart::Value::Number)));
        } else {
            self.expr(&for_loop.expr);
        }
        let is_free = self.is_free(&for_loop.expr);
        self.repeatedly(
            |changes| changes.visit_block(&for_loop.body),
            |checker| {
                checker.narrow(&checker.live.clone(), &runs);
                checker.bind(&for_loop.pat, item, is_free);
                checker.block(&for_loop.body);
            },
        )
    }

    /// A `while`, a `loop` or a labelled block.
    pub(super) fn repetition(&mut self, whole: &Expr, condition: Option<&Expr>, body: &Block) -> Known {
        self.repeatedly(
            |changes| changes.visit_expr(whole),
            |checker| {
                if let Some(condition) = condition {
                    let value = or_unknown(checker.expr(condition));
                    checker.narrow(&checker.live.clone(), &quote!(__popart::shape_check::may_be(#value, true, true)));
                }
                checker.block(body);
            },
        )
    }

    pub(super) fn closure(&mut self, closure: &ExprClosure) -> Known {
        let result = self.result.take();
        self.repeatedly(
            |changes| changes.visit_expr(&closure.body),
            |checker| {
                closure.inputs.iter().for_each(|input| checker.bind(input, None, false));
                checker.expr(&closure.body);
            },
        );
        self.result = result;
        None
    }

    /// Checks code that runs any number of times. What it changes is unknown both in it and after it.
    fn repeatedly(&mut self, visit: impl Fn(&mut Changes), check: impl FnOnce(&mut Self)) -> Known {
        self.forget(visit);
        let before = (self.live.clone(), self.scope.clone());
        check(self);
        (self.live, self.scope) = before;
        None
    }

    pub(super) fn macro_call(&mut self, call: &Macro) -> Known {
        if is_one_of(call, DIVERGING) {
            self.live = quote!(false);
        } else if !is_one_of(call, HARMLESS) {
            for name in names::within(call.tokens.clone()).iter().filter(|name| names::is_lower_case(name)) {
                self.scope.get_mut(name).into_iter().for_each(|binding| binding.value = None);
            }
        }
        None
    }

    fn narrow(&mut self, live: &TokenStream, condition: &TokenStream) {
        let live = self.define(quote!(#live && #condition));
        self.live = quote!(#live);
    }

    /// Passes over code that isn't checked.
    pub(super) fn skip(&mut self, visit: impl FnOnce(&mut Changes)) -> Known {
        if self.forget(visit) {
            self.live = quote!(false);
        }
        None
    }

    /// Forgets the bindings that some code may change, and says whether it may exit early.
    fn forget(&mut self, visit: impl FnOnce(&mut Changes)) -> bool {
        let mut changes = Changes::default();
        visit(&mut changes);
        let assigned = changes.assigned.iter().map(|name| (name, true));
        for (name, is_assigned) in assigned.chain(changes.used.iter().map(|name| (name, false))) {
            let binding = self.scope.get_mut(name).filter(|it| !it.is_variable && (is_assigned || it.is_mutable));
            binding.into_iter().for_each(|binding| (binding.value, binding.is_free) = (None, false));
        }
        changes.exits
    }

    /// Whether an expression depends on the caller's choices, and on nothing else that might fix its value.
    pub(super) fn is_free(&self, expr: &Expr) -> bool {
        struct Paths<'a>(Vec<&'a syn::Path>);
        impl<'a> Visit<'a> for Paths<'a> {
            fn visit_expr_path(&mut self, path: &'a syn::ExprPath) {
                self.0.push(&path.path);
            }

            fn visit_macro(&mut self, call: &'a Macro) {
                self.0.push(&call.path);
            }
        }
        let mut paths = Paths(Vec::new());
        paths.visit_expr(expr);
        let is_variant = |name: &Ident| !names::is_lower_case(name) && !names::is_upper_case(name);
        paths.0.retain(|path| !path.segments.last().is_some_and(|last| is_variant(&last.ident)));
        let is_free = |name: &Ident| name == "self" || self.scope.get(name).is_some_and(|binding| binding.is_free);
        !paths.0.is_empty() && paths.0.iter().all(|path| path.get_ident().is_some_and(is_free))
    }
}

fn is_one_of(call: &Macro, names: &[&str]) -> bool {
    names.iter().any(|name| call.path.is_ident(name))
}

/// What a piece of code may do to the code after it.
#[derive(Default)]
pub(super) struct Changes {
    assigned: Vec<Ident>,
    /// Names that it changes if they are `mut`.
    used: Vec<Ident>,
    exits: bool,
}

/// The binding that a place is part of.
fn root(place: &Expr) -> Option<Ident> {
    match names::peel(place) {
        Expr::Field(field) => root(&field.base),
        Expr::Index(index) => root(&index.expr),
        other => names::of_expr(other).cloned(),
    }
}

impl Changes {
    /// A named argument assigns nothing.
    fn visit_arguments<'a>(&mut self, arguments: impl IntoIterator<Item = &'a Expr>) {
        for argument in arguments {
            self.visit_expr(forms::named_argument(argument).map_or(argument, |(_, value)| value));
        }
    }
}

impl Visit<'_> for Changes {
    fn visit_expr(&mut self, expr: &Expr) {
        let exits = self.exits;
        visit::visit_expr(self, expr);
        match expr {
            Expr::Assign(assign) => match root(&assign.left) {
                Some(name) => self.assigned.push(name),
                None => self.assigned.extend(names::within(quote::ToTokens::to_token_stream(&assign.left))),
            },
            Expr::Binary(binary) if forms::is_compound(&binary.op) => self.assigned.extend(root(&binary.left)),
            Expr::Reference(reference) if reference.mutability.is_some() => self.used.extend(root(&reference.expr)),
            Expr::MethodCall(call) if !["dim", "shape", "rank"].iter().any(|name| call.method == name) => {
                self.used.extend(root(&call.receiver));
            }
            Expr::Return(_) | Expr::Break(_) | Expr::Continue(_) => self.exits = true,
            // A `return` in a closure leaves only the closure.
            Expr::Closure(_) => self.exits = exits,
            _ => {}
        }
    }

    fn visit_expr_call(&mut self, call: &syn::ExprCall) {
        self.visit_expr(&call.func);
        self.visit_arguments(&call.args);
    }

    fn visit_expr_method_call(&mut self, call: &syn::ExprMethodCall) {
        self.visit_expr(&call.receiver);
        self.visit_arguments(&call.args);
    }

    fn visit_macro(&mut self, call: &Macro) {
        self.exits |= is_one_of(call, DIVERGING);
        if !is_one_of(call, HARMLESS) {
            self.used.extend(names::within(call.tokens.clone()));
        }
    }
}
