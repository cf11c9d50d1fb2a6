//! Reading gradients, their norm and the learning rate after a step.

use popart::LossScaling;

use super::*;
use crate::common::{assert_fails, devices};

graph! {
    /// Its gradients are the mean of the rows of `x` for `w`, and 12 for `b`.
    fn plane(x: f32[batch, 2]) -> f32[] {
        var w: f32[2] = array![2f32, -1.];
        var b: f32[] = init::zeros();
        mean(sum(x * w, axis = 1).named("scores")) + 12.0 * b
    }

    fn look_up(ids: i32[n]) -> f32[] {
        var table: f32[16, 1] = init::zeros();
        mean(embedding(table, ids))
    }
}

fn rows() -> Array2<f32> {
    array![[2., 8.], [4., 0.]]
}

#[test]
fn gradients_are_those_of_the_definition_however_the_update_is_made() -> Result<()> {
    let settings: [fn(&mut SessionOptions); 5] = [
        |_| {},
        |options| options.training.loss_scaling = LossScaling::DYNAMIC,
        |options| options.training.accumulation_factor = 2,
        |options| options.replicas = Replicas::new(2),
        |options| (options.training.accumulation_factor, options.training.loss_scaling) = (2, LossScaling::Fixed(8.)),
    ];
    for (device, configure) in devices().iter().flat_map(|device| settings.map(|it| (device, it))) {
        for optimizer in [Sgd::new(0.1).configured(), Adam::new(0.1).clip_norm(1)] {
            let mut plain = session(plane::model(), optimizer.clone(), device, configure)?;
            let mut training = session(plane::model(), optimizer.keep_gradients("*"), device, configure)?;
            for _ in 0..2 {
                for batch in rows().axis_chunks_iter(ndarray::Axis(0), 2 / plain.options().training.accumulation_factor)
                {
                    assert_eq!(training.step(batch)?, plain.step(batch)?);
                }
                assert_eq!(training.gradient::<Array1<f32>>("w")?, array![3., 4.]);
                assert_eq!((training.gradient::<f32>("b")?, training.metric::<f32>("gradient_norm")?), (12., 13.));
            }
            assert_eq!(training.read_weights()?, plain.read_weights()?);
        }
    }
    Ok(())
}

#[test]
fn inputs_and_named_tensors_have_gradients_in_every_batch() -> Result<()> {
    let optimizer = Sgd::new(0).keep_gradients("x").keep_gradients("scores").keep_gradients("w");
    let mut training = session(plane::model(), optimizer, &Device::cpu(), |options| {
        (options.training.accumulation_factor, options.training.loss_scaling) = (2, LossScaling::DYNAMIC);
    })?;
    training.step(rows())?;
    assert_eq!(training.gradient::<Array2<f32>>("x")?, array![[1., -0.5], [1., -0.5]]);
    assert_fails(training.gradient::<TensorData>("w"), &["only if that step has updated it"]);
    training.step(array![[1f32, 2.]])?;
    assert_eq!(training.gradient::<Array1<f32>>("scores")?, array![1.]);
    assert_eq!(training.gradient::<Array1<f32>>("w")?, array![2., 3.]);
    assert_fails(training.gradient::<f32>("b"), &[".keep_gradients(\"b\")"]);
    assert_fails(training.gradient::<f32>("w"), &["the gradient of 'w'"]);

    // A `run` of two batches gives what both have, and its anchors are each batch's own.
    let batches = array![[[1f32, 2.]], [[3., 4.]]];
    assert!(training.run(StepIo::new().input("x", &batches))?.names().eq(["output_0"]));
    let data_flow = DataFlow::new(1).anchor("Gradient___w", AnchorReturnType::All);
    let builder = TrainingSession::builder(plane::model(), Sgd::new(0).keep_gradients("w"), &Device::cpu());
    let mut anchored = builder.options(training.options().clone()).data_flow(data_flow).build()?;
    assert_eq!(floats(&anchored.run(StepIo::new().input("x", &batches))?["Gradient___w"]), [1., 2., 3., 4.]);
    Ok(())
}

