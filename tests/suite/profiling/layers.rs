//! `summary`. Each count is that of the op's definition.

use popart::lora::Lora;
use popart::prelude::*;
use popart::profile::ModelSummary;
use popart::{ErrorKind, InputShapeInfo, Model, Quantization, Result, SharedWeights, Subgraph, VariableKind, named};

use super::{WEIGHTS, chosen, classify, dense, loss, rows};
use crate::common::{assert_fails, counting_compiles, devices};

fn floats(shape: &[usize]) -> TensorInfo {
    TensorInfo::new(DataType::F32, shape)
}

fn summary(model: Model) -> Result<ModelSummary> {
    let [cpu, ipu] = devices().map(|device| InferenceSession::new(&model, &device)?.summary());
    assert_eq!(cpu.as_ref().ok(), ipu.as_ref().ok());
    cpu
}

/// The summary of a function of inputs that have these shapes.
fn summary_of<const N: usize>(shapes: [&[usize]; N], body: impl FnOnce([Tensor; N]) -> Tensor) -> ModelSummary {
    let mut builder = Builder::new();
    let inputs = std::array::from_fn(|at| builder.input(&format!("x{at}"), floats(shapes[at])));
    builder.output("y", body(inputs));
    summary(builder.finish().unwrap()).unwrap()
}

fn count<const N: usize>(shapes: [&[usize]; N], body: impl FnOnce([Tensor; N]) -> Tensor) -> u64 {
    let summary = summary_of(shapes, body);
    assert!(!summary.guesses_control_flow);
    summary.total.multiply_adds
}

#[test]
fn the_table_has_each_layer_under_the_one_around_it() -> Result<()> {
    let (options, compiles) = counting_compiles();
    let builder = TrainingSession::builder(loss::model(), Adam::new(0.1).freeze("body.up.*"), &Device::cpu());
    let shapes = InputShapeInfo::new().with("x", floats(&[8, 32])).with("y", floats(&[8, 4]));
    let summary = builder.options(options).input_shape_info(shapes).build()?.summary()?;
    let expected = "\
loss(x: f32[8, 32], y: f32[8, 4])

Layer        Output      Weights  Frozen  Multiply-adds
-------------------------------------------------------
body         f32[8, 16]    3,152   2,112         24,576
  body.up    f32[8, 64]    2,112   2,112         16,384
  body.down  f32[8, 16]    1,040       -          8,192
head         f32[8, 4]        68       -            512
-------------------------------------------------------
Total        f32[]         3,220   2,112         25,088

1,108 weights can train. All the weights take 12,880 bytes.
";
    assert_eq!((summary.to_string(), compiles()), (expected.into(), 0));
    let frozen = summary.variables.iter().filter(|it| it.is_frozen).map(|it| (&*it.name, &*it.layer));
    assert_eq!(Vec::from_iter(frozen), [("body.up.w", "body.up"), ("body.up.b", "body.up")]);
    let outer = summary.clone().with_depth(1);
    assert_eq!((outer.layers.len(), &outer.total, outer.layer("body")), (2, &summary.total, summary.layer("body")));
    Ok(())
}

#[test]
fn it_is_for_the_last_inputs_or_else_for_lengths_of_one() -> Result<()> {
    let each_row = 32 * 64 + 64 * 16 + 16 * 4;
    for device in devices() {
        let mut session =
            InferenceSession::builder(classify::model(), &device).share_weights(&SharedWeights::new()).build()?;
        assert_eq!(session.summary()?.total.multiply_adds, each_row);
        session.call::<Array2<f32>>(rows(5, 32))?;
        let ModelSummary { inputs, total, .. } = session.summary()?;
        assert_eq!((inputs, total.outputs), (vec![("x".into(), floats(&[5, 32]))], vec![floats(&[5, 4])]));
        assert_eq!((total.weights, total.frozen, total.multiply_adds), (WEIGHTS, 0, 5 * each_row));

        let mut session = InferenceSession::new(chosen::model(), &device)?;
        assert_eq!(session.summary().unwrap_err().kind(), ErrorKind::NeedsValues);
        session.call::<Array2<f32>>((rows(4, 32), array![true, false, true, true]))?;
        assert_eq!(session.summary()?.layer("head").unwrap().multiply_adds, 3 * 32 * 4);
    }
    Ok(())
}

