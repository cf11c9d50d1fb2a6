"""Functions of each element, casts, quantisation, and tensors made from nothing."""

from dataclasses import replace

import numpy as np
from onnx import numpy_helper

from ..draw import ANY, FLOATS, INTEGERS, NUMBERS, Draw
from ..job import Job
from .model import Fixed, graph, node, operators, tensor_type

DOMAINS = {"Acos Asin Atanh": (-0.99, 0.99), "Acosh": (1, 9), "Log Log1p Sqrt Reciprocal": (0.1, 9), "Tan": (-1.5, 1.5)}


@operators(
    """Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid HardSwish IsInf IsNaN
    LeakyRelu Log Log1p Mish Reciprocal Relu Round Selu Shrink Sigmoid Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu"""
)
def of_floats(d: Draw, op: str) -> Job:
    low, high = next((domain for names, domain in DOMAINS.items() if op in names.split()), (-5, 5))
    return node(op, d.uniform(d.shape(), low, high, d.dtype()))


@operators("Abs Neg Sign Identity Shape Size Dropout")
def of_numbers(d: Draw, op: str) -> Job:
    return node(op, d.normal(d.shape(), d.dtype(NUMBERS)))


@operators("Not BitwiseNot")
def of_bits(d: Draw, op: str) -> Job:
    return node(op, d.normal(d.shape(), "bool" if op == "Not" else d.dtype(INTEGERS)))


def pair(d: Draw, dtype: str) -> list[np.ndarray]:
    shape = d.shape()
    return [d.normal(shape, dtype), d.normal(d.partner(shape), dtype)]


@operators("Add Sub Mul Max Min Equal Greater GreaterOrEqual Less LessOrEqual")
def of_two_numbers(d: Draw, op: str) -> Job:
    return node(op, *pair(d, d.dtype(NUMBERS))[:: d.pick(1, 1, -1)])


@operators("And Or Xor BitwiseAnd BitwiseOr BitwiseXor")
def of_two_bits(d: Draw, op: str) -> Job:
    return node(op, *pair(d, d.dtype(INTEGERS) if op.startswith("Bitwise") else "bool"))


@operators("Div Mod")
def quotient(d: Draw, op: str) -> Job:
    x, y = pair(d, dtype := d.dtype(NUMBERS))
    return node(op, x, d.uniform(y.shape, 1, 9, dtype), **({"fmod": int(dtype in FLOATS)} if op == "Mod" else {}))


@operators("Pow")
def power(d: Draw, op: str) -> Job:
    x, y = pair(d, dtype := d.dtype())
    return node(op, np.abs(x) + np.array(0.5, dtype), d.pick(y, y, Fixed(np.array(d.pick(2, 3, 1.5, -0.75), dtype))))


@operators("BitShift")
def shift(d: Draw, op: str) -> Job:
    x, y = pair(d, dtype := d.dtype(["uint32", "uint64", "uint8"]))
    return node(op, x, d.uniform(y.shape, 0, 8, dtype), direction=d.pick("LEFT", "RIGHT"))


@operators("PRelu")
def prelu(d: Draw, op: str) -> Job:
    return node(op, *pair(d, d.dtype()))


@operators("Sum Mean GeGLU SwiGLU")
def of_one_shape(d: Draw, op: str) -> Job:
    shape, dtype = d.shape(), d.dtype()
    return node(op, *(d.normal(shape, dtype) for _ in range(2 if op.endswith("GLU") else d.between(2, 4))))


@operators("Where")
def where(d: Draw, op: str) -> Job:
    x, y = pair(d, d.dtype(ANY))
    return node(op, d.normal(d.pick(x.shape, d.partner(x.shape)), "bool"), x, y)


@operators("Clip")
def clip(d: Draw, op: str) -> Job:
    dtype = d.dtype(NUMBERS)
    return node(op, d.normal(d.shape(), dtype), Fixed(np.array(-1, dtype)), Fixed(np.array(1, dtype)))


@operators("Cast CastLike")
def cast(d: Draw, op: str) -> Job:
    source = d.dtype([*ANY, "bool"])
    x, to = d.uniform(d.shape(), 0, 100, source), d.pick(*(it for it in [*ANY, "float32", "bool"] if it != source))
    return node(op, x, to=tensor_type(to)) if op == "Cast" else node(op, x, Fixed(np.zeros(1, to)))


