//! Pooling the bins of regions of interest, as RoIAlign and RoIPool do.

use crate::lines::extreme::beats;
use crate::real::{Real, with_real};
use crate::scratch::{bytes_for, elements, elements_mut, take};
use crate::taps::{MIN_TASK_ELEMENTS, gather, scatter};
use crate::threads::Disjoint;
use crate::{DataType, ThreadPool, multiversion};

/// The most taps along one axis of a bin that are worked on at once.
const BATCH: usize = 32;

/// Pools images of `[batch, groups, height, width, lanes]` into `[regions, channels, rows, columns]` bins.
///
/// The channels are either the groups or the lanes. Along each axis, a bin has evenly spaced samples, which are told by
/// three numbers: where it starts, the distance between them, and how many they are. The first is half that distance in.
#[derive(Clone, Copy, Debug)]
pub struct RegionPooling<'a> {
    /// `f32` or `f64`.
    pub data_type: DataType,
    /// The shape of the images.
    pub shape: [usize; 5],
    /// A region's rows and columns of bins.
    pub bins: [usize; 2],
    /// The image of each region.
    pub images: &'a [i64],
    /// The samples of `[regions, rows]`, and of `[regions, columns]`.
    pub samples: [&'a [u8]; 2],
    /// Whether a sample reads the two elements around it, and not only the one at or below it.
    pub is_linear: bool,
}

/// Some of the taps along one axis of a bin.
struct Taps<T> {
    list: [(usize, T); BATCH],
    count: usize,
    /// Whether taps at one place become one. A sum allows that, which leaves a quarter of the pixels to read.
    merges: bool,
}

impl<T: Real> Taps<T> {
    #[inline(always)]
    fn push(&mut self, place: usize, weight: T) {
        let latest = &mut self.list[self.count.saturating_sub(2)..self.count];
        match latest.iter_mut().find(|tap| self.merges && tap.0 == place) {
            Some(tap) => tap.1 += weight,
            None if self.merges && weight == T::ZERO => {}
            None => (self.list[self.count], self.count) = ((place, weight), self.count + 1),
        }
    }

    /// Takes the taps of as many of the samples from `next` on as there is room for. Says whether there were any.
    #[inline(always)]
    fn refill(&mut self, [start, step, count]: [T; 3], next: &mut u32, length: usize, is_linear: bool) -> bool {
        let (count, last, first) = (count.to_index(), length - 1, *next);
        self.count = 0;
        while *next < count && self.count + 2 <= BATCH {
            let at = start + (T::of((*next).into()) + T::of(0.5)) * step;
            let below = last.min(at.to_index() as usize);
            *next += 1;
            if !is_linear {
                self.push(below, T::ONE);
                continue;
            }
            // A sample within a pixel of the image reads its edge. One further out reads zero.
            let is_near = at >= -T::ONE && at <= T::of(length as f64);
            let fraction = if at > T::ZERO && below < last { at - T::of(below as f64) } else { T::ZERO };
            self.push(below, if is_near { T::ONE - fraction } else { T::ZERO });
            self.push(last.min(below + 1), if is_near { fraction } else { T::ZERO });
        }
        first < count
    }
}

/// The taps of both axes, and then those of the pixels.
struct Workspace<T> {
    axes: [Taps<T>; 2],
    pixels: [(usize, T); BATCH * BATCH],
}

impl<T: Real> Workspace<T> {
    fn new(merges: bool) -> Self {
        let taps = || Taps { list: [(0, T::ZERO); BATCH], count: 0, merges };
        Self { axes: [taps(), taps()], pixels: [(0, T::ZERO); BATCH * BATCH] }
    }
}

