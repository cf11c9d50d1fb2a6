//! `#[custom_op]`: implements `Op` for a type, registers it, and writes its function and its twin.
//!
//! The twin is a hidden type with the function's name. Through it `graph!` finds the op's shape rule and the names and
//! types of its arguments.

mod declaration;
mod function;
mod hints;
mod schema;
mod twin;

use proc_macro2::TokenStream;
use quote::quote;
use syn::ItemStruct;

use self::declaration::Declaration;
use crate::paths;

pub fn expand(options: TokenStream, item: &mut ItemStruct) -> syn::Result<TokenStream> {
    let declaration = Declaration::new(options, item);
    for field in &mut item.fields {
        field.attrs.retain(|attribute| !attribute.path().is_ident("default"));
    }
    let (op, private) = (declaration?, paths::private());
    let (function, setters) = (function::function(&op, &private), function::setters(&op, &private));
    let (twin_type, twin, schema) = (twin::declare(&op), twin::implement(&op), schema::implement(&op, &private));
    Ok(quote! {
        #function
        #setters
        #twin_type
        const _: () = {
            use #private as __popart;
            #twin
            #schema
        };
    })
}
