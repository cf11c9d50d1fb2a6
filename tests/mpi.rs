//! Replicas as MPI ranks. Each test starts itself again under `mpirun`, and its body then runs on every rank.

use std::path::Path;
use std::process::Command;
use std::{env, thread};

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};
use mpi::{Threading, environment};
use popart::ops::{all_gather, all_reduce, host_load, host_store, replica_index};
use popart::prelude::*;
use popart::{Model, Result};

/// Holds a folder that the ranks share, and tells them that they are ranks.
const FOLDER: &str = "POPART_TEST_FOLDER";

/// A test's name, its ranks, its body, and what the job must fail with, if anything.
type Case = (&'static str, usize, fn(usize, &Path) -> Result<()>, &'static [&'static str]);

const CASES: &[Case] = &[
    ("ranks_train_as_threads_do", 3, ranks_train_as_threads_do, &[]),
    ("ranks_hold_shards", 4, ranks_hold_shards, &[]),
    ("streams_and_groups", 4, streams_and_groups, &[]),
    ("ranks_share_their_hosts_cores", 2, ranks_share_their_hosts_cores, &[]),
    ("differences_are_errors", 2, differences_are_errors, &[]),
    ("a_failed_run_ends_the_job", 2, a_failed_run_ends_the_job, &["error on rank 1", "cross_entropy"]),
    ("a_rank_gives_up", 2, a_rank_gives_up, &["no data", "rank 1 has left the job"]),
    ("a_rank_panics", 3, a_rank_panics, &["no data", "rank 1 has left the job"]),
    ("ranks_take_other_branches", 2, ranks_take_other_branches, &["must take the same branches"]),
    ("the_programs_messages_stay_apart", 2, the_programs_messages_stay_apart, &[]),
    ("a_session_moves_to_another_thread", 2, a_session_moves_to_another_thread, &[]),
];

/// Each case runs in a program that leaves MPI to popart, and in one that initialises it in each of these ways.
const STARTS: [(&str, Option<Threading>); 3] =
    [("by popart", None), ("single", Some(Threading::Single)), ("multiple", Some(Threading::Multiple))];

fn main() -> Result<()> {
    if let Some(folder) = env::var_os(FOLDER) {
        return be_a_rank(folder.as_ref());
    }
    for (name, ranks, _, fragments) in CASES {
        for (start, _) in STARTS {
            let folder = tempfile::tempdir()?;
            let mut mpirun = Command::new("mpirun");
            mpirun
                .args(["--oversubscribe", "--bind-to", "none", "--timeout", "120", "-n", &ranks.to_string()])
                .arg(env::current_exe()?)
                .args([name, start]);
            let output = mpirun.env(FOLDER, folder.path()).output()?;
            let text = String::from_utf8_lossy(&output.stderr);
            // `mpirun` gives the status of the first rank to exit, which may be the one that panics or one that it fails.
            let is_panic = *name == "a_rank_panics" && output.status.code() == Some(101);
            let is_expected = is_panic || output.status.code() == Some(i32::from(!fragments.is_empty()));
            assert!(is_expected, "{name}, {start}: {}: {text}", output.status);
            assert!(fragments.iter().all(|fragment| text.contains(fragment)), "{name}, {start}: {text}");
            println!("test {name}, {start} ... ok");
        }
    }
    Ok(())
}

fn be_a_rank(folder: &Path) -> Result<()> {
    let is_named = |name| env::args().any(|it| it == name);
    let (_, _, body, _) = CASES.iter().find(|case| is_named(case.0)).expect("a test is named");
    let (_, threading) = STARTS.into_iter().find(|start| is_named(start.0)).expect("a start is named");
    let Some(threading) = threading else { return body(popart::mpi::replicas()?.local().start, folder) };

    let (universe, _) = mpi::initialize_with_threading(threading).unwrap();
    if threading == Threading::Multiple {
        // This thread's end must not finalise MPI.
        thread::spawn(popart::mpi::replicas).join().unwrap()?;
    }
    let rank = universe.world().rank() as usize;
    assert_eq!(popart::mpi::replicas()?.local(), rank..rank + 1);
    // `mpirun` ends the other ranks when one fails, which may be before they return from `main`.
    body(rank, folder).inspect_err(|error| eprintln!("{error}"))?;
    let mut session = training(5, |_| ())?;
    assert!(!environment::is_finalized());
    universe.world().barrier();
    drop(universe);
    assert!(session.step(batch(12)).unwrap_err().to_string().contains("MPI has been finalised"));
    Ok(())
}

graph! {
    fn loss(x: f32[batch, 4], labels: i32[batch], classes: usize) -> f32[] {
        var w: f32[4, classes] = init::he_normal();
        var b: f32[classes] = init::zeros();
        cross_entropy(dropout(x, 0.25) @ w + b, labels)
    }

    fn tensor_parallel(x: f32[batch, 4], labels: i32[batch]) -> f32[] {
        let (x, labels) = (all_gather(x, group_size = 2), all_gather(labels, group_size = 2));
        var up: f32[4, 3] = init::he_normal().per_group(None, 2).sharded(1);
        var down: f32[3, 5] = init::he_normal().per_group(None, 2).sharded(0);
        cross_entropy(all_reduce(tanh(x @ up) @ down, group_size = 2), labels)
    }

    fn streaming() -> f32[] {
        let x = host_load("x", scalar());
        host_store("pairs", all_gather(x, group_size = 2));
        all_reduce(x, stride = 2)
    }

    fn gathering(x: f32[n]) -> f32[] {
        sum(all_gather(x))
    }

    fn branching(x: f32[n]) -> f32[n] {
        cond(ops::equal(replica_index(), 0), || all_reduce(x), || x)
    }
}

fn scalar() -> TensorInfo {
    TensorInfo::new(DataType::F32, [])
}

fn batch(rows: usize) -> (Array2<f32>, Array1<i32>) {
    let x = Array2::from_shape_fn((rows, 4), |(row, column)| ((row * 4 + column) as f32).sin());
    (x, Array1::from_shape_fn(rows, |row| row as i32 % 5))
}

fn options(configure: impl FnOnce(&mut SessionOptions)) -> Result<SessionOptions> {
    let mut options = SessionOptions::default();
    options.replicas = popart::mpi::replicas()?;
    configure(&mut options);
    Ok(options)
}

fn training(classes: usize, configure: impl FnOnce(&mut SessionOptions)) -> Result<TrainingSession> {
    TrainingSession::builder(loss::model(classes), Adam::new(0.1), &Device::cpu()).options(options(configure)?).build()
}

fn inference(model: Model, configure: impl FnOnce(&mut SessionOptions)) -> Result<InferenceSession> {
    InferenceSession::builder(model, &Device::cpu()).options(options(configure)?).build()
}

/// The ranks have seeds of their own and sharded state, and yet follow rank 0's seed on threads.
fn ranks_train_as_threads_do(rank: usize, folder: &Path) -> Result<()> {
    let sharded = || training(5, |it| (it.seed, it.training.shard_optimizer_state) = (rank as u64, true));
    let (mut ranks, mut threads) = (sharded()?, training(5, |it| it.replicas = Replicas::new(3))?);
    let (shared, own) = (folder.join("shared"), folder.join(rank.to_string()));
    for step in 0..4 {
        assert_eq!(ranks.step(batch(12))?, threads.step(batch(12))?);
        assert_eq!(ranks.read_weights()?, threads.read_weights()?);
        if step == 1 {
            ranks.save_checkpoint(&own)?;
            assert_eq!(own.exists(), rank == 0);
            ranks.save_checkpoint(&shared)?;
            ranks = sharded()?;
            ranks.load_checkpoint(&shared)?;
        }
    }
    Ok(())
}

/// Two groups of two ranks each have a value, which starts from rank 0's seed.
fn ranks_hold_shards(rank: usize, folder: &Path) -> Result<()> {
    let new = |options| {
        let optimizer = Adam::new(0.1).clip_norm(0.1).moving_average(0.5);
        TrainingSession::builder(tensor_parallel::model(), optimizer, &Device::cpu()).options(options).build()
    };
    let sharded = || new(options(|it| (it.seed, it.training.shard_optimizer_state) = (rank as u64, true))?);
    let (mut ranks, mut threads) = (sharded()?, new(options(|it| it.replicas = Replicas::new(4))?)?);
    for step in 0..4 {
        assert_eq!(ranks.read_weights()?, threads.read_weights()?);
        assert_eq!(ranks.step(batch(12))?, threads.step(batch(12))?);
        assert_eq!(ranks.evaluate_averaged(batch(8))?, threads.evaluate_averaged(batch(8))?);
        if step == 1 {
            ranks.save_checkpoint(folder.join("shared"))?;
            ranks = sharded()?;
            ranks.load_checkpoint(folder.join("shared"))?;
        }
    }
    assert_eq!(ranks.replica(rank)?.read_weights()?, threads.replica(rank)?.read_weights()?);
    let alone = if rank == 0 { ranks.read_weights().map(drop) } else { ranks.step(batch(12)).map(drop) };
    assert!(alone.unwrap_err().to_string().contains("rank 0 reads 'up', which all ranks must do together"));
    Ok(())
}

fn streams_and_groups(rank: usize, _: &Path) -> Result<()> {
    let x = array![1f32, 20., 300., 4000.];
    let all = inference(streaming::model(), |_| ())?.run(StepIo::new().input("x", &x))?;
    assert_eq!(all["output_0"], array![301f32, 4020., 301., 4020.].into());
    assert_eq!(all["pairs"], array![[1f32, 20.], [1., 20.], [300., 4000.], [300., 4000.]].into());
    let own = inference(streaming::model(), |it| it.local_inputs = true)?.run(StepIo::new().input("x", &x[rank]))?;
    assert_eq!(own["output_0"], arr0([301f32, 4020.][rank % 2]).into());
    Ok(())
}

fn ranks_share_their_hosts_cores(_: usize, _: &Path) -> Result<()> {
    let share = (thread::available_parallelism()?.get() / 2).max(1);
    assert!(format!("{:?}", training(5, |_| ())?).contains(&format!("threads: Some({share})")));
    Ok(())
}

fn differences_are_errors(rank: usize, folder: &Path) -> Result<()> {
    let fails = |result: Result<f32>, fragment: &str| {
        let text = result.expect_err(fragment).to_string();
        assert!(text.contains(fragment), "{fragment:?} isn't in: {text}");
    };
    fails(training(5 + rank, |_| ())?.step(batch(4)), "rank 0 has var 'b' of f32[5], but rank 1 has var 'b' of f32[6]");
    fails(training(5, |it| it.training.accumulation_factor = 1 + rank)?.step(batch(4)), "accumulation_factor of 2");
    fails(
        inference(gathering::model(), |it| it.local_inputs = true)?.call(Array1::<f32>::ones(1 + rank)),
        "all_gather",
    );

    let (mut session, (x, labels)) = (training(5, |_| ())?, batch(4));
    fails(session.step((&x + rank as f32, &labels)), "local_inputs");
    fails(session.step(batch(4 + rank)), "f32[5, 4] doesn't divide among 2 replicas");
    fails(if rank == 0 { session.step(batch(4)) } else { session.evaluate(batch(4)) }, "rank 1 is about to evaluate");
    std::fs::write(folder.join("no_folder"), "")?;
    fails(session.save_checkpoint(folder.join("no_folder/file")).map(|()| 0.), "no_folder");
    session.step(batch(4))?;
    assert_eq!(session.step_count(), 1);

    // Batches of different sizes have gradients of one shape.
    training(5, |it| it.local_inputs = true)?.step(batch(3 + rank)).map(drop)
}

fn a_failed_run_ends_the_job(rank: usize, _: &Path) -> Result<()> {
    let (x, labels) = batch(4);
    training(5, |it| it.local_inputs = true)?.step((x, labels + 9 * rank as i32)).map(drop)
}

fn a_rank_gives_up(rank: usize, _: &Path) -> Result<()> {
    let mut session = training(5, |_| ())?;
    session.step(batch(4))?;
    if rank == 1 { Err(popart::Error::new("no data")) } else { session.step(batch(4)).map(drop) }
}

fn a_rank_panics(rank: usize, _: &Path) -> Result<()> {
    let mut session = training(5, |_| ())?;
    assert!(rank != 1, "no data");
    // The rank answers for as long as the others ask.
    session.step(batch(6)).unwrap_err();
    session.step(batch(6)).map(drop)
}

fn ranks_take_other_branches(_: usize, _: &Path) -> Result<()> {
    inference(branching::model(), |_| ())?.call::<Array1<f32>>(Array1::<f32>::ones(4)).map(drop)
}

/// While they train, rank 0 has a message on its way and waits for one from anybody.
fn the_programs_messages_stay_apart(rank: usize, _: &Path) -> Result<()> {
    let world = SimpleCommunicator::world();
    let other = world.process_at_rank(1 - rank as i32);
    let train = || -> Result<()> {
        let (mut ranks, mut threads) = (training(5, |_| ())?, training(5, |it| it.replicas = Replicas::new(2))?);
        assert_eq!(ranks.step(batch(4))?, threads.step(batch(4))?);
        Ok(())
    };
    if rank == 0 {
        let awaited = world.any_process().immediate_receive::<u64>();
        mpi::request::scope(|scope| {
            let _sent = mpi::request::WaitGuard::from(other.immediate_send(scope, &17u64));
            train()
        })?;
        assert_eq!(awaited.get().0, 23);
    } else {
        train()?;
        assert_eq!(other.receive::<u64>().0, 17);
        other.send(&23u64);
    }
    Ok(())
}

fn a_session_moves_to_another_thread(_: usize, _: &Path) -> Result<()> {
    let mut session = inference(gathering::model(), |_| ())?;
    let sums = thread::spawn(move || session.call::<Array1<f32>>(array![1f32, 2.])).join().unwrap();
    if environment::threading_support() == Threading::Single {
        assert!(sums.unwrap_err().to_string().contains("Threading::Serialized"));
    } else {
        assert_eq!(sums?, array![3., 3.]);
    }
    Ok(())
}
