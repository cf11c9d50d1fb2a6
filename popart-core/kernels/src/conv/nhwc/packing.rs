//! Packing a convolution's filters once for many runs, and restoring them.

use super::implicit_gemm::GemmFilters;
use super::winograd::WinogradFilters;
use super::winograd1d::Winograd1dFilters;
use crate::copy::{StridedCopy, is_injective, with_size};
use crate::map::Map;
use crate::matmul::panels::Format;
use crate::scratch::{bytes_for, elements, elements_mut};
use crate::{DataType, Isa, Layout, ThreadPool};

/// Packs filters for a [`Conv`](super::Conv). Two that are equal make the same bytes, so this can key a cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PackFilters {
    layout: FilterLayout,
    /// Where the elements of the HWIO filters lie in their buffer.
    source: Layout,
    data_type: DataType,
    is_lossless: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FilterLayout {
    Direct(GemmFilters),
    Winograd(WinogradFilters),
    Winograd1d(Winograd1dFilters),
}

impl FilterLayout {
    fn format(self) -> Format {
        match self {
            Self::Direct(taps) => taps.tap.format,
            Self::Winograd(plan) => plan.format,
            Self::Winograd1d(_) => Format::F32,
        }
    }
}

impl PackFilters {
    /// Plans to pack a view of a buffer that has so many elements.
    pub(super) fn new(layout: FilterLayout, data_type: DataType, source: &Layout, elements: usize) -> Self {
        assert!(data_type == DataType::F32 || data_type.is_half(), "filters of {data_type} can't be packed");
        let is_exact = layout.format() == Format::F32 || data_type == DataType::BF16;
        let is_lossless = is_exact && source.count() == elements && is_injective(source);
        Self { layout, source: source.merged(), data_type, is_lossless }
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
        if self.is_read_in_place() { 0 } else { bytes_for::<f32>(self.source.count()) }
    }

    /// Packs the filters that are in `buffer` into `packed`, which should start on a cache line.
    pub fn run(&self, pool: &ThreadPool, buffer: &[u8], packed: &mut [u8], scratch: &mut [u8]) {
        let filters = if self.is_read_in_place() {
            &elements(buffer)[self.source.offset..]
        } else if self.data_type.is_half() {
            Map::cast(self.data_type, &self.source, DataType::F32, pool.isa()).run(pool, buffer, scratch);
            elements(scratch)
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

    /// Whether [`Self::unpack`] can restore the whole buffer.
    pub fn is_lossless(&self) -> bool {
        self.is_lossless
    }

    /// Undoes [`Self::run`]. Panics unless that was lossless.
    pub fn unpack(&self, packed: &[u8], buffer: &mut [u8]) {
        assert!(self.is_lossless, "the packing can't be undone");
        let (pool, count) = (ThreadPool::new(1, Isa::best()), self.source.count());
        let held = if self.layout.format() == Format::F32 { DataType::F32 } else { DataType::BF16 };
        let [mut filters, mut narrowed] = [(); 2].map(|()| vec![0u32; count]);
        let [filters, narrowed] = [&mut filters, &mut narrowed].map(|it| bytemuck::cast_slice_mut(it));
        with_size!(held.size(), T => match self.layout {
            FilterLayout::Direct(taps) => taps.unpack::<T>(elements(packed), elements_mut(filters)),
            FilterLayout::Winograd(plan) => plan.unpack::<T>(elements(packed), &mut elements_mut(filters)[..count]),
            FilterLayout::Winograd1d(plan) => plan.direct().unpack::<T>(elements(packed), elements_mut(filters)),
        });
        Map::cast(held, &self.ordered(), self.data_type, pool.isa()).run(&pool, filters, narrowed);
        StridedCopy::new(self.data_type.size(), &self.ordered(), &self.source).run(&pool, narrowed, buffer);
    }

    fn is_read_in_place(&self) -> bool {
        self.data_type == DataType::F32 && self.source.is_contiguous()
    }

    fn ordered(&self) -> Layout {
        Layout::contiguous(&self.source.shape())
    }
}
