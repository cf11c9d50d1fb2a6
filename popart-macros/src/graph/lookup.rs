//! Finds the shape rule of a callee, of which the macro knows only the name.
//!
//! The callee is a graph function or a user's op, whose twin has its name; a built-in op, whose twin is in `popart::ops`;
//! or any other function, which has no rule. What is written here compiles in all three cases, because of two facts:
//!
//! - `use name as __n` imports a type only if there is one, and otherwise leaves an outer `__n` in view.
//! - `use __n::*` brings the variant `__Twin` from a twin, and nothing of that name from a module, so that a helper may
//!   share its name with the module that it is in.
//!
//! A built-in op's rule applies only if the callee is that very function, and not a user's own of the same name.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::Path;

use crate::paths::{self, local};
use crate::syntax::{intern, types};

/// The callees of one function, each with its number of arguments.
#[derive(Default)]
pub struct Lookups(Vec<(Path, usize)>);

impl Lookups {
    /// The `const fn` that is the rule of `callee`.
    pub fn rule(&mut self, callee: &Path, arguments: usize) -> TokenStream {
        let index = intern(&mut self.0, (callee.clone(), arguments), |(path, count)| (types::written(path), *count));
        format_ident!("__rule_{index}").into_token_stream()
    }

    pub fn expand(&self, private: &TokenStream) -> Option<TokenStream> {
        let distinct = |mut names: Vec<Ident>| {
            names.sort();
            names.dedup();
            names
        };
        let names = distinct(self.0.iter().map(|(path, _)| last(path)).collect());
        let twins = distinct(self.0.iter().map(|(path, count)| paths::built_in_twin(&last(path), *count)).collect());
        let rules = self.0.iter().enumerate().map(|(index, (path, count))| rule(index, path, *count));
        // The empty functions let each name be imported whether or not it is also a type's.
        (!self.0.is_empty()).then(|| {
            quote! {
                mod __scope {
                    pub(super) use super::*;
                    #(pub(super) fn #names() {})*
                }
                mod __built_in {
                    pub(super) use #private::ops::*;
                    #(pub(super) fn #twins() {})*
                }
                use __popart::shape_check::Opaque::__Twin;
                #(#rules)*
            }
        })
    }
}

/// The callee's name, with a span that sends no editor and no lint to the user's token.
fn last(path: &Path) -> Ident {
    let mut name = path.segments.last().expect("a path has a segment").ident.clone();
    name.set_span(Span::call_site());
    name
}

fn rule(index: usize, path: &Path, arguments: usize) -> TokenStream {
    let (function, call, name) = (format_ident!("__rule_{index}"), local("call"), last(path));
    let (twin, callee) =
        (paths::built_in_twin(&name, arguments), &path.segments.last().expect("a path has a segment").ident);
    let (source, import) = match path.get_ident() {
        Some(_) => (quote!(__scope::#name), None),
        None => (quote!(#path), Some(quote!(use #path;))),
    };
    // Both imports of a path that doesn't exist then have one span, and rustc reports them as one.
    let alias = Ident::new("__n", if import.is_some() { callee.span() } else { Span::call_site() });
    quote! {
        const fn #function(#call: &__popart::Call<'_>) -> __popart::Verdict {
            // Stands in for the callee, whose type parameters might not be inferred, unless there is such a built-in op.
            mod __n {
                pub(super) fn #name() {}
            }
            {
                // First case: the callee has a twin of its own.
                use #source as #alias;
                {
                    use __n::*;
                    if __popart::shape_check::is_declared(&__Twin) {
                        return __Twin.__rule(#call);
                    }
                }
            }
            {
                // Second case: the callee is the built-in op, if the two functions have the same type.
                use __built_in::#twin as __n;
                #import
                if __popart::shape_check::answer(&|| {
                    __popart::shape_check::Pair::of(
                        { use __n::*; __popart::shape_check::Callee::of(&__Twin, #callee).pinned() },
                        { use __popart::ops::*; { use __n::*; __popart::shape_check::Callee::of(&__Twin, #name).pinned() } },
                    )
                    .is_same()
                }) {
                    use __n::*;
                    return __Twin.__rule(#call);
                }
            }
            __Twin.__rule(#call)
        }
    }
}
