//! Pooling the bins of regions of interest.

use popart_kernels::interpolation::RegionPooling;

use super::prelude::*;
use crate::trace::{Infer, while_loop};
use crate::types::Result;

/// Regions of `[batch, channels, height, width]`, cut into bins.
#[derive(Clone, Copy)]
pub(crate) struct Regions {
    /// The image of each.
    pub images: Tensor,
    /// As `[regions, bins, 3]` for the rows and for the columns: where a bin starts, the distance between its samples, and
    /// how many they are. The first is half that distance in.
    pub samples: [Tensor; 2],
}

impl Regions {
    /// The mean of each bin's bilinear samples, as `[regions, channels, rows, columns]`.
    pub fn means(self, x: Tensor) -> Tensor {
        in_full_precision(x, |x| RegionMeans.apply(self.inputs(x)))
    }

    /// The largest of each bin's pixels, or if `is_linear` of the weighted taps of its samples. An empty bin gives zero.
    pub fn maxima(self, x: Tensor, is_linear: bool) -> Tensor {
        in_full_precision(x, |x| {
            let (places, weights) = RegionMaxima { is_linear }.apply(self.inputs(x));
            let values = take_axis(reshaped(x, &[x.info().elements()]), places, 0, false);
            select(equal(weights, 0), 0, values * weights)
        })
    }

    fn inputs(self, x: Tensor) -> (Tensor, Tensor, Tensor, Tensor) {
        let ([rows, columns], pixels) = (self.samples.map(|it| converted(it, x.data_type())), x.dim(2) * x.dim(3));
        let x = match pixels {
            1..0x8000_0000 => reshape_axes(x, 4, 0, &[1]),
            _ => fail(Error::new(format!("{} has no pixels, or too many", x.info()))),
        };
        // Moving the channels last pays once the regions read a fair part of the pixels.
        let is_worth_moving = rows.dim(0) * rows.dim(1) * columns.dim(1) * 16 >= x.dim(0) * pixels;
        // A gather from `0..batch` leaves a valid number as it is, and fails the run for any other.
        let images = take_axis(iota(DataType::I64, x.dim(0), 0), self.images, 0, false);
        (if is_worth_moving { swapped(x, 1, 4) } else { x }, images, rows, columns)
    }
}

/// [`Regions::means`] of images whose channels are either the groups or the lanes.
#[custom_op(signature = <T: Float>(x: T[_, _, _, _, _], images: i64[n], rows: T[n, r, 3], columns: T[n, c, 3]) -> T[n, _, r, c])]
struct RegionMeans;

/// The adjoint of [`RegionMeans`].
#[custom_op(signature = <T: Float>(values: T[n, _, r, c], images: i64[n], rows: T[n, r, 3], columns: T[n, c, 3]) -> T[_, _, _, _, _])]
struct RegionSpread {
    shape: Vec<usize>,
}

/// Where in `[batch, channels, height, width]` each bin's first largest tap is, and its weight.
#[custom_op(
    signature = <T: Float>(x: T[_, _, _, _, _], images: i64[n], rows: T[n, r, 3], columns: T[n, c, 3])
        -> (i64[n, _, r, c], T[n, _, r, c]),
)]
struct RegionMaxima {
    is_linear: bool,
}

type Infos = (TensorInfo, TensorInfo, TensorInfo, TensorInfo);
type Operands<'a> = (Operand<'a>, Operand<'a>, Operand<'a>, Operand<'a>);

fn pooled_info((x, _, rows, columns): Infos) -> TensorInfo {
    x.with_shape([rows.shape()[0], x.shape()[1] * x.shape()[4], rows.shape()[1], columns.shape()[1]])
}

impl Infer for RegionMeans {
    fn infer(&self, inputs: Infos) -> Result<TensorInfo> {
        Ok(pooled_info(inputs))
    }
}

impl Infer for RegionSpread {
    fn infer(&self, (values, ..): Infos) -> Result<TensorInfo> {
        Ok(values.with_shape(&self.shape))
    }
}

impl Infer for RegionMaxima {
    fn infer(&self, inputs: Infos) -> Result<(TensorInfo, TensorInfo)> {
        let weights = pooled_info(inputs);
        Ok((weights.with_data_type(DataType::I64), weights))
    }
}

