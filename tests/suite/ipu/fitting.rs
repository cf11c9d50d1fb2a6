//! `auto_fit`, and the means by which a model is made to fit.

use popart::half::f16;
use popart::prelude::*;
use popart::profile::Choice;
use popart::{Chip, IpuModel, Lamb, Model, Profile, Recomputation, Result};

use crate::common::{assert_fails, counting_compiles};

#[path = "../../../examples/bert/model.rs"]
mod bert;

const WIDTH: usize = 128;

graph! {
    fn block(x: f32[rows, WIDTH]) -> f32[rows, WIDTH] {
        var up: f32[WIDTH, 4 * WIDTH] = init::lecun_normal();
        var down: f32[4 * WIDTH, WIDTH] = init::normal(0.0, 0.01);
        x + tanh(x @ up) @ down
    }

    /// Each layer has the marks that `choices` give it.
    fn tower(mut x: f32[rows, WIDTH], layers: usize, choices: Vec<Choice>) -> f32[rows, WIDTH] {
        for i in 0..layers {
            x = marked(&marks_of(i, &choices), &|| block(x) as "block.{i}");
        }
        x
    }

    fn loss(x: f32[rows, WIDTH], layers: usize, choices: Vec<Choice>) -> f32[] {
        mean(square(tower(x, layers, choices)))
    }

    /// Only the last block has a mark.
    fn pinned(x: f32[rows, WIDTH]) -> f32[rows, WIDTH] {
        let x = tower(x, 5, Vec::new());
        #[ipu(1)]
        #[memory_proportion(0.2)]
        {
            block(x) as "last"
        }
    }

    fn headed(x: f32[64, WIDTH], head_is_marked: bool) -> f32[] {
        #[ipu(0)]
        let x = block(x) as "first";
        #[ipu(1)]
        #[recompute]
        let x = block(block(x) as "a") as "b";
        marked(if head_is_marked { "#[ipu(2)] #[recompute]" } else { "#[ipu(2)]" }, &|| mean(square(x)))
    }

    /// A loop, a branch, a length that depends on data, and weights that all layers share.
    fn irregular(x: f32[rows, WIDTH]) -> f32[] {
        var shared: f32[WIDTH, WIDTH] = init::lecun_normal();
        let mut h = block(x) as "first";
        h = repeat(3, h, |h| tanh(h @ shared));
        h = cond(sum(h) > 0.0, || h @ shared, || -h);
        h = block(dropout(h, 0.0)) as "last";
        mean(square(h[h > 0.0] * 2.0)) + mean(h @ shared)
    }

    /// A buffer that is read two layers before its next value is known, and running statistics.
    fn remembering(x: f32[rows, WIDTH]) -> f32[] {
        buffer average: f32[WIDTH] = init::zeros();
        let h = tower(x - average, 2, Vec::new());
        average = mean(h, axis = 0);
        mean(square(nn::batch_norm(block(h) as "last") as "norm"))
    }

    fn unchanged(x: f32[rows, WIDTH]) -> f32[rows, WIDTH] {
        x
    }

    fn weighted_sum(x: f16[4]) -> f16[] {
        var w: f16[4] = init::zeros();
        sum(x * w)
    }
}

/// The marks of the choices whose targets span a block.
fn marks_of(block: usize, choices: &[Choice]) -> String {
    let spans = |choice: &&Choice| {
        let number = |end: &str| end.split("block.").nth(1)?.split('.').next()?.parse::<usize>().ok();
        let (first, last) = choice.target.split_once(" to ").unwrap_or((&choice.target, &choice.target));
        number(first).is_some_and(|first| first <= block) && number(last).is_none_or(|last| block <= last)
    };
    choices.iter().filter(spans).map(|choice| &*choice.code).collect()
}

