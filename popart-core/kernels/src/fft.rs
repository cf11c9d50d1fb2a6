//! The fast Fourier transform of rows of any length, by RustFFT: mixed radix, with Rader's and Bluestein's for large primes.

use std::sync::Arc;

use rustfft::num_complex::Complex;
use rustfft::{FftDirection, FftNum, FftPlanner};

use crate::real::Real;
use crate::scratch::{bytes_for, elements, elements_mut, take};
use crate::threads::Disjoint;
use crate::{DataType, ThreadPool, multiversion};

/// The elements of the rows that make a task. They stay in L1 between the passes over them.
const TASK_ELEMENTS: usize = 1 << 11;

/// A planned transform. It holds its twiddle factors.
pub struct Fft(Box<dyn Transform>);

trait Transform: Send + Sync {
    fn worker_bytes(&self) -> usize;
    fn run(&self, pool: &ThreadPool, input: [&[u8]; 2], scale: f64, results: [&mut [u8]; 2], scratch: &mut [u8]);
}

impl Fft {
    /// Plans the transform of rows of `f32` or `f64`. The inverse differs only in the sign of its exponent.
    pub fn new(data_type: DataType, length: usize, is_inverse: bool) -> Self {
        let direction = if is_inverse { FftDirection::Inverse } else { FftDirection::Forward };
        Self(match data_type {
            DataType::F32 => Box::new(Plan(FftPlanner::<f32>::new().plan_fft(length.max(1), direction))),
            _ => Box::new(Plan(FftPlanner::<f64>::new().plan_fft(length.max(1), direction))),
        })
    }

    /// The scratch space that each thread needs.
    pub fn worker_bytes(&self) -> usize {
        self.0.worker_bytes()
    }

    /// Writes the real and imaginary parts of each row's transform, times `scale`. An empty imaginary input is zeros.
    pub fn run(&self, pool: &ThreadPool, input: [&[u8]; 2], scale: f64, results: [&mut [u8]; 2], scratch: &mut [u8]) {
        self.0.run(pool, input, scale, results, scratch);
    }
}

struct Plan<T>(Arc<dyn rustfft::Fft<T>>);

impl<T: Real + FftNum> Plan<T> {
    fn task_elements(&self) -> usize {
        TASK_ELEMENTS.next_multiple_of(self.0.len())
    }
}

impl<T: Real + FftNum> Transform for Plan<T> {
    fn worker_bytes(&self) -> usize {
        bytes_for::<[T; 2]>(self.task_elements()) + bytes_for::<[T; 2]>(self.0.get_inplace_scratch_len())
    }

    fn run(&self, pool: &ThreadPool, input: [&[u8]; 2], scale: f64, results: [&mut [u8]; 2], scratch: &mut [u8]) {
        let ([real, imaginary], [real_results, imaginary_results]) =
            (input.map(elements::<T>), results.map(elements_mut::<T>));
        let (chunk, scale, imaginary_results) = (self.task_elements(), T::of(scale), Disjoint::new(imaginary_results));
        pool.chunks_with_scratch(real_results, chunk, scratch, self.worker_bytes(), |task, reals, mut scratch| {
            // SAFETY: each task has the imaginary parts of its own real ones.
            let (start, imaginaries) = (task * chunk, unsafe { imaginary_results.slice(task * chunk, reals.len()) });
            let rows = complex(take(&mut scratch, reals.len()));
            multiversion(
                pool.isa(),
                #[inline(always)]
                || {
                    let pairs = rows.iter_mut().zip(&real[start..]);
                    match imaginary.is_empty() {
                        true => pairs.for_each(|(z, &re)| *z = Complex { re, im: T::ZERO }),
                        false => pairs.zip(&imaginary[start..]).for_each(|((z, &re), &im)| *z = Complex { re, im }),
                    }
                    self.0.process_with_scratch(
                        rows,
                        complex(take(&mut &mut *scratch, self.0.get_inplace_scratch_len())),
                    );
                    for ((re, im), z) in reals.iter_mut().zip(&mut *imaginaries).zip(&*rows) {
                        (*re, *im) = (z.re * scale, z.im * scale);
                    }
                },
            );
        });
    }
}

fn complex<T>(pairs: &mut [[T; 2]]) -> &mut [Complex<T>] {
    // SAFETY: `Complex` is `repr(C)`, and documented to be laid out as an array of its two parts.
    unsafe { std::slice::from_raw_parts_mut(pairs.as_mut_ptr().cast(), pairs.len()) }
}
