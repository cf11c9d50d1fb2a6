//! What the source alone says of a host expression, as a constant expression of type `shape::Value`.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote};
use syn::punctuated::Punctuated;
use syn::{Expr, ExprPath, Lit, Token, UnOp};

use super::{names, types};
use crate::paths::local;

pub fn unknown() -> TokenStream {
    quote!(__popart::Value::Unknown)
}

/// The value of `expr`. `known` gives that of the names, and anything else, that only the caller knows.
pub fn of(expr: &Expr, known: &dyn Fn(&Expr) -> Option<TokenStream>) -> TokenStream {
    let expr = names::peel(expr);
    if let Some(value) = known(expr) {
        return value;
    }
    if let Some(items) = items(expr) {
        let items = items.iter().map(|item| of(item, known));
        return quote!(__popart::Value::List(&[#(#items),*]));
    }
    match expr {
        Expr::Lit(literal) => of_literal(&literal.lit),
        Expr::Path(path) => of_path(expr, path),
        Expr::Unary(unary) if matches!(unary.op, UnOp::Neg(_)) => {
            let value = of(&unary.expr, known);
            quote!(__popart::constants::negate(#value))
        }
        Expr::Binary(binary) => arithmetic(&binary.op, &of(&binary.left, known), &of(&binary.right, known)),
        Expr::Index(index) => {
            let (list, position) = (of(&index.expr, known), of(&index.index, known));
            quote!(__popart::constants::item(#list, #position))
        }
        Expr::Cast(cast) if names::of_type(&cast.ty).is_some_and(is_wide_integer) => {
            let value = of(&cast.expr, known);
            quote!(__popart::constants::integer(#value))
        }
        Expr::MethodCall(call) if call.args.len() == 1 => {
            arithmetic(&call.method, &of(&call.receiver, known), &of(&call.args[0], known))
        }
        _ => contents(expr).map_or_else(unknown, |inner| of(inner, known)),
    }
}

/// Whether a cast to this type keeps any length as it is.
pub fn is_wide_integer(name: &Ident) -> bool {
    ["usize", "isize", "u64", "i64"].iter().any(|wide| name == wide)
}

/// The items of an array, a short run of one literal, a tuple or a `vec!`.
pub fn items(expr: &Expr) -> Option<Vec<Expr>> {
    let items = match expr {
        Expr::Array(array) => array.elems.clone(),
        Expr::Repeat(repeat) => match names::peel(&repeat.len) {
            Expr::Lit(syn::ExprLit { lit: Lit::Int(count), .. })
                if matches!(names::peel(&repeat.expr), Expr::Lit(_)) =>
            {
                let count = count.base10_parse().ok().filter(|count| *count <= 16)?;
                std::iter::repeat_n((*repeat.expr).clone(), count).collect()
            }
            _ => return None,
        },
        Expr::Tuple(tuple) => tuple.elems.clone(),
        Expr::Macro(call) if call.mac.path.is_ident("vec") => {
            call.mac.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated).ok()?
        }
        _ => return None,
    };
    items.iter().all(|item| !matches!(item, Expr::Range(_))).then(|| Vec::from_iter(items))
}

/// The lengths of an `array!`.
pub fn array_lengths(expr: &Expr) -> Option<Vec<usize>> {
    let Expr::Macro(syn::ExprMacro { mac, .. }) = names::peel(expr) else { return None };
    let tokens = mac.path.is_ident("array").then_some(&mac.tokens)?;
    let (mut first, mut lengths) = (syn::parse2(quote!([#tokens])).ok()?, Vec::new());
    while let Expr::Array(array) = first {
        lengths.push(array.elems.len());
        first = array.elems.into_iter().next()?;
    }
    (!lengths.is_empty()).then_some(lengths)
}

/// The `x` of `Some(x)` or `&x`, which have its value.
pub fn contents(expr: &Expr) -> Option<&Expr> {
    match expr {
        Expr::Reference(reference) if reference.mutability.is_none() => Some(&reference.expr),
        Expr::Call(call) if names::of_expr(&call.func).is_some_and(|name| name == "Some") => call.args.first(),
        _ => None,
    }
}

/// The value of an operator between host values, or of a method of numbers.
pub fn arithmetic(operator: &impl ToTokens, left: &impl ToTokens, right: &impl ToTokens) -> TokenStream {
    let symbol = operator.to_token_stream().to_string();
    quote!(__popart::constants::arithmetic(#symbol, #left, #right))
}

fn of_literal(literal: &Lit) -> TokenStream {
    match literal {
        Lit::Int(number) => match number.base10_parse::<i64>() {
            Ok(value) if !number.suffix().starts_with('f') => quote!(__popart::Value::Int(#value)),
            _ => quote!(__popart::Value::Number),
        },
        Lit::Float(number) => match number.base10_parse::<f64>().ok().filter(|value| value.fract() != 0.0) {
            Some(_) => {
                let text = number.base10_digits();
                quote!(__popart::Value::Fraction(#text))
            }
            None => quote!(__popart::Value::Number),
        },
        Lit::Bool(truth) => quote!(__popart::Value::Bool(#truth)),
        Lit::Str(text) => quote!(__popart::Value::Text(#text)),
        _ => unknown(),
    }
}

fn of_path(expr: &Expr, path: &ExprPath) -> TokenStream {
    match types::literal_data_type(expr) {
        Some(data_type) => quote!(__popart::Value::Type(#data_type)),
        None if path.path.is_ident("None") => quote!(__popart::Value::None),
        None => constant(path).map_or_else(unknown, read),
    }
}

/// The path, if it is spelled like that of a Rust constant.
pub fn constant(path: &ExprPath) -> Option<&syn::Path> {
    let segments = &path.path.segments;
    let is_simple = path.qself.is_none() && segments.iter().all(|segment| segment.arguments.is_none());
    (is_simple && names::is_upper_case(&segments.last()?.ident)).then_some(&path.path)
}

/// The value of a Rust constant.
pub fn read(path: &syn::Path) -> TokenStream {
    let (reader, constant) = (local("reader"), local("constant"));
    // In a tuple, a path that doesn't exist spoils the reader's type too, and so causes no second error.
    let pair =
        quote!((__popart::constants::reader(&|| __popart::constants::Constant::of(&#path).kind()), const { &#path }));
    quote!((match #pair { (#reader, #constant) => #reader.read(#constant) }))
}
