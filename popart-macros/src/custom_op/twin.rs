//! The op's twin, and its shape rule.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::visit_mut::VisitMut;
use syn::{Expr, Member};

use super::declaration::{Declaration, rust_type};
use crate::paths::{self, local};
use crate::syntax::keywords::{Keywords, hash, name_type, nested};
use crate::syntax::signature::{self, Signature};
use crate::syntax::types::Type;
use crate::syntax::{names, values};

/// The twin has the function's name, unless it is built in and takes no named argument: a type `log` in the prelude
/// would hide the crate of that name.
pub fn name(op: &Declaration) -> Ident {
    let is_hidden = paths::inside_popart() && named_parameters(op).is_empty();
    if is_hidden { format_ident!("__twin_of_{}", op.function) } else { op.function.clone() }
}

pub fn declare(op: &Declaration) -> TokenStream {
    let (vis, name, function, built_in) = (&op.vis, name(op), &op.function, paths::built_in_twin(&op.function));
    let alias = (paths::inside_popart() && matches!(vis, syn::Visibility::Public(_))).then(|| {
        let stand_in = stand_in(op);
        quote! {
            #[doc(hidden)]
            #[allow(unused_imports)]
            pub mod #built_in {
                pub use super::{#function as __function, #name::__Twin};
                #stand_in
            }
        }
    });
    quote! {
        #[doc(hidden)]
        #[allow(dead_code, missing_debug_implementations, non_camel_case_types)]
        #vis enum #name { __Twin }
        #alias
    }
}

