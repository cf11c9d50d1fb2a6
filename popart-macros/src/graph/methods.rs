//! The traits that make ops methods of tensors. `language/methods.rs` in popart-core says how they work.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{Delimiter, Ident, TokenStream, TokenTree};
use quote::{format_ident, quote};
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Expr, Token};

use super::forms;
use super::lookup::Lookups;
use crate::syntax::keywords::{hash, nested};
use crate::syntax::names;

/// Each method that a function calls, with the numbers of arguments in its calls that have no named ones. Those of nested
/// functions count too, since they see the same traits.
#[derive(Clone, Default)]
pub struct Methods(BTreeMap<Ident, BTreeSet<usize>>);

impl Methods {
    /// It reads tokens, and so finds the calls inside macros too.
    pub fn within(tokens: TokenStream) -> Self {
        let mut methods = Self::default();
        methods.find(tokens);
        methods
    }

    fn find(&mut self, tokens: TokenStream) {
        let tokens = Vec::from_iter(tokens);
        for (at, token) in tokens.iter().enumerate() {
            let TokenTree::Group(group) = token else { continue };
            if let [.., TokenTree::Punct(dot), name] = &tokens[..at]
                && dot.as_char() == '.'
                && group.delimiter() == Delimiter::Parenthesis
                && let Ok(name) = syn::parse2::<Ident>(name.clone().into())
                && let Ok(arguments) = Punctuated::<Expr, Token![,]>::parse_terminated.parse2(group.stream())
            {
                let is_plain = !forms::has_named_argument(&arguments);
                self.0.entry(names::neutral(&name)).or_default().extend(is_plain.then_some(arguments.len()));
            }
            self.find(group.stream());
        }
    }

    /// Whether the method is called with several numbers of arguments, so that no one trait can be in scope throughout.
    pub fn is_overloaded(&self, name: &Ident) -> bool {
        self.0.get(&names::neutral(name)).is_some_and(|counts| counts.len() > 1)
    }

    /// For each method, the constant that identifies its op, and its traits.
    pub fn items(&self, lookups: &mut Lookups) -> TokenStream {
        let items = self.0.iter().map(|(name, counts)| {
            let (hash, op, path) = (hash(&names::text(name)), op(name), name.clone().into());
            let (declared, built_in) = (lookups.declared(&path), lookups.built_in(&path, quote!(__Twin)));
            let (mut traits, overloads) = (TokenStream::new(), overloads(name));
            for &count in counts {
                traits.extend(match self.is_overloaded(name) {
                    true => declare(name, count, &quote!(__popart::Receives<{ #overloads.receiver(#count) }, #count>)),
                    false => declare(name, count, &quote!(__popart::Handle)),
                });
            }
            let overloads = self.is_overloaded(name).then(|| {
                quote! {
                    #[allow(unused, non_upper_case_globals)]
                    const #overloads: __popart::Overloads = __popart::Overloads::new(&[#(#counts),*], &#declared, &#built_in);
                }
            });
            quote! {
                #[allow(unused, non_upper_case_globals)]
                const #op: ::core::primitive::u64 = __popart::method_op(#hash, &#declared, &#built_in);
                #overloads #traits
            }
        });
        items.collect()
    }
}

/// The constant that identifies the op of a method.
pub fn op(name: &Ident) -> Ident {
    format_ident!("__op_{}", names::text(name))
}

/// The constant that says which of an overloaded method's traits apply to what.
fn overloads(name: &Ident) -> Ident {
    format_ident!("__overloads_{}", names::text(name))
}

/// The trait for a block that holds one call of an overloaded method.
pub fn for_one_call(name: &Ident, count: usize) -> TokenStream {
    let overloads = overloads(name);
    declare(name, count, &quote!(__popart::Receives<{ #overloads.receiver_in_block() }, #count>))
}

fn declare(name: &Ident, count: usize, receiver: &TokenStream) -> TokenStream {
    let (own, op, all) = (format_ident!("__{}_{count}", names::text(name)), op(name), count + 1);
    let name = names::neutral(name);
    let types = Vec::from_iter((0..count).map(|index| format_ident!("__A{index}")));
    let values = Vec::from_iter((0..count).map(|index| format_ident!("__a{index}")));
    let list = |first, rest: &[Ident]| nested([first].into_iter().chain(rest.iter().map(|it| quote!(#it))));
    let (list_type, list) =
        (list(quote!(__popart::Tensor), &types), list(quote!(__popart::Receiver::tensor(self)), &values));
    quote! {
        #[allow(dead_code, non_camel_case_types, non_snake_case, clippy::all, clippy::pedantic)]
        trait #own<T>: __popart::Receiver {
            #[track_caller]
            fn #name<U, #(#types),*>(&self, #(#values: #types),*) -> <U as __popart::Positional<#list_type>>::Output
            where
                __popart::Name<#op>: __popart::Identifies<T>,
                T: __popart::Allows<__popart::Count<#all, false>, Twin = U>,
                U: __popart::Positional<#list_type>,
            {
                U::call(#list)
            }
        }
        impl<T> #own<T> for #receiver {}
    }
}
