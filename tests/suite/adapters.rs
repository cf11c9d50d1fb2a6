//! Low-rank adapters on graph code. Those on files are in `models/adapted.rs`.

use popart::lora::{Lora, merge};
use popart::ndarray::Ix2;
use popart::prelude::*;
use popart::{
    Arrays, GradientCheck, Model, Quantization, Recomputation, Result, Subgraph, TensorData, WeightFile, onnx,
};

use crate::common::{assert_fails, devices};

/// `sin(1.7 i² + phase) / 2` for element number `i`.
pub fn wave(rows: usize, columns: usize, phase: f32) -> Array2<f32> {
    Array2::from_shape_fn((rows, columns), |(i, j)| ((i * columns + j).pow(2) as f32 * 1.7 + phase).sin() / 2.)
}

#[track_caller]
pub fn assert_close(found: &Array2<f32>, expected: &Array2<f32>, tolerance: f32) {
    let is_close = found.dim() == expected.dim() && (found - expected).iter().all(|gap| gap.abs() <= tolerance);
    assert!(is_close, "{found}\nisn't\n{expected}");
}

fn cpu(model: impl Into<Model>) -> InferenceSession {
    InferenceSession::new(model, &Device::cpu()).unwrap()
}

type Body = fn(Tensor, Tensor) -> Tensor;

graph! {
    /// A function of `x` and of a square weight, whose shape doesn't give its layout away.
    fn using(x: f32[4, 4], body: Body) -> Tensor {
        var w: f32[4, 4] = wave(4, 4, 0.);
        body(x, w)
    }

    fn rows(x: Tensor, w: Tensor) -> Tensor {
        embedding(w, constant(array![3, 0, 3])) * x[0]
    }

    fn parts(x: Tensor, w: Tensor) -> Tensor {
        let halves = split(w, 2, axis = 0);
        x @ transpose(halves[1]) * (x[.., ..3] @ transpose(halves[0])[1..][..;-1])
    }

    fn looped(x: Tensor) -> Tensor {
        var w: f32[4, 4] = wave(4, 4, 0.);
        let turned = transpose(w);
        repeat(2, x, |x| cond(sum(x) > -100.0, || tanh(x @ w) @ turned, || x))
    }

    fn linear(x: f32[n, inputs], outputs: usize, held: Option<Quantization>) -> f32[n, outputs] {
        var weight: f32[outputs, inputs] = init::normal(0.0, 0.2).quantized(held);
        var bias: f32[outputs] = init::normal(0.0, 0.2);
        x @ transpose(weight) + bias
    }

    fn network(x: f32[n, 64], held: Option<Quantization>) -> f32[n, 3] {
        linear(tanh(linear(x, 96, held) as "body.first"), 3, None) as "head"
    }

    fn loss(x: f32[n, 64], y: f32[n, 3], model: &Model) -> f32[] {
        mse_loss(model(x = x)[0], y)
    }

    fn by_hand(x: f32[n, 64]) -> f32[n, 3] {
        let factor = |rows, columns| {
            var weight: f32[rows, columns] = init::zeros();
            transpose(weight)
        };
        let first = {
            buffer lora_alpha: f32[] = init::zeros();
            linear(x, 96, None) + lora_alpha / 4 * (x @ (factor(4, 64) as "lora_A")) @ (factor(96, 4) as "lora_B")
        } as "body.first";
        linear(tanh(first), 3, None) as "head"
    }
}

fn batch() -> (Array2<f32>, Array2<f32>) {
    (wave(5, 64, 1.), wave(5, 3, 2.))
}

fn adapted(held: Option<Quantization>) -> Model {
    Lora::new(4, ["body.*"]).alpha(6).adapt(network::model(held)).unwrap()
}

