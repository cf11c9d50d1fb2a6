//! Depthwise convolution and pooling of NHWC images, as direct loops with vectors along the channels.

use super::depthwise_row::Row;
use super::images::{ConvOperands, Images};
use super::pixels::{Bytes, Floats, Pixels};
use crate::conv::ConvSpec;
use crate::conv::combine::{Combine, MaxPool, MulAdd, SumPool};
use crate::function::Reduction;
use crate::matmul::Epilogue;
use crate::matmul::microkernel::Destination;
use crate::matmul::quantized::{IntegerParameters, Requantization, Sums};
use crate::scratch::{elements, elements_mut};
use crate::size::product;
use crate::threads::Disjoint;
use crate::{DataType, Isa, ThreadPool, Window};

/// With fewer channels than this, vectors along them would be mostly empty.
pub const MIN_CHANNELS: usize = 4;

/// A convolution with one filter for each channel.
pub fn convolve(images: &Images, isa: Isa, pool: &ThreadPool, operands: &ConvOperands<'_>) {
    let &ConvOperands { input, filters, ref output, epilogue } = operands;
    run_rows::<MulAdd, _>(images, isa, pool, (Floats, input, filters), output, epilogue);
}

/// A convolution of `u8` or `i8` images with one filter for each channel.
///
/// There are no four bytes to multiply at once, so it sums in `f32`, which is exact for up to `MAX_TAPS` taps.
#[derive(Clone, Debug)]
pub struct IntegerDepthwise {
    images: Images,
    data_type: DataType,
    sums: Sums,
}

impl IntegerDepthwise {
    /// So many products of two centred bytes have a sum that `f32` holds.
    const MAX_TAPS: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

    /// Whether it can compute a convolution.
    pub fn suits(spec: &ConvSpec) -> bool {
        let taps = product(spec.window.iter().map(|axis| axis.size));
        spec.is_depthwise() && spec.channels >= MIN_CHANNELS && (2..=Self::MAX_TAPS).contains(&taps)
    }

    /// Plans a convolution that it suits.
    pub fn new(spec: &ConvSpec, sums: Sums) -> Self {
        assert!(Self::suits(spec), "the convolution isn't depthwise");
        Self { images: Images::of(spec), data_type: spec.data_type, sums }
    }

    /// As [`IntegerConv::run`](super::IntegerConv::run), with filters that are centred already: `f32`s of `[taps…, channels]`.
    pub fn run(
        &self,
        pool: &ThreadPool,
        ([input, filters], parameters): ([&[u8]; 2], IntegerParameters<'_>),
        output: &mut [u8],
        epilogue: &Epilogue<'_>,
    ) {
        let images = &self.images;
        assert_eq!(input.len(), images.elements(), "the input has the wrong size");
        let requantization =
            Requantization::new(self.sums, parameters, epilogue, (output, [images.positions(), images.channels]));
        let operands = (Bytes::new(self.data_type, requantization), input, elements(filters));
        run_rows::<MulAdd, _>(images, pool.isa(), pool, operands, &Disjoint::new(output), epilogue);
    }
}

/// The sum or the maximum of each window. Padding takes no part.
#[derive(Clone, Debug)]
pub struct Pooling {
    images: Images,
    reduction: Reduction,
}

impl Pooling {
    /// Plans a `Sum` or a `Max` over `[batch, spatial…, channels]`.
    pub fn new(reduction: Reduction, shape: &[usize], window: &Window) -> Self {
        assert!(matches!(reduction, Reduction::Sum | Reduction::Max), "there is no pooling by {reduction:?}");
        Self { images: Images::shaped(shape, window), reduction }
    }

    /// Pools `input` into `result`.
    pub fn run(&self, pool: &ThreadPool, input: &[u8], result: &mut [u8]) {
        let (input, result) = (elements(input), elements_mut(result));
        self.images.check(input, result, self.images.channels);
        let run_rows = if self.reduction == Reduction::Max { run_rows::<MaxPool, _> } else { run_rows::<SumPool, _> };
        run_rows(&self.images, pool.isa(), pool, (Floats, input, &[]), &Disjoint::new(result), &Epilogue::default());
    }
}

/// Shares out the rows of the output between threads. The input, the output and the epilogue must have been checked.
fn run_rows<C: Combine, P: Pixels + Sync>(
    images: &Images,
    isa: Isa,
    pool: &ThreadPool,
    (pixels, input, weights): (P, &[P::Element], &[f32]),
    output: &Disjoint<'_, P::Element>,
    epilogue: &Epilogue<'_>,
) {
    assert!(!C::HAS_WEIGHTS || weights.len() == images.taps() * images.channels, "the filters have the wrong size");
    let size = images.task_rows() * images.across.positions;
    pool.run(images.positions().div_ceil(size), |task, _| {
        let positions = task * size..images.positions().min((task + 1) * size);
        let output =
            Destination { start: output.start().cast(), stride: images.channels, post_ops: epilogue.post_ops() };
        // SAFETY: every size was checked, and each task has its own rows of the output.
        unsafe {
            for span in images.row_spans(positions.clone()) {
                Row { images, pixels, input, weights, taps: images.tap_rows(&span), span, output }.run::<C>(isa);
            }
            let block = [positions, 0..images.channels];
            epilogue.call_hook(output.start.cast(), pixels.output_size(), images.channels, block);
        }
    });
}
