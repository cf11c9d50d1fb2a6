//! Windows that keep channels apart: depthwise convolution and pooling.

use super::images::Images;
use super::row::{Combine, Max, Row, Sum, Weighted};
use crate::function::Reduction;
use crate::matmul::Epilogue;
use crate::scratch::{elements, elements_mut};
use crate::threads::Disjoint;
use crate::{Isa, ThreadPool, Window};

/// A convolution with one filter for each channel.
#[derive(Clone, Debug)]
pub struct Depthwise {
    images: Images,
    isa: Isa,
}

impl Depthwise {
    pub fn new(images: Images, isa: Isa) -> Self {
        Self { images, isa }
    }

    /// The input, the output and the epilogue must have been checked.
    pub fn run(&self, pool: &ThreadPool, input: &[f32], weights: &[f32], output: &mut [f32], epilogue: &Epilogue<'_>) {
        assert_eq!(weights.len(), self.images.taps() * self.images.channels);
        slide::<Weighted>(&self.images, self.isa, pool, [input, weights], output, epilogue);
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
        let slide = if self.reduction == Reduction::Max { slide::<Max> } else { slide::<Sum> };
        slide(&self.images, pool.isa(), pool, [input, &[]], result, &Epilogue::default());
    }
}

/// Slides the window over images whose sizes were checked.
fn slide<C: Combine>(
    images: &Images,
    isa: Isa,
    pool: &ThreadPool,
    [input, weights]: [&[f32]; 2],
    output: &mut [f32],
    epilogue: &Epilogue<'_>,
) {
    let (output, size) = (Disjoint::new(output), images.task_rows() * images.across.positions);
    pool.run(images.positions().div_ceil(size), |task, _| {
        let positions = task * size..images.positions().min((task + 1) * size);
        // SAFETY: every size was checked, and each task has its own rows of the output.
        unsafe {
            for line in images.lines(positions.clone()) {
                let (rows, finish) = (images.down.taps_at(line.y), epilogue.finish());
                let row = Row { images, input, weights, line, rows, output: output.start(), finish };
                row.run::<C>(isa);
            }
            epilogue.hand_over(
                output.start().cast(),
                size_of::<f32>(),
                images.channels,
                [positions, 0..images.channels],
            );
        }
    });
}
