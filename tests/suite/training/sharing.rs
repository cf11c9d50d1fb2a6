//! Sessions that share one set of weights.

use std::sync::atomic::{AtomicBool, Ordering};

use popart::{Quantization, RemoteBuffer, Replicas, SharedWeights, StepIo, TensorInfo};

use super::*;
use crate::common::{assert_fails, devices};

const WIDTH: usize = 256;

graph! {
    fn forge(noise: f32[batch, 4]) -> f32[batch, 4] {
        tanh(dense(noise, 4) as "forger")
    }

    fn judge(x: f32[batch, 4]) -> f32[batch, 1] {
        dense(x, 1) as "judge"
    }

    fn forger_loss(noise: f32[batch, 4]) -> f32[] {
        mean(ops::square(judge(forge(noise)) - 1.0))
    }

    fn judge_loss(x: f32[batch, 4]) -> f32[] {
        mean(ops::square(judge(x)))
    }

    fn wide(x: f32[batch, WIDTH]) -> f32[batch, WIDTH] {
        dense(x, WIDTH)
    }

    fn wide_loss(x: f32[batch, WIDTH]) -> f32[] {
        mean(wide(x))
    }

    /// Zero, as long as its two weights are alike.
    fn gap(x: f32[8, 64]) -> f32[] {
        var a: f32[64, 64] = init::ones();
        var b: f32[64, 64] = init::ones();
        sum(x @ a) - sum(x @ b)
    }

    fn both(x: f32[8, 64]) -> f32[] {
        var a: f32[64, 64] = init::ones();
        var b: f32[64, 64] = init::ones();
        sum(x @ a) + sum(x @ b)
    }

    fn bare(noise: f32[batch, 4]) -> f32[batch, 4] {
        tanh(dense(noise, 4))
    }

    fn open(x: f32[n]) -> f32[] {
        var w: f32[n] = init::ones();
        sum(x * w)
    }

    /// How many of its weights count depends on their values.
    fn positive() -> f32[] {
        var w: f32[3] = array![0.5f32, 1.5, 2.5];
        sum(w[w > 0.0])
    }

    fn count() -> i64[] {
        buffer calls: i64[] = init::zeros();
        calls += 1;
        calls
    }
}

fn server(model: Model, weights: &SharedWeights) -> Result<InferenceSession> {
    InferenceSession::builder(model, &Device::cpu().with_threads(1)).share_weights(weights).build()
}

fn trainer(model: Model, optimizer: impl Optimizer, weights: &SharedWeights) -> Result<TrainingSession> {
    TrainingSession::builder(model, optimizer, &Device::cpu().with_threads(1)).share_weights(weights).build()
}

#[test]
fn two_optimisers_train_as_if_the_weights_were_copied_between_them() -> Result<()> {
    for device in devices() {
        let forger = || TrainingSession::builder(forger_loss::model(), Adam::new(0.1).freeze("judge.*"), &device);
        let judge = || TrainingSession::builder(judge_loss::model(), Sgd::new(0.1).momentum(0.9), &device);
        let sampler = || InferenceSession::builder(forge::model(), &Device::cpu());
        let weights = SharedWeights::new();
        let mut shared = (
            forger().share_weights(&weights).build()?,
            judge().share_weights(&weights).build()?,
            sampler().share_weights(&weights).build()?,
        );
        let mut apart = (forger().build()?, judge().build()?, sampler().build()?);
        for round in 0..5 {
            let noise = batch(8, round).0;
            let fake: Array2<f32> = apart.2.call(&noise)?;
            assert_eq!(shared.2.call::<Array2<f32>>(&noise)?, fake);
            assert_eq!(shared.1.step(&fake)?, apart.1.step(&fake)?);
            apart.0.write_weights(&apart.1.read_weights()?)?;
            assert_eq!(shared.0.step(&noise)?, apart.0.step(&noise)?);
            let forgers = apart.0.read_weights()?.into_iter().filter(|(name, _)| name.starts_with("forger."));
            apart.2.write_weights(&forgers.collect())?;
        }
        assert_eq!(shared.0.read_weights()?, apart.0.read_weights()?);
        assert_eq!(shared.1.read_weights()?, apart.1.read_weights()?);
    }
    Ok(())
}

#[test]
fn a_step_updates_in_place_though_other_sessions_have_run() -> Result<()> {
    let (weights, x) = (SharedWeights::new(), Array2::<f32>::ones((8, WIDTH)));
    let mut serving = server(wide::model(), &weights)?;
    let mut training = trainer(wide_loss::model(), Adam::new(0.1), &weights)?;
    let address = |session: &mut TrainingSession| session.read_weights().map(|all| all["w"].bytes().as_ptr());
    let mut addresses = Vec::new();
    for round in 0..4 {
        let y: Array2<f32> = serving.call(&x)?;
        let mut loss = 0.;
        let allocated = allocation_counter::measure(|| loss = training.step(&x).unwrap()).bytes_total;
        assert!(round == 0 || allocated < 1024, "{allocated}");
        assert_near(&[loss], &[y.mean().unwrap()], 1e-4);
        addresses.push(address(&mut training)?);
    }
    assert!(addresses.iter().all(|address| *address == addresses[0]));
    assert_eq!(serving.read_weights()?["w"].bytes().as_ptr(), addresses[0]);
    Ok(())
}

