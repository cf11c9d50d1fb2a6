//! The GEMM microkernel, as in BLIS: an MR × NR tile of sums stays in registers through a series of rank-1 updates.
//!
//! Each step along the inner dimension loads one row of a panel of the right operand, and multiplies it by a broadcast
//! element from each of MR rows of the left. NR is `NR_VECTORS * LANES`. Edge tiles have kernels of their own sizes.

#![allow(clippy::needless_range_loop)] // Constant ranges take far less time to compile than chains of iterators.

use std::marker::PhantomData;

use super::panels::Format;
use crate::Isa;
use crate::scratch::CACHE_LINE;
use crate::vector::pairs::{PairVector, with_pair_vector};
use crate::vector::{Vector, opaque, prefetch_for_write, prefetch_l1, prefetch_l2, with_vector};

/// The most rows in a tile.
pub const MR: usize = 6;
/// How many bytes ahead of its use a packed panel is prefetched into L1.
const L1_PREFETCH_BYTES: usize = 1 << 10;

/// A block of the left operand as the microkernel reads it: `f32`, or pairs of `bf16` taken for `f32`. Offsets count
/// those.
///
/// A row is made of segments of equal length. With tables of offsets for the rows and the segments, the block can be an
/// image's im2col matrix, or its transpose, without a copy.
#[derive(Clone, Copy)]
pub struct LeftBlock {
    pub start: *const f32,
    pub rows: RowOffsets,
    /// Where each segment starts in a row.
    pub segments: *const [usize],
    /// The distance between the elements of a segment.
    pub step: usize,
}

/// Where each row of a [`LeftBlock`] starts.
#[derive(Clone, Copy)]
pub enum RowOffsets {
    /// The rows are this far apart.
    Strided(usize),
    /// An indirection buffer has the offset of each row.
    Indirect(*const usize),
}

impl LeftBlock {
    /// Contiguous rows that are `stride` apart.
    pub fn rows(start: *const f32, stride: usize) -> Self {
        Self { start, rows: RowOffsets::Strided(stride), segments: &[0], step: 1 }
    }

    /// Where a row starts.
    ///
    /// # Safety
    /// The block must have the row.
    #[inline(always)]
    pub unsafe fn row(&self, row: usize) -> *const f32 {
        self.start.wrapping_add(match self.rows {
            RowOffsets::Strided(stride) => row * stride,
            // SAFETY: the table has an offset for each row.
            RowOffsets::Indirect(table) => unsafe { table.add(row).read() },
        })
    }
}

/// A column of `count` tiles of one size, against one panel. Strides count bytes in the panel, and `f32`s in the
/// result.
pub struct MicrokernelArgs {
    pub count: usize,
    /// The steps in each segment.
    pub steps: usize,
    pub left: LeftBlock,
    pub first_row: usize,
    pub panel: *const u8,
    pub panel_step: usize,
    pub result: *mut f32,
    pub result_row: usize,
    /// The lanes of each row's last vector that belong to the result.
    pub last_lanes: usize,
    pub post_ops: PostOps,
    pub prefetcher: Prefetcher,
}

/// Prefetches into L2 what is needed later: a few cache lines, `spacing` bytes apart, that advance by `step` bytes a
/// step.
#[derive(Clone, Copy)]
pub struct Prefetcher {
    pub start: *const u8,
    pub spacing: usize,
    pub step: usize,
}

impl Prefetcher {
    #[inline(always)]
    fn fetch(&mut self, lines: usize, steps: usize) {
        for line in 0..lines {
            prefetch_l2(self.start.wrapping_add(line * self.spacing));
        }
        self.start = self.start.wrapping_add(steps * self.step);
    }
}

/// The part of an epilogue that is applied, in this order, while the sums are still in registers.
#[derive(Clone, Copy, Default)]
pub struct PostOps {
    /// Added to each row.
    pub bias: Option<*const f32>,
    /// A matrix to add, with the result's strides. It may be the result itself.
    pub addend: Option<*const f32>,
    /// The least and greatest value to let through.
    pub clamp: Option<[f32; 2]>,
}

impl PostOps {
    /// The same for the part of the result that starts `offset` elements on, in column `column`.
    #[inline(always)]
    pub fn at(self, offset: usize, column: usize) -> Self {
        Self {
            bias: self.bias.map(|bias| bias.wrapping_add(column)),
            addend: self.addend.map(|addend| addend.wrapping_add(offset)),
            clamp: self.clamp,
        }
    }

