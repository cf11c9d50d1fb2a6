//! Winograd's convolution by 3 × 3 filters, which multiplies a quarter or four ninths as much as the direct one.
//!
//! The output is cut into square tiles. A task transforms the input under a few of them into points, multiplies each
//! point by that point of the filters, and transforms the products back. The tiles that [this doesn't suit](super::conditioning)
//! keep their pixels in place of points, and are convolved directly.

use std::ops::Range;

use super::conditioning::suits_tile;
use super::images::{ConvOperands, Images, lines};
use super::points::{Points, TAPS};
use super::transforms::{Input, Output, SPAN, Transform, store_points, with_side};
use crate::ThreadPool;
use crate::matmul::Epilogue;
use crate::matmul::matrix::Matrix;
use crate::matmul::panels::{Format, panel_width};
use crate::matmul::rounding::round_rows;
use crate::matmul::tile::{Destination, Finish, Left, Rows, TILE_ROWS};
use crate::partition::{TASK_WORK, parts};
use crate::scratch::{LINE, odd_lines, room, take};

use crate::vector::{MAX_LANES, Vector, prefetch, prefetch_to_write};

/// The most tiles in a task: enough to repay reading the filters, and few enough for their points to stay in cache.
const TASK_TILES: usize = 5 * TILE_ROWS;
/// How many tiles ahead the output and the addend are fetched.
const TILES_AHEAD: usize = 2;

#[derive(Clone, Debug)]
pub struct Winograd {
    images: Images,
    pub points: Points,
    tiles: usize,
    tile_parts: usize,
    task_filters: usize,
    workers: usize,
}

/// A matrix for each point, with a row for each tile. Strides count `f32`s.
#[derive(Clone, Copy)]
struct ByPoint {
    tile: usize,
    point: usize,
}

