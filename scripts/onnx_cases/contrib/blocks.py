"""Products and look-ups whose weights are quantised in blocks."""

import ml_dtypes
import numpy as np

from .draw import Call, Draw, Fed, call, calls


@calls("MatMulNBits")
def matmul_n_bits(d: Draw) -> Call:
    bits, size, columns = d.pick(2, 4, 4, 8), d.pick(16, 32, 128), d.between(1, 20)
    depth = d.pick(size, 3 * size, 2 * size + 6)
    blocks, has_groups = -(-depth // size), bits == 4 and d.pick(False, False, True)
    packed = d.codes(np.uint8, columns, -(-blocks * bits // 8))
    floats = d.scales(columns, blocks, around=2**bits / 2) if bits < 8 else None
    # With `g_idx`, onnxruntime overlooks zero points that are packed.
    zeros, scales = (
        d.pick(None, floats if has_groups else packed, floats),
        d.scales(columns, blocks, around=0.3 / 2**bits),
    )
    if d.flag():
        zeros, scales = zeros if zeros is None else zeros.ravel(), scales.ravel()
    return call(
        d.floats(*d.pick([1], [7], [2, 3]), depth),
        d.codes(np.uint8, columns, blocks, size * bits // 8),
        scales,
        zeros,
        d.numbers.permutation(np.arange(depth, dtype=np.int32) // size) if has_groups else None,
        d.maybe(d.floats(columns)),
        K=depth,
        N=columns,
        bits=bits,
        block_size=size,
        accuracy_level=d.pick(None, 0, 1),
    )


@calls("GatherBlockQuantized")
def gather_block_quantized(d: Draw) -> Call:
    dtype = d.pick(np.uint8, np.uint8, ml_dtypes.uint4, ml_dtypes.int4, ml_dtypes.float8_e4m3fn)
    shape, bits = [*d.several(d.between(1, 2), 2, 5), d.pick(16, 40, 64)], d.pick(2, 4, 8) if dtype == np.uint8 else 4
    gathered, quantised = (0, -1) if dtype == np.uint8 else (d.between(-1, 1), d.between(-1, 1))
    grid = list(shape)
    grid[quantised] = -(-shape[quantised] // 16)
    if dtype == np.uint8:
        codes, zeros = (d.codes(dtype, *it[:-1], -(-it[-1] * bits // 8)) for it in (shape, grid))
    else:
        codes, zeros = (d.integers(0, 16, *it, dtype=np.int8).astype(dtype) for it in (shape, grid))
    # Some are out of range.
    indices = d.integers(-shape[gathered] - 1, shape[gathered] + 1, *d.several(d.between(0, 2), 1, 4), dtype=np.int64)
    return call(
        codes,
        Fed(indices),
        d.scales(*grid).astype(d.pick(np.float32, np.float32, np.float16)),
        *([] if dtype == ml_dtypes.float8_e4m3fn else d.pick([], [zeros])),
        bits=bits,
        block_size=16,
        gather_axis=gathered,
        quantize_axis=quantised,
    )


@calls("MatMulBnb4")
def matmul_bnb4(d: Draw) -> Call:
    depth, columns, size = d.pick(16, 33, 64), d.between(1, 9), d.pick(16, 64)
    codes, scales = d.codes(np.uint8, (depth * columns + 1) // 2), d.scales(-(-depth * columns // size), around=1)
    a = d.floats(*d.pick([1], [2, 3]), depth)
    return call(a, codes, scales, K=depth, N=columns, block_size=size, quant_type=d.between(0, 1))
