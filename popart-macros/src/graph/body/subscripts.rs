//! Slicing, and assignment to a variable or to part of a tensor.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::visit_mut::VisitMut;
use syn::{Expr, ExprIndex, Result};

use super::operators::located;
use super::{Body, Kind};
use crate::graph::forms::{self, Subscript};
use crate::paths::local;
use crate::syntax::{desugar, names, types};

impl Body<'_> {
    pub(super) fn index(&mut self, index: &ExprIndex) -> Result<TokenStream> {
        let (subscripts, span) = (forms::subscripts(index)?, index.bracket_token.span.open());
        let base = self.operand(&index.expr);
        if self.slices_tensor(index, &subscripts) {
            let subscripts = self.subscripts(&subscripts);
            return Ok(quote_spanned!(span=> __popart::subscript(#base, &#subscripts)));
        }
        let only = self.only_subscript(index, &subscripts[0]);
        Ok(quote_spanned!(span=> (#base).__subscriptable()[#only]))
    }

    /// A lone subscript, in a form that suits a tensor and a host collection alike.
    fn only_subscript(&mut self, index: &ExprIndex, subscript: &Subscript) -> TokenStream {
        match *subscript {
            Subscript::Window { start, length } if !self.is_host(start) => {
                let (start, length) = (self.operand(start), self.operand(length));
                quote!(__popart::ByValue::of(#start).window(#length))
            }
            _ => self.rewritten(&index.index).into_token_stream(),
        }
    }

    /// `name[subscript] = value`, where `name` is a tensor or a host collection.
    fn element_assignment(
        &mut self,
        index: &ExprIndex,
        subscript: &Subscript,
        sign: &impl ToTokens,
        value: &Expr,
    ) -> TokenStream {
        let (value, at, base) = (self.rewritten(value), self.only_subscript(index, subscript), self.place(&index.expr));
        let (new, position, old, span) =
            (local("new"), local("position"), local("old"), index.bracket_token.span.open());
        let store = match forms::compound_operator(sign) {
            Some(_) => {
                let change = quote!(|#old| *#old #sign #new);
                quote_spanned!(span=> #base.__change(#position, #change))
            }
            None => quote_spanned!(span=> #base.__store(#position, #new)),
        };
        quote!({ let (#new, #position) = (#value, #at); #store; })
    }

    /// Whether the base must be a tensor. Otherwise only its type can tell.
    fn slices_tensor(&self, index: &ExprIndex, subscripts: &[Subscript]) -> bool {
        let is_list = matches!(&*index.index, Expr::Call(call) if names::of_expr(&call.func).is_some_and(|f| f == desugar::INDICES));
        is_list || subscripts.iter().any(Subscript::needs_tensor) || self.is_tensor(&index.expr)
    }

    /// An array of `language::Subscript`.
    fn subscripts(&mut self, subscripts: &[Subscript]) -> TokenStream {
        let items = subscripts.iter().map(|subscript| match *subscript {
            Subscript::Ellipsis => quote!(__popart::Subscript::Ellipsis),
            Subscript::NewAxis => quote!(__popart::Subscript::NewAxis),
            Subscript::Window { start, length } => {
                let (start, length) = (self.operand(start), self.operand(length));
                quote!(__popart::Subscript::window(#start, #length))
            }
            Subscript::Range { start, end, inclusive, step } => {
                let last = if inclusive { "through" } else { "until" };
                let parts = [("from", start), (last, end), ("step", step)].map(|(method, part)| {
                    let (span, part) = (types::start(part?), self.operand(part?));
                    let method = proc_macro2::Ident::new(method, span);
                    Some(quote_spanned!(span=> .#method(#part)))
                });
                quote!(__popart::Subscript::Range(__popart::Stride::ALL #(#parts)*))
            }
            Subscript::Other(other) => {
                let other = self.operand(other);
                quote!(__popart::Subscript::new(#other))
            }
        });
        quote!([#(#items),*])
    }

    /// `target = value`, or the same with a `sign` such as `+=`.
    pub(super) fn assignment(&mut self, target: &Expr, sign: &impl ToTokens, value: &Expr) -> Result<TokenStream> {
        let part = match names::peel(target) {
            Expr::Index(index) => Some((index, forms::subscripts(index)?)),
            _ => None,
        };
        if let Some((index, subscripts)) = &part
            && !self.slices_tensor(index, subscripts)
            && matches!(self.kind(&index.expr), Some(Kind::Mutable | Kind::Replaced))
        {
            return Ok(self.element_assignment(index, &subscripts[0], sign, value));
        }
        let part = part.filter(|(index, subscripts)| self.slices_tensor(index, subscripts));
        let whole = part.as_ref().map_or(target, |(index, _)| &index.expr);
        let is_variable = self.kind(whole) == Some(Kind::Variable);
        if part.is_none() && !is_variable {
            let (target, value) = (self.place(target), self.rewritten(value));
            return Ok(quote!(#target #sign #value));
        }

        let (span, new, at) = (types::start(target), local("new"), local("at"));
        let (value, mut old) = (self.rewritten(value), self.rewritten(whole).into_token_stream());
        let mut statements = vec![quote!(let #new = #value;)];
        let before = old.clone();
        if let Some((index, subscripts)) = &part {
            let subscripts = self.subscripts(subscripts);
            statements.push(quote!(let #at = #subscripts;));
            old = quote_spanned!(index.bracket_token.span.open()=> __popart::subscript(#old, &#at));
        }
        if let Some(operator) = forms::compound_operator(sign) {
            let combined = located(&old, operator, &new, types::start(&operator));
            statements.push(quote!(let #new = #combined;));
        }
        let mut updated = new.to_token_stream();
        if let Some((index, _)) = &part {
            updated = quote_spanned!(index.bracket_token.span.open()=> __popart::update(#before, &#at, #new));
        }
        let (name, whole) = (types::written(whole), self.place(whole));
        let store = if is_variable {
            quote_spanned!(span=> __popart::assign(#name, #whole, #updated))
        } else {
            quote!(#whole = #updated)
        };
        Ok(quote!({ #(#statements)* #store; }))
    }

    /// Whether a method called on this expression might change an element of a host collection.
    pub(super) fn is_changeable(&self, expr: &Expr) -> bool {
        match names::peel(expr) {
            Expr::Index(index) => self.is_changeable(&index.expr),
            Expr::Field(field) => self.is_changeable(&field.base),
            _ => self.kind(expr) == Some(Kind::Mutable),
        }
    }

    /// A rewritten copy of an expression that is written to, in which plain indexing stays Rust's.
    pub(super) fn place(&mut self, expr: &Expr) -> Expr {
        let mut place = expr.clone();
        match &mut place {
            Expr::Path(path) => self.visit_attributes_mut(&mut path.attrs),
            Expr::Field(field) => *field.base = self.place(&field.base),
            Expr::Paren(inner) => *inner.expr = self.place(&inner.expr),
            Expr::Index(index) if forms::subscripts(index).is_ok_and(|all| !self.slices_tensor(index, &all)) => {
                *index.expr = self.place(&index.expr);
                self.visit_expr_mut(&mut index.index);
            }
            other => self.visit_expr_mut(other),
        }
        place
    }
}