impl ByPoint {
    fn new(tiles: usize, columns: usize) -> Self {
        let tile = columns.next_multiple_of(MAX_LANES);
        Self { tile, point: odd_lines(tiles * tile) }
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
    pub fn new(images: Images, points: Points, threads: usize) -> Self {
        let tiles = images.batch * points.grid(&images).iter().product::<usize>();
        let workers = threads.min(tiles * points.count() * points.channels * points.filters / TASK_WORK).max(1);
        // Tasks that share tiles each transform them, so filters are shared out only if tiles are too few.
        let fewest = tiles.div_ceil(TASK_TILES);
        let tile_parts = if fewest < workers { fewest } else { fewest.next_multiple_of(workers).min(tiles) };
        let task_filters =
            points.filters.div_ceil(workers.div_ceil(tile_parts)).next_multiple_of(panel_width(points.isa));
        Self { images, points, tiles, tile_parts, task_filters, workers }
    }

    /// The layouts of one tile's points before rounding, of the left operands, and of one panel's products.
    fn layouts(&self) -> [ByPoint; 3] {
        let (Points { isa, format, channels, .. }, tiles) = (self.points, self.tiles.div_ceil(self.tile_parts));
        [ByPoint::new(1, channels), ByPoint::new(tiles, format.steps(channels)), ByPoint::new(tiles, panel_width(isa))]
    }

    fn worker_bytes(&self) -> usize {
        let matrices = self.layouts().map(|layout| room::<f32>(layout.point * self.points.count()));
        room::<f32>(self.points.channels) + matrices.iter().sum::<usize>()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.workers * self.worker_bytes()
    }

    pub fn run(&self, pool: &ThreadPool, operands: &ConvOperands<'_>, scratch: &mut [u8]) {
        assert_eq!(size_of_val(operands.filters), self.points.bytes());
        let (packed, filter_parts) = (operands.filters, self.points.filters.div_ceil(self.task_filters));
        pool.run_with_scratch(self.tile_parts * filter_parts, scratch, self.worker_bytes(), |task, mut scratch| {
            let (part, first) = (task / filter_parts, task % filter_parts * self.task_filters);
            let tiles = part * self.tiles / self.tile_parts..(part + 1) * self.tiles / self.tile_parts;
            let filters = first..self.points.filters.min(first + self.task_filters);
            let zeros = take::<f32>(&mut scratch, self.points.channels);
            zeros.fill(0.0);
            let [unrounded, left, products] =
                self.layouts().map(|layout| take::<f32>(&mut scratch, layout.point * self.points.count()).as_mut_ptr());
            let buffers = Buffers { zeros, unrounded, left, products };
            let ordered = &mut [Tile::default(); TASK_TILES][..tiles.len()];
            // SAFETY: every size was checked, the scratch space has those layouts, and tasks don't overlap.
            unsafe {
                let count = self.transform_inputs(&tiles, ordered, operands, buffers);
                let (transformed, direct) = ordered.split_at(count);
                let (start, finish) = (operands.output.start(), operands.epilogue.finish());
                for filters in parts(filters.clone(), panel_width(self.points.isa)) {
                    let to = Destination { start, stride: self.points.filters, finish }.at(0, filters.start);
                    if !transformed.is_empty() {
                        self.multiply(count, &filters, packed, buffers);
                        self.store_tiles::<true>(transformed, filters.len(), products, to);
                    }
                    if !direct.is_empty() {
                        self.convolve(count..tiles.len(), &filters, packed, buffers);
                        self.store_tiles::<false>(direct, filters.len(), products, to);
                    }
                }
                self.hand_over(tiles, filters, start, operands.epilogue);
            }
        });
    }

    #[inline(always)]
    fn tiles(&self, tiles: &Range<usize>) -> impl Iterator<Item = Tile> {
        let side = self.points.side;
        lines(self.points.grid(&self.images), tiles.clone())
            .flat_map(move |line| line.xs.map(move |x| Tile { image: line.image, y: line.y * side, x: x * side }))
    }

    /// The number of a position, counted through the whole batch.
    fn position(&self, image: usize, y: usize, x: usize) -> usize {
        (image * self.images.down.positions + y) * self.images.across.positions + x
    }

    /// The channels of each pixel under a tile.
    fn pixels(&self, Tile { image, y, x }: Tile, input: &[f32], zeros: &[f32]) -> [[*const f32; SPAN]; SPAN] {
        let (images, span) = (&self.images, self.points.side + 2);
        let mut pixels = [[zeros.as_ptr(); SPAN]; SPAN];
        for row in images.down.inside(images.down.element(y, 0), 1, span) {
            for column in images.across.inside(images.across.element(x, 0), 1, span) {
                pixels[row][column] = input.as_ptr().wrapping_add(images.offset(image, [y, x], [row, column]));
            }
        }
        pixels
    }

    /// Fills `left` with points for the tiles that suit them, and after those with the pixels of the others. It lists
    /// the tiles in that order, and says how many have points.
    ///
    /// # Safety
    /// The input must have been checked, and `unrounded` and `left` must have their [layouts](Self::layouts).
    unsafe fn transform_inputs(
        &self,
        tiles: &Range<usize>,
        ordered: &mut [Tile],
        operands: &ConvOperands<'_>,
        Buffers { zeros, unrounded, left, .. }: Buffers<'_>,
    ) -> usize {
        let (Points { isa, format, side, channels, .. }, [single, layout, _]) = (self.points, self.layouts());
        let (may_transform, mut free) = (self.points.are_usable(operands.filters), 0..ordered.len());
        for tile in self.tiles(tiles) {
            let pixels = self.pixels(tile, operands.input, zeros);
            let size = [self.images.down.positions - tile.y, self.images.across.positions - tile.x];
            // SAFETY: each pixel has its channels, and each point has room for them up to a whole vector.
            unsafe {
                let transforms =
                    may_transform && with_side!(side, isa, SIDE, V => suits_tile::<V, SIDE>(&pixels, channels, size));
                let index = if transforms { free.next() } else { free.next_back() }.expect("each tile has a place");
                ordered[index] = tile;
                let left = left.add(index * layout.tile);
                let (to, stride) = if format == Format::F32 { (left, layout.point) } else { (unrounded, single.point) };
                if transforms {
                    with_side!(side, isa, SIDE, V => to_points::<V, SIDE>(&pixels, channels, to, stride));
                } else {
                    let pixels = pixels.iter().flat_map(|row| &row[..side + 2]).take(self.points.count());
                    for (number, &pixel) in pixels.enumerate() {
                        to.add(number * stride).copy_from_nonoverlapping(pixel, channels);
                    }
                }
                if format != Format::F32 {
                    let size = [self.points.count(), channels];
                    round_rows(isa, format, Matrix::rows(to, stride), size, left, layout.point);
                }
            }
        }
        free.start
    }

    unsafe fn multiply(&self, tiles: usize, filters: &Range<usize>, packed: &[f32], buffers: Buffers<'_>) {
        let ([_, from, to], panel) = (self.layouts(), filters.start / panel_width(self.points.isa));
        for point in 0..self.points.count() {
            let left = Left::rows(buffers.left.wrapping_add(point * from.point), from.tile);
            let to = Destination::new(buffers.products.wrapping_add(point * to.point), to.tile);
            let size = [tiles, self.points.channels, filters.len()];
            // SAFETY: each component has a left operand, a packed matrix and space for their product.
            unsafe { self.points.matrix(packed, panel, point).multiply(left, size, to) };
        }
    }

    /// Convolves the pixels that `left` has for these tiles. `sums` gets a row for each output, tile after tile.
    ///
    /// # Safety
    /// `left` and `sums` must have the [layouts](Self::layouts) of the left operands and of the products.
    unsafe fn convolve(&self, tiles: Range<usize>, filters: &Range<usize>, packed: &[f32], buffers: Buffers<'_>) {
        let (Points { isa, side, channels, .. }, [_, from, to]) = (self.points, self.layouts());
        let pixel = |y: usize, x: usize| (y * (side + 2) + x) * from.point;
        let (mut corners, rows) = ([0; TASK_TILES * (SPAN - 2) * (SPAN - 2)], tiles.len() * side * side);
        for (row, corner) in corners[..rows].iter_mut().enumerate() {
            *corner = (tiles.start + row / (side * side)) * from.tile + pixel(row / side % side, row % side);
        }
        let mut to = Destination::new(buffers.products, to.tile);
        for tap in 0..TAPS {
            let start = buffers.left.wrapping_add(pixel(tap / 3, tap % 3));
            let left = Left { rows: Rows::At(corners.as_ptr()), ..Left::rows(start, 0) };
            let weights = self.points.tap(packed, filters.start / panel_width(isa), tap);
            // SAFETY: every window lies within its tile, and a tile has fewer outputs than components.
            unsafe { weights.multiply(left, [rows, channels, filters.len()], to) };
            to = to.accumulating();
        }
    }

    /// Writes tiles to the output, from the products of their points or else from their sums.
    ///
    /// # Safety
    /// The products must be those of these tiles, whose pixels the caller must have to itself.
    unsafe fn store_tiles<const FROM_POINTS: bool>(
        &self,
        tiles: &[Tile],
        filters: usize,
        products: *const f32,
        to: Destination,
    ) {
        let (Points { isa, side, .. }, [.., layout]) = (self.points, self.layouts());
        let (height, width) = (self.images.down.positions, self.images.across.positions);
        // SAFETY: the products have whole vectors, and only these tiles' pixels and these filters are written.
        unsafe {
            with_side!(side, isa, SIDE, V => for (index, &Tile { image, y, x }) in tiles.iter().enumerate() {
                let Destination { start, stride: pixel, finish } = to.at(self.position(image, y, x), 0);
                let patch = Patch { start, size: [height - y, width - x, filters], strides: [width * pixel, pixel], finish };
                if FROM_POINTS {
                    patch.fill::<V, SIDE>(products.add(index * layout.tile), layout.point);
                } else {
                    patch.copy::<V, SIDE>(products.add(index * SIDE * SIDE * layout.tile), layout.tile);
                }
            });
        }
    }

    /// Hands each row of pixels that these tiles cover to the epilogue.
    unsafe fn hand_over(&self, tiles: Range<usize>, filters: Range<usize>, output: *mut f32, epilogue: &Epilogue<'_>) {
        let (Images { down, across, .. }, side) = (&self.images, self.points.side);
        for line in lines(self.points.grid(&self.images), tiles) {
            for y in line.y * side..down.positions.min((line.y + 1) * side) {
                let at = |x: usize| self.position(line.image, y, across.positions.min(x * side));
                let block = [at(line.xs.start)..at(line.xs.end), filters.clone()];
                // SAFETY: these pixels and filters are this task's.
                unsafe { epilogue.hand_over(output.cast(), size_of::<f32>(), self.points.filters, block) };
            }
        }
    }
}

/// Transforms the pixels under a tile into points that are `stride` apart, each with room for whole vectors.
#[inline(always)]
unsafe fn to_points<V: Vector, const SIDE: usize>(
    pixels: &[[*const f32; SPAN]; SPAN],
    channels: usize,
    to: *mut f32,
    stride: usize,
) {
    for channel in (0..channels).step_by(V::LANES) {
        // SAFETY: the caller says that each pixel has its channels, and that the points have room.
        unsafe {
            Input::<SIDE>::square(
                V::splat(0.0),
                #[inline(always)]
                |y, x| V::load_first(pixels[y][x].add(channel), V::LANES.min(channels - channel)),
                #[inline(always)]
                |y, points| store_points::<V, SIDE>(y, points, to.add(channel), stride),
            );
        }
    }
}

/// Some filters of the output, from the top left of a tile on.
struct Patch {
    start: *mut f32,
    /// The rows and columns that are left of the image, and the filters.
    size: [usize; 3],
    /// The distances between rows and between pixels.
    strides: [usize; 2],
    finish: Finish,
}

impl Patch {
    /// Transforms products that are `stride` apart into the tile's pixels.
    #[inline(always)]
    unsafe fn fill<V: Vector, const SIDE: usize>(self, products: *const f32, stride: usize) {
        for filter in (0..self.size[2]).step_by(V::LANES) {
            // SAFETY: the caller says that the products have whole vectors, and that the tile's pixels are its own.
            unsafe {
                Output::<SIDE>::square(
                    V::splat(0.0),
                    #[inline(always)]
                    |y, x| V::load(products.add((y * (SIDE + 2) + x) * stride + filter)),
                    #[inline(always)]
                    |y, sums| self.store::<V, SIDE>(y, filter, sums),
                );
            }
        }
    }