#[test]
fn forks_all_take_new_weights_and_pack_them_once() -> Result<()> {
    let mut parent = server(wide::model(), &SharedWeights::new())?;
    let mut forks = (0..4).map(|_| parent.fork()).collect::<Result<Vec<_>>>()?;
    let x = Array2::<f32>::ones((8, WIDTH));
    forks[0].call::<Array2<f32>>(&x)?;
    for value in [1f32, 2.] {
        let mut results = Vec::new();
        let round = allocation_counter::measure(|| {
            parent.write_weights(&Arrays::from_iter([("w", Array2::from_elem((WIDTH, WIDTH), value))])).unwrap();
            results.extend(forks.iter_mut().map(|fork| fork.call::<Array2<f32>>(&x).unwrap()[[0, 0]]));
        });
        assert_eq!(results, [value * WIDTH as f32; 4]);
        // The new packing has taken the place of the old one, and of the array.
        assert!(round.bytes_current < (WIDTH * WIDTH) as i64, "{round:?}");
    }
    Ok(())
}

#[test]
fn a_run_on_another_thread_sees_all_of_a_change_or_none() -> Result<()> {
    let (weights, x, is_done) = (SharedWeights::new(), Array2::<f32>::ones((8, 64)), AtomicBool::new(false));
    let mut parent = server(gap::model(), &weights)?;
    let mut training = trainer(both::model(), Sgd::new(0.125), &weights)?;
    std::thread::scope(|scope| {
        let threads = [parent.fork()?, parent.fork()?].map(|mut fork| {
            let (x, is_done) = (&x, &is_done);
            scope.spawn(move || {
                while !is_done.load(Ordering::Relaxed) {
                    assert_eq!(fork.call::<f32>(x).unwrap(), 0.);
                }
            })
        });
        let outcome = (0..100).try_for_each(|round| {
            let value = Array2::from_elem((64, 64), round as f32);
            parent.write_weights(&Arrays::from_iter([("a", &value), ("b", &value)]))?;
            training.step(&x)?;
            training.step(&x).map(drop)
        });
        is_done.store(true, Ordering::Relaxed);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        outcome
    })?;
    assert_eq!(floats(&parent.read_weights()?["b"])[0], 97.);
    Ok(())
}

#[test]
fn no_assignment_to_a_shared_buffer_is_lost() -> Result<()> {
    let mut parent = server(count::model(), &SharedWeights::new())?;
    let forks = [parent.fork()?, parent.fork()?, parent.fork()?];
    std::thread::scope(|scope| {
        for mut fork in forks {
            scope.spawn(move || (0..200).for_each(|_| _ = fork.call::<i64>(()).unwrap()));
        }
    });
    assert_eq!(parent.call::<i64>(())?, 601);
    Ok(())
}

#[test]
fn shapes_that_depend_on_the_weights_follow_them() -> Result<()> {
    let weights = SharedWeights::new();
    let mut serving = server(positive::model(), &weights)?;
    let mut trainers = (0..2).map(|_| trainer(positive::model(), Sgd::new(1), &weights)).collect::<Result<Vec<_>>>()?;
    for (round, expected) in [4.5, 2., 0.5].into_iter().enumerate() {
        assert_eq!((serving.call::<f32>(())?, trainers[round % 2].step(())?), (expected, expected));
    }
    Ok(())
}

#[test]
fn weights_that_are_written_before_their_shapes_are_known_reach_the_others() -> Result<()> {
    let (weights, x) = (SharedWeights::new(), array![1f32, 1.]);
    let mut sessions = (0..3).map(|_| server(open::model(), &weights)).collect::<Result<Vec<_>>>()?;
    let mut training = trainer(open::model(), Sgd::new(1.), &weights)?;
    sessions[0].write_weights(&Arrays::from_iter([("w", array![3f32, 4.])]))?;
    assert_eq!(training.step(&x)?, 7.);
    assert_eq!(sessions[0].call::<f32>(&x)?, 5.);

    let three = array![1f32, 2., 3.];
    assert_fails(sessions[1].write_weights(&Arrays::from_iter([("w", &three)])), &["'w' must be f32[2]"]);
    assert_fails(
        sessions[1].call::<f32>(&three),
        &["'w' is f32[2] among the shared weights, but f32[3] in this model"],
    );
    assert_eq!(sessions[1].call::<f32>(&x)?, 5.);
    sessions[2].write_weights(&Arrays::from_iter([("w", array![5f32, 6.])]))?;
    assert_eq!(training.evaluate(&x)?, 11.);
    Ok(())
}