    /// Applies the post-ops to the result's first tile of sums, and stores it in rows that are `stride` apart.
    ///
    /// # Safety
    /// `to`, the bias and the addend must have the tile's elements, of each row's last vector only `last_lanes`.
    #[inline(always)]
    pub unsafe fn store<V: Vector, const ROWS: usize, const VECTORS: usize>(
        self,
        mut sums: [[V; VECTORS]; ROWS],
        to: *mut f32,
        stride: usize,
        last_lanes: usize,
    ) {
        let lanes = |index| if index + 1 == VECTORS { last_lanes } else { V::LANES };
        // SAFETY: only the lanes that belong to the result are touched, in it, the bias and the addend.
        unsafe {
            for (addend, stride) in [(self.bias, 0), (self.addend, stride)] {
                let Some(addend) = addend else { continue };
                for (row, sums) in sums.iter_mut().enumerate() {
                    for (index, sum) in sums.iter_mut().enumerate() {
                        *sum = *sum + V::load_first(addend.add(row * stride + index * V::LANES), lanes(index));
                    }
                }
            }
            if let Some([low, high]) = self.clamp {
                for sum in sums.as_flattened_mut() {
                    *sum = sum.at_least(V::splat(low));
                }
                if high < f32::INFINITY {
                    for sum in sums.as_flattened_mut() {
                        *sum = sum.at_most(V::splat(high));
                    }
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                for (index, sum) in sums.iter().enumerate() {
                    sum.store_first(to.add(row * stride + index * V::LANES), lanes(index));
                }
            }
        }
    }
}

/// Where a GEMM's `f32` sums go, and what is done to them on the way.
#[derive(Clone, Copy)]
pub struct Destination {
    pub start: *mut f32,
    /// The distance between rows.
    pub stride: usize,
    pub post_ops: PostOps,
}

impl Destination {
    /// Sums that are stored as they are.
    pub fn new(start: *mut f32, stride: usize) -> Self {
        Self { start, stride, post_ops: PostOps::default() }
    }

    /// The same place, with the sums added to what it holds.
    pub fn accumulating(self) -> Self {
        Self { post_ops: PostOps { bias: None, addend: Some(self.start), ..self.post_ops }, ..self }
    }

    /// The part from this row and column on.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        let offset = row * self.stride + column;
        Self { start: self.start.wrapping_add(offset), post_ops: self.post_ops.at(offset, column), ..self }
    }
}

/// Computes a column of tiles, and advances the arguments to the rows below. See [`microkernel`] for safety.
pub type Microkernel = unsafe fn(&mut MicrokernelArgs);

/// The microkernel for tiles of `rows` rows and `vectors` vectors.
pub fn kernel(isa: Isa, format: Format, rows: usize, vectors: usize) -> Microkernel {
    match format {
        Format::F32 => with_vector!(isa, V => select::<FloatTiles<F32Panel<V>>>(rows, vectors)),
        Format::F16 => with_vector!(isa, V => select::<FloatTiles<HalfPanel<V, false>>>(rows, vectors)),
        Format::BF16 => with_vector!(isa, V => select::<FloatTiles<HalfPanel<V, true>>>(rows, vectors)),
        Format::Pairs => with_pair_vector!(isa, V => select::<FloatTiles<PairPanel<V>>>(rows, vectors)),
    }
}

/// A microkernel that is compiled for each size of tile.
pub(super) trait Tiles {
    type Kernel;
    /// As [`Vector::NR_VECTORS`].
    const NR_VECTORS: usize;

    fn kernel<const ROWS: usize, const VECTORS: usize>() -> Self::Kernel;
}

/// The kernel for tiles of `rows` rows and `vectors` vectors.
pub(super) fn select<T: Tiles>(rows: usize, vectors: usize) -> T::Kernel {
    fn select_rows<T: Tiles, const VECTORS: usize>(rows: usize) -> T::Kernel {
        match rows {
            1 => T::kernel::<1, VECTORS>(),
            2 => T::kernel::<2, VECTORS>(),
            3 => T::kernel::<3, VECTORS>(),
            4 => T::kernel::<4, VECTORS>(),
            5 => T::kernel::<5, VECTORS>(),
            MR => T::kernel::<MR, VECTORS>(),
            _ => unreachable!("no tile has {rows} rows"),
        }
    }
    // The constant condition keeps tiles that don't fit in registers from being compiled.
    if const { T::NR_VECTORS > 2 } && vectors > 2 {
        if vectors == 3 { select_rows::<T, 3>(rows) } else { select_rows::<T, 4>(rows) }
    } else if vectors == 1 {
        select_rows::<T, 1>(rows)
    } else {
        select_rows::<T, 2>(rows)
    }
}

/// The tiles whose sums are `f32`.
struct FloatTiles<S>(PhantomData<S>);

impl<S: PanelType> Tiles for FloatTiles<S> {
    type Kernel = Microkernel;
    const NR_VECTORS: usize = S::Vector::NR_VECTORS;

