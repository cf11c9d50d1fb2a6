"""A graph that grows by random nodes, each of which is evaluated at once and kept only if its result is certain.

Rounding differs between runtimes, and ops such as Floor or Div can make much of that. So every tensor also has two
shaken copies, which get a little noise wherever a result may have been rounded. A node is refused if they drift apart.
"""

import itertools
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from .case import Case, describe

OPSET = 23
LARGEST = 20_000
LENGTHS = [0, *[1, 2, 3, 4, 5] * 6, 8, 8, 16, 17, 33]
EXTREMES = [0.0, -0.0, 100, -100, np.inf, -np.inf, np.nan]

# These round nothing, and say what becomes of infinities and NaN.
MOVING = {"Identity", "Reshape", "Transpose", "Slice", "Concat", "Split", "Expand", "Tile", "Squeeze", "Unsqueeze"}
MOVING |= {"Flatten", "Pad", "Gather", "GatherElements", "Where", "Trilu", "Shape", "Neg", "Abs", "Min", "Max", "Relu"}
MOVING |= {"Equal", "Less", "Greater", "LessOrEqual", "IsNaN", "Floor", "Ceil", "Round", "Constant"}
# These say so too.
TOTAL = MOVING | {"Add", "Sub", "Mul", "Div", "Sum", "Exp", "Log", "Sqrt", "Tanh", "ReduceSum", "ReduceMax"}
# These round nothing while their numbers have few bits.
ARITHMETIC = {"Add", "Sub", "Mul", "Sum", "MatMul", "Gemm", "Conv", "ReduceSum", "ReduceMax", "ReduceMin", "CumSum"}
ARITHMETIC |= {"MaxPool", "Cast", "Clip", "Sign", "TopK", "ScatterElements", "Einsum"}


class Unfit(Exception):
    """What was tried is invalid, or its result is uncertain."""


@dataclass
class Value:
    name: str
    array: np.ndarray
    shaken: list[np.ndarray]

    @property
    def shape(self) -> list[int]:
        return list(self.array.shape)

    @property
    def rank(self) -> int:
        return self.array.ndim


