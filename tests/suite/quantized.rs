//! Weights that a declaration or the session's option holds in 8 or 4 bits.

use std::path::PathBuf;

use popart::ndarray::Axis;
use popart::prelude::*;
use popart::{Arrays, Init, Model, Quantization, Result, TensorData, WeightFile, onnx};

use crate::common::{assert_fails, devices};

const WORDS: usize = 90;
/// Neither is a multiple of a block.
const WIDTH: usize = 72;
const HIDDEN: usize = 100;

graph! {
    /// Its table is tied to its last product.
    fn network(ids: i32[n], held: Option<Quantization>) -> f32[n, WORDS] {
        var table: f32[WORDS, WIDTH] = init::normal(0.0, 0.3).quantized(held);
        var up: f32[WIDTH, HIDDEN] = init::normal(0.0, 0.2).quantized(held);
        var down: f32[WIDTH, HIDDEN] = init::normal(0.0, 0.2).quantized(held);
        var bias: f32[HIDDEN] = init::normal(0.0, 0.2);
        var lora_a: f32[WIDTH, 2] = init::normal(0.0, 0.2);
        var lora_b: f32[2, HIDDEN] = init::zeros();
        let x = embedding(table, ids);
        tanh(x @ up + bias + x @ lora_a @ lora_b) @ transpose(down) @ transpose(table)
    }

    fn loss(ids: i32[n], labels: i32[n], held: Option<Quantization>) -> f32[] {
        cross_entropy(network(ids, held), labels)
    }

    fn one(x: f32[n, width], first: Init) -> f32[n, 64] {
        var w: f32[width, 64] = first;
        x @ w
    }

    fn deep(x: f32[n, 256], layers: usize, held: Option<Quantization>) -> f32[] {
        var gain: f32[256] = init::ones();
        let mut h = x * gain;
        for i in 0..layers {
            h = layer(h, held) as "{i}";
        }
        mean(square(h))
    }

    fn layer(x: f32[n, 256], held: Option<Quantization>) -> f32[n, 256] {
        var w: f32[256, 256] = init::normal(0.0, 0.06).quantized(held);
        tanh(x @ w)
    }
}

/// The definition: the element of a block that is largest in magnitude is the lowest code, and the others go to the nearest.
pub fn rounded(weights: &Array2<f32>, axis: usize, bits: u32, block_size: usize) -> Array2<f32> {
    let (mut weights, half) = (weights.clone(), f32::from(1u8 << (bits - 1)));
    for mut line in weights.lanes_mut(Axis(axis)) {
        for mut block in line.axis_chunks_iter_mut(Axis(0), block_size) {
            let scale = -block.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap() / half;
            let nearest = |x: f32| (x / scale + half).round_ties_even().min(2.0 * half - 1.0) - half;
            block.mapv_inplace(|x| if scale == 0.0 { 0.0 } else { nearest(x) * scale });
        }
    }
    weights
}

pub fn random(rows: usize, columns: usize, seed: u64) -> Array2<f32> {
    let mut numbers = fastrand::Rng::with_seed(seed);
    Array2::from_shape_simple_fn((rows, columns), || (numbers.f32() - 0.5) * 0.4)
}

#[track_caller]
pub fn assert_near(found: &Array2<f32>, expected: &Array2<f32>, tolerance: f32) {
    let norm = |x: &Array2<f32>| x.pow2().sum().sqrt();
    let error = norm(&(found - expected)) / norm(expected);
    assert!(error <= tolerance, "the relative error is {error}");
}

fn exact(bits: u32) -> Quantization {
    if bits == 8 { Quantization::int8() } else { Quantization::int4() }.with_float_activations()
}

pub fn options(quantization: impl Into<Option<Quantization>>) -> SessionOptions {
    let mut options = SessionOptions::default();
    options.quantization = quantization.into();
    options
}

fn session(model: Model) -> Result<InferenceSession> {
    InferenceSession::new(model, &Device::cpu())
}

fn ids() -> Array1<i32> {
    array![3, 89, 0, 41, 3]
}

