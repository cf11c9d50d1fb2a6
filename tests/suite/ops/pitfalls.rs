//! Faults that users have met in other frameworks, each on both devices, with patterns on and off.

use popart::ndarray::{Array1, s};
use popart::ops::*;
use popart::prelude::{Array, Array2, Array3, Op, Tensor, arr0, array, f16, grad, graph};
use popart::{Model, TensorData};

use super::{is_near, settings, values};
use crate::common::assert_fails;

/// Asserts what a graph function gives. It runs twice, and the first results are looked at last.
macro_rules! assert_gives {
    ($($name:ident = $input:expr),*; $body:tt => $($expected:expr),+ $(,)?) => {{
        graph! {
            fn case($($name: Tensor),*) -> Vec<Tensor> {
                Vec::from($body)
            }
        }
        check(case::model(), &[$($input.into()),*], &[$($expected.into()),+]);
    }};
}

#[track_caller]
fn check(model: Model, inputs: &[TensorData], expected: &[TensorData]) {
    for setting in settings() {
        let mut session = setting.session(model.clone()).unwrap();
        for results in [(); 2].map(|()| session.call::<Vec<TensorData>>(inputs).unwrap()) {
            let agree = |(found, expected): (&TensorData, &TensorData)| {
                let are_near = values(found).iter().zip(&values(expected)).all(|(&a, &b)| is_near(a, b, 1e-6));
                found.info() == expected.info() && are_near
            };
            let is_right = results.len() == expected.len() && results.iter().zip(expected).all(agree);
            assert!(is_right, "on the {}: {results:?}, not {expected:?}", setting.name);
        }
    }
}

#[test]
fn gradients_survive_fusion_zeros_and_overflow() {
    assert_gives!(x = array![0f32, 0.0]; [grad(softmax(x)[0], x)] => array![0.25f32, -0.25]);
    assert_gives!(x = array![0f32]; [grad(silu(x), x)] => array![0.5f32]);
    assert_gives!(x = array![100f32, -200.0]; [grad(elu(x), x), grad(sigmoid(x), x), grad(softplus(x), x), grad(gelu(x), x)]
        => array![1f32, 0.0], array![0f32, 0.0], array![1f32, 0.0], array![1f32, 0.0]);
    assert_gives!(x = array![0f32, 0.0]; [grad(norm(x), x), grad(power(x, 0.0), x), grad(power(x, 1.0), x), grad(relu(x), x)]
        => array![0f32, 0.0], array![0f32, 0.0], array![1f32, 1.0], array![0f32, 0.0]);
    assert_gives!(x = array![[0f32, f32::NEG_INFINITY, 0.0]], labels = array![0]; [grad(cross_entropy(x, labels), x), grad(logsumexp(x), x)]
        => array![[-0.5f32, 0.0, 0.5]], array![[0.5f32, 0.0, 0.5]]);
}

#[test]
fn the_product_rule_holds_at_zero() {
    assert_gives!(x = array![2f32, 0.0, 3.0, 4.0]; [grad(prod(x), x), grad(sum(cumprod(x)), x)]
        => array![0f32, 24.0, 0.0, 0.0], array![1f32, 32.0, 0.0, 0.0]);
}

#[test]
fn ties_share_one_gradient() {
    assert_gives!(x = array![1f32, 2.0, 2.0, 2.0]; [grad(max(x), x), grad(maximum(x, x), x), grad(clip(x, 1.0, 2.0), x)]
        => array![0.0, 1.0, 1.0, 1.0] / 3f32, Array1::<f32>::ones(4), Array1::<f32>::ones(4));
    assert_gives!(x = array![[[1f32, 2.0, 2.0, 2.0]]]; [grad(max_pool1d(x, 4), x)] => array![[[0f32, 1.0, 0.0, 0.0]]]);
}

#[test]
fn a_transposed_convolution_has_gradients_of_its_inputs_shapes() {
    assert_gives!(x = Array3::<f32>::ones((1, 1, 3)), w = Array3::<f32>::ones((1, 1, 2)); {
        let y = conv_transpose1d(x, w, dilation = 2, output_padding = 1);
        [y, grad(y, x), grad(y, w)]
    } => array![[[1f32, 1.0, 2.0, 1.0, 1.0, 0.0]]], array![[[2f32, 2.0, 2.0]]], array![[[3f32, 3.0]]]);
}

#[test]
fn kernels_read_views_as_views() {
    assert_gives!(x = array![1f32, 1.0], w = array![[1f32, 2.0, 3.0], [4.0, 5.0, 6.0]]; {
        let y = flatten(conv2d(reshape(x, [1, 2, 1, 1]), w[.., 1.., None, None], None));
        [y, grad(y, x)]
    } => array![5f32, 11.0], array![7f32, 9.0]);
}

