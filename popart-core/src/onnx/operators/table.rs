//! How an op of a file is declared: its inputs, its attributes, and the graph code that it stands for.

use std::sync::Arc;

use crate::ir::{AttributeValue, Attributes, Tensor};
use crate::onnx::body::{Body, Handler, Node};
use crate::onnx::values::{Sequence, Value};
use crate::types::{Error, Result, TensorData, bail};

/// An op, from one opset until the next in which its meaning changes.
pub struct Operator {
    pub name: &'static str,
    pub since: u32,
    pub inputs: &'static [Input],
    pub attributes: &'static [&'static str],
    /// Reads the attributes, or notes what is wrong with them.
    pub prepare: fn(&mut Fields) -> Option<Handler>,
}

/// Declares a file's `OPERATORS`, each as `Name since (inputs) [attributes] => outputs;`.
///
/// An input is a `Tensor` unless it names another [`Operand`]. An attribute is a [`Field`] with an optional default.
///
/// With `where name = value` before the arrow, `value` is made from the attributes once, at loading, and takes their place.
macro_rules! operators {
    ($(
        $name:ident $since:literal ($($input:ident $(: $operand:ty)?),*)
        $([$($attribute:ident: $field:ty $(= $default:expr)?),* $(,)?])?
        $(where $prepared:ident = $value:expr)? => $outputs:expr;
    )*) => {
        #[allow(non_snake_case, unused_mut, unused_variables)]
        pub const OPERATORS: &[$crate::onnx::operators::table::Operator] = &[$($crate::onnx::operators::table::Operator {
            name: stringify!($name),
            since: $since,
            inputs: &[$(<operators!(@operand $($operand)?) as $crate::onnx::operators::table::Operand>::INPUT),*],
            attributes: &[$($(stringify!($attribute)),*)?],
            prepare: |fields| {
                $($(let $attribute = fields.read::<$field>(stringify!($attribute), None$(.or(Some($default)))?);)*)?
                $($(let $attribute = $attribute?;)*)?
                operators!(@handler fields ($($input $(: $operand)?),*) [$($($attribute)*)?] $($prepared = $value)? => $outputs)
            },
        }),*];
    };
    (@handler $fields:ident $inputs:tt $attributes:tt $prepared:ident = $value:expr => $outputs:expr) => {{
        let prepare = || -> $crate::types::Result<_> { Ok(std::sync::Arc::new($value)) };
        let $prepared = prepare().map_err(|error| $fields.problems.push(error)).ok()?;
        operators!(@handler $fields $inputs [$prepared] => $outputs)
    }};
    (@handler $fields:ident ($($input:ident $(: $operand:ty)?),*) [$($attribute:ident)*] => $outputs:expr) => {
        Some(Box::new(move |mut node| {
            $(let $input: operators!(@operand $($operand)?) = $crate::onnx::operators::table::Operand::take(&mut node)?;)*
            $(let $attribute = Clone::clone(&$attribute);)*
            Ok($crate::onnx::values::Values::into_values($outputs))
        }))
    };
    (@operand) => { Tensor };
    (@operand $operand:ty) => { $operand };
}

pub(crate) use operators;

/// What an op says of one of its inputs.
#[derive(Clone, Copy)]
pub struct Input {
    /// How few and how many of the node's inputs it takes.
    pub count: (usize, usize),
    pub role: Role,
}

/// What an initializer is to the op that reads it. Of several roles, the last here counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Something to train.
    Weight,
    /// The codes of quantised weights, or their scales or zero points.
    Quantized,
    /// A running statistic.
    Statistic,
    /// A part of the op's definition, such as a limit or a scale.
    Setting,
    /// What the op assigns, whatever its type.
    Target,
}

/// A type in which an op can take an input.
pub trait Operand<'a>: Sized {
    const INPUT: Input;

    /// Takes the next of the node's inputs.
    fn take(node: &mut Node<'a>) -> Result<Self>;
}

/// A tensor that isn't trained.
#[derive(Clone, Copy)]
pub struct Setting(pub Tensor);

/// A part of quantised weights. If it is large it is a variable, so that its packing can take its place.
#[derive(Clone, Copy)]
pub struct Quantized(pub Tensor);

/// A tensor that is saved with the weights, but isn't trained.
#[derive(Clone, Copy)]
pub struct Statistic(pub Tensor);

/// A tensor that the op assigns.
#[derive(Clone, Copy)]
pub struct Target(pub Tensor);

macro_rules! operands {
    ($($type:ty: $role:ident, |$node:ident| $value:expr;)*) => {$(
        impl Operand<'_> for $type {
            const INPUT: Input = Input { count: (1, 1), role: Role::$role };

            fn take($node: &mut Node<'_>) -> Result<Self> {
                $value
            }
        }
    )*};
}

