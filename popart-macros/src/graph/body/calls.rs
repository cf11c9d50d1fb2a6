//! Calls with named arguments, and lists of lengths.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::punctuated::Punctuated;
use syn::visit_mut::VisitMut;
use syn::{Error, Expr, ExprCall, ExprMethodCall, Macro, Result, Token};

use super::{Body, Kind};
use crate::graph::forms;
use crate::syntax::{names, types};

/// Rewritten arguments.
struct Arguments {
    positional: Vec<TokenStream>,
    named: Vec<(Ident, TokenStream)>,
}

impl Arguments {
    /// The arguments of something other than an op, such as a loaded model: the named ones are a last slice of pairs.
    fn with_pairs(&self) -> TokenStream {
        let pairs = self.named.iter().map(|(name, value)| {
            let name = names::text(name);
            quote!((#name, __popart::Tensor::from(#value)))
        });
        let pairs = (!self.named.is_empty()).then(|| quote!(&[#(#pairs),*]));
        let all = self.positional.iter().chain(&pairs);
        quote!(#(#all),*)
    }
}

impl Body<'_> {
    pub(super) fn call(&mut self, call: &ExprCall) -> Result<TokenStream> {
        let (mut arguments, span, mut attrs) =
            (self.arguments(&call.args)?, types::start(&call.func), call.attrs.clone());
        self.visit_attributes_mut(&mut attrs);
        let op = forms::function_path(&call.func).filter(|_| self.kind(&call.func).is_none());
        // An op takes a list of any integers, which leaves nothing to tell the type of an empty one.
        let values = arguments.positional.iter_mut().chain(arguments.named.iter_mut().map(|(_, value)| value));
        values.filter(|value| op.is_some() && value.to_string() == "[]").for_each(|empty| *empty = quote!([0; 0]));
        let rewritten = match op {
            Some(function) if !arguments.named.is_empty() && self.context.defines(function) => {
                let message =
                    format!("`{}` is a graph function, and only ops take named arguments", types::written(function));
                return Err(Error::new(arguments.named[0].0.span(), message));
            }
            Some(op) if !arguments.named.is_empty() => {
                let positional = &arguments.positional;
                let named = arguments.named.iter();
                let named = named.map(|(name, value)| quote_spanned!(name.span()=> .named(#op::#name, #value)));
                quote_spanned!(span=> __popart::arguments(#op::__Twin) #(.next(#positional))* #(#named)* .apply())
            }
            _ => {
                let callee = if op.is_some() { (*call.func).clone() } else { self.rewritten(&call.func) };
                let method = (!arguments.named.is_empty()).then(|| quote_spanned!(span=> .call));
                let list = arguments.with_pairs();
                quote_spanned!(call.paren_token.span.join()=> #callee #method (#list))
            }
        };
        Ok(quote!(#(#attrs)* #rewritten))
    }

    pub(super) fn method_call(&mut self, call: &ExprMethodCall) -> Result<TokenStream> {
        let mut rewritten = call.clone();
        self.visit_attributes_mut(&mut rewritten.attrs);
        rewritten.turbofish.iter_mut().for_each(|list| self.visit_angle_bracketed_generic_arguments_mut(list));
        *rewritten.receiver = if self.is_changeable(&call.receiver) {
            self.place(&call.receiver)
        } else {
            self.rewritten(&call.receiver)
        };
        rewritten.args = Punctuated::from_iter([Expr::Verbatim(self.arguments(&call.args)?.with_pairs())]);
        Ok(rewritten.into_token_stream())
    }

    /// `vec!` is the one macro whose input is graph code.
    pub(super) fn vec(&mut self, call: &Macro) -> Option<TokenStream> {
        let tokens = &call.tokens;
        let list: Expr = syn::parse2(quote!([#tokens])).ok().filter(|_| call.path.is_ident("vec"))?;
        let (name, list) = (&call.path, self.rewritten(&list));
        Some(quote!(#name! #list))
    }

    fn arguments(&mut self, list: &Punctuated<Expr, Token![,]>) -> Result<Arguments> {
        let mut arguments = Arguments { positional: Vec::new(), named: Vec::new() };
        for argument in list {
            match forms::named_argument(argument) {
                Some((name, _)) if arguments.named.iter().any(|(earlier, _)| earlier == name) => {
                    return Err(Error::new(name.span(), format!("`{name}` is given twice")));
                }
                Some((name, value)) => arguments.named.push((name.clone(), self.argument(value))),
                None if arguments.named.is_empty() => arguments.positional.push(self.argument(argument)),
                None => return Err(Error::new_spanned(argument, "arguments with no name come before named ones")),
            }
        }
        Ok(arguments)
    }

    /// An array may mix `usize` lengths with negative numbers and with `..lead`, which Rust's would refuse.
    fn argument(&mut self, argument: &Expr) -> TokenStream {
        let Expr::Array(array) = argument else { return self.rewritten(argument).into_token_stream() };
        if array.elems.iter().any(|item| self.spread(item).is_some()) {
            let items = array.elems.iter().map(|item| match self.spread(item) {
                Some(lengths) => quote!(__popart::integers(#lengths)),
                None => {
                    let item = self.rewritten(item);
                    quote!(__popart::integers(#item))
                }
            });
            return quote!([#(#items),*].concat());
        }
        let is_signed = array.elems.iter().any(|item| forms::is_negative(item) && self.is_host(item));
        let items = array.elems.iter().map(|item| match self.rewritten(item) {
            rewritten if !is_signed || forms::is_negative(item) || matches!(item, Expr::Lit(_)) => quote!(#rewritten),
            rewritten => quote!(__popart::ByValue::of(#rewritten).get()),
        });
        let (attrs, items) = (&array.attrs, Vec::from_iter(items));
        quote_spanned!(array.bracket_token.span.join()=> #(#attrs)* [#(#items),*])
    }

    /// The `lead` of `..lead`.
    fn spread<'e>(&self, item: &'e Expr) -> Option<&'e Expr> {
        let Expr::Range(syn::ExprRange { start: None, end: Some(end), .. }) = item else { return None };
        (self.kind(end) == Some(Kind::Lengths)).then_some(end)
    }
}
