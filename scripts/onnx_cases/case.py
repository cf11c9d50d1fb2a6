"""A model with its inputs and the outputs that it must give."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]

    def write(self, root: Path) -> None:
        data = root / self.name / "test_data_set_0"
        data.mkdir(parents=True)
        onnx.save(self.model, data.parent / "model.onnx")
        for stem, arrays in [("input", self.inputs), ("output", self.outputs)]:
            for index, array in enumerate(arrays):
                onnx.save_tensor(onnx.numpy_helper.from_array(array), data / f"{stem}_{index}.pb")


def describe(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
