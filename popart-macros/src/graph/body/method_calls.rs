//! Method calls. One with named arguments is an op's. Any other stays as it is, and a trait makes it an op's on a tensor.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::visit_mut::VisitMut;
use syn::{Expr, ExprMethodCall, Result};

use super::Body;
use crate::graph::{forms, methods};
use crate::syntax::names;

impl Body<'_> {
    pub(super) fn method_call(&mut self, call: &ExprMethodCall) -> Result<TokenStream> {
        let (mut rewritten, span) = (call.clone(), call.method.span());
        self.visit_attributes_mut(&mut rewritten.attrs);
        rewritten.turbofish.iter_mut().for_each(|list| self.visit_angle_bracketed_generic_arguments_mut(list));
        let is_op = forms::must_be_op(call);
        let receiver = match !is_op && self.is_changeable(&call.receiver) {
            true => self.place(&call.receiver),
            false => self.rewritten(&call.receiver),
        };
        let mut arguments = self.arguments(&call.args, is_op || self.is_tensor(&call.receiver))?;
        if is_op {
            arguments.positional.insert(0, names::peel(&receiver).into_token_stream());
            let (op, attrs) = (methods::op(&call.method), &rewritten.attrs);
            let call = arguments.through(&quote_spanned!(span=> __popart::identified(__popart::Name::<#op>)), span);
            return Ok(quote!(#(#attrs)* #call));
        }
        *rewritten.receiver = receiver;
        rewritten.args = Punctuated::from_iter([Expr::Verbatim(arguments.with_pairs())]);
        let is_overloaded = self.context.methods.as_ref().is_some_and(|all| all.is_overloaded(&call.method));
        Ok(if is_overloaded { self.overloaded(rewritten, call) } else { rewritten.into_token_stream() })
    }

    /// Picks the trait for this number of arguments, in case the op takes several of the numbers that this function uses.
    ///
    /// A value gets the type that has only that trait. A host's place can't be passed through anything, so a name gets the trait
    /// in a block. That drops temporaries sooner, so it must have none.
    fn overloaded(&self, mut rewritten: ExprMethodCall, written: &ExprMethodCall) -> TokenStream {
        let (count, receiver) = (written.args.len(), names::peel(&written.receiver));
        let is_place = matches!(receiver, Expr::Field(_) | Expr::Index(_) | Expr::Path(_) | Expr::Unary(_));
        if !is_place || self.is_tensor(receiver) {
            let receiver = &rewritten.receiver;
            *rewritten.receiver = Expr::Verbatim(quote!(#receiver.__overloaded::<#count>()));
        } else if !written.args.iter().chain([receiver]).any(may_borrow) {
            let own = methods::for_one_call(&written.method, count);
            return quote!(({ #own #rewritten }));
        }
        rewritten.into_token_stream()
    }
}

/// Whether an expression may borrow a temporary.
fn may_borrow(expr: &Expr) -> bool {
    struct Borrows(bool);
    impl Visit<'_> for Borrows {
        fn visit_expr(&mut self, expr: &Expr) {
            let is_value = |base: &Expr| matches!(names::peel(base), Expr::Call(_));
            self.0 |= match expr {
                Expr::Macro(_) | Expr::MethodCall(_) | Expr::Reference(_) => true,
                Expr::Field(field) => is_value(&field.base),
                Expr::Index(index) => is_value(&index.expr),
                Expr::Unary(unary) => is_value(&unary.expr),
                _ => false,
            };
            visit::visit_expr(self, expr);
        }
    }
    let mut borrows = Borrows(false);
    borrows.visit_expr(expr);
    borrows.0
}
