//! The compile-time shape check: an abstract interpretation of a function's body, written out as a constant.
//!
//! The constant is one flat list of `let`s, each holding what is known of an expression. When a shape rule refuses its
//! operands, evaluation panics with the span of the user's token, so there is one error at most. A correct program must
//! never be refused, so whatever can't be followed is unknown, and errors are ignored in code that might never run.

mod control;
mod expressions;

use std::cell::RefCell;

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Block, Expr, Item, Local, Pat, Stmt};

use super::context::Context;
use super::forms;
use super::function::Function;
use super::lookup::Lookups;
use crate::paths::local;
use crate::syntax::names::{self, Scope};
use crate::syntax::signature::{self, Role};
use crate::syntax::types::{self, Type};
use crate::syntax::{intern, values};

/// The variable that holds an expression's `Value`, unless nothing is known of it.
type Known = Option<Ident>;

struct Checker<'a> {
    context: &'a Context,
    function: &'a Function,
    lets: Vec<TokenStream>,
    lookups: &'a mut Lookups,
    /// The Rust constants that it mentions. Each is read once, since that costs the compiler much.
    constants: RefCell<Vec<syn::Path>>,
    scope: Scope<Binding>,
    /// A `bool` that says whether the code being checked can run.
    live: TokenStream,
    /// What `return` must give, which is unknown in a closure.
    result: Known,
}

#[derive(Clone, Default)]
struct Binding {
    value: Known,
    /// Whether it is a `var`, a `buffer` or a `state`, whose type no assignment changes.
    is_variable: bool,
    /// Whether a method might change it.
    is_mutable: bool,
    /// Whether the caller chooses its value, so that both sides of a branch on it can run.
    is_free: bool,
}

