//! Convolution and pooling on channels-last images.
//!
//! Each takes a transposed view and gives one back. Maps keep the order of their operands, so between two windows the
//! transposes cancel, and only the first image of a network is copied.

use std::fmt::Debug;

use popart_kernels::conv::ConvSpec;
use popart_kernels::conv::nhwc::{ConvWeights, Fold, MIN_CHANNELS, Pooling, Unfold, Unpool};
use popart_kernels::{Layout, ThreadPool};

use super::flow::{Flow, Op, View};
use crate::primitives::kernels::{conv_spec, planned};
use crate::primitives::{Function, PadAxis, Primitive, Reduction, WindowAxis};
use crate::types::{DataType, Dims, TensorInfo};

impl Flow<'_> {
    /// Adds a primitive that slides a window, if the channels-last kernels suit it. Halves are widened for them.
    pub fn window(&mut self, primitive: &Primitive, operands: &[View], info: &TensorInfo) -> Option<View> {
        let spec =
            geometry(primitive, operands.iter().map(|x| self.info(x)), info).filter(|spec| suits(primitive, spec))?;
        let data_type = spec.data_type;
        let bf16_products = data_type == DataType::BF16 || (self.bf16_products && data_type == DataType::F32);
        let spec = ConvSpec { data_type: DataType::F32, ..spec };
        let operands: Vec<_> = operands.iter().map(|operand| self.cast(operand, DataType::F32)).collect();
        let (x, rank) = (&operands[0], info.rank());
        let result = match primitive {
            Primitive::Conv { .. } => {
                let reads = [self.images(x), operands[1].transposed(&order([], 2..rank, [1, 0]))];
                channels_first(&self.convolution(spec, bf16_products, reads))
            }
            Primitive::ConvTranspose { .. } => {
                channels_first(&self.input_gradient(&spec, bf16_products, x, &operands[1]))
            }
            Primitive::ConvWeights { .. } => {
                let reads = [self.images(x), self.images(&operands[1])];
                self.filters_gradient(&spec, reads).transposed(&order([rank - 1, rank - 2], 0..rank - 2, []))
            }
            Primitive::Pool { window, reduction } => {
                let (plan, reads) = (Pooling::new(*reduction, &spec.input_shape(), window), [self.images(x)]);
                let run =
                    |plan: &Pooling, pool: &ThreadPool, reads: &[&[u8]], to: &mut [u8]| plan.run(pool, reads[0], to);
                channels_first(&self.slide(plan, run, reads, &spec.output_shape()))
            }
            Primitive::Unpool { window } => {
                let (plan, reads) =
                    (Unpool::new(&spec.input_shape(), window), [self.images(x), self.images(&operands[1])]);
                let run = |plan: &Unpool, pool: &ThreadPool, reads: &[&[u8]], to: &mut [u8]| {
                    plan.run(pool, reads[0], reads[1], to)
                };
                channels_first(&self.slide(plan, run, reads, &spec.input_shape()))
            }
            _ => channels_first(&self.fold(&spec, &x.transposed(&order([0], 3..rank + 1, [2, 1])))),
        };
        Some(self.cast(&result, data_type))
    }

    fn cast(&mut self, view: &View, to: DataType) -> View {
        if self.data_type(view) == to { view.clone() } else { self.map(Function::Cast(to), std::slice::from_ref(view)) }
    }

    /// `[batch, channels, spatial…]` as all of a node of `[batch, spatial…, channels]`.
    fn images(&mut self, view: &View) -> View {
        self.whole(&channels_last(view))
    }

    /// The same elements in the same order, in another shape.
    fn reshaped(&mut self, view: &View, shape: &[usize]) -> View {
        let layout = view.layout.reshaped(shape);
        let node = if layout.is_some() { view.node } else { self.whole(view).node };
        View { node, layout: layout.unwrap_or_else(|| Layout::contiguous(shape)) }
    }

    /// Adds a kernel that needs no scratch space and gives `f32` of this shape.
    fn slide<P: Debug + Send + Sync + 'static>(
        &mut self,
        plan: P,
        run: fn(&P, &ThreadPool, &[&[u8]], &mut [u8]),
        reads: impl IntoIterator<Item = View>,
        shape: &[usize],
    ) -> View {
        let (key, kernel) = (format!("{plan:?}"), planned(0, move |pool, reads, to, _| run(&plan, pool, reads, to)));
        self.add(Op::Kernel { kernel, key }, reads, TensorInfo::new(DataType::F32, shape))
    }

    /// Folds the elements of `[batch, positions…, taps, channels]`.
    fn fold(&mut self, spec: &ConvSpec, unfolded: &View) -> View {
        let (shape, reads) = (spec.input_shape(), [self.whole(unfolded)]);
        self.slide(Fold::new(&shape, &spec.window), |plan, pool, reads, to| plan.run(pool, reads[0], to), reads, &shape)
    }

    /// The channels-last gradient of a convolution's input, from that of its output and its weights as they are given.
    fn input_gradient(&mut self, spec: &ConvSpec, bf16_products: bool, output: &View, weights: &View) -> View {
        let (rank, mut output) = (weights.rank(), channels_last(output));
        let is_strided = spec.window.iter().any(|axis| axis.stride > 1);
        if is_strided && spec.groups == 1 {
            let weights = weights.transposed(&order([0], 2..rank, [1]));
            let rows = self.reshaped(&output, &[output.layout.count() / spec.filters, spec.filters]);
            let weights = self.reshaped(&weights, &[spec.filters, weights.layout.count() / spec.filters]);
            let unfolded = self.product(&rows, &weights).expect("neither operand is empty");
            return self.fold(spec, &unfolded);
        }
        if is_strided {
            output = self.spread(&output, spec);
        }
        // Each group's channels and filters change places, and the taps run backwards.
        let by_group = [&[spec.groups, spec.filters / spec.groups], &weights.layout.shape()[1..]].concat();
        let mut filters = self.reshaped(weights, &by_group).transposed(&order([], 3..rank + 1, [1, 0, 2]));
        for (axis, WindowAxis { size, .. }) in spec.window.iter().enumerate() {
            filters.layout = filters.layout.sliced(axis, size - 1, *size, -1);
        }
        let spec = reversed(spec, &output.layout.shape()[1..rank - 1]);
        let reads = [self.whole(&output), self.reshaped(&filters, &spec.filters_shape())];
        self.convolution(spec, bf16_products, reads)
    }

    /// A channels-last output with zeros between its positions, so that they are as far apart as their windows.
    fn spread(&mut self, output: &View, spec: &ConvSpec) -> View {
        let between = [0].into_iter().chain(spec.window.iter().map(|axis| axis.stride - 1)).chain([0]);
        let pad = Primitive::Pad(between.map(|between| PadAxis { between, ..PadAxis::default() }).collect());
        let zero = self.slide((), |(), _, _, to| to.fill(0), [], &[]);
        self.infer_and_push(&pad, &[output.clone(), zero])
    }

    /// The gradient of `[taps…, channels / groups, filters]`, from the input and the gradient of the output.
    fn filters_gradient(&mut self, spec: &ConvSpec, [input, output]: [View; 2]) -> View {
        let shape = spec.filters_shape();
        if spec.is_depthwise() {
            let (positions, taps) =
                (output.layout.count() / spec.filters, shape.iter().product::<usize>() / spec.filters);
            let plan = Unfold::new(&spec.input_shape(), &spec.window);
            let unfolded = self.slide(
                plan,
                |plan, pool, reads, to| plan.run(pool, reads[0], to),
                [input],
                &[positions, taps, spec.filters],
            );
            let operands = [unfolded, self.reshaped(&output, &[positions, 1, spec.filters])];
            let terms = self.map(Function::Mul, &operands);
            let sums =
                self.infer_and_push(&Primitive::Reduce { reduction: Reduction::Sum, axes: [0][..].into() }, &[terms]);
            return self.reshaped(&sums, &shape);
        }
        let plan = ConvWeights::new(spec, self.pool.isa(), self.pool.threads());
        let kernel = planned(plan.scratch_bytes(), move |pool, reads, to, scratch| {
            plan.run(pool, reads[0], reads[1], to, scratch)
        });
        let key = format!("the gradient of {spec:?} on {}", self.pool.isa());
        self.add(Op::Kernel { kernel, key }, [input, output], TensorInfo::new(DataType::F32, shape))
    }
}

