//! What ONNX's ops mean where no other runtime can say: old opsets, chance and gradients. And faults that others had.

use popart::ndarray::arr0;
use popart::prelude::*;
use popart::{GradientCheck, Patterns, Result, TensorData, onnx};

use super::message::{Message, graph, node, tensor};
use super::{assert_close, numbers};
use crate::common::{assert_fails, devices};

/// A file of an opset, whose nodes read `a`, `b` and so on, and give `y`.
pub(super) fn file(opset: i64, nodes: &[Message], inputs: &[TensorData], are_stored: bool) -> Message {
    let names = &["a", "b", "c", "d", "e"][..inputs.len()];
    let main = graph(if are_stored { &[] } else { names }, nodes.to_vec(), &["y"]);
    let stored = names.iter().zip(inputs).filter(|_| are_stored).map(|(name, data)| tensor(name, data.clone()));
    Message::default().int(1, 10).bytes(7, stored.fold(main, Message::holding)).importing("", opset)
}

/// `y` on both devices, with patterns on and off, from inputs and from initializers.
fn results(opset: i64, nodes: &[Message], inputs: &[TensorData]) -> Result<Vec<TensorData>> {
    let mut results = Vec::new();
    for device in devices() {
        for (patterns, are_stored) in
            [(Patterns::none(), false), (Patterns::default(), false), (Patterns::default(), true)]
        {
            let mut options = SessionOptions::default();
            options.patterns = patterns;
            let model = onnx::from_bytes(file(opset, nodes, inputs, are_stored).as_ref())?;
            let mut session = InferenceSession::builder(model, &device).options(options).build()?;
            results.push(session.call(if are_stored { &[] } else { inputs })?);
        }
    }
    Ok(results)
}

macro_rules! assert_gives {
    ($opset:literal $nodes:expr; $($input:expr),* => $expected:expr) => {{
        let found = results($opset, &$nodes, &[$($input.into()),*])?;
        assert_close(stringify!($nodes), &found, &vec![$expected.into(); found.len()], 1e-6)?;
    }};
}

#[test]
fn the_first_opsets_broadcast_from_an_axis() -> Result<()> {
    let (add, a) = (node("y = Add(a, b)"), array![[1f32, 2.], [3., 4.]]);
    assert_gives!(6 [add.clone().with("broadcast", 1)]; a.clone(), array![10f32, 20.] => array![[11f32, 22.], [13., 24.]]);
    assert_gives!(6 [add.clone().with("broadcast", 1).with("axis", 0)]; a.clone(), array![10f32, 20.] => array![[11f32, 12.], [23., 24.]]);
    assert_fails(results(6, &[add], &[a.into(), array![1f32].into()]), &["`broadcast` is 0"]);
    assert_gives!(6 [node("y = PRelu(a, b)")]; -Array3::<f32>::ones((1, 2, 2)), array![2f32, 3.] => array![[[-2f32, -2.], [-3., -3.]]]);
    Ok(())
}

#[test]
fn the_first_opsets_have_their_own_forms() -> Result<()> {
    let a = || array![[1f32, 2.], [3., 4.]];
    assert_gives!(1 [node("y = Cast(a)").with("to", "INT32")]; a() => array![[1, 2], [3, 4]]);
    assert_gives!(1 [node("y = Reshape(a)").with("shape", [-1]).with("consumed_inputs", [0])]; a() => array![1f32, 2., 3., 4.]);
    assert_gives!(1 [node("y = Concat(a, a)")]; a() => array![[1f32, 2., 1., 2.], [3., 4., 3., 4.]]);
    assert_gives!(1 [node("y = Tile(a, b, c)")]; a(), arr0(2f32), arr0(1f32) => array![[1f32, 2., 1., 2.], [3., 4., 3., 4.]]);
    assert_gives!(1 [node("y = Pad(a)").with("paddings", [0, 1, 0, 0]).with("value", 9.)]; a() => array![[9f32, 1., 2.], [9., 3., 4.]]);
    let upsample = node("y = Upsample(a)").with("height_scale", 1.).with("width_scale", 2.).with("mode", "bilinear");
    assert_gives!(1 [upsample]; array![[[[1f32, 2.]]]] => array![[[[1f32, 1.5, 2., 2.]]]]);
    assert_gives!(11 [node("y = Squeeze(a)").with("axes", [0; 0])]; array![[7f32]] => arr0(7f32));
    assert_gives!(11 [node("y = Softmax(a)").with("axis", 0)]; a() * 0. => Array2::from_elem((2, 2), 0.25f32));
    assert_gives!(13 [node("y = Softmax(a)").with("axis", 0)]; a() * 0. => Array2::from_elem((2, 2), 0.5f32));
    Ok(())
}

