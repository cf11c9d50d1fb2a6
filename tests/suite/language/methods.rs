//! Ops as methods, beside the methods of host values and of users' traits.

use popart::Model;
use popart::prelude::*;

mod elsewhere {
    use popart::prelude::*;

    /// `x + amount + other`
    #[custom_op(signature = (x: f32[..s], other: Option<f32[..s]>) -> f32[..s])]
    pub struct Nudge {
        #[default(1.0)]
        amount: f64,
    }

    impl Expand for Nudge {
        fn expand(&self, (x, other): Self::Inputs) -> Tensor {
            other.map_or(x, |other| x + other) + self.amount
        }
    }

    /// `3 * x`
    #[custom_op(signature = (x: f32[..s]) -> f32[..s])]
    pub struct Triple;

    impl Expand for Triple {
        fn expand(&self, x: Tensor) -> Tensor {
            3.0 * x
        }
    }
}

use elsewhere::nudge;

fn run(model: Model) -> Vec<f32> {
    let x = array![[1f32, -2., 3.], [-4., 5., -6.]];
    InferenceSession::new(model, &Device::cpu()).unwrap().call::<ArrayD<f32>>(x).unwrap().into_iter().collect()
}

#[test]
fn built_in_ops_chain_whether_or_not_they_are_imported() {
    graph! {
        fn chained(x: f32[2, 3]) -> f32[2] {
            var w: f32[2, 2] = array![[1., 0.], [2., 2.]];
            x.relu().reshape([3, 2]).matmul(w.transpose()).sum(axis = 0).flip().sort(descending = true)
        }

        fn several(x: f32[2, 3]) -> f32[2] {
            let mut h = x;
            h = h.abs();
            let (best, _) = h[0].topk(2);
            let [left, right] = h.split([1, 2], axis = 1);
            best + (left.sum(axis = []) * right).max(axis = 1)
        }
    }
    assert_eq!(run(chained::model()), [18., 9.]);
    assert_eq!(run(several::model()), [6., 26.]);
}

#[test]
fn users_ops_are_methods_and_their_optional_inputs_can_be_left_out() {
    /// `-x`
    #[custom_op(signature = (x: f32[..s]) -> f32[..s])]
    struct Opposite;

    impl Expand for Opposite {
        fn expand(&self, x: Tensor) -> Tensor {
            -x
        }
    }

    graph! {
        fn own(x: f32[2, 3]) -> f32[3] {
            let y = nudge(x[0]).nudge(amount = 10.0).nudge(x[1]);
            elsewhere::nudge(y).triple().opposite()
        }
    }
    assert_eq!(run(own::model()), [-30., -48., -30.]);
}

#[test]
fn one_method_can_have_several_numbers_of_arguments() {
    graph! {
        fn clipped(x: f32[2, 3], limit: usize) -> f32[3] {
            let (low, high) = (abs(x[0]), abs(x[1]));
            let limit = limit.max([1, 4].into_iter().max().unwrap());
            low.clip(2.0) + high.clip(None, limit) + (low - 3.0).clip(-1.0).clip(-5.0, -0.5) + x.max()
        }
    }
    assert_eq!(run(clipped::model(3)), [10., 10., 11.5]);
}

#[test]
fn host_values_keep_their_methods() {
    struct Scale(f32);
    impl Scale {
        fn relu(&mut self, step: f32) -> f32 {
            self.0 += step;
            self.0
        }
    }
    graph! {
        fn host(x: f32[2, 3]) -> f32[] {
            fn inner(x: Tensor) -> Tensor {
                x.relu().sum()
            }
            let (mut scale, mut lists, mut mask) = (Scale(1.0), vec![vec![2.0_f32]], Some(x));
            lists[0].push(scale.relu(2.0));
            lists.push(lists[0].iter().map(|it| it.sqrt().power()).take(1).collect());
            let sum: f32 = lists.concat().iter().sum();
            let words = ["a", "b"].join(" ").split(' ').count();
            let x = mask.take().unwrap().relu();
            assert!(mask.is_none());
            (inner(x) * words + sum.round()).squeeze()
        }
    }
    trait Power {
        fn power(self) -> f32;
    }
    impl Power for f32 {
        fn power(self) -> f32 {
            self * self
        }
    }
    assert_eq!(run(host::model()), [25.]);
}

#[test]
fn a_users_extension_trait_comes_before_the_op() {
    trait Extended {
        fn relu(&self) -> Tensor;
        fn softmax(self, shift: f32) -> Tensor;
    }
    impl Extended for Tensor {
        fn relu(&self) -> Tensor {
            -*self
        }

        fn softmax(self, shift: f32) -> Tensor {
            transpose(self) + shift
        }
    }
    graph! {
        fn extended(x: f32[2, 3]) -> f32[3, 2] {
            x.relu().softmax(1.0).abs()
        }
    }
    assert_eq!(run(extended::model()), [0., 5., 3., 4., 2., 7.]);
}

#[test]
fn other_calls_of_a_name_change_no_methods_meaning() {
    trait Extended {
        fn norm(self) -> Tensor;
        fn max(self, floor: f32) -> Tensor;
    }
    impl Extended for Tensor {
        fn norm(self) -> Tensor {
            100.0 * sum(self)
        }

        fn max(self, floor: f32) -> Tensor {
            maximum(self, floor)
        }
    }
    struct Config(std::cell::RefCell<(Vec<usize>,)>);
    impl Config {
        fn norm(&self, extra: usize) -> usize {
            extra + 1
        }
    }
    graph! {
        fn mixed(x: f32[2, 3]) -> f32[] {
            let (config, cell, text) = (Config((vec![3],).into()), std::cell::Cell::new(2), "a");
            let first = *config.0.borrow().0.get(cell.get() - 2).unwrap();
            let longest = text.max(&text.repeat(first)).len() + [1].into_iter().max().unwrap();
            relu(x).norm() + config.norm(longest) + sum(abs(x).max(5.0))
        }

        fn replaced(x: f32[2, 3]) -> f32[3] {
            let (mut rows, tensors) = (vec![vec![1]], [x]);
            let mut h = relu(x);
            h = h + rows[0].len().min(7);
            rows[0].push(2);
            h[1].abs() * tensors.first().unwrap().min()
        }
    }
    assert_eq!(run(mixed::model()), [936.]);
    assert_eq!(run(replaced::model()), [-6., -36., -6.]);
}
