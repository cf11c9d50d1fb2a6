//! A graph function whose last parameters have defaults.
//!
//! Rust has none, so the body goes into the twin's `__call`, which takes a slot for each parameter. The Rust function has only
//! the parameters with no default, and passes them on.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, GenericParam, Generics, Lifetime, PatType, parse_quote};

use super::context::Context;
use super::forms;
use super::function::{Function, slot, turbofish, typed_inputs};
use crate::syntax::keywords::{Keywords, nested};
use crate::syntax::types;
use crate::syntax::{names, signature::Parameter};

/// The Rust function and the twin's `__call`, given the attributes and the body that the function would otherwise have.
pub fn expand(function: &Function, context: &Context, attrs: Vec<Attribute>, body: &TokenStream) -> TokenStream {
    let (vis, private, mut sig) = (&function.item.vis, &context.private, function.rust_signature(context));
    let (name, conditions) = (sig.ident.clone(), forms::conditions(&attrs));
    let is_lint =
        |attribute: &Attribute| ["allow", "expect", "warn", "deny"].iter().any(|it| attribute.path().is_ident(it));
    let (lints, attrs): (Vec<_>, Vec<_>) = attrs.into_iter().partition(is_lint);
    let promises = attrs.iter().filter(|it| it.path().is_ident("deprecated") || it.path().is_ident("must_use"));
    let (generics, clause, output) = (sig.generics.clone(), sig.generics.where_clause.clone(), sig.output.clone());
    let slots = slot_types(function, &sig, private);
    let pattern =
        nested(function.signature.parameters.iter().map(|parameter| slot(&parameter.name).into_token_stream()));

    let (mut inputs, mut arguments) = (Vec::new(), Vec::new());
    for (parameter, PatType { ty, .. }) in
        function.signature.parameters.iter().zip(typed_inputs(&sig)).take(function.required())
    {
        let name = &parameter.name;
        let (input, argument) = match converts(function, parameter, ty) {
            true => (quote!(#name: impl #private::Argument<#ty>), quote!(#private::Argument::convert(#name))),
            false => (quote!(#name: #ty), quote!(#name)),
        };
        inputs.push(input);
        arguments.push(quote!(#private::Some(#argument)));
    }
    sig.inputs = parse_quote!(#(#inputs),*);
    let call = call(function, &sig, private, arguments.into_iter().chain(std::iter::repeat(quote!(#private::None))));
    quote! {
        #(#attrs)*
        #[allow(dead_code, deprecated, clippy::too_many_arguments)]
        #vis #sig { #call }

        #conditions
        impl #name {
            #(#lints)* #(#promises)*
            #[doc(hidden)]
            #[track_caller]
            #[allow(unused_qualifications, clippy::type_complexity, clippy::unnecessary_lazy_evaluations)]
            #vis fn __call #generics (self, #pattern: #slots) #output #clause { #body }
        }
    }
}

/// A call of `__call`, with an `Option` for each parameter.
pub fn call(
    function: &Function,
    sig: &syn::Signature,
    private: &TokenStream,
    options: impl Iterator<Item = TokenStream>,
) -> TokenStream {
    let slots = options.take(function.defaults.len()).map(|option| quote!(#private::defaults::Slot(#option)));
    let (name, slots, turbofish) = (&sig.ident, nested(slots), turbofish(sig));
    quote!(#name::__Twin.__call #turbofish(#slots))
}

/// What lets `graph!` call it with named arguments.
pub fn protocol(function: &Function, context: &Context) -> TokenStream {
    let (vis, mut sig) = (&function.item.vis, function.rust_signature(context));
    let parameters = Vec::from_iter(function.signature.parameters.iter().map(|parameter| &parameter.name));
    let first = quote!(__popart::defaults::First);
    let positions = std::iter::successors(Some(first.clone()), |last| Some(quote!(__popart::defaults::Next<#last>)));
    let keywords = Keywords {
        function: function.name(),
        positional: parameters[..function.required()].to_vec(),
        needed: function.required(),
        named: parameters.iter().copied().zip(positions).collect(),
        advice: None,
    };
    let (twin, keywords) = (sig.ident.clone(), keywords.implement(&sig.ident));

    let mut slots: syn::Type = syn::parse2(slot_types(function, &sig, &quote!(__popart))).expect("slots are a type");
    sig.generics.params.insert(0, parse_quote!('__elided));
    NameAnonymous(&mut sig.generics).visit_type_mut(&mut slots);
    let (generics, clause) = (&sig.generics, &sig.generics.where_clause);
    let empty = nested(parameters.iter().map(|_| quote!(__popart::defaults::Slot(__popart::None))));
    quote! {
        #keywords

        #[allow(dead_code, clippy::all, clippy::pedantic)]
        impl #twin {
            #[doc(hidden)]
            #vis fn __arguments #generics (self) -> __popart::defaults::Pending<Self, #slots, #first> #clause {
                __popart::defaults::Pending::new(#empty)
            }
        }

        // A call with too many or too few arguments ends here, only to be refused by `Allows`.
        #[doc(hidden)]
        impl<F> __popart::Counts<F> for #twin {}
    }
}

fn slot_types(function: &Function, sig: &syn::Signature, private: &TokenStream) -> TokenStream {
    nested(function.signature.parameters.iter().zip(typed_inputs(sig)).map(|(parameter, PatType { ty, .. })| {
        let converts = converts(function, parameter, ty);
        quote!(#private::defaults::Slot<#ty, #converts>)
    }))
}

/// Whether an argument converts as an op's does. That costs Rust's own coercions and inference, so among the parameters with no
/// default only an array does, which one number can fill.
fn converts(function: &Function, parameter: &Parameter, ty: &syn::Type) -> bool {
    let is_special =
        |word: &Ident| ["dyn", "fn", "impl"].iter().any(|it| word == it) || function.generics.contains(word);
    let may_convert =
        match function.signature.parameters[..function.required()].iter().any(|it| it.name == parameter.name) {
            true => matches!(ty, syn::Type::Array(array) if names::of_type(&array.elem).is_some_and(names::is_number)),
            false => !types::written(ty).starts_with('&'),
        };
    may_convert && !names::within(ty.to_token_stream()).iter().any(is_special)
}

/// Gives names to elided lifetimes and to each `impl Trait`, which mean something else in a result's type.
struct NameAnonymous<'a>(&'a mut Generics);

impl VisitMut for NameAnonymous<'_> {
    fn visit_type_mut(&mut self, ty: &mut syn::Type) {
        visit_mut::visit_type_mut(self, ty);
        match ty {
            syn::Type::ImplTrait(syn::TypeImplTrait { bounds, .. }) => {
                let name = format_ident!("__Anonymous{}", self.0.params.len());
                self.0.params.push(GenericParam::Type(parse_quote!(#name: #bounds)));
                *ty = parse_quote!(#name);
            }
            syn::Type::Reference(reference) => drop(reference.lifetime.get_or_insert(parse_quote!('__elided))),
            _ => {}
        }
    }

    fn visit_lifetime_mut(&mut self, lifetime: &mut Lifetime) {
        if lifetime.ident == "_" {
            *lifetime = parse_quote!('__elided);
        }
    }

    // The lifetimes of a function type's own parameters stay its own.
    fn visit_type_bare_fn_mut(&mut self, _: &mut syn::TypeBareFn) {}

    fn visit_parenthesized_generic_arguments_mut(&mut self, _: &mut syn::ParenthesizedGenericArguments) {}
}
