//! One line for each op: `"the same in PyTorch": (inputs) [settings] => Rust;`.
//!
//! scripts/sweep/ops.py draws the inputs and the settings by their names. `T` is `torch`, `F` is `torch.nn.functional`, and
//! `V` is `torchvision.ops`.

use popart::DataType::{F32, F64, I32, I64};
use popart::ops::*;
use popart::{Op, Tensor, VariableKind, init, variable};
use popart_core::ir::Slots;
use serde_json::{Value, from_value};

pub struct Row {
    pub python: &'static str,
    pub inputs: &'static [&'static str],
    pub settings: &'static [&'static str],
    pub has_gradient: bool,
    source: &'static str,
    pub body: fn(&[Tensor], &Value) -> Vec<Tensor>,
}

impl Row {
    /// The name of the op's function. The Rust starts with that, or with the name of its type.
    pub fn op(&self) -> String {
        let letters = self.source.chars().take_while(|&letter| letter.is_alphanumeric() || letter == '_');
        let snake = letters.flat_map(|it| it.is_uppercase().then_some('_').into_iter().chain(it.to_lowercase()));
        snake.skip_while(|&letter| letter == '_').collect()
    }
}

/// A running statistic of ones.
fn running(name: &str, like: Tensor) -> Tensor {
    variable(VariableKind::Buffer, name, like.info(), init::ones())
}

macro_rules! rows {
    ($(gradient = $has_gradient:literal {
        $($python:literal: ($($input:ident),*) $([$($setting:ident: $type:ty),*])? => $body:expr;)*
    })*) => {
        pub const ROWS: &[Row] = &[$($(Row {
            python: $python,
            inputs: &[$(stringify!($input)),*],
            settings: &[$($(stringify!($setting)),*)?],
            has_gradient: $has_gradient,
            source: stringify!($body),
            body: |inputs, _settings| {
                let &[$($input),*] = inputs else { unreachable!() };
                $($(let $setting: $type = from_value(_settings[stringify!($setting)].clone()).unwrap();)*)?
                Slots::<Tensor>::into_list($body)
            },
        },)*)*];
    };
}

