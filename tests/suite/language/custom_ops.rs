//! Declaring ops: inputs, attributes, shape rules and identifiers.

use popart::ndarray::{Array1, Array2, array};
use popart::ops::floor;
use popart::prelude::*;
use popart::shape::{self, Accept, Dim, Ruling, Shape, Value, check, refuse};
use popart::{Attributes, Builder, DataType, Expand, Grad, Infer, Op, OperatorIdentifier, TensorInfo, custom_op, grad};

use super::{build, run};
use crate::common::assert_fails;

/// `x * scale + shift + bias`
#[custom_op(domain = "test.language", version = 3, signature = <T: Float>(x: T[.., n], bias: Option<T[n]>) -> T[.., n])]
struct Affine {
    scale: f32,
    #[default(0)]
    shift: f64,
    #[default("plain")]
    mode: String,
}

impl Expand for Affine {
    fn expand(&self, (x, bias): (Tensor, Option<Tensor>)) -> Tensor {
        let y = x * self.scale + self.shift + bias.unwrap_or(0.into());
        if self.mode == "negated" { -y } else { y }
    }
}

#[test]
fn arguments_are_positional_or_named() {
    graph! {
        fn each_way(x: f32[2]) -> f32[5, 2] {
            stack([
                affine(x, None, 2.0),
                affine(x, x, 2, shift = 1.0),
                affine(x, scale = 3.0),
                affine(x, mode = "negated", bias = x, scale = 1.0),
                Affine::new(2.0).shift(0.5).apply((x, None)),
            ])
        }
    }
    let expected = array![[2., 4.], [4., 7.], [3., 6.], [-2., -4.], [2.5, 4.5]];
    assert_eq!(run::<Array2<f32>>(each_way::model(), &array![1f32, 2.]), expected);
}

#[test]
fn a_builder_finds_an_op_by_its_identifier() -> popart::Result<()> {
    let attempt = |version, attributes| {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorInfo::new(DataType::F32, [2]));
        let outputs =
            builder.custom_op(&OperatorIdentifier::new("test.language", "Affine", version), [x], attributes)?;
        builder.output("y", outputs[0]);
        builder.finish()
    };
    let scale = || Attributes::new().with("scale", &2f32);
    assert_eq!(run::<Array1<f32>>(attempt(7, scale())?, &array![1f32, 2.]), array![2., 4.]);
    assert_fails(attempt(2, scale()), &["opset 2"]);
    assert_fails(attempt(3, Attributes::new()), &["'scale' is missing"]);
    assert_fails(attempt(3, scale().with("shfit", &1f32)), &["did you mean 'shift'"]);
    Ok(())
}

/// The first and the second half of an axis.
#[custom_op(signature = (x) -> (_, _), rule = halved)]
struct Halves {
    #[default(-1)]
    axis: i64,
}

const fn halved(x: Shape, axis: Value) -> Ruling<[Shape; 2]> {
    let Some(axis) = check!(shape::axis(x, axis)) else { return Accept([x.without_lengths(); 2]) };
    let half = match x.dim(axis) {
        Dim::Known(length) if length % 2 == 1 => refuse!("axis ", axis, " of ", x, " is odd"),
        Dim::Known(length) => Dim::Known(length / 2),
        _ => Dim::Unknown,
    };
    Accept([x.with_dim(axis, half); 2])
}

impl Expand for Halves {
    fn expand(&self, x: Tensor) -> (Tensor, Tensor) {
        let parts = popart::ops::Split::new(2).axis(self.axis).apply(x);
        (parts[0], parts[1])
    }
}

/// Each input's sum.
#[custom_op(signature = (parts: Vec<f32[..]>) -> Vec<_>, inputs = 2..=3)]
struct Sums;

impl Infer for Sums {
    fn infer(&self, parts: Vec<TensorInfo>) -> popart::Result<Vec<TensorInfo>> {
        Ok(parts.iter().map(|part| part.with_shape([])).collect())
    }
}

impl Expand for Sums {
    fn expand(&self, parts: Vec<Tensor>) -> Vec<Tensor> {
        parts.into_iter().map(sum).collect()
    }
}

#[test]
fn a_rule_is_a_const_fn_or_an_implementation_of_infer() {
    graph! {
        fn summed(x: f32[n], count: usize) -> f32[count] {
            let (a, b) = halves(x);
            stack(sums(&[a, b, x, x][..count]))
        }
    }
    assert_eq!(run::<Array1<f32>>(summed::model(3), &array![1f32, 2., 3., 4.]), array![3., 7., 10.]);
    assert_fails(build(summed::model(2), &[&[3]]), &["halves: axis 0 of f32[3] is odd"]);
    assert_fails(build(summed::model(4), &[&[4]]), &["sums: takes 2 to 3 inputs, but was given 4"]);
}

/// Rounds, and passes the gradient straight through.
#[custom_op(signature = (x: T[..s]) -> T[..s])]
struct Quantise {
    #[default(1.0)]
    step: f32,
}

/// Squares, and passes no gradient.
#[custom_op(signature = (x: f32[_]) -> _, no_grad, function = frozen_square)]
struct Frozen;

graph! {
    impl Expand for Quantise {
        fn expand(&self, x: T[..s]) -> T[..s] {
            floor(x / self.step) * self.step
        }
    }

    impl Grad for Quantise {
        fn grad(&self, x: T[..s], _: T[..s], dy: T[..s]) -> T[..s] {
            select(x > 0.0, dy, 0.0)
        }
    }

    impl Expand for Frozen {
        fn expand(&self, x: Tensor) -> Tensor {
            x * x
        }
    }
}

#[test]
fn a_gradient_is_graph_code_or_is_declared_absent() {
    graph! {
        fn through(x: f32[..s]) -> (f32[..s], f32[..s]) {
            let y = quantise(x, step = 0.5) * 3 + frozen_square(x);
            (y, grad(y, x))
        }
    }
    let found: (Array1<f32>, Array1<f32>) = run(through::model(), &array![1.25f32, -1.]);
    assert_eq!(found, (array![4.5625, -2.], array![3., 0.]));
    assert_fails(build(through::model(), &[&[1, 2]]), &["frozen_square: `x` is f32[1, 2], but must be f32[_]"]);
}

#[test]
fn an_op_may_have_the_name_of_a_built_in_one() {
    #[custom_op(signature = (x: T[a, b]) -> T[b, a])]
    struct Softmax {
        #[default(1)]
        axis: i32,
    }
    impl Expand for Softmax {
        fn expand(&self, x: Tensor) -> Tensor {
            transpose(x) * self.axis
        }
    }
    graph! {
        fn own(x: f32[1, 2]) -> f32[2, 1] {
            softmax(x) + softmax(x, axis = 10)
        }
    }
    assert_eq!(run::<Array2<f32>>(own::model(), &array![[1f32, 2.]]), array![[11.], [22.]]);
}
