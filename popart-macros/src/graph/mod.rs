//! `graph!`. Each function becomes three things:
//!
//! - a Rust function that records ops when it is called ([`function`], [`body`]);
//! - a constant that checks its shapes, so that mistakes show under `cargo check` ([`shape_check`], [`lookup`]);
//! - its twin: a type of the same name, with `model` and the rule that its callers' shape checks use ([`twin`]).

mod body;
mod forms;
mod function;
mod lookup;
mod shape_check;
mod thresholds;
mod twin;

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::parse::{Parse, ParseStream, Parser};
use syn::visit_mut::VisitMut;
use syn::{Attribute, Error, Generics, ImplItem, Item, ItemFn, ItemImpl, Result, Visibility};

use self::body::Body;
use self::forms::conditions;
use self::function::{Context, Function};
use crate::paths;
use crate::syntax::desugar;
use crate::syntax::types::Erase;

pub fn expand(input: TokenStream) -> TokenStream {
    let (mut items, mut errors) = (Vec::new(), Vec::new());
    let parsed = (|input: ParseStream| parse_items(input, &mut items, &mut errors)).parse2(desugar::code(input));
    errors.extend(parsed.err());
    let siblings =
        items.iter().filter_map(|item| if let Item::Fn(item) = item { Some(item.sig.ident.clone()) } else { None });
    let context = Context { private: paths::private(), siblings: siblings.collect() };
    let items = items.into_iter().map(|item| expand_item(&context, item));
    errors.into_iter().map(Error::into_compile_error).chain(items).collect()
}

fn expand_item(context: &Context, item: Item) -> TokenStream {
    match item {
        Item::Fn(item) => free_function(context, item),
        Item::Impl(item) => implementation(context, item),
        mut item => {
            Erase(&context.private).visit_item_mut(&mut item);
            item.into_token_stream()
        }
    }
}

fn free_function(context: &Context, item: ItemFn) -> TokenStream {
    let (function, error) = Function::new(item, &Generics::default());
    let (rust, check, twin) =
        (rust_function(&function, context), shape_check::expand(&function, context), twin::expand(&function, context));
    let conditions = conditions(&function.item.attrs);
    let extras = check.into_iter().chain(twin).map(|item| quote!(#conditions #item));
    quote!(#error #rust #(#extras)*)
}

fn implementation(context: &Context, mut block: ItemImpl) -> TokenStream {
    let mut extras = Vec::new();
    for member in &mut block.items {
        let ImplItem::Fn(method) = member else { continue };
        let syn::ImplItemFn { attrs, vis, sig, block: body, .. } = method.clone();
        let (function, error) = Function::new(ItemFn { attrs, vis, sig, block: Box::new(body) }, &block.generics);
        let conditions = conditions(block.attrs.iter().chain(&method.attrs));
        extras.extend(
            error.into_iter().chain(shape_check::expand(&function, context)).map(|item| quote!(#conditions #item)),
        );
        *member = ImplItem::Verbatim(rust_function(&function, context));
    }
    Erase(&context.private).visit_item_impl_mut(&mut block);
    quote!(#block #(#extras)*)
}

fn rust_function(function: &Function, context: &Context) -> TokenStream {
    function.expand(context, &Body::rewrite(function, context, expand_item))
}

/// Parses items. A function whose body doesn't parse is kept as a stub, so that its callers raise no more errors.
fn parse_items(input: ParseStream, items: &mut Vec<Item>, errors: &mut Vec<Error>) -> Result<()> {
    while !input.is_empty() {
        if input.fork().parse::<Header>().is_err() {
            items.push(input.parse()?);
            continue;
        }
        let (Header { attrs, vis, sig }, body) = (input.parse()?, input.parse::<TokenTree>()?);
        let block = syn::parse2(body.into()).unwrap_or_else(|error| {
            errors.push(error);
            function::stub()
        });
        items.push(Item::Fn(ItemFn { attrs, vis, sig, block: Box::new(block) }));
    }
    Ok(())
}

/// All of a function but its body.
struct Header {
    attrs: Vec<Attribute>,
    vis: Visibility,
    sig: syn::Signature,
}

impl Parse for Header {
    fn parse(input: ParseStream) -> Result<Self> {
        Ok(Self { attrs: Attribute::parse_outer(input)?, vis: input.parse()?, sig: input.parse()? })
    }
}
