"""A model with its inputs and the outputs that it must give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

# A tensor, a sequence, or an optional that holds nothing.
Value = np.ndarray | list[np.ndarray] | None


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: Mapping[str, Value]
    outputs: Sequence[Value]

    def write(self, root: Path) -> None:
        data = root / self.name / "test_data_set_0"
        data.mkdir(parents=True)
        onnx.save(self.model, data.parent / "model.onnx")
        types = {port.name: port.type for port in self.model.graph.input}
        for index, (name, value) in enumerate(self.inputs.items()):
            (data / f"input_{index}.pb").write_bytes(message(value, types[name]).SerializeToString())
        for index, (port, value) in enumerate(zip(self.model.graph.output, self.outputs, strict=True)):
            (data / f"output_{index}.pb").write_bytes(message(value, port.type).SerializeToString())


def message(value: Any, declared: onnx.TypeProto) -> onnx.TensorProto | onnx.SequenceProto | onnx.OptionalProto:
    match declared.WhichOneof("value"):
        case "optional_type":
            return onnx.numpy_helper.from_optional(value)
        case "sequence_type":
            return onnx.numpy_helper.from_list(value)
    return onnx.numpy_helper.from_array(value)


def describe(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def evaluated(model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> list[np.ndarray] | None:
    """The outputs of a model of one node, unless it is invalid or the reference evaluator fails on it."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = model.ir_version, {"": model.opset_import[0].version}
    try:
        onnx.checker.check_node(model.graph.node[0], context)
        ports = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph.output
        outputs = [np.asarray(it) for it in ReferenceEvaluator(model).run(None, inputs)]
    except Exception:  # noqa: BLE001 (its errors share no other class)
        return None
    types = [describe("", it).type.tensor_type.elem_type for it in outputs]
    agree = all(port.type.tensor_type.elem_type in (0, it) for port, it in zip(ports, types, strict=True))
    return outputs if agree else None
