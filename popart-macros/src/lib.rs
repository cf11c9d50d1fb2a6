//! The macros of popart. Use them through the `popart` crate, which documents them.
//!
//! They know no op: what they write calls the hidden module `popart::__private`, and the meaning lives there.

mod custom_op;
mod graph;
mod paths;
mod syntax;

use proc_macro::TokenStream;

#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn custom_op(options: TokenStream, item: TokenStream) -> TokenStream {
    custom_op::expand(options.into(), item.into()).into()
}

#[allow(missing_docs)]
#[proc_macro]
pub fn graph(items: TokenStream) -> TokenStream {
    graph::expand(items.into()).into()
}
