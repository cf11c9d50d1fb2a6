"""How to call each op of plain tensor maths. A call need not be valid: those that aren't are dropped."""

from collections.abc import Callable

import numpy as np
import onnx

from .draw import TYPES, Call, Callers, Draw, call, element_type

Caller = Callable[[Draw], Call]
CALLERS = Callers[Caller]()
calls = CALLERS.register


@calls("Abs Neg Sign Floor Ceil Round Reciprocal Sqrt Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh")
@calls("Asinh Acosh Atanh Erf Not BitwiseNot IsNaN IsInf Relu LeakyRelu ThresholdedRelu Elu Celu Selu Sigmoid Shrink")
@calls("HardSigmoid HardSwish Softplus Softsign Mish Swish Gelu Identity Size NonZero")
def unary(d: Draw) -> Call:
    reals = {name: d.real() for name in ("alpha", "beta", "gamma", "bias", "lambd")}
    flags = {name: d.flag() for name in ("detect_negative", "detect_positive")}
    return call(d.extreme(d.shape()), approximate=d.word("tanh"), **reals, **flags)


@calls("Add Sub Mul And Or Xor Equal Less Greater LessOrEqual GreaterOrEqual BitwiseAnd BitwiseOr BitwiseXor BitShift")
def binary(d: Draw) -> Call:
    shape = d.shape()
    a, b = d.extreme(d.narrowed(shape) if d.opset >= 7 else shape), d.extreme(d.narrowed(shape))
    return call(a, b, broadcast=1, direction=d.word("LEFT RIGHT"))


@calls("Div Mod")
def quotient(d: Draw) -> Call:
    shape = d.shape()
    divisor = d.extreme(d.narrowed(shape))
    return call(d.extreme(shape), np.where(divisor == 0, d.dtype.type(3), divisor), broadcast=1, fmod=d.flag())


@calls("Pow")
def power(d: Draw) -> Call:
    shape, dtype = d.shape(), d.type_of(1) if d.opset >= 12 else d.dtype
    base = d.tensor(shape) if d.dtype.kind == "f" else d.positive(shape)
    return call(base, (d.tensor if d.dtype.kind == "f" else d.positive)(d.narrowed(shape), dtype), broadcast=1)


@calls("Sum Max Min Mean")
def variadic(d: Draw) -> Call:
    shape = d.shape()
    return call(*[d.extreme(d.narrowed(shape) if d.opset >= 8 else shape) for _ in range(d.between(1, 3))])


@calls("PRelu SwiGLU GeGLU")
def gated(d: Draw) -> Call:
    x = d.tensor(d.shape())
    other = d.tensor(x.shape if d.op != "PRelu" else d.narrowed(x.shape) if d.opset >= 7 else [1])
    return call(x, other, alpha=d.real(), approximate=d.word("tanh"))


@calls("Where")
def where(d: Draw) -> Call:
    shape, dtype = d.shape(), d.type_of(1)
    return call(*[d.tensor(d.narrowed(shape), it) for it in (bool, dtype, dtype)])


@calls("Clip")
def clip(d: Draw) -> Call:
    return call(d.extreme(d.shape()), min=d.maybe(d.tensor([])), max=d.maybe(d.tensor([])))


@calls("Cast CastLike EyeLike")
def cast(d: Draw) -> Call:
    dtype = element_type(d.pick(*TYPES[13:]))
    x, code = d.tensor(d.shape(2, 2)), onnx.helper.np_dtype_to_tensor_dtype(dtype)
    x = abs(x) if x.dtype.kind == "f" and dtype.kind == "u" else x
    return call(x, to=code, dtype=d.maybe(code), target_type=d.tensor([1], dtype), k=d.between(-3, 3))


@calls("Range")
def steps(d: Draw) -> Call:
    return call(d.tensor([]), d.tensor([]), np.asarray(d.positive([]) * d.dtype.type(d.pick(1, -1))))


@calls("ReduceSum ReduceProd ReduceMax ReduceMin ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum")
@calls("ReduceLogSumExp MeanVarianceNormalization")
def reduction(d: Draw) -> Call:
    x = d.extreme(d.shape(0, 3))
    return call(x, axes=d.pick(None, *[d.axes(x.ndim, 0)] * 3), keepdims=d.flag(), noop_with_empty_axes=d.flag())


@calls("ArgMax ArgMin Softmax LogSoftmax Hardmax CumSum CumProd LogCumSumExp LpNormalization Flatten")
def along_axis(d: Draw) -> Call:
    x = d.tensor(d.shape(1))
    flags = {name: d.flag() for name in ("keepdims", "select_last_index", "exclusive", "reverse")}
    return call(x, axis=d.pick(None, *[d.axis(x.ndim)] * 3), p=d.pick(None, 1, 2), **flags)


@calls("TopK")
def top(d: Draw) -> Call:
    x = d.tensor(d.shape(1))
    axis = d.axis(x.ndim)
    k = d.between(0, x.shape[axis])
    return call(x, K=[k], k=k, axis=axis, largest=d.flag())


