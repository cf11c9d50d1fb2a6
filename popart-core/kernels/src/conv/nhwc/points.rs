//! 3 × 3 filters as Winograd's convolution reads them, and when that pays.

use super::conditioning::suits_filters;
use super::images::Images;
use super::transforms::{Filter, SPAN, Transform, store_points, with_side};
use crate::conv::ConvSpec;
use crate::matmul::panels::{Format, MAX_WIDTH, Packing, panel_width, write_rows};
use crate::matmul::sweep::Panels;
use crate::scratch::LINE;
use crate::threads::Disjoint;
use crate::vector::{Vector, lanes};
use crate::{Isa, ThreadPool, WindowAxis};

/// With fewer channels or filters than this, transforms cost more than they save.
const MIN_CHANNELS: usize = 16;
/// Reading a matrix from memory takes about as long as multiplying it by this many rows.
const READING_ROWS: usize = 20;
/// Transforming a channel of a point takes about as long as this many multiply-adds.
const TRANSFORM_WORK: usize = 10;

/// The taps of a filter.
pub const TAPS: usize = 9;

/// The layout of transformed filters: for each panel of filters, a packed matrix for each point and then one for each
/// tap. A last cache line says whether the points are of any use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Points {
    pub isa: Isa,
    pub format: Format,
    /// The outputs along each side of a tile.
    pub side: usize,
    pub channels: usize,
    pub filters: usize,
}

impl Points {
    /// The best size of tile, unless a direct convolution is better.
    pub fn choose(spec: &ConvSpec, bf16_products: bool, isa: Isa) -> Option<Self> {
        let &ConvSpec { channels, filters, .. } = spec;
        let fits = |axis: &WindowAxis| matches!(axis, WindowAxis { size: 3, stride: 1, dilation: 1, .. });
        if spec.groups > 1
            || channels.min(filters) < MIN_CHANNELS
            || !matches!(&spec.window[..], [y, x] if fits(y) && fits(x))
        {
            return None;
        }
        let (images, format) = (Images::of(spec), Format::for_floats(isa, bf16_products));
        let products = |rows: usize| format.steps(channels) * filters * rows.max(READING_ROWS);
        let work = |points: &Self| {
            let tiles = images.batch * points.grid(&images).iter().product::<usize>();
            points.count() * (products(tiles) + tiles * (channels + filters) * TRANSFORM_WORK)
        };
        // Larger tiles magnify rounding by more than `bf16` can bear.
        let sides: &[usize] = if bf16_products { &[2] } else { &[2, 4] };
        let best = sides.iter().map(|&side| Self { isa, format, side, channels, filters }).min_by_key(work);
        best.filter(|points| work(points) < images.taps() * products(images.positions()))
    }

    /// How many points a tile has.
    pub fn count(self) -> usize {
        (self.side + 2).pow(2)
    }

    /// How many tiles cover an image, down and across.
    pub fn grid(self, images: &Images) -> [usize; 2] {
        [images.down.positions, images.across.positions].map(|positions| positions.div_ceil(self.side))
    }

    fn packing(self, columns: usize) -> Packing {
        Packing { isa: self.isa, format: self.format, depth: self.channels, columns }
    }

    pub fn bytes(self) -> usize {
        (self.count() + TAPS) * self.packing(self.filters).bytes() + LINE
    }

    /// Whether packed filters [suit](suits_filters) Winograd's method.
    pub fn are_usable(self, packed: &[f32]) -> bool {
        packed[packed.len() - 1] != 0.0
    }

    /// Where the matrix of a panel and a point starts and how long it is, in bytes.
    fn place(self, panel: usize, point: usize) -> (usize, usize) {
        let (start, length) = self.packing(self.filters).panel_bytes(panel);
        (start * (self.count() + TAPS) + point * length, length)
    }

    /// The matrix of a panel and a point, followed by the next in order, or by the first.
    pub fn matrix(self, packed: &[f32], panel: usize, point: usize) -> Panels {
        let next = match point + 1 < self.count() {
            true => self.panels(packed, panel, point + 1),
            false => self.panels(packed, (panel + 1) % self.packing(self.filters).panel_count(), 0),
        };
        self.panels(packed, panel, point).followed_by(next)
    }

    /// The matrix of a panel and a tap.
    pub fn tap(self, packed: &[f32], panel: usize, tap: usize) -> Panels {
        self.panels(packed, panel, self.count() + tap)
    }

    fn panels(self, packed: &[f32], panel: usize, matrix: usize) -> Panels {
        let start = packed.as_ptr().cast::<u8>().wrapping_add(self.place(panel, matrix).0);
        Panels::packed(self.packing(self.filters - panel * panel_width(self.isa)), start)
    }

    /// Transforms and packs `[3, 3, channels, filters]`.
    pub fn pack(self, pool: &ThreadPool, filters: &[f32], packed: &mut [u8]) {
        assert_eq!([filters.len(), packed.len()], [TAPS * self.channels * self.filters, self.bytes()]);
        packed[self.bytes() - LINE..].fill(suits_filters(self.isa, filters).into());
        let packed = Disjoint::new(packed);
        pool.run(self.packing(self.filters).panel_count(), |panel, _| {
            let (start, length) = self.place(panel, 0);
            // SAFETY: each task has its own panel, and the filters' size was checked.
            unsafe {
                let to = packed.slice(start, (self.count() + TAPS) * length);
                with_side!(self.side, self.isa, SIDE, V => self.pack_panel::<V, SIDE>(filters, panel, to));
            }
        });
    }

    /// Goes through the channels as many at a time as one step of the micro-kernel takes.
    #[inline(always)]
    unsafe fn pack_panel<V: Vector, const SIDE: usize>(self, filters: &[f32], panel: usize, to: &mut [u8]) {
        let first = panel * panel_width(self.isa);
        let columns = panel_width(self.isa).min(self.filters - first);
        let (width, together) = (columns.next_multiple_of(lanes(self.isa)), self.format.step_rows());
        let (step_bytes, point_bytes) = (width * self.format.step_bytes(), self.place(panel, 0).1);
        let mut points = [[0.0; 2 * MAX_WIDTH]; SPAN * SPAN + TAPS];
        for step in 0..self.format.steps(self.channels) {
            let rows = points.as_mut_ptr().cast::<f32>();
            for (row, channel) in (step * together..(step + 1) * together).enumerate() {
                for column in (0..columns).step_by(V::LANES) {
                    let lanes = if channel < self.channels { V::LANES.min(columns - column) } else { 0 };
                    let from = filters[channel.min(self.channels - 1) * self.filters + first + column..].as_ptr();
                    // SAFETY: each tap has these lanes, and each point has room for two rows.
                    unsafe {
                        let rows = rows.add(row * width + column);
                        for tap in 0..TAPS {
                            let weights = V::load_first(from.add(tap * self.channels * self.filters), lanes);
                            weights.store(rows.add((self.count() + tap) * 2 * MAX_WIDTH));
                        }
                        Filter::<SIDE>::square(
                            V::splat(0.0),
                            #[inline(always)]
                            |y, x| V::load_first(from.add((y * 3 + x) * self.channels * self.filters), lanes),
                            #[inline(always)]
                            |y, points| store_points::<V, SIDE>(y, points, rows, 2 * MAX_WIDTH),
                        );
                    }
                }
            }
            for (rows, to) in points.iter().zip(to.chunks_exact_mut(point_bytes)) {
                write_rows(self.format, &rows[..together * width], width, &mut to[step * step_bytes..][..step_bytes]);
            }
        }
    }
}