/// Checks an adapted model against the original with `w + 1.5 * B @ A`, or with the transpose of that term.
#[track_caller]
fn check(model: Model, [a_name, b_name]: [&str; 2], is_transposed: bool, tolerance: f32) {
    let (x, a, b) = (wave(4, 4, 1.), wave(2, 4, 2.), wave(4, 2, 3.));
    let term = 1.5 * b.dot(&a);
    let sum = wave(4, 4, 0.) + if is_transposed { term.t() } else { term.view() };
    let mut plain = cpu(&model);
    let before: Array2<f32> = plain.call(&x).unwrap();
    plain.write_weights(&Arrays::from_iter([("w", &sum)])).unwrap();
    let after: Array2<f32> = plain.call(&x).unwrap();
    assert!((&after - &before).iter().any(|gap| gap.abs() > 0.05));

    let adapted = Lora::new(2, ["w"]).alpha(3).adapt(model).unwrap();
    for device in devices() {
        let mut session = InferenceSession::new(&adapted, &device).unwrap();
        assert_close(&session.call(&x).unwrap(), &before, tolerance);
        session.write_weights(&Arrays::from_iter([(a_name, &a), (b_name, &b)])).unwrap();
        assert_close(&session.call(&x).unwrap(), &after, tolerance);
        let merged = merge(&session.read_weights().unwrap()).unwrap();
        assert!(merged.names().eq(["w"]));
        assert_close(&merged.array("w").unwrap(), &sum, 1e-6);
    }
    GradientCheck::new(adapted).run(&x).unwrap();
}

const LINEAR: [&str; 2] = ["w.lora_A", "w.lora_B"];
const TRANSPOSED: [&str; 2] = ["w.T.lora_A", "w.T.lora_B"];
const TABLE: [&str; 2] = ["w.lora_embedding_A", "w.lora_embedding_B"];

#[test]
fn every_product_gets_the_adapter_in_either_layout() {
    check(using::model(matmul), TRANSPOSED, true, 1e-5);
    check(using::model(|x, w| matmul(x, transpose(w))), LINEAR, false, 1e-5);
    check(using::model(|x, w| matmul(w, x)), LINEAR, false, 1e-5);
    check(using::model(|x, w| matmul(transpose(w), x)), TRANSPOSED, true, 1e-5);
    check(using::model(|x, w| einsum([x, w], "bi,oi->bo")), LINEAR, false, 1e-5);
    check(using::model(|x, w| reshape(matmul(reshape(x, [2, 2, 4]), w), [4, 4])), TRANSPOSED, true, 1e-5);
    check(using::model(|x, w| x * matmul(w, sum(x) * constant(array![1f32, 2., 0., -1.]))), LINEAR, false, 1e-5);
    check(using::model(parts), LINEAR, false, 1e-5);
}

#[test]
fn casts_are_followed() {
    let body = |x, w| cast(matmul(cast(x, DataType::F16), transpose(cast(w, DataType::F16))), DataType::F32);
    check(using::model(body), LINEAR, false, 2e-3);
}

#[test]
fn look_ups_and_tied_weights_share_one_adapter() {
    check(using::model(rows), TABLE, true, 1e-5);
    check(using::model(|x, w| matmul(rows(x, w), transpose(w))), TABLE, true, 1e-5);
}

#[test]
fn loops_and_branches_get_the_adapter() {
    check(looped::model(), TRANSPOSED, true, 1e-5);
}

#[test]
fn adapters_start_as_pefts_do() -> Result<()> {
    let weights = cpu(adapted(None)).read_weights()?;
    let (a, b) = ("body.first.lora_A.weight", "body.first.lora_B.weight");
    assert!(weights.names().filter(|name| name.contains("lora")).eq([a, b, "body.first.lora_alpha"]));
    assert_eq!(weights.array::<f32, Ix2>(b)?, Array2::<f32>::zeros((96, 4)));
    let a = weights.array::<f32, Ix2>(a)?;
    let largest = a.fold(0f32, |most, x| most.max(x.abs()));
    assert!(a.dim() == (4, 64) && (0.12..=0.125).contains(&largest), "{a}");
    let base = cpu(network::model(None)).read_weights()?;
    assert!(base.iter().all(|(name, weight)| weights[name] == *weight));
    Ok(())
}

