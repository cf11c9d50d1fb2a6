//! Winograd convolution, F(m×m, 3×3) with m = 2 or 4, which takes 4/9 or 1/4 of a direct convolution's multiplications.
//!
//! It follows Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). The output is cut into m × m
//! tiles. The α × α pixels under a tile, where α = m + 2, are transformed into as many *components*. A task transforms
//! a few tiles, runs one GEMM over the channels for each component, and transforms the products back.
//!
//! Tiles that would be [inaccurate](conditioning) keep their pixels in place of components, and are convolved directly.

pub mod conditioning;
mod filters;
mod transforms;

use std::ops::Range;

pub use filters::WinogradFilters;

use super::images::{ConvOperands, Images, row_spans};
use crate::ThreadPool;
use crate::matmul::Epilogue;
use crate::matmul::matrix::Matrix;
use crate::matmul::microkernel::{Destination, LeftBlock, MR, PostOps, RowOffsets};
use crate::matmul::panels::{Format, panel_width};
use crate::matmul::rounding::round_rows;
use crate::partition::{MIN_TASK_WORK, parts};
use crate::scratch::{CACHE_LINE, bytes_for, padded_stride, take};
use crate::vector::{MAX_LANES, Vector, prefetch_for_write, prefetch_l2};
use conditioning::is_tile_safe;
use filters::TAPS;
use transforms::{InputTransform, MAX_ALPHA, OutputTransform, Transform, store_row, with_tile_size};

/// The most tiles in a task: enough to repay reading the filters, and few enough for their components to stay in cache.
const TASK_TILES: usize = 5 * MR;
/// How many tiles ahead the output and the addend are fetched.
const TILES_AHEAD: usize = 2;

#[derive(Clone, Debug)]
pub struct Winograd {
    images: Images,
    plan: WinogradFilters,
    tiles: usize,
    tile_parts: usize,
    task_filters: usize,
    workers: usize,
}

/// A matrix for each component, with a row for each tile. Strides count `f32`s.
#[derive(Clone, Copy)]
struct Strides {
    tile: usize,
    component: usize,
}

impl Strides {
    fn new(tiles: usize, columns: usize) -> Self {
        let tile = columns.next_multiple_of(MAX_LANES);
        Self { tile, component: padded_stride(tiles * tile) }
    }
}

/// A task's scratch space. The last three have the [layouts](Winograd::layouts).
#[derive(Clone, Copy)]
struct Buffers<'a> {
    /// A pixel of padding.
    zeros: &'a [f32],
    unrounded: *mut f32,
    left: *mut f32,
    products: *mut f32,
}

/// The position at the top left of a tile.
#[derive(Clone, Copy, Default)]
struct Tile {
    image: usize,
    y: usize,
    x: usize,
}

impl Winograd {
    pub fn new(images: Images, plan: WinogradFilters, threads: usize) -> Self {
        let tiles = images.batch * plan.grid(&images).iter().product::<usize>();
        let workers = threads.min(tiles * plan.components() * plan.channels * plan.filters / MIN_TASK_WORK).max(1);
        // Tasks that share tiles each transform them, so filters are shared out only if tiles are too few.
        let fewest = tiles.div_ceil(TASK_TILES);
        let tile_parts = if fewest < workers { fewest } else { fewest.next_multiple_of(workers).min(tiles) };
        let task_filters = plan.filters.div_ceil(workers.div_ceil(tile_parts)).next_multiple_of(panel_width(plan.isa));
        Self { images, plan, tiles, tile_parts, task_filters, workers }
    }

    /// The layouts of one tile's components before rounding, of the left operands, and of one panel's products.
    fn layouts(&self) -> [Strides; 3] {
        let (WinogradFilters { isa, format, channels, .. }, tiles) = (self.plan, self.tiles.div_ceil(self.tile_parts));
        [Strides::new(1, channels), Strides::new(tiles, format.steps(channels)), Strides::new(tiles, panel_width(isa))]
    }

    fn worker_bytes(&self) -> usize {
        let matrices = self.layouts().map(|layout| bytes_for::<f32>(layout.component * self.plan.components()));
        bytes_for::<f32>(self.plan.channels) + matrices.iter().sum::<usize>()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.workers * self.worker_bytes()
    }