@calls("Unique Compress")
def selection(d: Draw) -> Call:
    x = d.tensor(d.shape(1, 3))
    axis = d.maybe(d.axis(x.ndim))
    condition = d.tensor([d.between(0, x.size if axis is None else x.shape[axis])], bool)
    return call(x, axis=axis, sorted=d.flag(), condition=condition)


@calls("MatMul")
def product(d: Draw) -> Call:
    batch, (rows, depth, columns) = d.shape(0, 2), d.shape(3, 3)
    a, b = [*d.narrowed(batch), rows, depth], [*d.narrowed(batch), depth, columns]
    return call(d.tensor(d.pick(a, a, [depth])), d.tensor(d.pick(b, b, [depth])))


@calls("Gemm")
def gemm(d: Draw) -> Call:
    (rows, depth, columns), turns = d.shape(3, 3), {"transA": d.flag(), "transB": d.flag()}
    lead = d.shape(0, 2) if d.opset >= 29 else []
    a, b = d.tensor([*lead, rows, depth]), d.tensor([depth, columns])
    a, b = a.swapaxes(-1, -2) if turns["transA"] else a, b.T if turns["transB"] else b
    c, scales = d.tensor(d.narrowed([rows, columns])), (None, 2.0, 0.0, -1.0)
    return call(a, b, d.pick(None, c, c), alpha=d.pick(*scales), beta=d.pick(*scales), broadcast=1, **turns)


@calls("GroupedMatMul")
def grouped_product(d: Draw) -> Call:
    (rows, depth, columns, choices), groups, is_turned = d.shape(4, 4), d.between(1, 3), d.flag()
    weights = d.tensor([groups, columns, depth] if is_turned else [groups, depth, columns])
    indices = d.indices([rows, choices], 0, groups, d.type_of(2))
    return call(d.tensor([rows, depth]), weights, indices, d.maybe(d.tensor([groups, columns])), transB=is_turned)


@calls("Einsum")
def einsum(d: Draw) -> Call:
    lengths, batch = dict(zip("abcD", d.shape(4, 4), strict=True)), d.shape(0, 2)
    terms = [d.random.choices("abcD", k=d.between(0, 3)) for _ in range(d.between(1, 3))]
    dots = d.pick("", "", "...")
    shapes = [[d.pick(1, it, it) for it in batch if dots] + [lengths[it] for it in term] for term in terms]
    letters = sorted({letter for term in terms for letter in term})
    result = d.pick("", *[f" -> {dots}" + "".join(d.random.sample(letters, d.between(0, len(letters))))] * 2)
    return call(*map(d.tensor, shapes), equation=", ".join(dots + "".join(term) for term in terms) + result)


@calls("Det")
def determinant(d: Draw) -> Call:
    return call(d.tensor(d.shape(0, 2) + [d.between(0, 4)] * 2))


@calls("Shape Transpose Trilu")
def axes(d: Draw) -> Call:
    x = d.tensor(d.shape(2 * (d.op == "Trilu")))
    start, end, k = (d.maybe(d.between(-6, 6)) for _ in range(3))
    return call(x, start=start, end=end, k=k, upper=d.flag(), perm=d.maybe(d.random.sample(range(x.ndim), x.ndim)))


@calls("Reshape")
def reshape(d: Draw) -> Call:
    x = d.tensor(d.shape())
    shape = d.random.sample([*x.shape, 1], x.ndim + 1)
    shape[d.between(0, x.ndim)] *= d.pick(1, 1, 0)
    return call(x, shape=d.pick(shape, [-1, *shape[1:]], [0, -1], []), allowzero=d.flag())


@calls("Squeeze Unsqueeze")
def ones(d: Draw) -> Call:
    shape = d.shape(1)
    chosen = d.axes(len(shape))
    kept = [axis not in chosen and axis - len(shape) not in chosen for axis in range(len(shape))]
    if d.op == "Squeeze":
        return call(d.tensor(np.where(kept, shape, 1)), axes=d.pick(None, chosen, chosen[1:]))
    return call(d.tensor(np.compress(kept, shape)), axes=chosen)


@calls("Expand Tile")
def repeat(d: Draw) -> Call:
    shape = d.shape()
    x = d.tensor(d.narrowed(shape))
    return call(x, shape=d.narrowed(shape), repeats=d.several(x.ndim, d.pick(0, 1, 1), 2))


@calls("DepthToSpace SpaceToDepth")
def blocks(d: Draw) -> Call:
    size = d.between(1, 3)
    factors = [1, size * size, 1, 1] if d.op == "DepthToSpace" else [1, 1, size, size]
    return call(d.tensor(np.multiply(d.shape(4, 4), factors)), blocksize=size, mode=d.word("DCR CRD"))


@calls("Concat Split")
def parts(d: Draw) -> Call:
    shape, lengths = d.shape(1, 3), d.shape(1, 3)
    axis = d.axis(len(shape))
    pieces = [d.tensor([*shape[: axis % len(shape)], it, *shape[axis % len(shape) + 1 :]]) for it in lengths]
    if d.op == "Concat":
        return call(*pieces, axis=axis)
    how = d.pick({"split": lengths}, {"num_outputs": len(lengths)})
    return call(np.concatenate(pieces, axis), axis=axis, outputs=len(lengths), **how)


