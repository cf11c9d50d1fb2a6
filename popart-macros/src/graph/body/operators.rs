//! Operators, casts and `as "name"`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::visit_mut::{self, VisitMut};
use syn::{BinOp, Expr, ExprBinary, ExprCast, ExprUnary, LitStr, Result, UnOp};

use super::{Body, Kind};
use crate::graph::forms;
use crate::paths::local;
use crate::syntax::{names, types};

impl Body<'_> {
    pub(super) fn binary(&mut self, binary: &ExprBinary) -> Option<TokenStream> {
        if let Some((left, span)) = forms::matmul(binary) {
            let (left, right) = (self.operand(left), self.operand(&binary.right));
            return Some(quote_spanned!(span=> __popart::ops::matmul(#left, #right)));
        }
        if let (BinOp::Mul(_), Expr::Unary(ExprUnary { op: UnOp::Deref(star), expr, .. })) = (binary.op, &*binary.right)
            && self.is_no_pointer(expr)
        {
            let message = "there is no `**`: a power is `power(x, 2)`, or `square(x)`";
            return Some(syn::Error::new_spanned(star, message).into_compile_error());
        }
        if matches!(binary.op, BinOp::And(_) | BinOp::Or(_)) {
            return self.logical(binary);
        }
        let starts_on_host = self.is_host(&binary.left);
        let is_plain = starts_on_host && self.is_host(&binary.right) && !self.may_test_a_length(binary);
        if forms::operator_name(&binary.op).is_none() || is_plain {
            return None;
        }
        let (operator, span) = (binary.op, types::start(&binary.op));
        let (left, right) = (self.operand(&binary.left), self.operand(&binary.right));
        if let Some(name) = forms::comparison_name(&operator) {
            let (operands, method) = (quote_spanned!(span=> &(#left), &(#right)), Ident::new(name, span));
            return Some(quote_spanned!(span=> __popart::Compared::of(#operands).#method()));
        }
        if starts_on_host {
            // `2.0 * x` would leave the type of the product open until that of the literal is inferred.
            let variable = local("right");
            let product = located(&quote!(__popart::ByRef(&#variable).lift(#left)), operator, &variable, span);
            return Some(quote!((match #right { #variable => #product })));
        }
        let result = located(&left, operator, &right, span);
        Some(quote!(::core::convert::identity(#result)))
    }

    /// Whether it is certainly a number or a tensor.
    fn is_no_pointer(&self, expr: &Expr) -> bool {
        let is_local = |name: &Ident| self.scope.get(name).is_some();
        self.is_tensor(expr) || self.is_host(expr) && names::within(quote!(#expr)).iter().all(is_local)
    }

    /// `a && b`, with one error of its own where it looks like a mask.
    fn logical(&mut self, binary: &ExprBinary) -> Option<TokenStream> {
        let may_be_mask = |side: &Expr| match names::peel(side) {
            Expr::Binary(inner) if forms::comparison_name(&inner.op).is_some() => !self.is_host(side),
            Expr::MethodCall(call) => self.is_tensor(&call.receiver),
            other => self.is_tensor(other),
        };
        if !may_be_mask(&binary.left) || !may_be_mask(&binary.right) {
            return None;
        }
        let (left, right, operator) = (self.operand(&binary.left), self.operand(&binary.right), binary.op);
        let (checked, variable) =
            (quote_spanned!(types::start(&operator)=> __popart::left_operand(#left)), local("left"));
        Some(quote!((match #checked { #variable => #variable.0 #operator #variable.right(#right) })))
    }

    /// Whether it is a comparison that reads a local.
    fn may_test_a_length(&self, binary: &ExprBinary) -> bool {
        let is_local = |name: &Ident| self.scope.get(name).is_some();
        forms::comparison_name(&binary.op).is_some() && names::within(quote!(#binary)).iter().any(is_local)
    }

    /// A rewritten copy, without parentheses that its new place doesn't need.
    pub(super) fn operand(&mut self, expr: &Expr) -> Expr {
        self.rewritten(names::peel(expr))
    }

    pub(super) fn cast(&mut self, cast: &ExprCast) -> Result<Option<TokenStream>> {
        let span = cast.as_token.span;
        if let Some(name) = forms::scope_name(cast) {
            return Ok(Some(self.named(&cast.expr, &name?)));
        }
        if matches!(&*cast.ty, syn::Type::Macro(call) if call.mac.path.is_ident("format")) {
            let message = "the string after `as` is a format string already: write `as \"layer.{i}\"`";
            return Err(syn::Error::new_spanned(&cast.ty, message));
        }
        let Some(target) = names::of_type(&cast.ty) else { return Ok(None) };
        let data_type = match (self.scope.get(target), names::data_type(target)) {
            (Some(kind), _) if *kind == Kind::Element || names::is_lower_case(target) => {
                quote_spanned!(target.span()=> __popart::cast_target(#target))
            }
            (_, Some(variant)) => quote!(__popart::DataType::#variant),
            _ => return Ok(None),
        };
        if !names::is_number(target) {
            let value = self.operand(&cast.expr);
            return Ok(Some(quote_spanned!(span=> __popart::ops::cast(#value, #data_type))));
        }
        if self.is_host(&cast.expr) {
            return Ok(None);
        }
        let (value, variable, kind) = (self.operand(&cast.expr), local("value"), local("kind"));
        let on_host = quote!(#kind.host(#variable) as #target);
        let finish = quote_spanned!(span=> #kind.finish(#on_host, #data_type));
        Ok(Some(quote! {
            (match #value {
                #variable => {
                    let #kind = __popart::ByRef(&#variable).kind();
                    #finish
                }
            })
        }))
    }

    /// `value as "name"`. The arguments of a call that have names of their own are evaluated first, outside this one,
    /// so that writing a binding's value in its place renames no weight.
    fn named(&mut self, value: &Expr, name: &LitStr) -> TokenStream {
        let (mut value, mut hoisted) = (names::peel(value).clone(), Hoisted(Vec::new()));
        if let Expr::Call(_) | Expr::MethodCall(_) = value {
            hoisted.visit_expr_mut(&mut value);
        }
        let arguments: Vec<Expr> = hoisted.0.iter().map(|argument| self.rewritten(argument)).collect();
        let variables = (0..arguments.len()).map(Hoisted::variable);
        self.visit_expr_mut(&mut value);
        let (text, result, closure) = (local("name"), local("result"), quote!(|| #value));
        let call = quote_spanned!(name.span()=> __popart::named(&#text, #closure));
        quote!(({
            let (#(#variables,)* #text,) = (#(#arguments,)* ::std::format!(#name),);
            let #result = #call;
            __popart::ByRef(&#result).name(&#text);
            #result
        }))
    }
}

/// `left + right` with the span of the operator, which parentheses around each side give it.
pub(super) fn located(
    left: &impl quote::ToTokens,
    operator: syn::BinOp,
    right: &impl quote::ToTokens,
    span: Span,
) -> TokenStream {
    quote_spanned!(span=> (#left) #operator (#right))
}

/// Takes the named expressions out of a call's arguments, and leaves variables.
struct Hoisted(Vec<Expr>);

impl Hoisted {
    fn variable(index: usize) -> Ident {
        local(format_args!("named_{index}"))
    }
}

impl VisitMut for Hoisted {
    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        match expr {
            Expr::Cast(cast) if forms::scope_name(cast).is_some() => {
                let variable = Self::variable(self.0.len());
                self.0.push(std::mem::replace(expr, syn::parse_quote!(#variable)));
            }
            Expr::Block(_) | Expr::Closure(_) | Expr::If(_) | Expr::Match(_) => {}
            Expr::ForLoop(_) | Expr::Loop(_) | Expr::While(_) => {}
            _ => visit_mut::visit_expr_mut(self, expr),
        }
    }
}
