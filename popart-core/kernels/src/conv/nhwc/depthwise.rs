//! Depthwise convolution and pooling of NHWC images, as direct loops with vectors along the channels.

use super::depthwise_row::{Combine, MaxPool, MulAdd, Row, SumPool};
use super::images::{ConvOperands, Images};
use crate::function::Reduction;
use crate::matmul::Epilogue;
use crate::scratch::{elements, elements_mut};
use crate::threads::Disjoint;
use crate::{Isa, ThreadPool, Window};

/// A convolution with one filter for each channel.
pub fn convolve(images: &Images, isa: Isa, pool: &ThreadPool, operands: &ConvOperands<'_>) {
    assert_eq!(operands.filters.len(), images.taps() * images.channels);
    run_rows::<MulAdd>(images, isa, pool, operands);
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
        let run_rows = if self.reduction == Reduction::Max { run_rows::<MaxPool> } else { run_rows::<SumPool> };
        let (output, epilogue) = (Disjoint::new(result), &Epilogue::default());
        run_rows(&self.images, pool.isa(), pool, &ConvOperands { input, filters: &[], output, epilogue });
    }
}

/// Shares out the rows of the output between threads.
fn run_rows<C: Combine>(images: &Images, isa: Isa, pool: &ThreadPool, operands: &ConvOperands<'_>) {
    let &ConvOperands { input, filters: weights, ref output, epilogue } = operands;
    let size = images.task_rows() * images.across.positions;
    pool.run(images.positions().div_ceil(size), |task, _| {
        let positions = task * size..images.positions().min((task + 1) * size);
        // SAFETY: every size was checked, and each task has its own rows of the output.
        unsafe {
            for span in images.row_spans(positions.clone()) {
                let (rows, post_ops) = (images.down.taps_at(span.y), epilogue.post_ops());
                let row = Row { images, input, weights, span, rows, output: output.start(), post_ops };
                row.run::<C>(isa);
            }
            let block = [positions, 0..images.channels];
            epilogue.call_hook(output.start().cast(), size_of::<f32>(), images.channels, block);
        }
    });
}
