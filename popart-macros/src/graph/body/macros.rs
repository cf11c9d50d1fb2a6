//! The standard macros whose input is graph code.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::punctuated::Punctuated;
use syn::{Expr, Macro, Token};

use super::Body;
use crate::graph::forms;
use crate::syntax::desugar;

impl Body<'_> {
    /// The rewritten input, unless the macro gets it as it is written.
    pub(super) fn macro_input(&mut self, call: &Macro) -> Option<TokenStream> {
        let (name, tokens) = (&call.path.segments.last()?.ident, &call.tokens);
        if !desugar::takes_graph_code(name) {
            return None;
        }
        if name == "vec" {
            let list = self.rewritten(&syn::parse2(quote!([#tokens])).ok()?).into_token_stream();
            let Some(proc_macro2::TokenTree::Group(list)) = list.into_iter().next() else { return None };
            return Some(list.stream());
        }
        let written = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated).ok()?;
        let mut arguments = Vec::new();
        for argument in &written {
            arguments.push(match forms::named_argument(argument) {
                Some((name, value)) => {
                    let value = self.rewritten(value);
                    quote!(#name = #value)
                }
                // A formatter is borrowed where it stands.
                None if arguments.is_empty() && name.to_string().starts_with("write") => {
                    self.place(argument).into_token_stream()
                }
                None => self.rewritten(argument).into_token_stream(),
            });
        }
        // Its own message would show the rewritten condition.
        if (name == "assert" || name == "debug_assert")
            && written.len() == 1
            && let Some(source) = call.delimiter.span().join().source_text()
            && let Some(condition) = source.get(1..source.len().saturating_sub(1))
        {
            let message = format!("assertion failed: {}", condition.trim()).replace('{', "{{").replace('}', "}}");
            arguments.push(quote!(#message));
        }
        Some(quote!(#(#arguments),*))
    }
}
