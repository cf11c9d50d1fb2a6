//! `graph!`. Each function becomes three things:
//!
//! - a Rust function that records ops when it is called ([`function`], [`body`], [`defaults`], [`methods`]);
//! - a constant within that, which checks its shapes, so that mistakes show under `cargo check` ([`shape_check`], [`lookup`]);
//! - its twin: a type of the same name, with `model` and the rule that its callers' shape checks use ([`twin`]).

mod body;
mod context;
mod defaults;
mod forms;
mod function;
mod lookup;
mod methods;
mod shape_check;
mod surroundings;
mod thresholds;
mod twin;

use std::rc::Rc;

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::parse::{Parse, ParseStream, Parser};
use syn::visit_mut::VisitMut;
use syn::{Attribute, Error, FnArg, Generics, ImplItem, Item, ItemFn, ItemImpl, Result, Visibility};

use self::body::Body;
use self::context::{Context, Sibling};
use self::forms::conditions;
use self::function::{Function, has_default};
use self::lookup::Lookups;
use self::methods::Methods;
use self::surroundings::Surroundings;
use crate::paths;
use crate::syntax::desugar;
use crate::syntax::types::Erase;

pub fn expand(input: TokenStream) -> TokenStream {
    let (mut items, mut errors) = (Vec::new(), Vec::new());
    let parsed = (|input: ParseStream| parse_items(input, &mut items, &mut errors)).parse2(desugar::code(input));
    errors.extend(parsed.err());
    let siblings = items.iter().filter_map(|item| match item {
        Item::Fn(ItemFn { sig, .. }) => {
            Some(Sibling { name: sig.ident.clone(), has_defaults: sig.inputs.iter().any(has_default) })
        }
        _ => None,
    });
    let surroundings = Rc::new(Surroundings::new(&items));
    let context = Context { private: paths::private(), siblings: siblings.collect(), surroundings, methods: None };
    let items = Vec::from_iter(items.into_iter().map(|item| expand_item(&context, item)));
    errors
        .into_iter()
        .map(Error::into_compile_error)
        .chain(items)
        .chain(context.surroundings.declare(&context.private))
        .collect()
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
    let (rust, conditions) = (rust_function(&function, context), conditions(&function.item.attrs));
    let twin = twin::expand(&function, context);
    quote!(#error #rust #(#conditions #twin)*)
}

fn implementation(context: &Context, mut block: ItemImpl) -> TokenStream {
    let mut errors = Vec::new();
    for member in &mut block.items {
        let ImplItem::Fn(method) = member else { continue };
        let syn::ImplItemFn { attrs, vis, sig, block: body, .. } = method.clone();
        let default = sig.inputs.iter().find(|input| has_default(input)).cloned();
        let (mut function, mut error) =
            Function::new(ItemFn { attrs, vis, sig, block: Box::new(body) }, &block.generics);
        if let Some(FnArg::Typed(parameter)) = default {
            let message = "a method's parameter can't have a default, but a free function's can";
            error = Some(Error::new_spanned(parameter.pat, message).into_compile_error());
            function.defaults.fill(None);
        }
        let conditions = conditions(block.attrs.iter().chain(&method.attrs));
        errors.extend(error.map(|error| quote!(#conditions #error)));
        *member = ImplItem::Verbatim(rust_function(&function, context));
    }
    Erase(&context.private).visit_item_impl_mut(&mut block);
    quote!(#block #(#errors)*)
}

fn rust_function(function: &Function, outer: &Context) -> TokenStream {
    let is_outermost = outer.methods.is_none();
    let (mut context, mut lookups) = (outer.clone(), Lookups::new(is_outermost.then(|| outer.surroundings.clone())));
    let (code, defaults) = (&function.item.block, &function.defaults);
    let methods =
        is_outermost.then(|| context.methods.insert(Methods::within(quote!(#code #(#defaults)*))).items(&mut lookups));
    let check = shape_check::expand(function, &context, &mut lookups).map(|statements| lookups.check(&statements));
    let block = Body::rewrite(function, &context, &mut lookups, expand_item);
    let ((attrs, code), private) = (function.expand(&context, &block), &context.private);
    let code = lookups.around(private, &quote!(#methods #check #code));
    let code = quote! {
        #[allow(unused_imports)]
        use #private::{self as __popart, Overloadable as _, Storable as _, Subscriptable as _, TakesNames as _};
        #code
    };
    if function.has_defaults() {
        return defaults::expand(function, &context, attrs, &code);
    }
    let (vis, sig) = (&function.item.vis, function.rust_signature(&context));
    quote!(#(#attrs)* #[allow(unused_qualifications)] #vis #sig { #code })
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