/// Runs `body` under marks as `auto_fit` prints them.
fn marked(code: &str, body: &dyn Fn() -> Tensor) -> Tensor {
    let Some((mark, rest)) = code.trim().strip_prefix("#[").and_then(|it| it.split_once(']')) else { return body() };
    let inner = || marked(rest, body);
    match mark.trim_end_matches(')').split_once('(').unwrap_or((mark, "")) {
        ("ipu", chip) => popart::on_ipu(chip.parse::<usize>().unwrap(), inner),
        ("memory_proportion", share) => popart::memory_proportion(share.parse::<f64>().unwrap(), inner),
        ("recompute", _) => popart::recompute(inner),
        ("remote", _) => popart::remote(inner),
        _ => panic!("{mark} is no mark"),
    }
}

/// Chips of 2.5 MB. A block's weights take 0.5 MB.
fn chips(count: usize) -> Device {
    Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(4).with_ipus(count))
}

fn fitting(options: &SessionOptions) -> SessionOptions {
    let mut options = options.clone();
    options.auto_fit = true;
    options
}

fn pipelined() -> SessionOptions {
    let mut options = SessionOptions::default();
    (options.enable_pipelining, options.training.accumulation_factor) = (true, 8);
    options
}

fn batch(leading: &[usize]) -> ArrayD<f32> {
    let mut random = fastrand::Rng::with_seed(1);
    ArrayD::from_shape_simple_fn([leading, &[WIDTH]].concat(), || random.f32() - 0.5)
}

fn shapes(rows: usize) -> popart::InputShapeInfo {
    popart::InputShapeInfo::new().with("x", TensorInfo::new(DataType::F32, [rows, WIDTH]))
}

fn serving(model: Model, rows: usize, device: &Device, options: SessionOptions) -> Result<InferenceSession> {
    InferenceSession::builder(model, device).input_shape_info(shapes(rows)).options(options).build()
}

fn training(model: Model, rows: usize, device: &Device, options: SessionOptions) -> Result<TrainingSession> {
    TrainingSession::builder(model, Adam::new(1e-3), device).input_shape_info(shapes(rows)).options(options).build()
}

fn chosen(profile: &Profile, code: &str) -> usize {
    profile.choices.iter().filter(|choice| choice.code.contains(code)).count()
}

fn assert_near(found: &ArrayD<f32>, expected: &ArrayD<f32>) {
    assert!(found.shape() == expected.shape() && (found - expected).iter().all(|error| error.abs() < 1e-4));
}

#[test]
fn graphcores_recipes_for_bert_fit() -> Result<()> {
    for bert in [bert::BASE, bert::LARGE] {
        bert.profile(bert::options_by_hand())?.check_memory()?;
    }
    Ok(())
}

#[test]
fn weights_go_to_more_chips_or_else_to_remote_memory() -> Result<()> {
    let (model, x, plain) = (tower::model(8, Vec::new()), batch(&[16]), SessionOptions::default());
    let expected: ArrayD<f32> = InferenceSession::new(model.clone(), &Device::cpu())?.call(&x)?;
    for (count, is_streamed) in [(1, true), (3, false)] {
        assert!(!serving(model.clone(), 16, &chips(count), plain.clone())?.profile()?.fits());
        let mut session = serving(model.clone(), 16, &chips(count), fitting(&plain))?;
        assert_near(&session.call(&x)?, &expected);
        let profile = session.profile()?;
        // Four blocks have room on a chip, and no more are streamed than must be.
        let streamed = (0..8).filter(|&block| marks_of(block, &profile.choices).contains("#[remote]"));
        assert_eq!(streamed.count(), if is_streamed { 4 } else { 0 }, "{profile}");
        assert_eq!(profile.cycles.remote > 0, is_streamed);
        assert_eq!(Profile::from_json(&profile.to_json())?, profile);
    }
    Ok(())
}

