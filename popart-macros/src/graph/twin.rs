//! A graph function's twin: the type of the same name, which has `model` and the function's shape rule.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::visit::Visit;
use syn::{Expr, PatType, ReturnType, parse_quote};

use super::context::Context;
use super::defaults;
use super::function::{Function, host_value, turbofish};
use crate::paths::local;
use crate::syntax::keywords::nested;
use crate::syntax::signature::{self, Parameter, Signature};
use crate::syntax::types::{self, Dimension, TensorType, Type};
use crate::syntax::{names, values};

/// The type, and its implementations.
pub fn expand(function: &Function, context: &Context) -> [TokenStream; 2] {
    let (vis, name, private) = (&function.item.vis, &function.item.sig.ident, &context.private);
    let (call, rule, model) = (local("call"), rule(function), model(function, context));
    let summary = format!(" The graph function [`{}()`], as a model.", function.name());
    let is_hidden = |attribute: &syn::Attribute| types::written(&attribute.meta) == "doc(hidden)";
    let hidden = (model.is_none() || function.item.attrs.iter().any(is_hidden)).then(|| quote!(#[doc(hidden)]));
    let mut twin = name.clone();
    twin.set_span(name.span().located_at(proc_macro2::Span::call_site()));
    let declaration = quote! {
        #[doc = #summary]
        #hidden
        #[allow(dead_code, missing_debug_implementations, non_camel_case_types)]
        #vis enum #twin {
            #[doc(hidden)]
            __Twin,
        }
    };
    let parameters = nested((0..function.required()).map(|_| quote!(())));
    let gives_list = matches!(function.signature.result, Type::List(_));
    let protocol = function.has_defaults().then(|| defaults::protocol(function, context));
    let implementations = quote! {
        const _: () = {
            use #private as __popart;

            #[allow(dead_code, deprecated, unused_variables, clippy::all, clippy::pedantic, clippy::nursery)]
            impl #twin {
                #model

                #[doc(hidden)]
                #vis const fn __rule(self, #call: &__popart::Call<'_>) -> __popart::Verdict { #rule }
            }

            #[doc(hidden)]
            impl __popart::Twin for #twin {
                type Parameters = #parameters;
                type IfUsers = Self;
                const GIVES_LIST: bool = #gives_list;
            }

            #protocol
        };
    };
    [declaration, implementations]
}

