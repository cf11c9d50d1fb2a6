//! How generated code names things.

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Ident, Span, TokenStream};
use quote::quote;

/// The path of the module that holds all that generated code uses, however the user's crate names popart.
///
/// Built-in ops get only `declaration`, since the rest of `__private` imports them.
pub fn private() -> TokenStream {
    let (root, module) = match (!inside_popart()).then(|| crate_name("popart")) {
        None => (quote!(crate), quote!(declaration)),
        Some(Ok(FoundCrate::Name(name))) => {
            let name = Ident::new(&name, Span::call_site());
            (quote!(::#name), quote!(__private))
        }
        Some(Ok(FoundCrate::Itself) | Err(_)) => (quote!(::popart), quote!(__private)),
    };
    quote!(#root::#module)
}

/// Whether the macro was called in the crate that holds the built-in ops.
pub fn inside_popart() -> bool {
    std::env::var("CARGO_CRATE_NAME").is_ok_and(|name| name == "popart_core")
}

/// A local variable that neither hides nor is hidden by any of the user's.
pub fn local(name: impl std::fmt::Display) -> Ident {
    Ident::new(&format!("__{name}"), Span::mixed_site())
}

/// The module of `popart::ops` that has a built-in op's `__Twin` and `__function`, and a stand-in for its name.
pub fn built_in_twin(function: &Ident) -> Ident {
    quote::format_ident!("__{}", function, span = Span::call_site())
}
