//! Files that break ONNX's rules, but whose meaning is plain and which onnxruntime runs.

use popart::Result;
use popart::ndarray::arr0;
use popart::prelude::*;

use super::message::{Message, graph, hollow, model, node, tensor};
use super::{assert_runs, session};
use crate::common::assert_fails;

fn in_opset(opset: i64, main: Message) -> Message {
    Message::default().int(1, 10).bytes(7, main).importing("", opset)
}

#[test]
fn retired_ops_and_ops_ahead_of_their_opset_run() -> Result<()> {
    let x = array![[[[1f32, 2.], [3., 4.]]]];
    for (op, expected) in [
        (node("y = ImageScaler(x)").with("scale", 2.).with("bias", [1.]), array![[[[3f32, 5.], [7., 9.]]]]),
        (node("y = Affine(x)").with("alpha", -1.).with("beta", 5.), array![[[[4., 3.], [2., 1.]]]]),
        (node("y = Scale(x)").with("scale", 0.5), &x / 2.),
        (node("y = Crop(x)").with("border", [1, 0, 0, 0]), array![[[[2.], [4.]]]]),
        (node("y = Crop(x)").with("border", [0, 1, 0, 0]).with("scale", [1, 1]), array![[[[3.]]]]),
        (node("y = DynamicSlice(x, one, two, two)"), array![[[[3., 4.]]]]),
        (node("y = MeanVarianceNormalization(x)").with("normalize_variance", 0), &x - 2.5),
        (node("y = ThresholdedRelu(x)").with("alpha", 2.), array![[[[0., 0.], [3., 4.]]]]),
        (node("y = MaxPool(x)").with("kernel_shape", [2, 2]).with("auto_pad", ""), array![[[[4.]]]]),
    ] {
        let main = graph(&["x: f32[1, 1, 2, 2]"], [op], &["y: f32[a, b, c, d]"]);
        let main = main.holding(tensor("one", array![1i64])).holding(tensor("two", array![2i64]));
        assert_runs(&in_opset(8, main), &[x.clone().into()], &[expected.into()])?;
    }
    Ok(())
}

#[test]
fn a_scalar_may_be_a_vector_and_an_empty_part_any_shape() -> Result<()> {
    let nodes = [node("joined = Concat(none, x)").with("axis", 0), node("y = Mul(joined, scale)")];
    let file = model(graph(&["x: f32[1, 2]", "none: f32[a, b]", "scale: f32[]"], nodes, &["y: f32[c, d]"]));
    let (x, none) = (array![[1f32, 2.]], Array2::<f32>::zeros((0, 0)));
    assert_runs(&file, &[x.clone().into(), none.clone().into(), array![3f32].into()], &[(&x * 3.).into()])?;
    assert_fails(session(&file)?.call::<Array2<f32>>((x, none, array![3f32, 4.])), &["'scale' must be f32[]"]);

    let file = model(graph(&["a", "b"], [node("y = Concat(a, b, a)").with("axis", 0)], &["y"]));
    assert_runs(
        &file,
        &[Array2::<f32>::zeros((2, 0)).into(), Array2::<f32>::zeros((0, 3)).into()],
        &[Array2::<f32>::zeros((4, 0)).into()],
    )
}

#[test]
fn the_mean_of_an_empty_bag_is_zero() -> Result<()> {
    let file = model(graph(&["x"], [node("y = ReduceMean(x)")], &["y"]));
    assert_runs(&file, &[Array2::<f32>::zeros((0, 3)).into()], &[array![[0f32]].into()])
}

#[test]
fn the_last_initializer_of_a_name_counts_and_unused_ones_may_be_anything() -> Result<()> {
    let nodes = [node("c = Constant()").valued(arr0(1f32)), node("z = Mul(x, w)"), node("y = Add(z, c)")];
    let stored = [
        tensor("w", array![2f32, 2.]),
        tensor("w", array![3f32, 4.]),
        tensor("c", arr0(9f32)),
        hollow("note", "string", &[1]).bytes(6, "v2"),
        hollow("complex", "complex64", &[0]),
        hollow("short", "f32", &[4]),
        hollow("", "f32", &[0]),
    ];
    let main = stored.into_iter().fold(graph(&["x: f32[2]"], nodes, &["y: f32[2]"]), Message::holding);
    assert_runs(&model(main), &[array![1f32, 2.].into()], &[array![4f32, 9.].into()])
}

#[test]
fn what_is_unsupported_matters_only_if_it_is_needed() -> Result<()> {
    let branch = || graph(&[], [node("inner = Frobnicate(x)")], &["inner"]);
    let nodes = [
        node("after = Abs(odd)"),
        node("odd = com.acme.Missing(x)"),
        node("chosen = If(x)").with("then_branch", branch()).with("else_branch", branch()),
        node("y = Neg(x)"),
    ];
    let with =
        |extra: Option<Message>, outputs| model(graph(&["x: f32[1]"], nodes.iter().cloned().chain(extra), outputs));
    assert_runs(&with(None, &["y: f32[1]"]), &[array![1f32].into()], &[array![-1f32].into()])?;
    assert_fails(session(&with(None, &["y", "after"])), &["com.acme.Missing"]);
    // These may have an effect.
    assert_fails(session(&with(Some(node("com.acme.Log(x)")), &["y"])), &["com.acme.Log"]);
    assert_fails(session(&with(Some(node("shown = ai.graphcore.PrintTensor(after)")), &["y"])), &["com.acme.Missing"]);
    Ok(())
}

#[test]
fn a_subgraph_may_list_its_initializers_as_inputs() -> Result<()> {
    let then = graph(&["w"], [node("a = Add(x, w)")], &["a"]).holding(tensor("w", array![10f32]));
    let choice =
        node("y = If(c)").with("then_branch", then).with("else_branch", graph(&[], [node("b = Neg(x)")], &["b"]));
    let file = in_opset(8, graph(&["c", "x"], [choice], &["y"]));
    assert_runs(&file, &[arr0(true).into(), array![1f32].into()], &[array![11f32].into()])
}

/// Bins that are 0 but for rounding errors give a phase in onnxruntime, and Kokoro's speech would be NaN without one.
#[test]
fn every_bin_of_a_short_constant_frame_has_a_phase() -> Result<()> {
    let file = model(graph(&["x", "step", "window"], [node("y = STFT(x, step, window)")], &["y"]));
    let window = Array1::from_shape_fn(20, |at| (std::f64::consts::PI * at as f64 / 20.).sin().powi(2) as f32);
    let bins: Array4<f32> = session(&file)?.call((Array2::from_elem((1, 20), 0.3f32), arr0(5i64), window))?;
    assert!(bins.rows().into_iter().all(|bin| !(bin[1] / bin[0]).is_nan()), "{bins}");
    Ok(())
}
