//! Convolution and pooling of NHWC (channels-last) `f32` images, with one or two spatial axes.
//!
//! Filters are HWIO: `[taps…, channels / groups, filters]`. A convolution is then a GEMM with a row for each output
//! pixel, which takes the same [`Epilogue`], and vectors lie along the channels whatever the size of the image.
//! [`Conv`] is an implicit GEMM, a Winograd convolution or a depthwise loop.

mod im2col;
mod images;
mod implicit_gemm;
mod padded;
mod weight_gradient;

mod depthwise;
mod depthwise_row;
#[cfg(test)]
mod tests;

mod unpool;
mod winograd;

pub use depthwise::Pooling;
pub use im2col::{Fold, Unfold};
pub use unpool::Unpool;
pub use weight_gradient::ConvWeights;

use super::ConvSpec;
use crate::matmul::Epilogue;
use crate::scratch::{elements, elements_mut};
use crate::threads::Disjoint;
use crate::{Isa, ThreadPool};
use images::{ConvOperands, Images};
use implicit_gemm::{GemmFilters, ImplicitGemm};

/// By Winograd's minimal filtering, F(2×2, 3×3) or F(4×4, 3×3).
use winograd::{Winograd, WinogradFilters};

/// With fewer channels than this, vectors along them would be mostly empty.
pub const MIN_CHANNELS: usize = 4;

/// How a convolution is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// As a sum over taps: an implicit GEMM, or a depthwise loop.
    Direct,
    /// By Winograd's minimal filtering.
    Winograd,
}

impl Algorithm {
    /// The one that is expected to be quicker.
    pub fn best(spec: &ConvSpec, bf16_products: bool, isa: Isa) -> Self {
        if WinogradFilters::choose(spec, bf16_products, isa).is_some() { Self::Winograd } else { Self::Direct }
    }
}

/// A planned convolution.
#[derive(Clone, Debug)]
pub struct Conv {
    images: Images,
    filters: usize,
    method: Method,
}

#[derive(Clone, Debug)]
enum Method {
    Depthwise(Isa),
    ImplicitGemm(Box<ImplicitGemm>),
    Winograd(Winograd),
}

impl Conv {
    /// Plans a convolution for a pool of `threads` threads. Panics if it is of another type or rank, or is empty, or
    /// if the algorithm is Winograd's and that isn't the [best](Algorithm::best).
    ///
    /// With `bf16_products`, what is multiplied is rounded to `bf16` first, except in a depthwise convolution.
    pub fn new(spec: &ConvSpec, algorithm: Algorithm, bf16_products: bool, isa: Isa, threads: usize) -> Self {
        let images = Images::of(spec);
        let method = if spec.is_depthwise() && spec.channels >= MIN_CHANNELS {
            Method::Depthwise(isa)
        } else if algorithm == Algorithm::Winograd {
            let plan =
                WinogradFilters::choose(spec, bf16_products, isa).expect("the convolution suits Winograd's algorithm");
            Method::Winograd(Winograd::new(images, plan, threads))
        } else {
            Method::ImplicitGemm(ImplicitGemm::new(spec, bf16_products, isa, threads).into())
        };
        Self { images, filters: spec.filters, method }
    }

    /// How the filters must be packed, unless they are used as they are.
    pub fn packing(&self) -> Option<PackFilters> {
        match &self.method {
            Method::Depthwise(_) => None,
            Method::ImplicitGemm(gemm) => Some(PackFilters(FilterLayout::Direct(gemm.taps))),
            Method::Winograd(winograd) => Some(PackFilters(FilterLayout::Winograd(winograd.plan))),
        }
    }

    /// The scratch space that [`Self::run`] needs.
    pub fn scratch_bytes(&self) -> usize {
        match &self.method {
            Method::Depthwise(_) => 0,
            Method::ImplicitGemm(gemm) => gemm.scratch_bytes(),
            Method::Winograd(winograd) => winograd.scratch_bytes(),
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
            Method::Winograd(winograd) => winograd.run(pool, operands, scratch),
        }
    }
}

/// Packs filters for a [`Conv`]. Two that are equal make the same bytes, so this can key a cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PackFilters(FilterLayout);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum FilterLayout {
    Direct(GemmFilters),
    Winograd(WinogradFilters),
}

impl PackFilters {
    /// The size of the packed filters.
    pub fn bytes(&self) -> usize {
        match &self.0 {
            FilterLayout::Direct(taps) => taps.bytes(),
            FilterLayout::Winograd(plan) => plan.bytes(),
        }
    }

    /// Packs `filters` into `packed`, which should start on a cache line.
    pub fn run(&self, pool: &ThreadPool, filters: &[u8], packed: &mut [u8]) {
        match &self.0 {
            FilterLayout::Direct(taps) => taps.pack(pool, elements(filters), packed),
            FilterLayout::Winograd(plan) => plan.pack(pool, elements(filters), packed),
        }
    }
}
