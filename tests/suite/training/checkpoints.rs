//! Stopping and resuming.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use popart::{LossScaling, WeightFile};
use tempfile::tempdir;

use super::*;
use crate::common::{assert_fails, devices};

graph! {
    /// It has weights, buffers and random state.
    fn noisy(x: f32[batch, 4], labels: i32[batch]) -> f32[] {
        buffer centre: f32[8] = init::zeros();
        buffer spread: f32[8] = init::ones();
        let hidden = batch_norm(dense(x, 8) as "hidden", centre, spread, None, None);
        cross_entropy(dense(dropout(relu(hidden), 0.25), 3) as "scores", labels)
    }

    /// With a learning rate of 1, both weights count the steps.
    fn counter(size: usize) -> f32[] {
        var first: f32[size] = init::zeros();
        var second: f32[size] = init::zeros();
        -sum(first + second)
    }
}

fn demanding(device: &Device, seed: u64) -> Result<TrainingSession> {
    let optimizer = AdamW::new(0.05).with("*.b", "weight_decay", 0).clip_norm(1).schedule(Schedule::cosine(5, 0.1));
    session(noisy::model(), optimizer.moving_average(0.75), device, |options| {
        options.seed = seed;
        options.training.accumulation_factor = 2;
        options.training.mixed_precision = Some(DataType::F16);
        options.training.loss_scaling = LossScaling::Dynamic { initial: 1024., growth_interval: 2 };
        options.engine_options.insert("prng.enableStochasticRounding".into(), "true".into());
    })
}

fn losses(training: &mut TrainingSession, steps: std::ops::Range<u64>) -> Result<Vec<f32>> {
    steps.map(|step| training.step(batch(6, step))).collect()
}

#[test]
fn resuming_gives_the_same_bits_as_not_stopping() -> Result<()> {
    let folder = tempdir()?;
    let path = |name: u64| folder.path().join(format!("{name}.safetensors"));
    for device in devices() {
        let (mut steady, mut expected) = (demanding(&device, 1)?, Vec::new());
        steady.set_hyperparameter("beta1", 0.5)?;
        for step in 0..8 {
            steady.save_checkpoint(path(step))?;
            expected.extend(losses(&mut steady, step..step + 1)?);
        }
        steady.save_checkpoint(path(8))?;
        // At first the session is new. Later it has gone further than the checkpoint.
        let mut resumed = demanding(&device, 2)?;
        for stop in [3, 0, 4] {
            resumed.load_checkpoint(path(stop))?;
            assert_eq!((resumed.step_count(), resumed.hyperparameter("beta1")?), (stop / 2, 0.5));
            assert_eq!(losses(&mut resumed, stop..8)?, expected[stop as usize..]);
            resumed.save_checkpoint(path(9))?;
            assert!(fs::read(path(9))? == fs::read(path(8))?);
        }
    }
    Ok(())
}

#[test]
fn a_checkpoint_that_does_not_suit_changes_nothing() -> Result<()> {
    let (folder, device) = (tempdir()?, Device::cpu());
    let path = folder.path().join("run.safetensors");
    let mut saved = TrainingSession::new(loss::model(), Sgd::new(0.1).momentum(0.9), &device)?;
    losses(&mut saved, 0..2)?;
    saved.save_checkpoint(&path)?;
    assert_eq!(WeightFile::new(&path).read()?, saved.read_weights()?);

    let refuses = |model, optimizer: popart::Configured, fragments: &[&str]| {
        let mut training = TrainingSession::new(model, optimizer, &device)?;
        let before = training.read_weights()?;
        assert_fails(training.load_checkpoint(&path), fragments);
        assert_eq!((training.read_weights()?, training.step_count()), (before, 0));
        Result::<()>::Ok(())
    };
    let same = || Sgd::new(0.1).momentum(0.9).configured();
    refuses(loss::model(), Adam::new(0.1).configured(), &["run.safetensors", "trained with Sgd, not Adam"])?;
    refuses(
        noisy::model(),
        Sgd::new(0.1).clip_norm(1),
        &["'centre' is missing", "momentum' is unexpected", "clip_norm' is missing"],
    )?;

    let (mut bytes, version) = (fs::read(&path)?, br#"version\":1"#);
    let at = bytes.windows(version.len()).position(|window| window == version).unwrap();
    bytes[at + version.len() - 1] = b'3';
    fs::write(&path, bytes)?;
    refuses(loss::model(), same(), &["version 3", "reads up to version 2"])?;
    saved.save_weights(&path)?;
    refuses(loss::model(), same(), &["is no checkpoint"])
}

#[test]
fn frozen_weights_have_no_state() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("run.safetensors");
    let mut training = TrainingSession::new(loss::model(), Adam::new(0.1).freeze("hidden.*"), &Device::cpu())?;
    losses(&mut training, 0..1)?;
    training.save_checkpoint(&path)?;
    let text = String::from_utf8_lossy(&fs::read(path)?).into_owned();
    assert!(text.contains("popart.mean/scores.w") && !text.contains("/hidden"));
    Ok(())
}

