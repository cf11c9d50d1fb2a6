//! What a step does, whatever the optimiser.

use popart::{AnchorReturnType, DataFlow, GradientReduction, StepIo};

use super::*;
use crate::common::{assert_fails, devices};

graph! {
    fn line(x: f32[batch], y: f32[batch]) -> (f32[], f32[]) {
        var slope: f32[] = arr0(2f32);
        var unused: f32[2] = init::ones();
        let _ = unused;
        let error = (x * slope - y).named("error");
        (mean(error * error), max(abs(error)).named("worst"))
    }
}

#[test]
fn a_classifier_learns_from_batches_of_changing_size() -> Result<()> {
    for device in devices() {
        let mut training = TrainingSession::new(loss::model(), Adam::new(0.05), &device)?;
        let test = batch(100, 1000);
        let before = training.evaluate((&test.0, &test.1))?;
        for step in 0..60 {
            training.step(batch(16 + step % 2, step as u64))?;
        }
        assert_eq!(training.step_count(), 60);
        assert!(training.evaluate((&test.0, &test.1))? < before / 3.);

        let mut session = InferenceSession::new(classify::model(), &device)?;
        session.write_weights(&training.read_weights()?)?;
        let scores: Array2<f32> = session.call(&test.0)?;
        let is_right = |row: &usize| scores.row(*row).iter().all(|&it| it <= scores[[*row, test.1[*row] as usize]]);
        assert!((0..100).filter(is_right).count() > 85);
    }
    Ok(())
}

#[test]
fn a_step_gives_the_loss_before_its_update_and_leaves_unreached_weights() -> Result<()> {
    for device in devices() {
        let mut training = TrainingSession::new(line::model(), Sgd::new(0.125).weight_decay(0.5), &device)?;
        let data = (array![1f32, 2.], array![1f32, 2.]);
        assert_eq!(training.evaluate(data.clone())?, 2.5);
        assert_eq!(training.step(data)?, 2.5);
        assert_eq!(training.metric::<f32>("worst")?, 2.);
        assert_fails(training.metric::<f32>("wurst"), &["did you mean 'worst'"]);
        let weights = training.read_weights()?;
        assert_eq!(floats(&weights["slope"]), [2. - 0.125 * (5. + 1.)]);
        assert_eq!(floats(&weights["unused"]), [1., 1.]);
    }
    Ok(())
}

#[test]
fn gradients_of_weights_inputs_and_named_tensors_can_be_anchored() -> Result<()> {
    let names = ["Gradient___slope", "Gradient___y", "Gradient___error", "Gradient___unused"];
    let flow = names.iter().fold(DataFlow::new(1), |flow, name| flow.anchor(name, AnchorReturnType::All));
    for device in devices() {
        let mut training =
            TrainingSession::builder(line::model(), Sgd::new(0.1), &device).data_flow(flow.clone()).build()?;
        let x = array![1f32, 2.];
        let anchors = training.run(StepIo::new().input("x", &x).input("y", &x))?;
        let expected: [&[f32]; 4] = [&[5.], &[-1., -2.], &[1., 2.], &[0., 0.]];
        assert_eq!(names.map(|name| floats(&anchors[name])), expected);
    }
    Ok(())
}

#[test]
fn a_failed_step_changes_nothing_and_says_so() -> Result<()> {
    for device in devices() {
        let [mut disturbed, mut calm] =
            [(); 2].map(|()| TrainingSession::new(loss::model(), Adam::new(0.1), &device).unwrap());
        for step in 0..3 {
            let (x, labels) = batch(4, step);
            assert_fails(disturbed.step((&x, array![0, 1, 3, 2])), &["cross_entropy", "weights are unchanged"]);
            assert_fails(disturbed.step((x.t().to_owned(), array![0f32])), &["'labels'", "i32[batch]", "f32[1]"]);
            assert_eq!(disturbed.step((&x, &labels))?, calm.step((&x, &labels))?);
        }
        assert_eq!(disturbed.read_weights()?, calm.read_weights()?);
    }
    let mut training = TrainingSession::new(classify::model(), Sgd::new(0.1), &Device::cpu())?;
    assert_fails(training.step(batch(2, 0).0), &["loss", "scalar", "f32[2, 3]"]);
    Ok(())
}

/// The look-up that fails is needed only by a metric, and comes after every gradient could have been applied.
#[test]
fn a_step_that_fails_late_changes_no_weight_buffer_or_optimizer_state() -> Result<()> {
    graph! {
        fn fragile(x: f32[batch, 4], labels: i32[batch], row: i32[n]) -> (f32[], f32[]) {
            buffer seen: f32[] = init::zeros();
            seen += sum(x);
            (loss(x, labels), sum(embedding(x, row)))
        }
    }
    let settings: [fn(&mut SessionOptions); 5] = [
        |_| (),
        |it| it.training.accumulation_factor = 2,
        |it| it.training.mixed_precision = Some(DataType::F16),
        |it| it.training.remote_optimizer_state = true,
        |it| (it.replicas, it.training.shard_optimizer_state) = (Replicas::new(2), true),
    ];
    let folder = tempfile::tempdir()?;
    let everything = |training: &mut TrainingSession| {
        let path = folder.path().join("checkpoint");
        training.save_checkpoint(&path).and_then(|()| Ok(std::fs::read(path)?))
    };
    let (x, labels) = batch(4, 0);
    for configure in settings {
        let mut training = session(fragile::model(), Adam::new(0.1), &Device::cpu(), configure)?;
        (0..3).try_for_each(|_| training.step((&x, &labels, array![0, 1])).map(drop))?;
        let before = everything(&mut training)?;
        assert_fails(training.step((&x, &labels, array![0, 9])), &["embedding", "weights are unchanged"]);
        training.canceller().cancel();
        assert_fails(training.step((&x, &labels, array![0, 1])), &["cancelled", "weights are unchanged"]);
        assert!(everything(&mut training)? == before);
    }
    Ok(())
}

