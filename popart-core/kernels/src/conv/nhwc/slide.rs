//! Windows that keep channels apart: depthwise convolution and pooling.

use super::images::{ConvOperands, Images};
use super::row::{Combine, Max, Row, Sum, Weighted};
use crate::function::Reduction;
use crate::matmul::Epilogue;
use crate::scratch::{elements, elements_mut};
use crate::threads::Disjoint;
use crate::{Isa, ThreadPool, Window};

/// A convolution with one filter for each channel.
pub fn convolve(images: &Images, isa: Isa, pool: &ThreadPool, operands: &ConvOperands<'_>) {
    assert_eq!(operands.filters.len(), images.taps() * images.channels);
    slide::<Weighted>(images, isa, pool, operands);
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
        let slide = if self.reduction == Reduction::Max { slide::<Max> } else { slide::<Sum> };
        let (output, epilogue) = (Disjoint::new(result), &Epilogue::default());
        slide(&self.images, pool.isa(), pool, &ConvOperands { input, filters: &[], output, epilogue });
    }
}

/// Slides the window over images whose sizes were checked.
fn slide<C: Combine>(images: &Images, isa: Isa, pool: &ThreadPool, operands: &ConvOperands<'_>) {
    let &ConvOperands { input, filters: weights, ref output, epilogue } = operands;
    let size = images.task_rows() * images.across.positions;
    pool.run(images.positions().div_ceil(size), |task, _| {
        let positions = task * size..images.positions().min((task + 1) * size);
        // SAFETY: every size was checked, and each task has its own rows of the output.
        unsafe {
            for line in images.lines(positions.clone()) {
                let (rows, finish) = (images.down.taps_at(line.y), epilogue.finish());
                let row = Row { images, input, weights, line, rows, output: output.start(), finish };
                row.run::<C>(isa);
            }
            let block = [positions, 0..images.channels];
            epilogue.hand_over(output.start().cast(), size_of::<f32>(), images.channels, block);
        }
    });
}