#[test]
fn training_follows_adapters_that_are_written_out() -> Result<()> {
    let (x, y) = batch();
    let mut ours = TrainingSession::new(loss::model(&adapted(None)), Adam::new(0.01), &Device::cpu())?;
    let optimizer = Adam::new(0.01).freeze("*").unfreeze("*.lora_*");
    let mut theirs = TrainingSession::new(loss::model(&by_hand::model()), optimizer, &Device::cpu())?;
    theirs.write_weights(&ours.read_weights()?)?;
    let first = ours.evaluate((&x, &y))?;
    for _ in 0..10 {
        assert!((ours.step((&x, &y))? - theirs.step((&x, &y))?).abs() < 1e-5);
    }
    assert!(ours.evaluate((&x, &y))? < first / 2.);
    Ok(())
}

/// The weights that some steps change.
fn trained(model: Model, optimizer: impl Optimizer) -> Result<Vec<String>> {
    let mut training = TrainingSession::new(model, optimizer, &Device::cpu())?;
    let before = training.read_weights()?;
    (0..2).try_for_each(|_| training.step(batch()).map(drop))?;
    Ok(training.read_weights()?.into_iter().filter(|(name, now)| before[name] != *now).map(|(name, _)| name).collect())
}

#[test]
fn the_adapted_models_weights_are_frozen_and_no_others() -> Result<()> {
    graph! {
        fn headed(x: f32[n, 64], y: f32[n, 3], body: &Model) -> f32[] {
            let features = body(x = x) as "base";
            mse_loss(linear(features[0], 3, None) as "new", y)
        }
    }
    let (a, b) = ("body.first.lora_A.weight", "body.first.lora_B.weight");
    let model = loss::model(&adapted(None));
    assert_eq!(trained(model.clone(), AdamW::new(0.01))?, [a, b]);
    assert_eq!(trained(model, AdamW::new(0.01).unfreeze("head.*"))?, [a, b, "head.bias", "head.weight"]);
    let expected = [&format!("base.{a}"), &format!("base.{b}"), "new.bias", "new.weight"];
    assert_eq!(trained(headed::model(&adapted(None)), AdamW::new(0.01))?, expected);
    Ok(())
}

#[test]
fn a_step_forms_nothing_of_the_weights_size() -> Result<()> {
    let mut training = TrainingSession::new(loss::model(&adapted(None)), Adam::new(0.01), &Device::cpu())?;
    training.step(batch())?;
    let program = training.program()?;
    let steps = program.lines().filter(|line| !line.trim_start().starts_with("once"));
    let results = Vec::from_iter(steps.filter_map(|line| Some(line.split_once(" = ")?.0)));
    assert!(results.iter().any(|result| result.contains("96")), "{program}");
    assert!(!results.iter().any(|result| result.contains("96, 64") || result.contains("64, 96")), "{program}");
    Ok(())
}

#[test]
fn adapters_train_over_quantised_weights() -> Result<()> {
    let ((x, y), held) = (batch(), Some(Quantization::int4().with_float_activations()));
    for (own, option) in [(held, None), (None, held)] {
        let mut options = SessionOptions::default();
        options.quantization = option;
        let optimizer = Adam::new(0.01);
        let mut training =
            TrainingSession::builder(loss::model(&adapted(own)), optimizer, &Device::cpu()).options(options).build()?;
        let first = training.step((&x, &y))?;
        (0..10).try_for_each(|_| training.step((&x, &y)).map(drop))?;
        assert!(training.program()?.contains("body.first.weight.q4"));
        let last = training.evaluate((&x, &y))?;
        assert!(last < first / 2.);

        let mut plain = cpu(loss::model(&network::model(None)));
        plain.write_weights(&merge(&training.read_weights()?)?)?;
        assert!((plain.call::<f32>((&x, &y))? - last).abs() < 1e-5);
    }
    Ok(())
}