@calls("Slice")
def window(d: Draw) -> Call:
    x = d.tensor(d.shape(1))
    chosen = d.axes(x.ndim)
    starts, ends = ([d.pick(-(2**63), 2**63 - 1, *range(-6, 7)) for _ in chosen] for _ in range(2))
    return call(x, starts=starts, ends=ends, axes=d.maybe(chosen), steps=[d.pick(1, 1, 2, -1, -3) for _ in chosen])


@calls("Pad CenterCropPad")
def pad(d: Draw) -> Call:
    x = d.tensor(d.shape(1, 3))
    chosen = d.maybe(d.axes(x.ndim)) if d.opset >= 18 else None
    count, value = len(chosen or x.shape), d.maybe(d.tensor([]))
    pads, mode = d.several(2 * count, d.pick(0, 0, -1), d.pick(1, 2, 6)), d.word("edge reflect wrap")
    shape = d.several(count, 1, 6)
    return call(x, pads=pads, paddings=pads, mode=mode, value=value, constant_value=value, axes=chosen, shape=shape)


@calls("Gather GatherElements Scatter ScatterElements")
def elements(d: Draw) -> Call:
    x = d.tensor(d.shape(1, 3))
    axis, shape = d.axis(x.ndim), [d.pick(it, it, d.between(0, it)) for it in x.shape]
    shape[axis], length = d.between(0, 4), x.shape[axis]
    indices = d.indices(d.shape(0, 2) if d.op == "Gather" else shape, -length * (d.opset >= 11), length, d.type_of(1))
    return call(x, indices, axis=axis, updates=d.tensor(shape), reduction=d.word("add mul max min mean"))


@calls("GatherND ScatterND")
def tuples(d: Draw) -> Call:
    x = d.tensor(d.shape(1))
    batch = d.between(0, x.ndim - 1) if d.op == "GatherND" and d.opset >= 12 else 0
    depth, lead = d.between(d.op == "GatherND", x.ndim - batch), [*x.shape[:batch], *d.shape(0, 2)]
    limits = np.array(x.shape[batch : batch + depth], int)
    indices, updates = d.indices([*lead, depth], -limits, limits, d.type_of(1)), d.tensor([*lead, *x.shape[depth:]])
    return call(x, indices, batch_dims=batch, updates=updates, reduction=d.word("add mul max min mean"))


@calls("OneHot")
def one_hot(d: Draw) -> Call:
    x = d.tensor(d.shape(0, 3))
    depth = d.positive(d.pick([], [1]), np.int64).astype(d.type_of(1))
    return call(x, depth, d.tensor([2], d.type_of(2)), axis=d.maybe(d.axis(x.ndim + 1)))


@calls("ReverseSequence")
def reverse(d: Draw) -> Call:
    x, time = d.tensor(d.shape(2)), d.between(0, 1)
    return call(x, d.indices([x.shape[1 - time]], 0, x.shape[time] + 1), time_axis=time, batch_axis=1 - time)


@calls("TensorScatter")
def cache(d: Draw) -> Call:
    x, mode = d.tensor(d.shape(2)), d.word("linear circular")
    axis, shape = d.between(1, x.ndim - 1), list(x.shape)
    shape[axis] = d.between(0, x.shape[axis])
    starts = d.indices(shape[:1], 0, 20 if mode == "circular" else x.shape[axis] - shape[axis] + 1)
    return call(x, d.tensor(shape), d.maybe(starts), axis=axis, mode=mode)


@calls("DFT")
def transform(d: Draw) -> Call:
    x = d.tensor([*d.shape(2, 3), d.between(1, 2)])
    axis, length = d.maybe(d.between(1, x.ndim - 2) - d.pick(0, x.ndim)), d.maybe(d.between(1, 12))
    return call(x, dft_length=length, axis=axis, inverse=d.flag(), onesided=d.flag())


@calls("STFT")
def frames(d: Draw) -> Call:
    length, x = d.between(1, 9), d.tensor([d.between(1, 2), d.between(9, 30), d.pick(1, 1, 2)])
    window = d.maybe(d.tensor([length]))
    return call(x, frame_step=d.between(1, 5), window=window, frame_length=d.maybe(length), onesided=d.flag())


@calls("HannWindow HammingWindow BlackmanWindow")
def taper(d: Draw) -> Call:
    return call(d.indices([], 2, 20, d.dtype), periodic=d.flag(), output_datatype=d.pick(None, 11), alpha=d.real())


@calls("MelWeightMatrix")
def mel(d: Draw) -> Call:
    counts = [np.asarray(it, d.dtype) for it in (d.between(1, 12), d.pick(16, 33, 64), 8000)]
    return call(*counts, np.asarray(d.pick(0, 50, 300), "f"), np.asarray(d.pick(2000, 3900, 4000), "f"))
