//! `Compute` on threads, and with scratch memory.

use popart::ndarray::Axis;
use popart::prelude::*;
use popart::{Error, ErrorKind, Result, Scratch};

use super::run;
use crate::common::assert_fails;

/// Each row's running sums, from the right, and its total. A row that starts with -1 is refused, and one with -2 fatal.
#[custom_op(signature = (x: f32[n, d]) -> (f32[n, d], f32[n]))]
struct Suffixes;

impl Compute for Suffixes {
    fn scratch(&self, x: TensorInfo) -> Scratch {
        Scratch::new().shared::<f64>(x.elements()).per_thread::<f64>(x.shape()[1] + 1)
    }

    fn compute(&self, x: Operand, (mut y, mut totals): (OperandMut, OperandMut)) -> Result<()> {
        let (threads, width) = (x.threads(), x.shape()[1]);
        let wide = threads.scratch::<f64>()?;
        threads.for_each(wide.chunks_mut(100).zip(x.as_slice::<f32>()?.chunks(100)), |(wide, x)| {
            wide.iter_mut().zip(x).for_each(|(wide, &x)| *wide += f64::from(x));
        })?;
        let rows =
            wide.chunks(width).zip(y.as_slice_mut::<f32>()?.chunks_mut(width)).zip(totals.as_slice_mut::<f32>()?);
        threads.for_each_with_scratch(rows.enumerate(), |(number, ((x, y), total)), sums: &mut [f64]| {
            assert!(x[0] != -2.0, "row {number} is fatal");
            (0..width).rev().for_each(|i| sums[i] += sums[i + 1] + x[i]);
            y.iter_mut().zip(&*sums).for_each(|(y, &sum)| *y = sum as f32);
            *total = sums[0] as f32;
            if x[0] == -1.0 { Err(Error::new(format!("row {number} is refused"))) } else { Ok(()) }
        })
    }
}

/// The positive elements, and zeros that nothing writes.
#[custom_op(signature = (x: f32[n]) -> (f32[n], bool[n]))]
struct Sparse {
    chunk: usize,
}

impl Compute for Sparse {
    fn compute(&self, x: Operand, (mut y, _): (OperandMut, OperandMut)) -> Result<()> {
        let x = x.as_slice::<f32>()?;
        for _ in 0..2 {
            y.for_each_chunk(self.chunk, |start, y: &mut [f32]| {
                y.iter_mut().zip(&x[start..]).filter(|(_, x)| **x > 0.0).for_each(|(y, x)| *y += x / 2.0);
            })?;
        }
        Ok(())
    }
}

graph! {
    fn summed(x: f32[n, d]) -> (f32[n, d], f32[n]) {
        suffixes(x)
    }

    fn rectified(x: f32[n], chunk: usize) -> f32[n] {
        // The first results leave the arena dirty for the later ones.
        let (y, flags) = sparse(-sparse(abs(x) + 1.0, chunk).0 * 0.0 + x, chunk);
        select(flags, -1.0, y)
    }
}

type Sums = (Array2<f32>, Array1<f32>);

#[test]
fn loops_and_scratch_give_the_same_on_any_threads() -> Result<()> {
    for shape in [[1, 1], [0, 3], [50, 300], [10_000, 3]] {
        let x = Array2::from_shape_fn(shape, |(row, column)| ((row + column * 5) % 9) as f32);
        let suffixes = Array2::from_shape_fn(shape, |(row, column)| x.row(row).iter().skip(column).sum::<f32>());
        let expected = (suffixes, x.sum_axis(Axis(1)));
        assert_eq!(run::<Sums>(summed::model(), &x)?, expected);
        for threads in [1, 5] {
            let mut session = InferenceSession::new(summed::model(), &Device::cpu().with_threads(threads))?;
            (0..3).try_for_each(|_| session.call::<Sums>(&x).map(|found| assert_eq!(found, expected)))?;
        }
    }
    Ok(())
}

#[test]
fn outputs_start_as_zeros_however_they_are_reached() -> Result<()> {
    for (length, chunk) in [(0, 0), (10, 3), (10, usize::MAX >> 1), (100_000, 777)] {
        let x = Array1::from_shape_fn(length, |index| (index % 7) as f32 - 3.0);
        assert_eq!(run::<Array1<f32>>(rectified::model(chunk), &x)?, x.mapv(|x| x.max(0.0)));
    }
    assert_fails(run::<Array1<f32>>(rectified::model(0), &array![1f32]), &["sparse: a chunk must have an element"]);
    Ok(())
}

#[test]
fn the_first_items_error_or_panic_is_the_calls() -> Result<()> {
    let mut session = InferenceSession::new(summed::model(), &Device::cpu().with_threads(3))?;
    let mut x = Array2::<f32>::ones((900, 50));
    (x[[880, 0]], x[[500, 0]]) = (-1.0, -2.0);
    assert_fails(session.call::<Sums>(&x), &["suffixes: panicked: row 500 is fatal", file!()]);
    x[[499, 0]] = -1.0;
    assert_fails(session.call::<Sums>(&x), &["suffixes: row 499 is refused", file!()]);
    assert_eq!(session.call::<Sums>(Array2::<f32>::ones((900, 50)))?.1, Array1::from_elem(900, 50.0));
    Ok(())
}

#[test]
fn scratch_is_asked_for_and_counted() {
    #[custom_op(signature = (x: f32[]) -> f32[])]
    struct Greedy {
        elements: Option<usize>,
    }
    impl Compute for Greedy {
        fn scratch(&self, _: TensorInfo) -> Scratch {
            self.elements.map_or(Scratch::new(), |elements| Scratch::new().shared::<f32>(elements))
        }

        fn compute(&self, x: Operand, _: OperandMut) -> Result<()> {
            x.threads().scratch::<f32>().and(x.threads().scratch::<f32>()).map(drop)
        }
    }
    graph! {
        fn using(x: f32[], elements: Option<usize>) -> f32[] {
            greedy(x, elements = elements)
        }
    }
    let call = |elements| {
        let mut options = SessionOptions::default();
        options.memory_budget = Some(1 << 20);
        InferenceSession::builder(using::model(elements), &Device::cpu()).options(options).build()?.call::<f32>(1f32)
    };
    assert_fails(call(None), &["greedy: it has no scratch memory", "`Compute::scratch`"]);
    assert_fails(call(Some(10)), &["taken already"]);
    for elements in [1 << 20, usize::MAX >> 1] {
        assert_eq!(call(Some(elements)).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}
