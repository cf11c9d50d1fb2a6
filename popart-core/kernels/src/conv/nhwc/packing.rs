//! Packing a convolution's filters once for many runs, and restoring them.

use super::implicit_gemm::GemmFilters;
use super::winograd::WinogradFilters;
use super::winograd1d::Winograd1dFilters;
use crate::copy::{StridedCopy, is_injective};
use crate::matmul::panels::Format;
use crate::scratch::{bytes_for, elements};
use crate::{Isa, Layout, ThreadPool};

/// Packs filters for a [`Conv`](super::Conv). Two that are equal make the same bytes, so this can key a cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PackFilters {
    layout: FilterLayout,
    /// Where the elements of the HWIO filters lie in their buffer.
    source: Layout,
    is_lossless: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FilterLayout {
    Direct(GemmFilters),
    Winograd(WinogradFilters),
    Winograd1d(Winograd1dFilters),
}

impl PackFilters {
    /// Plans to pack a view of a buffer that has so many elements.
    pub(super) fn new(layout: FilterLayout, source: &Layout, elements: usize) -> Self {
        let format = match layout {
            FilterLayout::Direct(taps) => taps.tap.format,
            FilterLayout::Winograd(plan) => plan.format,
            FilterLayout::Winograd1d(_) => Format::F32,
        };
        let is_lossless = format == Format::F32 && source.count() == elements && is_injective(source);
        Self { layout, source: source.merged(), is_lossless }
    }

    /// The size of the packed filters.
    pub fn bytes(&self) -> usize {
        match self.layout {
            FilterLayout::Direct(taps) => taps.bytes(),
            FilterLayout::Winograd(plan) => plan.bytes(),
            FilterLayout::Winograd1d(plan) => plan.bytes(),
        }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        if self.source.is_contiguous() { 0 } else { bytes_for::<f32>(self.source.count()) }
    }

    /// Packs the filters that are in `buffer` into `packed`, which should start on a cache line.
    pub fn run(&self, pool: &ThreadPool, buffer: &[u8], packed: &mut [u8], scratch: &mut [u8]) {
        let filters = if self.source.is_contiguous() {
            &elements(buffer)[self.source.offset..]
        } else {
            StridedCopy::new(size_of::<f32>(), &self.source, &self.ordered()).run(pool, buffer, scratch);
            elements(scratch)
        };
        let filters = &filters[..self.source.count()];
        match self.layout {
            FilterLayout::Direct(taps) => taps.pack(pool, filters, packed),
            FilterLayout::Winograd(plan) => plan.pack(pool, filters, packed),
            FilterLayout::Winograd1d(plan) => plan.pack(pool, filters, packed),
        }
    }

    /// Whether [`Self::unpack`] can restore the whole buffer, bit for bit.
    pub fn is_lossless(&self) -> bool {
        self.is_lossless
    }

    /// Undoes [`Self::run`]. Panics unless that was lossless.
    pub fn unpack(&self, packed: &[u8], buffer: &mut [u8]) {
        assert!(self.is_lossless, "the packing can't be undone");
        let mut filters = vec![0f32; self.source.count()];
        match self.layout {
            FilterLayout::Direct(taps) => taps.unpack(elements(packed), &mut filters),
            FilterLayout::Winograd(plan) => plan.unpack(elements(packed), &mut filters),
            FilterLayout::Winograd1d(plan) => plan.direct().unpack(elements(packed), &mut filters),
        }
        let copy = StridedCopy::new(size_of::<f32>(), &self.ordered(), &self.source);
        copy.run(&ThreadPool::new(1, Isa::best()), bytemuck::cast_slice(&filters), buffer);
    }

    fn ordered(&self) -> Layout {
        Layout::contiguous(&self.source.shape())
    }
}
