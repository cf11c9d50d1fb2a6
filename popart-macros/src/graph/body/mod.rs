//! Rewrites a function's body into Rust that records ops.
//!
//! The macro sees no types. Where a form has one meaning for tensors and another for host values, it writes a call
//! that `language::dispatch` resolves by type. Each call that can fail has the span of the user's token, which is how
//! `#[track_caller]` finds the same place that the shape check would blame.

mod calls;
mod macros;
mod method_calls;
mod operators;
mod statements;
mod subscripts;

use proc_macro2::TokenStream;
use quote::quote;
use syn::visit_mut::{self, VisitMut};
use syn::{Arm, Attribute, Block, Expr, Pat, Result, Stmt};

use super::context::Context;
use super::function::Function;
use super::lookup::Lookups;
use super::{forms, thresholds};
use crate::syntax::desugar;
use crate::syntax::names::{self, Scope};
use crate::syntax::signature::Role;
use crate::syntax::types::{self, Erase, Type};

type ExpandItem = fn(&Context, syn::Item) -> TokenStream;

pub struct Body<'a> {
    context: &'a Context,
    /// Expands an item inside the body, which may be a graph function in its turn.
    expand_item: ExpandItem,
    function: String,
    lookups: &'a mut Lookups,
    /// Whether the code is evaluated as a constant, which has no tensors and can call no trait's method.
    is_const: bool,
    /// Whether a call here can tell the shape check what its callee is.
    sets_flags: bool,
    /// Whether an enclosing block may declare or import a function.
    has_local_items: bool,
    /// The names that it assigns as a whole.
    replaced: Vec<syn::Ident>,
    scope: Scope<Kind>,
}

/// What a local name is known to be.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A host number.
    Number,
    /// An element type that the arguments bind.
    Element,
    /// The dimensions that a `..lead` binds.
    Lengths,
    /// A `var`, a `buffer` or a `state`.
    Variable,
    /// Any other tensor.
    Tensor,
    /// A call's result that assignments replace. That is how a tensor changes, so it is read as if methods left it alone.
    Replaced,
    /// Something that a method or an assignment may change in place.
    Mutable,
    Other,
}