/// The convolution that a primitive computes or is a gradient of. Pooling and folding count as depthwise.
fn geometry(
    primitive: &Primitive,
    mut operands: impl Iterator<Item = TensorInfo>,
    result: &TensorInfo,
) -> Option<ConvSpec> {
    use Primitive::*;
    Some(match primitive {
        Conv { window, groups } => conv_spec(&operands.next()?, result, window, *groups),
        ConvTranspose { window, groups, .. } => conv_spec(result, &operands.next()?, window, *groups),
        ConvWeights { window, groups } => conv_spec(&operands.next()?, &operands.next()?, window, *groups),
        Pool { window, .. } => conv_spec(&operands.next()?, result, window, result.shape()[1]),
        Unpool { window } | Fold { window, .. } => conv_spec(result, result, window, result.shape()[1]),
        _ => return None,
    })
}

fn suits(primitive: &Primitive, spec: &ConvSpec) -> bool {
    // Padding is written out, so it must be in proportion to the image.
    let is_modest = |(axis, &length): (&WindowAxis, &usize)| {
        let most = length.saturating_mul(2).saturating_add(axis.size);
        axis.before.unsigned_abs().max(axis.after.unsigned_abs()).max(axis.stride).max(axis.dilation) <= most
    };
    let is_wide = || match spec.is_depthwise() {
        true => spec.channels >= MIN_CHANNELS,
        false => spec.channels.max(spec.filters) / spec.groups >= MIN_CHANNELS,
    };
    matches!(spec.data_type, DataType::F32 | DataType::F16 | DataType::BF16)
        && spec.window.len() <= 2
        && spec.window.iter().zip(&spec.spatial).all(is_modest)
        && !(spec.input_shape().contains(&0) || spec.output_shape().contains(&0))
        && (is_wide() || matches!(primitive, Primitive::Conv { .. }))
}