    fn kernel<const ROWS: usize, const VECTORS: usize>() -> Microkernel {
        microkernel::<S, ROWS, VECTORS>
    }
}

/// How the microkernel loads and multiplies the elements of one panel [`Format`].
pub(super) trait PanelType {
    type Vector: Vector;
    /// What a vector takes up in a panel.
    const VECTOR_BYTES: usize = size_of::<Self::Vector>();
    /// Whether the sums go where they need no prefetch.
    const IS_RESULT_CACHED: bool = false;

    /// The vector at `index` in a row of a panel.
    ///
    /// # Safety
    /// The call must be inside [`Self::enter`], and `row` must hold `index + 1` vectors.
    unsafe fn load(row: *const u8, index: usize) -> Self::Vector;

    /// Calls `body` with the instructions that this type needs enabled.
    ///
    /// # Safety
    /// The processor must have those instructions.
    #[inline(always)]
    unsafe fn enter(body: impl FnOnce()) {
        // SAFETY: the caller has the instruction set.
        unsafe { Self::Vector::enter(body) }
    }

    /// `sums + left * right`.
    ///
    /// # Safety
    /// The call must be inside [`Self::enter`].
    #[inline(always)]
    unsafe fn add_product(sums: Self::Vector, left: Self::Vector, right: Self::Vector) -> Self::Vector {
        left.mul_add(right, sums)
    }
}

/// Panels of `f32`.
pub(super) struct F32Panel<V>(PhantomData<V>);

impl<V: Vector> PanelType for F32Panel<V> {
    type Vector = V;

    #[inline(always)]
    unsafe fn load(row: *const u8, index: usize) -> V {
        // SAFETY: the caller says that the row has this vector.
        unsafe { V::load(row.cast::<f32>().add(index * V::LANES)) }
    }
}

/// Panels of `f16` or `bf16`, which are widened as they are loaded.
pub(super) struct HalfPanel<V, const BF16: bool>(PhantomData<V>);

impl<V: Vector, const BF16: bool> PanelType for HalfPanel<V, BF16> {
    type Vector = V;
    const VECTOR_BYTES: usize = size_of::<V>() / 2;

    #[inline(always)]
    unsafe fn load(row: *const u8, index: usize) -> V {
        // SAFETY: the caller says that the row has this vector.
        unsafe {
            let from = row.cast::<u16>().add(index * V::LANES);
            if BF16 { V::load_bf16(from) } else { V::load_f16(from) }
        }
    }
}

/// Each lane of both operands holds two `bf16`s, which one instruction multiplies and adds.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(super) struct PairPanel<V>(PhantomData<V>);

impl<V: PairVector> PanelType for PairPanel<V> {
    type Vector = V;

    #[inline(always)]
    unsafe fn load(row: *const u8, index: usize) -> V {
        // SAFETY: a pair is as wide as an `f32`.
        unsafe { F32Panel::load(row, index) }
    }

    #[inline(always)]
    unsafe fn enter(body: impl FnOnce()) {
        // SAFETY: the caller has the instructions.
        unsafe { V::enter_pairs(body) }
    }

    #[inline(always)]
    unsafe fn add_product(sums: V, left: V, right: V) -> V {
        // SAFETY: the caller has the instructions.
        unsafe { sums.add_pair_products(left, right) }
    }
}

/// Computes `args.count` tiles, one below another.
///
/// # Safety
/// The processor must have `S`'s instructions. The left block and the result must have `args.count * ROWS` rows, as
/// must the addend. The panel must have a row of `VECTORS` vectors for each step of each segment.
pub(super) unsafe fn microkernel<S: PanelType, const ROWS: usize, const VECTORS: usize>(args: &mut MicrokernelArgs) {
    // SAFETY: `kernel` chose `S` by an `Isa`, and the caller guarantees the pointers.
    unsafe {
        S::enter(
            #[inline(always)]
            || {
                for _ in 0..args.count {
                    // These lines arrive while the sums are being accumulated.
                    if !S::IS_RESULT_CACHED {
                        prefetch_tile::<S, ROWS, VECTORS>(args.result, args.result_row, prefetch_for_write);
                    }
                    if let Some(addend) = args.post_ops.addend {
                        prefetch_tile::<S, ROWS, VECTORS>(addend, args.result_row, prefetch_l2);
                    }
                    let sums = accumulate::<S, ROWS, VECTORS>(args);
                    args.post_ops.store(sums, args.result, args.result_row, args.last_lanes);
                    // `accumulate` advanced a copy, which stays in registers. This catches up with it.
                    args.prefetcher.fetch(0, args.left.segments.len() * args.steps);
                    args.first_row += ROWS;
                    args.result = args.result.wrapping_add(ROWS * args.result_row);
                    args.post_ops = args.post_ops.at(ROWS * args.result_row, 0);
                }
            },
        );
    }
}

