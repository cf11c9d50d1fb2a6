"""Views, joins, pads, gathers and scatters."""

import math
from typing import Any

import numpy as np

from ..draw import ANY, Draw, replaced
from ..job import Job
from .model import Fixed, node, operators


def tensor(d: Draw, rank: int | None = None, share: float = 1) -> tuple[np.ndarray, int]:
    """Any tensor, and one of its axes."""
    x = d.normal(d.shape(rank, share), d.dtype(ANY))
    return x, d.axis(x.ndim)


@operators("Reshape Flatten Squeeze Unsqueeze")
def reshape(d: Draw, op: str) -> Job:
    x, axis = tensor(d)
    if op == "Flatten":
        return node(op, x, axis=axis)
    if op == "Reshape":
        return node(op, x, [-1, x.shape[axis]])
    return node(op, np.expand_dims(x, axis) if op == "Squeeze" else x, [axis])


@operators("Transpose")
def transpose(d: Draw, op: str) -> Job:
    x, _ = tensor(d)
    order = d.order(x.ndim)
    return node(op, x, perm=order[::-1] if order == sorted(order) else order)


@operators("Expand")
def expand(d: Draw, op: str) -> Job:
    shape = d.shape()
    return node(op, d.normal(replaced(shape, d.axis(len(shape)), 1), d.dtype(ANY)), list(shape))


@operators("Tile")
def tile(d: Draw, op: str) -> Job:
    x, axis = tensor(d, share=1 / 4)
    return node(op, x, [d.between(2, 4) if index == axis else d.pick(1, 1, 2) for index in range(x.ndim)])


@operators("Concat")
def concat(d: Draw, op: str) -> Job:
    x, axis = tensor(d, share=1 / 3)
    others = [d.normal(replaced(x.shape, axis, d.between(1, x.shape[axis])), x.dtype.name) for _ in range(d.pick(1, 3))]
    return node(op, x, *others, axis=axis)


@operators("Split")
def split(d: Draw, op: str) -> Job:
    x, axis = tensor(d)
    sizes = [len(part) for part in np.array_split(range(x.shape[axis]), min(d.between(2, 4), x.shape[axis]))]
    return node(op, x, sizes, outputs=len(sizes), axis=axis)


