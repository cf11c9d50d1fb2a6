"""Reductions, scans, orderings, normalisations and losses."""

from dataclasses import replace

import numpy as np

from ..draw import NUMBERS, Draw
from ..job import Job
from .model import Fixed, node, operators


@operators("ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare ReduceLogSum")
def reduce(d: Draw, op: str) -> Job:
    is_exact = op in ("ReduceMax", "ReduceMin", "ReduceSum")
    x = d.normal(d.shape(), d.dtype(NUMBERS) if is_exact else d.dtype(), deviation=0.1)
    # Sums that cancel have no digits to compare.
    return node(op, np.abs(x), d.axes(x.ndim), keepdims=d.pick(0, 1))


@operators("ReduceProd")
def product(d: Draw, op: str) -> Job:
    x = d.uniform(d.shape(), 0.999, 1.001, d.dtype())
    axes = d.axes(x.ndim)
    return replace(node(op, x, axes), expected=[x.prod(tuple(axes), np.float64, keepdims=True).astype(x.dtype)])


@operators("ArgMax ArgMin")
def position(d: Draw, op: str) -> Job:
    x = d.normal(d.shape(), d.dtype(NUMBERS))
    return node(op, x, axis=d.axis(x.ndim))


@operators("TopK")
def top(d: Draw, op: str) -> Job:
    x = d.normal(d.shape(d.between(1, 3), 1 / 2), d.dtype(NUMBERS))
    length = x.shape[axis := d.pick(x.ndim - 1, d.axis(x.ndim))]
    count = min(d.pick(1, 5, 100, length // 2 + 1), length)
    return node(op, x, [count], outputs=2, axis=axis, largest=d.pick(1, 1, 0))


@operators("CumSum CumProd")
def scan(d: Draw, op: str) -> Job:
    shape = d.shape()
    x = d.normal(shape, d.dtype(NUMBERS)) if op == "CumSum" else d.uniform(shape, 0.99, 1.01, d.dtype())
    return node(op, x, d.axis(x.ndim), exclusive=d.pick(0, 0, 1), reverse=d.pick(0, 0, 1))


@operators("Softmax LogSoftmax Hardmax LogCumSumExp")
def along_an_axis(d: Draw, op: str) -> Job:
    x = d.normal(d.shape(), d.dtype())
    return node(op, x, axis=d.pick(x.ndim - 1, d.axis(x.ndim)))


@operators("LpNormalization")
def unit_norm(d: Draw, op: str) -> Job:
    x = d.uniform(d.shape(), 0.1, 2, d.dtype())
    return node(op, x, axis=d.axis(x.ndim), p=d.pick(1, 2))


@operators("LayerNormalization RMSNormalization")
def layer_norm(d: Draw, op: str) -> Job:
    x = d.normal(d.shape(), dtype := d.dtype())
    weights = [Fixed(d.normal(x.shape[-1:], dtype)) for _ in range(2 if op.startswith("Layer") else 1)]
    return node(op, x, *weights, epsilon=0.01)


@operators("BatchNormalization InstanceNormalization GroupNormalization")
def channel_norm(d: Draw, op: str) -> Job:
    x = d.normal(d.images(d.pick(1, 2, 2)), dtype := d.dtype())
    weights = [Fixed(d.uniform(x.shape[1:2], 0.5, 2, dtype)) for _ in range(4 if op.startswith("Batch") else 2)]
    groups = max(count for count in range(1, 9) if x.shape[1] % count == 0)
    return node(op, x, *weights, **({"num_groups": groups} if op.startswith("Group") else {}))


@operators("MeanVarianceNormalization GlobalAveragePool GlobalMaxPool GlobalLpPool")
def of_images(d: Draw, op: str) -> Job:
    return node(op, d.uniform(d.images(), 0, 1, d.dtype()))


@operators("LRN")
def response_norm(d: Draw, op: str) -> Job:
    return node(op, d.normal(d.images()), size=d.pick(3, 5))


@operators("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(d: Draw, op: str) -> Job:
    x = d.uniform(d.shape(d.pick(2, 2, 3)), -3, 0, d.dtype(["float32", "float64"]))
    return node(op, x, d.indices(x.shape[:1] + x.shape[2:], x.shape[1]), reduction=d.pick("mean", "none"))