    pub fn run(&self, pool: &ThreadPool, operands: &ConvOperands<'_>, scratch: &mut [u8]) {
        assert_eq!(size_of_val(operands.filters), self.plan.bytes());
        let (packed, filter_parts) = (operands.filters, self.plan.filters.div_ceil(self.task_filters));
        pool.run_with_scratch(self.tile_parts * filter_parts, scratch, self.worker_bytes(), |task, mut scratch| {
            let (part, first) = (task / filter_parts, task % filter_parts * self.task_filters);
            let tiles = part * self.tiles / self.tile_parts..(part + 1) * self.tiles / self.tile_parts;
            let filters = first..self.plan.filters.min(first + self.task_filters);
            let zeros = take::<f32>(&mut scratch, self.plan.channels);
            zeros.fill(0.0);
            let [unrounded, left, products] = self
                .layouts()
                .map(|layout| take::<f32>(&mut scratch, layout.component * self.plan.components()).as_mut_ptr());
            let buffers = Buffers { zeros, unrounded, left, products };
            let ordered = &mut [Tile::default(); TASK_TILES][..tiles.len()];
            // SAFETY: every size was checked, the scratch space has those layouts, and tasks don't overlap.
            unsafe {
                let count = self.transform_inputs(&tiles, ordered, operands, buffers);
                let (transformed, direct) = ordered.split_at(count);
                let (start, post_ops) = (operands.output.start(), operands.epilogue.post_ops());
                for filters in parts(filters.clone(), panel_width(self.plan.isa)) {
                    let to = Destination { start, stride: self.plan.filters, post_ops }.at(0, filters.start);
                    if !transformed.is_empty() {
                        self.multiply(count, &filters, packed, buffers);
                        self.store_tiles::<true>(transformed, filters.len(), products, to);
                    }
                    if !direct.is_empty() {
                        self.convolve(count..tiles.len(), &filters, packed, buffers);
                        self.store_tiles::<false>(direct, filters.len(), products, to);
                    }
                }
                self.call_hook(tiles, filters, start, operands.epilogue);
            }
        });
    }

    #[inline(always)]
    fn tiles(&self, tiles: &Range<usize>) -> impl Iterator<Item = Tile> {
        let m = self.plan.m;
        row_spans(self.plan.grid(&self.images), tiles.clone())
            .flat_map(move |span| span.xs.map(move |x| Tile { image: span.image, y: span.y * m, x: x * m }))
    }

    /// The number of a position, counted through the whole batch.
    fn position(&self, image: usize, y: usize, x: usize) -> usize {
        (image * self.images.down.positions + y) * self.images.across.positions + x
    }

    /// The channels of each pixel under a tile.
    fn pixels(&self, Tile { image, y, x }: Tile, input: &[f32], zeros: &[f32]) -> [[*const f32; MAX_ALPHA]; MAX_ALPHA] {
        let (images, alpha) = (&self.images, self.plan.m + 2);
        let mut pixels = [[zeros.as_ptr(); MAX_ALPHA]; MAX_ALPHA];
        for row in images.down.inside(images.down.element(y, 0), 1, alpha) {
            for column in images.across.inside(images.across.element(x, 0), 1, alpha) {
                pixels[row][column] = input.as_ptr().wrapping_add(images.offset(image, [y, x], [row, column]));
            }
        }
        pixels
    }

    /// Fills `left` with the components of the tiles that are safe to transform, and then with the pixels of the
    /// others. Lists the tiles in that order in `ordered`, and returns how many were transformed.
    ///
    /// # Safety
    /// The operands must have been checked, and the buffers must have the [layouts](Self::layouts).
    unsafe fn transform_inputs(
        &self,
        tiles: &Range<usize>,
        ordered: &mut [Tile],
        operands: &ConvOperands<'_>,
        Buffers { zeros, unrounded, left, .. }: Buffers<'_>,
    ) -> usize {
        let (WinogradFilters { isa, format, m, channels, .. }, [single, layout, _]) = (self.plan, self.layouts());
        let (may_transform, mut free) = (self.plan.are_usable(operands.filters), 0..ordered.len());
        for tile in self.tiles(tiles) {
            let pixels = self.pixels(tile, operands.input, zeros);
            let size = [self.images.down.positions - tile.y, self.images.across.positions - tile.x];
            // SAFETY: each pixel has its channels, and each component holds them, padded to a whole vector.
            unsafe {
                let transforms =
                    may_transform && with_tile_size!(m, isa, M, V => is_tile_safe::<V, M>(&pixels, channels, size));
                // Transformed tiles fill the rows from the front and the others from the back, so each kind is one
                // GEMM.
                let index = if transforms { free.next() } else { free.next_back() }.expect("each tile has a place");
                ordered[index] = tile;
                let left = left.add(index * layout.tile);
                // For `bf16`, the transform is done in `f32` first, and then rounded into place.
                let (to, stride) =
                    if format == Format::F32 { (left, layout.component) } else { (unrounded, single.component) };
                if transforms {
                    with_tile_size!(m, isa, M, V => transform_input::<V, M>(&pixels, channels, to, stride));
                } else {
                    let pixels = pixels.iter().flat_map(|row| &row[..m + 2]).take(self.plan.components());
                    for (number, &pixel) in pixels.enumerate() {
                        to.add(number * stride).copy_from_nonoverlapping(pixel, channels);
                    }
                }
                if format != Format::F32 {
                    let size = [self.plan.components(), channels];
                    round_rows(isa, format, Matrix::rows(to, stride), size, left, layout.component);
                }
            }
        }
        free.start
    }