impl RegionPooling<'_> {
    /// The scratch space that each thread needs, for this many channels.
    pub fn worker_bytes(channels: usize) -> usize {
        bytes_for::<f64>(channels).saturating_mul(3)
    }

    fn channels(&self) -> usize {
        self.shape[1] * self.shape[4]
    }

    fn bin_count(&self) -> usize {
        self.bins[0] * self.bins[1]
    }

    /// The elements of one group of one image.
    fn plane(&self) -> usize {
        self.shape[2..].iter().product()
    }

    /// How many regions make a task.
    fn task_regions(&self) -> usize {
        (MIN_TASK_ELEMENTS / 4).div_ceil(self.channels().max(8) * self.bin_count())
    }

    /// Gives `visit` the pixels of a bin and their weights, a batch at a time.
    #[inline(always)]
    fn visit<T: Real>(
        &self,
        (region, bin): (usize, usize),
        Workspace { axes: [rows, columns], pixels }: &mut Workspace<T>,
        mut visit: impl FnMut(&[(usize, T)]),
    ) {
        let ([_, _, height, width, _], place) = (self.shape, [bin / self.bins[1], bin % self.bins[1]]);
        let samples =
            |axis: usize| elements::<T>(self.samples[axis]).as_chunks().0[region * self.bins[axis] + place[axis]];
        let (down, across, mut next_row) = (samples(0), samples(1), 0);
        // A mean's divisor goes into its weights.
        let scale = if rows.merges { T::ONE / (down[2] * across[2]) } else { T::ONE };
        while rows.refill(down, &mut next_row, height, self.is_linear) {
            let mut next_column = 0;
            while columns.refill(across, &mut next_column, width, self.is_linear) {
                for (index, &(row, outer)) in rows.list[..rows.count].iter().enumerate() {
                    let taps = pixels[index * columns.count..].iter_mut().zip(&columns.list[..columns.count]);
                    taps.for_each(|(tap, &(column, inner))| *tap = (row * width + column, outer * inner * scale));
                }
                visit(&pixels[..rows.count * columns.count]);
            }
        }
    }

    /// The groups of a region's image.
    #[inline(always)]
    fn groups<'i, T>(&self, images: &'i [T], region: usize) -> std::slice::ChunksExact<'i, T> {
        let elements = self.shape[1] * self.plane();
        images[self.images[region] as usize * elements..][..elements].chunks_exact(self.plane())
    }

    /// Writes the mean of each bin's samples, or zero if it has none.
    pub fn means(&self, pool: &ThreadPool, images: &[u8], result: &mut [u8], scratch: &mut [u8]) {
        if images.is_empty() || result.is_empty() {
            return result.fill(0);
        }
        let (channels, bins, lanes) = (self.channels(), self.bin_count(), self.shape[4]);
        let (chunk, worker_bytes) = (self.task_regions() * channels * bins, Self::worker_bytes(channels));
        with_real!(self.data_type, T => {
            pool.chunks_with_scratch(elements_mut::<T>(result), chunk, scratch, worker_bytes, |task, result, mut scratch| {
                let (sums, mut workspace) = (take::<T>(&mut scratch, channels), Workspace::new(true));
                multiversion(pool.isa(), #[inline(always)] || {
                    for (region, result) in (task * self.task_regions()..).zip(result.chunks_exact_mut(channels * bins)) {
                        let groups = self.groups(elements::<T>(images), region);
                        for bin in 0..bins {
                            sums.fill(T::ZERO);
                            self.visit((region, bin), &mut workspace, #[inline(always)] |taps| {
                                for (sums, pixels) in sums.chunks_exact_mut(lanes).zip(groups.clone()) {
                                    gather(sums, pixels, taps.iter().map(|&(at, weight)| (at * lanes, weight)), true);
                                }
                            });
                            result.chunks_exact_mut(bins).zip(&*sums).for_each(|(means, &sum)| means[bin] = sum);
                        }
                    }
                });
            });
        });
    }

    /// The adjoint of [`Self::means`]: writes the images that are the sums of the bins' values, spread over their taps.
    pub fn spread(&self, pool: &ThreadPool, values: &[u8], images: &mut [u8], scratch: &mut [u8]) {
        if images.is_empty() || values.is_empty() {
            return images.fill(0);
        }
        let ([_, groups, _, _, lanes], bins) = (self.shape, self.bin_count());
        let worker_bytes = Self::worker_bytes(self.channels());
        with_real!(self.data_type, T => {
            let images = elements_mut::<T>(images);
            pool.chunks_with_scratch(images, self.plane(), scratch, worker_bytes, |task, pixels, mut scratch| {
                let (shares, mut workspace) = (take::<T>(&mut scratch, lanes), Workspace::new(true));
                multiversion(pool.isa(), #[inline(always)] || {
                    pixels.fill(T::ZERO);
                    for region in (0..self.images.len()).filter(|&it| self.images[it] as usize == task / groups) {
                        let values = &elements::<T>(values)[(region * groups + task % groups) * lanes * bins..];
                        for bin in 0..bins {
                            shares.iter_mut().zip(values.chunks_exact(bins)).for_each(|(share, all)| *share = all[bin]);
                            self.visit((region, bin), &mut workspace, #[inline(always)] |taps| {
                                scatter(shares, pixels, taps.iter().map(|&(at, weight)| (at * lanes, weight)));
                            });
                        }
                    }
                });
            });
        });
    }

    /// Finds each bin's first tap whose weighted value is the largest, or NaN. Writes its weight, and its `i64` place in
    /// `[batch, channels, height, width]`. A bin with no samples gets zeros.
    pub fn maxima(&self, pool: &ThreadPool, images: &[u8], [places, weights]: [&mut [u8]; 2], scratch: &mut [u8]) {
        if images.is_empty() || places.is_empty() {
            return [places, weights].into_iter().for_each(|result| result.fill(0));
        }
        let (channels, bins, lanes) = (self.channels(), self.bin_count(), self.shape[4]);
        let (chunk, worker_bytes) = (self.task_regions() * channels * bins, Self::worker_bytes(channels));
        with_real!(self.data_type, T => {
            let (places, weights) = (elements_mut::<i64>(places), Disjoint::new(elements_mut::<T>(weights)));
            pool.chunks_with_scratch(places, chunk, scratch, worker_bytes, |task, places, mut scratch| {
                // SAFETY: each task has the weights of its own places.
                let weights = unsafe { weights.slice(task * chunk, places.len()) };
                let [best, factors] = [(); 2].map(|()| take::<T>(&mut scratch, channels));
                let (winners, mut workspace) = (take::<u32>(&mut scratch, channels), Workspace::new(false));
                multiversion(pool.isa(), #[inline(always)] || for at in 0..places.len() / channels {
                    let (region, bin) = (task * self.task_regions() + at / bins, at % bins);
                    best.fill(T::NEG_INFINITY);
                    factors.fill(T::ZERO);
                    winners.fill(u32::MAX);
                    self.visit((region, bin), &mut workspace, #[inline(always)] |taps| {
                        for (group, pixels) in self.groups(elements::<T>(images), region).enumerate() {
                            let own = group * lanes..(group + 1) * lanes;
                            contest(pixels, taps, &mut best[own.clone()], &mut factors[own.clone()], &mut winners[own]);
                        }
                    });
                    for channel in 0..channels {
                        let plane = (self.images[region] as usize * channels + channel) * self.shape[2] * self.shape[3];
                        let index = (at / bins * channels + channel) * bins + bin;
                        let place = if winners[channel] == u32::MAX { 0 } else { plane + winners[channel] as usize };
                        (places[index], weights[index]) = (place as i64, factors[channel]);
                    }
                });
            });
        });
    }
}

