//! The type that connects a vertex's fields, with a method for each.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::ItemStruct;
use syn::spanned::Spanned;

use super::declaration::{Declaration, Field, Kind};
use crate::paths::local;

pub fn implement(vertex: &Declaration, item: &ItemStruct) -> TokenStream {
    let (visibility, wiring) = (&item.vis, format_ident!("{}Wiring", item.ident));
    let methods = vertex.fields.iter().enumerate().map(|(index, field)| method(index, field));
    // With `vertex` on one instance alone, `Name::vertex()` needs no type arguments.
    let first = Declaration::instance_type(item, &vertex.instances[0]);
    let value = local("value");
    quote! {
        /// A vertex whose fields are being connected.
        #[derive(::core::clone::Clone)]
        #[must_use = "a vertex does nothing until it is added to a compute set, spread or tested"]
        #visibility struct #wiring<__C>(__popart::vertex::Wiring<__C>);

        #[allow(dead_code)]
        impl #first {
            /// Starts one of these vertices. Each field has a method of its name, which connects or sets it.
            pub fn vertex<__C>() -> #wiring<__C> {
                #wiring(__popart::vertex::Wiring::new(&__DECLARATION))
            }
        }

        #[allow(dead_code, private_interfaces, clippy::wrong_self_convention, clippy::should_implement_trait)]
        impl<__C> #wiring<__C> {
            /// Maps the vertex to a tile.
            pub fn on_tile(self, #value: ::core::primitive::usize) -> Self {
                Self(self.0.on_tile(#value))
            }

            #(#methods)*
        }

        impl<__C> ::core::convert::From<#wiring<__C>> for __popart::vertex::Wiring<__C> {
            fn from(#value: #wiring<__C>) -> Self {
                #value.0
            }
        }
    }
}

fn method(index: usize, Field { name, ty, kind, docs }: &Field) -> TokenStream {
    let value = local("value");
    let (parameter, call) = match kind {
        Kind::Tensor => (quote!(impl __popart::vertex::Connect<__C>), quote!(connect(#index, #value))),
        Kind::Number => (quote!(impl __popart::Element), quote!(set_number(#index, #value))),
        Kind::State => (quote!(#ty), quote_spanned!(ty.span()=> set::<#ty>(#index, #value))),
    };
    quote! {
        #(#docs)*
        #[track_caller]
        #[allow(missing_docs)]
        pub fn #name(self, #value: #parameter) -> Self {
            Self(self.0.#call)
        }
    }
}
