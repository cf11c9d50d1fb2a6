//! Times vertices and `Compute` ops beside the same loops written by hand, and beside built-in ops.
//!
//! `cargo bench --bench custom_ops [-- THREADS]`
//!
//! A loop by hand gets all that popart has: the same thread pool and instruction set. It is timed on one thread and on
//! all, and the faster counts. Each side allocates its result, and popart's time is that of a whole `call`.

mod loops;
mod ops;

use std::hint::black_box;
use std::time::{Duration, Instant};

use popart::prelude::*;
use popart::{Inputs, Model, Outputs, Result};
use popart_kernels::{Isa, ThreadPool, multiversion};

const SHAPES: [[usize; 2]; 5] = [[16, 64], [100, 100], [128, 768], [1000, 1000], [3000, 1000]];
const ROUNDS: usize = 9;
const TURN: Duration = Duration::from_millis(25);
const TASKS_PER_THREAD: usize = 4;

type Call<'a, O> = Box<dyn FnMut() -> O + 'a>;

fn main() -> Result<()> {
    let threads = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(2);
    let isa = Isa::from_env().map_err(popart::Error::other)?;
    let bench =
        Bench { device: Device::cpu().with_threads(threads), pools: [1, threads].map(|n| ThreadPool::new(n, isa)) };
    println!("{threads} threads, {isa}\n");
    println!("| Work | Shape | popart | By hand | Ratio | Built-in ops | Ratio |\n|---|--:|--:|--:|--:|--:|--:|");
    let mut rows = Vec::new();
    for shape @ [height, width] in SHAPES {
        let mut random = fastrand::Rng::with_seed(1);
        let [x, dy] = [(); 2].map(|()| Array2::from_shape_simple_fn(shape, || random.f32() - 0.5));
        let gain = Array1::from_shape_simple_fn(width, || random.f32() + 0.5);
        let [xs, dys, gains] = [x.as_slice(), dy.as_slice(), gain.as_slice()].map(|it| it.expect("it is contiguous"));

        let ramp = |pool: &ThreadPool| {
            let [y] = by_hand(
                pool,
                shape,
                #[inline(always)]
                |first, [y]| loops::elementwise(&xs[first * width..], y),
            );
            y
        };
        let norm = |pool: &ThreadPool| {
            let [y] = by_hand(
                pool,
                shape,
                #[inline(always)]
                |first, [y]| {
                    for (x, y) in xs[first * width..].chunks(width).zip(y.chunks_mut(width)) {
                        loops::norm(x, gains, y);
                    }
                },
            );
            y
        };
        let backward = |pool: &ThreadPool| {
            let [dx, dgain] = by_hand(
                pool,
                shape,
                #[inline(always)]
                |first, [dx, dgain]| {
                    for (row, (dx, dgain)) in (first..).zip(dx.chunks_mut(width).zip(dgain.chunks_mut(width))) {
                        loops::norm_backward(&xs[row * width..][..width], gains, &dys[row * width..], dx, dgain);
                    }
                },
            );
            (dx, dgain)
        };
        let stencil = |pool: &ThreadPool| {
            let [next] = by_hand(
                pool,
                [height - 2, width - 2],
                #[inline(always)]
                |first, [next]| {
                    for (row, next) in (first..).zip(next.chunks_mut(width - 2)) {
                        let from = |row: usize| &xs[row * width..][..width];
                        loops::stencil(&from(row)[1..], from(row + 1), &from(row + 2)[1..], next);
                    }
                },
            );
            next
        };
        let built_in = || Some(ops::ramp_built_in::model());
        let cases = [
            ("Elementwise vertex", bench.compare(ops::ramp_as_vertex::model(), &x, ramp, built_in())?),
            ("Elementwise `Compute`", bench.compare(ops::ramp_computed::model(), &x, ramp, built_in())?),
            ("RMS norm, a vertex a row", bench.compare(ops::forward::model(), (&x, &gain), norm, None)?),
            ("Its backward pass, ragged", bench.compare(ops::backward::model(), (&x, &gain, &dy), backward, None)?),
            ("Stencil, a vertex a row", bench.compare(ops::step::model(), &x, stencil, None)?),
        ];
        rows.extend(
            (0..)
                .zip(cases)
                .map(|(order, (work, cells))| (order, format!("| {work} | {height} × {width} | {cells} |"))),
        );
    }
    rows.sort_by_key(|(order, _)| *order);
    rows.into_iter().for_each(|(_, row)| println!("{row}"));
    Ok(())
}

