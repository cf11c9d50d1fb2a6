//! Checkpoints that leave frozen weights out.

use std::fs;
use std::path::Path;

use popart::{Quantization, WeightFile};
use tempfile::tempdir;

use super::*;
use crate::common::{assert_fails, devices};

const WIDTH: usize = 256;

graph! {
    fn tuned(x: f32[batch, 4], labels: i32[batch]) -> f32[] {
        buffer centre: f32[WIDTH] = init::zeros();
        buffer spread: f32[WIDTH] = init::ones();
        let hidden = dense(tanh(dense(x, WIDTH) as "base.0"), WIDTH) as "base.1";
        cross_entropy(dense(dropout(batch_norm(hidden, centre, spread, None, None), 0.25), 3) as "head", labels)
    }

    fn product(x: f32[n]) -> f32[] {
        var base: f32[n] = init::zeros();
        var gain: f32[] = init::ones();
        sum(x * base) * gain
    }

    fn counting(x: f32[]) -> f32[] {
        var calls: f32[] = init::zeros();
        var base: f32[] = init::ones();
        var gain: f32[] = init::ones();
        calls += 1.0;
        x * base * gain * calls
    }
}

fn base(seed: u64) -> Result<Arrays> {
    session(tuned::model(), Sgd::new(0), &Device::cpu(), |options| options.seed = seed)?.read_weights()
}

fn tuning(device: &Device, quantization: Option<Quantization>) -> Result<TrainingSession> {
    let optimizer = Adam::new(0.05).freeze("base.*").moving_average(0.5);
    session(tuned::model(), optimizer, device, |options| options.quantization = quantization)
}

#[test]
fn a_small_checkpoint_resumes_with_the_same_bits() -> Result<()> {
    let folder = tempdir()?;
    let [small, one, other] = ["small", "one", "other"].map(|name| folder.path().join(name));
    let [cpu, ipu] = devices();
    for (device, quantization) in [(&cpu, None), (&ipu, None), (&cpu, Some(Quantization::int4()))] {
        let (mut steady, mut resumed) = (tuning(device, quantization)?, tuning(device, quantization)?);
        steady.write_weights(&base(1)?)?;
        (0..2).try_for_each(|step| steady.step(batch(16, step)).map(drop))?;
        steady.save_checkpoint_without_frozen(&small)?;
        assert!(WeightFile::new(&small).read()?.names().eq(["centre", "head.b", "head.w", "spread"]));
        assert!(fs::metadata(&small)?.len() < 20_000);

        resumed.write_weights(&base(1)?)?;
        resumed.load_checkpoint(&small)?;
        for step in 2..4 {
            assert_eq!(resumed.step(batch(16, step))?, steady.step(batch(16, step))?);
        }
        steady.save_checkpoint(&one)?;
        resumed.save_checkpoint(&other)?;
        assert!(fs::read(&one)? == fs::read(&other)?);
    }
    Ok(())
}

#[test]
fn other_frozen_weights_are_an_error_that_changes_nothing() -> Result<()> {
    let (folder, cpu) = (tempdir()?, Device::cpu());
    let path = folder.path().join("small");
    let mut first = tuning(&cpu, None)?;
    first.write_weights(&base(1)?)?;
    first.step(batch(4, 0))?;
    first.save_checkpoint_without_frozen(&path)?;

    let mut resumed = tuning(&cpu, None)?;
    assert_fails(
        resumed.load_checkpoint(&path),
        &["leaves out 4 frozen weights", "'base.0.w', 'base.1.w';", "first load"],
    );
    assert_eq!((resumed.read_weights()?, resumed.step_count()), (base(0)?, 0));

    let mut nearly = base(1)?;
    let mut matrix = nearly.array::<f32, ndarray::Ix2>("base.1.w")?;
    matrix[[200, 7]] = matrix[[200, 7]].next_up();
    nearly.insert("base.1.w", matrix);
    resumed.write_weights(&nearly)?;
    assert_fails(resumed.load_checkpoint(&path), &["other values: 'base.1.w';"]);

    let mut quantized = tuning(&cpu, Some(Quantization::int8()))?;
    quantized.write_weights(&base(1)?)?;
    assert_fails(quantized.load_checkpoint(&path), &["'base.1.w'"]);
    assert_fails(resumed.load_weights(&path), &["'base.0.w' is missing"]);
    Ok(())
}

