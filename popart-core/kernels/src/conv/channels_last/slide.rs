//! Windows that keep channels apart: depthwise convolution and pooling.

use std::ops::Range;

use super::images::{Images, Line};
use crate::function::Reduction;
use crate::matmul::Epilogue;
use crate::matmul::tile::Finish;
use crate::scratch::{elements, elements_mut};
use crate::threads::Disjoint;
use crate::vector::{Vector, vectorised};
use crate::{Isa, Pool, Window};

/// How many neighbouring windows are worked out together.
const TOGETHER: usize = 4;

/// How a window takes in each tap.
trait Combine {
    const START: f32;
    const HAS_WEIGHTS: bool;

    fn combine<V: Vector>(total: V, element: V, weight: V) -> V;
}

macro_rules! combinations {
    ($($name:ident: $start:expr, $has_weights:expr, |$total:ident, $element:ident, $weight:pat_param| $body:expr;)*) => {$(
        struct $name;

        impl Combine for $name {
            const START: f32 = $start;
            const HAS_WEIGHTS: bool = $has_weights;

            #[inline(always)]
            fn combine<V: Vector>($total: V, $element: V, $weight: V) -> V {
                $body
            }
        }
    )*};
}

combinations! {
    Weighted: 0.0, true, |total, element, weight| element.mul_add(weight, total);
    Sum: 0.0, false, |total, element, _| total + element;
    Max: f32::NEG_INFINITY, false, |total, element, _| total.max(element);
}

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
    pub fn run(&self, pool: &Pool, input: &[f32], weights: &[f32], output: &mut [f32], epilogue: &Epilogue<'_>) {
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
    pub fn run(&self, pool: &Pool, input: &[u8], result: &mut [u8]) {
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
    pool: &Pool,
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
                vectorised!(isa, V => row.run::<V, C>());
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

/// A whole row of windows.
struct Row<'a> {
    images: &'a Images,
    input: &'a [f32],
    weights: &'a [f32],
    line: Line,
    /// The rows of taps that meet the input.
    rows: Range<usize>,
    output: *mut f32,
    finish: Finish,
}

impl Row<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector, C: Combine>(&self) {
        let (across, mut x) = (&self.images.across, 0);
        let interior = across.interior();
        while x < across.positions {
            // SAFETY: the windows are in the row, and those that go together meet the input with the same taps.
            unsafe {
                if interior.start <= x && x + TOGETHER <= interior.end {
                    self.windows::<V, C, TOGETHER, 2>(x);
                    x += TOGETHER;
                } else {
                    self.windows::<V, C, 1, 4>(x);
                    x += 1;
                }
            }
        }
    }

    /// Every channel of `WINDOWS` windows, `VECTORS` vectors at a time while there are that many.
    #[inline(always)]
    unsafe fn windows<V: Vector, C: Combine, const WINDOWS: usize, const VECTORS: usize>(&self, x: usize) {
        let (channels, columns) = (self.images.channels, self.images.across.taps_at(x));
        let whole = channels - channels % (VECTORS * V::LANES);
        // SAFETY: the tiles cover the channels and no more.
        unsafe {
            for channel in (0..whole).step_by(VECTORS * V::LANES) {
                self.tile::<V, C, WINDOWS, VECTORS>(x, &columns, channel, V::LANES);
            }
            for channel in (whole..channels).step_by(V::LANES) {
                self.tile::<V, C, WINDOWS, 1>(x, &columns, channel, V::LANES.min(channels - channel));
            }
        }
    }

    #[inline(always)]
    unsafe fn tile<V: Vector, C: Combine, const WINDOWS: usize, const VECTORS: usize>(
        &self,
        x: usize,
        columns: &Range<usize>,
        channel: usize,
        lanes: usize,
    ) {
        let (images @ Images { across, channels, .. }, line) = (self.images, &self.line);
        // SAFETY: these taps meet the input, and `lanes` of each vector are channels.
        unsafe {
            let mut totals = [[V::splat(C::START); VECTORS]; WINDOWS];
            for row in self.rows.clone() {
                for column in columns.clone() {
                    let from = self.input.as_ptr().add(images.offset(line.image, [line.y, x], [row, column]) + channel);
                    let weights =
                        self.weights.as_ptr().wrapping_add((row * across.window.size + column) * channels + channel);
                    for vector in 0..VECTORS {
                        let at = vector * V::LANES;
                        let weight = if C::HAS_WEIGHTS { V::load_first(weights.add(at), lanes) } else { V::splat(1.0) };
                        for (window, totals) in totals.iter_mut().enumerate() {
                            let element = V::load_first(from.add(window * across.window.stride * channels + at), lanes);
                            totals[vector] = C::combine(totals[vector], element, weight);
                        }
                    }
                }
            }
            let offset = (line.first + x) * channels + channel;
            let finish = if C::HAS_WEIGHTS { self.finish.at(offset, channel) } else { Finish::default() };
            finish.store(totals, self.output.add(offset), *channels, lanes);
        }
    }
}