#[test]
fn products_and_convolutions_count_each_term() {
    assert_eq!(count([&[7, 1, 2, 3], &[5, 3, 4]], |[a, b]| matmul(a, b)), 7 * 5 * 2 * 4 * 3);
    assert_eq!(count([&[3], &[3]], |[a, b]| matmul(a, b)), 3);
    assert_eq!(count([&[2, 3, 4], &[2, 4, 5]], |[a, b]| einsum([a, b], "bij,bjk->kbi")), 2 * 3 * 4 * 5);
    assert_eq!(count([&[2, 3]], |[x]| softmax(x * x + x)), 0);
    // Each of the results, which are 5 by 4, sums 3 channels under 3 by 2 taps.
    let grouped = ops::Conv2d::new().groups(2).stride(2).padding([1, 0]);
    assert_eq!(count([&[2, 6, 9, 8], &[10, 3, 3, 2]], |[x, w]| grouped.apply((x, w, None))), 2 * 10 * 5 * 4 * 3 * 6);
    // Each of the inputs goes to 5 channels under 3 by 3 taps.
    let transposed = ops::ConvTranspose2d::new().groups(2).stride(2);
    assert_eq!(count([&[2, 6, 4, 4], &[6, 5, 3, 3]], |[x, w]| transposed.apply((x, w, None))), 2 * 6 * 16 * 5 * 9);
    // A gradient that the model takes is part of it, and costs what the convolution does.
    let gradient = |[x, w]: [Tensor; 2]| grad(sum(square(ops::Conv2d::new().apply((x, w, None)))), w);
    assert_eq!(count([&[2, 3, 5, 5], &[4, 3, 2, 2]], gradient), 2 * (2 * 4 * 16 * 3 * 4));
}

#[test]
fn attention_counts_its_two_products_for_each_query_head() {
    for causal in [false, true] {
        let attend = |[q, k, v]: [Tensor; 3]| ops::Attention::new().causal(causal).apply((q, k, v, None, None));
        assert_eq!(count([&[2, 6, 5, 8], &[2, 3, 7, 8], &[2, 3, 7, 4]], attend), 2 * 6 * 5 * 7 * (8 + 4));
    }
}

#[test]
fn recurrent_layers_count_every_step_of_every_gate() {
    let (time, batch, inputs, hidden) = (7, 2, 5, 3);
    let shapes = |gates| [vec![time, batch, inputs], vec![gates * hidden, inputs], vec![gates * hidden, hidden]];
    let each_gate = (time * batch * hidden * (inputs + hidden)) as u64;
    let lstm = |[x, w, u]: [Tensor; 3]| ops::Lstm::new().apply((x, w, u, None, None, None, None)).0;
    let gru = |[x, w, u]: [Tensor; 3]| ops::Gru::new().apply((x, w, u, None, None, None, None)).0;
    assert_eq!(count(shapes(4).each_ref().map(Vec::as_slice), lstm), 4 * each_gate);
    assert_eq!(count(shapes(3).each_ref().map(Vec::as_slice), gru), 3 * each_gate);
}

#[test]
fn loops_count_each_round_and_what_depends_on_data_is_a_guess() {
    let nested = summary_of([&[2, 4]], |[x]| {
        named("outer", || repeat(3, x, |x| repeat(5, x, |x| named("inner", || dense(x, 4)))))
    });
    let inner = nested.layer("outer.inner").unwrap();
    assert_eq!((inner.multiply_adds, inner.weights, &inner.outputs[..]), (3 * 5 * 32, 20, &[floats(&[2, 4])][..]));
    assert_eq!((nested.total.multiply_adds, nested.guesses_control_flow), (3 * 5 * 32, false));

    let is_small = |x| ops::less(sum(x), 100);
    let looped = summary_of([&[4, 4]], |[x]| while_loop(x, is_small, |x| matmul(x, x)));
    let branched = summary_of([&[4, 4]], |[x]| cond(is_small(x), || matmul(matmul(x, x), x), || matmul(x, x)));
    for (summary, expected) in [(looped, 64), (branched, 128)] {
        assert_eq!((summary.total.multiply_adds, summary.guesses_control_flow), (expected, true));
        assert!(summary.to_string().contains("count once"));
    }
    assert_eq!(count([&[4, 4]], |[x]| cond(popart::training(), || matmul(x, x), || x)), 0);
}