#[test]
fn the_first_scan_stops_each_sequence_at_its_length() -> Result<()> {
    let body = graph(&["sum", "x"], [node("next = Add(sum, x)"), node("row = Identity(next)")], &["next", "row"]);
    let scan = node("y, rows = Scan(a, b, c)").with("body", body).with("num_scan_inputs", 1);
    assert_gives!(8 [scan]; array![3i64, 1], array![0f32, 10.], array![[1f32, 2., 3.], [4., 5., 6.]] => array![6f32, 14.]);
    Ok(())
}

#[test]
fn a_loop_that_stops_on_a_condition_is_trained() -> Result<()> {
    let round = [node("next = Mul(x, b)"), node("more = Less(next, c)")];
    let power = node("y = Loop(, d, a)").with("body", graph(&["number", "_", "x"], round, &["more", "next"]));
    let inputs = [arr0(1f32).into(), arr0(3f32).into(), arr0(20f32).into(), arr0(true).into()];
    GradientCheck::new(onnx::from_bytes(file(21, &[power], &inputs, false).as_ref())?).run(&inputs[..])
}

#[test]
fn a_resize_with_aligned_corners_keeps_both_ends() -> Result<()> {
    let resize =
        [node("y = Resize(a, , b)").with("mode", "linear").with("coordinate_transformation_mode", "align_corners")];
    assert_gives!(19 resize; array![0f32, 1., 2., 3.], array![0.75f32] => array![0f32, 1.5, 3.]);
    assert_gives!(19 resize; array![0f32, 1., 3.], array![1.9f32] => array![0f32, 0.5, 1., 2., 3.]);
    assert_gives!(19 resize; array![0f32, 1., 2., 3.], array![0.6f32] => array![0f32, 3.]);
    Ok(())
}

#[test]
fn a_scale_that_was_rounded_picks_the_elements_that_were_meant() -> Result<()> {
    let resize = node("y = Resize(a, , b)").with("coordinate_transformation_mode", "asymmetric");
    let resize = [resize.with("nearest_mode", "floor")];
    assert_gives!(19 resize; Array1::from_iter(0..4), array![1.1f32] => array![0, 1, 2, 3]);
    assert_gives!(19 resize; Array1::from_iter(0..9), array![1f32 / 3.] => array![0, 3, 6]);
    assert_gives!(19 resize; Array1::from_iter(0..10), array![0.6f32] => array![0, 1, 3, 5, 6, 8]);
    assert_gives!(19 resize; Array1::from_iter(0..10), array![0.7f32] => array![0, 1, 2, 4, 5, 7, 8]);
    Ok(())
}

#[test]
fn products_of_bytes_are_exact_beyond_what_f32_holds() -> Result<()> {
    let (a, b) = (Array2::from_elem((3, 1001), 255u8), Array2::from_elem((1001, 2), -128i8));
    assert_gives!(10 [node("y = MatMulInteger(a, b, , c)")]; a, b, arr0(127i8) => Array2::from_elem((3, 2), -255 * 255 * 1001));
    let (x, w) = (Array4::from_elem((1, 65, 18, 18), 255u8), Array4::from_elem((32, 65, 3, 3), 255u8));
    assert_gives!(10 [node("y = ConvInteger(a, b)")]; x, w => Array4::from_elem((1, 32, 16, 16), 255 * 255 * 65 * 9));
    Ok(())
}

#[test]
fn the_table_of_ops_is_current() {
    let is_current = include_str!("../../../docs/onnx-ops.md").lines().eq(popart_core::onnx::supported_ops().lines());
    assert!(is_current, "run `cargo run -- ops > docs/onnx-ops.md`");
}

#[test]
fn draws_have_the_mean_and_deviation_of_their_distribution() -> Result<()> {
    let (chances, logits) = (Array1::from_elem(4000, 0.2f32), array![[1f32, 0., 1.]].mapv(f32::ln));
    let inputs = [chances.into(), logits.into(), arr0(0.75f32).into(), arr0(true).into()];
    for (draw, mean, deviation) in [
        (node("y = RandomUniform()").with("shape", [4000]).with("low", 1.).with("high", 4.), 2.5, 0.75f64.sqrt()),
        (node("y = RandomUniformLike(a)").with("seed", 1.), 0.5, 12f64.sqrt().recip()),
        (node("y = RandomNormal()").with("shape", [4000]).with("mean", 3.).with("scale", 2.), 3., 2.),
        (node("y = RandomNormalLike(a)").with("dtype", 11), 0., 1.),
        (node("y = Bernoulli(a)"), 0.2, 0.4),
        (node("y = Multinomial(b)").with("sample_size", 4000), 1., 1.),
        (node("y = Dropout(a, c, d)"), 0.2, 0.2 * 3f64.sqrt()),
    ] {
        for drawn in results(22, &[draw], &inputs)? {
            let drawn = Array1::from(numbers(&drawn)?);
            let errors = [drawn.sum() / 4000. - mean, drawn.std(0.) - deviation];
            assert!(errors.iter().all(|error| error.abs() < 0.07 * deviation), "{mean} ± {deviation}: {errors:?}");
        }
    }
    Ok(())
}

