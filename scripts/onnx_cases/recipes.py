"""Ways to add to a graph: single ops with random attributes, and the runs of ops that a runtime may fuse."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from .case import Case
from .graph import Graph, Unfit, Value

Recipe = Callable[[Graph, Value], Value]
RECIPES: list[Recipe] = []
TYPES: list[Any] = [np.float32] * 10 + [np.float64, np.float16, np.int32, np.int64, np.bool_]
SMOOTH = "Relu Tanh Sigmoid Neg Abs LeakyRelu HardSigmoid HardSwish Softsign Elu Gelu Erf Sin Identity".split()


def generate(seed: int, is_smooth: bool) -> Case:
    g = Graph(seed, is_smooth)
    wanted = g.random.randint(4, 25)
    while len(g.nodes) < wanted:
        before = g.nodes[:], g.results[:], g.inputs[:], g.initializers[:]
        try:
            if not g.results or g.chance(0.1):
                x = g.fresh(g.lengths(g.random.choice([0, 1, 2, 2, 3, 3, 4, 4, 4, 5])), g.random.choice(TYPES))
            else:
                x = g.results[-1] if g.chance(0.7) else g.random.choice(g.results)
            g.random.choice(RECIPES)(g, x)
        except Unfit:
            g.nodes, g.results, g.inputs, g.initializers = before
    return g.finish(f"graph_{seed}")


def recipe(weight: int = 1, ranks: range = range(7)) -> Callable[[Recipe], Recipe]:
    def register(function: Recipe) -> Recipe:
        def checked(g: Graph, x: Value) -> Value:
            if x.rank not in ranks:
                raise Unfit
            return function(g, x)

        RECIPES.extend([checked] * weight)
        return checked

    return register


def pick(g: Graph, words: str) -> str:
    return g.random.choice(words.split())


def axis_of(g: Graph, x: Value) -> int:
    return g.random.randrange(-x.rank, x.rank)


def axes_of(g: Graph, x: Value) -> list[int]:
    return [axis - g.random.choice([0, x.rank]) for axis in g.random.sample(range(x.rank), g.random.randint(1, x.rank))]


def like(g: Graph, x: Value, shape: list[int], dtype: Any = None) -> Value:
    """A tensor of this shape: an earlier result if there is one, or a new one, which may be a view."""
    dtype = dtype or x.array.dtype
    earlier = [it for it in g.results if it.shape == shape and it.array.dtype == dtype]
    if earlier and g.chance(0.6):
        return g.random.choice(earlier)
    if shape and g.chance(0.25):
        order = g.random.sample(range(len(shape)), len(shape))
        return g.op("Transpose", g.fresh([shape[order.index(at)] for at in range(len(shape))], dtype), perm=order)
    if g.chance(0.1):
        return g.op("Expand", g.fresh(narrowed(g, shape), dtype), g.integers(shape))
    return g.fresh(shape, dtype)


def narrowed(g: Graph, shape: list[int]) -> list[int]:
    """A shape that broadcasts to this one."""
    if g.chance(0.4):
        return shape
    return [1 if g.chance(0.3) else length for length in shape[g.random.randint(0, len(shape)) :]]


def partner(g: Graph, x: Value, dtype: Any = None) -> Value:
    shape = narrowed(g, x.shape) if g.chance(0.9) else [g.random.choice([1, 2]), *x.shape]
    if g.chance(0.2):
        return g.given(np.full(shape, g.random.choice([0, 1, -1, 2])).astype(dtype or x.array.dtype), as_input=0)
    return like(g, x, shape, dtype)


@recipe(4)
def unary(g: Graph, x: Value) -> Value:
    return g.op(g.random.choice(SMOOTH) if g.chance(0.6) else pick(g, "Exp Log Sqrt Floor Round Sign Not IsNaN"), x)


@recipe(8)
def binary(g: Graph, x: Value) -> Value:
    kinds = "Add Add Sub Mul Mul Min Max Equal Less Greater" + " Div" * (x.array.dtype.kind == "f")
    return g.op(pick(g, "And Or Xor" if x.array.dtype == bool else kinds), *g.random.sample([x, partner(g, x)], 2))


@recipe(3)
def choice(g: Graph, x: Value) -> Value:
    if x.array.dtype == bool:
        return g.op("Where", x, partner(g, x, np.float32), partner(g, x, np.float32))
    if g.chance(0.3):
        return g.op("Clip", x, g.random.choice([None, -1, 0]), g.random.choice([None, 1, 6]))
    return g.op("Where", partner(g, x, np.bool_), *g.random.sample([x, partner(g, x)], 2))


@recipe(2)
def cast(g: Graph, x: Value) -> Value:
    return g.op("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(g.random.choice(TYPES[8:]))))


@recipe(4, range(1, 7))
def transpose(g: Graph, x: Value) -> Value:
    return g.op("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))


@recipe(4, range(1, 7))
def reshape(g: Graph, x: Value) -> Value:
    at, shape = g.random.randrange(x.rank), x.shape
    factor = g.random.choice([factor for factor in range(1, 9) if shape[at] % factor == 0])
    match pick(g, "split merge computed Flatten Unsqueeze Squeeze"):
        case "split":
            parts = [*shape[:at], factor, shape[at] // factor, *shape[at + 1 :]]
            return g.op("Reshape", x, g.integers(parts), allowzero=1)
        case "merge":
            return g.op("Reshape", x, g.integers([0] * at + [-1] + shape[at + 2 :]))
        case "computed":
            last = g.op("Gather", g.op("Shape", x), g.integers([-1]))
            return g.op("Reshape", x, g.op("Concat", *g.random.sample([last, g.integers([-1])], 2), axis=0))
        case "Flatten":
            return g.op("Flatten", x, axis=at)
        case kind:
            return g.op(kind, x, g.integers([axis_of(g, x)]))


@recipe(4, range(1, 7))
def part(g: Graph, x: Value) -> Value:
    if g.chance(0.25):
        axis = axis_of(g, x)
        first = g.random.randint(0, x.shape[axis])
        return g.ops("Split", 2, x, g.integers([first, x.shape[axis] - first]), axis=axis)[0]
    axes = axes_of(g, x)
    steps = g.random.choices([1, 1, 1, 2, -1, -3], k=len(axes))
    starts = [g.random.choice([0, 0, 1, -1] if step > 0 else [-1, 2, 99]) for step in steps]
    ends = [g.random.choice([2**62, 2**62, -1, 3] if step > 0 else [-(2**62), -(2**62), 0]) for step in steps]
    return g.op("Slice", x, *map(g.integers, [starts, ends, axes, steps]))


@recipe(4, range(1, 7))
def grow(g: Graph, x: Value) -> Value:
    match pick(g, "Concat Concat Expand Tile Pad Pad"):
        case "Concat":
            axis, shape = axis_of(g, x), x.shape
            shape[axis] = g.random.choice([0, 1, 2, shape[axis]])
            return g.op("Concat", *g.random.sample([x, x, like(g, x, shape)], g.random.randint(1, 3)), axis=axis)
        case "Expand":
            return g.op("Expand", x, g.integers([g.random.choice([1, 2]), *[3 if n == 1 else 1 for n in x.shape]]))
        case "Tile":
            return g.op("Tile", x, g.integers(g.random.choices([1, 1, 2], k=x.rank)))
        case _:
            pads = [g.random.choice([0, 0, 1, 2]) % max(length, 1) for length in x.shape * 2]
            mode = pick(g, "constant constant edge reflect wrap")
            return g.op("Pad", x, g.integers(pads), g.fresh([], x.array.dtype) if g.chance(0.5) else None, mode=mode)


@recipe(3, range(1, 7))
def index(g: Graph, x: Value) -> Value:
    axis, shape, kind = axis_of(g, x), x.shape, pick(g, "Gather Gather GatherElements ScatterElements Trilu")
    if kind == "Trilu":
        return g.op(kind, x, g.integers(g.random.randint(-1, 1)), upper=g.random.randint(0, 1))
    length, shape[axis] = shape[axis], g.random.randint(1, 3)
    if x.array.size == 0:
        raise Unfit
    indices = g.given(
        g.numbers.integers(-length, length, g.lengths(g.random.randint(0, 2)) if kind == "Gather" else shape)
    )
    if kind == "ScatterElements":
        return g.op(kind, x, indices, like(g, x, shape), axis=axis, reduction=pick(g, "add max min"))
    return g.op(kind, x, indices, axis=axis)


@recipe(5, range(1, 7))
def reduce(g: Graph, x: Value) -> Value:
    kinds = "Sum Sum Max Min" + " Mean Mean L2 SumSquare LogSumExp" * (x.array.dtype.kind == "f")
    return g.op("Reduce" + pick(g, kinds), x, g.integers(axes_of(g, x)), keepdims=g.random.randint(0, 1))


@recipe(3, range(1, 7))
def along_axis(g: Graph, x: Value) -> Value:
    axis = axis_of(g, x)
    match pick(g, "Softmax Softmax LogSoftmax ArgMax ArgMin CumSum TopK"):
        case "CumSum":
            return g.op("CumSum", x, g.integers(axis), reverse=g.random.randint(0, 1))
        case "TopK":
            return g.ops("TopK", 2, x, g.integers([min(x.shape[axis], 2)]), axis=axis)[0]
        case kind:
            return g.op(kind, x, axis=axis)


def with_epilogue(g: Graph, y: Value) -> Value:
    for _ in range(g.random.randint(0, 3)):
        y = g.op(g.random.choice(SMOOTH), y) if g.chance(0.4) else g.op(pick(g, "Add Add Mul Sub"), y, partner(g, y))
    return y


@recipe(6, range(1, 6))
def product(g: Graph, x: Value) -> Value:
    [width], batch = g.lengths(1), narrowed(g, x.shape[:-2]) if g.chance(0.4) else []
    if x.rank == 2 and x.array.dtype.kind == "f" and g.chance(0.5):
        a, b = g.random.choices([0, 1], k=2)
        weights = like(g, x, [x.shape[1 - a], width][:: -1 if b else 1])
        bias, scale = like(g, x, narrowed(g, [x.shape[a], width])), g.random.choice([1.0, 1.0, 0.5])
        return with_epilogue(g, g.op("Gemm", x, weights, bias, transA=a, transB=b, alpha=scale, beta=1 / scale))
    if x.rank > 1 and g.chance(0.3):
        return with_epilogue(g, g.op("MatMul", like(g, x, [*batch, width, x.shape[-2]]), x))
    return with_epilogue(
        g, g.op("MatMul", x, like(g, x, [*batch, x.shape[-1], width] if g.chance(0.9) else x.shape[-1:]))
    )


def window(g: Graph, x: Value) -> dict[str, list[int]]:
    if x.array.size == 0:
        raise Unfit
    size, stride = g.random.choice([1, 2, 3, 3]), g.random.choice([1, 1, 2])
    sizes = [min(length, size) for length in x.shape[2:]]
    pads = [size // 2 for size in sizes * 2] if g.chance(0.5) else [g.random.randrange(size) for size in sizes * 2]
    return {"kernel_shape": sizes, "strides": [stride] * len(sizes), "pads": pads}


@recipe(6, range(3, 6))
def convolution(g: Graph, x: Value) -> Value:
    geometry, channels = window(g, x), x.shape[1]
    group = g.random.choice([1, 1, 1, channels])
    filters = group * g.random.choice([1, 2, 3, 16] if group == 1 else [1, 1, 2])
    bias = g.fresh([filters], x.array.dtype) if g.chance(0.5) else None
    if group == 1 and g.chance(0.15):
        y = g.op("ConvTranspose", x, like(g, x, [channels, filters, *geometry["kernel_shape"]]), bias, **geometry)
    else:
        weights = like(g, x, [filters, channels // group, *geometry["kernel_shape"]])
        y = g.op("Conv", x, weights, bias, group=group, **geometry)
    if g.chance(0.4):
        variance = g.given(g.numbers.uniform(0.5, 4, filters).astype(x.array.dtype), as_input=0.1)
        y = g.op("BatchNormalization", y, *[g.fresh([filters], x.array.dtype) for _ in range(3)], variance)
    return with_epilogue(g, y)


@recipe(3, range(3, 6))
def pool(g: Graph, x: Value) -> Value:
    match pick(g, "MaxPool MaxPool AveragePool GlobalAveragePool Resize"):
        case "GlobalAveragePool":
            return g.op("GlobalAveragePool", x)
        case "Resize" if x.array.dtype == np.float32:
            scales = np.array([1, 1, *g.random.choices([0.5, 2], k=x.rank - 2)], np.float32)
            return g.op("Resize", x, None, g.given(scales), mode=pick(g, "nearest linear"))
        case kind:
            return g.op(kind, x, **window(g, x))


@recipe(3, range(1, 7))
def normalization(g: Graph, x: Value) -> Value:
    """As one op, or spelled out as exporters do, though not always with the axis and the power that make it that op."""
    if x.array.dtype != np.float32:
        raise Unfit
    weight = like(g, x, x.shape[-1:])
    if g.chance(0.3):
        return g.op(pick(g, "LayerNormalization RMSNormalization"), x, weight)
    axes = g.integers([-1] if g.chance(0.7) else axes_of(g, x))
    centred = g.op("Sub", x, g.op("ReduceMean", x, axes)) if g.chance(0.7) else x
    variance = g.op("ReduceMean", g.op("Pow", centred, g.random.choice([2, 2, 2, 4])), axes)
    deviation = g.op("Sqrt", g.op("Add", variance, g.random.choice([1e-5, 0.5])))
    return with_epilogue(g, g.op("Mul", g.op("Div", centred, deviation), weight))


@recipe(2)
def gate(g: Graph, x: Value) -> Value:
    if g.chance(0.3):
        return g.op("Mul", x, g.op("Sigmoid", x))
    erf = g.op("Erf", g.op("Div", x, g.random.choice([2**0.5, 2**0.5, 2])))
    return g.op("Mul", g.op("Mul", x, g.op("Add", erf, 1)), 0.5)


@recipe(3, range(2, 5))
def attention(g: Graph, x: Value) -> Value:
    if x.array.dtype != np.float32:
        raise Unfit
    [keys, width], batch = g.lengths(2), x.shape[:-2] if g.chance(0.7) else narrowed(g, x.shape[:-2])
    scores = g.op("MatMul", x, like(g, x, [*batch, x.shape[-1], keys]))
    causal = np.tril(np.ones(scores.shape[-2:], bool), g.random.randint(0, 1))
    for step in g.random.sample(["Mul", "Div", "Add", "Where"], g.random.randint(0, 3)):
        if step == "Where":
            mask = g.given(causal, as_input=0.2) if g.chance(0.5) else partner(g, scores, np.bool_)
            scores = g.op(step, mask, scores, g.random.choice([-30, -1e4]))
        else:
            scores = g.op(step, scores, partner(g, scores) if step == "Add" else g.random.choice([0.25, 4, -2]))
    weights = g.op("Softmax", scores, axis=-1 if g.chance(0.9) else -2)
    return g.op("MatMul", weights, like(g, x, [*batch, keys, width]))


@recipe(2)
def branch(g: Graph, x: Value) -> Value:
    first = len(g.nodes)
    one, other = [g.subgraph(first, [], [g.op("Identity", with_epilogue(g, x))]) for _ in range(2)]
    return g.op("If", g.fresh([], np.bool_), then_branch=one, else_branch=other)


@recipe(2, range(1, 5))
def loop(g: Graph, x: Value) -> Value:
    """Two states that change places in each round, so that neither may be overwritten early."""
    other, first = like(g, x, x.shape), len(g.nodes)
    inputs = [g.named(array) for array in [np.array(0), np.array(True), x.array, other.array]]
    g.results += inputs
    number, _, a, b = inputs
    mixed = with_epilogue(g, g.op(pick(g, "Add Sub Max"), a, b))
    if mixed.shape != x.shape:
        raise Unfit
    goes_on = g.op("Less", number, g.random.choice([1, 9]))
    body = g.subgraph(first, inputs, [goes_on, g.op("Identity", b), mixed])
    return g.ops("Loop", 2, g.integers(g.random.randint(0, 4)), g.given(np.array(True)), x, other, body=body)[1]
