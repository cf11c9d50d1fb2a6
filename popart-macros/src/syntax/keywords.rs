//! Tells rustc which arguments a function takes in `graph!`, so that a wrong call gets one error that lists them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::RangeInclusive;

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::Expr;

use super::names;

/// The parameters of an op, or of a graph function that has defaults.
pub struct Keywords<'a> {
    pub function: String,
    /// The parameters that can be given by position, in order.
    pub positional: Vec<&'a Ident>,
    /// How many of those a call with no named arguments needs.
    pub needed: usize,
    /// The parameters that can be given by name, each with its key for `Has`.
    pub named: Vec<(&'a Ident, TokenStream)>,
    /// What to add to the error for a wrong number of arguments.
    pub advice: Option<String>,
}

impl Keywords<'_> {
    /// The twin's `Allows` and `Has`. Each goes through a trait of its own, since only a trait can have a message.
    pub fn implement(&self, twin: &Ident) -> TokenStream {
        let (wrong_count, wrong_name) = (self.wrong_count(), self.wrong_name());
        let most = self.positional.len();
        let count = |range: RangeInclusive<usize>, has_named: bool| {
            range.map(move |count| quote!(impl __Count for __popart::Count<#count, #has_named> { type Twin<T> = T; fn twin<T>(twin: T) -> T { twin } }))
        };
        let counts = count(self.needed..=most, false).chain(count(0..=most, true));
        let names = self.named.iter().map(|(name, key)| {
            let (text, name) = (names::text(name), name_type(name, Span::call_site()));
            quote!(impl __Name<#key> for #name { const NAME: &'static str = #text; })
        });
        quote! {
            #[diagnostic::on_unimplemented(message = #wrong_count, label = "wrong number of arguments")]
            pub trait __Count { type Twin<T>; fn twin<T>(twin: T) -> Self::Twin<T>; }
            #(#[diagnostic::do_not_recommend] #counts)*

            #[doc(hidden)]
            impl<C: __Count> __popart::Allows<C> for #twin {
                type Twin = C::Twin<Self>;

                fn twin(self) -> Self::Twin {
                    C::twin(self)
                }
            }

            #[diagnostic::on_unimplemented(message = #wrong_name, label = "unknown argument")]
            trait __Name<Key> { const NAME: &'static str; }
            #(#[diagnostic::do_not_recommend] #names)*

            #[doc(hidden)]
            impl<N: __Name<Key>, Key> __popart::Has<N, Key> for #twin {
                const NAME: &'static str = N::NAME;
            }
        }
    }

    /// Such as: `attention` is called as `attention(query, key, value, [mask])`, and takes `causal = …` by name.
    fn wrong_count(&self) -> String {
        let shown = self.positional.iter().enumerate().map(|(position, name)| match position < self.needed {
            true => names::text(name),
            false => format!("[{}]", names::text(name)),
        });
        let mut message = format!("`{0}` is called as `{0}({1})`", self.function, Vec::from_iter(shown).join(", "));
        let only_named = self.named.iter().filter(|(name, _)| !self.positional.contains(name));
        if let Some(list) = listed(only_named.map(|(name, _)| format!("`{} = …`", names::text(name)))) {
            message += &format!(", and takes {list} by name");
        }
        message.extend(self.advice.iter().map(|advice| format!("; {}", advice.replace('{', "{{").replace('}', "}}"))));
        message
    }

    fn wrong_name(&self) -> String {
        match listed(self.named.iter().map(|(name, _)| format!("`{}`", names::text(name)))) {
            Some(list) => format!("`{}` has no argument of this name: it has {list}", self.function),
            None => format!("`{}` takes no named arguments", self.function),
        }
    }
}

/// "a, b and c"
fn listed(items: impl Iterator<Item = String>) -> Option<String> {
    let items = Vec::from_iter(items);
    let (last, others) = items.split_last()?;
    Some(if others.is_empty() { last.clone() } else { format!("{} and {last}", others.join(", ")) })
}

/// The `Name` of an argument or a method, as a type or as its value.
pub fn name_type(name: &Ident, span: Span) -> TokenStream {
    let hash = hash(&names::text(name));
    quote_spanned!(span=> __popart::Name::<#hash>)
}

/// The number that stands for a name. It is worked out here, since rustc takes long over constants.
pub fn hash(name: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(name)
}

/// `(A, (B, ()))`, as a type, a value or a pattern.
pub fn nested(items: impl IntoIterator<Item = TokenStream>) -> TokenStream {
    Vec::from_iter(items).into_iter().rfold(quote!(()), |rest, item| quote!((#item, #rest)))
}

/// A default converts as an argument does, so that `"same"` can be a `String`.
pub fn default_value(default: &Expr, private: &TokenStream) -> TokenStream {
    match default {
        Expr::Lit(_) | Expr::Unary(_) => quote!(#private::Argument::convert(#default)),
        Expr::Array(array) if !array.elems.is_empty() => quote!(#private::Argument::convert(#default)),
        _ => quote!(#default),
    }
}
