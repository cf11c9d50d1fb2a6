//! A graph function whose last parameters have defaults.
//!
//! Rust has none, so the body goes into the twin's `__call`, which takes a slot for each parameter. The Rust function has only
//! the parameters with no default, and passes them on.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, FnArg, GenericParam, Generics, Lifetime, PatType, parse_quote};

use super::forms;
use super::function::{Context, Function, turbofish};
use crate::paths::local;
use crate::syntax::keywords::{Keywords, default_value, nested};
use crate::syntax::types::{self, Type};
use crate::syntax::{names, signature::Parameter};

/// The Rust function and the twin's `__call`, given the attributes and the body that the function would otherwise have.
pub fn expand(function: &Function, context: &Context, attrs: Vec<Attribute>, body: &TokenStream) -> TokenStream {
    let (vis, private, mut sig) = (&function.item.vis, &context.private, function.rust_signature(context));
    let (name, conditions) = (sig.ident.clone(), forms::conditions(&attrs));
    let is_lint =
        |attribute: &Attribute| ["allow", "expect", "warn", "deny"].iter().any(|it| attribute.path().is_ident(it));
    let (lints, attrs): (Vec<_>, Vec<_>) = attrs.into_iter().partition(is_lint);
    let (generics, clause, output) = (sig.generics.clone(), sig.generics.where_clause.clone(), sig.output.clone());
    let slots = slot_types(function, &sig, private);
    let pattern =
        nested(function.signature.parameters.iter().map(|parameter| slot(&parameter.name).into_token_stream()));

    let (mut inputs, mut arguments) = (Vec::new(), Vec::new());
    for (parameter, PatType { ty, .. }) in
        function.signature.parameters.iter().zip(written(&sig)).take(function.required())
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
        #[allow(dead_code, clippy::too_many_arguments)]
        #vis #sig { #call }

        #conditions
        impl #name {
            #(#lints)*
            #[doc(hidden)]
            #[track_caller]
            #[allow(unused_qualifications, clippy::type_complexity)]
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

/// Statements that take the parameters from their slots: first those that the signature's names are bound from, and then the
/// host values with defaults, which may use those names.
pub fn parameters(function: &Function) -> [TokenStream; 2] {
    let (mut statements, text) = ([TokenStream::new(), TokenStream::new()], function.name());
    for ((Parameter { name, ty }, written), default) in function.parameters().zip(&function.defaults) {
        let (slot, given, own) = (slot(name), local("given"), names::text(name));
        let value = match default.as_ref().map(|default| default_value(default, &quote!(__popart))) {
            Some(default) => quote!(match #slot.0 { __popart::Some(#given) => #given, __popart::None => #default }),
            None => quote!(#slot.required(#text, #own)),
        };
        let pattern = &written.pat;
        statements[usize::from(default.is_some() && ty.is_host())].extend(quote!(let #pattern = #value;));
    }
    statements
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
        impl<F> __popart::Counts<F> for #twin {}
    }
}

fn slot(name: &Ident) -> Ident {
    local(format_args!("slot_{}", names::text(name)))
}

fn written(sig: &syn::Signature) -> impl Iterator<Item = &PatType> {
    sig.inputs.iter().filter_map(|input| if let FnArg::Typed(typed) = input { Some(typed) } else { None })
}

fn slot_types(function: &Function, sig: &syn::Signature, private: &TokenStream) -> TokenStream {
    nested(function.signature.parameters.iter().zip(written(sig)).map(|(parameter, PatType { ty, .. })| {
        let converts = converts(function, parameter, ty);
        quote!(#private::defaults::Slot<#ty, #converts>)
    }))
}

/// Whether an argument converts as an op's does. It doesn't if its type needs Rust's own coercions or inference.
fn converts(function: &Function, parameter: &Parameter, ty: &syn::Type) -> bool {
    let is_special =
        |word: &Ident| ["dyn", "fn", "impl"].iter().any(|it| word == it) || function.generics.contains(word);
    let is_required = function.signature.parameters[..function.required()].iter().any(|it| it.name == parameter.name);
    // The Rust function can't have an elided lifetime in an `impl Trait`.
    let keeps_reference =
        types::written(ty).starts_with('&') || is_required && types::written(ty).contains(['&', '\'']);
    !matches!(parameter.ty, Type::Tensor(_))
        && !keeps_reference
        && !names::within(ty.to_token_stream()).iter().any(is_special)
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