/// The body of `__rule`, which is the signature.
fn rule(function: &Function) -> TokenStream {
    let (signature, call) = (&function.signature, local("call"));
    let known = |expr: &Expr| signature.known(expr).or_else(|| function.generic_value(expr));
    let (mut given, mut defaulted) = (Vec::new(), Vec::new());
    for (position, (parameter, default)) in signature.parameters.iter().zip(&function.defaults).enumerate() {
        let (variable, name) = (Signature::variable(&parameter.name), names::text(&parameter.name));
        if default.is_none() && function.has_defaults() {
            given.push(quote!(__popart::check!(__popart::expect_once(#call, #position, #name));));
        }
        match (&parameter.ty, default) {
            (Type::Tensor(_), _) => given.push(quote!(let #variable = #call.tensor(#position, #name);)),
            (Type::Host, Some(default)) => {
                let default = values::of(default, &known);
                defaulted.push(quote!(let #variable = #default; let #variable = #call.named(#name, #variable);));
            }
            (_, Some(_)) => given.push(quote!(let #variable = #call.named(#name, __popart::Value::None);)),
            (_, None) => {
                given.push(quote!(let #variable = #call.argument(#position, #name, __popart::Value::Unknown);))
            }
        }
    }
    let meaning = |expr: &Expr, role| signature::constant_meaning(expr, role, &known);
    let (bound, checks, outputs) =
        (signature.bind(), signature.check(&meaning, &signature::propagate), signature.outputs(&meaning));
    quote!(#(#given)* #bound #(#defaulted)* #checks __popart::Accept(#outputs))
}

/// `model`, unless the function's inputs can't be listed or its host values can't be kept.
///
/// Its bounds have a `for<'__any>` so that one that fails is an error where `model` is called, and not here.
fn model(function: &Function, context: &Context) -> Option<TokenStream> {
    let sig = function.rust_signature(context);
    let (slots, mut model) = (local("slots"), Model::default());
    for ((parameter, written), default) in function.parameters().zip(&function.defaults) {
        match parameter.ty {
            Type::Host if default.is_some() => model.arguments.push(None),
            Type::Host => model.keep(&parameter.name, written)?,
            _ if borrows(&written.ty) => return None,
            _ => {
                model.list(function, &names::text(&parameter.name), &parameter.ty, false)?;
                model.arguments.push(Some(quote!(__popart::Slots::take(&mut #slots))));
            }
        }
    }
    if let ReturnType::Type(_, result) = &sig.output {
        let is_nameable = !borrows(result) && !is_opaque(result);
        model.bounds.push(is_nameable.then(|| quote!(for<'__any> #result: __popart::Tensors))?);
    }
    if model.inputs.is_empty() && function.signature.result.is_host() && matches!(sig.output, ReturnType::Type(..)) {
        return None;
    }
    if sig.generics.lifetimes().next().is_some() || sig.unsafety.is_some() || sig.asyncness.is_some() {
        return None;
    }
    model.bounds.extend(sig.generics.type_params().map(|syn::TypeParam { ident, .. }| quote!(#ident: 'static)));

    let Model { parameters, bounds, inputs, kept, arguments } = model;
    let (vis, name, text, generics) = (&function.item.vis, &sig.ident, function.name(), &sig.generics);
    let own_bounds = generics.where_clause.iter().flat_map(|clause| &clause.predicates);
    let (list, turbofish) = (local("inputs"), turbofish(&sig));
    let call = if function.has_defaults() {
        let option = |argument: Option<_>| argument.map_or(quote!(__popart::None), |it| quote!(__popart::Some(#it)));
        defaults::call(function, &sig, &quote!(__popart), arguments.into_iter().map(option))
    } else {
        quote_spanned!(name.span()=> #name #turbofish(#(#arguments),*))
    };
    Some(quote! {
        /// The model whose inputs are the function's tensors. It keeps a copy of each host value.
        #vis fn model #generics (#(#parameters),*) -> __popart::Model where #(#own_bounds,)* #(#bounds),* {
            let #list = ::std::vec![#(#inputs),*];
            #(#kept)*
            __popart::Model::new(#text, #list, ::std::vec::Vec::new(), move |#slots| {
                #[allow(unused_mut)]
                let mut #slots = ::core::iter::IntoIterator::into_iter(#slots);
                __popart::Slots::<__popart::Tensor>::into_list(#call)
            })
        }
    })
}

/// The parts of `model`.
#[derive(Default)]
struct Model {
    parameters: Vec<TokenStream>,
    bounds: Vec<TokenStream>,
    /// The `trace::Parameter`s.
    inputs: Vec<TokenStream>,
    /// Statements that copy borrowed host values.
    kept: Vec<TokenStream>,
    /// What the function is called with, where that isn't a default.
    arguments: Vec<Option<TokenStream>>,
}

impl Model {
    /// Takes a host value.
    fn keep(&mut self, name: &Ident, written: &PatType) -> Option<()> {
        let keepable = quote!(::core::marker::Send + ::core::marker::Sync + 'static);
        let mut ty = (*written.ty).clone();
        let mut argument = quote!(::core::clone::Clone::clone(&#name));
        match &mut ty {
            syn::Type::Reference(syn::TypeReference { mutability: None, lifetime: None, elem, .. }) => {
                if borrows(elem) || is_opaque(elem) {
                    return None;
                }
                self.bounds.push(quote!(for<'__any> #elem: ::std::borrow::ToOwned<Owned: #keepable>));
                self.kept.push(quote!(let #name = <#elem as ::std::borrow::ToOwned>::to_owned(#name);));
                argument = quote!(::core::borrow::Borrow::<#elem>::borrow(&#name));
            }
            syn::Type::ImplTrait(syn::TypeImplTrait { bounds, .. }) => {
                ty = parse_quote!(impl #bounds + ::core::clone::Clone + #keepable)
            }
            other if borrows(other) || is_opaque(other) => return None,
            other => self.bounds.push(quote!(for<'__any> #other: ::core::clone::Clone + #keepable)),
        }
        self.parameters.push(quote!(#name: #ty));
        self.arguments.push(Some(argument));
        Some(())
    }

    /// Lists the tensors of a parameter as inputs.
    fn list(&mut self, function: &Function, name: &str, ty: &Type, is_optional: bool) -> Option<()> {
        match ty {
            Type::Tensor(tensor) => {
                self.inputs.push(input(function, name, tensor, is_optional));
                Some(())
            }
            Type::Optional(inner) if matches!(**inner, Type::Tensor(_)) => self.list(function, name, inner, true),
            Type::Tuple(items) => items
                .iter()
                .enumerate()
                .try_for_each(|(index, item)| self.list(function, &format!("{name}.{index}"), item, false)),
            _ => None,
        }
    }
}

/// The `TensorSpec` of an input.
fn input(function: &Function, name: &str, tensor: &TensorType, is_optional: bool) -> TokenStream {
    let declared = |dims: &[Dimension]| {
        let part = TensorType { element: tensor.element.clone(), dims: dims.to_vec() };
        signature::declared(&part, None, &|expr, role| meaning(function, expr, role))
    };
    let shape = declared(&tensor.dims);
    let input = quote!(__popart::model_input(#name, #shape, #is_optional));
    let rest = tensor.dims.iter().enumerate().find_map(|(at, dim)| match dim {
        Dimension::Rest(None) => Some((at, String::new())),
        Dimension::Rest(Some(expr)) => {
            names::of_expr(expr).filter(|name| function.signature.binds(name)).map(|name| (at, names::text(name)))
        }
        _ => None,
    });
    let Some((at, rest)) = rest else { return input };
    let (before, after) = (declared(&tensor.dims[..at]), declared(&tensor.dims[at + 1..]));
    quote!(__popart::with_rest(#input, #before, #rest, #after))
}

/// What is known of an expression in a tensor type before there are any tensors.
fn meaning(function: &Function, expr: &Expr, role: signature::Role) -> TokenStream {
    let signature = &function.signature;
    // `model` has neither the tensors nor the parameters with defaults.
    let is_absent = |name: &Ident| {
        let mut all = signature.parameters.iter().zip(&function.defaults);
        all.any(|(Parameter { name: own, ty }, default)| own == name && (!ty.is_host() || default.is_some()))
    };
    match names::of_expr(expr) {
        Some(name) if signature.binds(name) => signature::open_value(name, role),
        _ if names::within(expr.to_token_stream()).iter().any(|name| signature.binds(name) || is_absent(name)) => {
            values::unknown()
        }
        _ => host_value(expr, role, false),
    }
}

/// Whether a type holds a reference that isn't `'static`.
fn borrows(ty: &syn::Type) -> bool {
    struct Borrows(bool);
    impl Visit<'_> for Borrows {
        fn visit_type_reference(&mut self, reference: &syn::TypeReference) {
            self.0 |= reference.lifetime.is_none();
            syn::visit::visit_type_reference(self, reference);
        }

        fn visit_lifetime(&mut self, lifetime: &syn::Lifetime) {
            self.0 |= lifetime.ident != "static";
        }

        fn visit_type_bare_fn(&mut self, _: &syn::TypeBareFn) {}
    }
    let mut borrows = Borrows(false);
    borrows.visit_type(ty);
    borrows.0
}

/// Whether a type can't be written in a `where` clause.
fn is_opaque(ty: &syn::Type) -> bool {
    let text = types::written(ty);
    text == "!" || text.starts_with("dyn ") || names::within(ty.to_token_stream()).iter().any(|word| word == "impl")
}
