//! What a graph function calls as it runs: the checks of its types, its variables, and its blocks.

use std::sync::atomic::{AtomicU32, Ordering};

use ndarray::{ArrayBase, Data};

use crate::declaration::Argument;
use crate::ir::{Init, Slot, Tensor, Tensors, VariableKind};
use crate::shape::{Dim, Ruling, Shape, Value};
use crate::trace::{self, Dimension, Rest, TensorSpec, or_fail};
use crate::types::{DataType, Element, Error, Marks, TensorData, TensorInfo};

/// `var`
pub const VAR: VariableKind = VariableKind::Weight;
/// `buffer`
pub const BUFFER: VariableKind = VariableKind::Buffer;
/// `state`
pub const STATE: VariableKind = VariableKind::State;

/// The shapes in an argument. It has the methods of [`Value`] that the checks of a signature call.
#[allow(clippy::large_enum_variant)] // Nearly all are tensors.
pub enum Description {
    /// A tensor.
    Tensor(Shape),
    /// A list or a tuple.
    List(Vec<Self>),
    /// Anything else, or nothing.
    Other,
}

impl Description {
    /// Describes a tensor.
    #[track_caller]
    pub fn tensor(tensor: &Tensor) -> Self {
        Self::Tensor((*tensor).into())
    }

    /// Describes a list or a tuple.
    pub fn list(items: impl IntoIterator<Item = Self>) -> Self {
        Self::List(items.into_iter().collect())
    }

    /// As [`Value::shape`].
    pub fn shape(&self) -> Shape {
        if let Self::Tensor(shape) = self { *shape } else { Shape::UNKNOWN }
    }

    /// As [`Value::count`].
    pub fn parts(&self) -> Option<usize> {
        if let Self::List(items) = self { Some(items.len()) } else { None }
    }

    /// As [`Value::item`].
    pub fn part(&self, index: usize) -> &Self {
        if let Self::List(items) = self { items.get(index).unwrap_or(&Self::Other) } else { &Self::Other }
    }
}

/// What a rule accepts. Its refusal becomes the graph's error, in the words that `cargo check` would have used.
#[track_caller]
pub fn enforce<T>(op: &str, ruling: Ruling<T>) -> Option<T> {
    or_fail(ruling.into_result().map_err(|message| Error::new(message).context(op)))
}

/// Runs a closure, so that `return` leaves only that.
pub fn run<T>(body: impl FnOnce() -> T) -> T {
    body()
}

/// The element type that a name is bound to, or `f32` if no tensor has bound it.
pub fn bound_type(value: &Value<'_>) -> DataType {
    value.data_type().unwrap_or(DataType::F32)
}

/// The length that a name is bound to: 0 if only absent tensors have it, and 1 if the arguments are about to be refused.
pub fn bound_length(value: &Value<'_>) -> usize {
    match value.dim() {
        Dim::Known(length) => length,
        Dim::Named(_) => 1,
        Dim::Unknown => 0,
    }
}

/// The lengths that a `..name` is bound to.
pub fn bound_lengths(value: &Value<'_>) -> Vec<usize> {
    value.dims().dims().iter().filter_map(|dim| dim.known()).collect()
}

/// A host expression as a dimension.
#[track_caller]
pub fn declared_length(length: impl Argument<usize>) -> Value<'static> {
    Value::from_dim(Dim::Known(length.convert()))
}

/// A host expression as several dimensions.
pub fn declared_lengths(lengths: &(impl AsRef<[usize]> + ?Sized)) -> Value<'static> {
    Value::Lengths(Shape::known(DataType::F32, lengths.as_ref()))
}

/// A length or a list of them, as a piece of `[..lead, -1]`.
#[track_caller]
pub fn integers(lengths: impl Argument<Vec<i64>>) -> Vec<i64> {
    lengths.convert()
}

/// An input of `name::model()`.
pub fn model_input(name: &str, declared: Shape, is_optional: bool) -> TensorSpec {
    TensorSpec::new(name, declared.data_type(), declared.rank().map(|_| dimensions(declared)), is_optional)
}

/// The same input, whose shape is `[before, ..name, after]`.
pub fn with_rest(input: TensorSpec, before: Shape, name: &str, after: Shape) -> TensorSpec {
    TensorSpec { rest: Some(Rest { before: dimensions(before), name: name.into(), after: dimensions(after) }), ..input }
}

fn dimensions(declared: Shape) -> Vec<Dimension> {
    let dimension = |dim: &Dim| match *dim {
        Dim::Known(length) => Dimension::Fixed(length),
        Dim::Named(name) => Dimension::Open(name.into()),
        Dim::Unknown => Dimension::Open(String::new()),
    };
    declared.dims().iter().map(dimension).collect()
}

/// What a variable whose elements are `E`s can start as.
#[diagnostic::on_unimplemented(
    message = "this variable starts as a function of `init`, a number or an array of `{E}`, not `{Self}`"
)]
pub trait Initial<E>: Into<Init> {
    /// Converts it.
    fn into_init(self) -> Init {
        self.into()
    }
}

