"""One node of an op that only onnxruntime defines, with random attributes and operands."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from ..case import describe
from ..draw import Callers, Dice

RETIRED = "Affine Crop DynamicSlice ImageScaler MeanVarianceNormalization ParametricSoftplus Scale ScaledTanh".split()
# The opset of the default domain, for the ops that onnxruntime has put there.
IN_DEFAULT_DOMAIN = {"LayerNormalization": 14, "SimplifiedLayerNormalization": 14} | dict.fromkeys(RETIRED, 8)
# These list the inputs that they leave out at the end. onnxruntime crashes if the last two don't, and if some others do.
WITH_EMPTY_NAMES = {"GroupQueryAttention", "QLinearSigmoid", "QLinearLeakyRelu"}
# Those that files in `float16` use, and that have a CPU kernel for it.
IN_HALVES = {
    "MatMulNBits",
    "RotaryEmbedding",
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
    "GroupQueryAttention",
}


@dataclass
class Fed:
    """An operand that is an input of the model. So is a first one that NumPy has a type for. The rest are initializers."""

    array: np.ndarray


Operand = np.ndarray | Fed | None


@dataclass
class Call:
    operands: tuple[Operand, ...]
    attributes: dict[str, Any]
    outputs: list[int]
    # For the outputs that are partly unspecified, where they aren't. The model gives zeros elsewhere.
    specified: dict[int, np.ndarray] = field(default_factory=dict)


def call(*operands: Operand, outputs: list[int] | None = None, **attributes: Any) -> Call:
    """`outputs` are the positions of those that the node names."""
    return Call(operands, {name: value for name, value in attributes.items() if value is not None}, outputs or [0])


class Draw(Dice):
    def floats(self, *shape: int, scale: float = 1.0, dtype: Any = np.float32) -> np.ndarray:
        return np.asarray(self.numbers.normal(0, scale, shape), dtype)

    def scales(self, *shape: int, around: float = 0.02) -> np.ndarray:
        return np.asarray(self.numbers.uniform(around / 2, around * 2, shape), np.float32)

    def integers(self, least: Any, limit: Any, *shape: int, dtype: Any = np.int32) -> np.ndarray:
        return np.asarray(self.numbers.integers(least, limit, shape), dtype)

    def codes(self, dtype: Any, *shape: int) -> np.ndarray:
        return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape, dtype=dtype)

    def weights(self, dtype: Any, *shape: int) -> np.ndarray:
        """Codes of 7 bits. Without VNNI, onnxruntime's sums of two products saturate with larger ones."""
        return self.codes(dtype, *shape) // 2

    def byte_type(self) -> Any:
        return self.pick(np.uint8, np.int8)

    def fed(self, array: np.ndarray | None) -> Operand:
        """An input of the model, or else an initializer."""
        return array if array is None else self.pick(array, Fed(array), Fed(array))

    def some(self, *positions: int) -> list[int]:
        """The first output, and any of these."""
        return [0, *(position for position in positions if self.flag())]

    def model(self, call: Call) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        given = {f"x{at}": it for at, it in enumerate(call.operands) if it is not None}
        arrays = {name: it.array if isinstance(it, Fed) else it for name, it in given.items()}
        if (
            self.op in IN_HALVES
            and not call.specified
            and not call.attributes.get("k_quant_type")
            and self.pick(False, False, True)
        ):
            arrays = {name: it.astype(np.float16) if it.dtype == np.float32 else it for name, it in arrays.items()}
        inputs = {name: arrays[name] for name, it in given.items() if isinstance(it, Fed)}
        if arrays["x0"].dtype.isbuiltin == 1:
            inputs = {"x0": arrays["x0"], **inputs}
        names = [f"x{at}" * (f"x{at}" in given) for at in range(len(call.operands))]
        while not names[-1] and self.op not in WITH_EMPTY_NAMES:
            names.pop()
        outputs = [f"y{at}" * (at in call.outputs) for at in range(max(call.outputs) + 1)]
        domain = "" if self.op in IN_DEFAULT_DOMAIN else "com.microsoft"
        nodes = [onnx.helper.make_node(self.op, names, outputs, domain=domain, **call.attributes)]
        for at, where in call.specified.items():
            arrays |= {f"where{at}": where, "zero": np.array(0, np.float32)}
            nodes.append(onnx.helper.make_node("Where", [f"where{at}", f"y{at}", "zero"], [f"kept{at}"]))
            outputs[at] = f"kept{at}"
        results = [onnx.helper.make_empty_tensor_value_info(name) for name in outputs if name]
        if self.op == "MultiHeadAttention":
            # onnxruntime can't infer the type of the scores.
            results[-1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        graph = onnx.helper.make_graph(
            nodes,
            self.op,
            [describe(name, array) for name, array in inputs.items()],
            results,
            [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in inputs],
        )
        versions = {"": IN_DEFAULT_DOMAIN.get(self.op, 14), "com.microsoft": 1}
        opsets = [onnx.helper.make_opsetid(*it) for it in versions.items()]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), inputs


Caller = Callable[[Draw], Call]
CALLERS = Callers[Caller]()
calls = CALLERS.register