    /// For each component, multiplies the first `tiles` rows by one panel of the transformed filters.
    ///
    /// # Safety
    /// `buffers` must have the [layouts](Self::layouts), with those rows filled. `packed` must be the packed filters,
    /// and `filters` one of their panels.
    unsafe fn multiply(&self, tiles: usize, filters: &Range<usize>, packed: &[f32], buffers: Buffers<'_>) {
        let ([_, from, to], panel) = (self.layouts(), filters.start / panel_width(self.plan.isa));
        for component in 0..self.plan.components() {
            let left = LeftBlock::rows(buffers.left.wrapping_add(component * from.component), from.tile);
            let to = Destination::new(buffers.products.wrapping_add(component * to.component), to.tile);
            let size = [tiles, self.plan.channels, filters.len()];
            // SAFETY: each component has a left operand, a packed matrix and space for their product.
            unsafe { self.plan.matrix(packed, panel, component).multiply(left, size, to) };
        }
    }

    /// Convolves untransformed tiles, with a GEMM for each tap. The products get a row for each output, tile after
    /// tile.
    ///
    /// # Safety
    /// As for [`Self::multiply`], with these rows filled with pixels.
    unsafe fn convolve(&self, tiles: Range<usize>, filters: &Range<usize>, packed: &[f32], buffers: Buffers<'_>) {
        let (WinogradFilters { isa, m, channels, .. }, [_, from, to]) = (self.plan, self.layouts());
        let pixel = |y: usize, x: usize| (y * (m + 2) + x) * from.component;
        let (mut corners, rows) = ([0; TASK_TILES * (MAX_ALPHA - 2) * (MAX_ALPHA - 2)], tiles.len() * m * m);
        for (row, corner) in corners[..rows].iter_mut().enumerate() {
            *corner = (tiles.start + row / (m * m)) * from.tile + pixel(row / m % m, row % m);
        }
        let mut to = Destination::new(buffers.products, to.tile);
        for tap in 0..TAPS {
            let start = buffers.left.wrapping_add(pixel(tap / 3, tap % 3));
            let left = LeftBlock { rows: RowOffsets::Indirect(corners.as_ptr()), ..LeftBlock::rows(start, 0) };
            let weights = self.plan.tap(packed, filters.start / panel_width(isa), tap);
            // SAFETY: every window lies within its tile, and a tile has fewer outputs than components.
            unsafe { weights.multiply(left, [rows, channels, filters.len()], to) };
            to = to.accumulating();
        }
    }

    /// Writes tiles to the output, from their components' products if `TRANSFORMED`, or else from their direct sums.
    ///
    /// # Safety
    /// `products` must be what was computed for these tiles, and nothing else may use these filters of their pixels in
    /// `to`.
    unsafe fn store_tiles<const TRANSFORMED: bool>(
        &self,
        tiles: &[Tile],
        filters: usize,
        products: *const f32,
        to: Destination,
    ) {
        let (WinogradFilters { isa, m, .. }, [.., layout]) = (self.plan, self.layouts());
        let (height, width) = (self.images.down.positions, self.images.across.positions);
        // SAFETY: the products have whole vectors, and only these tiles' pixels and these filters are written.
        unsafe {
            with_tile_size!(m, isa, M, V => for (index, &Tile { image, y, x }) in tiles.iter().enumerate() {
                let Destination { start, stride: pixel, post_ops } = to.at(self.position(image, y, x), 0);
                let tile = OutputTile { start, size: [height - y, width - x, filters], strides: [width * pixel, pixel], post_ops };
                if TRANSFORMED {
                    tile.fill::<V, M>(products.add(index * layout.tile), layout.component);
                } else {
                    tile.copy::<V, M>(products.add(index * M * M * layout.tile), layout.tile);
                }
            });
        }
    }

    /// Calls the epilogue's hook on each row of pixels that these tiles cover.
    ///
    /// # Safety
    /// `output` must be the whole output, and nothing else may use these filters of these tiles.
    unsafe fn call_hook(&self, tiles: Range<usize>, filters: Range<usize>, output: *mut f32, epilogue: &Epilogue<'_>) {
        let (Images { down, across, .. }, m) = (&self.images, self.plan.m);
        for span in row_spans(self.plan.grid(&self.images), tiles) {
            for y in span.y * m..down.positions.min((span.y + 1) * m) {
                let at = |x: usize| self.position(span.image, y, across.positions.min(x * m));
                let block = [at(span.xs.start)..at(span.xs.end), filters.clone()];
                // SAFETY: these pixels and filters are this task's.
                unsafe { epilogue.call_hook(output.cast(), size_of::<f32>(), self.plan.filters, block) };
            }
        }
    }
}