/// The network's first weights in floats, and those rounded.
fn weights(bits: u32, block_size: usize) -> Result<[Arrays; 2]> {
    let floats = session(network::model(None))?.read_weights()?;
    let mut nearest = floats.clone();
    for (name, axis) in [("table", 1), ("up", 0), ("down", 1)] {
        nearest.insert(name, rounded(&floats.array(name)?, axis, bits, block_size));
    }
    Ok([floats, nearest])
}

/// The network, before its adapters have learnt anything.
fn expected(weights: &Arrays) -> Result<Array2<f32>> {
    let [table, up, down] = ["table", "up", "down"].map(|name| weights.array::<f32, ndarray::Ix2>(name).unwrap());
    let x = table.select(Axis(0), &Vec::from_iter(ids().iter().map(|&id| id as usize)));
    let hidden = (x.dot(&up) + weights.array::<f32, ndarray::Ix1>("bias")?).mapv(f32::tanh);
    Ok(hidden.dot(&down.t()).dot(&table.t()))
}

fn saved(session: &mut popart::Session) -> Result<Arrays> {
    let folder = tempfile::tempdir()?;
    session.save_weights(folder.path().join("w"))?;
    WeightFile::new(folder.path().join("w")).read()
}

fn matrices_in(weights: &Arrays) -> Vec<&str> {
    weights.names().filter(|name| name.ends_with(".q8") || name.ends_with(".q4")).collect()
}

