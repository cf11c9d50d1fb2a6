//! The op's function, and the means of setting its attributes in plain Rust.

use proc_macro2::TokenStream;
use quote::quote;
use syn::Expr;

use super::declaration::{Attribute, Declaration, rust_type};
use crate::syntax::keywords::default_value;
use crate::syntax::names;
use crate::syntax::types::{self, Type};

pub fn function(op: &Declaration, private: &TokenStream) -> TokenStream {
    let Declaration { ty, vis, docs, function, signature, .. } = op;
    let inputs = &signature.parameters;
    let parameters = op.parameters(private).into_iter().enumerate().map(|(index, (name, ty))| {
        match inputs.get(index).map(|input| &input.ty) {
            Some(Type::Tensor(_)) => quote!(#name: impl ::core::convert::Into<#ty>),
            _ => quote!(#name: impl #private::Argument<#ty>),
        }
    });
    let values = inputs.iter().map(|input| match (&input.name, &input.ty) {
        (name, Type::Tensor(_)) => quote!(::core::convert::Into::into(#name)),
        (name, _) => quote!(#private::Argument::convert(#name)),
    });
    let (fields, result, usage) = (fields(op, private), rust_type(&signature.result, private), usage(op));
    let values = group(values.collect());
    quote! {
        #(#docs)*
        #[doc = #usage]
        #[track_caller]
        #[allow(dead_code, clippy::too_many_arguments)]
        #vis fn #function(#(#parameters),*) -> #result {
            #private::Op::apply(#ty { #fields }, #values)
        }
    }
}

/// One item alone, and any other number as a tuple.
pub fn group(items: Vec<TokenStream>) -> TokenStream {
    if let [only] = &items[..] { only.clone() } else { quote!((#(#items),*)) }
}

/// `new`, and a method for each attribute that has a default.
pub fn setters(op: &Declaration, private: &TokenStream) -> Option<TokenStream> {
    let Declaration { ty, vis, .. } = op;
    let optional: Vec<_> = op.attributes.iter().filter(|attribute| attribute.default.is_some()).collect();
    let setters = optional.iter().map(|Attribute { name, ty, docs, .. }| {
        let fallback = docs.is_empty().then(|| format!(" Sets `{}`.", names::text(name))).into_iter();
        quote! {
            #(#docs)* #(#[doc = #fallback])*
            #[must_use]
            #[track_caller]
            #vis fn #name(mut self, #name: impl #private::Argument<#ty>) -> Self {
                self.#name = #private::Argument::convert(#name);
                self
            }
        }
    });
    let parameters = op.required().map(|Attribute { name, ty, .. }| quote!(#name: impl #private::Argument<#ty>));
    let fields = fields(op, private);
    (!optional.is_empty()).then(|| {
        quote! {
            #[allow(dead_code, clippy::new_without_default)]
            impl #ty {
                /// The op with its default attributes. `apply` records it.
                #[track_caller]
                #vis fn new(#(#parameters),*) -> Self {
                    Self { #fields }
                }
                #(#setters)*
            }
        }
    })
}

/// Each field, from its default or from the variable of its name.
fn fields(op: &Declaration, private: &TokenStream) -> TokenStream {
    let fields = op.attributes.iter().map(|Attribute { name, default, .. }| {
        let value = default
            .as_ref()
            .map_or_else(|| quote!(#private::Argument::convert(#name)), |it| default_value(it, private));
        quote!(#name: #value,)
    });
    fields.collect()
}

/// The end of the function's documentation: its signature, and its named arguments.
fn usage(op: &Declaration) -> String {
    let mut text = format!("\n ```text\n {}{}\n ```\n", names::text(&op.function), op.written);
    let named = op.attributes.iter().filter_map(|attribute| Some((attribute, attribute.default.as_ref()?)));
    for (index, (attribute, default)) in named.enumerate() {
        if index == 0 {
            text += &format!("\n Named arguments in `graph!`, and methods of [`{}`] elsewhere:\n", op.ty);
        }
        let lines = attribute.docs.iter().filter_map(|doc| match &doc.meta.require_name_value().ok()?.value {
            Expr::Lit(syn::ExprLit { lit: syn::Lit::Str(line), .. }) => Some(line.value()),
            _ => None,
        });
        let (name, ty, default) =
            (names::text(&attribute.name), types::written(&attribute.ty), types::written(default));
        text += &format!(" - `{name}: {ty} = {default}`{}\n", lines.collect::<String>());
    }
    text
}