/// The convolution of stride 1 that takes an output, spread out to size `spatial`, back to the input.
fn reversed(spec: &ConvSpec, spatial: &[usize]) -> ConvSpec {
    let window = spec.window.iter().zip(&spec.spatial).zip(spatial).map(|((axis, &input), &output)| {
        let before = ((axis.size - 1) * axis.dilation) as isize - axis.before;
        WindowAxis { stride: 1, before, after: input as isize - output as isize + axis.before, ..*axis }
    });
    ConvSpec {
        channels: spec.filters,
        filters: spec.channels,
        spatial: spatial.into(),
        window: window.collect(),
        ..*spec
    }
}

fn order<const M: usize, const N: usize>(first: [usize; M], middle: std::ops::Range<usize>, last: [usize; N]) -> Dims {
    first.into_iter().chain(middle).chain(last).collect()
}

fn channels_last(view: &View) -> View {
    view.transposed(&order([0], 2..view.rank(), [1]))
}

fn channels_first(view: &View) -> View {
    view.transposed(&order([0, view.rank() - 1], 1..view.rank() - 1, []))
}

#[cfg(test)]
mod tests {
    use super::super::tests::{Case, check, map, number};
    use super::*;
    use crate::ir::{self, Tensor};
    use crate::primitives::Function::*;
    use crate::primitives::Window;

    fn square(size: usize, stride: usize) -> Window {
        let padding = size as isize / 2;
        Window::from_elem(WindowAxis { size, stride, dilation: 1, before: padding, after: padding }, 2)
    }

    fn conv(case: &mut Case, x: Tensor, filters: usize, size: usize) -> Tensor {
        let weights = case.weight(&[filters, x.info().shape()[1], size, size]);
        ir::primitive(Primitive::Conv { window: square(size, 1), groups: 1 }, &[x, weights])
    }

