"""How to call each op that is a layer of a network."""

from typing import Any

import numpy as np

from .calls import calls
from .draw import Call, Draw, call


def image(d: Draw, channels: int, axes: int, dtype: Any = None) -> np.ndarray:
    return d.tensor([d.pick(0, *[1, 2] * 6), channels, *d.several(axes, 2, 9)], dtype)


def geometry(d: Draw, axes: int) -> dict[str, Any]:
    sizes = d.several(axes, 1, 3)
    pads = [d.between(0, size - 1) for size in sizes * 2]
    padding = d.pick({"pads": pads}, {"pads": pads}, {"auto_pad": d.word("VALID SAME_UPPER SAME_LOWER")})
    steps = {"strides": d.maybe(d.several(axes, 1, 3)), "dilations": d.maybe(d.several(axes, 1, 2))}
    return {"kernel_shape": sizes, **padding, **steps}


def positions(spatial: Any, window: dict[str, Any]) -> np.ndarray:
    before, after = np.reshape(window.get("pads", [0, 0] * len(spatial)), [2, -1])
    reach = (np.array(window["kernel_shape"]) - 1) * (window["dilations"] or 1) + 1
    return (spatial + before + after - reach) // (window["strides"] or 1) + 1


@calls("Conv ConvTranspose ConvInteger QLinearConv")
def convolution(d: Draw) -> Call:
    axes, group, inputs, outputs = d.pick(1, 2, 2, 3), d.pick(1, 1, 2, 3), d.between(1, 3), d.between(1, 3)
    x, window = image(d, group * inputs, axes), {**geometry(d, axes), "group": group}
    filters = group * outputs
    w = d.tensor(([group * inputs, outputs] if d.op == "ConvTranspose" else [filters, inputs]) + window["kernel_shape"])
    if d.op == "ConvInteger":
        return call(x, w, d.maybe(d.tensor([])), d.maybe(d.tensor(d.pick([], [filters]))), **window)
    if d.op == "QLinearConv":
        each = d.pick([], [filters])
        scales = [np.asarray(d.numbers.uniform(0.5, 2, shape), "f") for shape in ((), each, ())]
        pairs = [(scale, d.tensor(scale.shape)) for scale in scales]
        return call(x, *pairs[0], w, *pairs[1], *pairs[2], d.maybe(d.tensor([filters], np.int32)), **window)
    strides = window["strides"] or [1] * axes
    more = d.maybe([d.between(0, stride - 1) for stride in strides])
    shape = d.pick(None, None, np.multiply(x.shape[2:], strides) - d.between(0, 1))
    return call(x, w, d.maybe(d.tensor([filters])), output_padding=more, output_shape=shape, **window)


