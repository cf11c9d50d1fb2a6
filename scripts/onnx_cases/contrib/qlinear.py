"""Ops on bytes with scales and zero points."""

from typing import Any

import numpy as np

from .draw import Call, Draw, Fed, Operand, call, calls


def grid(d: Draw, dtype: Any, is_optional: bool = True) -> list[Operand]:
    """A scale and a zero point. Round scales make many ties, and are often the same for two tensors."""
    scale = d.pick(d.scales(), d.scales(), np.array(0.02, np.float32), np.array(0.04, np.float32))
    return [scale, d.pick(None if is_optional else d.codes(dtype), d.codes(dtype), d.codes(dtype))]


@calls("QuantizeLinear DequantizeLinear")
def conversion(d: Draw) -> Call:
    dtype, shape, axis = d.pick(np.uint8, np.int8, np.uint16, np.int16), d.several(3, 2, 5), d.pick(None, 0, 1, -1)
    each = [] if axis is None else [shape[axis]]
    x = d.floats(*shape) if d.op == "QuantizeLinear" else d.codes(dtype, *shape)
    return call(x, d.scales(*each), d.codes(dtype, *each), axis=axis)


@calls("QLinearAdd QLinearMul")
def arithmetic(d: Draw) -> Call:
    dtype = d.byte_type()
    shapes = d.pick([[200, 200]] * 2, [[200, 200], [200]], [[200, 200], [200, 1]], [[200, 1], [200]], [[], [999]])
    a, b = (d.codes(dtype, *shape) for shape in shapes)
    return call(a, *grid(d, dtype, False), d.fed(b), *grid(d, dtype, False), *grid(d, dtype, False))


@calls("QLinearSigmoid QLinearLeakyRelu")
def activation(d: Draw) -> Call:
    dtype, alpha = d.byte_type(), d.real() if d.op == "QLinearLeakyRelu" else None
    return call(np.arange(256).astype(dtype), *grid(d, dtype), *grid(d, dtype), alpha=alpha)


@calls("QLinearSoftmax")
def softmax(d: Draw) -> Call:
    dtype = d.byte_type()
    result = [np.array(d.pick(1 / 256, 1 / 255, 0.0047), np.float32), np.array(np.iinfo(dtype).min, dtype)]
    x = d.codes(dtype, *d.several(3, 3, 9))
    return call(x, *grid(d, dtype), *result, axis=d.pick(None, 0, 1, -1), opset=d.pick(11, 13))


@calls("QLinearConcat")
def concat(d: Draw) -> Call:
    dtype, axis = d.byte_type(), d.between(-2, 1)
    result, parts = grid(d, dtype, False), []
    for _ in range(d.between(1, 3)):
        shape = [30, 30]
        shape[axis] = d.between(1, 9)
        parts += [Fed(d.codes(dtype, *shape)), *d.pick(result, grid(d, dtype, False), grid(d, dtype, False))]
    return call(*result, *parts, axis=axis)


@calls("QLinearAveragePool QLinearGlobalAveragePool")
def pool(d: Draw) -> Call:
    dtype, spatial, is_last = d.byte_type(), d.several(d.between(1, 3), 4, 8), d.flag()
    x = d.codes(dtype, *([2, *spatial, 19] if is_last else [2, 19, *spatial]))
    before = grid(d, dtype, False)
    operands = [x, *before, *d.pick(before, grid(d, dtype, False))]
    if d.op == "QLinearGlobalAveragePool":
        return call(*operands, channels_last=is_last)
    axes = len(spatial)
    return call(
        *operands,
        kernel_shape=d.pick(spatial, [2] * axes, d.several(axes, 2, 3)),
        strides=d.maybe(d.several(axes, 1, 2)),
        ceil_mode=d.flag(),
        count_include_pad=d.flag(),
        channels_last=is_last,
        **d.pick({}, {"pads": d.several(2 * axes, 0, 1)}, {"auto_pad": "SAME_UPPER"}),
    )


@calls("DynamicQuantizeMatMul MatMulIntegerToFloat")
def scaled_product(d: Draw) -> Call:
    rows, depth, columns, dtype = d.pick([1], [5], [2, 3]), d.between(1, 40), d.between(1, 20), d.byte_type()
    each = d.pick([], [1], [columns])
    b, scale, zero = d.weights(dtype, depth, columns), d.scales(*each), d.maybe(d.weights(dtype, *each))
    bias = d.maybe(d.floats(columns))
    if d.op == "DynamicQuantizeMatMul":
        return call(d.floats(*rows, depth), b, scale, zero, bias)
    own = d.pick(np.uint8, dtype)
    return call(d.codes(own, *rows, depth), b, d.fed(d.scales()), scale, d.fed(d.maybe(d.codes(own))), zero, bias)


@calls("QGemm")
def gemm(d: Draw) -> Call:
    (rows, depth, columns), turns_a, turns_b, dtype = d.several(3, 1, 40), d.flag(), d.flag(), d.byte_type()
    own, each = d.pick(np.uint8, dtype), d.pick([], [columns])
    return call(
        d.codes(own, *[rows, depth][:: -1 if turns_a else 1]),
        *grid(d, own, False),
        d.weights(dtype, *[depth, columns][:: -1 if turns_b else 1]),
        d.scales(*each),
        d.weights(dtype, *each),
        d.maybe(d.integers(-999, 999, *d.pick([columns], [rows, columns], [rows, 1]))),
        *d.pick([], [d.scales(around=0.5), d.codes(own)], [d.scales(around=0.5), d.codes(own)]),
        alpha=d.real(),
        transA=turns_a,
        transB=turns_b,
    )


@calls("DynamicQuantizeLSTM")
def lstm(d: Draw) -> Call:
    (time, inputs, hidden), dtype = d.several(3, 2, 6), d.byte_type()
    direction = d.word("forward reverse bidirectional")
    # A sequence that has ended still counts towards the range of the others' states, in a way that isn't defined.
    batch, steps = d.pick((d.between(1, 3), None), (1, Fed(d.integers(1, time + 1, 1))))
    ways = 2 if direction == "bidirectional" else 1
    each = d.pick([ways], [ways, 4 * hidden])
    zeros = np.zeros(each, dtype) if dtype == np.int8 else np.full(each, 64, dtype)
    return call(
        d.floats(time, batch, inputs),
        d.weights(dtype, ways, inputs, 4 * hidden),
        d.weights(dtype, ways, hidden, 4 * hidden),
        d.maybe(d.floats(ways, 8 * hidden)),
        steps,
        *[d.fed(d.maybe(d.floats(ways, batch, hidden))) for _ in range(2)],
        d.maybe(d.floats(ways, 3 * hidden)),
        *[d.scales(*each, around=0.01), zeros, d.scales(*each, around=0.01), zeros],
        hidden_size=hidden,
        direction=direction,
        clip=d.real(),
        input_forget=d.flag(),
        activations=d.maybe(["Sigmoid", "Relu", "Tanh"] * ways),
        outputs=d.some(1, 2),
    )
