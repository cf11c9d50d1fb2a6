//! Sampling images at points, by a filter whose weights are polynomials.

use crate::partition::parts;
use crate::real::{Real, with_real};
use crate::scratch::{bytes_for, elements, elements_mut, take};
use crate::size::product;
use crate::taps::{MIN_TASK_ELEMENTS, gather, scatter};
use crate::threads::Disjoint;
use crate::{DataType, ThreadPool, multiversion};

/// The most spatial axes that an image can have.
pub const MAX_AXES: usize = 4;
/// The points whose taps are worked out together, in vectors.
const BLOCK: usize = 64;

/// What lies beyond the ends of an axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outside {
    /// Zeros.
    Zeros,
    /// The element at that end.
    Border,
    /// The axis again, mirrored.
    Reflection {
        /// How far the mirrors are beyond the outermost centres.
        margin: f64,
    },
}

/// How one axis is read.
#[derive(Clone, Debug)]
pub struct Sampler {
    /// How many elements it has.
    pub length: usize,
    /// What lies beyond those.
    pub outside: Outside,
    /// The weight of each tap, as a polynomial in the coordinate's fraction, with the highest power first. The taps are
    /// neighbours, of which the first half, rounded up, are at or below the coordinate.
    pub weights: Vec<Vec<f64>>,
}

impl Sampler {
    /// How far a tap is from the element at or below the coordinate.
    pub fn offset(&self, tap: usize) -> f64 {
        tap as f64 - ((self.weights.len() - 1) / 2) as f64
    }

    /// The element that a tap reads at each coordinate, and its weight.
    #[inline(always)]
    fn tap<T: Real>(&self, tap: usize, coordinates: &[T; BLOCK]) -> ([u32; BLOCK], [T; BLOCK]) {
        let (mut places, mut weights, last) = ([T::ZERO; BLOCK], [T::ZERO; BLOCK], self.length - 1);
        (0..BLOCK).for_each(|at| places[at] = coordinates[at].floor());
        for &term in &self.weights[tap] {
            (0..BLOCK).for_each(|at| weights[at] = weights[at] * (coordinates[at] - places[at]) + T::of(term));
        }
        places.iter_mut().for_each(|place| *place += T::of(self.offset(tap)));
        match self.outside {
            Outside::Zeros => (0..BLOCK).for_each(|at| {
                let is_inside = (places[at] >= T::ZERO) & (places[at] <= T::of(last as f64));
                weights[at] = if is_inside { weights[at] } else { T::ZERO };
            }),
            Outside::Border => {}
            Outside::Reflection { margin } => {
                let (span, margin) = (T::of(last as f64 + 2.0 * margin), T::of(margin));
                for place in &mut places {
                    let (shifted, period) = (*place + margin, span + span);
                    *place = span - margin - (shifted - (shifted / period).floor() * period - span).abs();
                }
            }
        }
        let mut indices = [0; BLOCK];
        (0..BLOCK).for_each(|at| indices[at] = places[at].to_index().min(last as u32));
        (indices, weights)
    }
}

/// Reads `[batch, groups, pixels, lanes]` at the points of `[axes, batch, points]`, as `[batch, groups, points, lanes]`.
///
/// The channels are either the groups or the lanes. Coordinates count elements, and there are fewer than 2³¹ pixels.
#[derive(Clone, Copy, Debug)]
pub struct Sampling<'a> {
    /// `f32` or `f64`.
    pub data_type: DataType,
    /// One for each spatial axis.
    pub axes: &'a [Sampler],
    /// The shape of the values at the points.
    pub shape: [usize; 4],
}

/// For each corner of the cells that a block of points lie in, the pixels and their weights.
struct Corners<'a, T> {
    pixels: &'a mut [[u32; BLOCK]],
    weights: &'a mut [[T; BLOCK]],
}

impl<'a, T: Real> Corners<'a, T> {
    #[inline(always)]
    fn new(count: usize, mut scratch: &'a mut [u8]) -> Self {
        let pixels = take(&mut scratch, count * BLOCK).as_chunks_mut().0;
        Self { pixels, weights: take(&mut scratch, count * BLOCK).as_chunks_mut().0 }
    }

    #[inline(always)]
    fn taps(&self, point: usize, lanes: usize) -> impl Iterator<Item = (usize, T)> + Clone {
        let tap =
            move |(pixels, weights): (&[u32; BLOCK], &[T; BLOCK])| (pixels[point] as usize * lanes, weights[point]);
        self.pixels.iter().zip(&*self.weights).map(tap)
    }
}

fn corner_count(axes: &[Sampler]) -> usize {
    axes.iter().map(|axis| axis.weights.len()).product()
}

