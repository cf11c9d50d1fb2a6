//! One line for each way to use an op: `"the same in Python": (inputs) => Rust;`.
//!
//! The inputs are arrays that scripts/op_references.py names. That script writes what the Python gives to
//! `references.txt`, with `T` as `torch` and `F` as `torch.nn.functional`. Every line also runs on the
//! IPU model, and has its gradients checked. One with no Python must give what the CPU does without patterns.

use popart::ops::*;
use popart::{DataType, Op, Tensor, VariableKind, init, variable};

use super::table::{Case, Results};

/// The files or folders of ops that no line can run, and the tests that run those on both devices.
pub const TESTED_ELSEWHERE: &[(&str, &str)] = &[
    ("transfers", "remote.rs and data_flow.rs"),
    ("collectives", "replicas/collectives.rs"),
    ("onnx", "models/graphcore.rs"),
    ("compaction.rs", "ops/selections.rs"),
    ("distinct.rs", "ops/selections.rs"),
    ("maxima.rs", "its own file, against its expansion"),
    ("ngrams.rs", "its own file, against its expansion"),
    ("regions.rs", "its own file, and models/images.rs"),
    ("fourier.rs", "its own file, and the line of `fft`"),
    ("linalg.rs", "its own file, and the lines of `matmul` and `det`"),
    ("resampling.rs", "its own file, and the line of `resize`"),
    ("points.rs", "its own file, and the line of `grid_sample`"),
    ("suppression.rs", "ops/selections.rs"),
    ("dot_product.rs", "the lines of `attention`"),
    ("moments.rs", "the lines of `batch_norm`"),
    ("running_norm.rs", "the lines of `batch_norm`"),
    ("quantized_weight.rs", "quantized.rs"),
    ("recurrence.rs", "the lines of `rnn`, `gru` and `lstm`, and models/recurrent.rs"),
];

/// A running statistic of ones.
fn running(name: &str, like: Tensor) -> Tensor {
    variable(VariableKind::Buffer, name, like.info(), init::ones())
}

macro_rules! cases {
    ($($($python:literal:)? ($($input:ident),*) => $body:expr;)*) => {
        pub const CASES: &[Case] = &[$(Case {
            reference: &[$($python)?],
            inputs: &[$(stringify!($input)),*],
            source: stringify!($body),
            body: |inputs| {
                let &[$($input),*] = inputs else { unreachable!() };
                Results::list($body)
            },
        }),*];
    };
}