#[test]
fn a_model_that_fits_gets_no_slower() -> Result<()> {
    let (options, compiles) = counting_compiles();
    let profile = |options| serving(tower::model(2, Vec::new()), 16, &chips(2), options)?.profile();
    let (plain, fitted) = (profile(SessionOptions::default())?, profile(fitting(&options))?);
    assert!(fitted.cycles.total <= plain.cycles.total && fitted.cycles.inter_ipu == 0);
    assert_eq!((chosen(&fitted, "#[remote]"), compiles()), (0, 1));
    Ok(())
}

#[test]
fn choices_written_back_give_the_same_program() -> Result<()> {
    let device = Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(16).with_ipus(3));
    let profile =
        |choices: &[Choice], options| training(loss::model(16, choices.into()), 128, &device, options)?.profile();
    let fitted = profile(&[], fitting(&pipelined()))?;
    fitted.check_memory()?;
    let mut options = pipelined();
    options.training.remote_optimizer_state = chosen(&fitted, "options.training.remote_optimizer_state = true;") > 0;
    let written = profile(&fitted.choices, options)?;
    assert!(written.fits() && chosen(&fitted, "#[recompute]") > 0, "{fitted}");
    assert!((written.cycles.total as f64 / fitted.cycles.total as f64 - 1.0).abs() < 0.01, "{fitted}\n{written}");
    Ok(())
}

#[test]
fn fitted_training_gives_the_cpus_weights() -> Result<()> {
    let mut accumulating = pipelined();
    accumulating.enable_pipelining = false;
    let (model, x) = (loss::model(4, Vec::new()), batch(&[8, 16]));
    let weights = |device: &Device, options| -> Result<ArrayD<f32>> {
        let mut session = training(model.clone(), 16, device, options)?;
        (0..2).try_for_each(|_| session.run(StepIo::new().input("x", &x)).map(drop))?;
        session.evaluate(batch(&[16]))?;
        session.read_weights()?.array("block.1.down")
    };
    let expected = weights(&Device::cpu(), accumulating.clone())?;
    assert_fails(weights(&chips(3), accumulating.clone()), &["out of memory", "auto_fit"]);
    assert_near(&weights(&chips(3), fitting(&accumulating))?, &expected);
    assert_near(&weights(&chips(3), fitting(&pipelined()))?, &expected);
    assert_near(&weights(&Device::cpu(), fitting(&pipelined()))?, &expected);
    Ok(())
}

#[test]
fn any_model_can_be_fitted() -> Result<()> {
    let (x, plain) = (batch(&[16]), SessionOptions::default());
    let losses = |device: &Device, options| -> Result<Vec<f32>> {
        let mut session =
            TrainingSession::builder(irregular::model(), Adam::new(1e-3), device).options(options).build()?;
        (0..3).map(|_| session.step(&x)).collect()
    };
    let expected = losses(&Device::cpu(), plain.clone())?;
    for count in [1, 2, 64] {
        let found = losses(&chips(count), fitting(&plain))?;
        assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4), "{found:?} {expected:?}");
        assert_near(&serving(unchanged::model(), 16, &chips(count), fitting(&plain))?.call(&x)?, &x);
        let empty: ArrayD<f32> =
            serving(tower::model(2, Vec::new()), 0, &chips(count), fitting(&plain))?.call(batch(&[0]))?;
        assert_eq!(empty.shape(), [0, WIDTH]);
    }
    let mut options = fitting(&pipelined());
    (options.replicas, options.synthetic_data_mode) =
        (popart::Replicas::new(2), popart::SyntheticDataMode::RandomNormal);
    assert!(training(loss::model(4, Vec::new()), 16, &chips(3), options)?.profile()?.fits());
    let device = Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(16).with_ipus(8));
    assert!(training(remembering::model(), 16, &device, fitting(&pipelined()))?.profile()?.fits());
    let lone = training(loss::model(1, Vec::new()), 16, &chips(1), fitting(&pipelined()))?.profile();
    assert_fails(lone.map(drop), &["at least two IPUs", "auto_fit"]);
    Ok(())
}