#[test]
fn rewrites_keep_attributes_and_shapes() {
    let a = array![[1f32, 2.0], [3.0, 4.0]];
    assert_gives!(a = a.clone(); [transpose(a, axes = [0, 1]) @ eye(2) + zeros([2, 2])] => a);
    let x = Array::range(0f32, 12.0, 1.0).into_shape_with_order((3, 4)).unwrap();
    assert_gives!(x = x.clone(), at = array![2]; [take(x, at, axis = 1), transpose(x[..1]) * 0.0]
        => x.slice(s![.., 2..3]), Array2::<f32>::zeros((4, 1)));
    assert_gives!(x = array![f32::NAN, f32::INFINITY]; [x * 0.0, x - x] => array![f32::NAN, f32::NAN], array![f32::NAN, f32::NAN]);
}

#[test]
fn nothing_is_written_over_what_is_still_read() {
    assert_gives!(x = array![0, 1, 2]; [broadcast_to(x, [2, 3]) + 2] => array![[2, 3, 4], [2, 3, 4]]);
    assert_gives!(m = array![[true, true], [false, true]]; [m & transpose(m), { let n = !m; n | transpose(n) }]
        => array![[true, false], [false, true]], array![[false, true], [true, false]]);
    assert_gives!(x = array![1f32, 2.0]; [x + 10.0, x, x] => array![11f32, 12.0], array![1f32, 2.0], array![1f32, 2.0]);
}

#[test]
fn steps_and_indices_may_be_negative() {
    assert_gives!(x = Array::from_iter(0..10); [slice(x, start = 9, stop = 0, step = -3), slice(x[..5], start = 0, stop = 5, step = -1)]
        => array![9, 6, 3], Array1::<i32>::zeros(0));
    assert_gives!(shape = array![2i64, 3, 4], at = array![-1i64]; [take(shape, at, axis = -1)] => array![4i64]);
}

#[test]
fn summing_nothing_gives_zeros() {
    let (a, b) = (Array2::<f32>::zeros((4, 0)), Array2::<f32>::zeros((0, 4)));
    assert_gives!(a = a.clone(), b = b.clone(); [a @ b, grad(a @ b, a), grad(a @ b, b)] => Array2::<f32>::zeros((4, 4)), a, b);
    assert_gives!(x = Array1::<f32>::zeros(0); [sum(x, axis = 0, keepdims = true), prod(x), mean(x)] => array![0f32], arr0(1f32), arr0(f32::NAN));
}

#[test]
fn operands_may_be_smaller_than_the_mask() {
    assert_gives!(mask = array![[true, false], [false, true]], a = array![[7]], b = array![[1, 2]]; [select(mask, a, b)] => array![[7, 2], [1, 7]]);
}

#[test]
fn halves_are_ordered_and_summed_as_numbers() {
    let halves = |array: Array1<f32>| array.mapv(f16::from_f32);
    assert_gives!(a = halves(array![1.0, 2.0, -3.0]), b = halves(array![4.0, -5.0, -6.0]); [minimum(a, b)] => halves(array![1.0, -5.0, -6.0]));
    assert_gives!(x = halves(Array1::from_elem(70_000, 2.0)); [mean(x), sum(x[..5000])] => arr0(f16::from_f32(2.0)), arr0(f16::from_f32(1e4)));
}

#[test]
fn integer_division_has_a_value_everywhere() {
    assert_gives!(a = array![1, i32::MIN], b = array![0, -1]; [a / b, a % b] => array![0, i32::MIN], array![0, 0]);
}

#[test]
fn nan_passes_through_maxima() {
    let nan = || array![f32::NAN];
    assert_gives!(x = nan(); [maximum(x, 0.0), minimum(0.0, x), clip(x, 0.0, 1.0), relu(x), max(concat([x, ones([40])]), keepdims = true)]
        => nan(), nan(), nan(), nan(), nan());
}

#[test]
fn a_label_or_an_index_out_of_range_is_an_error() {
    type Indexing = fn(Tensor, Tensor) -> Tensor;
    let ops: [(&str, Indexing); 5] = [
        ("cross_entropy", |x, at| cross_entropy(x, at)),
        ("take", |x, at| Take::new().axis(1).apply((x, at))),
        ("gather", |x, at| Gather::new().axis(1).apply((x, expand_dims(at, 1)))),
        ("scatter", |x, at| Scatter::new().axis(1).apply((x, expand_dims(at, 1), 1.0.into()))),
        ("one_hot", |_, at| one_hot(at, 3)),
    ];
    for (setting, (name, op)) in settings().iter().flat_map(|setting| ops.map(|op| (setting, op))) {
        let run = |index: i64| {
            setting.run(&[Array2::<f32>::zeros((2, 3)).into(), array![0, index].into()], |x| vec![op(x[0], x[1])])
        };
        for index in [3, -4, i64::MAX, i64::MIN, 1 << 32] {
            assert_fails(run(index), &[name, &format!("{index} is out of range"), "pitfalls.rs"]);
        }
        assert_eq!(
            run(-1).is_err(),
            ["cross_entropy", "one_hot"].contains(&name),
            "a label doesn't count from the end"
        );
    }
}
