//! Training on replicas.

use popart::prelude::*;
use popart::{Arrays, Chip, GradientReduction, IpuModel, LossScaling, Model, Profile, Result};

use super::options;
use crate::common::{assert_fails, devices};

graph! {
    fn dense(x: f32[batch, inputs], width: usize) -> f32[batch, width] {
        var w: f32[inputs, width] = init::he_normal();
        var b: f32[width] = init::zeros();
        x @ w + b
    }

    fn deep(mut x: f32[batch, 4], labels: i32[batch], layers: usize, width: usize) -> (f32[], f32[batch, 3]) {
        buffer centre: f32[4] = init::zeros();
        centre = 0.5 * centre + 0.5 * mean(x, axis = 0);
        for layer in 0..layers {
            x = tanh(dense(x, width) as "{layer}");
        }
        let scores = dense(x, 3) as "last";
        (cross_entropy(scores, labels), scores.named("scores"))
    }

    fn looked_up(ids: i32[batch]) -> f32[] {
        var table: f32[9, 2] = init::he_normal();
        mean(square(table[ids] - 1.0))
    }

    fn halves(x: f32[batch, 4]) -> f32[] {
        var w: f16[4, 5] = init::he_normal();
        mean(cast(square(dropout(cast(x, DataType::F16), 0.25) @ w), DataType::F32))
    }

    fn linear(x: f32[batch]) -> f32[] {
        var w: f32[] = init::ones();
        sum(x * w)
    }
}

fn small() -> Model {
    deep::model(1, 7)
}

fn batch(rows: usize, step: usize) -> (Array2<f32>, Array1<i32>) {
    let x = Array2::from_shape_fn((rows, 4), |(row, column)| ((step * 100 + row * 4 + column) as f32).sin());
    (x, Array1::from_shape_fn(rows, |row| (row + step) as i32 % 3))
}

fn session(
    model: Model,
    optimizer: impl Optimizer,
    (replicas, device): (usize, &Device),
    configure: impl FnOnce(&mut popart::TrainingOptions),
) -> Result<TrainingSession> {
    let mut options = options(replicas);
    configure(&mut options.training);
    TrainingSession::builder(model, optimizer, device).options(options).build()
}

fn train(session: &mut TrainingSession, steps: std::ops::Range<usize>) -> Result<Arrays> {
    steps.into_iter().try_for_each(|step| session.step(batch(12, step)).map(drop))?;
    session.read_weights()
}

#[track_caller]
fn assert_near(found: &Arrays, expected: &Arrays) {
    for (name, data) in expected {
        let difference = &found[name.as_str()].view::<f32>().unwrap() - &data.view::<f32>().unwrap();
        assert!(difference.iter().all(|it| it.abs() < 1e-4), "{name} is off by {difference}");
    }
}

#[test]
fn replicas_follow_one_with_their_batches_together() -> Result<()> {
    for (device, (replicas, factor)) in devices().iter().cycle().zip([(2, 1), (2, 2), (3, 2), (4, 1)]) {
        let optimizer =
            || Sgd::new(0.3).momentum(0.9).clip_norm(0.5).schedule(Schedule::from_fn(|n| 1. / (n + 1) as f64));
        let build = |replicas| session(small(), optimizer(), (replicas, device), |it| it.accumulation_factor = factor);
        let (mut one, mut several) = (build(1)?, build(replicas)?);
        for step in 0..6 {
            assert!((several.step(batch(12, step))? - one.step(batch(12, step))?).abs() < 1e-5);
            one.set_hyperparameter("momentum", 0.5)?;
            several.set_hyperparameter("momentum", 0.5)?;
        }
        let difference = several.metric::<Array2<f32>>("scores")? - one.metric::<Array2<f32>>("scores")?;
        assert!(difference.iter().all(|it| it.abs() < 1e-4));
        assert!((several.metric::<f32>("gradient_norm")? - one.metric::<f32>("gradient_norm")?).abs() < 1e-5);
        assert!((several.evaluate(batch(12, 9))? - one.evaluate(batch(12, 9))?).abs() < 1e-5);
        assert_near(&several.read_weights()?, &one.read_weights()?);
        assert_eq!(several.replica(replicas - 1)?.read_weights()?, several.read_weights()?);
    }
    Ok(())
}

