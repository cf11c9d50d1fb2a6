//! The transformed filters of a convolution along one axis, and which convolutions have them.

use super::transforms::{ALPHA, FINITE, M, filter_weight};
use crate::conv::ConvSpec;
use crate::conv::nhwc::implicit_gemm::GemmFilters;
use crate::conv::nhwc::winograd::conditioning::are_filters_safe;
use crate::matmul::macrokernel::Panels;
use crate::matmul::panels::{Format, PackedLayout};
use crate::scratch::{CACHE_LINE, elements, elements_mut};
use crate::threads::Disjoint;
use crate::vector::vectorised;
use crate::{Isa, ThreadPool, WindowAxis};

/// With fewer channels than this, transforms cost more than they save.
const MIN_CHANNELS: usize = 16;
/// The most channels times filters. Wider layers run at low rates, where their time goes into reading the filters, and
/// transformed filters are larger.
const MAX_WIDTH: usize = 96 << 10;
/// A task transforms the tiles of a whole window beyond its own, so a window may span only so many pixels.
const MAX_SPAN: usize = 256;

/// The layout of the packed filters: the taps as a direct convolution has them, the components, and a cache line that
/// says whether the filters are safe to transform.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Winograd1dFilters {
    pub isa: Isa,
    pub taps: usize,
    pub channels: usize,
    pub filters: usize,
}

impl Winograd1dFilters {
    /// The layout, if the algorithm pays. That doesn't depend on the input's length, so one packing serves all.
    pub fn choose(spec: &ConvSpec, bf16_products: bool, isa: Isa) -> Option<Self> {
        let &ConvSpec { channels, filters, groups, .. } = spec;
        let [WindowAxis { size: taps @ 3.., stride: 1, dilation, .. }] = spec.window[..] else { return None };
        let is_modest = channels.saturating_mul(filters) <= MAX_WIDTH && dilation.saturating_mul(taps) <= MAX_SPAN;
        (groups == 1 && !bf16_products && channels >= MIN_CHANNELS && is_modest).then_some(Self {
            isa,
            taps,
            channels,
            filters,
        })
    }

    /// How many groups the taps make. The last may have fewer than the others, or one more.
    pub fn groups(self) -> usize {
        (self.taps - 1).div_ceil(M)
    }

    /// How many components a tile has.
    pub fn components(self) -> usize {
        if self.taps > M * self.groups() { ALPHA } else { FINITE }
    }

    /// The first group that has a component. Those after it do too.
    pub fn first_group(self, component: usize) -> usize {
        if component < FINITE { 0 } else { self.groups() - 1 }
    }

    /// The first part of the packing.
    pub fn direct(self) -> GemmFilters {
        GemmFilters { groups: 1, count: self.taps, tap: self.layout(1) }
    }

    /// The layout of so many matrices of `[channels, filters]`, one below another.
    fn layout(self, matrices: usize) -> PackedLayout {
        PackedLayout { isa: self.isa, format: Format::F32, depth: matrices * self.channels, columns: self.filters }
    }

    /// For each component in turn, a matrix for each group that has it.
    fn transformed(self) -> PackedLayout {
        self.layout(FINITE * self.groups() + self.components() - FINITE)
    }

    pub fn bytes(self) -> usize {
        self.direct().bytes() + self.transformed().bytes() + CACHE_LINE
    }

    /// Whether the packed filters were found [safe](are_filters_safe) to transform.
    pub fn are_usable(self, packed: &[f32]) -> bool {
        packed[packed.len() - 1] != 0.0
    }

    /// The taps, from the panel that starts at this filter on.
    pub fn of_taps(self, packed: &[f32], filter: usize) -> Panels {
        Panels::packed(self.layout(self.taps), packed.as_ptr().cast()).at(0, filter)
    }

    /// A component's matrices, from the panel that starts at this filter on.
    pub fn of_component(self, packed: &[f32], component: usize, filter: usize) -> Panels {
        let start = packed.as_ptr().cast::<u8>().wrapping_add(self.direct().bytes());
        Panels::packed(self.transformed(), start).at(component * self.groups() * self.channels, filter)
    }

    /// Transforms and packs `[taps, channels, filters]`.
    pub fn pack(self, pool: &ThreadPool, filters: &[f32], packed: &mut [u8]) {
        assert_eq!(packed.len(), self.bytes());
        let (taps, rest) = packed.split_at_mut(self.direct().bytes());
        let (transformed, flag) = rest.split_at_mut(self.transformed().bytes());
        self.direct().pack(pool, filters, taps);
        flag.fill(are_filters_safe(self.isa, filters).into());
        let transformed = Disjoint::new(transformed);
        pool.run(self.transformed().panel_count(), |panel, _| {
            let [from, to] = [self.layout(self.taps), self.transformed()].map(|layout| layout.panel_bytes(panel));
            // SAFETY: each task has its own panel, and there is an `Isa`.
            unsafe {
                let (from, to) = (elements(&taps[from.0..][..from.1]), elements_mut(transformed.slice(to.0, to.1)));
                vectorised!(self.isa, _V => self.transform_panel(from, to));
            }
        });
    }

    /// Makes a panel of components from one of taps. Each element is summed in `f64`, and rounded once.
    #[inline(always)]
    fn transform_panel(self, taps: &[f32], to: &mut [f32]) {
        let (length, groups) = (taps.len() / self.taps, self.groups());
        let (finite, infinite) = to.split_at_mut(FINITE * groups * length);
        infinite.copy_from_slice(&taps[taps.len() - infinite.len()..]);
        for (index, to) in finite.chunks_exact_mut(length).enumerate() {
            let (component, first) = (index / groups, index % groups * M);
            let count = if first == (groups - 1) * M { self.taps - first } else { M };
            let terms: [_; M + 1] = std::array::from_fn(|tap| {
                let weight = if tap < count { filter_weight(component, tap) } else { 0.0 };
                (weight, &taps[(first + tap.min(count - 1)) * length..][..length])
            });
            for (at, to) in to.iter_mut().enumerate() {
                *to = terms.iter().fold(0.0, |sum, (weight, tap)| sum + weight * f64::from(tap[at])) as f32;
            }
        }
    }
}
