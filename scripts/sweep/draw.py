"""Shapes, element types and data, drawn from a seed."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

Shape = tuple[int, ...]

# The least and the most elements in an op's main operand. The usual size is the one whose growth is checked.
SIZES = {"small": (2e3, 2e4), "large": (1e6, 3e6), "thin": (1e5, 1e6), "odd": (5e4, 5e5), "usual": (1e5, 3e5)}
FLOATS = ["float32", "float16", "float64"]
INTEGERS = ["int32", "int64", "uint8"]
NUMBERS = [*FLOATS, "int32", "int64"]
ANY = [*NUMBERS, "uint8"]


class Draw:
    """One row's choices. With a greater `scale` the same choices give a larger job."""

    def __init__(self, seed: int, op: str, kind: str, scale: float = 1, plain_type: bool = False) -> None:
        key = [seed, zlib.crc32(op.encode()), zlib.crc32(kind.encode())]
        # Data has a generator of its own, so that its size doesn't change later choices.
        self.choices, self.data = np.random.default_rng(key), np.random.default_rng([*key, 0])
        self.kind, self.plain_type = kind, plain_type
        self.elements = math.exp(self.choices.uniform(*np.log(SIZES[kind]))) * scale

    def pick(self, *options: Any) -> Any:
        return options[self.choices.integers(len(options))]

    def between(self, low: int, high: int) -> int:
        return low + int(self.choices.random() * (high - low + 1))

    def axis(self, rank: int) -> int:
        return self.between(0, rank - 1)

    def axes(self, rank: int) -> list[int]:
        """Mostly one axis, and sometimes more."""
        return sorted(self.order(rank)[: self.pick(1, 1, 1, 2, rank)])

    def order(self, rank: int) -> list[int]:
        return self.choices.permutation(rank).tolist()

    def dtype(self, options: Sequence[str] = FLOATS) -> str:
        """The first of the options for half of the rows, since most models use nothing else."""
        drawn = self.pick(options[0], self.pick(*options[1:] or options))
        return options[0] if self.plain_type else drawn

    def length(self, roughly: float) -> int:
        if self.kind == "odd":
            return max(3, int(roughly)) | 1
        return round(roughly / 16) * 16 if self.kind == "large" and roughly > 24 else max(2, round(roughly))

    def shape(self, rank: int | None = None, share: float = 1) -> Shape:
        """A shape with that share of the row's elements. A thin one has an axis of 1 to 4, most often the last."""
        rank = rank or self.between(2, 4)
        weights, elements = self.choices.dirichlet(np.full(rank, 4)), self.elements * share
        if self.kind != "thin" or rank == 1:
            return tuple(self.length(elements**weight) for weight in weights)
        axis, short = self.pick(rank - 1, self.axis(rank)), self.between(1, 4)
        weights[axis] = 0
        lengths = [self.length((elements / short) ** weight) for weight in weights / weights.sum()]
        return (*lengths[:axis], short, *lengths[axis + 1 :])

    def images(self, axes: int = 2, share: float = 1, multiple: int = 1) -> Shape:
        """`[batch, channels, spatial…]`. Thin images have few channels."""
        batch, most = self.pick(1, 1, 2, 4), 12 if self.kind == "small" else 96
        channels = self.between(1, 4) if self.kind == "thin" else self.length(self.between(most // 6, most))
        side = (self.elements * share / batch / channels) ** (1 / axes)
        sides = [self.length(max(7, side * self.choices.uniform(0.75, 1.3))) for _ in range(axes)]
        return (batch, channels, *(math.ceil(side / multiple) * multiple for side in sides))

    def partner(self, shape: Shape) -> Shape:
        """A shape that broadcasts to this one."""
        axis = self.axis(len(shape))
        along = tuple(length if index == axis else 1 for index, length in enumerate(shape))
        return self.pick(shape, shape, along, replaced(shape, axis, 1), ())

    def normal(self, shape: Shape, dtype: str = "float32", deviation: float = 1) -> np.ndarray:
        """Normal floats, or small integers, or fair `bool`s."""
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.data.standard_normal(shape, np.float32) * deviation, dtype)
        return self.uniform(shape, *{"b": (0, 2), "u": (0, 200), "i": (-100, 100)}[np.dtype(dtype).kind], dtype)

    def uniform(self, shape: Shape, low: float, high: float, dtype: str = "float32") -> np.ndarray:
        values = self.data.uniform(low, high, shape)
        return np.asarray(values if np.dtype(dtype).kind == "f" else np.floor(values), dtype)

    def indices(self, shape: Shape, limit: int) -> np.ndarray:
        return self.uniform(shape, 0, limit, "int64")

    def distinct(self, shape: Shape, axis: int, count: int) -> np.ndarray:
        """For each line along an axis, `count` of its positions, none twice."""
        return np.take(np.argsort(self.data.random(shape), axis), range(count), axis)

    def boxes(self, count: int, side: float) -> np.ndarray:
        """Two opposite corners of each."""
        corners = self.uniform((count, 2), 0, 0.7 * side)
        return np.concatenate([corners, corners + self.uniform((count, 2), 0.05 * side, 0.28 * side)], 1)


def replaced(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