#[test]
fn a_run_that_fails_after_an_update_says_that_the_weights_are_new() -> Result<()> {
    let [mut disturbed, mut calm] =
        [(); 2].map(|()| TrainingSession::new(loss::model(), Adam::new(0.1), &Device::cpu()).unwrap());
    let (x, labels) = batch(4, 0);
    let io = StepIo::new().input("x", &x).input("labels", &labels);
    assert_fails(
        disturbed.run(io.output_with("output_0", |_| Err(popart::Error::new("no room")))),
        &["no room", "all new"],
    );
    calm.step((&x, &labels))?;
    assert_eq!(disturbed.read_weights()?, calm.read_weights()?);
    Ok(())
}

#[test]
fn a_run_that_fails_between_updates_drops_the_gradients_since_the_last() -> Result<()> {
    let (x, labels) = batch(12, 0);
    let (x, labels) = (x.into_shape_with_order((3, 2, 2, 4))?, labels.into_shape_with_order((3, 2, 2))?);
    let mut wrong = labels.clone();
    wrong[[2, 1, 0]] = 3;
    let [mut disturbed, mut calm] = [(); 2].map(|()| {
        let configure =
            |it: &mut SessionOptions| (it.training.accumulation_factor, it.replicas) = (3, Replicas::new(2));
        session(loss::model(), Sgd::new(0.1), &Device::cpu(), configure).unwrap()
    });
    for _ in 0..2 {
        let failed = disturbed.run(StepIo::new().input("x", &x).input("labels", &wrong));
        assert_fails(failed, &["weights are unchanged", "gradients since the last update are dropped"]);
        assert_eq!(disturbed.read_weights()?, calm.read_weights()?);
        for training in [&mut disturbed, &mut calm] {
            training.run(StepIo::new().input("x", &x).input("labels", &labels))?;
        }
        assert_eq!(disturbed.read_weights()?, calm.read_weights()?);
    }
    Ok(())
}

#[test]
fn mistakes_come_with_their_cause() -> Result<()> {
    graph! {
        fn split_unevenly(x: f32[batch, 4], heads: usize) -> f32[] {
            sum(reshape(dense(x, 8), [batch, heads, 8 / heads]))
        }
    }
    let device = Device::cpu();
    let weights = |model: Model| TrainingSession::new(model, Sgd::new(0.1), &device)?.read_weights();
    assert_fails(weights(split_unevenly::model(3)), &["steps.rs", "reshape", "made up"]);
    assert_fails(weights(dense::model(3)), &["depend on the inputs", "InputShapeInfo"]);

    for (pattern, meant) in [("hidden", "'hidden.*'?"), ("b", "'*.b'?"), ("scores.v", "'scores.")] {
        let mut training = TrainingSession::new(loss::model(), Sgd::new(0.1).freeze(pattern), &device)?;
        assert_fails(training.step(batch(2, 0)), &["matches no weight; did you mean", meant]);
    }

    let mut training = session(loss::model(), Sgd::new(0.1).clip_norm(1), &device, |options| {
        options.training.accumulation_factor = 2;
    })?;
    training.step(batch(2, 0))?;
    assert_fails(training.metric::<f32>("gradient_norm"), &["if it updates the weights"]);
    Ok(())
}

#[test]
fn accumulated_batches_follow_one_large_batch() -> Result<()> {
    for device in devices() {
        let optimizer = |rate: f64| Sgd::new(rate).momentum(0.9);
        let mut whole = TrainingSession::new(loss::model(), optimizer(0.3), &device)?;
        let mut stepped = session(loss::model(), optimizer(0.3), &device, |it| it.training.accumulation_factor = 3)?;
        let mut summed = session(loss::model(), optimizer(0.1), &device, |it| {
            (it.training.accumulation_factor, it.training.gradient_reduction) = (3, GradientReduction::Sum);
        })?;
        for step in 0..4 {
            let (x, labels) = batch(12, step);
            whole.step((&x, &labels))?;
            let (x, labels) = (x.into_shape_with_order((3, 4, 4))?, labels.into_shape_with_order((3, 4))?);
            for part in x.outer_iter().zip(labels.outer_iter()) {
                assert_eq!(stepped.step_count(), step);
                stepped.step(part)?;
            }
            let losses = summed.run(StepIo::new().input("x", &x).input("labels", &labels))?;
            assert_eq!(losses.iter().next().unwrap().1.shape(), [3]);
        }
        assert_weights_near(&stepped.read_weights()?, &whole.read_weights()?, 1e-5);
        assert_weights_near(&summed.read_weights()?, &whole.read_weights()?, 1e-5);
    }
    let mut options = SessionOptions::default();
    options.training.accumulation_factor = 2;
    let inference = InferenceSession::builder(classify::model(), &Device::cpu()).options(options).build();
    assert_fails(inference, &["only available when training"]);
    Ok(())
}