#[test]
fn a_sparse_table_has_the_rows_of_every_replica() -> Result<()> {
    for replicas in [1, 2] {
        let optimizer = Adam::new(0.1).sparse("table").keep_gradients("table");
        let mut training =
            session(look_up::model(), optimizer, &Device::cpu(), |it| it.replicas = Replicas::new(replicas))?;
        training.step(array![1, 3, 3, 5])?;
        let mut expected = Array2::zeros((16, 1));
        (expected[[1, 0]], expected[[3, 0]], expected[[5, 0]]) = (0.25, 0.5, 0.25);
        assert_eq!(training.gradient::<Array2<f32>>("table")?, expected);
    }
    Ok(())
}

#[test]
fn the_norm_is_there_on_request_and_costs_the_others_nothing() -> Result<()> {
    let mut plain = TrainingSession::new(plane::model(), Sgd::new(1), &Device::cpu())?;
    plain.step(rows())?;
    assert_fails(plain.metric::<f32>("gradient_norm"), &["`keep_gradient_norm`"]);
    assert!(!plain.program()?.contains("Sqrt"));

    let mut training = TrainingSession::new(plane::model(), Sgd::new(1).keep_gradient_norm(), &Device::cpu())?;
    training.step(rows())?;
    assert_eq!(training.metric::<f32>("gradient_norm")?, 13.);
    assert!(training.program()?.contains("Sqrt"));
    assert_eq!(training.read_weights()?, plain.read_weights()?);
    Ok(())
}

#[test]
fn the_learning_rates_are_those_that_moved_the_weights() -> Result<()> {
    let optimizer = Sgd::new(1).with("b", "learning_rate", 0.5).schedule(Schedule::linear(4, 0.));
    let mut training = session(plane::model(), optimizer, &Device::cpu(), |options| {
        (options.training.accumulation_factor, options.training.loss_scaling) = (2, LossScaling::Fixed(1.));
    })?;
    assert_fails(training.metric::<f32>("learning_rate"), &["until a step"]);
    let weights = |it: &mut TrainingSession| it.read_weights().map(|all| [floats(&all["w"])[0], floats(&all["b"])[0]]);
    let rates =
        |it: &TrainingSession| ["learning_rate", "learning_rate[b]"].map(|name| it.metric::<f32>(name).unwrap());
    for (expected, next) in [([1., 0.5], 1.), ([0.75, 0.375], 4.), ([2., 0.25], 1.)] {
        // An update that is skipped doesn't move the schedule on.
        (0..2).try_for_each(|_| training.step(array![[f32::NAN, 0.]]).map(drop))?;
        let before = weights(&mut training)?;
        training.step(rows())?;
        assert_eq!(rates(&training), expected);
        training.step(rows())?;
        training.set_hyperparameter("learning_rate", next)?;
        training.evaluate(rows())?;
        assert_eq!(rates(&training), expected);
        assert_eq!(weights(&mut training)?, [before[0] - 3. * expected[0], before[1] - 12. * expected[1]]);
    }
    Ok(())
}

#[test]
fn what_has_no_gradient_is_refused() -> Result<()> {
    let step = |optimizer, replicas| {
        session(plane::model(), optimizer, &Device::cpu(), |it| it.replicas = Replicas::new(replicas))?.step(rows())
    };
    assert_fails(step(Sgd::new(1).keep_gradients("score"), 1), &["'score' matches no weight", "did you mean 'scores'"]);
    assert_fails(step(Sgd::new(1).freeze("b").keep_gradients("b"), 1), &["'b' isn't trained"]);
    assert_fails(step(Sgd::new(1).keep_gradients("x"), 2), &["each replica has its own 'x'"]);
    let mut training = TrainingSession::new(look_up::model(), Sgd::new(1).keep_gradients("ids"), &Device::cpu())?;
    assert_fails(training.step(array![1]), &["keep_gradients: 'ids': only floats have gradients"]);
    let pipelined = session(plane::model(), Sgd::new(1).keep_gradients("w"), &Device::ipu_model(), |options| {
        (options.enable_pipelining, options.training.accumulation_factor) = (true, 2);
    });
    assert_fails(pipelined, &["a pipeline has no `step`"]);
    Ok(())
}
