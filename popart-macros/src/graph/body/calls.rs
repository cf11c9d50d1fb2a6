//! Calls of functions, their named arguments, and lists of lengths.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::punctuated::Punctuated;
use syn::visit_mut::VisitMut;
use syn::{Error, Expr, ExprCall, Result, Token};

use super::{Body, Kind};
use crate::graph::context::Sibling;
use crate::graph::{forms, lookup};
use crate::syntax::keywords::name_type;
use crate::syntax::{names, types};

/// The most arguments with which `Callee` can identify an op.
const MOST_ARGUMENTS: usize = 12;

/// Rewritten arguments.
pub(super) struct Arguments {
    pub positional: Vec<TokenStream>,
    named: Vec<(Ident, TokenStream)>,
}

impl Arguments {
    /// The arguments of something other than an op, such as a loaded model: the named ones are a last slice of pairs.
    pub fn with_pairs(&self) -> TokenStream {
        let pairs = self.named.iter().map(|(name, value)| {
            let name = names::text(name);
            quote!((#name, __popart::Tensor::from(#value)))
        });
        let pairs = (!self.named.is_empty()).then(|| quote!(&[#(#pairs),*]));
        let all = self.positional.iter().chain(&pairs);
        quote!(#(#all),*)
    }

    /// A call through a twin, which can take named arguments. Its errors and its ops have `span`.
    pub fn through(&self, twin: &TokenStream, span: Span) -> TokenStream {
        let (positional, count) = (&self.positional, self.positional.len());
        let twin = quote_spanned!(span=> __popart::allowed(#twin, __popart::Count::<#count, true>));
        let named = self.named.iter().map(|(name, value)| {
            let key = name_type(name, name.span());
            quote_spanned!(name.span()=> .named(#key).set(#value))
        });
        quote_spanned!(span=> #twin.__call(#twin.__arguments() #(.next().set(#positional))* #(#named)* .done()))
    }
}

impl Body<'_> {
    pub(super) fn call(&mut self, call: &ExprCall) -> Result<TokenStream> {
        let (span, mut attrs) = (types::start(&call.func), call.attrs.clone());
        self.visit_attributes_mut(&mut attrs);
        let function = forms::function_path(&call.func).filter(|_| self.kind(&call.func).is_none());
        let arguments = self.arguments(&call.args, function.is_some_and(|it| self.context.sibling(it).is_none()))?;
        if let Expr::Path(syn::ExprPath { path, .. }) = &*call.func
            && !arguments.named.is_empty()
            && let Some(last) = path.segments.last().filter(|last| !last.arguments.is_none())
        {
            return Err(Error::new_spanned(&last.arguments, "a call with named arguments infers its generic ones"));
        }
        let rewritten = match function {
            Some(function) if !arguments.named.is_empty() => {
                arguments.through(&self.with_stand_in(function, lookup::twin(function)), span)
            }
            _ => {
                let callee = match function {
                    Some(function) => self.callee(function, arguments.positional.len()),
                    None => self.rewritten(&call.func).into_token_stream(),
                };
                let method = (!arguments.named.is_empty()).then(|| quote_spanned!(span=> .call));
                let list = arguments.with_pairs();
                quote_spanned!(call.paren_token.span.join()=> #callee #method (#list))
            }
        };
        Ok(quote!(#(#attrs)* #rewritten))
    }

    /// What to call with so many arguments: the function, or for an op with inputs left out, something that takes fewer.
    fn callee(&mut self, path: &syn::Path, count: usize) -> TokenStream {
        let declared = match self.context.sibling(path) {
            _ if count > MOST_ARGUMENTS || count == 0 && self.lookups.flag(path).is_none() => {
                return path.into_token_stream();
            }
            Some(Sibling { has_defaults: true, .. }) => lookup::twin(path),
            None => self.lookups.declared(path),
            Some(_) => return path.into_token_stream(),
        };
        let built_in = self.lookups.built_in(path, quote_spanned!(types::start(path)=> (__Twin, __function)));
        let flag = self.lookups.flag(path).filter(|_| self.sets_flags).map_or(quote!(0), |flag| quote!(#flag));
        let taking = format_ident!("taking_{count}", span = types::start(path));
        let (count, function) =
            (quote!(__popart::Count::<#count, false>), self.with_stand_in(path, lookup::function(path)));
        quote_spanned!(types::start(path)=> __popart::Callee::of(#function, #count, #declared, #built_in).identify(#flag).#taking())
    }

    fn with_stand_in(&mut self, callee: &syn::Path, expression: TokenStream) -> TokenStream {
        if self.has_local_items || self.context.sibling(callee).is_some() {
            return expression;
        }
        self.lookups.with_stand_in(callee, expression)
    }

    /// An op takes a list of any integers, so an empty one is given a type if the callee `may_be_op`.
    pub(super) fn arguments(&mut self, list: &Punctuated<Expr, Token![,]>, may_be_op: bool) -> Result<Arguments> {
        let mut rewritten = |value: &Expr| match value {
            Expr::Array(array) if may_be_op && array.elems.is_empty() => quote!([0; 0]),
            _ => self.argument(value),
        };
        let mut arguments = Arguments { positional: Vec::new(), named: Vec::new() };
        for argument in list {
            match forms::named_argument(argument) {
                Some((name, _)) if arguments.named.iter().any(|(earlier, _)| earlier == name) => {
                    return Err(Error::new(name.span(), format!("`{name}` is given twice")));
                }
                Some((name, value)) => arguments.named.push((name.clone(), rewritten(value))),
                None if arguments.named.is_empty() => arguments.positional.push(rewritten(argument)),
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
