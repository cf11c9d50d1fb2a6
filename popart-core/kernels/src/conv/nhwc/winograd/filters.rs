//! Winograd's transformed filters, and the cost model that picks the size of tile.

use super::conditioning::are_filters_safe;
use super::transforms::{FilterTransform, MAX_ALPHA, Transform, store_row, with_tile_size};
use crate::conv::ConvSpec;
use crate::conv::nhwc::images::Images;
use crate::matmul::macrokernel::Panels;
use crate::matmul::panels::{Format, MAX_NR, PackedLayout, panel_width, write_rows};
use crate::scratch::CACHE_LINE;
use crate::threads::Disjoint;
use crate::vector::{Vector, lanes};
use crate::{Isa, ThreadPool, WindowAxis};

/// With fewer channels or filters than this, transforms cost more than they save.
const MIN_CHANNELS: usize = 16;
/// Reading a matrix from memory takes about as long as multiplying it by this many rows.
const LOAD_COST_ROWS: usize = 20;
/// Transforming a channel of a component takes about as long as this many multiply-adds.
const TRANSFORM_COST: usize = 10;

/// The taps of a filter.
pub const TAPS: usize = 9;

/// The layout of transformed filters. Each panel has a packed matrix for each component, and then one for each tap, for
/// tiles that are convolved directly. A last cache line says whether the filters are safe to transform.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WinogradFilters {
    pub isa: Isa,
    pub format: Format,
    /// The outputs along each side of a tile: the m of F(m×m, 3×3).
    pub m: usize,
    pub channels: usize,
    pub filters: usize,
}