#[test]
fn a_checkpoint_without_the_frozen_weights_is_small_and_resumes_to_the_same_bits() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("checkpoint");
    for held in [None, Some(Quantization::int8())] {
        let model = loss::model(&Lora::new(1, ["body.*"]).dropout(0.25).adapt(network::model(held))?);
        let start = || TrainingSession::new(&model, Adam::new(0.01), &Device::cpu());
        let train = |training: &mut TrainingSession| (0..3).try_for_each(|_| training.step(batch()).map(drop));
        let (mut first, mut second) = (start()?, start()?);
        train(&mut first)?;
        first.save_checkpoint_without_frozen(&path)?;
        assert!(std::fs::metadata(&path)?.len() < 96 * 64);
        second.load_checkpoint(&path)?;
        train(&mut first)?;
        train(&mut second)?;
        assert_eq!(second.read_weights()?, first.read_weights()?);
    }
    Ok(())
}

#[test]
fn other_ways_to_train_give_the_same_adapters() -> Result<()> {
    let run = |device: &Device, change: fn(&mut SessionOptions)| -> Result<Array2<f32>> {
        let mut options = SessionOptions::default();
        change(&mut options);
        let steps = 3 * options.training.accumulation_factor;
        let mut training =
            TrainingSession::builder(loss::model(&adapted(None)), Sgd::new(0.1), device).options(options).build()?;
        (0..steps).try_for_each(|_| training.step((wave(4, 64, 1.), wave(4, 3, 2.))).map(drop))?;
        merge(&training.read_weights()?)?.array("body.first.weight")
    };
    let base: Array2<f32> = cpu(network::model(None)).read_weights()?.array("body.first.weight")?;
    let cpu = Device::cpu();
    let plain = run(&cpu, |_| {})?;
    assert!((&plain - base).iter().any(|gap| gap.abs() > 5e-3));
    assert_close(&run(&Device::ipu_model(), |_| {})?, &plain, 1e-6);
    assert_close(&run(&cpu, |it| it.replicas = Replicas::new(2))?, &plain, 1e-6);
    assert_close(&run(&cpu, |it| it.training.accumulation_factor = 2)?, &plain, 1e-6);
    assert_close(&run(&cpu, |it| it.training.recomputation = Recomputation::Automatic)?, &plain, 1e-6);
    assert_close(&run(&cpu, |it| it.training.mixed_precision = Some(DataType::BF16))?, &plain, 5e-4);
    Ok(())
}

#[test]
fn the_layers_merge_to_what_they_compute() -> Result<()> {
    graph! {
        fn attend(ids: i64[n, 1], memory: f32[m, 8]) -> f32[n, 8] {
            let x = nn::embedding(ids, 5, 8, padding_idx = 0) as "table";
            let x = nn::multihead_attention(x, 2) as "own";
            (nn::multihead_attention(x, 2, key = memory[.., None]) as "cross")[.., 0]
        }
    }
    let mut session = cpu(Lora::new(2, ["*"]).alpha(1).adapt(attend::model())?);
    let factors =
        session.read_weights()?.into_iter().filter(|(name, it)| name.contains("lora_") && it.shape().len() == 2);
    let factors = Arrays::from_iter(factors.map(|(name, it)| (name, wave(it.shape()[0], it.shape()[1], 1.))));
    assert_eq!(factors.len(), 10);
    session.write_weights(&factors)?;
    let mut plain = cpu(attend::model());
    plain.write_weights(&merge(&session.read_weights()?)?)?;
    let inputs = (array![[3_i64], [0], [1]], wave(2, 8, 0.));
    assert_close(&session.call(inputs.clone())?, &plain.call(inputs)?, 1e-5);
    Ok(())
}

