"""Products, attention and recurrent layers."""

from dataclasses import replace

import numpy as np

from ..draw import Draw
from ..job import Job
from .model import Fixed, node, operators


def matrices(d: Draw) -> tuple[int, int, int]:
    """The rows, the depth and the columns of a product."""
    rows, depth, columns = d.shape(3, 2 if d.kind == "thin" else 16)
    return rows, depth, columns


@operators("MatMul")
def matmul(d: Draw, op: str) -> Job:
    (rows, depth, columns), dtype = matrices(d), d.dtype(["float32", "float16", "float64", "int32"])
    batch = d.pick((), (), (min(rows, d.between(2, 12)),))
    left = d.normal((*batch, rows // (batch or (1,))[0], depth), dtype)
    right = d.normal((*batch, depth, columns), dtype)
    return node(op, left, right if batch else d.pick(right, Fixed(right)))


@operators("Gemm")
def gemm(d: Draw, op: str) -> Job:
    (rows, depth, columns), dtype, flips = matrices(d), d.dtype(), (d.pick(0, 0, 1), d.pick(0, 1))
    left, right = (rows, depth)[:: 1 - 2 * flips[0]], (depth, columns)[:: 1 - 2 * flips[1]]
    weights = Fixed(d.normal(right, dtype)), Fixed(d.normal((columns,), dtype))
    return node(op, d.normal(left, dtype), *weights, transA=flips[0], transB=flips[1])


@operators("MatMulInteger QLinearMatMul")
def integer_matmul(d: Draw, op: str) -> Job:
    rows, depth, columns = matrices(d)
    left, right = d.normal((rows, depth), "uint8"), Fixed(d.uniform((depth, columns), -60, 60, "int8"))
    zero, scale, wide = Fixed(np.uint8(100)), Fixed(np.float32(0.02)), Fixed(np.float32(0.02 * depth**0.5))
    if op == "MatMulInteger":
        return node(op, left, right, zero)
    return replace(node(op, left, scale, zero, right, scale, Fixed(np.int8(0)), wide, zero), slack=1)


@operators("GroupedMatMul")
def grouped_matmul(d: Draw, op: str) -> Job:
    (rows, depth, columns), groups = d.shape(3), 8
    return node(op, d.normal((rows, depth)), Fixed(d.normal((groups, depth, columns))), d.indices((rows, 2), groups))


@operators("Einsum")
def einsum(d: Draw, op: str) -> Job:
    equation = d.pick("bij,bjk->bik", "bik,bjk->bij", "bij,bij->bi", "ij,kj->ki", "bij->jb", "bi,bj->bij")
    letters = sorted(set(equation) - set(",->"))
    lengths, dtype = dict(zip(letters, d.shape(len(letters), 2), strict=True)), d.dtype(["float32", "float64"])
    shapes = [tuple(lengths[letter] for letter in term) for term in equation.split("->")[0].split(",")]
    return node(op, *(d.normal(shape, dtype) for shape in shapes), equation=equation)


@operators("Det")
def determinant(d: Draw, op: str) -> Job:
    side = d.pick(2, 3, 4) if d.kind == "thin" else d.length(d.between(4, 32))
    x = d.normal((d.length(d.elements / 8 / side**2), side, side), d.dtype(), 0.1)
    return node(op, x + np.eye(side, dtype=x.dtype))


@operators("Attention")
def attention(d: Draw, op: str) -> Job:
    heads, depth, dtype = d.pick(2, 8), d.pick(32, 64), d.dtype(["float32", "float16"])
    batch, length = sorted(d.shape(2, 1 / 4 / heads / depth))
    queries = d.pick(1, length) if d.kind == "thin" else length
    operands = [d.normal((batch, heads, count, depth), dtype) for count in (queries, length, length)]
    return node(op, *operands, is_causal=d.pick(0, int(queries > 1)))


@operators("LinearAttention")
def linear_attention(d: Draw, op: str) -> Job:
    batch, length = sorted(d.shape(2, 1 / 1024))
    operands = [d.normal((batch, length, 128), deviation=0.1) for _ in range(3)]
    return node(op, *operands, outputs=2, q_num_heads=4, kv_num_heads=4, update_rule="linear")


@operators("RNN GRU LSTM")
def recurrent(d: Draw, op: str) -> Job:
    hidden = d.length(d.between(8, 32) if d.kind == "small" else d.between(48, 192))
    (batch, time), width = sorted(d.shape(2, 1 / 8 / hidden)), d.length(d.between(hidden // 2, hidden))
    direction, rows = d.pick("forward", "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * hidden
    count = 1 if direction == "forward" else 2
    shapes = [(count, rows, width), (count, rows, hidden), (count, 2 * rows)]
    weights = [Fixed(d.normal(shape, deviation=0.5 / hidden**0.5)) for shape in shapes]
    return node(op, d.normal((time, batch, width)), *weights, hidden_size=hidden, direction=direction)
