//! What the simulator learns of a vertex.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{ItemStruct, Type, parse_quote};

use super::declaration::{Declaration, Field, Kind};
use crate::paths::local;
use crate::syntax::names;

/// Implements `Fields`, and declares and registers `__DECLARATION`.
pub fn implement(vertex: &Declaration, item: &ItemStruct) -> TokenStream {
    let (name, fields) = (item.ident.unraw().to_string(), fields(vertex, item));
    let instances = vertex.instances.iter().map(|types| instance(item, types));
    quote! {
        #fields
        const __DECLARATION: __popart::vertex::Declaration =
            __popart::vertex::Declaration { name: #name, file: ::core::file!(), instances: &[#(#instances),*] };
        __popart::inventory::submit!(__DECLARATION);
    }
}

fn fields(vertex: &Declaration, item: &ItemStruct) -> TokenStream {
    let mut generics = item.generics.clone();
    if generics.lifetimes().next().is_none() {
        generics.params.insert(0, parse_quote!('__fields));
    }
    let lifetime = &generics.lifetimes().next().expect("there is one").lifetime;
    let ((parameters, _, bounds), (_, arguments, _)) = (generics.split_for_impl(), item.generics.split_for_impl());
    let (name, binder) = (&item.ident, local("binder"));
    let descriptions = vertex.fields.iter().map(|Field { name, ty, kind, .. }| {
        let (name, span) = (name.unraw().to_string(), ty.span());
        let kind = match kind {
            Kind::Tensor => quote_spanned!(span=> <#ty as __popart::vertex::Connected<#lifetime>>::KIND),
            _ => quote_spanned!(span=> __popart::vertex::FieldKind::State(::core::mem::size_of::<#ty>())),
        };
        quote!(__popart::vertex::Field { name: #name, kind: #kind })
    });
    let values = vertex.fields.iter().map(|Field { name, ty, kind, .. }| match kind {
        Kind::Tensor => quote_spanned!(ty.span()=> #name: #binder.tensor::<#ty>()),
        Kind::Number => quote!(#name: #binder.number()),
        Kind::State => quote_spanned!(ty.span()=> #name: #binder.state::<#ty>()),
    });
    // The estimate's own `self` is the only one that it can see, should a macro have written it.
    let this = names::within(vertex.cycles.to_token_stream()).into_iter().find(|name| name == "self");
    let this = this.map_or_else(|| quote!(self), ToTokens::into_token_stream);
    let cycles =
        vertex.cycles.as_ref().map_or_else(|| quote!(__popart::None), |cycles| quote!(__popart::Some(#cycles)));
    quote! {
        impl #parameters __popart::vertex::Fields<#lifetime> for #name #arguments #bounds {
            const FIELDS: &'static [__popart::vertex::Field] = &[#(#descriptions),*];

            #[inline(always)]
            fn bind(#binder: &mut __popart::vertex::Binder<#lifetime>) -> Self {
                Self { #(#values),* }
            }

            fn cycles(&#this) -> ::core::option::Option<::core::primitive::usize> {
                #cycles
            }
        }
    }
}

fn instance(item: &ItemStruct, types: &[Type]) -> TokenStream {
    let last_word = |ty: &Type| ty.to_token_stream().to_string().rsplit([' ', ':']).next().unwrap_or("").to_owned();
    let (name, arguments) = (item.ident.unraw(), types.iter().map(last_word).collect::<Vec<_>>().join(", "));
    let name = if types.is_empty() { name.to_string() } else { format!("{name}<{arguments}>") };
    let (ty, binder, isa) = (Declaration::instance_type(item, types), local("binder"), local("isa"));
    quote! {
        __popart::vertex::Instance {
            name: #name,
            fields: <#ty as __popart::vertex::Fields<'_>>::FIELDS,
            workers: __popart::vertex::workers::<#ty, _>(),
            compute: |#binder, #isa| __popart::vertex::compute::<#ty, _>(#binder, #isa),
            cycles: |#binder| __popart::vertex::cycles::<#ty>(#binder),
        }
    }
}
