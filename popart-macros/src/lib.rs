//! The macros of popart. Use them through the `popart` crate, which documents them.
//!
//! They know no op: what they write calls the hidden module `popart::__private`, and the meaning lives there.

mod custom_op;
mod graph;
mod paths;
mod syntax;
mod vertex;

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

/// Declares a vertex: a struct whose `compute` runs on a tile, on the elements that its fields are connected to.
///
/// ```text
/// #[vertex(types(f16, f32), cycles = 6 + 3 * self.out.len())]
/// struct Scale<'a, T> { x: Input<'a, [T]>, out: Output<'a, [T]>, factor: f32 }
///
/// impl<T: Float> Vertex for Scale<'_, T> { fn compute(&mut self) -> bool { … } }
/// ```
///
/// A field is an `Input`, an `Output` or an `InOut` of `T`, `[T]` or `Ragged<T>`. Any other is state, which must be `Copy`.
///
/// - `types(…)` lists what the type parameter can be, or a tuple for each choice if there are several.
/// - `cycles = …` estimates a worker's cycles, as a `usize`, from the fields' lengths and the state.
///
/// `Scale::vertex()` starts an instance, which has `on_tile` and a method for each field. `TileGraph::add_vertex`,
/// `TileGraph::spread` and `test_vertex` take it.
#[proc_macro_attribute]
pub fn vertex(options: TokenStream, item: TokenStream) -> TokenStream {
    vertex::expand(options.into(), item.into()).into()
}