rows! {
gradient = true {
    "T.add(a, b)": (a, b) => add(a, b);
    "T.subtract(a, b)": (a, b) => subtract(a, b);
    "T.multiply(a, b)": (a, b) => multiply(a, b);
    "T.divide(x, divisor)": (x, divisor) => divide(x, divisor);
    "T.remainder(positive, divisor)": (positive, divisor) => remainder(positive, divisor);
    "T.fmod(positive, divisor)": (positive, divisor) => fmod(positive, divisor);
    "T.pow(positive, y)": (positive, y) => power(positive, y);
    "T.atan2(x, y)": (x, y) => atan2(x, y);
    "T.logaddexp(x, y)": (x, y) => logaddexp(x, y);
    "T.maximum(x, y)": (x, y) => maximum(x, y);
    "T.minimum(x, y)": (x, y) => minimum(x, y);
    "T.negative(a)": (a) => negative(a);
    "T.abs(a)": (a) => abs(a);
    "T.square(a)": (a) => square(a);
    "T.clip(x, -1, 1)": (x) => clip(x, -1, 1);
    "T.exp(x)": (x) => exp(x);
    "T.expm1(x)": (x) => expm1(x);
    "T.sin(x)": (x) => sin(x);
    "T.cos(x)": (x) => cos(x);
    "T.atan(x)": (x) => atan(x);
    "T.sinh(x)": (x) => sinh(x);
    "T.cosh(x)": (x) => cosh(x);
    "T.tanh(x)": (x) => tanh(x);
    "T.asinh(x)": (x) => asinh(x);
    "T.erf(x)": (x) => erf(x);
    "T.sigmoid(x)": (x) => sigmoid(x);
    "T.reciprocal(positive)": (positive) => reciprocal(positive);
    "T.sqrt(positive)": (positive) => sqrt(positive);
    "T.rsqrt(positive)": (positive) => rsqrt(positive);
    "T.log(positive)": (positive) => log(positive);
    "T.log1p(positive)": (positive) => log1p(positive);
    "T.log2(positive)": (positive) => log2(positive);
    "T.log10(positive)": (positive) => log10(positive);
    "T.acosh(positive)": (positive) => acosh(positive);
    "T.tan(unit)": (unit) => tan(unit);
    "T.asin(unit)": (unit) => asin(unit);
    "T.acos(unit)": (unit) => acos(unit);
    "T.atanh(unit)": (unit) => atanh(unit);
    "F.relu(x)": (x) => relu(x);
    "F.logsigmoid(x)": (x) => logsigmoid(x);
    "F.silu(x)": (x) => silu(x);
    "F.softplus(x)": (x) => softplus(x);
    "F.softsign(x)": (x) => softsign(x);
    "F.mish(x)": (x) => mish(x);
    "F.hardsigmoid(x)": (x) => hardsigmoid(x);
    "F.hardswish(x)": (x) => hardswish(x);
    "F.selu(x)": (x) => selu(x);
    "F.leaky_relu(x)": (x) => leaky_relu(x);
    "F.elu(x)": (x) => elu(x);
    "F.celu(x)": (x) => celu(x);
    "F.gelu(x)": (x) => gelu(x);
    "T.where(x > 0, x, x * y)": (x, y) => prelu(x, y);
    "T.where(mask, a, b)": (mask, a, b) => select(mask, a, b);
    "x.double() if x.dtype == T.float else x.float()": (x) => cast(x, if x.data_type() == F32 { F64 } else { F32 });

    "T.sum(fraction, axes)": (fraction) [axes: Vec<i64>] => Sum::new().axis(axes).apply(fraction);
    "T.mean(fraction, axes)": (fraction) [axes: Vec<i64>] => Mean::new().axis(axes).apply(fraction);
    "T.logsumexp(fraction, axes)": (fraction) [axes: Vec<i64>] => Logsumexp::new().axis(axes).apply(fraction);
    "T.amax(untied, axes)": (untied) [axes: Vec<i64>] => Max::new().axis(axes).apply(untied);
    "T.amin(untied, axes)": (untied) [axes: Vec<i64>] => Min::new().axis(axes).apply(untied);
    "T.var(x, axes, correction=0)": (x) [axes: Vec<i64>] => Var::new().axis(axes).apply(x);
    "T.std(untied, correction=0)": (untied) => std_dev(untied);
    "T.linalg.vector_norm(fraction, 2, axes)": (fraction) [axes: Vec<i64>] => Norm::new().axis(axes).apply(fraction);
    "T.prod(near_one, axis)": (near_one) [axis: i64] => Prod::new().axis(axis).apply(near_one);
    "T.cumprod(near_one, axis)": (near_one) [axis: i64] => Cumprod::new().axis(axis).apply(near_one);
    "T.cumsum(x, axis)": (x) [axis: i64] => Cumsum::new().axis(axis).apply(x);
    "T.logcumsumexp(x, axis)": (x) [axis: i64] => Logcumsumexp::new().axis(axis).apply(x);
    "T.cummax(untied, axis)[0]": (untied) [axis: i64] => Cummax::new().axis(axis).apply(untied);
    "T.cummin(untied, axis)[0]": (untied) [axis: i64] => Cummin::new().axis(axis).apply(untied);
    "T.softmax(x, axis)": (x) [axis: i64] => Softmax::new().axis(axis).apply(x);
    "T.log_softmax(x, axis)": (x) [axis: i64] => LogSoftmax::new().axis(axis).apply(x);
    "T.sort(untied, axis)[0]": (untied) [axis: i64] => Sort::new().axis(axis).apply(untied);
    "T.topk(untied, count, axis)": (untied) [axis: i64, count: usize] => Topk::new(count).axis(axis).apply(untied);

    "a.reshape(-1, length)": (a) [length: i64] => reshape(a, [-1, length]);
    "a.flatten()": (a) => flatten(a);
    "flat.squeeze()": (flat) => squeeze(flat);
    "a.unsqueeze(axis)": (a) [axis: i64] => expand_dims(a, axis);
    "a.permute(order)": (a) [order: Vec<i64>] => Transpose::new().axes(order).apply(a);
    "a.swapaxes(axis, -1)": (a) [axis: i64] => swapaxes(a, axis, -1);
    "flat.broadcast_to(shape)": (flat) [shape: Vec<usize>] => broadcast_to(flat, shape);
    "a.flip(axes)": (a) [axes: Vec<i64>] => Flip::new().axis(axes).apply(a);
    "a.narrow(axis, 0, count)": (a) [axis: i64, count: i64] => Slice::new().stop(count).axis(axis).apply(a);
    "T.cat([x, part], axis)": (x, part) [axis: i64] => Concat::new().axis(axis).apply(vec![x, part]);
    "T.stack([x, twin], axis)": (x, twin) [axis: i64] => Stack::new().axis(axis).apply(vec![x, twin]);
    "image.chunk(2, -1)": (image) => Split::new(2).axis(-1).apply(image);
    "a.roll(count, axis)": (a) [axis: i64, count: i64] => Roll::new(count).axis(axis).apply(a);
    "a.tile(2, 2)": (a) => tile(a, [2, 2]);
    "a.repeat_interleave(2, axis)": (a) [axis: i64] => RepeatInterleave::new(2).axis(axis).apply(a);
    "F.pad(image, [2] * 4, 'reflect')": (image) => Pad::new([[0, 0], [0, 0], [2, 2], [2, 2]]).mode("reflect").apply(image);
    "F.pixel_shuffle(deep, 2)": (deep) => pixel_shuffle(deep, 2);
    "F.pixel_unshuffle(image, 2)": (image) => pixel_unshuffle(image, 2);
    "T.tril(a)": (a) => tril(a);
    "T.triu(a)": (a) => triu(a);

    "a.index_select(axis, positions)": (a, positions) [axis: i64] => Take::new().axis(axis).apply((a, positions));
    "a.gather(axis, places)": (a, places) [axis: i64] => Gather::new().axis(axis).apply((a, places));
    "T.take_along_dim(a, places, axis)": (a, places) [axis: i64] => TakeAlongAxis::new().axis(axis).apply((a, places));
    "x.scatter(axis, places, part)": (x, places, part) [axis: i64] => Scatter::new().axis(axis).apply((x, places, part));
    "a.narrow(axis, start, count)": (a, start) [axis: i64, count: usize] => DynamicSlice::new(count).axis(axis).apply((a, start));
    "x.slice_scatter(part, axis, start, start + part.shape[axis])": (x, part, start) [axis: i64] => DynamicUpdate::new().axis(axis).apply((x, part, start));
    "F.embedding(ids, table)": (table, ids) => embedding(table, ids);

    "left @ right": (left, right) => matmul(left, right);
    "T.einsum('bhid,bhjd->bij', query, key)": (query, key) => einsum([query, key], "bhid,bhjd->bij");
    "T.linalg.det(squares)": (squares) => det(squares);
    "(lambda z: (z.real, z.imag))(T.fft.fft(T.complex(real, imaginary)))": (real, imaginary) => fft(real, imaginary);
    "F.conv1d(signal, taps, bias, stride, 1)": (signal, taps, bias) [stride: usize] => Conv1d::new().stride(stride).padding(1).apply((signal, taps, Some(bias)));
    "F.conv_transpose1d(signal, taps, bias, stride, 1)": (signal, taps, bias) [stride: usize] => ConvTranspose1d::new().stride(stride).padding(1).apply((signal, taps, Some(bias)));
    "F.max_pool1d(signal, 3, stride)": (signal) [stride: usize] => MaxPool1d::new(3).stride(stride).apply(signal);
    "F.avg_pool1d(signal, 3, stride)": (signal) [stride: usize] => AvgPool1d::new(3).stride(stride).apply(signal);
    "F.conv2d(image, filters, bias, stride, 1)": (image, filters, bias) [stride: usize] => Conv2d::new().stride(stride).padding(1).apply((image, filters, Some(bias)));
    "F.conv_transpose2d(image, filters, bias, stride, 1)": (image, filters, bias) [stride: usize] => ConvTranspose2d::new().stride(stride).padding(1).apply((image, filters, Some(bias)));
    "F.max_pool2d(image, 3, stride)": (image) [stride: usize] => MaxPool2d::new(3).stride(stride).apply(image);
    "F.avg_pool2d(image, 3, stride)": (image) [stride: usize] => AvgPool2d::new(3).stride(stride).apply(image);
    "F.conv3d(volume, blocks, bias, stride, 1)": (volume, blocks, bias) [stride: usize] => Conv3d::new().stride(stride).padding(1).apply((volume, blocks, Some(bias)));
    "F.conv_transpose3d(volume, blocks, bias, stride, 1)": (volume, blocks, bias) [stride: usize] => ConvTranspose3d::new().stride(stride).padding(1).apply((volume, blocks, Some(bias)));
    "F.max_pool3d(volume, 3, stride)": (volume) [stride: usize] => MaxPool3d::new(3).stride(stride).apply(volume);
    "F.avg_pool3d(volume, 3, stride)": (volume) [stride: usize] => AvgPool3d::new(3).stride(stride).apply(volume);
    "F.interpolate(image, size, mode='bilinear')": (image) [size: Vec<usize>] => Resize::new(size).mode("linear").apply(image);
    "F.grid_sample(image, grid, align_corners=False)": (image, grid) => grid_sample(image, grid);
    "F.affine_grid(theta, [len(theta), 1, *size], False)": (theta) [size: Vec<usize>] => affine_grid(theta, size);

    "F.layer_norm(x, gain.shape, gain, shift, 0.01)": (x, gain, shift) => LayerNorm::new().eps(0.01).apply((x, Some(gain), Some(shift)));
    "F.rms_norm(x, gain.shape, gain, 0.01)": (x, gain) => RmsNorm::new().eps(0.01).apply((x, Some(gain)));
    "F.batch_norm(image, T.ones_like(bias), T.ones_like(bias), scale, bias)": (image, scale, bias) => batch_norm(image, running("mean", bias), running("variance", bias), scale, bias);
    "F.group_norm(image, groups, scale, bias)": (image, scale, bias) [groups: usize] => group_norm(image, scale, bias, groups);
    "F.instance_norm(image, weight=scale, bias=bias)": (image, scale, bias) => instance_norm(image, scale, bias);
    "F.dropout(x, 0.1, False).clone()": (x) => dropout(x, 0.1);
    "F.scaled_dot_product_attention(query, key, value, is_causal=True)": (query, key, value) => Attention::new().causal(true).apply((query, key, value, None, None));
    "rotary(query)": (query) => rotary(query, None);
    "[y.squeeze(0) if n else y for n, y in enumerate(T.rnn_tanh(steps, state[None], [w1, r1], False, 1, 0, True, False, False))]": (steps, w1, r1, state) => rnn(steps, w1, r1, None, state, None);
    "[y.squeeze(0) if n else y for n, y in enumerate(T.gru(steps, state[None], [w3, r3], False, 1, 0, True, False, False))]": (steps, w3, r3, state) => gru(steps, w3, r3, None, None, state, None);
    "[y.squeeze(0) if n else y for n, y in enumerate(T.lstm(steps, [state[None]] * 2, [w4, r4], False, 1, 0, True, False, False))]": (steps, w4, r4, state) => lstm(steps, w4, r4, None, state, state, None);

    "F.cross_entropy(x.flatten(0, -2), labels.flatten())": (x, labels) => cross_entropy(x, labels);
    "F.mse_loss(x, twin)": (x, twin) => mse_loss(x, twin);
    "F.l1_loss(x, twin)": (x, twin) => l1_loss(x, twin);
    "F.huber_loss(x, twin)": (x, twin) => huber_loss(x, twin);
    "F.binary_cross_entropy(fraction, chances)": (fraction, chances) => binary_cross_entropy(fraction, chances);
    "F.binary_cross_entropy_with_logits(x, chances)": (x, chances) => binary_cross_entropy_with_logits(x, chances);
    "F.ctc_loss(frames.log_softmax(2), spelling, durations, letters)": (frames, spelling, durations, letters) => ctc_loss(log_softmax(frames), spelling, durations, letters);
}
gradient = false {
    "T.floor_divide(positive, divisor)": (positive, divisor) => floor_divide(positive, divisor);
    "T.sign(a)": (a) => sign(a);
    "T.floor(x)": (x) => floor(x);
    "T.ceil(x)": (x) => ceil(x);
    "T.round(x)": (x) => round(x);
    "T.trunc(x)": (x) => trunc(x);
    "T.isnan(x)": (x) => isnan(x);
    "T.isinf(x)": (x) => isinf(x);
    "T.isfinite(x)": (x) => isfinite(x);
    "T.eq(a, b)": (a, b) => equal(a, b);
    "T.not_equal(a, b)": (a, b) => not_equal(a, b);
    "T.less(a, b)": (a, b) => less(a, b);
    "T.less_equal(a, b)": (a, b) => less_equal(a, b);
    "T.greater(a, b)": (a, b) => greater(a, b);
    "T.greater_equal(a, b)": (a, b) => greater_equal(a, b);
    "T.bitwise_and(ints, bits)": (ints, bits) => bitwise_and(ints, bits);
    "T.bitwise_or(ints, bits)": (ints, bits) => bitwise_or(ints, bits);
    "T.bitwise_xor(ints, bits)": (ints, bits) => bitwise_xor(ints, bits);
    "T.bitwise_left_shift(ints, bits)": (ints, bits) => left_shift(ints, bits);
    "T.bitwise_right_shift(ints, bits)": (ints, bits) => right_shift(ints, bits);
    "T.bitwise_not(ints)": (ints) => bitwise_not(ints);
    "T.logical_and(mask, flags)": (mask, flags) => logical_and(mask, flags);
    "T.logical_or(mask, flags)": (mask, flags) => logical_or(mask, flags);
    "T.logical_xor(mask, flags)": (mask, flags) => logical_xor(mask, flags);
    "T.logical_not(mask)": (mask) => logical_not(mask);
    "T.any(mask, axes)": (mask) [axes: Vec<i64>] => Any::new().axis(axes).apply(mask);
    "T.all(mask, axes)": (mask) [axes: Vec<i64>] => All::new().axis(axes).apply(mask);
    "T.argmax(a, axis)": (a) [axis: i64] => Argmax::new().axis(axis).apply(a);
    "T.argmin(a, axis)": (a) [axis: i64] => Argmin::new().axis(axis).apply(a);
    "T.argsort(untied, axis)": (untied) [axis: i64] => Argsort::new().axis(axis).apply(untied);
    "untied.view(T.int32).clone()": (untied) => bitcast(untied, I32);
    "a.clone()": (a) => detach(a);
    "T.zeros_like(a)": (a) => zeros_like(a);
    "T.ones_like(a)": (a) => ones_like(a);
    "T.zeros(shape)": () [shape: Vec<usize>] => zeros(shape);
    "T.ones(shape)": () [shape: Vec<usize>] => ones(shape);
    "T.full(shape, 2.5)": () [shape: Vec<usize>] => full(shape, 2.5);
    "T.arange(elements)": () [elements: i64] => arange(elements);
    "T.eye(side)": () [side: usize] => eye(side);
    "F.one_hot(labels, classes)": (labels) [classes: usize] => OneHot::new(classes).dtype(I64).apply(labels);
    "T.rand(shape)": () [shape: Vec<usize>] => random_uniform(shape);
    "T.randn(shape)": () [shape: Vec<usize>] => random_normal(shape);
    "mask.nonzero()": (mask) => nonzero(mask);
    "repeats.unique()": (repeats) => unique(repeats);
    "unique_all(repeats)": (repeats) => unique_all(repeats);
    "V.nms(boxes, scores, 0.5)": (boxes, scores) => non_max_suppression(boxes, scores);
}
}