impl WinogradFilters {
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
        let products = |rows: usize| format.steps(channels) * filters * rows.max(LOAD_COST_ROWS);
        let work = |plan: &Self| {
            let tiles = images.batch * plan.grid(&images).iter().product::<usize>();
            plan.components() * (products(tiles) + tiles * (channels + filters) * TRANSFORM_COST)
        };
        // Larger tiles magnify rounding by more than `bf16` can bear.
        let sizes: &[usize] = if bf16_products { &[2] } else { &[2, 4] };
        let best = sizes.iter().map(|&m| Self { isa, format, m, channels, filters }).min_by_key(work);
        best.filter(|plan| work(plan) < images.taps() * products(images.positions()))
    }

    /// How many components a tile has.
    pub fn components(self) -> usize {
        (self.m + 2).pow(2)
    }

    /// How many tiles cover an image, down and across.
    pub fn grid(self, images: &Images) -> [usize; 2] {
        [images.down.positions, images.across.positions].map(|positions| positions.div_ceil(self.m))
    }

    fn layout(self, columns: usize) -> PackedLayout {
        PackedLayout { isa: self.isa, format: self.format, depth: self.channels, columns }
    }

    pub fn bytes(self) -> usize {
        (self.components() + TAPS) * self.layout(self.filters).bytes() + CACHE_LINE
    }

    /// Whether the packed filters were found [safe](are_filters_safe) to transform.
    pub fn are_usable(self, packed: &[f32]) -> bool {
        packed[packed.len() - 1] != 0.0
    }

    /// Where the matrix of a panel and a component starts and how long it is, in bytes.
    fn byte_range(self, panel: usize, component: usize) -> (usize, usize) {
        let (start, length) = self.layout(self.filters).panel_bytes(panel);
        (start * (self.components() + TAPS) + component * length, length)
    }

    /// The matrix of a panel and a component, set to prefetch the one that is used next.
    pub fn matrix(self, packed: &[f32], panel: usize, component: usize) -> Panels {
        let next = match component + 1 < self.components() {
            true => self.panels(packed, panel, component + 1),
            false => self.panels(packed, (panel + 1) % self.layout(self.filters).panel_count(), 0),
        };
        self.panels(packed, panel, component).with_next(next)
    }

    /// The matrix of a panel and a tap.
    pub fn tap(self, packed: &[f32], panel: usize, tap: usize) -> Panels {
        self.panels(packed, panel, self.components() + tap)
    }

    fn panels(self, packed: &[f32], panel: usize, matrix: usize) -> Panels {
        let start = packed.as_ptr().cast::<u8>().wrapping_add(self.byte_range(panel, matrix).0);
        Panels::packed(self.layout(self.filters - panel * panel_width(self.isa)), start)
    }

    /// Transforms and packs `[3, 3, channels, filters]`.
    pub fn pack(self, pool: &ThreadPool, filters: &[f32], packed: &mut [u8]) {
        assert_eq!([filters.len(), packed.len()], [TAPS * self.channels * self.filters, self.bytes()]);
        packed[self.bytes() - CACHE_LINE..].fill(are_filters_safe(self.isa, filters).into());
        let packed = Disjoint::new(packed);
        pool.run(self.layout(self.filters).panel_count(), |panel, _| {
            let (start, length) = self.byte_range(panel, 0);
            // SAFETY: each task has its own panel, and the filters' size was checked.
            unsafe {
                let to = packed.slice(start, (self.components() + TAPS) * length);
                with_tile_size!(self.m, self.isa, M, V => self.pack_panel::<V, M>(filters, panel, to));
            }
        });
    }

    /// Undoes [`Self::pack`]. The packed elements must each be a `T`.
    pub fn unpack<T: Copy>(self, packed: &[T], filters: &mut [T]) {
        let layout = self.layout(self.filters);
        for (tap, to) in filters.chunks_exact_mut(self.channels * self.filters).enumerate() {
            for panel in 0..layout.panel_count() {
                let from = &packed[self.byte_range(panel, self.components() + tap).0 / size_of::<T>()..];
                layout.unpack_panel(from, panel, to, [self.filters, 1]);
            }
        }
    }

    /// Transforms and packs one panel, as many channels at a time as a step of the microkernel takes.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set, `M` must be `self.m`, and `filters` must be `[3, 3, channels,
    /// filters]`.
    #[inline(always)]
    unsafe fn pack_panel<V: Vector, const M: usize>(self, filters: &[f32], panel: usize, to: &mut [u8]) {
        let first = panel * panel_width(self.isa);
        let columns = panel_width(self.isa).min(self.filters - first);
        let (width, together) = (columns.next_multiple_of(lanes(self.isa)), self.format.step_rows());
        let (step_bytes, component_bytes) = (width * self.format.step_bytes(), self.byte_range(panel, 0).1);
        let mut components = [[0.0; 2 * MAX_NR]; MAX_ALPHA * MAX_ALPHA + TAPS];
        for step in 0..self.format.steps(self.channels) {
            let rows = components.as_mut_ptr().cast::<f32>();
            for (row, channel) in (step * together..(step + 1) * together).enumerate() {
                for column in (0..columns).step_by(V::LANES) {
                    // An odd number of channels leaves half of the last pair to fill with zeros.
                    let lanes = if channel < self.channels { V::LANES.min(columns - column) } else { 0 };
                    let from = filters[channel.min(self.channels - 1) * self.filters + first + column..].as_ptr();
                    // SAFETY: each tap has these lanes, and each component holds two rows.
                    unsafe {
                        let rows = rows.add(row * width + column);
                        for tap in 0..TAPS {
                            let weights = V::load_first(from.add(tap * self.channels * self.filters), lanes);
                            weights.store(rows.add((self.components() + tap) * 2 * MAX_NR));
                        }
                        FilterTransform::<M>::apply_2d(
                            V::splat(0.0),
                            #[inline(always)]
                            |y, x| V::load_first(from.add((y * 3 + x) * self.channels * self.filters), lanes),
                            #[inline(always)]
                            |y, row| store_row::<V, M>(y, row, rows, 2 * MAX_NR),
                        );
                    }
                }
            }
            for (rows, to) in components.iter().zip(to.chunks_exact_mut(component_bytes)) {
                write_rows(self.format, &rows[..together * width], width, &mut to[step * step_bytes..][..step_bytes]);
            }
        }
    }
}
