//! Values that aren't finite, and what they must not spoil.

use std::fs;

use popart::ndarray::arr0;
use popart::{Configured, LossScaling};

use super::*;
use crate::common::{assert_fails, devices};

graph! {
    fn normalized(x: f32[batch, 4], labels: i32[batch]) -> f32[] {
        buffer centre: f32[8] = init::zeros();
        state carried: f32[] = init::zeros();
        let hidden = dropout(dense(x, 8) as "hidden", 0.1) + carried;
        centre = centre * 0.9 + mean(hidden, axis = 0) * 0.1;
        carried = ops::detach(mean(hidden));
        cross_entropy(dense(hidden, 3) as "scores", labels)
    }

    fn banned(x: f32[3], dtype: DataType) -> f32[] {
        var bias: dtype[3] = init::zeros();
        -log_softmax(x + bias as f32)[0]
    }

    fn rooted(x: f32[2]) -> f32[] {
        var w: f32[2] = init::zeros();
        sum(sqrt(w * x))
    }

    fn weightless(x: f32[2]) -> f32[] {
        sum(x)
    }

    fn angles(y: f32[n], x: f32[n]) -> (f32[n], f32[n]) {
        grad(ops::atan2(y, x), (y, x))
    }

    fn two_steps(lengths: i32[1]) -> f32[1, 1] {
        let gates = ops::ones([4, 1]);
        ops::lstm(ops::ones([2, 1, 1]), gates, gates, None, None, None, lengths).1
    }

    fn labelled(logits: f32[n, 2], labels: i64[n]) -> f32[] {
        cross_entropy(logits, labels)
    }
}

fn spoilt(value: f32) -> (Array2<f32>, Array1<i32>) {
    let (mut x, labels) = batch(4, 9);
    x[[1, 2]] = value;
    (x, labels)
}

#[test]
fn a_step_whose_loss_is_not_finite_fails_and_changes_nothing() -> Result<()> {
    for (device, factor, replicas) in devices().iter().flat_map(|it| [(it, 1, 1), (it, 2, 1), (it, 1, 2)]) {
        let [unbroken, broken] = [false, true].map(|has_nan| {
            let mut training = session(normalized::model(), Adam::new(0.1), device, |options| {
                (options.training.accumulation_factor, options.replicas) = (factor, Replicas::new(replicas));
            })?;
            for seed in 0..4 {
                if has_nan {
                    assert_fails(training.step(spoilt(f32::NAN)), &["loss is NaN", "unchanged", file!()]);
                }
                training.step(batch(4, seed))?;
            }
            Ok::<_, popart::Error>((training.read_weights()?, training.batch_count()))
        });
        assert_eq!(unbroken?, broken?);
    }
    Ok(())
}

#[test]
fn a_gradient_that_clipping_finds_infinite_is_an_error_too() -> Result<()> {
    let mut training = TrainingSession::new(rooted::model(), Sgd::new(0.1).clip_norm(1.0), &Device::cpu())?;
    assert_fails(training.step(array![1f32, 1.]), &["gradients' norm", "unchanged"]);
    assert_eq!(floats(&training.read_weights()?["w"]), [0., 0.]);
    Ok(())
}

#[test]
fn an_overflow_under_loss_scaling_spoils_no_statistic() -> Result<()> {
    for (device, factor) in devices().iter().flat_map(|it| [(it, 1), (it, 2)]) {
        let mut training = session(normalized::model(), Sgd::new(0.1), device, |options| {
            options.training.accumulation_factor = factor;
            (options.training.mixed_precision, options.training.loss_scaling) =
                (Some(DataType::F16), LossScaling::Fixed(8.));
        })?;
        let before = training.read_weights()?;
        (0..factor).try_for_each(|_| training.step(spoilt(1e6)).map(drop))?;
        assert_eq!(
            (training.read_weights()?, training.step_count(), training.batch_count()),
            (before, 0, factor as u64)
        );
        assert!(training.step(batch(4, 0))?.is_finite());
    }
    Ok(())
}

