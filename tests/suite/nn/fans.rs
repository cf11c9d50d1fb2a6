//! An initialiser's fans follow from how its weight is used, whatever its layout.

use popart::prelude::*;
use popart::{Init, Model, Quantization, TensorData, VariableKind};

/// The weight `w` of a model that is `apply(x, w)`.
fn weight(x: &[usize], w: &[usize], init: Init, apply: fn(Tensor, Tensor) -> Tensor) -> Vec<f32> {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorInfo::new(DataType::F32, x));
    let w = builder.variable(VariableKind::Weight, "w", TensorInfo::new(DataType::F32, w), init);
    builder.output("y", apply(x, w));
    first_value(builder.finish().unwrap(), None)
}

fn first_value(model: Model, input: Option<TensorData>) -> Vec<f32> {
    let mut session = InferenceSession::new(model, &Device::cpu()).unwrap();
    input.into_iter().for_each(|input| _ = session.call::<TensorData>(input).unwrap());
    session.read_weights().unwrap()["w"].as_slice().unwrap().to_vec()
}

/// Asserts that these are the numbers which `init::normal` draws for a variance.
#[track_caller]
fn assert_variance(found: &[f32], variance: f64) {
    let expected = weight(&[], &[found.len()], init::normal(0.0, variance.sqrt()), |_, w| w);
    assert!(found == expected, "the variance is {variance} times {}", (found[0] / expected[0]).powi(2));
}

#[track_caller]
fn assert_fans(x: &[usize], w: &[usize], [fan_in, fan_out]: [u8; 2], apply: fn(Tensor, Tensor) -> Tensor) {
    assert_variance(&weight(x, w, init::he_normal(), apply), 2.0 / f64::from(fan_in));
    assert_variance(&weight(x, w, init::xavier_normal(), apply), 2.0 / f64::from(fan_in + fan_out));
}

graph! {
    fn other(shape: &[usize]) -> Tensor {
        var other: f32[..shape] = init::ones();
        other
    }

    fn assert_products() {
        assert_fans(&[2, 12], &[12, 5], [12, 5], |x, w| x @ w);
        assert_fans(&[2, 12], &[5, 12], [12, 5], |x, w| x @ transpose(w));
        assert_fans(&[12, 2], &[5, 12], [12, 5], |x, w| w @ x);
        assert_fans(&[12], &[5, 12], [12, 5], |x, w| w @ x);
        assert_fans(&[2, 12], &[1, 12], [12, 1], |x, w| x @ transpose(w));
        assert_fans(&[3, 2, 12], &[3, 12, 5], [12, 5], |x, w| x @ w);
        assert_fans(&[2, 12], &[5, 12], [12, 5], |x, w| einsum([x, w], "bi,oi->bo"));
        assert_fans(&[2, 3, 4], &[3, 5, 4], [12, 5], |x, w| einsum([w, x], "hod,bhd->bo"));
        // The first of two uses counts.
        assert_fans(&[2, 12], &[5, 12], [12, 5], |x, w| relu(x @ transpose(w)) @ w);
    }

    fn assert_layers() {
        assert_fans(&[1, 4, 5, 5], &[6, 2, 3, 3], [18, 54], |x, w| conv2d(x, w, groups = 2));
        assert_fans(&[1, 4, 5, 5], &[4, 7, 2, 2], [16, 28], |x, w| ops::conv_transpose2d(x, w, stride = 2));
        assert_fans(&[1, 4, 5], &[4, 7, 3], [6, 42], |x, w| ops::conv_transpose1d(x, w, groups = 2));
        assert_fans(&[1, 4, 5, 5], &[3, 3, 4, 6], [36, 54], |x, w| conv2d(x, transpose(w, axes = [3, 2, 0, 1]), None));
        assert_fans(&[4, 2, 7], &[12, 7], [7, 12], |x, w| ops::lstm(x, w, other(&[12, 3]), reverse = false).0);
        assert_fans(&[4, 2, 7], &[12, 3], [3, 12], |x, w| ops::lstm(x, other(&[12, 7]), w, reverse = false).0);
    }

    fn assert_detours() {
        assert_fans(&[2, 12], &[5, 12], [12, 5], |x, w| (x as f16) @ transpose(w as f16));
        assert_fans(&[2, 12], &[6, 12], [12, 6], |x, w| x @ transpose(w[..2]));
        assert_fans(&[2, 12], &[3, 5, 12], [12, 5], |x, w| x @ transpose(w[1]));
        assert_fans(&[2, 12], &[3, 5, 12], [12, 5], |x, w| x @ transpose(w[argmax(x[0, ..3], axis = 0)]));
        assert_fans(&[2, 12], &[5, 12], [12, 5], |x, w| x @ transpose(dropout(ops::tril(w), 0.5)));
        assert_fans(&[2, 12], &[5, 12], [12, 5], |x, w| x @ transpose(w * rsqrt(sum(w * w, axis = 1, keepdims = true))));
        assert_fans(&[2, 12], &[5, 12], [12, 5], |x, w| repeat(2, x, |x| x + sum(x @ transpose(w))));
        assert_fans(&[], &[5, 12], [12, 5], |_, w| ops::random_normal([2, 12]) @ transpose(w));
        // The factors of low-rank adapters, in either layout.
        assert_fans(&[2, 12], &[12, 3], [12, 3], |x, w| x @ (w @ other(&[3, 5])));
        assert_fans(&[2, 12], &[3, 12], [12, 3], |x, w| x @ transpose(other(&[5, 3]) @ w));
    }

    /// What is looked up, or added to data, is data from there on.
    fn assert_tables() {
        assert_fans(&[2, 12], &[9, 4], [9, 4], |x, w| embedding(w, argmax(x[.., ..9], axis = 1)) @ other(&[4, 3]));
        assert_fans(&[9, 4], &[9, 4], [9, 4], |x, w| (x + w) @ transpose(x));
    }

    /// A stage makes the weight before the trace has come to its use.
    fn staged(x: f32[n]) -> f32[5] {
        var w: f32[5, 12] = init::he_normal();
        w @ (sum(x[x > min(w)]) + ops::zeros([12]))
    }
}

#[test]
fn products_show_the_fans() {
    assert_products();
}

#[test]
fn convolutions_and_recurrences_show_the_fans() {
    assert_layers();
}

#[test]
fn a_weight_is_followed_to_its_product() {
    assert_detours();
}

#[test]
fn a_table_is_read_by_its_shape() {
    assert_tables();
}

#[test]
fn the_fans_are_known_before_the_use_is_traced() {
    assert_variance(&first_value(staged::model(), Some(array![1_f32, 2.0].into())), 2.0 / 12.0);
}

#[test]
fn fans_can_be_said() {
    assert_variance(&weight(&[2, 12], &[12, 5], init::xavier_normal().fans(3, 4), matmul), 2.0 / 7.0);
    assert_variance(&weight(&[2, 12], &[5, 12], init::he_normal().map(Ok), |x, w| matmul(x, transpose(w))), 2.0 / 12.0);
}

#[test]
fn a_quantised_weight_has_the_same_fans() {
    let apply = |x, w| matmul(x, transpose(w));
    let [rounded, exact] = [Some(Quantization::int8()), None]
        .map(|quantization| weight(&[2, 64], &[4, 64], init::he_normal().quantized(quantization), apply));
    assert_variance(&exact, 2.0 / 64.0);
    assert!(rounded != exact && rounded.iter().zip(&exact).all(|(a, b)| (a - b).abs() < 0.005));
}
