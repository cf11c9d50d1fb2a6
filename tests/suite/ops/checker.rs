//! The gradient checker itself: it must pass right gradients and catch wrong ones.

use popart::prelude::*;
use popart::{Arrays, Expand, Grad, GradientCheck};

use crate::common::assert_fails;

/// `x * x`, with a gradient that is too large by `excess` where `x` is above `above`.
#[custom_op(signature = (x: T[..s]) -> T[..s])]
struct Misderived {
    excess: f64,
    above: f64,
}

graph! {
    impl Expand for Misderived {
        fn expand(&self, x: Tensor) -> Tensor {
            x * x
        }
    }

    impl Grad for Misderived {
        fn grad(&self, x: Tensor, _: Tensor, dy: Tensor) -> Tensor {
            dy * x * 2.0 * select(x > self.above, ones_like(x) + self.excess, 1.0)
        }
    }

    fn classifier(x: f32[n, 5], labels: i32[n], excess: f64) -> f32[] {
        var w: f32[5, 9] = init::he_normal();
        var b: f32[9] = init::zeros();
        buffer runs: f32[] = init::zeros();
        runs += 1.0;
        let hidden = popart::repeat(2, relu(x @ misderived(w, excess, -9.0) + b), |h: Tensor| tanh(h) * 1.5);
        cross_entropy(hidden * runs, labels)
    }
}

#[test]
fn a_wrong_gradient_is_named_with_both_values() {
    let check = |excess| GradientCheck::from_fn(move |x: Tensor| misderived(x, excess, 2.5));
    check(0.0).run(array![[1.0, 2.0], [3.0, -1.0]]).unwrap();
    assert_fails(check(1e-4).run(array![[1.0, 2.0], [3.0, -1.0]]), &["'input 0' at [1, 0]", "finite differences"]);
    assert_fails(check(1e-2).run(array![1.0f32, 3.0]), &["at [1]"]);
    check(1e-2).tolerance(0.1).run(array![1.0f32, 3.0]).unwrap();
}

#[test]
fn one_wrong_element_among_many_is_caught() {
    let x = Array::linspace(0.0, 1.0, 500);
    assert_fails(GradientCheck::from_fn(|x: Tensor| misderived(x, 0.1, 0.999)).run(x), &["'input 0'"]);
}

#[test]
fn a_models_weights_are_checked_through_loops_and_state() {
    // The row of zeros puts `relu` at its corner.
    let inputs = (array![[0.5f32, -1.0, 2.0, 0.25, 1.0], [0.0, 0.0, 0.0, 0.0, 0.0]], array![3, 8]);
    GradientCheck::new(classifier::model(0.0)).run(inputs.clone()).unwrap();
    assert_fails(GradientCheck::new(classifier::model(0.05)).run(inputs.clone()), &["'w' at"]);

    let at = |name, weight: Array2<f32>| {
        GradientCheck::new(classifier::model(0.05)).weights(&Arrays::from_iter([(name, weight)]))
    };
    at("w", Array2::zeros((5, 9))).run(inputs.clone()).unwrap();
    assert_fails(at("v", Array2::zeros((5, 9))).run(inputs.clone()), &["no weight 'v'"]);
    assert_fails(at("w", Array2::zeros((9, 5))).run(inputs), &["f32[5, 9]", "f32[9, 5]"]);
}

#[test]
fn what_cannot_be_checked_is_an_error() {
    assert_fails(GradientCheck::from_fn(|x: Tensor| x + 1).run(array![1, 2]), &["no gradient to check"]);
    assert_fails(GradientCheck::from_fn(|x: Tensor| log(x)).run(array![-1.0]), &["isn't finite"]);
    assert_fails(GradientCheck::from_fn(|(x, y): (Tensor, Tensor)| x + y).run(array![1.0]), &["takes 2 inputs"]);
}
