//! How generated code names things.

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Ident, Span, TokenStream};
use quote::quote;

/// The path of the hidden module that holds all that generated code uses, however the user's crate names popart.
pub fn private() -> TokenStream {
    if inside_popart() {
        return quote!(crate::__private);
    }
    let name = match crate_name("popart") {
        Ok(FoundCrate::Name(name)) => name,
        Ok(FoundCrate::Itself) | Err(_) => "popart".into(),
    };
    let name = Ident::new(&name, Span::call_site());
    quote!(::#name::__private)
}

/// Whether the macro was called in the crate that holds the built-in ops.
pub fn inside_popart() -> bool {
    std::env::var("CARGO_CRATE_NAME").is_ok_and(|name| name == "popart_core")
}

/// A local variable that neither hides nor is hidden by any of the user's.
pub fn local(name: impl std::fmt::Display) -> Ident {
    Ident::new(&format!("__{name}"), Span::mixed_site())
}

/// The name under which `popart::ops` has the twin of a built-in op whose function takes this many arguments.
pub fn built_in_twin(function: &Ident, arguments: usize) -> Ident {
    quote::format_ident!("__{}_{}", function, arguments, span = Span::call_site())
}
