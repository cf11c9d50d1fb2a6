"""From an operator and its operands to a model, with onnxruntime as its peer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..draw import Draw
from ..job import Job, Ready, UnsupportedTypeError, describe
from ..measure import Recipe

RECIPES: dict[str, Recipe] = {}
# Most operators are written in this opset, and newer ones in their first.
OPSET = 21
# onnxruntime has no operator of a later opset than this. Those are checked against ONNX's own evaluator.
PEER_OPSET = 26


def operators(names: str) -> Callable[[Callable[[Draw, str], Job]], None]:
    """Registers a function as the recipe of each of these operators."""

    def register(function: Callable[[Draw, str], Job]) -> None:
        RECIPES.update({name: partial(lambda op, draw: function(draw, op), name) for name in names.split()})

    return register


@dataclass
class Fixed:
    """An initializer. A plain array is an input, and a number or a list is an initializer of `int64`."""

    array: np.ndarray | np.generic


def tensor_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def first_opset(op: str) -> int:
    return min(it.since_version for it in onnx.defs.get_all_schemas_with_history() if it.name == op)


def node(op: str, *operands: Any, outputs: int = 1, opset: int | None = None, **attributes: Any) -> Job:
    """A model of one node."""
    names = ["" if operand is None else f"x{index}" for index, operand in enumerate(operands)]
    domain = "" if onnx.defs.has(op) else "ai.onnx.ml"
    made = helper.make_node(op, names, [f"y{index}" for index in range(outputs)], domain=domain, **attributes)
    job = model([made], dict(zip(names, operands, strict=True)), opset or max(OPSET, first_opset(op)))
    lists = {name: operand for name, operand in zip(names, operands, strict=True) if isinstance(operand, int | list)}
    job.description = describe([getattr(it, "array", it) for it in operands if is_array(it)], lists | attributes)
    return job


def graph(text: str, **operands: Any) -> Job:
    """A model of nodes in ONNX's text format. The last one's outputs are the model's."""
    return model(list(onnx.parser.parse_graph(f"g () => () {{ {text} }}").node), operands, OPSET)


def is_array(operand: Any) -> bool:
    return isinstance(operand, np.ndarray | Fixed)


def model(nodes: list[onnx.NodeProto], operands: dict[str, Any], opset: int) -> Job:
    feeds = {name: operand for name, operand in operands.items() if isinstance(operand, np.ndarray)}
    initializers = [
        numpy_helper.from_array(np.asarray(it.array) if isinstance(it, Fixed) else np.array(it, np.int64), name)
        for name, it in operands.items()
        if name and name not in feeds
    ]
    inputs = [helper.make_tensor_value_info(name, tensor_type(it.dtype), it.shape) for name, it in feeds.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in nodes[-1].output]
    is_tree = any(it.op_type == "TreeEnsemble" for it in nodes)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 5 if is_tree else 3)]
    whole = helper.make_graph(nodes, "row", inputs, outputs, initializers)
    data = helper.make_model(whole, opset_imports=opsets, ir_version=10).SerializeToString()
    peer = partial(on_onnxruntime if opset <= PEER_OPSET else on_evaluator, data, feeds)
    return Job(describe(list(feeds.values()), {}), list(feeds.values()), {}, peer, data)


def on_onnxruntime(data: bytes, feeds: dict[str, np.ndarray], threads: int) -> Ready:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    try:
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        # Naming the outputs saves its Python binding some work.
        call = partial(session.run, [output.name for output in session.get_outputs()], feeds)
        return Ready("onnxruntime", call, list(map(as_array, call())))
    except Exception as error:
        raise UnsupportedTypeError(f"onnxruntime: {error}") from error


def as_array(result: Any) -> np.ndarray:
    """popart gives a list of maps as a matrix, and texts as their positions. Each text here is its own position."""
    if isinstance(result, list):
        return np.array([list(it.values()) for it in result], np.float32)
    return result.astype(np.int64) if result.dtype == object else result


def on_evaluator(data: bytes, feeds: dict[str, np.ndarray], threads: int) -> Ready:
    from onnx.reference import ReferenceEvaluator

    results: Any = ReferenceEvaluator(data).run(None, feeds)
    return Ready("ONNX's evaluator", None, results)