#[test]
fn shared_code_shares_its_adapters() -> Result<()> {
    graph! {
        fn table(held: Option<Quantization>) -> f32[4, 32] {
            var weight: f32[4, 32] = init::normal(0.0, 0.2).quantized(held);
            weight
        }

        fn tied(x: f32[n, 4], held: Option<Quantization>) -> f32[n, 4] {
            let hidden = x @ (table(held) as "table");
            #[shared]
            let again = table(held) as "table";
            hidden @ transpose(again)
        }

        fn twice(x: f32[n, 4], model: &Model) -> f32[n, 4] {
            let once = model(x = x) as "m";
            #[shared]
            let again = model(x = once[0]) as "m";
            again[0]
        }
    }
    graph! {
        fn after_the_original(x: f32[n, 4], model: &Model) -> f32[n, 4] {
            let once = tied(x, None) as "m";
            #[shared]
            let again = model(x = once) as "m";
            again[0]
        }
    }
    let model = after_the_original::model(&Lora::new(2, ["table.*"]).adapt(tied::model(None))?);
    assert_fails(cpu(model).call::<TensorData>(wave(3, 4, 0.)), &["'m.table.weight'", "must be called first"]);
    for held in [None, Some(Quantization::int8().with_float_activations())] {
        let mut session = cpu(twice::model(&Lora::new(2, ["table.*"]).alpha(1).adapt(tied::model(held))?));
        session.write_weights(&Arrays::from_iter([("m.table.T.lora_B.weight", wave(32, 2, 0.))]))?;
        let (x, w) = (wave(3, 4, 0.), merge(&session.read_weights()?)?.array::<f32, Ix2>("m.table.weight")?);
        let square = w.dot(&w.t());
        assert_close(&session.call(&x)?, &x.dot(&square).dot(&square), 1e-5);
    }
    Ok(())
}

#[test]
fn halves_get_adapters_of_f32() -> Result<()> {
    graph! {
        fn narrow(x: bf16[4, 4]) -> bf16[4, 4] {
            var w: bf16[4, 4] = init::eye();
            x @ transpose(w)
        }
    }
    let (a, b) = (wave(2, 4, 2.), wave(4, 2, 3.));
    let mut session = cpu(Lora::new(2, ["w"]).adapt(narrow::model())?);
    session.write_weights(&Arrays::from_iter([("w.lora_A", &a), ("w.lora_B", &b)]))?;
    let sum = (Array2::<f32>::eye(4) + 4. * b.dot(&a)).mapv(bf16::from_f32);
    assert_eq!(session.call::<Array2<bf16>>(Array2::<f32>::eye(4).mapv(bf16::from_f32))?, sum.t());
    assert_eq!(merge(&session.read_weights()?)?["w"], TensorData::from(sum));
    Ok(())
}

#[test]
fn dropout_hits_only_the_adapter_and_only_in_training() -> Result<()> {
    let model = Lora::new(4, ["body.*"]).dropout(0.5).adapt(network::model(None))?;
    let mut training = TrainingSession::new(loss::model(&model), Sgd::new(0.0), &Device::cpu())?;
    assert!((training.step(batch())? - training.evaluate(batch())?).abs() < 1e-6);
    training.write_weights(&Arrays::from_iter([("body.first.lora_B.weight", wave(96, 4, 0.))]))?;
    assert_eq!(training.evaluate(batch())?, training.evaluate(batch())?);
    assert!((training.step(batch())? - training.step(batch())?).abs() > 1e-4);
    Ok(())
}

#[test]
fn a_base_file_and_a_file_of_adapters_load_one_after_the_other_and_export() -> Result<()> {
    let (folder, (x, _)) = (tempfile::tempdir()?, batch());
    let [base, adapters] = ["base", "adapters"].map(|name| folder.path().join(name));
    let mut tuned = cpu(adapted(None));
    let changes = [("body.first.lora_B.weight", wave(96, 4, 0.)), ("head.weight", wave(3, 96, 0.))];
    tuned.write_weights(&Arrays::from_iter(changes))?;
    let (small, large): (Vec<_>, Vec<_>) = tuned.read_weights()?.into_iter().partition(|it| it.0.contains("lora_"));
    Arrays::from_iter(small).save(&adapters)?;
    Arrays::from_iter(large).save(&base)?;

    // The file's alpha counts, and not this one.
    let mut session = cpu(Lora::new(4, ["body.*"]).alpha(100).adapt(network::model(None))?);
    session.load_weights(&base)?;
    session.load_weights(WeightFile::new(&adapters).allow_missing("*"))?;
    let expected: Array2<f32> = tuned.call(&x)?;
    assert_eq!(session.call::<Array2<f32>>(&x)?, expected);
    let exported = onnx::from_bytes(&session.model_proto(&[TensorInfo::new(DataType::F32, [2, 64])])?)?;
    assert_close(&cpu(exported).call(&x)?, &expected, 1e-5);
    Ok(())
}

