//! Direct convolution and pooling of NCHW images, with vectors along the rows.
//!
//! This spares planar images the transposes to NHWC and back, and fills the vectors however few the channels are. A task
//! copies the input under a rectangle of positions into a [`Patch`], where each tap reads one contiguous run for the whole
//! rectangle. A tile of filters and positions then stays in registers through all the taps, as in a GEMM.

mod patch;

use std::ops::Range;

use super::ConvSpec;
use super::combine::{Combine, MaxPool, MulAdd, SumPool};
use crate::function::Reduction;
use crate::matmul::Epilogue;
use crate::matmul::microkernel::{MR, PostOps};
use crate::partition::{MIN_TASK_WORK, TASKS_PER_THREAD, even_part, parts};
use crate::scratch::{bytes_for, elements, elements_mut, take};
use crate::size::product;
use crate::threads::Disjoint;
use crate::vector::rows::for_vectors;
use crate::vector::{MAX_LANES, Vector, opaque, prefetch_for_write, vectorised};
use crate::{DataType, ThreadPool};
use patch::{Patch, Rectangle};

/// The most positions in a tile, and so the most by which one overshoots a run.
const TILE_POSITIONS: usize = 8 * MAX_LANES;
/// Copying an element in and out takes about as long as this many multiply-adds.
const COPY_COST: usize = 12;
/// How many elements ahead the output is fetched.
const WRITE_AHEAD: usize = 16 * MAX_LANES;

/// A planned convolution or pooling.
#[derive(Clone, Debug)]
pub struct Planar {
    patch: Patch,
    /// For a pooling, which has no filters.
    reduction: Option<Reduction>,
    /// The groups of the whole batch, and of one image.
    groups: [usize; 2],
    /// The filters of a group, and of a task.
    filters: [usize; 2],
    /// How many patches make a task.
    together: usize,
    threads: usize,
}

impl Planar {
    /// How many elements it copies of a channel for each that the positions' strides cover.
    pub fn copying_overhead(spec: &ConvSpec) -> f64 {
        Patch::new(spec).overhead()
    }

    /// Plans a convolution, or with a `Sum` or a `Max` the pooling that is a depthwise one's like. Panics unless it is of
    /// `f32`, has up to three spatial axes and isn't empty.
    pub fn new(spec: &ConvSpec, reduction: Option<Reduction>, threads: usize) -> Self {
        let is_pooling = matches!(reduction, Some(Reduction::Sum | Reduction::Max)) && spec.is_depthwise();
        assert!(spec.data_type == DataType::F32 && (reduction.is_none() || is_pooling), "there is no such window");
        assert!([spec.channels, spec.filters].iter().all(|&count| count > 0 && count.is_multiple_of(spec.groups)));
        let (patch, filters) = (Patch::new(spec).with_offsets(), spec.filters / spec.groups);
        let patches = product([spec.batch, spec.groups, patch.count()]);
        let work = product([patch.run(), filters, patch.offsets.len() + COPY_COST]);
        // Tasks that share a patch each copy it, so filters are shared out only if patches are too few.
        let shares = if patches < 2 * threads && work > MIN_TASK_WORK { threads } else { 1 };
        let together = MIN_TASK_WORK.div_ceil(work).max(patches / (16 * TASKS_PER_THREAD * threads));
        let (groups, filters) = ([spec.batch * spec.groups, spec.groups], [filters, filters.div_ceil(shares)]);
        Self { patch, reduction, groups, filters, together, threads }
    }

    /// The `f32`s of a patch, and those of each filter's sums.
    fn worker_parts(&self) -> [usize; 2] {
        [self.patch.elements() + TILE_POSITIONS, self.patch.run().next_multiple_of(TILE_POSITIONS) + MAX_LANES]
    }

    fn worker_bytes(&self) -> usize {
        let [patch, sums] = self.worker_parts();
        bytes_for::<f32>(patch) + bytes_for::<f32>(MR * sums)
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        product([self.threads, self.worker_bytes()])
    }