#[test]
fn rewrites_keep_attributes_and_shapes() -> Result<()> {
    let a = || array![[1f32, 2.], [3., 4.]];
    let nodes = [node("t = Transpose(a)").with("perm", [0, 1]), node("p = MatMul(t, b)"), node("y = Add(p, c)")];
    assert_gives!(21 nodes; a(), Array2::<f32>::eye(2), Array1::<f32>::zeros(2) => a());
    assert_gives!(21 [node("y = Gather(a, b)").with("axis", 1)]; a(), array![1i64] => array![[2f32], [4.]]);
    assert_gives!(21 [node("y = Mul(a, b)")]; Array2::<f32>::ones((4, 1)), arr0(0f32) => Array2::<f32>::zeros((4, 1)));
    assert_gives!(21 [node("y = Where(a, b, c)")]; array![[true, false], [false, true]], array![[7]], array![[1, 2]] => array![[7, 2], [1, 7]]);
    Ok(())
}

#[test]
fn nothing_is_written_over_what_is_still_read() -> Result<()> {
    assert_gives!(21 [node("e = Expand(a, b)"), node("y = Add(e, c)")]; array![0, 1, 2], array![2i64, 3], arr0(2) => array![[2, 3, 4], [2, 3, 4]]);
    assert_gives!(21 [node("t = Transpose(a)"), node("y = And(a, t)")]; array![[true, true], [false, true]] => array![[true, false], [false, true]]);
    Ok(())
}

#[test]
fn steps_and_indices_may_be_negative() -> Result<()> {
    let (slice, one) = ([node("y = Slice(a, b, c, , d)")], |number: i64| array![number]);
    assert_gives!(21 slice; Array1::from_iter(0..10), one(9), one(0), one(-3) => array![9, 6, 3]);
    assert_gives!(21 slice; Array1::from_iter(0..5), one(0), one(5), one(-1) => Array1::<i32>::zeros(0));
    assert_gives!(21 [node("s = Shape(a)"), node("y = Gather(s, b)")]; Array3::<f32>::zeros((2, 3, 4)), one(-1) => one(4));
    Ok(())
}

#[test]
fn empty_axes_and_integer_division_have_values() -> Result<()> {
    let zeros = |rows, columns| Array2::<f32>::zeros((rows, columns));
    assert_gives!(21 [node("y = MatMul(a, b)")]; zeros(4, 0), zeros(0, 4) => zeros(4, 4));
    assert_gives!(21 [node("y = ReduceSum(a)")]; Array1::<f32>::zeros(0) => array![0f32]);
    assert_gives!(21 [node("y = Hardmax(a)")]; zeros(2, 0) => zeros(2, 0));
    assert_gives!(21 [node("y = Div(a, b)")]; array![1, i32::MIN], array![0, -1] => array![0, i32::MIN]);
    Ok(())
}

#[test]
fn a_loop_with_no_first_condition_heeds_its_break() -> Result<()> {
    let body =
        || graph(&["number", "_", "x"], [node("next = Add(x, x)"), node("more = Less(next, c)")], &["more", "next"]);
    for head in ["y = Loop(a, , b)", "y = Loop(, , b)"] {
        assert_gives!(17 [node(head).with("body", body())]; arr0(10i64), arr0(1f32), arr0(5f32) => arr0(8f32));
    }
    assert_gives!(17 [node("y = Loop(a, , b)").with("body", body())]; arr0(2i64), arr0(1f32), arr0(5f32) => arr0(4f32));
    Ok(())
}

#[test]
fn a_loop_has_the_shapes_of_its_body_even_with_no_rounds() -> Result<()> {
    let rows = graph(
        &["i: i64[1]", "go: bool[1]"],
        [node("more = Identity(go)"), node("row = Gather(b, i)")],
        &["more", "row"],
    );
    assert_gives!(13 [node("y = Loop(a)").with("body", rows)]; arr0(2i64), array![1f32, 2., 3.] => array![[1f32], [2.]]);
    let round = [node("next = Concat(x, b)").with("axis", 0), node("row = Cast(b)").with("to", 7)];
    let growing = node("last, y = Loop(a, , b)").with("body", graph(&["i", "go", "x"], round, &["go", "next", "row"]));
    assert_gives!(13 [growing]; arr0(0i64), array![1f32, 2., 3.] => Array2::<i64>::zeros((0, 3)));
    Ok(())
}