/// Transforms the pixels under a tile into components that are `stride` apart.
///
/// # Safety
/// The processor must have `V`'s instruction set. Each pixel must have its channels, and each component must hold them,
/// padded to a whole vector.
#[inline(always)]
unsafe fn transform_input<V: Vector, const M: usize>(
    pixels: &[[*const f32; MAX_ALPHA]; MAX_ALPHA],
    channels: usize,
    to: *mut f32,
    stride: usize,
) {
    for channel in (0..channels).step_by(V::LANES) {
        // SAFETY: the caller says that each pixel has its channels, and that the components hold them.
        unsafe {
            InputTransform::<M>::apply_2d(
                V::splat(0.0),
                #[inline(always)]
                |y, x| V::load_first(pixels[y][x].add(channel), V::LANES.min(channels - channel)),
                #[inline(always)]
                |y, row| store_row::<V, M>(y, row, to.add(channel), stride),
            );
        }
    }
}

/// Where some filters of one tile go in the output.
struct OutputTile {
    start: *mut f32,
    /// The rows and columns that are left of the image, and the filters.
    size: [usize; 3],
    /// The distances between rows and between pixels.
    strides: [usize; 2],
    post_ops: PostOps,
}

impl OutputTile {
    /// Transforms products that are `stride` apart into the tile's pixels.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set. The products must be padded to whole vectors, and nothing else
    /// may use the tile's pixels.
    #[inline(always)]
    unsafe fn fill<V: Vector, const M: usize>(self, products: *const f32, stride: usize) {
        for filter in (0..self.size[2]).step_by(V::LANES) {
            // SAFETY: the caller says that the products have whole vectors, and that the tile's pixels are its own.
            unsafe {
                OutputTransform::<M>::apply_2d(
                    V::splat(0.0),
                    #[inline(always)]
                    |y, x| V::load(products.add((y * (M + 2) + x) * stride + filter)),
                    #[inline(always)]
                    |y, sums| self.store::<V, M>(y, filter, sums),
                );
            }
        }
    }

    /// Stores the tile's pixels from their direct sums, which are `stride` apart.
    ///
    /// # Safety
    /// As for [`Self::fill`].
    #[inline(always)]
    unsafe fn copy<V: Vector, const M: usize>(self, sums: *const f32, stride: usize) {
        for y in 0..M {
            for filter in (0..self.size[2]).step_by(V::LANES) {
                // SAFETY: the caller's promise is passed on.
                unsafe {
                    let mut row = [V::splat(0.0); MAX_ALPHA];
                    for (x, vector) in row[..M].iter_mut().enumerate() {
                        *vector = V::load(sums.add((y * M + x) * stride + filter));
                    }
                    self.store::<V, M>(y, filter, row);
                }
            }
        }
    }

    /// Stores the part of a tile's row that is inside the image, and prefetches that row of a later tile.
    ///
    /// # Safety
    /// `filter` must be one of the tile's filters, and nothing else may use the tile's pixels.
    #[inline(always)]
    unsafe fn store<V: Vector, const M: usize>(&self, y: usize, filter: usize, sums: [V; MAX_ALPHA]) {
        let ([height, width, filters], [row, pixel]) = (self.size, self.strides);
        let (offset, lanes) = (y * row + filter, V::LANES.min(filters - filter));
        let (to, post_ops) = (self.start.wrapping_add(offset), self.post_ops.at(offset, filter));
        // SAFETY: only pixels of the image and these filters are touched.
        unsafe {
            if y < height && width >= M {
                if (filter * size_of::<f32>()).is_multiple_of(CACHE_LINE) {
                    for ahead in TILES_AHEAD * M..(TILES_AHEAD + 1) * M {
                        prefetch_for_write(to.wrapping_add(ahead * pixel));
                        post_ops.addend.inspect(|addend| prefetch_l2(addend.wrapping_add(ahead * pixel)));
                    }
                }
                post_ops.store::<V, M, 1>(std::array::from_fn(|x| [sums[x]]), to, pixel, lanes);
            } else if y < height {
                for (x, &sums) in sums[..width].iter().enumerate() {
                    post_ops.at(x * pixel, 0).store([[sums]], to.add(x * pixel), 0, lanes);
                }
            }
        }
    }
}