#[test]
fn the_users_marks_and_options_are_kept() -> Result<()> {
    let profile = serving(pinned::model(), 16, &chips(4), fitting(&SessionOptions::default()))?.profile()?;
    let chips_of_last = profile.steps.iter().filter(|step| profile.ops[step.op].layer == "last").map(|step| step.ipu);
    assert!(profile.fits() && chips_of_last.collect::<std::collections::BTreeSet<_>>().into_iter().eq([1]));
    assert!(profile.choices.iter().all(|choice| !choice.target.contains("last")), "{profile}");

    let mut options = fitting(&SessionOptions::default());
    options.matmul_options.insert("availableMemoryProportion".into(), "0.6".into());
    options.training.recomputation = Recomputation::Off;
    let profile = training(loss::model(4, Vec::new()), 512, &chips(1), options)?.profile()?;
    assert_eq!([chosen(&profile, "recompute"), chosen(&profile, "memory_proportion")], [0, 0]);
    Ok(())
}

#[test]
fn what_cannot_fit_says_how_near_it_came() -> Result<()> {
    let profile =
        |rows| serving(tower::model(2, Vec::new()), rows, &chips(1), fitting(&SessionOptions::default()))?.profile();
    let fragments = ["nearest that auto_fit came", "% over", "more chips", "a smaller batch: about 1/", "f16"];
    let error = assert_fails(profile(2048)?.check_memory(), &fragments);
    let factor: usize = error.split("about 1/").nth(1).and_then(|it| it.split(' ').next()?.parse().ok()).unwrap();
    assert!(profile(2048 / factor)?.fits() && !profile(2048 / (factor - 1))?.fits(), "{error}");

    // Gradients stay on the chips, so here only more of those can help.
    let profile = |count| {
        training(loss::model(12, Vec::new()), 16, &chips(count), fitting(&SessionOptions::default()))?.profile()
    };
    let error = assert_fails(profile(1)?.check_memory(), &["more chips: about "]);
    let count = error.split("more chips: about ").nth(1).and_then(|it| it.split(' ').next()?.parse().ok()).unwrap();
    assert!(count <= 5 && profile(count)?.fits(), "{error}");
    Ok(())
}

#[test]
fn an_unmarked_head_stashes_nothing_of_the_block_before_it() -> Result<()> {
    let stashed = |head_is_marked| -> Result<usize> {
        let profile = training(headed::model(head_is_marked), 64, &chips(3), pipelined())?.profile()?;
        Ok(profile.steps.iter().filter(|step| step.ipu == 1 && profile.ops[step.op].name == "stash").count())
    };
    assert_eq!(stashed(false)?, stashed(true)?);
    Ok(())
}

#[test]
fn gradients_are_summed_in_the_accumulation_type() -> Result<()> {
    // 2,048 + 1 is 2,048 in f16.
    let gradients = [2048.0, 1.0, 1.0, 0.0].map(|it| Array1::from_elem(4, f16::from_f32(it)));
    for device in crate::common::devices() {
        for (data_type, total) in [(None, 2050.0), (Some(DataType::F16), 2048.0), (Some(DataType::F64), 2050.0)] {
            let mut options = SessionOptions::default();
            (options.training.accumulation_factor, options.training.accumulation_type) = (4, data_type);
            let mut session =
                TrainingSession::builder(weighted_sum::model(), Sgd::new(1.0), &device).options(options).build()?;
            gradients.iter().try_for_each(|x| session.step(x).map(drop))?;
            assert_eq!(
                session.read_weights()?.array::<f16, popart::ndarray::Ix1>("w")?[0].to_f32(),
                -total / 4.0,
                "{data_type:?}"
            );
        }
    }
    let mut options = SessionOptions::default();
    options.training.accumulation_type = Some(DataType::I32);
    let session = TrainingSession::builder(weighted_sum::model(), Lamb::new(1.0), &Device::cpu()).options(options);
    assert_fails(session.build().map(drop), &["accumulation_type is i32"]);
    Ok(())
}