/// One tap of every bin. Each tensor broadcasts to `[regions, channels, rows, columns]`.
struct Tap {
    /// In `[batch, channels, height, width]`.
    places: Tensor,
    weights: Tensor,
    /// The weights' derivatives by the start and the step of the rows' samples, and then of the columns'.
    slopes: [Tensor; 4],
    /// Whether the bin has so many taps.
    is_taken: Tensor,
}

/// Has `visit` turn a state into the next for each tap, as long as any bin has more. `shape` is that of the images.
fn fold_taps<const N: usize>(
    (shape, regions, is_linear): (&[usize], Regions, bool),
    state: [Tensor; N],
    visit: impl Fn([Tensor; N], Tap) -> [Tensor; N],
) -> [Tensor; N] {
    let (count, channels, corners) = (regions.images.dim(0), shape[1] * shape[4], if is_linear { 2 } else { 1 });
    let [rows, columns] = [0, 1].map(|axis| bins_along(regions.samples[axis], axis));
    let [down, across] = [rows, columns].map(|[_, _, counts]| {
        let counts = converted(select(greater(counts, 0), counts, 0), DataType::I64);
        relu(reshaped(reduced(counts, Reduction::Max, &[0, 1, 2, 3]), &[])) * corners
    });
    let along = |[start, step, counts]: [Tensor; 3], tap: Tensor, length: usize| {
        let sample = converted(tap / corners, start.data_type());
        let at = start + (sample + 0.5) * step;
        let inside = select(greater(at, 0), minimum(at, length - 1), 0);
        let (below, is_upper) = (floor(inside), equal(tap % corners, 1));
        // A sample within a pixel of the image reads its edge. One further out reads zero.
        let is_near = greater_equal(at, -1) & less_equal(at, length);
        let weight = select(is_near, select(is_upper, inside - below, 1 - (inside - below)), 0);
        let slope = select(equal(inside, at), select(is_upper, ones_like(at), -1), 0);
        let (weight, slope) = if is_linear { (weight, slope) } else { (ones_like(at), zeros_like(at)) };
        let place = minimum(converted(below, DataType::I64) + tap % corners, length - 1);
        (place, weight, [slope, slope * (sample + 0.5)], less(sample, counts))
    };
    let planes = reshaped(regions.images, &[count, 1, 1, 1]) * channels + iota(DataType::I64, channels, 2);
    let round = |(turn, state): (Tensor, [Tensor; N])| {
        let (row, a, [a_by_start, a_by_step], has_row) = along(rows, turn / across, shape[2]);
        let (column, b, [b_by_start, b_by_step], has_column) = along(columns, turn % across, shape[3]);
        let slopes = [a_by_start * b, a_by_step * b, a * b_by_start, a * b_by_step];
        let places = (planes * shape[2] + row) * shape[3] + column;
        (turn + 1, visit(state, Tap { places, weights: a * b, slopes, is_taken: has_row & has_column }))
    };
    while_loop((scalar(DataType::I64, 0.0), state), |(turn, _)| less(turn, down * across), round).1
}

/// The three numbers of the rows' or the columns' bins, shaped to broadcast with a result.
fn bins_along(samples: Tensor, axis: usize) -> [Tensor; 3] {
    let mut shape = [samples.dim(0), 1, 1, 1];
    shape[2 + axis] = samples.dim(1);
    [0, 1, 2].map(|at| reshaped(sliced(samples, 2, at, 1), &shape))
}

/// What a bin's sum is divided by.
fn divisor(rows: Tensor, columns: Tensor) -> Tensor {
    let samples = bins_along(rows, 0)[2] * bins_along(columns, 1)[2];
    select(greater(samples, 0), samples, 1)
}

/// The elements of images at places in `[batch, channels, height, width]`.
fn read(x: Tensor, places: Tensor) -> Tensor {
    take_axis(reshaped(permuted(x, &[0, 1, 4, 2, 3]), &[x.info().elements()]), places, 0, false)
}

fn zeros_for((x, images, rows, columns): (Tensor, Tensor, Tensor, Tensor)) -> Tensor {
    filled(&pooled_info((x.info(), images.info(), rows.info(), columns.info())), 0.0)
}