#[test]
fn checkpoints_and_exports_have_the_shared_weights() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, (x, labels)) = (folder.path().join("checkpoint"), batch(8, 0));
    let pair = || {
        let weights = SharedWeights::new();
        Result::<_>::Ok((trainer(loss::model(), Adam::new(0.1), &weights)?, server(classify::model(), &weights)?))
    };
    let (mut first, mut second) = (pair()?, pair()?);
    first.0.step((&x, &labels))?;
    first.0.save_checkpoint(&path)?;
    second.1.call::<Array2<f32>>(&x)?;
    second.0.load_checkpoint(&path)?;
    assert_eq!(first.0.step((&x, &labels))?, second.0.step((&x, &labels))?);
    assert_eq!(first.0.read_weights()?, second.1.read_weights()?);

    let mut alone = InferenceSession::new(classify::model(), &Device::cpu())?;
    alone.write_weights(&first.0.read_weights()?)?;
    let inputs = [TensorInfo::new(DataType::F32, [8, 4])];
    assert!(alone.model_proto(&inputs)? == second.1.model_proto(&inputs)?);
    Ok(())
}

#[test]
fn a_step_that_fails_leaves_the_weights_for_the_others() -> Result<()> {
    let weights = SharedWeights::new();
    let (mut training, mut serving) =
        (trainer(open::model(), Sgd::new(1.), &weights)?, server(open::model(), &weights)?);
    training.step(array![0.5f32])?;
    assert_fails(training.step(array![f32::NAN]), &["the weights are unchanged"]);
    assert_eq!(serving.call::<f32>(array![1f32])?, 0.5);
    Ok(())
}

#[test]
fn a_callback_that_would_wait_for_its_own_run_is_an_error() -> Result<()> {
    let (weights, x) = (SharedWeights::new(), array![1f32]);
    let (mut outer, mut inner) = (server(open::model(), &weights)?, server(open::model(), &weights)?);
    let mut training = trainer(open::model(), Sgd::new(1.), &weights)?;
    let mut generated = || Ok(array![inner.call::<f32>(&x)?]);
    assert_eq!(floats(&outer.run(StepIo::new().input_with("x", &mut generated))?["output_0"]), [1.]);
    training.run(StepIo::new().input_with("x", &mut generated))?;
    let trained = || Ok(array![training.step(&x)?]);
    assert_fails(outer.run(StepIo::new().input_with("x", trained)), &["from a callback of another's run"]);
    assert_eq!(outer.call::<f32>(&x)?, 0.);
    Ok(())
}

#[test]
fn a_model_that_lacks_the_name_which_it_was_trained_under_is_told_so() -> Result<()> {
    let (weights, noise) = (SharedWeights::new(), batch(8, 0).0);
    trainer(forger_loss::model(), Sgd::new(0.1), &weights)?.step(&noise)?;
    assert_fails(server(bare::model(), &weights)?.call::<Array2<f32>>(&noise), &["'forger.w'", "as \"forger\""]);
    Ok(())
}

#[test]
fn what_cannot_be_shared_is_refused() -> Result<()> {
    let (weights, x) = (SharedWeights::new(), Array2::<f32>::ones((1, WIDTH)));
    let build = |weights: &SharedWeights, configure: fn(&mut SessionOptions)| {
        let mut options = SessionOptions::default();
        configure(&mut options);
        InferenceSession::builder(wide::model(), &Device::cpu()).options(options).share_weights(weights).build()
    };
    assert_fails(build(&weights, |it| it.replicas = Replicas::new(2)), &["replicas can't share_weights"]);

    let quantized = || build(&weights, |it| it.quantization = Some(Quantization::int8()));
    let (mut one, mut other) = (quantized()?, quantized()?);
    one.write_weights(&Arrays::from_iter([("w", Array2::<f32>::ones((WIDTH, WIDTH)))]))?;
    assert_near(&[other.call::<Array2<f32>>(&x)?[[0, 0]]], &[WIDTH as f32], 1e-2);
    assert_fails(server(wide::model(), &weights)?.call::<Array2<f32>>(&x), &["'w' is shared", "quantised"]);

    let mut builder = Builder::new();
    let buffer = RemoteBuffer::new("layers", TensorInfo::new(DataType::F32, [2]), 1)?;
    ops::remote_variable("far", &buffer, 0, init::ones());
    builder.output("y", ops::remote_load(&buffer, 0));
    assert_fails(server(builder.finish()?, &weights)?.call::<Array1<f32>>(()), &["'far' lives in a remote buffer"]);
    Ok(())
}