@calls("DeformConv")
def deformed(d: Draw) -> Call:
    group, shifts, window = d.between(1, 2), d.between(1, 2), geometry(d, 2)
    x, w = image(d, 2, 2), d.tensor([4, 2 // group, *window["kernel_shape"]])
    taps, counts = shifts * w[0, 0].size, positions(x.shape[2:], window)
    offsets, mask = d.tensor([len(x), 2 * taps, *counts]), d.maybe(d.tensor([len(x), taps, *counts]))
    return call(x, w, offsets, d.maybe(d.tensor([4])), mask, group=group, offset_group=shifts, **window)


@calls("MaxPool AveragePool LpPool GlobalMaxPool GlobalAveragePool GlobalLpPool LRN")
def pool(d: Draw) -> Call:
    axes = d.pick(1, 2, 2, 3)
    flags = {name: d.flag() for name in ("ceil_mode", "count_include_pad", "storage_order")}
    reals = {name: d.real() for name in ("alpha", "beta", "bias")}
    x, p = image(d, d.between(1, 4), axes), d.pick(None, 1, 3) if d.opset > 1 else None
    return call(x, p=p, size=d.between(1, 5), **geometry(d, axes), **flags, **reals)


@calls("MaxUnpool")
def unpool(d: Draw) -> Call:
    sizes = d.several(d.between(1, 3), 1, 3)
    x = image(d, 2, len(sizes))
    places = d.numbers.permutation(x.size * np.prod(sizes))[: x.size].reshape(x.shape)
    return call(x, places, kernel_shape=sizes, strides=sizes)


@calls("Col2Im")
def fold(d: Draw) -> Call:
    spatial = np.array(d.several(d.between(2, 3), 3, 6))
    window = geometry(d, len(spatial))
    x = d.tensor([d.between(1, 2), 2 * np.prod(window["kernel_shape"]), np.prod(positions(spatial, window))])
    return call(x, image_shape=spatial, block_shape=window["kernel_shape"], **window)


@calls("Resize Upsample")
def resize(d: Draw) -> Call:
    x, axes = image(d, 2, 2), d.pick(None, [2, 3], [-1, 2]) if d.opset >= 18 else None
    skipped = 2 if axes else 0
    scales = np.array([1, 1, *d.random.choices([1, 1.5, 2, 3] + [0.5, 0.75] * (d.op == "Resize"), k=2)], "f")[skipped:]
    if d.opset < 11:
        return call(x, scales=scales, mode=d.word("nearest linear"))
    sizes = [*x.shape[:2], *d.several(2, 1, 11)][skipped:]
    policy = d.word("not_larger not_smaller") if axes else None
    size = d.pick({"scales": scales}, {"sizes": sizes, "keep_aspect_ratio_policy": policy})
    if d.opset == 11:
        size = {"scales": scales[:0], **size}
    mode = d.word("linear linear cubic")
    region = np.array([[0, 0, *d.numbers.uniform(-0.2, 0.4, 2)], [1, 1, *d.numbers.uniform(0.6, 1.2, 2)]], "f")
    return call(
        x,
        region[:, skipped:].ravel(),
        axes=axes,
        mode=mode,
        nearest_mode=d.word("round_prefer_ceil floor ceil"),
        coordinate_transformation_mode=d.word(
            "half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_crop_and_resize"
        ),
        cubic_coeff_a=d.maybe(-0.5),
        exclude_outside=d.flag() if mode == "cubic" else None,
        antialias=d.flag() if mode else None,
        extrapolation_value=d.real(),
        **size,
    )


@calls("GridSample")
def sample(d: Draw) -> Call:
    axes = d.pick(2, 2, 3) if d.opset >= 20 else 2
    x, mode = image(d, 2, axes), d.word("nearest linear cubic" if d.opset >= 20 else "nearest bilinear bicubic")
    grid = d.numbers.uniform(-1, 1, [len(x), *d.several(axes, 1, 4), axes]).astype("f") * d.pick(1, 1.5, 4)
    return call(x, grid, mode=mode, padding_mode=d.word("border reflection"), align_corners=d.flag())


@calls("AffineGrid")
def grid(d: Draw) -> Call:
    axes, batch = d.between(2, 3), d.between(1, 2)
    return call(d.tensor([batch, axes, axes + 1]), size=[batch, *d.several(axes + 1, 1, 4)], align_corners=d.flag())


@calls("RoiAlign MaxRoiPool")
def regions(d: Draw) -> Call:
    x, count, bins = d.tensor([2, 2, *d.several(2, 1, 9)]), d.between(0, 4), d.several(2, 1, 3)
    corners = np.sort(d.numbers.uniform(-2, 10, [count, 2, 2]), 1).reshape(count, 4).astype(d.dtype)
    images = d.indices([count], 0, 2)
    if d.op == "MaxRoiPool":
        return call(x, np.c_[images, corners].astype(d.dtype), pooled_shape=bins, spatial_scale=d.real())
    modes = {"mode": d.word("avg max"), "coordinate_transformation_mode": d.word("output_half_pixel")}
    sizes = {"output_height": bins[0], "output_width": bins[1], "sampling_ratio": d.between(0, 2)}
    return call(x, corners, images, spatial_scale=d.real(), **modes, **sizes)


@calls("NonMaxSuppression")
def suppression(d: Draw) -> Call:
    batch, classes, count = d.shape(3, 3)
    boxes, scores = (d.numbers.random(shape, "f") for shape in ([batch, count, 4], [batch, classes, count]))
    limits = [d.maybe(d.numbers.random(1, "f") / 2) for _ in range(2)]
    return call(boxes, scores, d.indices([1], 0, 9), *limits, center_point_box=d.flag())


@calls("BatchNormalization InstanceNormalization GroupNormalization")
def per_channel(d: Draw) -> Call:
    groups = d.between(1, 3)
    x = image(d, groups * d.between(1, 2), d.between(d.op == "InstanceNormalization", 3))
    length = groups if (d.op, d.opset) == ("GroupNormalization", 18) else x.shape[1]
    operands = [d.tensor([length]) for _ in range(3)] + [d.positive([length])]
    is_training = d.opset >= 14 and d.op == "BatchNormalization" and d.flag()
    mode = {"training_mode": int(bool(is_training)), "is_test": 1, "outputs": 3 if is_training else 1}
    operands = operands[: len(d.schema.inputs) - 1]
    return call(x, *operands, epsilon=d.real(), momentum=d.maybe(0.7), num_groups=groups, **mode)


@calls("LayerNormalization RMSNormalization")
def per_row(d: Draw) -> Call:
    x = d.tensor(d.shape(1))
    axis = d.axis(x.ndim)
    scale, bias = (d.tensor(d.pick(x.shape[axis:], d.narrowed(x.shape))) for _ in range(2))
    return call(x, scale, B=d.maybe(bias), axis=axis, epsilon=d.real())


@calls("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(d: Draw) -> Call:
    x, ignored = image(d, d.between(1, 4), d.between(0, 2)), d.pick(None, 0, -1)
    labels = d.indices(x.shape[:1] + x.shape[2:], min(ignored or 0, 0), x.shape[1], d.type_of(1))
    return call(x, labels, d.maybe(d.positive(x.shape[1:2])), ignore_index=ignored, reduction=d.word("none sum"))


@calls("RNN GRU LSTM")
def recurrent(d: Draw) -> Call:
    (time, batch, inputs, hidden), direction = d.several(4, 1, 4), d.word("reverse bidirectional")
    ways, rows = 2 if direction == "bidirectional" else 1, hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[d.op]
    layout = d.pick(None, None, 1) if d.opset >= 14 else None
    x, state = d.tensor([time, batch, inputs]), [batch, ways, hidden] if layout else [ways, batch, hidden]
    functions = d.random.choices(["Tanh", "Sigmoid", "Relu", "Softsign", "Softplus"], k=ways * min(rows // hidden, 3))
    return call(
        x.swapaxes(0, 1) if layout else x,
        d.tensor([ways, rows, inputs]),
        d.tensor([ways, rows, hidden]),
        B=d.maybe(d.tensor([ways, 2 * rows])),
        sequence_lens=d.pick(None, None, d.indices([batch], 0, time + 1, np.int32)),
        initial_h=d.maybe(d.tensor(state)),
        initial_c=d.maybe(d.tensor(state)),
        P=d.maybe(d.tensor([ways, 3 * hidden])),
        activations=d.pick(None, None, functions[: 2 * ways] if d.op == "GRU" else functions),
        clip=d.pick(None, None, 0.7),
        input_forget=d.pick(None, None, 1),
        linear_before_reset=d.flag(),
        direction=direction,
        hidden_size=hidden,
        layout=layout,
    )


@calls("Attention")
def attention(d: Draw) -> Call:
    (batch, groups, share, queries, keys, width, out), is_packed = d.several(7, 1, 3), d.flag()
    heads, past = groups * share, d.maybe(d.between(0, 3))
    shapes = [[batch, heads, queries, width], [batch, groups, keys, width], [batch, groups, keys, out]]
    operands = [d.tensor(shape) for shape in shapes]
    counts = {"q_num_heads": heads, "kv_num_heads": groups} if is_packed else {}
    scores = [*d.narrowed([batch, heads]), queries, keys + (past or 0)]
    return call(
        *[x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) if is_packed else x for x in operands],
        attn_mask=d.pick(None, d.tensor(scores), d.tensor(scores, bool)),
        past_key=None if past is None else d.tensor([batch, groups, past, width]),
        past_value=None if past is None else d.tensor([batch, groups, past, out]),
        nonpad_kv_seqlen=d.maybe(d.indices([batch], 0, keys + 1)) if past is None else None,
        is_causal=d.flag(),
        scale=d.real(),
        softcap=d.maybe(1.5),
        qk_matmul_output_mode=d.between(0, 3),
        left_window_size=d.between(-1, 2),
        right_window_size=d.between(-1, 2),
        outputs=d.pick(1, 4),
        **counts,
    )


@calls("RotaryEmbedding")
def rotary(d: Draw) -> Call:
    (batch, heads, time, pairs), rest = d.several(4, 1, 3), d.pick(0, 2)
    width, places = 2 * pairs + rest, d.maybe(d.indices([batch, time], 0, 5))
    x = d.tensor(d.pick([batch, heads, time, width], [batch, time, heads * width]))
    tables = [d.tensor([batch, time, pairs] if places is None else [5, pairs]) for _ in range(2)]
    return call(x, *tables, places, interleaved=d.flag(), num_heads=heads, rotary_embedding_dim=rest * pairs)


@calls("LinearAttention")
def linear_attention(d: Draw) -> Call:
    (batch, groups, share, width, out), time = d.several(5, 1, 3), d.between(0, 4)
    rule, shares_keys = d.pick("linear", "gated", "delta", "gated_delta"), d.opset >= 29 and d.flag()
    heads, states = (groups, groups * share) if shares_keys else (groups * share, groups)
    return call(
        *[d.tensor([batch, time, length]) for length in (heads * width, groups * width, states * out)],
        past_state=d.maybe(d.tensor([batch, states, width, out])),
        decay=-d.positive([batch, time, states * d.pick(1, width)]) if "gated" in rule else None,
        beta=d.positive([batch, time, d.pick(1, states)]) if "delta" in rule else None,
        q_num_heads=heads,
        kv_num_heads=groups,
        v_num_heads=states if shares_keys else None,
        update_rule=rule,
        scale=d.real(),
    )


@calls("CausalConvWithState")
def causal(d: Draw) -> Call:
    (batch, channels, taps), dilation = d.several(3, 1, 4), d.between(1, 3) if d.opset >= 29 else 1
    x, past = (d.tensor([batch, channels, length]) for length in (d.between(0, 6), (taps - 1) * dilation))
    w, bias = d.tensor([channels, 1, taps]), d.tensor([channels])
    return call(x, w, d.maybe(bias), d.maybe(past), dilation=dilation, activation=d.word("silu swish"))


@calls("QuantizeLinear DequantizeLinear DynamicQuantizeLinear")
def quantization(d: Draw) -> Call:
    x = d.tensor(d.shape(1, 3))
    axis, size, shape = d.axis(x.ndim), d.pick(None, None, 2, 3), list(x.shape)
    shape[axis] = -(-shape[axis] // (size or 1))
    shape = [] if d.opset < 13 else shape if size else d.pick([], [shape[axis]])
    is_forward = d.op == "QuantizeLinear"
    scale = np.asarray(2.0 ** d.indices(shape, -6, 2), d.dtype if is_forward and d.dtype.kind == "f" else "f")
    zero = d.maybe(d.tensor(shape, d.type_of(2) if is_forward else None))
    return call(*(x, scale, zero)[: len(d.schema.inputs)], axis=axis, block_size=size)


@calls("MatMulInteger QLinearMatMul")
def quantized_product(d: Draw) -> Call:
    batch, (rows, depth, columns) = d.shape(0, 2), d.shape(3, 3)
    a, b, each = d.tensor([*batch, rows, depth]), d.tensor([*d.narrowed(batch), depth, columns]), d.pick([], [columns])
    if d.op == "MatMulInteger":
        return call(a, b, d.maybe(d.tensor(d.pick([], [1]))), d.maybe(d.tensor(each)))
    pairs = [(np.asarray(d.numbers.uniform(0.5, 2, shape), "f"), d.tensor(shape)) for shape in ((), each, ())]
    return call(a, *pairs[0], b, *pairs[1], *pairs[2])
