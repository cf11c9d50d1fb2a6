"""One node of an op, in any of its opsets and element types, with random attributes and operands."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from .case import describe

LENGTHS = [0, *[1, 2, 3, 4, 5] * 4, 7, 9, 17]
EXTREMES = [0.0, -0.0, 100, -100, np.inf, -np.inf, np.nan]
TYPES = ["float"] * 14 + "double double float16 bool uint8 int8 int16 int32 int32 int64 int64 uint32 uint64".split()

Caller = TypeVar("Caller")


class Callers(dict[str, Caller]):
    """The function that draws a call, for each op."""

    def register(self, ops: str) -> Callable[[Caller], Caller]:
        def add(caller: Caller) -> Caller:
            self.update(dict.fromkeys(ops.split(), caller))
            return caller

        return add


@dataclass
class Call:
    """Operands by position, and settings by name. A setting is an attribute or an input, as the opset has it."""

    operands: tuple[np.ndarray | None, ...]
    settings: dict[str, Any]
    outputs: int | None


def call(*operands: np.ndarray | None, **settings: Any) -> Call:
    """The setting `outputs` says how many the node has."""
    outputs = settings.pop("outputs", None)
    return Call(operands, {name: value for name, value in settings.items() if value is not None}, outputs)


def element_type(name: str) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(name.upper()))


class Dice:
    """The random choices for one op and one seed."""

    def __init__(self, op: str, seed: int) -> None:
        self.op = op
        self.random = random.Random(f"{op} {seed}")
        self.numbers = np.random.default_rng(self.random.getrandbits(64))

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def word(self, words: str) -> str | None:
        return self.pick(None, *words.split())

    def maybe(self, value: Any) -> Any:
        return self.pick(None, value)

    def flag(self) -> int | None:
        return self.pick(None, 0, 1, 1)

    def real(self) -> float | None:
        return self.pick(None, 0.25, 0.7, 1.5, 2.0)

    def between(self, least: int, most: int) -> int:
        return self.random.randint(least, most)

    def several(self, count: int, least: int, most: int) -> list[int]:
        return [self.between(least, most) for _ in range(count)]


class Draw(Dice):
    def __init__(self, schemas: list[onnx.defs.OpSchema], seed: int, is_smooth: bool) -> None:
        super().__init__(schemas[0].name, seed)
        self.is_smooth = is_smooth
        self.schema = self.pick(*schemas)
        self.opset = self.schema.since_version
        self.dtype = self.type_of(0)

    def type_of(self, position: int) -> np.dtype:
        """A type that an input may have."""
        allowed = self.schema.inputs[position].types
        return element_type(self.pick(*[name for name in TYPES if f"tensor({name})" in allowed]))

    def shape(self, least: int = 0, most: int = 4) -> list[int]:
        return self.random.choices(LENGTHS, k=self.between(least, most))

    def narrowed(self, shape: Any) -> list[int]:
        """A shape that broadcasts to this one."""
        return [self.pick(1, length, length) for length in shape[self.pick(0, self.between(0, len(shape))) :]]

    def axis(self, rank: int) -> int:
        return self.between(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank: int, least: int = 1) -> list[int]:
        chosen = self.random.sample(range(rank), self.between(min(least, rank), rank))
        return [axis - self.pick(0, rank * (self.opset >= 11)) for axis in chosen]

    def tensor(self, shape: Any, dtype: Any = None) -> np.ndarray:
        """Small numbers, with many ties unless they are smooth."""
        dtype, numbers = np.dtype(dtype or self.dtype), self.numbers.integers(-8, 9, shape)
        if self.is_smooth and dtype.kind == "f":
            return np.asarray(self.numbers.uniform(-2, 2, shape), dtype)
        return np.asarray({"f": numbers / 4, "b": numbers > 0, "u": abs(numbers)}.get(dtype.kind, numbers), dtype)

    def positive(self, shape: Any, dtype: Any = None) -> np.ndarray:
        dtype, numbers = np.dtype(dtype or self.dtype), self.numbers.integers(1, 9, shape)
        return np.asarray(numbers / 4 if dtype.kind == "f" else numbers, dtype)

    def extreme(self, shape: Any) -> np.ndarray:
        """Floats are sometimes huge, infinite or NaN."""
        x = self.tensor(shape)
        is_extreme = self.numbers.random(shape) < self.pick(0, 0.2) * (x.dtype.kind == "f" and not self.is_smooth)
        return np.where(is_extreme, self.numbers.choice(EXTREMES, shape).astype(x.dtype), x)

    def indices(self, shape: Any, least: Any, limit: Any, dtype: Any = np.int64) -> np.ndarray:
        return np.asarray(self.numbers.integers(least, limit, shape), dtype)

    def model(self, call: Call) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        """The node as a model, and its inputs. Its other operands are initializers."""
        operands, attributes = dict(enumerate(call.operands)), {}
        formals = [formal.name for formal in self.schema.inputs]
        for name, value in call.settings.items():
            if name in formals:
                operands[formals.index(name)] = np.asarray(value, getattr(value, "dtype", np.int64))
            elif name in self.schema.attributes:
                attributes[name] = value.tolist() if isinstance(value, np.ndarray) else value
        arrays = {f"x{position}": array for position, array in sorted(operands.items()) if array is not None}
        names = [f"x{position}" * (f"x{position}" in arrays) for position in range(int([*arrays][-1][1:]) + 1)]
        count = call.outputs or self.between(max(self.schema.min_output, 1), self.schema.max_output)
        node = onnx.helper.make_node(self.op, names, [f"y{position}" for position in range(count)])
        for name, value in attributes.items():
            kind = self.schema.attributes[name].type.value
            node.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))
        inputs = {name: array for name, array in arrays.items() if name == "x0" or self.flag()}
        graph = onnx.helper.make_graph(
            [node],
            self.op,
            [describe(name, array) for name, array in inputs.items()],
            [onnx.helper.make_empty_tensor_value_info(name) for name in node.output],
            [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in inputs],
        )
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), inputs