    /// Computes the output from `[input, filters]`. Its epilogue's bias has an element for each filter.
    pub fn run(
        &self,
        pool: &ThreadPool,
        operands: [&[u8]; 2],
        output: &mut [u8],
        scratch: &mut [u8],
        epilogue: &Epilogue<'_>,
    ) {
        let ([input, weights], output) = (operands.map(elements::<f32>), elements_mut::<f32>(output));
        let (Self { patch, groups: [all_groups, groups], filters: [filters, task_filters], .. }, depth) =
            (self, self.patch.offsets.len());
        let ([group_elements, positions], weighted) = (patch.extents(), usize::from(self.reduction.is_none()));
        let sizes =
            [[*all_groups, group_elements, 1], [groups * filters, depth, weighted], [*all_groups, *filters, positions]];
        assert_eq!([input.len(), weights.len(), output.len()], sizes.map(product), "an operand has the wrong size");
        assert!(
            epilogue.bias.is_none_or(|bias| bias.len() == groups * filters),
            "the bias needs an element for each filter"
        );
        Epilogue { bias: None, ..*epilogue }.check(all_groups * filters, positions);

        let (output, shares) = (Disjoint::new(output), filters.div_ceil(*task_filters));
        let (count, scratch) = (all_groups * patch.count(), &mut scratch[..self.scratch_bytes()]);
        pool.run_with_scratch(
            count.div_ceil(self.together) * shares,
            scratch,
            self.worker_bytes(),
            |task, mut scratch| {
                let ([patch_elements, stride], first) = (self.worker_parts(), task / shares * self.together);
                let (copy, sums) = (take::<f32>(&mut scratch, patch_elements), take::<f32>(&mut scratch, MR * stride));
                let own = task % shares * task_filters..(*filters).min((task % shares + 1) * task_filters);
                for number in first..count.min(first + self.together) {
                    let (group, rectangle) = (number / patch.count(), patch.rectangle(number % patch.count()));
                    let padding = if self.reduction == Some(Reduction::Max) { MaxPool::START } else { 0.0 };
                    patch.fill(
                        pool.isa(),
                        &input[group * group_elements..][..group_elements],
                        &rectangle,
                        padding,
                        copy,
                    );
                    for block in parts(own.clone(), even_part(own.len(), MR, 1)) {
                        let weights = &weights[(group % groups * filters + block.start) * depth * weighted..];
                        let tiles =
                            Tiles { copy, offsets: &patch.offsets, weights, run: patch.run_of(&rectangle), stride };
                        let planes = group * filters + block.start..group * filters + block.end;
                        // SAFETY: every size was checked, and no other task has this rectangle of these planes.
                        unsafe {
                            tiles.compute(pool, self.reduction, block.len(), sums);
                            vectorised!(pool.isa(), V => self.store::<V>(sums, &planes, &rectangle, output.start(), epilogue));
                            for columns in patch.segments(&rectangle).filter(|_| epilogue.then.is_some()) {
                                epilogue.call_hook(
                                    output.start().cast(),
                                    size_of::<f32>(),
                                    positions,
                                    [planes.clone(), columns],
                                );
                            }
                        }
                    }
                }
            },
        );
    }

    /// Copies a rectangle of some planes from their runs of sums, which have gaps between their rows, to the output,
    /// with the epilogue.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. `sums` must have a run for each plane, and `output` must be the whole
    /// output, of which nothing else uses this part.
    #[inline(always)]
    unsafe fn store<V: Vector>(
        &self,
        sums: &[f32],
        planes: &Range<usize>,
        rectangle: &Rectangle,
        output: *mut f32,
        epilogue: &Epilogue<'_>,
    ) {
        let (patch, stride, positions) = (&self.patch, self.worker_parts()[1], self.patch.extents()[1]);
        let (pitch, width) = (patch.pitch(), patch.position(rectangle, 1) - patch.position(rectangle, 0));
        // Rows with no gaps between them are copied as one.
        let [rows, length] = match [pitch, width] == [rectangle.xs.len(); 2] {
            true => [1, rectangle.ys.len() * width],
            false => [rectangle.ys.len(), rectangle.xs.len()],
        };
        let post_ops = PostOps { bias: None, ..epilogue.post_ops() };
        // SAFETY: the caller guarantees these rows of the sums and of the output, whose size the addend has.
        unsafe {
            for (index, plane) in planes.clone().enumerate() {
                // Adding a negative zero changes nothing.
                let bias = V::splat(epilogue.bias.map_or(-0.0, |bias| bias[plane % bias.len()]));
                for row in 0..rows {
                    let from = sums.as_ptr().add(index * stride + row * pitch);
                    let start = plane * positions + patch.position(rectangle, 0) + row * width;
                    for_vectors::<V>(
                        length,
                        #[inline(always)]
                        |at, lanes| {
                            prefetch_for_write(output.wrapping_add(start + at + WRITE_AHEAD));
                            post_ops.at(start + at, 0).store(
                                [[V::load(from.add(at)) + bias]],
                                output.add(start + at),
                                0,
                                lanes,
                            )
                        },
                    );
                }
            }
        }
    }
}