impl Sampling<'_> {
    fn pixels(&self) -> usize {
        product(self.axes.iter().map(|axis| axis.length))
    }

    /// The scratch space that each thread needs.
    pub fn worker_bytes(axes: &[Sampler]) -> usize {
        bytes_for::<u32>(corner_count(axes) * BLOCK) + bytes_for::<f64>(corner_count(axes) * BLOCK)
    }

    /// Finds the corners of `count` points, from number `first` among those of all the images.
    #[inline(always)]
    fn locate<T: Real>(&self, coordinates: &[T], first: usize, count: usize, corners: &mut Corners<'_, T>) {
        (corners.pixels[0], corners.weights[0]) = ([0; BLOCK], [T::ONE; BLOCK]);
        let mut known = 1;
        for (axis, coordinates) in self.axes.iter().zip(coordinates.chunks_exact(self.shape[0] * self.shape[2])) {
            let mut block = [T::ZERO; BLOCK];
            block[..count].copy_from_slice(&coordinates[first..][..count]);
            // The first tap replaces the corners that the others are made from, so it comes last.
            for tap in (0..axis.weights.len()).rev() {
                let (places, weights) = axis.tap(tap, &block);
                for corner in 0..known {
                    let (mut pixels, mut products) = (corners.pixels[corner], corners.weights[corner]);
                    (0..BLOCK).for_each(|at| pixels[at] = pixels[at] * axis.length as u32 + places[at]);
                    (0..BLOCK).for_each(|at| products[at] = products[at] * weights[at]);
                    (corners.pixels[tap * known + corner], corners.weights[tap * known + corner]) = (pixels, products);
                }
            }
            known *= axis.weights.len();
        }
    }

    /// Writes the values at the points.
    pub fn sample(&self, pool: &ThreadPool, [images, coordinates]: [&[u8]; 2], values: &mut [u8], scratch: &mut [u8]) {
        if images.is_empty() || values.is_empty() {
            return values.fill(0);
        }
        let ([batch, groups, points, lanes], plane) = (self.shape, self.pixels() * self.shape[3]);
        let task_points = (MIN_TASK_ELEMENTS / (groups * lanes).max(8)).max(1).next_multiple_of(BLOCK);
        let tasks = points.div_ceil(task_points);
        with_real!(self.data_type, T => {
            let (images, values) = (elements::<T>(images), Disjoint::new(elements_mut::<T>(values)));
            pool.run_with_scratch(batch * tasks, scratch, Self::worker_bytes(self.axes), |task, scratch| {
                multiversion(pool.isa(), #[inline(always)] || {
                    let (image, start) = (task / tasks, task % tasks * task_points);
                    let mut corners = Corners::<T>::new(corner_count(self.axes), scratch);
                    for block in parts(start..points.min(start + task_points), BLOCK) {
                        self.locate(elements(coordinates), image * points + block.start, block.len(), &mut corners);
                        for group in image * groups..(image + 1) * groups {
                            // SAFETY: no other task has these points of this image.
                            let values = unsafe { values.slice((group * points + block.start) * lanes, block.len() * lanes) };
                            let pixels = &images[group * plane..][..plane];
                            for (point, sums) in (0..BLOCK).zip(values.chunks_exact_mut(lanes)) {
                                gather(sums, pixels, corners.taps(point, lanes), false);
                            }
                        }
                    }
                });
            });
        });
    }

    /// The adjoint of [`Self::sample`]: writes the images that are the sums of the values, spread over their taps.
    pub fn splat(&self, pool: &ThreadPool, [values, coordinates]: [&[u8]; 2], images: &mut [u8], scratch: &mut [u8]) {
        if images.is_empty() || values.is_empty() {
            return images.fill(0);
        }
        let ([_, groups, points, lanes], plane) = (self.shape, self.pixels() * self.shape[3]);
        with_real!(self.data_type, T => {
            let (values, images) = (elements::<T>(values), elements_mut::<T>(images));
            pool.chunks_with_scratch(images, plane, scratch, Self::worker_bytes(self.axes), |group, pixels, scratch| {
                multiversion(pool.isa(), #[inline(always)] || {
                    let mut corners = Corners::<T>::new(corner_count(self.axes), scratch);
                    pixels.fill(T::ZERO);
                    for block in parts(0..points, BLOCK) {
                        let first = group / groups * points + block.start;
                        self.locate(elements(coordinates), first, block.len(), &mut corners);
                        let values = &values[(group * points + block.start) * lanes..][..block.len() * lanes];
                        for (point, values) in (0..BLOCK).zip(values.chunks_exact(lanes)) {
                            scatter(values, pixels, corners.taps(point, lanes));
                        }
                    }
                });
            });
        });
    }
}
