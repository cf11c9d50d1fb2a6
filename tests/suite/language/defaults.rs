//! Graph functions whose parameters have defaults.

use popart::Model;
use popart::prelude::*;

use super::build;

graph! {
    /// `x * scale + shift + offset`, where `scale` is the length of `x` unless it is given.
    pub fn affine(x: f32[n], shift: f64, scale: f64 = n as f64, offset: Option<f32[n]> = None) -> f32[n] {
        let y = x * scale + shift;
        if let Some(offset) = offset { y + offset } else { y }
    }

    fn resized(x: f32[n], rows: usize = 1, columns: usize = n / rows) -> f32[rows, columns] {
        reshape(x, [rows, columns])
    }

    fn kinds<N: Into<f64>>(
        x: Tensor,
        number: N,
        change: impl Fn(Tensor) -> Tensor,
        label: &str = "none",
        activation: fn(Tensor) -> Tensor = |x| x,
        stride: [usize; 2] = 1,
        limit: Option<usize> = None,
        mut count: usize = 0,
    ) -> Tensor {
        count += label.len() + stride[0] * stride[1] + limit.unwrap_or(0);
        activation(change(x * number.into())) + count
    }
}

fn run(model: Model) -> ArrayD<f32> {
    InferenceSession::new(model, &Device::cpu()).unwrap().call(array![1f32, -2.]).unwrap()
}

#[test]
fn a_parameter_that_is_left_out_has_its_default() {
    graph! {
        fn calls(x: f32[2]) -> f32[5, 2] {
            stack([
                affine(x, 1.0),
                affine(x, 1.0, scale = 3),
                affine(x, offset = x, shift = 0.5),
                affine(x = x, shift = 0.0, offset = None, scale = -1.0),
                resized(x)[0] + resized(x, rows = 2)[.., 0],
            ])
        }
    }
    assert_eq!(run(calls::model()), array![[3., -3.], [4., -5.], [3.5, -5.5], [-1., 2.], [2., -4.]].into_dyn());
}

#[test]
fn plain_rust_and_models_take_the_parameters_with_no_default() {
    assert_eq!(run(affine::model(1.0)), array![3., -3.].into_dyn());
    let mut session = InferenceSession::new(affine::model(0.0), &Device::cpu()).unwrap();
    assert_eq!(session.call::<Array1<f32>>((array![1f32], array![5f32])).unwrap(), array![6.]);

    let mut builder = Builder::new();
    let x = builder.input("x", TensorInfo::new(DataType::F32, [2]));
    builder.output("y", affine(x, 10.0));
    assert_eq!(run(builder.finish().unwrap()), array![12., 6.].into_dyn());
}

#[test]
fn arguments_coerce_and_closures_are_inferred_as_in_a_plain_call() {
    graph! {
        fn calls(x: f32[2]) -> f32[3, 2] {
            let label = String::from("ab");
            stack([
                kinds(x, 2.0, |x| x + 1.0),
                kinds(x, 1_u8, change = |x| x + x.dim(0), label = &label, activation = relu, stride = [2, 3]),
                kinds(x, 1.0, |x| x, activation = |x| -x, stride = 3, limit = 10, count = 100),
            ])
        }
    }
    assert_eq!(run(calls::model()), array![[8., 2.], [11., 8.], [122., 125.]].into_dyn());
}

#[test]
fn unchecked_code_gets_its_errors_when_the_graph_is_built() {
    graph! {
        #[unchecked]
        fn missing(x: f32[2]) -> f32[2] {
            affine(x, scale = 1.0)
        }

        #[unchecked]
        fn twice(x: f32[2]) -> f32[2] {
            affine(x, 1.0, shift = 1.0)
        }
    }
    let error = |model| build(model, &[&[2]]).unwrap_err().to_string();
    assert!(error(missing::model()).contains("affine: `shift` has no default, and is missing"));
    assert!(error(twice::model()).contains("`shift` is given twice"));
}

#[test]
fn a_default_costs_the_other_parameters_no_inference() {
    graph! {
        fn summed(
            x: Tensor,
            sizes: Vec<usize>,
            window: [usize; 2],
            add: fn(usize, usize) -> usize = |a: usize, b: usize| a + b,
            last: fn(Tensor) -> Tensor = |t| t.relu(),
        ) -> Tensor {
            last(x * sizes.into_iter().chain(window).fold(0, add))
        }

        fn calls(x: f32[2]) -> f32[2] {
            summed(x, vec![], 3) + summed(x, (1..3).collect(), [1, 2], last = |t| -t)
        }
    }
    assert_eq!(run(calls::model()), array![0., 12.].into_dyn());
}
