//! Pooling, im2col and col2im on NCHW tensors, one plane (a channel of an image) at a time.

use bytemuck::Pod;
use half::{bf16, f16};

use super::geometry::Plane;
use crate::function::Reduction;
use crate::number::{Number, Sum, narrow, sum_type, with_number};
use crate::scratch::{CACHE_LINE, bytes_for, elements, elements_mut, take};
use crate::{DataType, ThreadPool, Window};

/// The fewest elements that are worth handing to another thread.
const MIN_TASK_ELEMENTS: usize = 1 << 15;

/// Shares out the planes of an input and of a result.
#[derive(Clone, Debug)]
struct Planes {
    plane: Plane,
    input_bytes: usize,
    result_bytes: usize,
    worker_bytes: usize,
    threads: usize,
}

/// Takes a plane's index, its input, its result, and scratch.
type PlaneWork<'a> = dyn Fn(usize, &[u8], &mut [u8], &mut [u8]) + Sync + 'a;

impl Planes {
    fn scratch_bytes(&self) -> usize {
        self.threads * self.worker_bytes
    }

    /// Calls `work` for each plane.
    fn run(&self, pool: &ThreadPool, input: &[u8], result: &mut [u8], scratch: &mut [u8], work: &PlaneWork<'_>) {
        let planes = MIN_TASK_ELEMENTS.div_ceil((self.plane.taps() * self.plane.positions()).max(1));
        let scratch = &mut scratch[..self.scratch_bytes()];
        let task_bytes = planes * self.result_bytes;
        pool.chunks_with_scratch(result, task_bytes, scratch, self.worker_bytes, |task, results, scratch| {
            for (index, result) in (task * planes..).zip(results.chunks_exact_mut(self.result_bytes)) {
                work(index, &input[index * self.input_bytes..][..self.input_bytes], result, scratch);
            }
        });
    }
}

fn bytes_for_sums(data_type: DataType, count: usize) -> usize {
    (count * sum_type(data_type).size()).next_multiple_of(CACHE_LINE)
}

/// The sum or the maximum of each window: `[n, c, spatial…]` to `[n, c, positions…]`. Padding takes no part.
#[derive(Clone, Debug)]
pub struct Pooling {
    planes: Planes,
    data_type: DataType,
    reduction: Reduction,
}

impl Pooling {
    /// Plans a `Sum` or a `Max` of numbers over planes of size `spatial`.
    pub fn new(data_type: DataType, reduction: Reduction, spatial: &[usize], window: &Window, threads: usize) -> Self {
        assert!(matches!(reduction, Reduction::Sum | Reduction::Max), "there is no pooling by {reduction:?}");
        let plane = Plane::new(window, spatial);
        let [input_bytes, result_bytes] = [plane.elements(), plane.positions()].map(|count| count * data_type.size());
        let worker_bytes = bytes_for_sums(data_type, plane.positions());
        Self { planes: Planes { plane, input_bytes, result_bytes, worker_bytes, threads }, data_type, reduction }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        self.planes.scratch_bytes()
    }

    /// Pools as many planes as `result` has.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], result: &mut [u8], scratch: &mut [u8]) {
        self.planes.run(pool, input, result, scratch, &|_, input, result, scratch| {
            with_number!(self.data_type, T => self.pool_plane::<T>(elements(input), result, scratch));
        });
    }

    fn pool_plane<T: Number>(&self, input: &[T], result: &mut [u8], mut scratch: &mut [u8]) {
        let plane = &self.planes.plane;
        let sums = take::<T::Sum>(&mut scratch, plane.positions());
        if self.reduction == Reduction::Max {
            sums.fill(Sum::LOWEST);
            plane.for_each_segment(|segment| segment.gather(sums, input, |max, x| *max = max.larger(x.widen())));
        } else {
            sums.fill(Default::default());
            plane.for_each_segment(|segment| segment.gather(sums, input, |sum, x| *sum = sum.plus(x.widen())));
        }
        narrow::<T>(sums, result);
    }
}

/// The gradient of the input of [`Pooling`] by `Max`. A window's first maximum takes all, and NaN counts as infinity.
#[derive(Clone, Debug)]
pub struct Unpool {
    planes: Planes,
    data_type: DataType,
}

impl Unpool {
    /// Plans the gradient of planes of floats of size `spatial`.
    pub fn new(data_type: DataType, spatial: &[usize], window: &Window, threads: usize) -> Self {
        let plane = Plane::new(window, spatial);
        let bytes = plane.elements() * data_type.size();
        let worker_bytes = bytes_for::<usize>(plane.positions()) + bytes_for_sums(data_type, plane.elements());
        Self { planes: Planes { plane, input_bytes: bytes, result_bytes: bytes, worker_bytes, threads }, data_type }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        self.planes.scratch_bytes()
    }