/// The means of the bins, if their taps had each of some other weights.
fn means_by<const N: usize>(inputs: <RegionMeans as Op>::Inputs, weights: fn(&Tap) -> [Tensor; N]) -> [Tensor; N] {
    let (x, images, rows, columns) = inputs;
    let add = |sums: [Tensor; N], tap: Tap| {
        let (values, weights) = (read(x, tap.places), weights(&tap));
        std::array::from_fn(|at| sums[at] + select(tap.is_taken, values * weights[at], 0))
    };
    let sums = fold_taps((&x.dims(), Regions { images, samples: [rows, columns] }, true), [zeros_for(inputs); N], add);
    sums.map(|sum| sum / divisor(rows, columns))
}

/// The gradients of the rows' and the columns' samples, from a [`Tap`]'s slopes and what they are multiplied by.
fn sample_gradients(slopes: [Tensor; 4], factors: Tensor) -> [Tensor; 2] {
    [0, 1].map(|axis| {
        let total = |at: usize| summed(slopes[2 * axis + at] * factors, &[1, 3 - axis]);
        let [start, step] = [0, 1].map(|at| reshaped(total(at), &[factors.dim(0), factors.dims()[2 + axis], 1]));
        concatenate(&[start, step, zeros_like(start)], 2)
    })
}

impl Expand for RegionMeans {
    fn expand(&self, inputs: Self::Inputs) -> Tensor {
        means_by(inputs, |tap| [tap.weights])[0]
    }
}

impl Expand for RegionSpread {
    fn expand(&self, (values, images, rows, columns): Self::Inputs) -> Tensor {
        let (shares, flat) = (values / divisor(rows, columns), |x: Tensor| reshaped(x, &[x.info().elements()]));
        let add = |[sums]: [Tensor; 1], tap: Tap| {
            let terms = select(tap.is_taken, shares * tap.weights, 0);
            [scatter_elements(sums, flat(tap.places), flat(terms), 0, Some(Reduction::Sum))]
        };
        let zeros = filled(&values.info().with_shape([self.shape.iter().product()]), 0.0);
        let [sums] = fold_taps((&self.shape, Regions { images, samples: [rows, columns] }, true), [zeros], add);
        permuted(reshaped(sums, &[0, 1, 4, 2, 3].map(|axis| self.shape[axis])), &[0, 1, 3, 4, 2])
    }
}

impl RegionMaxima {
    /// Some parts of each bin's winning tap, or else `first`. The first part is the weights, and becomes the maxima.
    fn winners<const N: usize>(
        &self,
        (x, images, rows, columns): <Self as Op>::Inputs,
        mut first: [Tensor; N],
        parts: fn(&Tap) -> [Tensor; N],
    ) -> [Tensor; N] {
        let compete = |best: [Tensor; N], tap: Tap| {
            let mut own = parts(&tap);
            own[0] *= read(x, tap.places);
            let wins = tap.is_taken & (greater(own[0], best[0]) | (isnan(own[0]) & !isnan(best[0])));
            std::array::from_fn(|at| select(wins, own[at], best[at]))
        };
        first[0] += f64::NEG_INFINITY;
        fold_taps((&x.dims(), Regions { images, samples: [rows, columns] }, self.is_linear), first, compete)
    }
}

impl Expand for RegionMaxima {
    fn expand(&self, inputs: Self::Inputs) -> (Tensor, Tensor) {
        let zeros = zeros_for(inputs);
        let first = [zeros, converted(zeros, DataType::I64), zeros];
        let [_, places, weights] = self.winners(inputs, first, |tap| [tap.weights, tap.places, tap.weights]);
        (places, weights)
    }
}

fn kernel<'a>(
    shape: &[usize],
    (x, images, rows, columns): &Operands<'a>,
    is_linear: bool,
) -> Result<RegionPooling<'a>> {
    Ok(RegionPooling {
        data_type: x.data_type(),
        shape: std::array::from_fn(|axis| shape[axis]),
        bins: [rows.shape()[1], columns.shape()[1]],
        images: images.as_slice()?,
        samples: [rows.bytes(), columns.bytes()],
        is_linear,
    })
}

fn scratch_for(shape: &[usize]) -> Scratch {
    Scratch::new().per_thread::<u8>(RegionPooling::worker_bytes(shape[1] * shape[4]))
}

impl Compute for RegionMeans {
    fn scratch(&self, (x, ..): Infos) -> Scratch {
        scratch_for(x.shape())
    }