/// Some filters' work on one patch.
struct Tiles<'a> {
    copy: &'a [f32],
    offsets: &'a [usize],
    /// A row for each filter, with a weight for each offset.
    weights: &'a [f32],
    run: usize,
    /// The distance between the filters' sums.
    stride: usize,
}

impl Tiles<'_> {
    /// Computes the runs of up to [`MR`] filters.
    ///
    /// # Safety
    /// The copy from each offset on, and each filter's sums, must hold the run up to a multiple of [`TILE_POSITIONS`]. Unless
    /// there is a reduction, each filter must have its weights.
    unsafe fn compute(&self, pool: &ThreadPool, reduction: Option<Reduction>, filters: usize, sums: &mut [f32]) {
        /// The widest tile of so many filters that fits in the registers.
        macro_rules! tiles {
            ($Combine:ty, $filters:literal, $wide:literal, $narrow:literal) => {
                vectorised!(pool.isa(), V => match const { V::NR_VECTORS > 2 } {
                    true => self.tiles::<V, $Combine, $filters, $wide>(sums.as_mut_ptr()),
                    false => self.tiles::<V, $Combine, $filters, $narrow>(sums.as_mut_ptr()),
                })
            };
        }
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match (reduction, filters) {
                (Some(Reduction::Max), _) => tiles!(MaxPool, 1, 8, 8),
                (Some(_), _) => tiles!(SumPool, 1, 8, 8),
                (_, 1) => tiles!(MulAdd, 1, 8, 8),
                (_, 2) => tiles!(MulAdd, 2, 4, 4),
                (_, 3) => tiles!(MulAdd, 3, 4, 2),
                (_, 4) => tiles!(MulAdd, 4, 4, 2),
                (_, 5) => tiles!(MulAdd, 5, 4, 2),
                _ => tiles!(MulAdd, 6, 4, 2),
            }
        }
    }

    /// # Safety
    /// As for [`Self::compute`], and the processor must have `V`'s instruction set.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Constant ranges unroll.
    unsafe fn tiles<V: Vector, C: Combine, const FILTERS: usize, const VECTORS: usize>(&self, sums: *mut f32) {
        // SAFETY: the caller guarantees whole tiles.
        unsafe {
            let rows: [_; FILTERS] =
                std::array::from_fn(|filter| self.weights.as_ptr().wrapping_add(filter * self.offsets.len()));
            for start in (0..self.run).step_by(VECTORS * V::LANES) {
                let mut totals = [[V::splat(C::START); VECTORS]; FILTERS];
                for (step, &offset) in self.offsets.iter().enumerate() {
                    let (from, mut elements) = (self.copy.as_ptr().add(start + offset), [V::splat(0.0); VECTORS]);
                    for index in 0..VECTORS {
                        elements[index] = V::load(from.add(index * V::LANES));
                    }
                    let step = opaque(step);
                    for filter in 0..FILTERS {
                        let weight = V::splat(if C::HAS_WEIGHTS { rows[filter].add(step).read() } else { 1.0 });
                        for index in 0..VECTORS {
                            totals[filter][index] = C::combine(totals[filter][index], elements[index], weight);
                        }
                    }
                }
                for filter in 0..FILTERS {
                    for index in 0..VECTORS {
                        totals[filter][index].store(sums.add(filter * self.stride + start + index * V::LANES));
                    }
                }
            }
        }
    }
}
