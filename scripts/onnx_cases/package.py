"""The cases that the onnx package defines, and those again in each other opset and element type that an op has."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from ..onnx_schemas import LEFT_OUT, versions
from .case import Case, describe

# Random results, other domains, and types that aren't tensors of real numbers.
SKIPPED = re.compile(r"Bernoulli|Random|training_dropout|ai\.onnx\.|seq\(|optional\(|string\[|complex\d")
# Results that the specification leaves undefined: floats that are out of an integer's range.
UNDEFINED = re.compile(r"test_cast(like)?_FLOAT(16)?_to_U?INT[24]|test_castlike_FLOAT_to_FLOAT16_with_T2_as_u?int")
# ONNX has published two results for these. docs/onnx-meanings.md says which is ours.
DISPUTED = re.compile(r"test_resize_downsample_scales_(linear|cubic)_align_corners")
# The reference evaluator departs from the specification, or rounds each step to the narrow type.
MISJUDGED = re.compile(
    r"test_averagepool.*_in_opset_1$|test_batchnorm.*_in_opset_9|test_gridsample_with_(T1_as_(u?int|bool)|T2_as_bf)"
    r"|test_(reduce_log_sum_exp|rms_normalization).*_as_bfloat16"
)
NUMBERS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 bfloat16 float16 float double".split()


def cases() -> Iterator[Case]:
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    for case in found:
        assert case.model and case.data_sets
        text = case.name + onnx.printer.to_text(case.model)
        if is_sound(case.name) and not (LEFT_OUT.search(text) or SKIPPED.search(text)):
            inputs, outputs = ([as_array(it) for it in side] for side in case.data_sets[0])
            yield Case(case.name, case.model, inputs, outputs)


def is_sound(name: str) -> bool:
    return not any(pattern.match(name) for pattern in (UNDEFINED, DISPUTED, MISJUDGED))


def as_array(tensor: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(tensor) if isinstance(tensor, onnx.TensorProto) else np.asarray(tensor)


def variants() -> Iterator[Case]:
    done: set[str] = set()
    for case in cases():
        if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in versions():
            for label, model, inputs in [*in_other_opsets(case), *in_other_types(case)]:
                key = f"{model.graph.node[0].op_type} {label}"
                name = f"{case.name}_{label}"
                if key not in done and (outputs := evaluated(model, inputs)):
                    done.add(key)
                    if is_sound(name):
                        yield Case(name, model, inputs, outputs)


Variant = tuple[str, onnx.ModelProto, list[np.ndarray]]


def in_other_opsets(case: Case) -> Iterator[Variant]:
    for schema in versions()[case.model.graph.node[0].op_type]:
        yield f"in_opset_{schema.since_version}", rebuilt(case, case.inputs, schema.since_version), case.inputs


def in_other_types(case: Case) -> Iterator[Variant]:
    node, names = case.model.graph.node[0], [it.name for it in case.model.graph.input]
    schema = onnx.defs.get_schema(node.op_type, case.model.opset_import[0].version)
    formals = [*schema.inputs, *schema.inputs[-1:] * len(node.input)]
    for constraint in schema.type_constraints:
        typed = {
            name for name, it in zip(node.input, formals, strict=False) if it.type_str == constraint.type_param_str
        }
        for name in filter(lambda name: typed and f"tensor({name})" in constraint.allowed_type_strs, NUMBERS):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(name.upper()))
            inputs = [recast(it, dtype) if given in typed else it for given, it in zip(names, case.inputs, strict=True)]
            label = f"with_{constraint.type_param_str}_as_{name}"
            yield label, rebuilt(case, inputs, schema.since_version), inputs


def recast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    wide = array.astype(np.float64)
    return np.asarray(np.abs(wide) if dtype.kind == "u" else wide).astype(dtype)


def rebuilt(case: Case, inputs: list[np.ndarray], opset: int) -> onnx.ModelProto:
    old = case.model.graph
    ports = [describe(port.name, array) for port, array in zip(old.input, inputs, strict=True)]
    outputs = [onnx.helper.make_empty_tensor_value_info(port.name) for port in old.output]
    graph = onnx.helper.make_graph(old.node, old.name, ports, outputs, old.initializer)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])


def evaluated(model: onnx.ModelProto, inputs: list[np.ndarray]) -> list[np.ndarray] | None:
    """The outputs, unless the model is invalid or the reference evaluator fails on it."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = model.ir_version, {"": model.opset_import[0].version}
    try:
        with warnings.catch_warnings(action="ignore"):
            onnx.checker.check_node(model.graph.node[0], context)
            ports = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph.output
            feeds = {port.name: array for port, array in zip(model.graph.input, inputs, strict=True)}
            outputs = [np.asarray(it) for it in ReferenceEvaluator(model).run(None, feeds)]
    except Exception:
        return None
    types = [describe("", it).type.tensor_type.elem_type for it in outputs]
    agree = all(port.type.tensor_type.elem_type in (0, it) for port, it in zip(ports, types, strict=True))
    return outputs if agree else None