/// Keeps each lane's largest weighted value so far, with the weight and the pixel that gave it.
#[inline(always)]
fn contest<T: Real>(pixels: &[T], taps: &[(usize, T)], best: &mut [T], weights: &mut [T], winners: &mut [u32]) {
    let lanes = best.len();
    let (weights, winners) = (&mut weights[..lanes], &mut winners[..lanes]);
    // Too few to fill a vector. Each stays in a register, and most taps don't win.
    if lanes < 4 {
        for lane in 0..lanes {
            let mut leader = best[lane];
            for &(pixel, weight) in taps {
                let value = pixels[pixel * lanes + lane] * weight;
                if beats::<T, true>(value, leader) {
                    (leader, weights[lane], winners[lane]) = (value, weight, pixel as u32);
                }
            }
            best[lane] = leader;
        }
        return;
    }
    for &(pixel, weight) in taps {
        for (lane, &value) in pixels[pixel * lanes..][..lanes].iter().enumerate() {
            let wins = beats::<T, true>(value * weight, best[lane]);
            best[lane] = std::hint::select_unpredictable(wins, value * weight, best[lane]);
            weights[lane] = std::hint::select_unpredictable(wins, weight, weights[lane]);
            winners[lane] = std::hint::select_unpredictable(wins, pixel as u32, winners[lane]);
        }
    }
}
