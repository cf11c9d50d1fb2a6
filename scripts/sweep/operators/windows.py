"""Convolutions, pools, resampling, detection and signals."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..draw import Draw
from ..job import Job
from .model import Fixed, node, operators


def convolution(d: Draw, axes: int, dtype: str, is_transposed: bool = False) -> tuple[np.ndarray, Any, dict[str, Any]]:
    """The images, the filters' shape and the attributes."""
    x, taps = d.normal(d.images(axes, 1 / 4), dtype), d.pick(1, 3, 3, 5 if axes < 3 else 3)
    channels, dilation = x.shape[1], d.pick(1, 1, 1, 2, 6) if taps > 1 else 1
    groups = d.pick(1, 1, 1, channels)
    filters = channels if groups > 1 else d.length(d.between(4, 64))
    shape = (channels, filters // groups) if is_transposed else (filters, channels // groups)
    window = {"strides": [d.pick(1, 1, 2)] * axes, "dilations": [dilation] * axes}
    return x, shape + (taps,) * axes, {**window, "pads": [dilation * (taps // 2)] * 2 * axes, "group": groups}


@operators("Conv ConvTranspose")
def conv(d: Draw, op: str) -> Job:
    dtype = d.dtype(["float32", "float16"])
    x, shape, attributes = convolution(d, d.pick(1, 2, 2, 2, 3), dtype, op == "ConvTranspose")
    return node(op, x, Fixed(d.normal(shape, dtype, 0.1)), **attributes)


@operators("ConvInteger QLinearConv")
def integer_conv(d: Draw, op: str) -> Job:
    x, shape, attributes = convolution(d, d.pick(1, 2, 2), "uint8")
    filters, zero = Fixed(d.uniform(shape, -60, 60, "int8")), Fixed(np.uint8(100))
    if op == "ConvInteger":
        return node(op, x, filters, zero, **attributes)
    scale, wide = Fixed(np.float32(0.02)), Fixed(np.float32(0.02 * math.prod(shape[1:]) ** 0.5))
    return replace(node(op, x, scale, zero, filters, scale, Fixed(np.int8(0)), wide, zero, **attributes), slack=1)


@operators("DeformConv")
def deformable(d: Draw, op: str) -> Job:
    batch, channels, *spatial = shape = d.images(share=1 / 8)
    filters = Fixed(d.normal((d.between(4, 32), channels, 3, 3)))
    return node(op, d.normal(shape), filters, d.normal((batch, 18, *spatial)), pads=[1] * 4)


@operators("CausalConvWithState")
def causal_conv(d: Draw, op: str) -> Job:
    x = d.normal(d.images(1))
    return node(op, x, Fixed(d.normal((x.shape[1], 1, 4))), outputs=2, activation=d.pick("silu", "none"))


def pool_window(d: Draw, axes: int) -> dict[str, Any]:
    size, stride, padding = d.pick((2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 1, 2))
    return {"kernel_shape": [size] * axes, "strides": [stride] * axes, "pads": [padding] * 2 * axes}


@operators("MaxPool AveragePool LpPool")
def pool(d: Draw, op: str) -> Job:
    axes, outputs = d.pick(1, 2, 2, 2, 3), d.pick(1, 1, 2) if op == "MaxPool" else 1
    x = d.normal(d.images(axes, 1 / 2), d.dtype(["float32", "float16", "uint8"]))
    return node(op, x, outputs=outputs, **pool_window(d, axes))


@operators("MaxUnpool")
def unpool(d: Draw, op: str) -> Job:
    x = d.normal(d.images(share=1 / 4))
    rows, columns = np.indices((x.size // x.shape[3], x.shape[3])) * 2
    rows, columns = (it + d.indices(it.shape, 2) for it in (rows, columns))
    return node(op, x, (rows * 2 * x.shape[3] + columns).reshape(x.shape), kernel_shape=[2, 2], strides=[2, 2])


@operators("Col2Im")
def fold(d: Draw, op: str) -> Job:
    batch, channels, *spatial = d.images(share=1 / 9)
    return node(op, d.normal((batch, channels * 9, math.prod(spatial))), spatial, [3, 3], pads=[1] * 4)


@operators("Resize Upsample")
def resize(d: Draw, op: str) -> Job:
    mode, factor = d.pick("nearest", "linear", "cubic" if op == "Resize" else "linear"), d.pick(2, 2, 1.5, 4)
    factor = d.pick(factor, factor, 0.5 if op == "Resize" else factor)
    x = d.uniform(d.images(share=min(1, 1 / factor**2)), 0, 200, d.dtype(["float32", "float16", "uint8"]))
    scales = Fixed(np.array([1, 1, factor, factor], np.float32))
    job = node(op, x, None, scales, mode=mode) if op == "Resize" else node(op, x, scales, mode=mode, opset=9)
    return replace(job, description=f"{job.description} by {factor}", slack=1)


@operators("GridSample")
def grid_sample(d: Draw, op: str) -> Job:
    x = d.normal(d.images(share=1 / 2))
    grid = d.uniform((x.shape[0], *x.shape[2:], 2), -1.1, 1.1)
    return node(op, x, grid, mode=d.pick("linear", "linear", "cubic"), padding_mode=d.pick("zeros", "border"))


@operators("AffineGrid")
def affine_grid(d: Draw, op: str) -> Job:
    # With aligned corners, an axis of one pixel has no agreed place.
    batch, height, width = (length + 1 for length in d.shape(3, 1 / 2))
    return node(op, d.normal((batch, 2, 3)), [batch, 1, height, width], align_corners=d.pick(0, 1))


@operators("RoiAlign MaxRoiPool")
def regions(d: Draw, op: str) -> Job:
    x = d.normal(d.images(share=1 / 2))
    count = min(max(4, x.size // x.shape[1] // 49), 1000)
    boxes, images = d.boxes(count, min(x.shape[2:])), d.indices((count,), x.shape[0])
    if op == "MaxRoiPool":
        return node(op, x, np.column_stack([images, boxes]).astype(np.float32), pooled_shape=[7, 7])
    return node(op, x, boxes, images, output_height=7, output_width=7, sampling_ratio=d.pick(0, 2))


@operators("NonMaxSuppression")
def suppression(d: Draw, op: str) -> Job:
    classes, count = sorted(d.shape(2, 1 / 8))
    scores = d.data.permutation(classes * count).reshape(1, classes, count).astype(np.float32) / (classes * count)
    thresholds = Fixed(np.array([0.5], np.float32)), Fixed(np.array([d.pick(0.5, 0.9, 0.99)], np.float32))
    return node(op, d.boxes(count, 640)[None], scores, [d.pick(20, 200)], *thresholds)


@operators("DFT")
def fourier(d: Draw, op: str) -> Job:
    batch, length = sorted(d.shape(2, 1 / 8))
    length, parts = d.pick(length, 1 << length.bit_length()), d.pick(1, 2)
    x, onesided = d.normal((batch, length, parts)), d.pick(0, 1) if parts == 1 else 0
    bins = np.fft.fft(x @ np.array([1, 1j])[:parts])[:, : length // 2 + 1 if onesided else length]
    return replace(node(op, x, onesided=onesided), expected=[np.stack([bins.real, bins.imag], 2).astype(x.dtype)])


@operators("STFT")
def short_time_fourier(d: Draw, op: str) -> Job:
    frame = d.pick(256, 400, 512)
    signal = d.normal((d.pick(1, 2), frame + d.shape(1, 1 / 16)[0], 1))
    return node(op, signal, frame // 4, Fixed(np.hanning(frame).astype(np.float32)))