impl<'a> Body<'a> {
    pub fn rewrite(
        function: &Function,
        context: &'a Context,
        lookups: &'a mut Lookups,
        expand_item: ExpandItem,
    ) -> Block {
        let (is_const, scope) = (function.item.sig.constness.is_some(), Scope::default());
        let mut body = Self {
            context,
            expand_item,
            function: function.name(),
            lookups,
            is_const,
            sets_flags: true,
            has_local_items: false,
            replaced: forms::replaced(&function.item.block),
            scope,
        };
        for (name, role) in &function.signature.names {
            let kind = match role {
                Role::Element => Kind::Element,
                Role::Length => Kind::Number,
                Role::Lengths => Kind::Lengths,
            };
            body.scope.bind(name, kind);
        }
        for (_, written) in function.parameters() {
            body.bind(&Pat::Type(written.clone()), None);
        }
        let mut block = (*function.item.block).clone();
        body.visit_block_mut(&mut block);
        let marked = body.marked(&mut function.item.attrs.clone(), quote!(#block));
        if let Some(code) = marked.unwrap_or_else(|error| Some(error.into_compile_error())) {
            block.stmts = vec![Stmt::Expr(Expr::Verbatim(code), None)];
        }
        block
    }

    fn kind(&self, expr: &Expr) -> Option<Kind> {
        self.scope.get(names::of_expr(expr)?).copied()
    }

    /// Binds a pattern's names, whose `value` may be known to be a `Number`, a `Tensor` or fit to be `Replaced`.
    fn bind(&mut self, pattern: &Pat, value: Option<Kind>) {
        let ty = if let Pat::Type(typed) = pattern { Some(&*typed.ty) } else { None };
        let is_number = value == Some(Kind::Number) || ty.and_then(names::of_type).is_some_and(names::is_number);
        let is_borrowed = matches!(ty, Some(syn::Type::Reference(reference)) if reference.mutability.is_some());
        let owned = ty.filter(|ty| !matches!(ty, syn::Type::Reference(_)));
        let is_tensor =
            value == Some(Kind::Tensor) || owned.is_some_and(|ty| matches!(Type::new(ty), Ok(Type::Tensor(_))));
        for binding in names::bound_by(pattern) {
            let kind = match (is_number, is_tensor, is_borrowed || binding.mutability.is_some()) {
                (true, ..) => Kind::Number,
                (_, true, _) => Kind::Tensor,
                (.., true) if value == Some(Kind::Replaced) && self.replaced.contains(&binding.ident) => Kind::Replaced,
                (.., true) => Kind::Mutable,
                _ => Kind::Other,
            };
            self.scope.bind(&binding.ident, kind);
        }
    }

    /// Whether an expression is certainly a tensor.
    fn is_tensor(&self, expr: &Expr) -> bool {
        match names::peel(expr) {
            Expr::Binary(binary) => {
                forms::matmul(binary).is_some()
                    || forms::operator_name(&binary.op).is_some()
                        && (self.is_tensor(&binary.left) || self.is_host(&binary.left) && self.is_tensor(&binary.right))
            }
            Expr::Cast(cast) => self.is_tensor(&cast.expr),
            Expr::Index(index) => self.is_tensor(&index.expr),
            other => matches!(self.kind(other), Some(Kind::Tensor | Kind::Variable)),
        }
    }

    /// Whether an expression is certainly a host scalar, or a range of them.
    fn is_host(&self, expr: &Expr) -> bool {
        match names::peel(expr) {
            Expr::Lit(_) => true,
            Expr::Path(path) => match self.kind(expr) {
                Some(kind) => kind == Kind::Number,
                None => path.path.segments.last().is_some_and(|last| names::is_upper_case(&last.ident)),
            },
            Expr::Unary(unary) => self.is_host(&unary.expr),
            Expr::Binary(binary) => self.is_host(&binary.left) && self.is_host(&binary.right),
            Expr::Cast(cast) => self.is_host(&cast.expr) && names::of_type(&cast.ty).is_some_and(names::is_number),
            Expr::Range(range) => range.start.iter().chain(&range.end).all(|end| self.is_host(end)),
            _ => false,
        }
    }

    /// A rewritten copy.
    fn rewritten(&mut self, expr: &Expr) -> Expr {
        let mut expr = expr.clone();
        self.visit_expr_mut(&mut expr);
        expr
    }

    fn scoped(&mut self, visit: impl FnOnce(&mut Self)) {
        let mark = self.scope.enter();
        visit(self);
        self.scope.leave(mark);
    }

    fn as_constant(&mut self, visit: impl FnOnce(&mut Self)) {
        let is_const = std::mem::replace(&mut self.is_const, true);
        visit(self);
        self.is_const = is_const;
    }

    /// What replaces an expression, unless it stays as it is but for its parts.
    fn replacement(&mut self, expr: &Expr) -> Result<Option<TokenStream>> {
        if self.is_const && !matches!(expr, Expr::Path(_)) {
            return Ok(None);
        }
        if let Some(marked) = self.marked_expression(expr)? {
            return Ok(Some(marked));
        }
        Ok(match expr {
            Expr::Assign(assign) => Some(self.assignment(&assign.left, &assign.eq_token, &assign.right)?),
            Expr::Binary(binary) if forms::is_compound(&binary.op) => {
                Some(self.assignment(&binary.left, &binary.op, &binary.right)?)
            }
            Expr::Binary(binary) => self.binary(binary),
            Expr::Call(call) => Some(self.call(call)?),
            Expr::Cast(cast) => self.cast(cast)?,
            Expr::Index(index) => Some(self.index(index)?),
            Expr::MethodCall(call) => Some(self.method_call(call)?),
            Expr::Path(_) => match self.kind(expr) {
                Some(Kind::Variable) => Some(quote::quote_spanned!(types::start(expr)=> __popart::current(#expr))),
                Some(_) => None,
                None => types::literal_data_type(expr),
            },
            Expr::Reference(reference) if reference.mutability.is_some() => {
                let place = self.place(&reference.expr);
                Some(quote!((&mut #place)))
            }
            _ => None,
        })
    }

    /// What reports the numbers and constants that a statement's conditions name, for an export to try as sizes.
    fn thresholds(&self, statement: &Stmt) -> Option<Stmt> {
        let mut paths = thresholds::paths(statement);
        paths.retain(|path| self.is_host(path));
        // What a `cfg` leaves out may name what doesn't exist.
        if paths.is_empty() || self.is_const || names::within(quote!(#statement)).iter().any(|word| word == "cfg") {
            return None;
        }
        let note = |path| quote::quote_spanned!(types::start(path)=> __popart::ByRef(&#path).note(););
        Some(Stmt::Item(syn::Item::Verbatim(paths.iter().map(note).collect())))
    }

    /// The condition of an `if` or a `while`, which must be known on the host.
    fn condition(&mut self, condition: &mut Expr) {
        let is_plain = self.is_const
            || self.is_host(condition)
            || names::within(quote!(#condition)).iter().any(|word| word == "let");
        let span = types::start(condition);
        self.visit_expr_mut(condition);
        if !is_plain {
            *condition = Expr::Verbatim(quote::quote_spanned!(span=> __popart::host_condition(#condition)));
        }
    }
}

impl VisitMut for Body<'_> {
    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        match self.replacement(expr) {
            Ok(Some(tokens)) => *expr = Expr::Verbatim(tokens),
            Ok(None) => visit_mut::visit_expr_mut(self, expr),
            Err(error) => *expr = Expr::Verbatim(error.into_compile_error()),
        }
    }

    fn visit_macro_mut(&mut self, call: &mut syn::Macro) {
        if let Some(tokens) = self.macro_input(call) {
            call.tokens = tokens;
        }
    }

    fn visit_expr_const_mut(&mut self, block: &mut syn::ExprConst) {
        self.as_constant(|body| visit_mut::visit_expr_const_mut(body, block));
    }

    fn visit_expr_repeat_mut(&mut self, array: &mut syn::ExprRepeat) {
        self.visit_expr_mut(&mut array.expr);
        self.as_constant(|body| body.visit_expr_mut(&mut array.len));
    }

    fn visit_generic_argument_mut(&mut self, argument: &mut syn::GenericArgument) {
        self.as_constant(|body| visit_mut::visit_generic_argument_mut(body, argument));
    }

    fn visit_block_mut(&mut self, block: &mut Block) {
        // After a `use`, a name may mean something else than it does to the shape check.
        let outer = (self.sets_flags, self.has_local_items);
        self.sets_flags &= !block.stmts.iter().any(|statement| matches!(statement, Stmt::Item(syn::Item::Use(_))));
        self.has_local_items |= block.stmts.iter().any(|statement| match statement {
            Stmt::Macro(call) => !call.mac.path.get_ident().is_some_and(desugar::takes_graph_code),
            Stmt::Item(item) => !matches!(item, syn::Item::Const(_) | syn::Item::Enum(_) | syn::Item::Type(_)),
            _ => false,
        });
        self.scoped(|body| {
            for statement in std::mem::take(&mut block.stmts) {
                let failed = |error: syn::Error| Stmt::Item(syn::Item::Verbatim(error.into_compile_error()));
                block.stmts.extend(body.thresholds(&statement));
                block.stmts.push(body.statement(statement).unwrap_or_else(failed));
            }
        });
        (self.sets_flags, self.has_local_items) = outer;
    }

    fn visit_expr_closure_mut(&mut self, closure: &mut syn::ExprClosure) {
        // A closure that captures nothing may be meant as a `fn`, and so mustn't capture a flag.
        let own = Vec::from_iter(closure.inputs.iter().flat_map(names::bound_by).map(|binding| binding.ident.clone()));
        let is_outer = |name: &syn::Ident| !own.contains(name) && self.scope.get(name).is_some();
        let (captures, sets_flags) = (forms::variables(&closure.body).iter().any(is_outer), self.sets_flags);
        self.sets_flags &= captures;
        self.scoped(|body| {
            closure.inputs.iter().for_each(|input| body.bind(input, None));
            visit_mut::visit_expr_closure_mut(body, closure);
        });
        self.sets_flags = sets_flags;
    }

    fn visit_expr_for_loop_mut(&mut self, each: &mut syn::ExprForLoop) {
        let counts = match names::peel(&each.expr) {
            Expr::Array(array) => array.elems.iter().all(|item| self.is_host(item)),
            other => matches!(other, Expr::Range(_)),
        };
        self.visit_attributes_mut(&mut each.attrs);
        self.visit_expr_mut(&mut each.expr);
        self.scoped(|body| {
            body.bind(&each.pat, counts.then_some(Kind::Number));
            body.visit_block_mut(&mut each.body);
        });
    }

    fn visit_expr_if_mut(&mut self, branch: &mut syn::ExprIf) {
        self.visit_attributes_mut(&mut branch.attrs);
        self.scoped(|body| {
            body.condition(&mut branch.cond);
            body.visit_block_mut(&mut branch.then_branch);
        });
        if let Some((_, otherwise)) = &mut branch.else_branch {
            self.visit_expr_mut(otherwise);
        }
    }

    fn visit_expr_while_mut(&mut self, repeat: &mut syn::ExprWhile) {
        self.visit_attributes_mut(&mut repeat.attrs);
        self.scoped(|body| {
            body.condition(&mut repeat.cond);
            body.visit_block_mut(&mut repeat.body);
        });
    }

    fn visit_expr_let_mut(&mut self, binding: &mut syn::ExprLet) {
        self.visit_expr_mut(&mut binding.expr);
        self.bind(&binding.pat, None);
    }

    fn visit_arm_mut(&mut self, arm: &mut Arm) {
        self.scoped(|body| {
            body.bind(&arm.pat, None);
            visit_mut::visit_arm_mut(body, arm);
        });
    }

    fn visit_field_value_mut(&mut self, field: &mut syn::FieldValue) {
        self.visit_expr_mut(&mut field.expr);
        if matches!(field.expr, Expr::Verbatim(_)) {
            field.colon_token.get_or_insert_default();
        }
    }

    fn visit_pat_mut(&mut self, pattern: &mut Pat) {
        Erase(&self.context.private).visit_pat_mut(pattern);
    }

    fn visit_type_mut(&mut self, ty: &mut syn::Type) {
        Erase(&self.context.private).visit_type_mut(ty);
    }

    fn visit_attributes_mut(&mut self, attributes: &mut Vec<Attribute>) {
        attributes.retain(|attribute| !attribute.path().is_ident(forms::UNCHECKED));
    }
}
