//! Loops that measure peak FLOP/s and memory bandwidth, the two limits of the roofline model, for benchmarks.

use crate::ThreadPool;
use crate::vector::{Vector, rows, vectorised};

/// How many independent sums hide the latency of a multiply-add, and still fit in registers.
const ACCUMULATORS: usize = 12;
/// The elements of a stream that a thread takes at a time.
const STREAM_TASK: usize = 1 << 16;

/// Does about `count` multiply-adds of `f32` in registers, shared among the threads.
pub fn multiply_adds(pool: &ThreadPool, count: usize) {
    pool.run(pool.threads(), |_, _| {
        // SAFETY: there is an `Isa`.
        unsafe {
            vectorised!(pool.isa(), V => {
                let (half, mut sums) = std::hint::black_box((V::splat(0.5), [V::splat(1.0); ACCUMULATORS]));
                for _ in 0..count / (pool.threads() * ACCUMULATORS * V::LANES) {
                    for sum in &mut sums {
                        *sum = sum.mul_add(half, half);
                    }
                }
                std::hint::black_box(sums.map(rows::first));
            });
        }
    });
}

/// Reads three arrays and writes `a * b + c` to a fourth.
pub fn stream(pool: &ThreadPool, inputs: [&[f32]; 3], result: &mut [f32]) {
    pool.chunks(result, STREAM_TASK, |task, result| {
        let [a, b, c] = inputs.map(|input| &input[task * STREAM_TASK..]);
        // SAFETY: there is an `Isa`.
        unsafe {
            vectorised!(pool.isa(), V => for (((result, a), b), c) in result.iter_mut().zip(a).zip(b).zip(c) {
                *result = a * b + c;
            });
        }
    });
}