#[test]
fn long_sums_do_not_drift() -> Result<()> {
    let (step, count) = (220f32 / 24_000., 100_000);
    let phases = Array1::from_shape_fn(count, |at| ((at + 1) as f64 * f64::from(step)) as f32);
    assert_gives!(17 [node("y = CumSum(a, b)")]; Array1::from_elem(count, step), arr0(0i64) => phases.clone());
    let sums = Array2::from_elem((1, 3), phases[count - 1]);
    assert_gives!(17 [node("y = ReduceSum(a, b)")]; Array2::from_elem((count, 3), step), array![0i64] => sums);
    Ok(())
}

#[test]
fn bounds_are_left_out_and_odd_powers_stay_odd() -> Result<()> {
    assert_gives!(11 [node("y = Range(a, b, c)")]; arr0(0f64), arr0(1f64), arr0(1f64 / 3.) => array![0., 1. / 3., 2. / 3.]);
    assert_gives!(11 [node("y = Range(a, b, c)")]; arr0(1f64), arr0(0f64), arr0(-1f64 / 3.) => array![1., 2. / 3., 1. / 3.]);
    assert_gives!(11 [node("y = Range(a, b, c)")]; arr0(0f32), arr0(0.3f32), arr0(0.1f32) => array![0f32, 0.1, 0.2]);
    assert_gives!(15 [node("y = Pow(a, b)")]; array![-1f32, -1.], array![(1i64 << 24) + 1, 1 << 24] => array![-1f32, 1.]);
    assert_gives!(15 [node("y = Pow(a, b)")]; array![0i32], array![1i64 << 32] => array![0i32]);
    for (data_type, low, high) in [(10, 0f32, 1f32), (10, 0.1, 0.2), (10, -3., -1.), (1, 16_777_000., 16_777_216.)] {
        let draw = node("y = RandomUniform()").with("shape", [20_000]).with("dtype", data_type);
        for drawn in results(22, &[draw.with("low", low).with("high", high)], &[])? {
            assert!(numbers(&drawn)?.iter().all(|x| (f64::from(low)..f64::from(high)).contains(x)), "{low} to {high}");
        }
    }
    Ok(())
}

#[test]
fn lengths_beyond_a_sequence_are_errors() {
    let (x, weights) = (Array3::<f32>::ones((2, 1, 1)), Array3::<f32>::ones((1, 1, 1)));
    for length in [3, -1] {
        let inputs = [x.clone().into(), weights.clone().into(), array![length].into()];
        assert_fails(results(14, &[node("y = RNN(a, b, b, , c)")], &inputs), &["lengths", "beyond"]);
        assert_fails(results(14, &[node("y = ReverseSequence(a, c)")], &inputs), &["lengths", "beyond"]);
    }
}

#[test]
fn attention_with_a_cache_or_lengths_is_causal_with_no_mask() -> Result<()> {
    let data = |shape: [usize; 4]| {
        TensorData::from(Array4::from_shape_fn(shape, |(a, b, c, d)| ((a + 2 * b + 3 * c * c + 5 * d) as f32).sin()))
    };
    let (queries, keys) = (data([2, 4, 5, 8]), data([2, 2, 7, 8]));
    for (call, more, left, causal) in [
        ("y = Attention(a, b, c)", vec![], -1, "causal from 0"),
        ("y = Attention(a, b, c, , d, e)", vec![data([2, 2, 3, 8]), data([2, 2, 3, 8])], -1, "causal from 3"),
        ("y = Attention(a, b, c, , , , d)", vec![array![7i64, 3].into()], -1, "causal from offset"),
        ("y = Attention(a, b, c)", vec![], 2, "causal from 0, window 3"),
    ] {
        let nodes = [node(call).with("is_causal", 1).with("left_window_size", left)];
        let inputs = [vec![queries.clone(), keys.clone(), keys.clone()], more].concat();
        let mut session = super::session(&file(24, &nodes, &inputs, false))?;
        let whole: TensorData = session.call(&inputs)?;
        let text = session.program()?;
        assert!(text.contains(causal) && !text.contains("mask") && !text.contains("MatMul"), "{text}");
        // Those without the kernel compute it from its definition.
        results(24, &nodes, &inputs)?
            .into_iter()
            .try_for_each(|other| assert_close(call, &[other], std::slice::from_ref(&whole), 1e-5))?;
    }
    Ok(())
}