operands! {
    Tensor: Weight, |node| node.next().flatten().ok_or_else(|| Error::new("an input is missing"));
    Setting: Setting, |node| Tensor::take(node).map(Setting);
    Quantized: Quantized, |node| Tensor::take(node).map(Quantized);
    Statistic: Statistic, |node| Tensor::take(node).map(Statistic);
    Target: Target, |node| Tensor::take(node).map(Target);
    Value: Weight, |node| Ok(node.next_item());
    Sequence: Weight, |node| node.next_item().sequence().cloned();
    TensorData: Setting, |node| node.next_value();
    Vec<i64>: Setting, |node| node.next_value()?.to_i64s();
    Vec<f64>: Setting, |node| node.next_value()?.to_f64s();
    Vec<usize>: Setting, |node| Vec::<i64>::take(node)?.into_iter().map(natural).collect();
    i64: Setting, |node| single(Vec::take(node)?);
    f64: Setting, |node| single(Vec::take(node)?);
    usize: Setting, |node| natural(i64::take(node)?);
}

fn single<T: Copy>(values: Vec<T>) -> Result<T> {
    let [value] = values[..] else { bail!("expected one number, but found {}", values.len()) };
    Ok(value)
}

/// A number that mustn't be negative.
pub fn natural(number: i64) -> Result<usize> {
    usize::try_from(number).map_err(|_| Error::new(format!("expected a count, but found {number}")))
}

impl<'a, T: Operand<'a>> Operand<'a> for Option<T> {
    const INPUT: Input = Input { count: (0, 1), ..T::INPUT };

    fn take(node: &mut Node<'a>) -> Result<Self> {
        if node.has_next() { T::take(node).map(Some) } else { Ok(node.next().and(None)) }
    }
}

/// All the inputs that are left.
impl Operand<'_> for Vec<Tensor> {
    const INPUT: Input = Input { count: (0, usize::MAX), role: Role::Weight };

    fn take(node: &mut Node<'_>) -> Result<Self> {
        node.map(|tensor| tensor.ok_or_else(|| Error::new("an input is missing"))).collect()
    }
}

/// All the inputs that are left, of which any may be left out.
impl Operand<'_> for Vec<Option<Tensor>> {
    const INPUT: Input = Vec::<Tensor>::INPUT;

    fn take(node: &mut Node<'_>) -> Result<Self> {
        Ok(node.collect())
    }
}

/// All the inputs that are left, of any kind.
impl Operand<'_> for Vec<Value> {
    const INPUT: Input = Vec::<Tensor>::INPUT;

    fn take(node: &mut Node<'_>) -> Result<Self> {
        Ok((0..node.inputs_left()).map(|_| node.next_item()).collect())
    }
}

/// The node itself, which takes no input.
impl<'a> Operand<'a> for Node<'a> {
    const INPUT: Input = Input { count: (0, 0), role: Role::Weight };

    fn take(node: &mut Node<'a>) -> Result<Self> {
        Ok(*node)
    }
}

/// A node's attributes, and what has been found wrong with them.
#[derive(Default)]
pub struct Fields {
    pub values: Attributes,
    pub graphs: Vec<(String, Arc<Body>)>,
    pub problems: Vec<Error>,
}

impl Fields {
    /// An attribute, or else its default, or else nothing and a note of the problem.
    pub fn read<T: Field>(&mut self, name: &str, default: Option<T>) -> Option<T> {
        let value = T::find(self, name)
            .and_then(|value| value.or(default).or_else(T::absent).ok_or_else(|| Error::new("it is missing")));
        value.map_err(|error| self.problems.push(error.context(format_args!("attribute '{name}'")))).ok()
    }

    fn graph(&self, name: &str) -> Option<Arc<Body>> {
        self.graphs.iter().find(|(other, _)| other == name).map(|(_, body)| body.clone())
    }
}

/// A type in which an op can take an attribute.
pub trait Field: Sized {
    fn find(fields: &Fields, name: &str) -> Result<Option<Self>>;

    fn absent() -> Option<Self> {
        None
    }
}

impl<T: AttributeValue> Field for T {
    fn find(fields: &Fields, name: &str) -> Result<Option<Self>> {
        match fields.graph(name) {
            Some(_) => bail!("it can't be a graph"),
            None => fields.values.get(name).map(T::from_attribute).transpose(),
        }
    }

    fn absent() -> Option<Self> {
        <T as AttributeValue>::absent()
    }
}

impl Field for Arc<Body> {
    fn find(fields: &Fields, name: &str) -> Result<Option<Self>> {
        Ok(fields.graph(name))
    }
}