    /// Finishes the tile's pixels from their sums, which are `stride` apart.
    ///
    /// # Safety
    /// The sums must have whole vectors, and the caller the tile's pixels to itself.
    #[inline(always)]
    unsafe fn copy<V: Vector, const SIDE: usize>(self, sums: *const f32, stride: usize) {
        for y in 0..SIDE {
            for filter in (0..self.size[2]).step_by(V::LANES) {
                // SAFETY: the caller's promise is passed on.
                unsafe {
                    let mut row = [V::splat(0.0); SPAN];
                    for (x, vector) in row[..SIDE].iter_mut().enumerate() {
                        *vector = V::load(sums.add((y * SIDE + x) * stride + filter));
                    }
                    self.store::<V, SIDE>(y, filter, row);
                }
            }
        }
    }

    /// Finishes what the image has of a row of the tile, and fetches that row of a tile to come.
    #[inline(always)]
    unsafe fn store<V: Vector, const SIDE: usize>(&self, y: usize, filter: usize, sums: [V; SPAN]) {
        let ([height, width, filters], [row, pixel]) = (self.size, self.strides);
        let (offset, lanes) = (y * row + filter, V::LANES.min(filters - filter));
        let (to, finish) = (self.start.wrapping_add(offset), self.finish.at(offset, filter));
        // SAFETY: only pixels of the image and these filters are touched.
        unsafe {
            if y < height && width >= SIDE {
                if (filter * size_of::<f32>()).is_multiple_of(LINE) {
                    for ahead in TILES_AHEAD * SIDE..(TILES_AHEAD + 1) * SIDE {
                        prefetch_to_write(to.wrapping_add(ahead * pixel));
                        finish.addend.inspect(|addend| prefetch(addend.wrapping_add(ahead * pixel)));
                    }
                }
                finish.store::<V, SIDE, 1>(std::array::from_fn(|x| [sums[x]]), to, pixel, lanes);
            } else if y < height {
                for (x, &sums) in sums[..width].iter().enumerate() {
                    finish.at(x * pixel, 0).store([[sums]], to.add(x * pixel), 0, lanes);
                }
            }
        }
    }
}