class Graph:
    def __init__(self, seed: int, is_smooth: bool) -> None:
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.names = (f"t{number}" for number in itertools.count())
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[Value] = []
        self.initializers: list[Value] = []
        self.results: list[Value] = []
        self.is_smooth, self.has_extremes = is_smooth, self.chance(0.2) and not is_smooth

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def lengths(self, rank: int) -> list[int]:
        return self.random.choices(LENGTHS, k=rank)

    def named(self, array: np.ndarray) -> Value:
        return Value(next(self.names), array, [array, array])

    def fresh(self, shape: list[int], dtype: Any = np.float32) -> Value:
        """An input or an initializer of small numbers, with many ties unless they are smooth."""
        if np.prod(shape) > LARGEST:
            raise Unfit
        array: np.ndarray = self.numbers.integers(-8, 9, shape)
        if np.dtype(dtype).kind == "f":
            array = self.numbers.uniform(-8, 8, shape) if self.is_smooth else array
            is_extreme = self.numbers.random(shape) < 0.1 * (self.has_extremes and self.chance(0.3))
            array = np.where(is_extreme, self.numbers.choice(EXTREMES, shape), array / 4)
        return self.given(np.asarray(array > 0 if dtype == np.bool_ else array, dtype))

    def given(self, array: np.ndarray, as_input: float = 0.5) -> Value:
        value = self.named(array)
        (self.inputs if self.chance(as_input) else self.initializers).append(value)
        return value

    def integers(self, numbers: Any) -> Value:
        return self.given(np.asarray(numbers, np.int64), as_input=0.1)

    def op(self, kind: str, *inputs: Value | float | None, **attributes: Any) -> Value:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: Value | float | None, **attributes: Any) -> list[Value]:
        """Adds a node with `count` outputs. A number among its inputs takes the type of the last tensor before it."""
        operands: list[Value] = []
        names = []
        for operand in inputs:
            if isinstance(operand, int | float):
                # A power of a negative number has no slope along its exponent.
                as_input = 0 if self.is_smooth else 0.1
                operand = self.given(np.asarray(operand, operands[-1].array.dtype), as_input)
            operands += [operand] if operand else []
            names.append(operand.name if operand else "")
        if kind not in TOTAL and not all(np.isfinite(operand.array).all() for operand in operands):
            raise Unfit
        node = onnx.helper.make_node(kind, names, [next(self.names) for _ in range(count)], **attributes)
        results = [self.settled(kind, *each) for each in zip(node.output, *self.evaluate(node), strict=True)]
        self.nodes.append(node)
        self.results += results
        return results

    def evaluate(self, node: onnx.NodeProto) -> list[list[np.ndarray]]:
        """The node's results, and those for each of the shaken copies."""
        known = self.inputs + self.initializers + self.results
        feeds = [{it.name: [it.array, *it.shaken][copy] for it in known} for copy in range(3)]
        types = {name: describe(name, feeds[0][name]).type for name in node.input if name}
        has_graph = any(attribute.HasField("g") for attribute in node.attribute)
        try:
            schema = onnx.defs.get_schema(node.op_type, OPSET)
            inferred = {} if has_graph else onnx.shape_inference.infer_node_outputs(schema, node, types)
            evaluator = ReferenceEvaluator(node, opsets={"": OPSET})
            results = [[np.asarray(result) for result in evaluator.run(None, feed)] for feed in feeds]
        except Exception as error:
            raise Unfit from error
        # The specification leaves the mean of nothing undefined, and onnxruntime's is 0.
        if node.op_type == "ReduceMean" and feeds[0][node.input[0]].size == 0:
            results = [[np.zeros_like(mean)] for (mean,) in results]
        # The evaluator misreads some pools' padding, which shows in their shapes.
        for name, array in zip(node.output, results[0], strict=True):
            dims = inferred[name].tensor_type.shape.dim if name in inferred else []
            if any(dim.dim_value not in (0, length) for dim, length in zip(dims, array.shape, strict=False)):
                raise Unfit
        return results

    def settled(self, kind: str, name: str, array: np.ndarray, *shaken: np.ndarray) -> Value:
        if array.size > LARGEST or array.ndim > 6 or any(copy.shape != array.shape for copy in shaken):
            raise Unfit
        is_float, wide = array.dtype.kind == "f", array.astype(np.float64)
        largest = np.abs(wide[np.isfinite(wide)]).max(initial=0)
        is_half = array.dtype == np.float16
        is_short = np.array_equal(wide * 64, np.round(wide * 64), equal_nan=True) and not is_half
        if is_float and kind not in MOVING and not (kind in ARITHMETIC and is_short):
            noise = self.numbers.choice([-1, 1], array.shape) * (np.abs(wide) + largest / 4)
            noise = np.nan_to_num(noise, posinf=0, neginf=0) * (5e-4 if is_half else 3e-7)
            shaken = (np.asarray(shaken[0] + noise, array.dtype), np.asarray(shaken[1] - noise, array.dtype))
        relative, absolute = (0, 0) if not is_float else (2e-3, 1e-3) if is_half else (1e-4, 3e-6)
        if largest > 1e4 or not all(np.allclose(copy, wide, relative, absolute, equal_nan=True) for copy in shaken):
            raise Unfit
        return Value(name, array, list(shaken))

    def subgraph(self, first_node: int, inputs: list[Value], outputs: list[Value]) -> onnx.GraphProto:
        """Moves the nodes from `first_node` on into a graph of their own, whose inputs are among the results."""
        nodes, self.nodes = self.nodes[first_node:], self.nodes[:first_node]
        inner = {name for node in nodes for name in node.output} | {value.name for value in inputs}
        self.results = [value for value in self.results if value.name not in inner]
        taken, given = ([describe(value.name, value.array) for value in side] for side in (inputs, outputs))
        return onnx.helper.make_graph(nodes, next(self.names), taken, given)

    def finish(self, name: str) -> Case:
        """The outputs are what nothing reads, and some of the rest, since an output keeps its op from being fused."""
        read, share = {name for node in self.nodes for name in node.input}, self.random.choice([0, 0, 0, 0.2, 1])
        outputs = [value for value in self.results if value.name not in read or self.chance(share)]
        graph = onnx.helper.make_graph(
            self.nodes,
            name,
            [describe(value.name, value.array) for value in self.inputs],
            [describe(value.name, value.array) for value in outputs],
            [onnx.numpy_helper.from_array(value.array, value.name) for value in self.initializers],
        )
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
        return Case(name, model, {it.name: it.array for it in self.inputs}, [it.array for it in outputs])