cases! {
    "a + row": (a, row) => add(a, row);
    "column - row": (column, row) => subtract(column, row);
    "a * single": (a, single) => multiply(a, single);
    "a / column": (a, column) => divide(a, column);
    "2 / wide": (wide) => divide(2, wide);
    "wide // b": (wide, b) => floor_divide(wide, b);
    "wide % b": (wide, b) => remainder(wide, b);
    "np.fmod(wide, b)": (wide, b) => fmod(wide, b);
    "positive ** row": (positive, row) => power(positive, row);
    "holes ** 2": (holes) => power(holes, 2);
    "a ** 3": (a) => power(a, 3);
    "a ** 4": (a) => power(a, 4.0);
    "positive ** 0.5": (positive) => power(positive, 0.5);
    "np.arctan2(a, b)": (a, b) => atan2(a, b);
    "np.logaddexp(wide, row)": (wide, row) => logaddexp(wide, row);
    "np.logaddexp(a, a)": (a) => logaddexp(a, a);
    "np.maximum(wide, row)": (wide, row) => maximum(wide, row);
    "np.minimum(wide, row)": (wide, row) => minimum(wide, row);
    "-a": (a) => negative(a);
    "abs(a)": (a) => abs(a);
    "np.sign(holes - 1.5)": (holes) => sign(holes - 1.5);
    "a * a": (a) => square(a);
    "np.floor(wide)": (wide) => floor(wide);
    "np.ceil(wide)": (wide) => ceil(wide);
    "np.round(wide)": (wide) => round(wide);
    "np.trunc(wide)": (wide) => trunc(wide);
    "np.clip(wide, row, column)": (wide, row, column) => clip(wide, row, column);
    "np.clip(wide, None, 1)": (wide) => clip(wide, None, 1);
    "np.clip(wide, single, None)": (wide, single) => clip(wide, single, None);

    "1 / wide": (wide) => reciprocal(wide);
    "np.sqrt(positive)": (positive) => sqrt(positive);
    "T.rsqrt(positive)": (positive) => rsqrt(positive);
    "np.exp(a)": (a) => exp(a);
    "np.expm1(a)": (a) => expm1(a);
    "np.log(positive)": (positive) => log(positive);
    "np.log1p(unit)": (unit) => log1p(unit);
    "np.log2(positive)": (positive) => log2(positive);
    "np.log10(positive)": (positive) => log10(positive);
    "np.sin(wide)": (wide) => sin(wide);
    "np.cos(wide)": (wide) => cos(wide);
    "np.tan(unit)": (unit) => tan(unit);
    "np.arcsin(unit)": (unit) => asin(unit);
    "np.arccos(unit)": (unit) => acos(unit);
    "np.arctan(wide)": (wide) => atan(wide);
    "np.sinh(a)": (a) => sinh(a);
    "np.cosh(a)": (a) => cosh(a);
    "np.tanh(a)": (a) => tanh(a);
    "np.arcsinh(wide)": (wide) => asinh(wide);
    "np.arccosh(large)": (large) => acosh(large);
    "np.arctanh(unit)": (unit) => atanh(unit);
    "T.erf(a)": (a) => erf(a);

    "holes == 3": (holes) => equal(holes, 3);
    "ints != 0": (ints) => not_equal(ints, 0);
    "a < row": (a, row) => less(a, row);
    "holes <= 2": (holes) => less_equal(holes, 2);
    "column > row": (column, row) => greater(column, row);
    "ints >= 5": (ints) => greater_equal(ints, 5);
    "wide < 0": (wide) => isnan(sqrt(wide));
    "holes == 0": (holes) => isinf(log(holes));
    "holes != 0": (holes) => isfinite(1 / holes);
    "ints & shifts": (ints, shifts) => bitwise_and(ints, shifts);
    "mask | flags": (mask, flags) => bitwise_or(mask, flags);
    "ints ^ shifts": (ints, shifts) => bitwise_xor(ints, shifts);
    "~ints": (ints) => bitwise_not(ints);
    "ints << shifts": (ints, shifts) => left_shift(ints, shifts);
    "ints >> shifts": (ints, shifts) => right_shift(ints, shifts);
    "ints.astype(np.float32).view(np.int32)": (ints) => bitcast(cast(ints, DataType::F32), DataType::I32);
    "np.logical_and(holes, row)": (holes, row) => logical_and(holes, row);
    "np.logical_or(mask, flags)": (mask, flags) => logical_or(mask, flags);
    "np.logical_xor(ints, shifts)": (ints, shifts) => logical_xor(ints, shifts);
    "np.logical_not(holes)": (holes) => logical_not(holes);
    "np.where(mask, row, column)": (mask, row, column) => select(mask, row, column);
    "np.where(flags, 0.5, a)": (flags, a) => select(flags, 0.5, a);
    "a + 0": (a) => cast(cast(a, DataType::F64), a.data_type());
    "b + 0": (b) => detach(b);

    "F.relu(a)": (a) => relu(a);
    "F.sigmoid(wide)": (wide) => sigmoid(wide);
    "F.logsigmoid(wide)": (wide) => logsigmoid(wide);
    "F.silu(wide)": (wide) => silu(wide);
    "F.softplus(holes)": (holes) => softplus(holes);
    "F.softplus(wide)": (wide) => softplus(wide);
    "F.softsign(wide)": (wide) => softsign(wide);
    "F.mish(wide)": (wide) => mish(wide);
    "F.hardsigmoid(wide)": (wide) => hardsigmoid(wide);
    "F.hardswish(wide)": (wide) => hardswish(wide);
    "F.selu(wide)": (wide) => selu(wide);
    "F.leaky_relu(wide)": (wide) => leaky_relu(wide);
    "F.prelu(wide, row)": (wide, row) => prelu(wide, row);
    "F.elu(wide, 0.5)": (wide) => Elu::new().alpha(0.5).apply(wide);
    "F.celu(wide, 2)": (wide) => Celu::new().alpha(2).apply(wide);
    "F.gelu(wide)": (wide) => gelu(wide);
    "F.gelu(wide, approximate='tanh')": (wide) => Gelu::new().approximate("tanh").apply(wide);

    "F.softmax(a, -1)": (a) => softmax(a);
    "F.softmax(cube, 1)": (cube) => Softmax::new().axis(1).apply(cube);
    "F.log_softmax(a, 0)": (a) => LogSoftmax::new().axis(0).apply(a);
    "F.layer_norm(a, [3])": (a) => layer_norm(a, None, None);
    "F.layer_norm(matrix, [4], four, four)": (matrix, four) => layer_norm(matrix, four, four);
    "F.layer_norm(cube, [3, 4], matrix, eps=0.5)": (cube, matrix) => LayerNorm::new().axis(1).eps(0.5).apply((cube, Some(matrix), None));
    "F.mse_loss(a, b)": (a, b) => mse_loss(a, b);
    "F.mse_loss(a, b, reduction='none')": (a, b) => MseLoss::new().reduction("none").apply((a, b));
    "F.cross_entropy(a, labels)": (a, labels) => cross_entropy(a, labels);
    "F.cross_entropy(cube.swapaxes(1, 2), classes, ignore_index=1, label_smoothing=0.25)": (cube, classes) => CrossEntropy::new().ignore_index(1).label_smoothing(0.25).apply((cube, classes));
    "F.cross_entropy(a, labels, weight=np.array([0.5, 1, 3]))": (a, labels) => CrossEntropy::new().weight([0.5, 1., 3.]).apply((a, labels));
    "F.cross_entropy(cube.swapaxes(1, 2), classes, np.array([2, 4, 0, 0.5]), ignore_index=1, label_smoothing=0.25)": (cube, classes) => CrossEntropy::new().weight([2., 4., 0., 0.5]).ignore_index(1).label_smoothing(0.25).apply((cube, classes));
    "F.cross_entropy(batch, places, np.array([2, 1, 0.25, 0.5]), reduction='none', label_smoothing=0.5)": (batch, places) => CrossEntropy::new().axis(1).weight([2., 1., 0.25, 0.5]).reduction("none").label_smoothing(0.5).apply((batch, places));
    "F.cross_entropy(a, labels - 2, np.array([0.5, 1, 3]), ignore_index=-2, reduction='sum')": (a, labels) => CrossEntropy::new().weight([0.5, 1., 3.]).ignore_index(-2).reduction("sum").apply((a, labels - 2));
    "F.cross_entropy(batch, places, reduction='none')": (batch, places) => CrossEntropy::new().axis(1).reduction("none").apply((batch, places));
    "F.cross_entropy(a, labels - 2, ignore_index=-2, reduction='sum')": (a, labels) => CrossEntropy::new().ignore_index(-2).reduction("sum").apply((a, labels - 2));

    "a.sum()": (a) => sum(a);
    "cube.sum((2, 0), keepdims=True)": (cube) => Sum::new().axis([-1, 0]).keepdims(true).apply(cube);
    "empty.sum(1)": (empty) => Sum::new().axis(1).apply(empty);
    "cube.prod((0, 2))": (cube) => Prod::new().axis([0, 2]).apply(cube);
    "holes.prod(1)": (holes) => Prod::new().axis(1).apply(holes);
    "cube.mean(1)": (cube) => Mean::new().axis(1).apply(cube);
    "cube.max((0, 1))": (cube) => Max::new().axis([0, 1]).apply(cube);
    "a.min()": (a) => min(a);
    "holes.any(0)": (holes) => Any::new().axis(0).apply(holes);
    "mask.all(0)": (mask) => All::new().axis(0).apply(mask);
    "cube.var(2, ddof=1)": (cube) => Var::new().axis(2).ddof(1).apply(cube);
    "a.std()": (a) => std_dev(a);
    "T.logsumexp(wide, 1)": (wide) => Logsumexp::new().axis(1).apply(wide);
    "np.linalg.norm(a, axis=0)": (a) => Norm::new().axis(0).apply(a);
    "a.cumsum()": (a) => cumsum(a);
    "cube.cumsum(1)": (cube) => Cumsum::new().axis(1).apply(cube);
    "a.cumprod()": (a) => cumprod(a);
    "holes.cumprod(1)": (holes) => Cumprod::new().axis(1).apply(holes);
    "T.cummax(cube, 1)[0]": (cube) => Cummax::new().axis(1).apply(cube);
    "T.cummin(cube, 2)[0]": (cube) => Cummin::new().axis(2).apply(cube);
    "T.logcumsumexp(cube, 2)": (cube) => Logcumsumexp::new().axis(2).apply(cube);
    "cube.argmax(keepdims=True)": (cube) => Argmax::new().keepdims(true).apply(cube);
    "holes.argmin(1)": (holes) => Argmin::new().axis(1).apply(holes);
    "np.sort(cube, 1)": (cube) => Sort::new().axis(1).apply(cube);
    "T.argsort(holes, descending=True, stable=True)": (holes) => Argsort::new().descending(true).apply(holes);
    "T.topk(matrix, 2)": (matrix) => topk(matrix, 2);
    "T.topk(matrix, 1, 0, largest=False)": (matrix) => Topk::new(1).axis(0).largest(false).apply(matrix);

    "cube.reshape(4, -1)": (cube) => reshape(cube, [4, -1]);
    "T.flatten(cube, 1)": (cube) => Flatten::new().start(1).apply(cube);
    "single.flatten()": (single) => flatten(single);
    "thin.squeeze()": (thin) => squeeze(thin);
    "np.expand_dims(a, (-1, 1))": (a) => expand_dims(a, [-1, 1]);
    "cube.T": (cube) => transpose(cube);
    "cube.transpose(1, -1, 0)": (cube) => Transpose::new().axes([1, -1, 0]).apply(cube);
    "cube.swapaxes(0, -2)": (cube) => swapaxes(cube, 0, -2);
    "np.broadcast_to(column, (2, 2, 3))": (column) => broadcast_to(column, [2, 2, 3]);
    "np.flip(cube, (0, 2))": (cube) => Flip::new().axis([0, 2]).apply(cube);
    "np.concatenate([a, empty, column], -1)": (a, empty, column) => Concat::new().axis(-1).apply(vec![a, empty, column]);
    "np.stack([a, b, a], -1)": (a, b) => Stack::new().axis(-1).apply(vec![a, b, a]);
    "np.split(matrix, 2, 1)": (matrix) => Split::new(2).axis(1).apply(matrix);
    "np.roll(a, 8)": (a) => roll(a, 8);
    "np.roll(matrix, -1, 1)": (matrix) => Roll::new(-1).axis(1).apply(matrix);
    "np.tile(a, (2, 1, 2))": (a) => tile(a, [2, 1, 2]);
    "np.repeat(a, 2, 0)": (a) => RepeatInterleave::new(2).axis(0).apply(a);
    "np.pad(a, [[1, 0], [0, 2]], constant_values=3)": (a) => Pad::new([[1, 0], [0, 2]]).value(3).apply(a);
    "np.pad(a, [[1, 2]], 'edge')": (a) => Pad::new([[1, 2]]).mode("edge").apply(a);
    "np.pad(row, [[5, 6]], 'reflect')": (row) => Pad::new([[5, 6]]).mode("reflect").apply(row);
    "np.pad(row, [[7, 4]], 'symmetric')": (row) => Pad::new([[7, 4]]).mode("symmetric").apply(row);
    "np.pad(row, [[4, 1]], 'wrap')": (row) => Pad::new([[4, 1]]).mode("wrap").apply(row);

    "image[..., 1::2]": (image) => Slice::new().start(1).step(2).axis(-1).apply(image);
    "image[..., -2:-99:-3]": (image) => Slice::new().start(-2).stop(-99).step(-3).axis(3).apply(image);
    "a[5:]": (a) => Slice::new().start(5).apply(a);
    "matrix[:, 1:3]": (matrix, start) => DynamicSlice::new(2).axis(1).apply((matrix, start));
    "np.concatenate([nine[:1], a])": (nine, a, start) => dynamic_update(nine, a, start);
    "np.take(cube, places, 1)": (cube, places) => Take::new().axis(1).apply((cube, places));
    "np.take(a, backwards)": (a, backwards) => take(a, backwards);
    "T.gather(matrix, 0, places)": (matrix, places) => gather(matrix, places);
    "np.take_along_axis(a, backwards, -1)": (a, backwards) => take_along_axis(a, backwards);
    "T.scatter(matrix, 1, classes, a)": (matrix, classes, a) => Scatter::new().axis(1).apply((matrix, classes, a));
    "T.scatter(matrix, 0, places, 0.5)": (matrix, places) => scatter(matrix, places, 0.5);
    "T.scatter_add(matrix, 1, classes, a)": (matrix, classes, a) => Scatter::new().axis(1).reduction("sum").apply((matrix, classes, a));
    "T.scatter_reduce(matrix, 1, classes, a, 'prod')": (matrix, classes, a) => Scatter::new().axis(1).reduction("prod").apply((matrix, classes, a));
    "T.scatter_reduce(matrix, 1, classes, holes, 'prod')": (matrix, classes, holes) => Scatter::new().axis(1).reduction("prod").apply((matrix, classes, holes));
    "T.scatter_reduce(matrix, 1, classes, a, 'amax')": (matrix, classes, a) => Scatter::new().axis(1).reduction("max").apply((matrix, classes, a));
    "T.scatter_reduce(matrix, 1, classes, a, 'amin')": (matrix, classes, a) => Scatter::new().axis(1).reduction("min").apply((matrix, classes, a));
    "np.tril(cube)": (cube) => tril(cube);
    "np.triu(matrix, -1)": (matrix) => Triu::new().k(-1).apply(matrix);

    "np.zeros((2, 1), bool)": () => Zeros::new([2, 1]).dtype(DataType::Bool).apply(());
    "np.ones(3)": () => Ones::new(3).dtype(DataType::F64).apply(());
    "np.zeros_like(a)": (a) => zeros_like(a);
    "np.ones_like(ints)": (ints) => ones_like(ints);
    "np.full(2, -4, np.int32)": () => Full::new(2, -4).dtype(DataType::I32).apply(());
    "np.arange(4)": () => arange(4);
    "np.arange(7, -2, -3)": () => Arange::new(-2).start(7).step(-3).apply(());
    "np.arange(-1)": () => arange(-1);
    "np.eye(3)": () => Eye::new(3).dtype(DataType::F64).apply(());
    "F.one_hot(places, 4)": (places) => OneHot::new(4).dtype(DataType::I64).apply(places);

    "a @ matrix": (a, matrix) => matmul(a, matrix);
    "cube @ batch": (cube, batch) => matmul(cube, batch);
    "taps @ matrix": (taps, matrix) => matmul(taps, matrix);
    "a @ cube": (a, cube) => matmul(a, cube);
    "row @ cube": (row, cube) => matmul(row, cube);
    "cube @ four": (cube, four) => matmul(cube, four);
    "row @ row": (row) => matmul(row, row);
    "thin @ taps": (thin, taps) => matmul(thin, taps);
    "a @ matrix[None, None]": (a, matrix) => matmul(a, expand_dims(matrix, [0, 1]));
    "np.einsum('bij,bjk->kbi', cube, batch)": (cube, batch) => einsum([cube, batch], "bij,bjk->kbi");
    "np.einsum('cb, ba', a, matrix)": (a, matrix) => einsum([a, matrix], "cb, ba");
    "np.einsum('ii', nine)": (nine) => einsum([nine], "ii");
    "np.einsum('iji->ji', batch)": (batch) => einsum([batch], "iji->ji");
    "np.einsum('...ij,...jk', thin, taps)": (thin, taps) => einsum([thin, taps], "...ij,...jk");
    "np.einsum('ij,jk,k,->i', a, matrix, four, single)": (a, matrix, four, single) => einsum([a, matrix, four, single], "ij,jk,k,->i");
    "np.einsum('i,j->ij', row, four)": (row, four) => einsum([row, four], "i,j->ij");
    "np.einsum('ij,ij->j', column, a)": (column, a) => einsum([column, a], "ij,ij->j");

    "F.conv1d(signal, taps, pair, 2, 1)": (signal, taps, pair) => Conv1d::new().stride(2).padding(1).apply((signal, taps, Some(pair)));
    "F.conv2d(image, filters, four)": (image, filters, four) => conv2d(image, filters, four);
    "F.conv2d(image, thin, None, (2, 1), (1, 0), (1, 2), 2)": (image, thin) => Conv2d::new().stride([2, 1]).padding([1, 0]).dilation([1, 2]).groups(2).apply((image, thin, None));
    "F.conv2d(np.pad(image, [(0, 0), (0, 0), (0, 1), (2, 0)]), filters, None, 3)": (image, filters) => Conv2d::new().stride(3).padding([0, 1, 2, 0]).apply((image, filters, None));
    "F.conv3d(volume, blocks)": (volume, blocks) => conv3d(volume, blocks, None);
    "F.conv_transpose1d(signal, taps, pair, 2, 0, 1)": (signal, taps, pair) => ConvTranspose1d::new().stride(2).output_padding(1).apply((signal, taps, Some(pair)));
    "F.conv_transpose2d(image, thin, None, (1, 2), 1, 0, 2, (2, 1))": (image, thin) => ConvTranspose2d::new().stride([1, 2]).padding(1).groups(2).dilation([2, 1]).apply((image, thin, None));
    "F.conv_transpose3d(volume, blocks, padding=1)": (volume, blocks) => ConvTranspose3d::new().padding(1).apply((volume, blocks, None));
    "F.max_pool1d(signal, 2, 1, 1, 2)": (signal) => MaxPool1d::new(2).stride(1).padding(1).dilation(2).apply(signal);
    "F.max_pool2d(image, 2)": (image) => max_pool2d(image, 2);
    "F.max_pool2d(image, (3, 2), 2, 1, ceil_mode=True)": (image) => MaxPool2d::new([3, 2]).stride(2).padding(1).ceil_mode(true).apply(image);
    "F.max_pool3d(volume, 2, 1)": (volume) => MaxPool3d::new(2).stride(1).apply(volume);
    "F.avg_pool1d(signal, 3, 2, 1, True)": (signal) => AvgPool1d::new(3).stride(2).padding(1).ceil_mode(true).apply(signal);
    "F.avg_pool2d(image, 2)": (image) => avg_pool2d(image, 2);
    "F.avg_pool2d(image, 3, 2, 1, True, False)": (image) => AvgPool2d::new(3).stride(2).padding(1).ceil_mode(true).count_include_pad(false).apply(image);
    "F.avg_pool3d(volume, (1, 2, 3))": (volume) => avg_pool3d(volume, [1, 2, 3]);

    () => random_uniform([2, 3]);
    () => random_normal([2, 3]);
    "matrix + 0": (matrix) => dropout(matrix, 0.5);
    "F.batch_norm(image, np.ones(2), np.ones(2), pair, -pair)": (image, pair) => batch_norm(image, running("mean", pair), running("variance", pair), pair, -pair);
    "F.instance_norm(signal, weight=pair, bias=-pair)": (signal, pair) => instance_norm(signal, pair, -pair);
    "F.pixel_shuffle(filters.reshape(1, 8, 2, 3), 2)": (filters) => pixel_shuffle(reshape(filters, [1, 8, 2, 3]), 2);
    "F.pixel_unshuffle(filters.reshape(1, 2, 4, 6), 2)": (filters) => pixel_unshuffle(reshape(filters, [1, 2, 4, 6]), 2);
    "F.group_norm(batch, 2, four, -four)": (batch, four) => group_norm(batch, four, -four, 2);
    "F.rms_norm(matrix, [4], four, 0.25)": (matrix, four) => RmsNorm::new().eps(0.25).apply((matrix, Some(four)));
    "F.embedding(places, matrix)": (matrix, places) => embedding(matrix, places);
    "F.scaled_dot_product_attention(signal, -signal, taps, is_causal=True)": (signal, taps) => Attention::new().causal(true).apply((signal, -signal, taps, None, None));
    "F.scaled_dot_product_attention(two_by_two, six_by_two[:3], matrix, mask)": (two_by_two, six_by_two, matrix, mask) => attention(two_by_two, Slice::new().stop(3).apply(six_by_two), matrix, mask, None);
    (cube) => rotary(cube, None);
    "cube * np.cos(np.outer(range(3), [0.75, 0.125] * 2)) + np.roll(cube, 2, -1) * np.sin(np.outer(range(3), [-0.75, -0.125, 0.75, 0.125]))": (cube) => Rotary::new().frequencies([0.75, 0.125]).apply((cube, None));
    "F.l1_loss(a, b)": (a, b) => l1_loss(a, b);
    "F.huber_loss(wide, b)": (wide, b) => huber_loss(wide, b);
    "F.binary_cross_entropy(fraction, 1 - fraction)": (fraction) => binary_cross_entropy(fraction, 1 - fraction);
    "F.binary_cross_entropy_with_logits(wide, fraction)": (wide, fraction) => binary_cross_entropy_with_logits(wide, fraction);
    "F.ctc_loss(cube.reshape(4, 2, 3), spelling, labels + 2, labels)": (cube, spelling, labels) => ctc_loss(reshape(cube, [4, 2, 3]), spelling, labels + 2, labels);

    "np.linalg.det(nine)": (nine) => det(nine);
    "np.fft.fft(a + 1j * b).real, np.fft.fft(a + 1j * b).imag": (a, b) => fft(a, b);
    "F.interpolate(image, (3, 7), mode='bilinear')": (image) => Resize::new([3, 7]).mode("linear").apply(image);
    "F.grid_sample(image, grid, align_corners=False)": (image, grid) => grid_sample(image, grid);
    "F.affine_grid(taps, (2, 1, 2, 3), False)": (taps) => affine_grid(taps, [2, 3]);
    "[y.squeeze(0) for y in T.rnn_tanh(batch, four_by_two[None], [two_by_two, -two_by_two], False, 1, 0, False, False, False)]": (batch, two_by_two, four_by_two) => rnn(batch, two_by_two, -two_by_two, None, four_by_two, None);
    "[y.squeeze(0) for y in T.gru(batch, four_by_two[None], [six_by_two, -six_by_two], False, 1, 0, False, False, False)]": (batch, six_by_two, four_by_two) => gru(batch, six_by_two, -six_by_two, None, None, four_by_two, None);
    "[y.squeeze(0) for y in T.lstm(batch, [four_by_two[None]] * 2, [eight_by_two, -eight_by_two], False, 1, 0, False, False, False)]": (batch, eight_by_two, four_by_two) => lstm(batch, eight_by_two, -eight_by_two, None, four_by_two, four_by_two, None);
}