    /// Every primitive that slides one random window.
    fn any_windows(case: &mut Case) -> Vec<Tensor> {
        let rng = &mut case.rng;
        let rank = [1, 2, 2, 2, 3][rng.usize(..5)];
        let axis = |_| WindowAxis {
            size: rng.usize(1..4),
            stride: [1, 1, 2, 3][rng.usize(..4)],
            dilation: [1, 1, 2][rng.usize(..3)],
            before: [0, 1, 1, 3, -1][rng.usize(..5)],
            after: [0, 1, 1, 3, -1][rng.usize(..5)],
        };
        let window: Window = (0..rank).map(axis).collect();
        let spatial: Dims = window.iter().map(|_| rng.usize(..24 / window.len())).collect();
        let [groups, channels, filters] = [[1, 3, 20], [1, 17, 18], [2, 5, 3], [9, 1, 1], [3, 1, 2]][rng.usize(..5)];
        let with = |leading: [usize; 2], rest: &mut dyn Iterator<Item = usize>| {
            leading.into_iter().chain(rest).collect::<Dims>()
        };
        let batch = rng.usize(1..3);
        let x = case.input(&with([batch, groups * channels], &mut spatial.iter().copied()));
        let weights = case.leaf(&with([groups * filters, channels], &mut window.iter().map(|axis| axis.size)));
        let window = || window.clone();

        let y = ir::primitive(Primitive::Conv { window: window(), groups }, &[x, weights]);
        let [sums, maxima] = [Reduction::Sum, Reduction::Max]
            .map(|reduction| ir::primitive(Primitive::Pool { window: window(), reduction }, &[x]));
        let unfolded = ir::primitive(Primitive::Unfold { window: window() }, &[x, number(0.5)]);
        vec![
            y,
            maxima,
            ir::primitive(
                Primitive::ConvTranspose { window: window(), groups, spatial: spatial.clone() },
                &[y, weights],
            ),
            ir::primitive(Primitive::ConvWeights { window: window(), groups }, &[x, y]),
            ir::primitive(Primitive::Unpool { window: window() }, &[x, sums]),
            ir::primitive(Primitive::Fold { window: window(), spatial }, &[unfolded]),
        ]
    }

    #[test]
    fn generated_windows_match_the_plain_kernels() {
        (0..300).for_each(|seed| _ = check(seed, any_windows));
    }

    #[test]
    fn windows_over_masks_outliers_and_nan_match_the_plain_kernels() {
        for seed in 0..40 {
            check(seed, |case| {
                case.is_awkward = true;
                let image = case.input(&[1, 32, 24, 24]);
                let mask = map(Cast(DataType::F32), [map(Less, [number(0.99), image])]);
                let ones = ir::constant(ndarray::Array4::<f32>::ones((32, 32, 3, 3)));
                let counts = ir::primitive(Primitive::Conv { window: square(3, 1), groups: 1 }, &[mask, ones]);
                let pool = |reduction| ir::primitive(Primitive::Pool { window: square(3, 2), reduction }, &[image]);
                let [is_whole, y] = [map(Equal, [counts, map(Floor, [counts])]), conv(case, image, 32, 3)];
                vec![
                    is_whole,
                    map(Max, [y, number(0.0)]),
                    conv(case, image, 8, 1),
                    pool(Reduction::Max),
                    pool(Reduction::Sum),
                ]
            });
        }
    }

    #[test]
    fn images_stay_channels_last_and_each_layer_is_one_kernel() {
        let network = |case: &mut Case| {
            let image = case.input(&[2, 3, 20, 20]);
            let first = map(Max, [map(Add, [conv(case, image, 32, 3), case.weight(&[32, 1, 1])]), number(0.0)]);
            let pooled = ir::primitive(Primitive::Pool { window: square(3, 2), reduction: Reduction::Max }, &[first]);
            let second = map(Tanh, [map(Add, [conv(case, pooled, 32, 3), pooled])]);
            let joined = conv(case, second, 8, 1);
            vec![ir::primitive(Primitive::Reduce { reduction: Reduction::Sum, axes: [2, 3][..].into() }, &[joined])]
        };
        assert_eq!(check(0, network), 6);
    }

    #[test]
    fn weights_for_each_filter_fold_into_the_filters_and_the_bias() {
        for seed in 0..60 {
            check(seed, |case| {
                let image = case.input(&[1, 5, 6, 6]);
                let mut steps = vec![conv(case, image, 6, 3)];
                for _ in 0..case.rng.usize(1..6) {
                    let shape = [&[6, 1, 1][..], &[6, 1, 1], &[1, 6, 1, 1], &[], &[6]][case.rng.usize(..5)];
                    let (x, weight) = (steps[steps.len() - 1], map(Exp, [case.weight(shape)]));
                    let function = [Add, Sub, Mul, Div][case.rng.usize(..4)];
                    steps.push(map(
                        function,
                        if function != Div && case.rng.bool() { [weight, x] } else { [x, weight] },
                    ));
                }
                vec![steps[steps.len() - 1], steps[case.rng.usize(..steps.len())]]
            });
        }
    }
}
