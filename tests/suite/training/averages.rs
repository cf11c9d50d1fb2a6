//! The moving average of the weights.

use popart::{LossScaling, SharedWeights};

use super::*;
use crate::common::{assert_fails, devices};

graph! {
    fn bowl(x: f32[n]) -> f32[] {
        var w: f32[n] = array![1f32, -2.];
        sum(w * w * x)
    }

    /// With a learning rate of 1, each weight falls by `x`.
    fn slope(x: f32[]) -> f32[] {
        var a: f32[] = init::zeros();
        var b: f16[] = init::zeros();
        var banned: f32[2] = array![0f32, f32::NEG_INFINITY];
        (a + (b as f32) + banned[0]) * x
    }
}

/// PyTorch's `AveragedModel` with `get_ema_multi_avg_fn(0.75)`, after each step of `Adam` at 0.1 on `bowl` of `[1, 2]`.
const PYTORCH: [[f32; 2]; 4] = [[0.9, -1.9], [0.8751031, -1.8750416], [0.8317239, -1.8314371], [0.7747777, -1.773954]];

fn averaged(training: &mut TrainingSession, name: &str) -> Result<Vec<f64>> {
    let data = training.averaged_weights()?[name].clone();
    Ok(match data.as_slice::<f16>() {
        Ok(halves) => halves.iter().map(|half| half.to_f64()).collect(),
        Err(_) => floats(&data).iter().map(|&float| float.into()).collect(),
    })
}

#[test]
fn the_average_is_pytorchs_and_leaves_training_alone() -> Result<()> {
    let x = array![1f32, 2.];
    for device in devices() {
        let mut training = TrainingSession::new(bowl::model(), Adam::new(0.1).moving_average(0.75), &device)?;
        let mut plain = TrainingSession::new(bowl::model(), Adam::new(0.1), &device)?;
        assert_eq!(training.evaluate_averaged(&x)?, 9.);
        for [a, b] in PYTORCH {
            assert_eq!(training.step(&x)?, plain.step(&x)?);
            assert_near(floats(&training.averaged_weights()?["w"]), &[a, b], 1e-6);
            assert_near(&[training.evaluate_averaged(&x)?], &[a * a + 2. * b * b], 1e-6);
            assert_fails(training.evaluate_averaged(array![1i32]), &["input 'x'"]);
            assert_eq!(training.evaluate(&x)?, plain.evaluate(&x)?);
        }
        assert_fails(plain.averaged_weights(), &["`moving_average`"]);
    }
    let too_slow = Sgd::new(1).moving_average(1);
    assert_fails(TrainingSession::new(bowl::model(), too_slow, &Device::cpu()), &["average_decay is 1", "below 1"]);
    Ok(())
}

#[test]
fn it_follows_updates_and_not_batches() -> Result<()> {
    let optimizer = Sgd::new(1).with("b", "average_decay", 0.75).moving_average(0.5);
    let mut training = session(slope::model(), optimizer, &Device::cpu(), |options| {
        options.training.accumulation_factor = 2;
        options.training.loss_scaling = LossScaling::Fixed(2.);
    })?;
    // The first and the third update are skipped, and the others take the weights to -2 and -6.
    for x in [f32::NAN, 1., 1., 3., 1., f32::INFINITY, 4., 4.] {
        training.step(x)?;
    }
    assert_eq!((averaged(&mut training, "a")?, averaged(&mut training, "b")?), (vec![-4.], vec![-3.]));
    assert_eq!(averaged(&mut training, "banned")?, [-4., f64::NEG_INFINITY]);
    training.set_hyperparameter("average_decay", 0)?;
    (0..2).try_for_each(|_| training.step(1f32).map(drop))?;
    assert_eq!(averaged(&mut training, "a")?, [-7.]);
    Ok(())
}

#[test]
fn a_checkpoint_has_it_and_a_weight_that_thaws_starts_its_own() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, optimizer) = (folder.path().join("checkpoint"), || Sgd::new(1).moving_average(0.5));
    let mut first = TrainingSession::new(slope::model(), optimizer().freeze("b"), &Device::cpu())?;
    (0..2).try_for_each(|_| first.step(2f32).map(drop))?;
    first.save_checkpoint(&path)?;
    let mut resumed = TrainingSession::new(slope::model(), optimizer(), &Device::cpu())?;
    resumed.load_checkpoint(&path)?;
    assert_eq!((averaged(&mut resumed, "a")?, resumed.evaluate_averaged(1f32)?), (vec![-3.], -6.));
    resumed.step(2f32)?;
    assert_eq!((averaged(&mut resumed, "a")?, averaged(&mut resumed, "b")?), (vec![-4.5], vec![-2.]));
    Ok(())
}

#[test]
fn sessions_that_share_the_weights_never_see_it() -> Result<()> {
    let (weights, cpu) = (SharedWeights::new(), Device::cpu());
    let optimizer = Sgd::new(1).moving_average(0.5);
    let mut training = TrainingSession::builder(slope::model(), optimizer, &cpu).share_weights(&weights).build()?;
    let mut serving = InferenceSession::builder(slope::model(), &cpu).share_weights(&weights).build()?;
    (0..2).try_for_each(|_| training.step(2f32).map(drop))?;
    assert_eq!((training.evaluate_averaged(1f32)?, serving.call::<f32>(1f32)?), (-9., -12.));
    Ok(())
}