/// Prefetches each cache line of a tile whose rows are `stride` apart.
#[inline(always)]
fn prefetch_tile<S: PanelType, const ROWS: usize, const VECTORS: usize>(
    tile: *const f32,
    stride: usize,
    fetch: impl Fn(*const f32),
) {
    for row in 0..ROWS {
        for line in 0..(VECTORS * size_of::<S::Vector>()).div_ceil(CACHE_LINE) {
            fetch(tile.wrapping_add(row * stride).wrapping_byte_add(line * CACHE_LINE));
        }
    }
}

/// The sums of the tile that starts at `args.first_row`.
///
/// # Safety
/// As for [`microkernel`], and the call must be inside `S::enter`.
#[inline(always)]
unsafe fn accumulate<S: PanelType, const ROWS: usize, const VECTORS: usize>(
    args: &MicrokernelArgs,
) -> [[S::Vector; VECTORS]; ROWS] {
    let step_bytes = VECTORS * S::VECTOR_BYTES;
    // A short tile consumes a panel quickly, so it must prefetch the next as quickly.
    let lines_ahead = if ROWS > 3 { 2 } else { step_bytes.div_ceil(CACHE_LINE) };
    // Without unrolling, loop overhead limits tall tiles of wide vectors.
    let unroll = if step_bytes > 2 * CACHE_LINE { 2 } else { 4 };
    // Only a packed panel has the constant stride that the unrolled loop assumes.
    let groups = if args.panel_step == step_bytes { args.steps / unroll } else { 0 };
    // SAFETY: the caller has the instruction set, `ROWS` rows of these runs, and a row of the panel for each step.
    unsafe {
        let (mut sums, mut rows) = ([[S::Vector::splat(0.0); VECTORS]; ROWS], [args.left.start; ROWS]);
        for row in 0..ROWS {
            rows[row] = args.left.row(args.first_row + row);
        }
        let (mut panel, mut prefetcher) = (args.panel, args.prefetcher);
        for &segment in &*args.left.segments {
            let (mut at, mut steps) = (segment, args.steps);
            if const { ROWS > 3 && S::VECTOR_BYTES >= 32 } {
                for _ in 0..groups {
                    for _ in 0..unroll {
                        rank1_update::<S, ROWS, VECTORS, true>(&mut sums, &rows, at, panel);
                        (at, panel) = (opaque(at.wrapping_add(args.left.step)), panel.wrapping_add(step_bytes));
                    }
                    // Tiles of these heights are common where a panel has only two or three, which must fetch the next
                    // twice as fast. Testing for that here would slow every other product.
                    if const { ROWS < MR && S::VECTOR_BYTES == CACHE_LINE } {
                        Prefetcher { start: prefetcher.start.wrapping_add(CACHE_LINE), ..prefetcher }
                            .fetch(lines_ahead, 0);
                    }
                    prefetcher.fetch(lines_ahead, unroll);
                }
                steps -= groups * unroll;
            }
            for _ in 0..steps {
                rank1_update::<S, ROWS, VECTORS, false>(&mut sums, &rows, at, panel);
                (at, panel) = (opaque(at.wrapping_add(args.left.step)), panel.wrapping_add(args.panel_step));
                prefetcher.fetch(lines_ahead, 1);
            }
        }
        sums
    }
}

/// Adds the outer product of element `at` of each row and one row of the panel.
///
/// # Safety
/// The call must be inside `S::enter`. Each row must have element `at`, and `panel` must hold `VECTORS` vectors.
#[inline(always)]
unsafe fn rank1_update<S: PanelType, const ROWS: usize, const VECTORS: usize, const IS_PACKED: bool>(
    sums: &mut [[S::Vector; VECTORS]; ROWS],
    rows: &[*const f32; ROWS],
    at: usize,
    panel: *const u8,
) {
    // SAFETY: the caller has the instruction set and these elements.
    unsafe {
        let mut right = [S::Vector::splat(0.0); VECTORS];
        for index in 0..VECTORS {
            right[index] = S::load(panel, index);
        }
        for row in 0..ROWS {
            let left = S::Vector::splat(rows[row].wrapping_add(at).read());
            // Prefetches cost least when they are spread between the multiply-adds.
            if IS_PACKED && row * CACHE_LINE < VECTORS * S::VECTOR_BYTES {
                prefetch_l1(panel.wrapping_add(L1_PREFETCH_BYTES + row * CACHE_LINE));
            }
            for index in 0..VECTORS {
                sums[row][index] = S::add_product(sums[row][index], left, right[index]);
            }
        }
    }
}
