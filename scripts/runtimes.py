"""An ONNX file as a function of arrays, run by onnxruntime or by the `popart` command."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Runtime = Callable[[Arrays], list[np.ndarray]]


def load_onnxruntime(model: Path | bytes, log_level: int = 3, threads: int = 0, spins: bool = False) -> Any:
    # It reads this as it is imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = log_level
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_onnxruntime(model: Path | bytes, log_level: int = 3, threads: int = 0) -> Runtime:
    session = load_onnxruntime(model, log_level, threads)
    return lambda inputs: session.run(None, inputs)


def run_popart(command: Path, model: Path, *flags: str) -> Runtime:
    def run(inputs: Arrays) -> list[np.ndarray]:
        with tempfile.TemporaryDirectory() as folder:
            arguments = [command, "run", model, "--output-dir", folder, *flags]
            for index, (name, array) in enumerate(inputs.items()):
                np.save(f"{folder}/input_{index}.npy", array)
                arguments += ["--input", f"{name}={folder}/input_{index}.npy"]
            subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.DEVNULL)
            return numbered(Path(folder), "output")

    return run


def numbered(folder: Path, stem: str) -> list[np.ndarray]:
    """The arrays in STEM_0.npy, STEM_1.npy and so on."""
    return [np.load(folder / f"{stem}_{index}.npy") for index, _ in enumerate(folder.glob(f"{stem}_*.npy"))]


def difference(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest difference, as a share of its array's largest finite value. All but finite floats must be equal."""
    if [(it.dtype, it.shape) for it in found] != [(it.dtype, it.shape) for it in expected]:
        return np.inf
    largest = 0.0
    for one, other in zip(found, expected, strict=True):
        is_rounded = np.isfinite(one) & np.isfinite(other) & (other.dtype.kind == "f")
        if not np.array_equal(one[~is_rounded], other[~is_rounded], equal_nan=True):
            return np.inf
        one, other = one[is_rounded].astype(np.float64), other[is_rounded].astype(np.float64)
        largest = max(largest, np.abs(one - other).max(initial=0) / np.abs(other).max(initial=1e-30))
    return largest
