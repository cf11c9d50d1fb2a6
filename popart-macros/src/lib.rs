//! The macros of popart. Use them through the `popart` crate.
//!
//! They know no op: what they write calls the hidden module `popart::__private`, and the meaning lives there.

mod custom_op;
mod graph;
mod paths;
mod syntax;
mod vertex;

use proc_macro::TokenStream;
use proc_macro2::{Span, TokenStream as Tokens};
use syn::{Error, ItemStruct, Result};

/// Declares an op. The struct's fields are its attributes.
///
/// ```text
/// #[custom_op(domain = "com.acme", signature = <T: Float>(x: T[..s]) -> T[..s])]
/// pub struct Leaky {
///     #[default(0.01)]
///     alpha: f32,
/// }
/// ```
///
/// This implements `Op`, registers the op, and writes the function `leaky`, which takes the inputs and then the
/// attributes that have no default. The others are named arguments in `graph!`, `leaky(x, alpha = 0.1)`, and methods
/// elsewhere: `Leaky::new().alpha(0.1).apply(x)`. An attribute that is an `Option` defaults to `None`.
///
/// Implement `Expand`, `Compute` or `Grow` to say how the op runs, and `Grad` to give it a gradient of its own.
///
/// | Option | Meaning | Default |
/// |---|---|---|
/// | `signature = (…) -> …` | The inputs and outputs, in the types of `graph!`. An input may be an `Option`, and the last a `Vec`. The result may be a tuple, a `Vec` or nothing. `_`, or an input with no type, is any tensor, and `self.name` is an attribute | needed |
/// | `rule = f` or `rule = f(x, self.axis)` | A `const fn` that gives the outputs' shapes: see `popart::shape`. A bare name is given every input and then every attribute | the signature |
/// | `domain`, `name`, `version` | What `Builder` and ONNX files know it by | the crate's name, the struct's name, 1 |
/// | `function = name` | The function's name | the struct's, in snake case |
/// | `inputs = 1..=64` | How many inputs there are in all, when the last is a `Vec` | at least one in the `Vec` |
/// | `advice = "…"` | What to add to the error for a call with the wrong number of arguments | |
/// | `side_effect` | It runs, in order, even if nothing reads its outputs | |
/// | `inline` | Its expansion is recorded in its place, as it must be if it assigns or draws random numbers | |
/// | `no_grad` | It passes no gradient back, and that is no error | |
///
/// The signature and the rule are checked under `cargo check`. Outputs that they leave open come from the op's
/// implementation of `Infer`, or else from its expansion.
#[proc_macro_attribute]
pub fn custom_op(options: TokenStream, item: TokenStream) -> TokenStream {
    on_struct("custom_op", item, |item| custom_op::expand(options.into(), item))
}

/// Functions on tensors, whose shapes `cargo check` checks.
///
/// ```text
/// graph! {
///     pub fn gated(x: f32[batch, inputs], width: usize, bias: bool = true) -> f32[batch, width] {
///         var gate: f32[inputs, width] = init::he_normal();
///         (x @ gate).sigmoid() * nn::linear(x, width, bias = bias)
///     }
/// }
/// ```
///
/// Each function becomes a Rust function on `Tensor`s, and `gated::model(128)` is the model that a session runs. An
/// `impl` block's methods may be graph code too. The code is Rust, with these additions:
///
/// | Form | Meaning |
/// |---|---|
/// | `f32[batch, 64]`, `T[..lead, d]` | A tensor's type. A new lower-case name in a parameter's type is bound by the argument |
/// | `a @ b` | The matrix product, with the precedence of `*` |
/// | `a < b`, `x as f16` | Comparisons and casts of tensors |
/// | `sum(x, axis = 0)`, `x.sum(axis = 0)` | An op with a named attribute, as a function and as a method |
/// | `bias: bool = true` | A parameter with a default, which a call gives by name |
/// | `x[.., 1..3]`, `x[..., -1]`, `x[at..at + n]` | Part of a tensor, to read or to assign |
/// | `var`, `buffer`, `state` | A tensor that is trained and saved, only saved, or kept by one session |
/// | `gated(x, 10) as "h.{i}"` | A name for the result, and a prefix for the weights' names |
/// | `#[ipu(1)] { … }`, `#[recompute] { … }` | Placement and recomputation |
/// | `#[memory_proportion(0.2)]`, `#[partials(f16)]`, `#[remote]` | How an IPU plans products; variables off the chip |
/// | `#[shared] { … }`, `#[evaluate] { … }` | The weights that have these names already; evaluation mode |
/// | `#[unchecked]` | Leaves a statement or a function to be checked when the graph is built |
///
/// `docs/language.md` is the full guide.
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
    on_struct("vertex", item, |item| vertex::expand(options.into(), item))
}

/// The number that stands for the name in a string literal, as in the other macros' code.
#[doc(hidden)]
#[proc_macro]
pub fn name_hash(name: TokenStream) -> TokenStream {
    let hash = syntax::keywords::hash(&syn::parse_macro_input!(name as syn::LitStr).value());
    quote::quote!(#hash).into()
}

/// Runs an attribute macro, which may edit its struct and adds items after it. After an error the struct is still
/// there, so that its users raise no more.
fn on_struct(name: &str, tokens: TokenStream, expand: impl FnOnce(&mut ItemStruct) -> Result<Tokens>) -> TokenStream {
    let Ok(mut item) = syn::parse::<ItemStruct>(tokens.clone()) else {
        let error = Error::new(Span::call_site(), format!("`#[{name}]` goes on a struct"));
        return [error.into_compile_error().into(), tokens].into_iter().collect();
    };
    let added = expand(&mut item).unwrap_or_else(Error::into_compile_error);
    quote::quote!(#item #added).into()
}