/// The constant's statements.
pub fn expand(function: &Function, context: &Context, lookups: &mut Lookups) -> Option<TokenStream> {
    if function.item.attrs.iter().any(|attribute| attribute.path().is_ident(forms::UNCHECKED)) {
        return None;
    }
    let (lets, constants, scope) = Default::default();
    let mut checker = Checker { context, function, lets, lookups, constants, scope, live: quote!(true), result: None };
    checker.enter();
    let mut block = (*function.item.block).clone();
    return_from_branches(&mut block);
    checker.block(&block);
    let lets = checker.lets;
    let constants = checker.constants.into_inner().into_iter().enumerate().map(|(index, path)| {
        let (variable, value) = (constant_variable(index), values::read(&path));
        quote!(let #variable = #value;)
    });
    Some(quote!(#(#constants)* #(#lets)*))
}

impl Checker<'_> {
    /// Binds the parameters, and the names that their types bind.
    fn enter(&mut self) {
        let function = self.function;
        for (name, role) in &function.signature.names {
            let value = self.define(signature::open_value(name, *role));
            self.scope.bind(name, Binding { value: Some(value), is_free: true, ..Binding::default() });
        }
        for (parameter, written) in function.parameters().filter(|(parameter, _)| parameter.ty.is_host()) {
            let text = names::text(&parameter.name);
            let number = names::of_type(&written.ty).filter(|ty| names::is_number(ty));
            let variant = number.map(|ty| if ty == "usize" { quote!(Named(#text)) } else { quote!(Number) });
            let value = variant.map(|variant| self.define(quote!(__popart::Value::#variant)));
            self.bind(&written.pat, value, true);
        }
        for (parameter, written) in function.parameters().filter(|(parameter, _)| !parameter.ty.is_host()) {
            let value = self.declared(&parameter.ty);
            self.bind(&written.pat, value, matches!(parameter.ty, Type::Optional(_) | Type::List(_)));
        }
        self.result = self.declared(&function.signature.result);
    }

    fn define(&mut self, value: TokenStream) -> Ident {
        let variable = local(self.lets.len());
        self.lets.push(quote!(let #variable = #value;));
        variable
    }

    /// Runs a shape rule. If it refuses, the error names `op` and underlines the tokens of `blame`.
    fn apply_rule(&mut self, op: &str, verdict: &TokenStream, blame: &impl ToTokens) -> Known {
        let last = blame.to_token_stream().into_iter().last().map_or_else(Span::call_site, |it| it.span());
        let (live, callee) = (&self.live, quote_spanned!(types::start(blame)=> __popart::shape_check::enforce));
        // An error's underline runs from the span of the callee to that of its brackets.
        let outputs = self.define(quote_spanned!(last=> #callee(#live, #op, #verdict)));
        Some(self.define(quote!(#outputs.value())))
    }

    /// What a type says of a value.
    fn declared(&mut self, ty: &Type) -> Known {
        let value = match ty {
            Type::Tensor(tensor) => {
                let meaning = |expr: &Expr, role| match role {
                    Role::Element => signature::constant_meaning(expr, role, &|expr| self.local(expr)),
                    _ => values::of(expr, &|expr| self.known(expr)),
                };
                let shape = signature::declared(tensor, None, &meaning);
                quote!(__popart::Value::Tensor(#shape))
            }
            Type::Optional(inner) => return self.declared(inner),
            Type::Tuple(items) => {
                let items: Vec<_> = items.iter().map(|item| or_unknown(self.declared(item))).collect();
                quote!(__popart::Value::List(&[#(#items),*]))
            }
            Type::List(_) | Type::Host => return None,
        };
        Some(self.define(value))
    }

    /// The value of a local name or of a Rust constant.
    fn known(&self, expr: &Expr) -> Option<TokenStream> {
        let Expr::Path(path) = expr else { return None };
        self.local(expr).or_else(|| Some(self.constant(values::constant(path)?)))
    }

    /// The value of a local name, or of something else that a constant outside the function can't name.
    fn local(&self, expr: &Expr) -> Option<TokenStream> {
        let Expr::Path(path) = expr else { return None };
        match self.scope.get(&path.path.segments.first()?.ident) {
            Some(binding) if path.path.segments.len() == 1 => Some(or_unknown(binding.value.clone())),
            Some(_) => Some(values::unknown()),
            None => self.function.generic_value(expr),
        }
    }

    fn constant(&self, path: &syn::Path) -> TokenStream {
        constant_variable(intern(&mut self.constants.borrow_mut(), path.clone(), types::written)).into_token_stream()
    }

    /// Checks a value against its declared type, and merges what is known of the two.
    fn conform(&mut self, what: &str, value: Known, declared: Known, blame: &impl ToTokens) -> Known {
        match (value, declared) {
            (Some(value), Some(declared)) => self.apply_rule(
                &self.function.name(),
                &quote!(__popart::shape_check::annotate(#what, #value, #declared)),
                blame,
            ),
            (value, declared) => value.or(declared),
        }
    }

    /// Checks a value that the function returns.
    fn check_result(&mut self, value: Known, blame: &impl ToTokens) {
        self.conform("the result", value, self.result.clone(), blame);
    }

    fn block(&mut self, block: &Block) -> Known {
        let mark = self.scope.enter();
        let value = self.block_contents(block);
        self.scope.leave(mark);
        value
    }

    fn block_contents(&mut self, block: &Block) -> Known {
        for statement in &block.stmts {
            // Items are in scope throughout their block, so they are bound before any statement is checked.
            let Stmt::Item(item) = statement else { continue };
            match item {
                Item::Const(syn::ItemConst { ident, .. })
                | Item::Static(syn::ItemStatic { ident, .. })
                | Item::Enum(syn::ItemEnum { ident, .. })
                | Item::Struct(syn::ItemStruct { ident, .. })
                | Item::Type(syn::ItemType { ident, .. })
                | Item::Fn(syn::ItemFn { sig: syn::Signature { ident, .. }, .. }) => {
                    self.scope.bind(ident, Binding::default())
                }
                // A `use` or a macro may shadow any name, so nothing in this block can be checked.
                _ => return self.skip(|changes| syn::visit::Visit::visit_block(changes, block)),
            }
        }
        for statement in &block.stmts {
            if let Stmt::Item(Item::Const(constant)) = statement
                && forms::conditions(&constant.attrs).is_empty()
            {
                let value = self.define(values::of(&constant.expr, &|expr| self.known(expr)));
                self.scope.bind(&constant.ident, Binding { value: Some(value), ..Binding::default() });
            }
        }
        block.stmts.iter().fold(None, |_, statement| self.statement(statement))
    }

    fn statement(&mut self, statement: &Stmt) -> Known {
        let is_off = forms::has_attribute(statement.to_token_stream(), |name| name == forms::UNCHECKED);
        let is_conditional = forms::has_attribute(statement.to_token_stream(), |name| name == "cfg");
        match statement {
            Stmt::Item(_) => None,
            Stmt::Macro(call) => self.macro_call(&call.mac),
            Stmt::Expr(expr, semicolon) if !is_off && !is_conditional => {
                self.expr(expr).filter(|_| semicolon.is_none())
            }
            Stmt::Local(binding) if !is_off && !is_conditional => self.binding(binding, true),
            _ => {
                self.skip(|changes| syn::visit::Visit::visit_stmt(changes, statement));
                match statement {
                    Stmt::Local(binding) if is_conditional => self.bind(&binding.pat, None, false),
                    Stmt::Local(binding) => drop(self.binding(binding, false)),
                    _ => {}
                }
                None
            }
        }
    }

    fn binding(&mut self, binding: &Local, is_checked: bool) -> Known {
        let is_variable = forms::declaration(binding).is_some();
        let init = binding.init.as_ref().filter(|_| is_checked && !is_variable).map(|init| &*init.expr);
        let (mut value, is_free) = (init.and_then(|init| self.expr(init)), init.is_some_and(|init| self.is_free(init)));
        if let Pat::Type(typed) = &binding.pat {
            let declared = Type::new(&typed.ty).ok().and_then(|ty| self.declared(&ty));
            if let Some(init) = binding.init.as_ref().filter(|_| is_checked && is_variable)
                && let Some(lengths) = values::array_lengths(&init.expr)
            {
                let shape = quote!(__popart::Shape::scalar(__popart::None) #(.push(__popart::Dim::Known(#lengths)))*);
                let (array, name) =
                    (self.define(quote!(__popart::Value::Tensor(#shape))), forms::binding_name(&typed.pat));
                self.conform(&format!("the initial value of {name}"), Some(array), declared.clone(), &init.expr);
            }
            value = self.conform(&forms::binding_name(&typed.pat), value, declared, &typed.pat);
        }
        self.bind(&binding.pat, value, is_free);
        for name in names::bound_by(&binding.pat).into_iter().filter(|_| is_variable) {
            self.scope.get_mut(&name.ident).into_iter().for_each(|binding| binding.is_variable = true);
        }
        None
    }

    fn bind(&mut self, pattern: &Pat, value: Known, is_free: bool) {
        let items = match pattern {
            Pat::Type(typed) => return self.bind(&typed.pat, value, is_free),
            Pat::Paren(inner) => return self.bind(&inner.pat, value, is_free),
            Pat::TupleStruct(some) if some.path.is_ident("Some") && some.elems.len() == 1 => {
                return self.bind(&some.elems[0], value, is_free);
            }
            Pat::Tuple(syn::PatTuple { elems, .. }) | Pat::Slice(syn::PatSlice { elems, .. })
                if !elems.iter().any(forms::is_rest) =>
            {
                elems
            }
            _ => {
                let value = value.filter(|_| matches!(pattern, Pat::Ident(name) if name.subpat.is_none()));
                for name in names::bound_by(pattern) {
                    let is_mutable = name.mutability.is_some();
                    self.scope
                        .bind(&name.ident, Binding { value: value.clone(), is_variable: false, is_mutable, is_free });
                }
                return;
            }
        };
        for (index, item) in items.iter().enumerate() {
            let value = value.as_ref().map(|tuple| self.define(quote!(#tuple.part(#index))));
            self.bind(item, value, is_free);
        }
    }
}

fn constant_variable(index: usize) -> Ident {
    local(format_args!("constant_{index}"))
}

fn or_unknown(value: Known) -> TokenStream {
    value.map_or_else(values::unknown, ToTokens::into_token_stream)
}

/// Has each branch of a function's last expression `return` its value, so that each is checked as the result.
fn return_from_branches(block: &mut Block) {
    fn visit(expr: &mut Expr) {
        match expr {
            Expr::Block(block) if block.label.is_none() => return_from_branches(&mut block.block),
            Expr::If(branch) => {
                return_from_branches(&mut branch.then_branch);
                branch.else_branch.iter_mut().for_each(|(_, otherwise)| visit(otherwise));
            }
            Expr::Match(choice) => choice.arms.iter_mut().for_each(|arm| visit(&mut arm.body)),
            _ => {
                let value = Some(Box::new(std::mem::replace(expr, Expr::PLACEHOLDER)));
                *expr = Expr::Return(syn::ExprReturn { attrs: vec![], return_token: Default::default(), expr: value });
            }
        }
    }
    if let Some(Stmt::Expr(last, None)) = block.stmts.last_mut() {
        visit(last);
    }
}