#[test]
fn a_declaration_and_the_option_both_give_the_model_of_the_rounded_weights() -> Result<()> {
    for (device, (bits, block_size)) in
        devices().iter().flat_map(|it| [(8, 32), (4, 32), (4, 16), (8, 64)].map(|size| (it, size)))
    {
        let ([_, nearest], held) = (weights(bits, block_size)?, exact(bits).with_block_size(block_size));
        let declared = InferenceSession::new(network::model(Some(held)), device)?;
        let opted = InferenceSession::builder(network::model(None), device).options(options(held)).build()?;
        for mut session in [declared, opted] {
            assert_near(&session.call(ids())?, &expected(&nearest)?, 1e-5);
            let read = session.read_weights()?;
            assert!(read.names().eq(nearest.names()));
            ["table", "up", "down"].iter().try_for_each(|name| {
                assert_eq!(read.array::<f32, ndarray::Ix2>(name)?, nearest.array::<f32, ndarray::Ix2>(name)?, "{name}");
                Result::<()>::Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn activations_in_8_bits_add_little_error() -> Result<()> {
    for (bits, held) in [(8, Quantization::int8()), (4, Quantization::int4())] {
        assert_near(&session(network::model(Some(held)))?.call(ids())?, &expected(&weights(bits, 32)?[1])?, 0.02);
    }
    Ok(())
}

#[test]
fn files_hold_codes_and_scales_and_load_into_any_form_of_the_model() -> Result<()> {
    let (folder, [floats, nearest]) = (tempfile::tempdir()?, weights(4, 32)?);
    let path = folder.path().join("weights.safetensors");
    let mut first = session(network::model(Some(exact(4))))?;
    first.call::<Array2<f32>>(ids())?;
    first.save_weights(&path)?;
    let stored = WeightFile::new(&path).read()?;
    let listed = Vec::from_iter(stored.iter().skip(1).map(|(name, data)| format!("{name}: {}", data.info())));
    let parts = ["down.q4: u8[72, 4, 16]", "down.scales: f32[72, 4]", "lora_a: f32[72, 2]", "lora_b: f32[2, 100]"];
    let more =
        ["table.q4: u8[90, 3, 16]", "table.scales: f32[90, 3]", "up.T.q4: u8[100, 3, 16]", "up.T.scales: f32[100, 3]"];
    assert_eq!(listed, [parts, more].concat());

    let other = |held| {
        let mut options = SessionOptions::default();
        options.seed = 1;
        InferenceSession::builder(network::model(held), &Device::cpu()).options(options).build()
    };
    let [mut loaded, mut copied, mut written, mut plain] =
        [Some(exact(4)), Some(exact(4)), Some(exact(4)), None].map(|it| other(it).unwrap());
    loaded.load_weights(&path)?;
    copied.write_weights(&first.read_weights()?)?;
    written.write_weights(&floats)?;
    for session in [&mut loaded, &mut copied, &mut written] {
        assert_eq!(saved(session)?, stored);
    }
    plain.load_weights(&path)?;
    assert_near(&plain.call(ids())?, &expected(&nearest)?, 1e-5);
    Ok(())
}

#[test]
fn floats_of_any_width_load_even_before_the_shapes_are_known() -> Result<()> {
    let (folder, x) = (tempfile::tempdir()?, random(3, 80, 1));
    let path = folder.path().join("w");
    // Both halves hold these exactly. One column is all zeros.
    let mut w =
        random(80, 64, 2).mapv(|x| (x * 256.0).round() / 256.0 + 1.0 / 1024.0).mapv(|x| bf16::from_f32(x).to_f32());
    w.column_mut(5).fill(0.0);
    for array in [TensorData::from(&w), w.mapv(f16::from_f32).into(), w.mapv(bf16::from_f32).into()] {
        Arrays::from_iter([("w", array)]).save(&path)?;
        let declared = session(one::model(init::zeros().quantized(exact(8))))?;
        let opted =
            InferenceSession::builder(one::model(init::zeros()), &Device::cpu()).options(options(exact(8))).build()?;
        for mut session in [declared, opted] {
            session.load_weights(&path)?;
            assert_near(&session.call(&x)?, &x.dot(&w), 0.01);
            assert_eq!(matrices_in(&saved(&mut session)?), ["w.T.q8"]);
            // The codes would have the same shape.
            assert_fails(session.call::<Array2<f32>>(random(3, 81, 1)), &["'w' is f32[80, 64] in this session"]);
        }
    }
    let empty = one::model(init::ones().quantized(Quantization::int4()));
    assert_eq!(session(empty)?.call::<Array2<f32>>(random(3, 0, 0))?, Array2::<f32>::zeros((3, 64)));
    let tiny = Init::from(Array2::from_elem((80, 64), f32::from_bits(1))).quantized(Quantization::int4());
    assert_eq!(session(one::model(tiny))?.call::<Array2<f32>>(&x)?, Array2::<f32>::zeros((3, 64)));
    Ok(())
}

#[test]
fn what_cannot_be_quantised_is_refused() -> Result<()> {
    graph! {
        fn vector(x: f32[4]) -> f32[4] {
            var v: f32[4] = init::ones().quantized(Quantization::int8());
            x * v
        }

        fn assigned(x: f32[4, 4]) -> f32[4, 4] {
            buffer w: f32[4, 4] = init::ones().quantized(Quantization::int8());
            w = x @ w;
            w
        }
    }
    assert_fails(
        session(vector::model())?.prepare_device(),
        &["'v' is f32[4], but only a matrix of f32", "quantized.rs"],
    );
    assert_fails(session(assigned::model())?.prepare_device(), &["'w' is quantised, and so can't be assigned"]);
    let odd = Quantization::int4().with_block_size(0);
    assert_fails(session(network::model(Some(odd)))?.call::<Array2<f32>>(ids()), &["block size", "is 0", "256"]);
    assert_fails(
        InferenceSession::builder(network::model(None), &Device::cpu()).options(options(odd)).build(),
        &["block size"],
    );

    let (folder, mut session) = (tempfile::tempdir()?, session(network::model(Some(exact(8))))?);
    let (before, mut weights) = (saved(&mut session)?, weights(8, 32)?[0].clone());
    for (name, bad) in [("up", f32::NAN), ("down", f32::NEG_INFINITY)] {
        let mut w = random(WIDTH, HIDDEN, 0);
        w[[71, 99]] = bad;
        weights.insert(name, w);
    }
    weights.save(folder.path().join("w"))?;
    let faults = ["'up' holds NaN, which can't be quantised", "'down' holds -inf"];
    assert_fails(session.write_weights(&weights), &faults);
    assert_fails(session.load_weights(folder.path().join("w")), &faults);
    assert_fails(session.write_weights(&Arrays::from_iter([("up", random(3, 3, 0))])), &["'up' must be f32[72, 100]"]);
    assert_fails(
        session.load_weights(WeightFile::new(folder.path().join("w")).ignore("table")),
        &["'table' is missing"],
    );
    assert_eq!(saved(&mut session)?, before);
    Ok(())
}

#[test]
fn the_option_leaves_what_would_not_gain_and_follows_weights_into_loops() -> Result<()> {
    graph! {
        fn mixed(x: f32[n, 64]) -> f32[n, 64] {
            var looped: f32[64, 64] = init::normal(0.0, 0.1);
            var added: f32[64, 64] = init::normal(0.0, 0.1);
            var both_ways: f32[64, 64] = init::normal(0.0, 0.1);
            var small: f32[64, 4] = init::normal(0.0, 0.1);
            let h = repeat(2, x, |h| tanh(h @ looped));
            h @ added @ both_ways @ transpose(both_ways) + sum(added) + sum(x @ small)
        }
    }
    let (x, mut plain) = (random(3, 64, 0), session(mixed::model())?);
    let looped = rounded(&plain.read_weights()?.array("looped")?, 0, 4, 32);
    plain.write_weights(&Arrays::from_iter([("looped", looped)]))?;
    for device in devices() {
        let mut opted = InferenceSession::builder(mixed::model(), &device).options(options(exact(4))).build()?;
        assert_near(&opted.call(&x)?, &plain.call(&x)?, 1e-5);
        assert_eq!(matrices_in(&saved(&mut opted)?), ["looped.T.q4"]);
        assert_eq!(opted.program()?.contains("BlockMatMul"), !device.is_ipu_model());
    }
    Ok(())
}

#[test]
fn a_weight_can_decide_a_shape() -> Result<()> {
    graph! {
        fn positive(x: f32[1, 64], held: Option<Quantization>) -> f32[_, 64] {
            var before: f32[64, 64] = init::normal(0.0, 1.0).quantized(held);
            let kept = ops::nonzero(x @ before > 0.0)[.., 1];
            var after: f32[64, 64] = init::normal(0.0, 1.0).quantized(held);
            embedding(after, kept)
        }
    }
    let mut session = session(positive::model(Some(exact(4))))?;
    let (before, after, x) = (random(64, 64, 1), random(64, 64, 2), random(1, 64, 3));
    session.write_weights(&Arrays::from_iter([("before", &before), ("after", &after)]))?;
    let scores = x.dot(&rounded(&before, 0, 4, 32));
    let kept = Vec::from_iter((0..64).filter(|&at| scores[[0, at]] > 0.0));
    assert_near(&session.call(&x)?, &rounded(&after, 1, 4, 32).select(Axis(0), &kept), 1e-6);
    Ok(())
}

#[test]
fn adapters_train_over_quantised_weights_as_over_frozen_floats() -> Result<()> {
    let (folder, batch, [_, nearest]) = (tempfile::tempdir()?, (ids(), array![1, 2, 3, 4, 5]), weights(4, 32)?);
    let (path, frozen) =
        (folder.path().join("checkpoint"), || Sgd::new(0.1).freeze("table").freeze("up").freeze("down"));
    for device in devices() {
        let mut floats = TrainingSession::new(loss::model(None), frozen(), &device)?;
        floats.write_weights(&nearest)?;
        let losses = (0..4).map(|_| floats.step(batch.clone())).collect::<Result<Vec<_>>>()?;
        assert!(losses[3] < losses[0]);

        let declared = || TrainingSession::new(loss::model(Some(exact(4))), Sgd::new(0.1), &device);
        let opted =
            || TrainingSession::builder(loss::model(None), frozen(), &device).options(options(exact(4))).build();
        for (mut training, mut resumed) in [(declared()?, declared()?), (opted()?, opted()?)] {
            (0..3).try_for_each(|_| training.step(batch.clone()).map(drop))?;
            training.save_checkpoint(&path)?;
            assert_eq!(matrices_in(&WeightFile::new(&path).read()?), ["down.q4", "table.q4", "up.T.q4"]);
            resumed.load_checkpoint(&path)?;
            assert_eq!(resumed.step(batch.clone())?, training.step(batch.clone())?);
            assert_eq!(saved(&mut resumed)?, saved(&mut training)?);
            assert_near(&training.read_weights()?.array("lora_b")?, &floats.read_weights()?.array("lora_b")?, 1e-4);
        }
    }
    // The option takes nothing from the optimiser.
    let mut all = TrainingSession::builder(loss::model(None), Sgd::new(0.1).freeze("up"), &Device::cpu())
        .options(options(exact(8)))
        .build()?;
    assert_eq!(matrices_in(&saved(&mut all)?), ["up.T.q8"]);
    Ok(())
}

#[test]
fn the_options_of_training_work_over_quantised_weights() -> Result<()> {
    let (batch, [_, nearest]) = ((array![3, 89, 0, 41], array![1, 2, 3, 4]), weights(8, 32)?);
    let settings: [fn(&mut SessionOptions); 3] = [
        |it| it.replicas = Replicas::new(2),
        |it| it.training.recomputation = popart::Recomputation::Automatic,
        |it| it.training.mixed_precision = Some(DataType::BF16),
    ];
    for set in settings {
        let [floats, quantized] = [None, Some(exact(8))].map(|held| {
            let (mut options, optimizer) = (options(held), Sgd::new(0.1).freeze("table").freeze("up").freeze("down"));
            set(&mut options);
            let mut training =
                TrainingSession::builder(loss::model(None), optimizer, &Device::cpu()).options(options).build()?;
            training.write_weights(&nearest)?;
            training.step(batch.clone())?;
            training.read_weights()?.array("lora_b")
        });
        assert_near(&quantized?, &floats?, 0.02);
    }
    Ok(())
}

#[test]
fn training_holds_the_floats_of_one_weight_at_a_time() -> Result<()> {
    const FLOATS: usize = 256 * 256 * 4;
    let (model, x) = (|held| deep::model(16, held), random(2, 256, 0));
    for patterns in [popart::Patterns::default(), popart::Patterns::none()] {
        let mut options = SessionOptions::default();
        (options.memory_budget, options.patterns) = (Some(10 * FLOATS), patterns);
        let (model, device) = (model(Some(Quantization::int4())), Device::cpu().with_threads(1));
        TrainingSession::builder(model, Sgd::new(0.1), &device).options(options).build()?.step(&x)?;
    }
    Ok(())
}

/// Exports a model for a batch of 2, and leaves a sample beside it with which `scripts/check_exports.py` tries onnxruntime.
fn exported(name: &str, session: &mut InferenceSession, input: &str, sample: TensorData) -> Result<PathBuf> {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("exports").join(name);
    let shape = [&[2], &sample.shape()[1..]].concat();
    session.export_onnx(folder.join("model.onnx"), &[TensorInfo::new(sample.data_type(), shape)])?;
    let output: TensorData = session.call(&sample)?;
    Arrays::from_iter([(input, sample), ("output_0", output)]).save(folder.join("sample.safetensors"))?;
    Ok(folder.join("model.onnx"))
}

#[test]
fn an_export_has_the_codes_and_loads_again() -> Result<()> {
    graph! {
        fn summed(x: f32[n, 40]) -> f32[n, 48] {
            var w: f32[40, 48] = init::normal(0.0, 1.0).quantized(exact(4));
            x @ w + sum(w, axis = 0)
        }
    }
    let folder = tempfile::tempdir()?;
    for bits in [8, 4] {
        let mut original = session(network::model(Some(exact(bits))))?;
        let path = exported(&format!("quantized_{bits}"), &mut original, "ids", ids().into())?;
        let summary = onnx::inspect(&path)?;
        assert_eq!(
            [summary.ops["com.microsoft.MatMulNBits"], summary.ops["com.microsoft.GatherBlockQuantized"]],
            [3, 1]
        );
        let mut loaded = session(onnx::load(&path)?)?;
        assert_near(&loaded.call(ids())?, &expected(&weights(bits, 32)?[1])?, 1e-5);
        assert_eq!(saved(&mut loaded)?, saved(&mut original)?);

        let again = folder.path().join("again.onnx");
        loaded.export_onnx(&again, &[TensorInfo::new(DataType::I32, [2])])?;
        assert_eq!(onnx::inspect(&again)?.ops, summary.ops);
    }

    // What isn't a product or a look-up reads floats, which the file makes from the same codes.
    let (mut original, x) = (session(summed::model())?, random(3, 40, 0));
    let path = exported("quantized_sum", &mut original, "x", (&x).into())?;
    let w: Array2<f32> = original.read_weights()?.array("w")?;
    assert_near(&session(onnx::load(&path)?)?.call(&x)?, &(x.dot(&w) + w.sum_axis(Axis(0))), 1e-5);
    assert!(path.metadata()?.len() < 40 * 48 * 2);
    Ok(())
}