#[test]
fn gradients_are_summed_or_averaged() -> Result<()> {
    for (reduction, total) in [(GradientReduction::Sum, 10f32), (GradientReduction::Mean, 5.)] {
        let mut session =
            session(linear::model(), Sgd::new(1), (2, &Device::cpu()), |it| it.gradient_reduction = reduction)?;
        assert_eq!(session.step(array![1f32, 2., 3., 4.])?, total);
        assert_eq!(session.read_weights()?["w"], arr0(1. - total).into());
    }
    Ok(())
}

#[test]
fn a_run_has_axes_for_batches_accumulation_and_replicas() -> Result<()> {
    let mut options = options(2);
    options.training.accumulation_factor = 3;
    let flow = DataFlow::new(4).anchor("Gradient___w", AnchorReturnType::All);
    let builder = TrainingSession::builder(linear::model(), Sgd::new(1), &Device::cpu());
    let mut session = builder.options(options).data_flow(flow).build()?;
    let x = Array1::range(0f32, 24., 1.).into_shape_with_order((4, 3, 2, 1))?;
    let anchors = session.run(StepIo::new().input("x", &x))?;
    assert_eq!(anchors["Gradient___w"], x.into_shape_with_order((4, 3, 2))?.into());
    assert_near(&session.read_weights()?, &Arrays::from_iter([("w", arr0(1f32 - 276. / 6.))]));
    Ok(())
}

#[test]
fn sparse_updates_take_the_rows_of_all_replicas() -> Result<()> {
    for device in devices() {
        let build = |replicas| session(looked_up::model(), Adam::new(0.1).sparse("table"), (replicas, &device), |_| ());
        let (mut one, mut two) = (build(1)?, build(2)?);
        for ids in [array![0, 3, 3, -1], array![1, 1, 2, 0], array![5, 6, 7, 3]] {
            assert!((two.step(&ids)? - one.step(&ids)?).abs() < 1e-5);
        }
        assert_near(&two.read_weights()?, &one.read_weights()?);
        assert_eq!(two.replica(1)?.read_weights()?, two.read_weights()?);
    }
    Ok(())
}

#[test]
fn halves_stay_alike_through_stochastic_rounding_and_an_overflow() -> Result<()> {
    let mut options = options(2);
    options.engine_options.insert("prng.enableStochasticRounding".into(), "true".into());
    (options.training.loss_scaling, options.training.shard_optimizer_state) = (LossScaling::Fixed(8.), true);
    let builder = TrainingSession::builder(halves::model(), Adam::new(0.01), &Device::ipu_model());
    let mut session = builder.options(options).build()?;
    for step in 0..4 {
        let (mut x, before) = (batch(8, step).0, session.read_weights()?);
        x.row_mut(7).fill(if step == 2 { 6e4 } else { 1. });
        session.step(x)?;
        assert_eq!(session.read_weights()? == before, step == 2);
        assert_eq!(session.replica(1)?.read_weights()?, session.read_weights()?);
    }
    Ok(())
}

#[test]
fn a_failure_on_one_replica_changes_none() -> Result<()> {
    let build = || session(small(), Adam::new(0.1), (3, &Device::cpu()), |it| it.accumulation_factor = 2);
    let mut troubled = build()?;
    for step in 0..4 {
        let (x, mut labels) = batch(12, 9);
        labels[5] = 3;
        assert_fails(troubled.step((x, labels)), &["cross_entropy", "in replica 1", "weights are unchanged"]);
        troubled.step(batch(12, step))?;
    }
    assert_eq!(troubled.read_weights()?, train(&mut build()?, 0..4)?);
    Ok(())
}

#[test]
fn buckets_save_exchanges() -> Result<()> {
    let exchanges = |bucket_bytes| {
        let mut session =
            session(small(), Sgd::new(0.1), (2, &Device::ipu_model()), |it| it.bucket_bytes = bucket_bytes)?;
        let weights = train(&mut session, 0..2)?;
        let steps = session.profile()?.steps.into_iter().filter(|step| step.name == "Exchange between replicas");
        Ok::<_, popart::Error>((steps.count(), weights))
    };
    // The gradients have 112, 28, 84 and 12 bytes. Each bucket takes two exchanges, and so does the buffer.
    let (apart, some, together) = (exchanges(0)?, exchanges(112)?, exchanges(1 << 20)?);
    assert_eq!([apart.0, some.0, together.0], [10, 8, 4]);
    assert!(apart.1 == some.1 && apart.1 == together.1);
    Ok(())
}

