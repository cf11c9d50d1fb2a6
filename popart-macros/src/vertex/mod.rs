//! `#[vertex]`: describes a struct's fields to the simulator, registers it, and writes the type that wires it.

mod declaration;
mod description;
mod wiring;

use proc_macro2::TokenStream;
use quote::quote;
use syn::{ItemStruct, parse_quote};

use self::declaration::Declaration;
use crate::paths;

pub fn expand(options: TokenStream, item: &mut ItemStruct) -> syn::Result<TokenStream> {
    let (private, declaration) = (paths::private(), Declaration::new(options, item));
    item.generics.type_params_mut().for_each(|parameter| parameter.bounds.push(parse_quote!(#private::Element)));
    let vertex = declaration?;
    let (description, wiring) = (description::implement(&vertex, item), wiring::implement(&vertex, item));
    Ok(quote! {
        const _: () = {
            use #private as __popart;
            #description
            #wiring
        };
    })
}