#[test]
fn a_frozen_weight_that_the_model_assigns_is_kept() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("small");
    let new = || TrainingSession::new(counting::model(), Sgd::new(0).freeze("*").unfreeze("gain"), &Device::cpu());
    for expected in [1., 2.] {
        let mut training = new()?;
        if path.exists() {
            // Saving again before any step must lose nothing either.
            training.load_checkpoint(&path)?;
            training.save_checkpoint_without_frozen(&path)?;
            training = new()?;
            training.load_checkpoint(&path)?;
        }
        assert_eq!(training.step(1f32)?, expected);
        training.save_checkpoint_without_frozen(&path)?;
    }
    assert!(WeightFile::new(&path).read()?.names().eq(["calls", "gain"]));
    Ok(())
}

/// One step of `Sgd::new(0.125)` on `[1, 1, 1]` made it, over a `base` of `[1, 2, 3]`. So `gain` is 0.25.
#[test]
fn the_stored_checkpoint_resumes_even_before_the_shapes_are_known() -> Result<()> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/formats/checkpoint-v2.safetensors");
    let mut training = TrainingSession::new(product::model(), Sgd::new(0).freeze("base"), &Device::cpu())?;
    assert_fails(training.load_checkpoint(&path), &["'base'", "run once"]);
    training.write_weights(&Arrays::from_iter([("base", array![1f32, 2., 3.])]))?;
    training.load_checkpoint(&path)?;
    assert_eq!(training.step(array![1f32, 1., 1.])?, 1.5);
    assert_eq!((floats(&training.read_weights()?["gain"]), training.step_count()), (&[-0.5][..], 2));
    Ok(())
}

#[test]
fn what_an_earlier_stage_has_trained_outlasts_its_checkpoint() -> Result<()> {
    let (folder, cpu) = (tempdir()?, Device::cpu());
    let path = folder.path().join("checkpoint");
    let new = |optimizer: popart::Configured| {
        let mut training = TrainingSession::new(tuned::model(), optimizer, &cpu)?;
        training.write_weights(&base(1)?).map(|()| training)
    };
    let mut first = new(Sgd::new(0.1).freeze("base.0.*"))?;
    first.step(batch(4, 0))?;
    first.save_checkpoint(&path)?;

    let mut second = new(Sgd::new(0.1).freeze("base.*"))?;
    second.load_checkpoint(&path)?;
    second.save_checkpoint_without_frozen(&path)?;
    let stored = WeightFile::new(&path).read()?;
    assert!(stored.contains("base.1.w") && !stored.contains("base.0.w"));

    let mut resumed = new(Sgd::new(0.1).freeze("base.*"))?;
    resumed.load_checkpoint(&path)?;
    assert_eq!(resumed.read_weights()?, first.read_weights()?);
    Ok(())
}

#[test]
fn adapters_take_over_no_state_of_the_weights_that_they_freeze() -> Result<()> {
    let (folder, cpu) = (tempdir()?, Device::cpu());
    let [whole, small] = ["whole", "small"].map(|name| folder.path().join(name));
    let optimizer = || Adam::new(0.05).moving_average(0.5);
    let mut first = TrainingSession::new(tuned::model(), optimizer(), &cpu)?;
    (0..2).try_for_each(|step| first.step(batch(4, step)).map(drop))?;
    first.save_checkpoint(&whole)?;

    let adapted = popart::lora::Lora::new(1, ["head.w"]).adapt(tuned::model())?;
    let mut second = TrainingSession::new(adapted, optimizer(), &cpu)?;
    second.load_weights(&whole)?;
    second.load_checkpoint(&whole)?;
    second.step(batch(4, 2))?;
    assert_eq!(second.averaged_weights()?["head.w"], first.read_weights()?["head.w"]);
    second.save_checkpoint_without_frozen(&small)?;
    assert!(fs::metadata(&small)?.len() < 20_000);
    Ok(())
}

#[test]
fn what_a_sharing_session_trains_is_not_left_out() -> Result<()> {
    let folder = tempdir()?;
    let paths = ["head", "base"].map(|name| folder.path().join(name));
    let pair = || {
        let weights = popart::SharedWeights::new();
        ["head.*", "base.1.*"].map(|trained| {
            let optimizer = Sgd::new(0.1).freeze("*").unfreeze(trained);
            TrainingSession::builder(tuned::model(), optimizer, &Device::cpu()).share_weights(&weights).build().unwrap()
        })
    };
    let mut first = pair();
    first.iter_mut().try_for_each(|it| it.step(batch(4, 0)).map(drop))?;
    first.iter_mut().zip(&paths).try_for_each(|(it, path)| it.save_checkpoint_without_frozen(path))?;
    assert!(!WeightFile::new(&paths[0]).read()?.contains("base.0.w"));

    let mut resumed = pair();
    resumed.iter_mut().zip(&paths).try_for_each(|(it, path)| it.load_checkpoint(path))?;
    assert_eq!(resumed[0].read_weights()?, first[0].read_weights()?);
    Ok(())
}