/// A number fills the variable.
macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl From<$number> for Init {
            fn from(number: $number) -> Self {
                crate::init::constant(number)
            }
        }

        #[diagnostic::do_not_recommend]
        impl<E> Initial<E> for $number {}
    )*};
}

numbers!(bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, half::f16, half::bf16, f32, f64);

impl<E> Initial<E> for Init {}
impl<E> Initial<E> for TensorData {}
impl<S: Data<Elem: Element>, D: ndarray::Dimension> Initial<S::Elem> for ArrayBase<S, D> {}
impl<S: Data<Elem: Element>, D: ndarray::Dimension> Initial<S::Elem> for &ArrayBase<S, D> {}

/// `var name: declared = init;`
#[track_caller]
pub fn declare(kind: VariableKind, name: &str, declared: Shape, init: impl Into<Init>) -> Tensor {
    match declared.to_known() {
        Some((data_type, shape)) => trace::variable(kind, name, TensorInfo::new(data_type, shape), init),
        None => trace::fail(Error::new(format!("`{name}` is too large, or has more than 16 dimensions"))),
    }
}

/// `variable = value`
#[track_caller]
pub fn assign(name: &str, variable: Tensor, value: impl Into<Tensor>) {
    let value = value.into();
    let what = format!("the value for `{name}`");
    if value.scalar().is_some()
        || enforce("assign", crate::shape::conform(&what, value.into(), variable.into())).is_some()
    {
        trace::assign(variable, value);
    }
}

/// Places what `body` records on one of several IPUs. `graph!` spells this `#[ipu(chip)] { … }`.
#[track_caller]
pub fn on_ipu<T>(chip: usize, body: impl FnOnce() -> T) -> T {
    let ipu = or_fail(u16::try_from(chip).map_err(|_| Error::new(format!("there is no IPU {chip}"))));
    trace::marked(Marks { ipu, ..Marks::default() }, body)
}

/// Has what `body` records computed again for the backward pass, rather than kept. `graph!` spells this
/// `#[recompute] { … }`.
pub fn recompute<T>(body: impl FnOnce() -> T) -> T {
    static BLOCKS: AtomicU32 = AtomicU32::new(0);
    trace::marked(Marks { recompute: Some(BLOCKS.fetch_add(1, Ordering::Relaxed)), ..Marks::default() }, body)
}

/// Lets each product in `body`, and those of its gradient, use this share of an IPU tile's memory while it runs, in place of
/// the session's `availableMemoryProportion`. `graph!` spells this `#[memory_proportion(proportion)] { … }`.
#[track_caller]
pub fn memory_proportion<T>(proportion: impl Into<f64>, body: impl FnOnce() -> T) -> T {
    let proportion = proportion.into();
    if !(0.0..=1.0).contains(&proportion) {
        trace::fail(Error::new(format!("memory_proportion: it is {proportion}, but must be from 0 to 1")));
    }
    trace::marked(Marks { memory_proportion: Some((proportion as f32).to_bits()), ..Marks::default() }, body)
}

/// Has an IPU sum the terms of each `f16` product in `body`, and those of its gradient, in `f16` or in `f32`, in place of the
/// session's `partialsType`. `graph!` spells this `#[partials(f16)] { … }`.
#[track_caller]
pub fn partials<T>(data_type: DataType, body: impl FnOnce() -> T) -> T {
    if ![DataType::F16, DataType::F32].contains(&data_type) {
        trace::fail(Error::new(format!("partials: they are {data_type}, but must be f16 or f32")));
    }
    trace::marked(Marks { partials: Some(data_type), ..Marks::default() }, body)
}

/// Has an IPU keep the variables that `body` declares in streaming memory, and fetch them for each use. Other devices ignore
/// it. `graph!` spells this `#[remote] { … }`.
pub fn remote<T>(body: impl FnOnce() -> T) -> T {
    trace::marked(Marks { remote: true, ..Marks::default() }, body)
}

/// Lets what `body` declares be the weights that have those names already. `graph!` spells this `#[shared] { … }`.
pub fn shared<T>(body: impl FnOnce() -> T) -> T {
    trace::sharing(body)
}

/// Records `body` in evaluation mode, even in a training step. Gradients still flow through it. `graph!` spells this
/// `#[evaluate] { … }`.
pub fn evaluate<T>(body: impl FnOnce() -> T) -> T {
    trace::marked(Marks { evaluates: true, ..Marks::default() }, body)
}

/// The gradient of the sum of `y` with respect to `x`, which is a tensor, or a tuple, an array or a `Vec` of them.
///
/// The result is graph code like any other, so `grad` applies to it in turn.
#[track_caller]
pub fn grad<X: Tensors>(y: Tensor, x: X) -> X {
    let slots = x.into_slots();
    let mut gradients = trace::gradient(y, &Vec::from_iter(slots.iter().flatten().copied())).into_iter();
    X::from_slots(slots.iter().map(|slot| slot.map(|_| gradients.next().unwrap_or_else(Tensor::missing))).collect())
}
