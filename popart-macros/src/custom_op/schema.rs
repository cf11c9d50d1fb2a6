//! The op's implementation of `Op`, its schema and its registration.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};

use super::declaration::{Attribute, Declaration, rust_type};
use super::function::group;
use super::{hints, twin};
use crate::paths::{self, local};
use crate::syntax::keywords::default_value;
use crate::syntax::names;

pub fn implement(op: &Declaration, private: &TokenStream) -> TokenStream {
    let (ty, reader, schema) = (&op.ty, local("reader"), schema(op));
    let inputs = group(op.signature.parameters.iter().map(|input| rust_type(&input.ty, private)).collect());
    let outputs = rust_type(&op.signature.result, private);
    let stored = op.attributes.iter().map(|Attribute { name, .. }| {
        let text = names::text(name);
        quote!(.with(#text, &self.#name))
    });
    let read = op.attributes.iter().map(|Attribute { name, default, .. }| {
        let text = names::text(name);
        match default.as_ref().map(|default| default_value(default, private)) {
            Some(default) => quote!(#name: #reader.optional(#text)?.unwrap_or_else(|| #default)),
            None => quote!(#name: #reader.required(#text)?),
        }
    });
    quote! {
        static __SCHEMA: __popart::Schema = #schema;
        __popart::inventory::submit!(__popart::Registration(&__SCHEMA));

        impl __popart::Op for #ty {
            type Inputs = #inputs;
            type Outputs = #outputs;

            fn schema() -> &'static __popart::Schema {
                &__SCHEMA
            }

            fn attributes(&self) -> __popart::Attributes {
                __popart::Attributes::new() #(#stored)*
            }

            fn from_attributes(#reader: &mut __popart::AttributeReader<'_>) -> __popart::Result<Self> {
                ::core::result::Result::Ok(Self { #(#read),* })
            }
        }
    }
}

fn schema(op: &Declaration) -> TokenStream {
    let (ty, twin, options, function) = (&op.ty, twin::name(op), &op.options, names::text(&op.function));
    let domain = match &options.domain {
        Some(domain) => domain.to_token_stream(),
        None if paths::inside_popart() => quote!("popart"),
        None => quote!(::core::env!("CARGO_CRATE_NAME")),
    };
    let name = options.name.as_ref().map_or_else(|| names::text(ty), syn::LitStr::value);
    let version = options.version.as_ref().map_or_else(|| quote!(1), ToTokens::to_token_stream);
    let (inputs, side_effect, inline, no_grad) =
        (op.input_counts(), options.side_effect, options.inline, options.no_grad);
    let declared_at = quote_spanned!(ty.span()=> (::core::file!(), ::core::line!()));
    let (bounded, attributes, shapes) = (op.bounded_axes(), local("attributes"), local("shapes"));
    let hints = hints::hints(op);
    quote! {{
        use __popart::hooks::Absent as _;
        type __Hooks = __popart::hooks::Probe<#ty>;
        #hints
        __popart::Schema {
            domain: #domain,
            name: #name,
            version: #version,
            function: #function,
            inputs: #inputs,
            side_effect: #side_effect,
            inline: #inline,
            no_grad: #no_grad,
            bounded: #bounded,
            declared_at: #declared_at,
            complete: __popart::hooks::complete::<#ty>,
            check: |#attributes, #shapes| <#twin as __popart::OpTwin>::DECLARED.partial(#attributes, #shapes),
            infer: <#twin as __popart::OpTwin>::INFER,
            expand: <#twin as __popart::OpTwin>::EXPAND,
            grad: __Hooks::GRAD,
            compute: __Hooks::COMPUTE,
            grow: __Hooks::GROW,
            lower: __Hooks::LOWER,
        }
    }}
}