@operators("BitCast")
def bit_cast(d: Draw, op: str) -> Job:
    x = d.normal(d.shape(), d.dtype())
    return node(op, x, to=tensor_type(f"i{x.itemsize}"))


@operators("QuantizeLinear DequantizeLinear")
def quantize(d: Draw, op: str) -> Job:
    shape, codes = d.shape(), d.pick("uint8", "int8")
    axis = d.axis(len(shape))
    parts = d.pick((), (shape[axis],))
    x = d.normal(shape, "float32" if op == "QuantizeLinear" else codes)
    scale, zero = Fixed(d.uniform(parts, 0.02, 0.05)), Fixed(d.uniform(parts, 0, 50, codes))
    return replace(node(op, x, scale, zero, axis=axis), slack=1)


@operators("DynamicQuantizeLinear")
def quantize_dynamically(d: Draw, op: str) -> Job:
    return replace(node(op, d.normal(d.shape()), outputs=3), slack=1)


@operators("Pack")
def pack(d: Draw, op: str) -> Job:
    bits = d.pick(2, 4)
    return node(op, d.uniform(d.shape(), 0, 1 << bits, "uint8"), bits=bits)


@operators("Unpack")
def unpack(d: Draw, op: str) -> Job:
    x, bits = d.normal(d.shape(share=0.5), "uint8"), d.pick(2, 4)
    return node(op, x, x.shape[-1] * 8 // bits, bits=bits)


@operators("DequantizePacked")
def dequantize_packed(d: Draw, op: str) -> Job:
    # A block of this format is a half, which is its scale, and 32 bytes.
    blocks = d.length(d.elements / 32)
    parts = [d.normal((blocks, 1), "float16").view(np.uint8), d.normal((blocks, 32), "uint8")]
    return node(op, np.concatenate(parts, 1).ravel(), format="gguf:q8_0", shape=[blocks, 32])


@operators("Constant")
def constant(d: Draw, op: str) -> Job:
    return node(op, value=numpy_helper.from_array(d.normal(d.shape(), d.dtype(ANY))))


@operators("ConstantOfShape")
def constant_of_shape(d: Draw, op: str) -> Job:
    return node(op, np.array(d.shape()), value=numpy_helper.from_array(d.normal((1,), d.dtype(ANY))))


@operators("EyeLike")
def eye(d: Draw, op: str) -> Job:
    return node(op, d.normal(d.shape(2), d.dtype(NUMBERS)), k=d.between(-1, 1))


@operators("Range")
def arange(d: Draw, op: str) -> Job:
    dtype = d.dtype(["int64", "float32", "int32", "float64"])
    return node(op, *(np.array(number, dtype) for number in (0, d.shape(1)[0], 1)))


@operators("OneHot")
def one_hot(d: Draw, op: str) -> Job:
    shape = d.shape()
    depth = shape[axis := d.axis(len(shape))]
    return node(
        op, d.indices(shape[:axis] + shape[axis + 1 :], depth), depth, Fixed(np.array([0, 1], np.float32)), axis=axis
    )


@operators("RandomNormal RandomUniform")
def random(d: Draw, op: str) -> Job:
    return replace(node(op, shape=d.shape(), dtype=tensor_type(d.dtype())), is_random=True)


@operators("RandomNormalLike RandomUniformLike Bernoulli")
def random_like(d: Draw, op: str) -> Job:
    return replace(node(op, d.uniform(d.shape(), 0, 1, d.dtype())), is_random=True)


@operators("Multinomial")
def multinomial(d: Draw, op: str) -> Job:
    rows, classes = d.shape(2)
    return replace(node(op, d.normal((rows, classes)), sample_size=max(d.pick(1, 8), 64 // rows)), is_random=True)


@operators("BlackmanWindow HammingWindow HannWindow")
def window(d: Draw, op: str) -> Job:
    return node(op, np.array(d.shape(1, 1 / 64)[0]), periodic=d.pick(0, 1))


@operators("MelWeightMatrix")
def mel_weights(d: Draw, op: str) -> Job:
    bins, length = d.pick(40, 80), 2 * max(128, d.shape(1, 1 / 400)[0])
    settings = {"rate": 16000, "low": Fixed(np.float32(0)), "high": Fixed(np.float32(7600))}
    return graph(f"y = {op}(bins, length, rate, low, high)", bins=np.array(bins), length=np.array(length), **settings)