#[test]
fn bad_settings_and_patterns_are_refused() {
    let adapt = |lora: Lora| lora.adapt(network::model(None));
    assert_fails(adapt(Lora::new(0, ["*"])), &["rank is 0"]);
    assert_fails(adapt(Lora::new(1, ["*"]).alpha(f64::NAN)), &["alpha is NaN"]);
    assert_fails(adapt(Lora::new(1, ["*"]).dropout(1)), &["dropout is 1"]);
    assert_fails(adapt(Lora::new(1, [""; 0])), &["no pattern"]);
    let run = |model: Model| cpu(model).call::<TensorData>(batch().0);
    let matching = |pattern| run(adapt(Lora::new(1, ["head.*", pattern]))?);
    assert_fails(matching("first"), &["pattern 'first' matches no weight; did you mean '*.first.*'?"]);
    assert_fails(matching("head.wieght"), &["adapters.rs:", "did you mean 'head.weight'?"]);
    assert_fails(matching("*.q_proj.*"), &["the model has names like 'head.weight'"]);
    assert_fails(matching("*.bias"), &["matches no matrix", "'body.first.bias': f32[96]"]);
    assert_fails(Lora::new(1, ["head.*"]).adapt(adapted(None)).and_then(run), &["can't be adapted again"]);
}

#[test]
fn a_use_that_would_miss_the_adapter_is_refused() -> Result<()> {
    let run = |model: Model| cpu(Lora::new(1, ["w"]).adapt(model)?).call::<TensorData>(wave(4, 4, 0.));
    let refused = |body: Body, reason| assert_fails(run(using::model(body)), &["'w' can't be adapted", reason]);
    refused(|x, w| x + transpose(w), "add: ");
    refused(|x, w| matmul(x, relu(w)), "relu: ");
    refused(|x, w| matmul(x, matmul(w, w)), "a product with data");
    refused(|x, w| matmul(reshape(x, [2, 8]), reshape(w, [8, 2])), "reshape: ");
    refused(|x, w| matmul(cast(x, DataType::I32), cast(w, DataType::I32)), "cast: ");
    refused(|_, w| transpose(w), "a result");
    refused(|x, w| matmul(x, cond(ops::greater(sum(x), 0), || w, || matmul(x, w))), "a result");
    refused(|x, w| repeat(2, w, |w| matmul(x, w)), "passed to a subgraph");
    refused(
        |x, w| Subgraph::new("f", &[w.info()], |it| vec![matmul(x, w) + it[0]]).call(&[w])[0],
        "passed to a subgraph",
    );
    refused(|x, w| (popart::assign(w, x), x).1, "assigned");

    let mut builder = Builder::new();
    let (x, w) = (builder.input("x", TensorInfo::new(DataType::F32, [4, 4])), builder.weight("w", wave(4, 4, 0.)));
    builder.output("y", repeat(2, matmul(x, w), |x| matmul(x, w)));
    assert_fails(run(builder.finish()?), &["'w' can't be adapted", "recorded already"]);

    graph! {
        fn filters(x: f32[4, 4]) -> Tensor {
            var w: f32[1, 1, 3, 3] = init::ones();
            conv2d(x[None, None], w, None)
        }
    }
    assert_fails(run(filters::model()), &["'w' can't be adapted: it is f32[1, 1, 3, 3], and not a matrix"]);
    Ok(())
}

#[test]
fn merging_refuses_adapters_that_do_not_suit() -> Result<()> {
    let weights = cpu(adapted(None)).read_weights()?;
    let without = |name| merge(&weights.iter().filter(|(other, _)| *other != name).collect());
    assert_fails(without("body.first.weight"), &["'body.first.lora_A.weight' has no matrix"]);
    assert_fails(without("body.first.lora_alpha"), &["the adapter of 'body.first.weight'", "lora_alpha' is missing"]);
    assert_fails(merge(&merge(&weights)?), &["no adapter"]);
    let mut weights = weights;
    weights.insert("body.first.lora_B.weight", wave(96, 2, 0.));
    assert_fails(merge(&weights), &["must have the shape [96, 4], but is f32[96, 2]"]);
    Ok(())
}