    fn compute(&self, inputs: Operands<'_>, mut y: OperandMut<'_>) -> Result<()> {
        let (pool, scratch) = y.threads().for_kernel();
        kernel(inputs.0.shape(), &inputs, true)?.means(pool, inputs.0.bytes(), y.unzeroed(), scratch);
        Ok(())
    }
}

impl Compute for RegionSpread {
    fn scratch(&self, _: Infos) -> Scratch {
        scratch_for(&self.shape)
    }

    fn compute(&self, inputs: Operands<'_>, mut x: OperandMut<'_>) -> Result<()> {
        let (pool, scratch) = x.threads().for_kernel();
        kernel(&self.shape, &inputs, true)?.spread(pool, inputs.0.bytes(), x.unzeroed(), scratch);
        Ok(())
    }
}

impl Compute for RegionMaxima {
    fn scratch(&self, (x, ..): Infos) -> Scratch {
        scratch_for(x.shape())
    }

    fn compute(&self, inputs: Operands<'_>, (mut places, mut weights): (OperandMut<'_>, OperandMut<'_>)) -> Result<()> {
        let ((pool, scratch), results) = (inputs.0.threads().for_kernel(), [places.unzeroed(), weights.unzeroed()]);
        kernel(inputs.0.shape(), &inputs, self.is_linear)?.maxima(pool, inputs.0.bytes(), results, scratch);
        Ok(())
    }
}

impl Grad for RegionMeans {
    fn grad(&self, inputs @ (x, images, rows, columns): Self::Inputs, _: Tensor, dy: Tensor) -> Self::Inputs {
        let [d_rows, d_columns] = sample_gradients(means_by(inputs, |tap| tap.slopes), dy);
        (RegionSpread { shape: x.dims().to_vec() }.apply((dy, images, rows, columns)), 0.0.into(), d_rows, d_columns)
    }
}

impl Grad for RegionSpread {
    fn grad(&self, (values, images, rows, columns): Self::Inputs, _: Tensor, dx: Tensor) -> Self::Inputs {
        let inputs = (dx, images, rows, columns);
        let [d_rows, d_columns] = sample_gradients(means_by(inputs, |tap| tap.slopes), values);
        (RegionMeans.apply(inputs), 0.0.into(), d_rows, d_columns)
    }
}

impl Grad for RegionMaxima {
    fn grad(&self, inputs: Self::Inputs, _: Self::Outputs, (_, d_weights): Self::Outputs) -> Self::Inputs {
        let parts = |&Tap { weights, slopes: [a, b, c, d], .. }: &Tap| [weights, a, b, c, d];
        let [_, slopes @ ..] = self.winners(inputs, [zeros_for(inputs); 5], parts);
        let [d_rows, d_columns] = if self.is_linear { sample_gradients(slopes, d_weights) } else { [0.0.into(); 2] };
        (0.0.into(), 0.0.into(), d_rows, d_columns)
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{Array1, Array3};

    use super::{RegionMaxima, RegionMeans, RegionSpread};
    use crate::op_check::{OpCheck, noise};

    #[test]
    fn the_kernels_agree_with_the_expansions() {
        let images = Array1::from(vec![1i64, 0, 1, 1]);
        // The counts are whole numbers, so gradients are checked through the ops of files instead.
        // Some bins are empty, some leave the image, and some have more taps than the kernel takes at once.
        let samples = |bins: usize, counts: [f32; 4]| {
            Array3::from_shape_fn((4, bins, 3), |(region, bin, at)| {
                [bin as f32 * 9.3 - 2.7 * region as f32, 0.83 + 0.21 * region as f32, counts[region]][at]
            })
        };
        let (rows, columns) = (samples(3, [2., 0., 37., 5.]), samples(2, [3., 1., 4., 36.]));
        for shape in [[2, 3, 40, 45, 1], [2, 1, 40, 45, 21]] {
            let (x, values) = (noise(&shape, -1.0..1.0), noise(&[4, shape[1] * shape[4], 3, 2], -1.0..1.0));
            OpCheck::new(RegionMeans).without_gradient().run((&x, &images, &rows, &columns)).unwrap();
            let spread = OpCheck::new(RegionSpread { shape: shape.into() });
            spread.without_gradient().run((values, &images, &rows, &columns)).unwrap();
            for is_linear in [false, true] {
                OpCheck::new(RegionMaxima { is_linear })
                    .without_gradient()
                    .run((&x + 1.0, &images, &rows, &columns))
                    .unwrap();
            }
        }
    }
}