@operators("Slice")
def take_slice(d: Draw, op: str) -> Job:
    x, axis = tensor(d)
    step, length = d.pick(1, 1, 2, -1), x.shape[axis]
    start, end = (length // 4, length) if step > 0 else (-1, -length - 1)
    return node(op, x, [start], [end], [axis], [step])


@operators("Pad")
def pad(d: Draw, op: str) -> Job:
    x, axis = tensor(d)
    axes = d.pick([axis], [x.ndim - 2, x.ndim - 1])
    widths = [min(d.between(1, 4), x.shape[index] - 1) * (index in axes) for index in [*range(x.ndim)] * 2]
    return node(op, x, widths, mode=d.pick("constant", "reflect", "edge", "wrap"))


@operators("CenterCropPad")
def crop(d: Draw, op: str) -> Job:
    x, _ = tensor(d)
    return node(op, x, [max(1, int(length * d.pick(0.7, 1, 1.2))) for length in x.shape])


@operators("Trilu")
def triangle(d: Draw, op: str) -> Job:
    return node(op, tensor(d)[0], upper=d.pick(0, 1))


@operators("DepthToSpace")
def depth_to_space(d: Draw, op: str) -> Job:
    block = d.pick(2, 2, 3, 4)
    batch, channels, *spatial = d.images(share=1 / block**2)
    x = d.normal((batch, channels * block**2, *spatial), d.dtype(ANY))
    return node(op, x, blocksize=block, mode=d.pick("DCR", "CRD"))


@operators("SpaceToDepth")
def space_to_depth(d: Draw, op: str) -> Job:
    block = d.pick(2, 2, 4)
    return node(op, d.normal(d.images(multiple=block), d.dtype()), blocksize=block)


@operators("ReverseSequence")
def reverse_sequence(d: Draw, op: str) -> Job:
    (x, _), time = tensor(d, 3), d.pick(0, 1)
    return node(op, x, d.indices((x.shape[1 - time],), x.shape[time]) + 1, time_axis=time, batch_axis=1 - time)


@operators("Gather")
def gather(d: Draw, op: str) -> Job:
    x, axis = tensor(d)
    return node(op, x, d.indices((d.between(1, x.shape[axis]),), x.shape[axis]), axis=axis)


@operators("GatherElements")
def gather_elements(d: Draw, op: str) -> Job:
    x, axis = tensor(d)
    return node(op, x, d.indices(replaced(x.shape, axis, d.between(1, x.shape[axis])), x.shape[axis]), axis=axis)


def coordinates(d: Draw, x: np.ndarray) -> np.ndarray:
    """Half of the places along some leading axes, none twice."""
    leading = x.shape[: d.between(1, x.ndim)]
    places = d.data.permutation(math.prod(leading))
    return np.stack(np.unravel_index(places[: (len(places) + 1) // 2], leading), -1)


@operators("GatherND")
def gather_nd(d: Draw, op: str) -> Job:
    x, _ = tensor(d)
    return node(op, x, coordinates(d, x))


@operators("ScatterND")
def scatter_nd(d: Draw, op: str) -> Job:
    indices = coordinates(d, x := tensor(d)[0])
    updates = d.normal((len(indices), *x.shape[indices.shape[1] :]), x.dtype.name)
    return node(op, x, indices, updates, reduction=d.pick("none", "none", "add", "max"))


@operators("Scatter ScatterElements")
def scatter_elements(d: Draw, op: str) -> Job:
    x, axis = tensor(d)
    indices = d.distinct(x.shape, axis, d.between(1, x.shape[axis]))
    settings: dict[str, Any] = {"opset": 10} if op == "Scatter" else {"reduction": d.pick("none", "add", "max")}
    return node(op, x, indices, d.normal(indices.shape, x.dtype.name), axis=axis, **settings)


@operators("TensorScatter")
def tensor_scatter(d: Draw, op: str) -> Job:
    cache, _ = tensor(d, 4)
    count = d.between(1, (cache.shape[2] + 1) // 2)
    starts = d.indices(cache.shape[:1], cache.shape[2] - count + 1)
    return node(op, cache, d.normal(replaced(cache.shape, 2, count), cache.dtype.name), starts)


@operators("Compress")
def compress(d: Draw, op: str) -> Job:
    x, axis = tensor(d)
    marks = d.normal((x.shape[axis],), "bool")
    marks[0] = True
    return node(op, x, marks, axis=axis)


@operators("NonZero")
def nonzero(d: Draw, op: str) -> Job:
    marks = d.uniform(d.shape(), 0, 1) < d.pick(0.01, 0.1, 0.5)
    return node(op, marks.astype(d.dtype(["bool", "float32", "int64"])))


@operators("Unique")
def unique(d: Draw, op: str) -> Job:
    shape = d.shape(1, 1 / 8)
    values = d.indices(shape, d.pick(100, shape[0])).astype(d.dtype(["int64", "float32"]))
    return node(op, values, outputs=d.pick(1, 4))


@operators("TfIdfVectorizer")
def ngrams(d: Draw, op: str) -> Job:
    words, pairs = 50, d.data.permutation(2500)[:200]
    pool = [*range(words), *np.stack(divmod(pairs, words), 1).ravel().tolist()]
    grams: dict[str, Any] = {
        "ngram_counts": [0, words],
        "ngram_indexes": range(words + len(pairs)),
        "pool_int64s": pool,
    }
    x = d.indices(d.shape(2, 1 / 16), words)
    return node(op, x, mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=0, **grams)


@operators("RotaryEmbedding")
def rotary(d: Draw, op: str) -> Job:
    heads, depth, dtype = d.pick(2, 8), d.pick(32, 64), d.dtype(["float32", "float16"])
    batch, length = d.shape(2, 1 / heads / depth)
    tables = [Fixed(d.uniform((length, depth // 2), -1, 1, dtype)) for _ in range(2)]
    x = d.normal((batch, heads, length, depth), dtype)
    return node(op, x, *tables, d.indices((batch, length), length), interleaved=d.pick(0, 1))