/// Two steps of `Sgd::new(1).momentum(0.5)` made it: velocities of 1 and 1.5, and the next is 1.75.
#[test]
fn the_stored_checkpoint_resumes() -> Result<()> {
    let mut training = TrainingSession::new(counter::model(2), Sgd::new(0).momentum(0), &Device::cpu())?;
    training
        .load_checkpoint(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/formats/checkpoint-v1.safetensors"))?;
    assert_eq!(training.step(())?, -10.);
    assert_eq!((floats(&training.read_weights()?["first"]), training.step_count()), (&[4.25; 2][..], 3));
    assert_eq!(training.batch_count(), 3);
    Ok(())
}

/// Holds the path of the checkpoint that [`keeps_saving`] works on.
const PATH_VARIABLE: &str = "POPART_TEST_CHECKPOINT";

fn counting() -> Result<TrainingSession> {
    TrainingSession::new(counter::model(20_000), Sgd::new(1), &Device::cpu().with_threads(1))
}

#[test]
#[ignore = "other tests run it as a process of its own"]
fn keeps_saving() -> Result<()> {
    let Some(path) = env::var_os(PATH_VARIABLE) else { return Ok(()) };
    let mut training = counting()?;
    training.load_checkpoint(&path)?;
    training.step(())?;
    eprintln!("ready");
    for _ in 0..1000 {
        training.save_checkpoint(&path)?;
        training.step(())?;
    }
    Ok(())
}

const SAVER: [&str; 4] = ["--exact", "training::checkpoints::keeps_saving", "--ignored", "--nocapture"];

/// The step count of a checkpoint, with which all its weights must agree.
fn whole_count(training: &mut TrainingSession, path: &Path) -> Result<u64> {
    training.load_checkpoint(path)?;
    let count = training.step_count();
    assert!(training.read_weights()?.iter().flat_map(|(_, data)| floats(data)).all(|&x| x == count as f32));
    Ok(count)
}

#[test]
fn two_hundred_kills_during_saving_never_cost_a_checkpoint() -> Result<()> {
    let (folder, mut training, mut random) = (tempdir()?, counting()?, fastrand::Rng::with_seed(0));
    let (path, mut count, mut interrupted) = (folder.path().join("run.safetensors"), 0, 0);
    training.save_checkpoint(&path)?;
    for _ in 0..200 {
        let mut command = Command::new(env::current_exe()?);
        let mut saver =
            command.args(SAVER).env(PATH_VARIABLE, &path).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let first_line = BufReader::new(saver.stderr.take().unwrap()).lines().next();
        thread::sleep(Duration::from_micros(random.u64(..5000)));
        saver.kill()?;
        saver.wait()?;
        assert_eq!(first_line.unwrap()?, "ready");
        interrupted += usize::from(fs::read_dir(&folder)?.count() > 1);
        let now = whole_count(&mut training, &path)?;
        assert!(now >= count);
        count = now;
    }
    assert!(interrupted > 0, "no kill came in the middle of a write");
    training.save_checkpoint(&path)?;
    assert_eq!(fs::read_dir(&folder)?.count(), 1, "what the killed writers left is removed");
    Ok(())
}

/// A limit on the size of files makes a write fail part of the way, as a full disk does.
#[cfg(unix)]
#[test]
fn a_write_that_runs_out_of_room_leaves_the_last_checkpoint() -> Result<()> {
    let (folder, mut training) = (tempdir()?, counting()?);
    let path = folder.path().join("run.safetensors");
    training.save_checkpoint(&path)?;
    let mut command = Command::new("sh");
    command.args(["-c", r#"trap '' XFSZ; ulimit -f 64; exec "$0" "$@""#]).arg(env::current_exe()?).args(SAVER);
    let said = String::from_utf8(command.env(PATH_VARIABLE, &path).output()?.stderr).unwrap();
    assert!(said.contains("run.safetensors: File too large"), "{said}");
    assert_eq!((whole_count(&mut training, &path)?, fs::read_dir(&folder)?.count()), (0, 1));
    Ok(())
}

graph! {
    fn weighted(x: f32[2]) -> f32[] {
        var w: f32[2] = init::zeros();
        sum(x * w)
    }
}

#[test]
fn accumulated_gradients_resume_in_another_type() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("checkpoint");
    let new = |data_type| {
        session(weighted::model(), Sgd::new(1.0), &Device::cpu(), |options| {
            (options.training.accumulation_factor, options.training.accumulation_type) = (2, data_type);
        })
    };
    for (from, to) in [(None, Some(DataType::F16)), (Some(DataType::BF16), None)] {
        let (mut first, mut resumed) = (new(from)?, new(to)?);
        first.step(array![1_f32, 2.])?;
        first.save_checkpoint(&path)?;
        // The second time, the session has its variables already.
        for _ in 0..2 {
            resumed.load_checkpoint(&path)?;
            resumed.step(array![3_f32, 4.])?;
            assert_eq!(resumed.read_weights()?["w"], array![-2_f32, -3.].into());
        }
    }
    let mut large = new(None)?;
    large.step(array![1_f32, 70_000.])?;
    large.save_checkpoint(&path)?;
    assert_fails(
        new(Some(DataType::F16))?.load_checkpoint(&path),
        &["accumulated/w' holds 70000", "too large for f16"],
    );
    Ok(())
}
