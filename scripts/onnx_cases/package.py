"""The cases that the onnx package defines, and those again in each other opset and element type that an op has."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from ..onnx_schemas import LEFT_OUT, versions
from ..runtimes import Arrays
from .case import Case, Value, describe, evaluated
from .draw import element_type

# Random results, other domains, and types that aren't made of real numbers.
SKIPPED = re.compile(
    rf"Bernoulli|Random|training_dropout(?!_zero)|= ai\.onnx\.(?!ml)|= [\w.]*({LEFT_OUT.pattern})\w* [<(]"
    r"|string\[|complex\d"
)
DISPUTED = re.compile(
    # The reference evaluator departs from the specification, or rounds each step to the narrow type.
    r"test_averagepool.*_in_opset_1$|test_batchnorm.*_in_opset_9|test_gridsample_with_(T1_as_(u?int|bool)|T2_as_bf)"
    r"|test_(reduce_log_sum_exp|rms_normalization).*_as_bfloat16"
    # The specification leaves open what becomes of a float that is out of an integer type's range.
    r"|test_cast(like)?_FLOAT(16)?_to_(U?INT|FLOAT16_with_T2_as_u?int)"
    # ONNX has published two results for this.
    r"|test_averagepool_3d.*pad_is_1_ceil_mode_is_True"
)
NUMBERS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 bfloat16 float16 float double".split()

Variant = tuple[str, onnx.ModelProto, Arrays]


def cases(has_variants: bool) -> Iterator[Case]:
    return (case for case in (with_variants() if has_variants else originals()) if not DISPUTED.match(case.name))


def with_variants() -> Iterator[Case]:
    done: set[tuple[str, str]] = set()
    for case in originals():
        yield case
        arrays = {name: it for name, it in case.inputs.items() if isinstance(it, np.ndarray)}
        is_plain = len(case.model.graph.node) == 1 and len(arrays) == len(case.inputs)
        if is_plain and (op := case.model.graph.node[0].op_type) in versions():
            for label, model, inputs in [*in_other_opsets(case, arrays), *in_other_types(case, arrays)]:
                if (op, label) not in done and (outputs := evaluated(model, inputs)):
                    done.add((op, label))
                    yield Case(f"{case.name}_{label}", model, inputs, outputs)


def originals() -> Iterator[Case]:
    for case in collect_testcases():
        assert case.model and case.data_sets
        if not SKIPPED.search(case.name + onnx.printer.to_text(case.model)):
            inputs, outputs = ([as_value(it) for it in side] for side in case.data_sets[0])
            names = [port.name for port in case.model.graph.input]
            yield Case(case.name, case.model, dict(zip(names, inputs, strict=True)), outputs)


def as_value(value: Any) -> Value:
    if isinstance(value, list):
        return [as_array(it) for it in value]
    return None if value is None else as_array(value)


def as_array(tensor: Any) -> np.ndarray:
    return onnx.numpy_helper.to_array(tensor) if isinstance(tensor, onnx.TensorProto) else np.asarray(tensor)


def in_other_opsets(case: Case, arrays: Arrays) -> Iterator[Variant]:
    for schema in versions()[case.model.graph.node[0].op_type]:
        yield f"in_opset_{schema.since_version}", rebuilt(case, arrays, schema.since_version), arrays


def in_other_types(case: Case, arrays: Arrays) -> Iterator[Variant]:
    node = case.model.graph.node[0]
    schema = onnx.defs.get_schema(node.op_type, case.model.opset_import[0].version)
    formals = [*schema.inputs, *list(schema.inputs)[-1:] * len(node.input)]
    for constraint in schema.type_constraints:
        typed = {
            name for name, it in zip(node.input, formals, strict=False) if it.type_str == constraint.type_param_str
        }
        for name in filter(lambda name: typed and f"tensor({name})" in constraint.allowed_type_strs, NUMBERS):
            dtype = element_type(name)
            inputs = {given: recast(it, dtype) if given in typed else it for given, it in arrays.items()}
            label = f"with_{constraint.type_param_str}_as_{name}"
            yield label, rebuilt(case, inputs, schema.since_version), inputs


def recast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    wide = array.astype(np.float64)
    return np.asarray(np.abs(wide) if dtype.kind == "u" else wide).astype(dtype)


def rebuilt(case: Case, inputs: Arrays, opset: int) -> onnx.ModelProto:
    old = case.model.graph
    ports = [describe(name, array) for name, array in inputs.items()]
    outputs = [onnx.helper.make_empty_tensor_value_info(port.name) for port in old.output]
    graph = onnx.helper.make_graph(old.node, old.name, ports, outputs, old.initializer)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
