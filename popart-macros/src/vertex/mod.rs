//! `#[vertex]`: describes a struct's fields to the simulator, registers it, and writes the type that wires it.

mod declaration;
mod description;
mod wiring;

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::{ItemStruct, parse_quote};

use self::declaration::Declaration;
use crate::paths;

pub fn expand(options: TokenStream, tokens: TokenStream) -> TokenStream {
    let Ok(mut item) = syn::parse2::<ItemStruct>(tokens.clone()) else {
        let error = syn::Error::new(Span::call_site(), "`#[vertex]` goes on a struct").into_compile_error();
        return quote!(#error #tokens);
    };
    let private = paths::private();
    let declaration = Declaration::new(options, &item);
    item.generics.type_params_mut().for_each(|parameter| parameter.bounds.push(parse_quote!(#private::Element)));
    let vertex = match declaration {
        Ok(vertex) => vertex,
        Err(error) => {
            let error = error.into_compile_error();
            return quote!(#error #item);
        }
    };
    let (description, wiring) = (description::implement(&vertex, &item), wiring::implement(&vertex, &item));
    quote! {
        #item
        const _: () = {
            use #private as __popart;
            #description
            #wiring
        };
    }
}