#[test]
fn shared_weights_count_once_and_each_use_does_its_own_work() {
    let summary = summary_of([&[2, 4]], |[x]| {
        let w = named("table", || popart::variable(VariableKind::Weight, "w", floats(&[4, 4]), init::ones()));
        let twice = Subgraph::new("twice", &[x.info()], |x| vec![matmul(matmul(x[0], w), w)]);
        let x = named("first", || twice.call(&[x])[0]);
        matmul(named("second", || twice.call(&[x])[0]), w)
    });
    let figures = summary.layers.iter().map(|it| (&*it.name, it.weights, it.multiply_adds));
    assert_eq!(Vec::from_iter(figures), [("first", 0, 64), ("second", 0, 64), ("table", 16, 0)]);
    assert_eq!((summary.total.weights, summary.total.multiply_adds), (16, 160));
    assert!(summary.to_string().lines().any(|line| line.starts_with("(in no layer)") && line.ends_with(" 32")));
}

graph! {
    fn assorted(x: f16[2, 128]) -> f32[] {
        var packed: f32[128, 64] = init::normal(0.0, 0.1).quantized(Quantization::int4());
        var gain: f32[64] = init::ones();
        buffer shift: f32[64] = init::zeros();
        state calls: i64[] = init::zeros();
        calls += 1;
        let x = gelu(x) as "activation";
        sum(cast(x, DataType::F32) @ packed * gain + shift)
    }

    fn compared(a: f32[2, 4], b: f32[3, 4]) -> (f32[2, 8], f32[3, 8]) {
        let first = dense(a, 8) as "tower";
        #[shared]
        let second = dense(b, 8) as "tower";
        (first, second)
    }

    fn open(x: f32[n, n]) -> f32[] {
        sum(x[1])
    }
}

#[test]
fn quantised_weights_are_frozen_and_buffers_and_state_are_no_weights() -> Result<()> {
    let trained = TrainingSession::new(assorted::model(), Sgd::new(0.1), &Device::cpu())?.summary()?;
    assert_eq!(trained, summary(assorted::model())?);
    assert_eq!(
        (trained.total.weights, trained.total.frozen, trained.total.multiply_adds),
        (129 * 64, 128 * 64, 2 * 128 * 64)
    );
    assert_eq!(trained.layers[0].outputs, [TensorInfo::new(DataType::F16, [2, 128])]);
    // Four bits a weight, and a scale for each 32.
    let bytes = Vec::from_iter(trained.variables.iter().map(|it| (&*it.name, it.bytes)));
    assert_eq!(bytes, [("packed", 128 * 64 / 2 + 4 * 64 * 4), ("gain", 256), ("shift", 256), ("calls", 8)]);
    assert!(trained.to_string().contains("5,376 bytes, buffers 256, state 8."));
    Ok(())
}

#[test]
fn a_layer_that_is_called_again_has_one_row() -> Result<()> {
    let [tower] = &summary(compared::model())?.layers[..] else { panic!("there is one layer") };
    assert_eq!((tower.weights, tower.multiply_adds), (5 * 8, (2 + 3) * 4 * 8));
    assert_eq!(tower.outputs, [floats(&[2, 8]), floats(&[3, 8])]);
    Ok(())
}

#[test]
fn adapters_train_and_work_in_the_layers_that_they_adapt() -> Result<()> {
    let adapted = Lora::new(2, ["body.up.w"]).adapt(loss::model())?;
    let summary = TrainingSession::new(adapted, Adam::new(0.1).unfreeze("head.*"), &Device::cpu())?.summary()?;
    let (up, adapter) = (summary.layer("body.up").unwrap(), 2 * (32 + 64));
    assert_eq!((up.multiply_adds, &up.outputs[..]), (32 * 64 + adapter as u64, &[floats(&[1, 64])][..]), "{summary}");
    assert_eq!((up.weights - up.frozen, summary.total.weights - summary.total.frozen), (adapter, adapter + 17 * 4));
    Ok(())
}

#[test]
fn a_model_that_refuses_lengths_of_one_says_how_to_give_others() {
    assert_fails(summary(open::model()), &["1 for each open length", "InputShapeInfo"]);
}