#[test]
fn where_state_lives_changes_no_bit() -> Result<()> {
    for device in devices() {
        let weights = |place: (bool, bool)| {
            let configure =
                |it: &mut popart::TrainingOptions| (it.shard_optimizer_state, it.remote_optimizer_state) = place;
            train(&mut session(small(), Lamb::new(0.05), (4, &device), configure)?, 0..3)
        };
        let expected = weights((false, false))?;
        for place in [(true, false), (false, true), (true, true)] {
            assert_eq!(weights(place)?, expected, "{place:?}");
        }
    }
    Ok(())
}

#[test]
fn the_profile_shows_what_sharded_and_remote_state_save() -> Result<()> {
    let device = Device::ipu(IpuModel::new(Chip::Gc200).with_tiles(16));
    let profile = |place: (bool, bool)| -> Result<(Profile, usize)> {
        let configure = |it: &mut popart::TrainingOptions| {
            (it.shard_optimizer_state, it.remote_optimizer_state, it.bucket_bytes) = (place.0, place.1, 0)
        };
        let mut session = session(deep::model(12, 128), Adam::new(0.01), (4, &device), configure)?;
        let weights = train(&mut session, 0..1)?;
        Ok((session.profile()?, 2 * weights.iter().map(|(_, weight)| weight.bytes().len()).sum::<usize>()))
    };
    let ((whole, state), (sharded, _), (remote, _)) =
        (profile((false, false))?, profile((true, false))?, profile((false, true))?);
    let saving = |other: &Profile| {
        let variables =
            |profile: &Profile| profile.memory.tiles.iter().map(|tile| tile.variables).sum::<usize>() as f64;
        let peak = whole.memory.total_bytes as f64 - other.memory.total_bytes as f64;
        [variables(&whole) - variables(other), peak].map(|bytes| bytes / state as f64)
    };
    let (sharded_saving, remote_saving) = (saving(&sharded), saving(&remote));
    assert!((sharded_saving[0] - 0.75).abs() < 0.02 && sharded_saving[1] > 0.5, "{sharded_saving:?}");
    assert!((remote_saving[0] - 1.).abs() < 0.02 && remote_saving[1] > 0.75, "{remote_saving:?}");
    assert!(sharded.cycles.inter_ipu > whole.cycles.inter_ipu && remote.cycles.remote > whole.cycles.remote);
    Ok(())
}

#[test]
fn a_checkpoint_resumes_on_other_replicas() -> Result<()> {
    let (folder, cpu) = (tempfile::tempdir()?, Device::cpu());
    let path = folder.path().join("checkpoint");
    let mut unbroken = session(small(), Adam::new(0.05), (1, &cpu), |_| ())?;
    let places = [(2, true, false), (3, true, true), (1, false, true), (4, true, false), (2, false, false)];
    for (turn, (replicas, is_sharded, is_remote)) in places.into_iter().enumerate() {
        let mut session = session(small(), Adam::new(0.05), (replicas, &cpu), |it| {
            (it.shard_optimizer_state, it.remote_optimizer_state) = (is_sharded, is_remote)
        })?;
        if turn > 0 {
            // Its state exists already, or not yet.
            train(&mut session, 0..turn % 2)?;
            session.load_checkpoint(&path)?;
            session.save_checkpoint(&path)?;
            session.load_checkpoint(&path)?;
        }
        let steps = 2 * turn..2 * turn + 2;
        assert_near(&train(&mut session, steps.clone())?, &train(&mut unbroken, steps)?);
        session.save_checkpoint(&path)?;
    }
    let mut halfway = session(small(), Adam::new(0.05), (2, &cpu), |it| it.accumulation_factor = 2)?;
    train(&mut halfway, 0..1)?;
    assert_fails(halfway.save_checkpoint(&path), &["only after an update"]);
    Ok(())
}