/// What a built-in op's name means in `graph!` where it isn't in scope.
fn stand_in(op: &Declaration) -> TokenStream {
    let (function, twin, private) = (&op.function, name(op), paths::private());
    let advice = format!("the op `{0}` isn't in scope: write `ops::{0}(…)`", names::text(function));
    // A hidden twin is never in scope, and has its own error for a named argument.
    let named = if twin == *function { quote!(self::Unimported) } else { quote!(super::#twin) };
    quote! {
        #private::refusing_twin!(Unimported, #advice);
        #private::absent_function!(#function, Unimported);
        pub use #named as #function;
    }
}

/// The arguments that `graph!` can give by name, with their types.
fn named_parameters(op: &Declaration) -> Vec<(&Ident, TokenStream)> {
    let optional = op.signature.parameters.iter().filter(|input| matches!(input.ty, Type::Optional(_)));
    let optional = optional.map(|input| (&input.name, rust_type(&input.ty, &quote!(__popart))));
    optional.chain(op.attributes.iter().map(|attribute| (&attribute.name, attribute.ty.to_token_stream()))).collect()
}

pub fn implement(op: &Declaration) -> TokenStream {
    let (ty, vis, twin, call, rule) = (&op.ty, &op.vis, name(op), local("call"), rule(op));
    let parameters = op.parameters(&quote!(__popart));
    let (texts, inputs) = (parameters.iter().map(|(name, _)| names::text(name)), op.signature.parameters.len());
    let list = nested(parameters.iter().map(|(_, ty)| ty.clone()));
    let (keywords, identity, ends_in_list) = (keywords(op), identity(op), op.list_position().is_some());
    let (least, most, gives_list) = (keywords.needed, keywords.positional.len(), op.fixed_outputs().is_none());
    let keywords = keywords.implement(&twin);
    let own = match paths::inside_popart() {
        true => quote!(
            type IfUsers = __popart::Opaque;
            const IS_USERS: bool = false;
        ),
        false => quote!(
            type IfUsers = Self;
        ),
    };
    let own = quote! {
        #own
        const OP: ::core::option::Option<u64> = __popart::Some(__IDENTITY);
        const ARGUMENTS: ::core::ops::Range<usize> = #least..#most + 1;
        const GIVES_LIST: bool = #gives_list;
    };
    let bounded = op.bounded_axes();
    let is_complete =
        op.fixed_outputs().is_some_and(|all| op.options.rule.is_some() || all.iter().all(|it| it.is_complete()));
    quote! {
        #[allow(dead_code, unused_variables)]
        impl #twin {
            #vis const fn __rule(self, #call: &__popart::Call<'_>) -> __popart::Verdict {
                __popart::Accept(__popart::check!(Self::__bounds(#call)).without_lengths(#bounded))
            }
            const fn __bounds(#call: &__popart::Call<'_>) -> __popart::Verdict { #rule }
        }

        impl __popart::Twin for #twin {
            type Parameters = #list;
            #own
        }

        #identity
        #keywords

        impl __popart::OpTwin for #twin {
            type Op = #ty;
            const DECLARED: __popart::Declared = {
                use __popart::hooks::Absent as _;
                __popart::Declared {
                    parameters: &[#(#texts),*],
                    inputs: #inputs,
                    ends_in_list: #ends_in_list,
                    rule: Self::__bounds,
                    is_complete: #is_complete,
                    infer: __popart::hooks::Probe::<#ty>::INFER,
                    expand: __popart::hooks::Probe::<#ty>::EXPAND,
                }
            };
        }
    }
}

/// Optional inputs can be left out, unless an attribute with no default follows them.
fn keywords(op: &Declaration) -> Keywords<'_> {
    let positional = Vec::from_iter(op.parameters(&TokenStream::new()).into_iter().map(|(name, _)| name));
    let inputs = &op.signature.parameters;
    let optional = inputs.iter().rev().take_while(|input| matches!(input.ty, Type::Optional(_))).count();
    Keywords {
        function: names::text(&op.function),
        needed: if positional.len() == inputs.len() { inputs.len() - optional } else { positional.len() },
        positional,
        named: named_parameters(op),
        advice: op.options.advice.as_ref().map(syn::LitStr::value),
    }
}

/// The names by which a method finds the op. One is this op's alone. A user's op also answers to its function's name, for a
/// caller that hasn't imported it, or that stands with it inside a function.
fn identity(op: &Declaration) -> TokenStream {
    let (twin, text) = (name(op), names::text(&op.function));
    let own = match paths::inside_popart() {
        true => hash(&format!("popart::{text}")).into_token_stream(),
        false => {
            quote!(__popart::fingerprint(::core::concat!(::core::module_path!(), ':', ::core::line!(), ':', #text)))
        }
    };
    let by_name = (!paths::inside_popart()).then(|| name_type(&op.function, Span::call_site()));
    let names = [quote!(__popart::Name<__IDENTITY>)].into_iter().chain(by_name);
    quote! {
        const __IDENTITY: u64 = #own;
        #(
            #[diagnostic::do_not_recommend]
            impl __popart::Identifies<#twin> for #names {
                const TWIN: #twin = #twin::__Twin;
            }
        )*
    }
}

/// The body of `__bounds`: the signature's checks, and then the outputs from the signature or from the `rule`. A bounded
/// output is at its bound.
fn rule(op: &Declaration) -> TokenStream {
    let (signature, call) = (&op.signature, local("call"));
    let needed = op.parameters(&TokenStream::new()).into_iter().enumerate().map(|(position, (name, _))| {
        let (variable, text) = (Signature::variable(name), names::text(name));
        match signature.parameters.get(position).map(|input| &input.ty) {
            Some(Type::Optional(_)) => quote!(let #variable = #call.argument(#position, #text, __popart::Value::None);),
            _ => quote!(let #variable = #call.argument(#position, #text, __popart::Value::Unknown);),
        }
    });
    let named = op.attributes.iter().filter_map(|attribute| {
        let (variable, text) = (Signature::variable(&attribute.name), names::text(&attribute.name));
        let default = values::of(attribute.default.as_ref()?, &|_| None);
        Some(quote!(let #variable = #default; let #variable = #call.named(#text, #variable);))
    });
    let lists = op.attributes.iter().map(|attribute| {
        let (variable, ty) = (Signature::variable(&attribute.name), &attribute.ty);
        quote!(let #variable = [#variable]; let #variable = __popart::attribute::<#ty>(&#variable);)
    });
    let count = op.list_position().map(|position| {
        let (list, counts) = (Signature::variable(&signature.parameters[position].name), op.input_counts());
        quote!(__popart::check!(__popart::expect_inputs(#position, #list.parts(), #counts));)
    });
    let known = |expr: &Expr| attribute(op, expr).or_else(|| signature.known(expr));
    let meaning = |expr: &Expr, role| signature::constant_meaning(expr, role, &known);
    let (bound, checks) = (signature.bind(), signature.check(&meaning, &signature::propagate));
    let outputs = match (&op.options.rule, &signature.result) {
        (Some(rule), _) => ruled_outputs(op, rule),
        (None, Type::Host) => quote!(__popart::Outputs::several(&[])),
        (None, _) => signature.outputs(&meaning),
    };
    let required = op.parameters(&TokenStream::new()).into_iter().enumerate().map(|(position, (name, _))| {
        let is_optional = matches!(signature.parameters.get(position).map(|input| &input.ty), Some(Type::Optional(_)));
        let text = names::text(name);
        (!is_optional).then(|| quote!(__popart::check!(__popart::expect_once(#call, #position, #text));))
    });
    let most = op.parameters(&TokenStream::new()).len();
    quote! {
        // That is a method of the user's own, since rustc has counted the arguments of every call of the op.
        if #call.positional.len() > #most {
            return __popart::Accept(__popart::Outputs::UNKNOWN);
        }
        #(#required)*
        #(#needed)* #(#named)* #(#lists)* #count #bound #checks __popart::Accept(#outputs)
    }
}

/// The variable that holds the `Value` of `self.name`.
fn attribute(op: &Declaration, expr: &Expr) -> Option<TokenStream> {
    let Expr::Field(syn::ExprField { base, member: Member::Named(name), .. }) = expr else { return None };
    names::of_expr(base).filter(|base| *base == "self")?;
    Some(match op.attributes.iter().any(|attribute| attribute.name == *name) {
        true => Signature::variable(name).into_token_stream(),
        false => syn::Error::new(name.span(), format!("`{}` has no attribute `{name}`", op.ty)).into_compile_error(),
    })
}

/// Calls the user's rule. A bare path takes every input and then every attribute.
fn ruled_outputs(op: &Declaration, rule: &Expr) -> TokenStream {
    struct Attributes<'a>(&'a Declaration);
    impl VisitMut for Attributes<'_> {
        fn visit_expr_mut(&mut self, expr: &mut Expr) {
            match attribute(self.0, expr) {
                Some(variable) => *expr = Expr::Verbatim(variable),
                None => syn::visit_mut::visit_expr_mut(self, expr),
            }
        }
    }
    let inputs =
        op.signature.parameters.iter().map(|input| match (&input.name, Signature::variable(&input.name), &input.ty) {
            (name, variable, Type::Tensor(_)) => quote!(let #name = #variable.shape();),
            (name, variable, Type::Optional(_)) => quote!(let #name = #variable.optional_shape();),
            (name, variable, _) => quote!(let #name = #variable;),
        });
    let mut rule = rule.clone();
    if let Expr::Path(path) = &rule {
        let names = op.signature.parameters.iter().map(|input| input.name.clone());
        let arguments = names.chain(op.attributes.iter().map(|attribute| Signature::variable(&attribute.name)));
        rule = Expr::Verbatim(quote::quote_spanned!(crate::syntax::types::start(path)=> #path(#(#arguments),*)));
    }
    Attributes(op).visit_expr_mut(&mut rule);
    let (answer, count) = (local("answer"), op.signature.result.tensors().len());
    let (ty, outputs) = match op.signature.result {
        Type::Tensor(_) => (quote!(__popart::Shape), quote!(one(#answer))),
        _ => (quote!([__popart::Shape; #count]), quote!(several(&#answer))),
    };
    quote!({
        #(#inputs)*
        let #answer: __popart::Ruling<#ty> = #rule;
        let #answer = __popart::check!(#answer);
        __popart::Outputs::#outputs
    })
}
