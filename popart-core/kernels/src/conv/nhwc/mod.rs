//! Convolution and pooling of NHWC (channels-last) images, with up to three spatial axes.
//!
//! Filters are HWIO: `[taps…, channels / groups, filters]`. A convolution is then a GEMM with a row for each output
//! pixel, which takes the same [`Epilogue`], and vectors lie along the channels whatever the size of the image.
//! [`Conv`] is an implicit GEMM, a GEMM for each tap, a Winograd convolution or a depthwise loop, on `f32`.
//! [`IntegerConv`] is an implicit GEMM on bytes.

mod byte_pooling;
mod col2im;
mod depthwise;
mod depthwise_gradient;
mod depthwise_row;
mod images;
mod implicit_gemm;
mod integer;
mod packing;
mod padded;
mod pixels;
mod shifted_gemm;
#[cfg(test)]
mod tests;
mod unpool;
mod weight_gradient;
mod winograd;
mod winograd1d;

pub use byte_pooling::BytePooling;
pub use col2im::Fold;
pub use depthwise::{IntegerDepthwise, MIN_CHANNELS, Pooling};
pub use integer::IntegerConv;
pub use packing::PackFilters;
pub use unpool::Unpool;
pub use weight_gradient::ConvWeights;

use super::ConvSpec;
use crate::matmul::Epilogue;
use crate::scratch::{elements, elements_mut};
use crate::threads::Disjoint;
use crate::{DataType, Isa, Layout, ThreadPool};
use images::{ConvOperands, Images};
use implicit_gemm::{GemmFilters, ImplicitGemm};
use packing::FilterLayout;
use shifted_gemm::ShiftedGemm;
use winograd::{Winograd, WinogradFilters};
use winograd1d::{MIN_POSITIONS, Winograd1d, Winograd1dFilters};

/// How a convolution is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// As a sum over taps: by GEMMs, or in a depthwise loop.
    Direct,
    /// By Winograd's minimal filtering.
    Winograd,
}

impl Algorithm {
    /// The one that is expected to be quicker.
    pub fn best(spec: &ConvSpec, bf16_products: bool, isa: Isa) -> Self {
        let pays = Winograd1dFilters::choose(spec, bf16_products, isa).is_some()
            || WinogradFilters::choose(spec, bf16_products, isa).is_some();
        if pays { Self::Winograd } else { Self::Direct }
    }
}

/// A planned convolution.
#[derive(Clone, Debug)]
pub struct Conv {
    images: Images,
    filters: usize,
    method: Method,
    layout: Option<FilterLayout>,
}

#[derive(Clone, Debug)]
enum Method {
    Depthwise(Isa),
    ImplicitGemm(Box<ImplicitGemm>),
    ShiftedGemm(Box<ShiftedGemm>),
    Winograd(Winograd),
    Winograd1d(Winograd1d),
}

impl Conv {
    /// Plans a convolution for a pool of `threads` threads. Panics if it is of another type or rank, or is empty, or
    /// if the algorithm is Winograd's and that isn't the [best](Algorithm::best).
    ///
    /// With `bf16_products`, what is multiplied is rounded to `bf16` first, except in a depthwise convolution.
    pub fn new(spec: &ConvSpec, algorithm: Algorithm, bf16_products: bool, isa: Isa, threads: usize) -> Self {
        assert_eq!(spec.data_type, DataType::F32);
        let images = Images::of(spec);
        let taps = GemmFilters::new(spec, bf16_products, isa);
        let direct = || match ShiftedGemm::pays(&images, spec.groups) {
            true => Method::ShiftedGemm(Box::new(ShiftedGemm::new(images, taps))),
            false => Method::ImplicitGemm(Box::new(ImplicitGemm::new(images, taps, threads))),
        };
        let (method, layout) = if spec.is_depthwise() && spec.channels >= MIN_CHANNELS {
            (Method::Depthwise(isa), None)
        } else if algorithm == Algorithm::Direct {
            (direct(), Some(FilterLayout::Direct(taps)))
        } else if let Some(plan) = Winograd1dFilters::choose(spec, bf16_products, isa) {
            // This packing starts with the direct one, so a short signal needs no other.
            let method = match images.across.positions {
                ..MIN_POSITIONS => direct(),
                _ => Method::Winograd1d(Winograd1d::new(images, plan, threads)),
            };
            (method, Some(FilterLayout::Winograd1d(plan)))
        } else {
            let plan =
                WinogradFilters::choose(spec, bf16_products, isa).expect("the convolution suits Winograd's algorithm");
            (Method::Winograd(Winograd::new(images, plan, threads)), Some(FilterLayout::Winograd(plan)))
        };
        Self { images, filters: spec.filters, method, layout }
    }

    /// How filters must be packed that are a view of a buffer of so many `f32`s or halves. Otherwise they must be
    /// contiguous `f32`s.
    pub fn packing(&self, data_type: DataType, filters: &Layout, elements: usize) -> Option<PackFilters> {
        self.layout.map(|layout| PackFilters::new(layout, data_type, filters, elements))
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        match &self.method {
            Method::Depthwise(_) => 0,
            Method::ImplicitGemm(gemm) => gemm.scratch_bytes(),
            Method::ShiftedGemm(gemm) => gemm.scratch_bytes(),
            Method::Winograd(winograd) => winograd.scratch_bytes(),
            Method::Winograd1d(winograd) => winograd.scratch_bytes(),
        }
    }

    /// Computes the output and its epilogue, from filters that are as [`Self::packing`] says.
    pub fn run(
        &self,
        pool: &ThreadPool,
        input: &[u8],
        filters: &[u8],
        output: &mut [u8],
        scratch: &mut [u8],
        epilogue: &Epilogue<'_>,
    ) {
        let (input, output) = (elements(input), elements_mut(output));
        self.images.check(input, output, self.filters);
        epilogue.check(self.images.positions(), self.filters);
        let scratch = &mut scratch[..self.scratch_bytes()];
        let operands = &ConvOperands { input, filters: elements(filters), output: Disjoint::new(output), epilogue };
        match &self.method {
            Method::Depthwise(isa) => depthwise::convolve(&self.images, *isa, pool, operands),
            Method::ImplicitGemm(gemm) => gemm.run(pool, operands, scratch),
            Method::ShiftedGemm(gemm) => gemm.run(pool, operands, scratch),
            Method::Winograd(winograd) => winograd.run(pool, operands, scratch),
            Method::Winograd1d(winograd) => winograd.run(pool, operands, scratch),
        }
    }
}
