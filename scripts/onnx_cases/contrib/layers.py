"""Norms, embeddings, fused layers and mixtures of experts."""

from typing import Any

import numpy as np

from .draw import Call, Draw, Fed, call, calls

# What each activation that can be fused takes, in order.
ACTIVATIONS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "LeakyRelu": 1, "HardSigmoid": 2}


@calls("LayerNormalization SimplifiedLayerNormalization")
def norm(d: Draw) -> Call:
    shape, axis, dtype = d.several(3, 2, 6), d.pick(None, -1, 1), d.pick(np.float32, np.float32, np.float16)
    scale, bias = (d.floats(*shape[axis or -1 :], dtype=dtype) for _ in range(2))
    rest, outputs = ([d.maybe(bias)], d.some(1, 2)) if d.op == "LayerNormalization" else ([], d.some(1))
    return call(d.floats(*shape, dtype=dtype), scale, *rest, axis=axis, epsilon=d.real(), outputs=outputs)


@calls("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def skip_norm(d: Draw) -> Call:
    batch, length, width = d.several(3, 2, 9)
    skip = d.floats(*d.pick([batch, length], [batch, length], [1, length], [length]), width)
    rest = [d.maybe(d.floats(width)) for _ in range(1 if "Simplified" in d.op else 2)]
    x = d.floats(batch, length, width)
    return call(x, Fed(skip), d.floats(width), *rest, epsilon=d.real(), outputs=d.some(1, 2, 3))


@calls("EmbedLayerNormalization QEmbedLayerNormalization")
def embeddings(d: Draw) -> Call:
    batch, length, width, has_segments = d.between(1, 3), d.between(1, 6), d.between(4, 9), d.flag()
    ids = [d.integers(0, 11, batch, length), Fed(d.integers(0, 2, batch, length)) if has_segments else None]
    mask = d.maybe(Fed((np.arange(length) < d.integers(1, length + 1, batch, 1)).astype(np.int32)))
    shapes = [[11, width], [8, width], [2, width] if has_segments else None, [width], [width]]
    if d.op == "EmbedLayerNormalization":
        positions = d.maybe(Fed(d.integers(0, 8, d.pick(1, batch), length)))
        tables = [d.floats(*it) if it else None for it in shapes]
        return call(
            *ids, *tables, mask, positions, epsilon=d.real(), mask_index_type=d.maybe(1), outputs=[*d.some(2), 1]
        )
    dtype = d.byte_type()
    codes, zeros = ([d.codes(dtype, *it[:rank]) if it else None for it in shapes] for rank in (2, 0))
    return call(*ids, *codes, mask, *[d.scales() if it else None for it in shapes], *zeros, outputs=[0, 1])


@calls("Gelu BiasGelu FastGelu QuickGelu")
def gelu(d: Draw) -> Call:
    x = d.floats(*d.several(d.between(1, 3), 1, 9), scale=2)
    biases = {"BiasGelu": [d.floats(x.shape[-1])], "FastGelu": [d.maybe(d.floats(x.shape[-1]))]}.get(d.op, [])
    return call(x, *biases, alpha=d.real() if d.op == "QuickGelu" else None)


@calls("FusedMatMul")
def fused_matmul(d: Draw) -> Call:
    batch, (rows, depth, columns) = d.several(d.between(0, 2), 1, 3), d.several(3, 1, 6)
    operands, flags = [], {}
    for name, matrix in [("A", [rows, depth]), ("B", [depth, columns])]:
        flags[f"trans{name}"], flags[f"transBatch{name}"] = d.flag(), d.flag() if batch else None
        first, second = matrix[:: -1 if flags[f"trans{name}"] else 1]
        operands.append(d.floats(*([first, *batch] if flags[f"transBatch{name}"] else [*batch, first]), second))
    return call(operands[0], d.fed(operands[1]), alpha=d.real(), outputs=None, **flags)


@calls("FusedGemm")
def fused_gemm(d: Draw) -> Call:
    (rows, depth, columns), turns_a, turns_b = d.several(3, 1, 6), d.flag(), d.flag()
    a, b = d.floats(*[rows, depth][:: -1 if turns_a else 1]), d.floats(*[depth, columns][:: -1 if turns_b else 1])
    others = {"Elu": 1, "ThresholdedRelu": 1, "Selu": 2, "ScaledTanh": 2, "ParametricSoftplus": 2}
    name, count = d.pick(*ACTIVATIONS.items(), *others.items(), ("Softplus", 0), ("Softsign", 0))
    names = ["activation_alpha", "activation_gamma" if name == "Selu" else "activation_beta"][:count]
    attributes: dict[str, Any] = {it: d.pick(0.3, 0.6, 1.2) for it in names}
    attributes.update(activation=name, alpha=d.real(), beta=d.real(), transA=turns_a, transB=turns_b)
    return call(a, b, d.maybe(d.floats(columns)), **attributes)


@calls("FusedConv")
def fused_conv(d: Draw) -> Call:
    group, stride, pad, dilation = d.between(1, 2), d.between(1, 2), d.between(0, 1), d.between(1, 2)
    size = (7 + 2 * pad - 2 * dilation - 1) // stride + 1
    name, count = d.pick(*ACTIVATIONS.items(), ("Clip", 2))
    return call(
        d.floats(2, 2 * group, 7, 7),
        d.floats(4, 2, 3, 3, scale=0.3),
        d.maybe(d.floats(4)),
        d.maybe(Fed(d.floats(2, 4, size, size))),
        group=group,
        strides=[stride] * 2,
        pads=[pad] * 4,
        dilations=[dilation] * 2,
        activation=name,
        activation_params=[0.3, 0.8][:count] or None,
    )


@calls("MoE QMoE")
def experts(d: Draw) -> Call:
    count, tokens, width, inner = d.between(2, 6), d.pick([1], [5], [2, 9]), 32, 64
    name = d.pick("relu", "gelu", "silu", "identity", "swiglu", "swiglu")
    attributes = {"k": d.between(1, 2), "activation_type": name, "normalize_routing_weights": d.flag()}
    if name == "swiglu":
        attributes.update(swiglu_fusion=1, swiglu_limit=d.real(), activation_alpha=d.real(), activation_beta=d.real())
    shapes = [(inner * (2 if name == "swiglu" else 1), width), (width, inner)]
    x, logits = d.floats(*tokens, width), Fed(d.floats(int(np.prod(tokens)), count))
    biases = [d.maybe(d.floats(count, rows)) for rows, _ in shapes]
    if d.op == "MoE":
        first, last = (d.floats(count, *shape, scale=0.2) for shape in shapes)
        return call(x, logits, first, biases[0], last, biases[1], **attributes)
    # With blocks of other widths, onnxruntime quantises the activations.
    (bits, block), has_zeros = d.pick((2, None), (4, None), (8, None), (4, 16), (4, 32)), d.flag()
    layers, zeros = [], []
    for (rows, columns), bias in zip(shapes, biases, strict=True):
        grid = [count, rows, columns // block] if block else [count, rows]
        layers += [d.codes(np.uint8, count, rows, columns * bits // 8), d.scales(*grid, around=0.3 / 2**bits), bias]
        zeros.append(d.codes(np.uint8, *grid[:-1], -(-grid[-1] * bits // 8)) if has_zeros else None)
    shares = d.maybe(Fed(d.scales(*logits.array.shape, around=0.5)))
    if not shares:
        # Its CPU kernel does so whatever the attribute says.
        attributes.update(normalize_routing_weights=1)
    attributes.update(expert_weight_bits=bits, block_size=block)
    return call(x, logits, *layers, None, None, None, *zeros, None, shares, **attributes)