/// New arrays of one shape, which `fill(first_row, parts)` writes in parts of whole rows.
fn by_hand<const N: usize>(
    pool: &ThreadPool,
    shape @ [height, width]: [usize; 2],
    fill: impl Fn(usize, [&mut [f32]; N]) + Sync,
) -> [Array2<f32>; N] {
    let mut results = [(); N].map(|()| Array2::zeros(shape));
    let rows = if pool.threads() == 1 { height } else { height.div_ceil(pool.threads() * TASKS_PER_THREAD) };
    let mut chunks = results.each_mut().map(|it| it.as_slice_mut().expect("it is contiguous").chunks_mut(rows * width));
    let mut next = || chunks.each_mut().map(|chunks| chunks.next().expect("there is a chunk for each task"));
    let mut tasks: Vec<_> = (0..height.div_ceil(rows)).map(|_| next()).collect();
    pool.chunks(&mut tasks, 1, |task, parts| {
        multiversion(
            pool.isa(),
            #[inline(always)]
            || fill(task * rows, parts[0].each_mut().map(|part| &mut **part)),
        );
    });
    results
}

struct Bench {
    device: Device,
    /// Of one thread, and of all.
    pools: [ThreadPool; 2],
}

impl Bench {
    /// Checks that all give the same bits, and times them in turns. The result is the cells of a row.
    fn compare<O: Outputs + PartialEq>(
        &self,
        model: Model,
        inputs: impl Inputs + Copy,
        by_hand: impl Fn(&ThreadPool) -> O,
        built_in: Option<Model>,
    ) -> Result<String> {
        let mut calls: Vec<Call<O>> = self.pools.iter().map(|pool| Box::new(|| by_hand(pool)) as Call<O>).collect();
        for model in [model].into_iter().chain(built_in) {
            let mut session = InferenceSession::new(model, &self.device)?;
            assert!(session.call::<O>(inputs)? == by_hand(&self.pools[0]), "the results differ");
            calls.push(Box::new(move || session.call(inputs).expect("it has run before")));
        }
        let mut turns = vec![Vec::new(); calls.len()];
        for _ in 0..ROUNDS {
            calls.iter_mut().zip(&mut turns).for_each(|(call, turns)| turns.push(turn(call)));
        }
        let times: Vec<_> = turns.into_iter().map(median).collect();
        let beside = |other: f64| format!("{} | {:.2}", microseconds(other), times[2] / other);
        let built_in = times.get(3).map_or_else(|| " |".into(), |&time| beside(time));
        Ok(format!("{} | {} | {built_in}", microseconds(times[2]), beside(times[0].min(times[1]))))
    }
}

/// The mean time of a call, in seconds.
fn turn<O>(call: &mut Call<O>) -> f64 {
    // The last turn's threads stop spinning.
    std::thread::sleep(Duration::from_millis(1));
    let (start, mut calls) = (Instant::now(), 0);
    while start.elapsed() < TURN {
        (0..8).for_each(|_| drop(black_box(call())));
        calls += 8;
    }
    start.elapsed().as_secs_f64() / f64::from(calls)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn microseconds(seconds: f64) -> String {
    let time = seconds * 1e6;
    format!("{time:.*} µs", (2.0 - time.log10().floor()).clamp(0.0, 2.0) as usize)
}