#[test]
fn an_infinite_weight_stays_so_and_the_others_train() -> Result<()> {
    let optimizers: [Configured; 9] = [
        Sgd::new(0.1).configured(),
        Sgd::new(0.1).momentum(0.9).weight_decay(0.1).configured(),
        Adam::new(0.1).configured(),
        AdamW::new(0.1).configured(),
        Adamax::new(0.1).configured(),
        Lamb::new(0.1).configured(),
        RmsProp::new(0.1).configured(),
        Adagrad::new(0.1).configured(),
        Adadelta::new(1.0).configured(),
    ];
    for (optimizer, is_half) in optimizers.iter().flat_map(|it| [(it, false), (it, true)]) {
        let first = array![0f32, 0., f32::NEG_INFINITY];
        let first: TensorData = if is_half { first.mapv(f16::from_f32).into() } else { first.into() };
        let mut training = TrainingSession::new(banned::model(first.data_type()), optimizer.clone(), &Device::cpu())?;
        training.write_weights(&Arrays::from_iter([("bias", first)]))?;
        let losses = [(); 3].map(|()| training.step(array![0f32, 0., 100.]).unwrap());
        assert!(losses[2] < losses[0] && losses[0] == 2f32.ln(), "{optimizer:?}: {losses:?}");
    }
    Ok(())
}

#[test]
fn weights_that_hold_nan_replace_no_file() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut training = TrainingSession::new(rooted::model(), Sgd::new(0.1), &Device::cpu())?;
    let save =
        |training: &mut TrainingSession, kind: usize, name: &str| match folder.path().join(format!("{name}{kind}")) {
            path if kind == 0 => training.save_checkpoint(path),
            path if kind == 1 => training.save_weights(path),
            path => training.export_onnx(path, &[TensorInfo::new(DataType::F32, [2])]),
        };
    let read = |kind| fs::read(folder.path().join(format!("good{kind}"))).unwrap();
    (0..3).try_for_each(|kind| save(&mut training, kind, "good"))?;
    let before = [0, 1, 2].map(read);
    training.write_weights(&Arrays::from_iter([("w", array![1f32, f32::NAN])]))?;
    for kind in 0..3 {
        assert_fails(save(&mut training, kind, "good"), &["'w' holds NaN"]);
        save(&mut training, kind, "new")?;
    }
    assert_eq!([0, 1, 2].map(read), before);
    Ok(())
}

#[test]
fn a_checkpoint_says_which_batch_comes_next() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("checkpoint");
    let new = || session(loss::model(), Adam::new(0.1), &Device::cpu(), |it| it.training.accumulation_factor = 3);
    let (mut unbroken, mut resumed) = (new()?, new()?);
    for number in 0..9 {
        unbroken.step(batch(4, number))?;
        if number == 4 {
            unbroken.save_checkpoint(&path)?;
        }
    }
    resumed.load_checkpoint(&path)?;
    assert_eq!((resumed.step_count(), resumed.batch_count()), (1, 5));
    (resumed.batch_count()..9).try_for_each(|number| resumed.step(batch(4, number)).map(drop))?;
    assert_eq!(resumed.read_weights()?, unbroken.read_weights()?);

    unbroken.step(spoilt(f32::NAN)).unwrap_err();
    unbroken.skip_batch();
    unbroken.save_checkpoint(&path)?;
    resumed.load_checkpoint(&path)?;
    assert_eq!((resumed.step_count(), resumed.batch_count()), (3, 10));
    Ok(())
}

#[test]
fn a_session_with_nothing_to_train_says_so() -> Result<()> {
    let step =
        |model, optimizer: Configured| TrainingSession::new(model, optimizer, &Device::cpu())?.step(array![1f32, 2.]);
    assert_fails(step(weightless::model(), Sgd::new(0.1).configured()), &["nothing to train", "no weights"]);
    assert_fails(step(rooted::model(), Sgd::new(0.1).freeze("*")), &["nothing to train", "frozen"]);
    Ok(())
}

#[test]
fn the_angle_of_any_point_has_a_finite_gradient() -> Result<()> {
    let points = array![0f32, 1e-30, 1e30];
    let (dy, dx): (Array1<f32>, Array1<f32>) =
        InferenceSession::new(angles::model(), &Device::cpu())?.call((&points, &points))?;
    assert_near(&(&dy * &points).to_vec(), &[0., 0.5, 0.5], 1e-6);
    assert_eq!((dy[0], dx), (0., -dy));
    Ok(())
}

#[test]
fn lstm_refuses_a_length_beyond_its_input() -> Result<()> {
    for device in devices() {
        let mut session = InferenceSession::new(two_steps::model(), &device)?;
        assert_fails(session.call::<f32>(array![3]), &["lengths", "beyond"]);
        assert!(session.call::<f32>(array![2])? > 0.);
    }
    Ok(())
}

#[test]
fn cross_entropy_ignores_minus_100() -> Result<()> {
    let mut session = InferenceSession::new(labelled::model(), &Device::cpu())?;
    assert_eq!(session.call::<Array0<f32>>((array![[0f32, 0.], [9., 0.]], array![1i64, -100]))?, arr0(2f32.ln()));
    assert_fails(session.call::<f32>((array![[0f32, 0.]], array![-1i64])), &["out of range"]);
    Ok(())
}
