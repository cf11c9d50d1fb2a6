//! Shows that cost grows with the work and no faster: each case runs at its usual size and at ten times that.
//!
//! Everything runs on a thread with a 2 MB stack. An argument picks the cases whose names contain it.

#[allow(dead_code)] // The tests use the rest.
#[path = "../tests/suite/models/message.rs"]
mod message;

use std::time::Instant;

use popart::prelude::*;
use popart::{Model, Result};

graph! {
    fn layer(x: f32[batch, 16]) -> f32[batch, 16] {
        var w: f32[16, 16] = init::he_normal();
        tanh(x @ w)
    }

    fn loss(x: f32[batch, 16]) -> f32[] {
        mean(square(layer(x)))
    }
}

type Case = fn(usize) -> Result<()>;

/// Cases whose time should be in proportion to their size.
const TIMED: &[(&str, usize, Case)] = &[
    ("chain of ops", 100_000, |ops| call(model(|x| chain(x, ops))?)),
    ("ONNX chain", 100_000, |nodes| call(popart::onnx::from_bytes(message::chain(nodes).as_ref())?)),
    ("gradient of a chain", 100_000, |ops| call(model(|x| grad(chain(x, ops), x))?)),
    ("wide graph", 100_000, |ops| call(model(|x| concat(Vec::from_iter((0..ops / 2).map(|i| sin(x + i)))))?)),
    ("weights, inference", 10_000, |weights| call(model(|x| weighted(x, weights))?)),
    ("weights, training", 10_000, |weights| {
        TrainingSession::new(model(|x| sum(weighted(x, weights)))?, Adam::new(1e-3), &Device::cpu())?
            .step(input())
            .map(drop)
    }),
    ("threads calling forks", 64, forks),
];

/// Cases whose memory should stay level, however long they go on.
const LEVEL: &[(&str, usize, Case)] = &[
    ("training steps", 100_000, |steps| {
        let mut session = TrainingSession::new(loss::model(), Adam::new(1e-3), &Device::cpu())?;
        let x = Array2::<f32>::ones((4, 16));
        watch_memory(steps, |_| session.step(&x).map(drop))
    }),
    ("input shapes", 5_000, |shapes| {
        let mut options = SessionOptions::default();
        options.program_cache_bytes = 1 << 20;
        let mut session = InferenceSession::builder(layer::model(), &Device::cpu()).options(options).build()?;
        // The largest comes first, so that the arrays themselves don't grow.
        watch_memory(shapes, |done| session.call::<Array2<f32>>(Array2::<f32>::ones((shapes - done, 16))).map(drop))
    }),
    ("sessions", 1_000, |sessions| {
        let x = Array2::<f32>::ones((4096, 16));
        watch_memory(sessions, |_| {
            TrainingSession::new(loss::model(), Adam::new(1e-3), &Device::cpu())?.step(&x).map(drop)
        })
    }),
];

fn input() -> Array1<f32> {
    Array1::linspace(0.0, 1.0, 8)
}

fn model(body: impl FnOnce(Tensor) -> Tensor) -> Result<Model> {
    let mut builder = Builder::new();
    let y = body(builder.input("x", TensorInfo::new(DataType::F32, [8])));
    builder.output("y", y);
    builder.finish()
}

fn call(model: Model) -> Result<()> {
    InferenceSession::new(model, &Device::cpu())?.call::<Array1<f32>>(input()).map(drop)
}

fn chain(x: Tensor, ops: usize) -> Tensor {
    (0..ops / 2).fold(x, |y, _| sin(y) + x)
}

fn weighted(x: Tensor, weights: usize) -> Tensor {
    let weight = |index| popart::variable(popart::VariableKind::Weight, &format!("w{index}"), x.info(), init::ones());
    (0..weights).fold(x, |y, index| tanh(y * weight(index)))
}

fn forks(threads: usize) -> Result<()> {
    let mut session = InferenceSession::new(layer::model(), &Device::cpu())?;
    let batch = |rows: usize| Array2::from_shape_fn((rows, 16), |(row, column)| (row + column) as f32 / 64.0);
    let expected = (1..=8).map(|rows| session.call(batch(rows))).collect::<Result<Vec<Array2<f32>>>>()?;
    let work = || {
        let mut fork = session.fork()?;
        for expected in expected.iter().cycle().take(1000) {
            assert_eq!(fork.call::<Array2<f32>>(batch(expected.nrows()))?, expected);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a fork gave a wrong result"))
    })
}

/// Prints how much the resident memory grows between the end of the first tenth of the rounds and the end of the last.
fn watch_memory(rounds: usize, mut round: impl FnMut(usize) -> Result<()>) -> Result<()> {
    let resident = || memory_stats::memory_stats().map_or(f64::NAN, |usage| usage.physical_mem as f64 / 1e6);
    (0..rounds / 10).try_for_each(&mut round)?;
    let early = resident();
    (rounds / 10..rounds).try_for_each(round)?;
    print!("{rounds:>10}: {:+7.2} MB", resident() - early);
    Ok(())
}

fn report(filter: &str) -> Result<()> {
    for (name, size, case) in LEVEL.iter().filter(|(name, ..)| name.contains(filter)) {
        print!("{name:<24}");
        case(*size).and_then(|()| case(size * 10))?;
        println!();
    }
    for (name, size, case) in TIMED.iter().filter(|(name, ..)| name.contains(filter)) {
        let seconds = |size| {
            let start = Instant::now();
            case(size).map(|()| start.elapsed().as_secs_f64())
        };
        let (usual, tenfold) = (seconds(*size)?, seconds(size * 10)?);
        println!("{name:<24}{size:>10}: {usual:7.2} s {:>10}: {tenfold:7.2} s   {:.1}x", size * 10, tenfold / usual);
    }
    Ok(())
}

fn main() -> Result<()> {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with("--")).unwrap_or_default();
    let worker = std::thread::Builder::new().stack_size(2 << 20).spawn(move || report(&filter))?;
    worker.join().expect("a case panicked")
}