    /// Computes `result`, which has the shape of `input`, from the gradient of the `pooled` planes.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], pooled: &[u8], result: &mut [u8], scratch: &mut [u8]) {
        self.planes.run(pool, input, result, scratch, &|index, input, result, scratch| {
            let pooled = &pooled[index * self.planes.plane.positions() * self.data_type.size()..];
            match self.data_type {
                DataType::F16 => self.unpool_plane::<f16>(elements(input), elements(pooled), result, scratch),
                DataType::BF16 => self.unpool_plane::<bf16>(elements(input), elements(pooled), result, scratch),
                DataType::F32 => self.unpool_plane::<f32>(elements(input), elements(pooled), result, scratch),
                _ => self.unpool_plane::<f64>(elements(input), elements(pooled), result, scratch),
            }
        });
    }

    fn unpool_plane<T: Number + Into<f64>>(
        &self,
        input: &[T],
        pooled: &[T],
        result: &mut [u8],
        mut scratch: &mut [u8],
    ) {
        let plane = &self.planes.plane;
        let (winners, sums) = (take(&mut scratch, plane.positions()), take::<T::Sum>(&mut scratch, plane.elements()));
        // `min` turns NaN into infinity, and a window with no winner yet ranks as `None`, below everything.
        let rank = |element: usize| input.get(element).map(|&x| x.into().min(f64::INFINITY));
        winners.fill(usize::MAX);
        plane.for_each_segment(|segment| {
            for (winner, element) in
                winners[segment.positions].iter_mut().zip((segment.first..).step_by(segment.stride))
            {
                if rank(element) > rank(*winner) {
                    *winner = element;
                }
            }
        });
        sums.fill(Default::default());
        for (&winner, share) in winners.iter().zip(pooled).filter(|&(&winner, _)| winner != usize::MAX) {
            sums[winner] = sums[winner].plus(share.widen());
        }
        narrow::<T>(sums, result);
    }
}

/// im2col: `[n, c, spatial…]` to `[n, c, taps, positions…]`.
#[derive(Clone, Debug)]
pub struct Unfold {
    planes: Planes,
}

impl Unfold {
    /// Plans the unfolding of planes of size `spatial`, of any type.
    pub fn new(data_type: DataType, spatial: &[usize], window: &Window) -> Self {
        let plane = Plane::new(window, spatial);
        let [input_bytes, result_bytes] =
            [plane.elements(), plane.taps() * plane.positions()].map(|count| count * data_type.size());
        Self { planes: Planes { plane, input_bytes, result_bytes, worker_bytes: 0, threads: 0 } }
    }

    /// Unfolds as many planes as `result` has. `padding` is the one element that taps read outside the input.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], padding: &[u8], result: &mut [u8]) {
        self.planes.run(pool, input, result, &mut [], &|_, input, result, _| match padding.len() {
            1 => self.unfold_plane::<u8>(input, padding, result),
            2 => self.unfold_plane::<u16>(input, padding, result),
            4 => self.unfold_plane::<u32>(input, padding, result),
            _ => self.unfold_plane::<u64>(input, padding, result),
        });
    }

    fn unfold_plane<T: Pod>(&self, input: &[u8], padding: &[u8], result: &mut [u8]) {
        let (input, result, plane) = (elements::<T>(input), elements_mut::<T>(result), &self.planes.plane);
        let positions = plane.positions();
        result.fill(bytemuck::pod_read_unaligned(padding));
        plane
            .for_each_segment(|segment| segment.gather(&mut result[segment.tap * positions..], input, |to, x| *to = x));
    }
}

/// col2im, the adjoint of [`Unfold`], which sums overlapping windows: `[n, c, taps, positions…]` to `[n, c, spatial…]`.
#[derive(Clone, Debug)]
pub struct Fold {
    planes: Planes,
    data_type: DataType,
    takes_sums: bool,
}

impl Fold {
    /// Plans the folding of numbers into planes of size `spatial`.
    pub fn new(data_type: DataType, spatial: &[usize], window: &Window, threads: usize) -> Self {
        Self::from_type(data_type, data_type, Plane::new(window, spatial), threads)
    }

    /// A fold whose input is `data_type` or the type of its sums.
    pub(super) fn from_type(input: DataType, data_type: DataType, plane: Plane, threads: usize) -> Self {
        let (input_bytes, result_bytes) =
            (plane.taps() * plane.positions() * input.size(), plane.elements() * data_type.size());
        let worker_bytes = bytes_for_sums(data_type, plane.elements());
        let planes = Planes { plane, input_bytes, result_bytes, worker_bytes, threads };
        Self { planes, data_type, takes_sums: input == sum_type(data_type) }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        self.planes.scratch_bytes()
    }

    /// Folds as many planes as `result` has.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], result: &mut [u8], scratch: &mut [u8]) {
        self.planes.run(pool, input, result, scratch, &|_, input, result, mut scratch| {
            with_number!(self.data_type, wrapping T => {
                let sums = take(&mut scratch, self.planes.plane.elements());
                if self.takes_sums {
                    self.fold_plane::<<T as Number>::Sum>(elements(input), sums);
                } else {
                    self.fold_plane::<T>(elements(input), sums);
                }
                narrow::<T>(sums, result);
            });
        });
    }

    fn fold_plane<T: Number>(&self, input: &[T], sums: &mut [T::Sum]) {
        let positions = self.planes.plane.positions();
        sums.fill(Default::default());
        self.planes.plane.for_each_segment(|segment| {
            segment.scatter(&input[segment.tap * positions..], sums, |x, sum| *sum = sum.plus(x.widen()));
        });
    }
}
