"""Writes what NumPy and PyTorch give for the cases in tests/suite/ops/cases.rs, and the inputs that those name.

Each line of the file is a name or an expression, an element type, a shape and the elements, with tabs between them.
With --check it writes nothing, and fails if the file has other lines than it would write.
"""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "suite" / "ops"
TYPES = {"float64": "f64", "int32": "i32", "int64": "i64", "bool": "bool"}


def floats(salt: int, *shape: int, low: float = -2, high: float = 2) -> NDArray[Any]:
    """Scattered numbers that differ from each other and from zero, and that bf16 holds exactly."""
    choices = [k / 64 for k in range(int(low * 64) + 1, int(high * 64)) if k != 0]
    choices.sort(key=lambda x: ((x * 64 + 200) ** 2 * (salt + 2) * 0.6180339887) % 1)
    return np.array(choices[: int(np.prod(shape))]).reshape(shape)


INPUTS: dict[str, NDArray[Any]] = {
    "a": floats(0, 2, 3),
    "b": floats(1, 2, 3),
    "row": floats(2, 3),
    "column": floats(3, 2, 1),
    "single": floats(4),
    "positive": floats(5, 2, 3, low=0.25),
    "unit": floats(6, 2, 3, low=-0.9, high=0.9),
    "fraction": floats(7, 2, 3, low=0.1, high=0.9),
    "large": floats(8, 2, 3, low=1.1),
    "cube": floats(9, 2, 3, 4),
    "batch": floats(10, 2, 4, 2),
    "matrix": floats(11, 3, 4),
    "nine": floats(12, 3, 3),
    "pair": floats(13, 2),
    "four": floats(14, 4),
    "signal": floats(15, 2, 2, 6),
    "taps": floats(16, 2, 2, 3),
    "image": floats(17, 1, 2, 4, 5),
    "filters": floats(18, 4, 2, 2, 3),
    "thin": floats(19, 2, 1, 2, 2),
    "volume": floats(20, 1, 2, 2, 3, 3),
    "blocks": floats(21, 2, 2, 2, 2, 2),
    "two_by_two": floats(22, 2, 2, low=-1, high=1),
    "four_by_two": floats(23, 4, 2, low=-1, high=1),
    "six_by_two": floats(24, 6, 2, low=-1, high=1),
    "eight_by_two": floats(25, 8, 2, low=-1, high=1),
    "grid": floats(26, 1, 2, 3, 2, low=-1.2, high=1.2),
    "wide": np.array([[-6.0, -2.5, -0.5], [0.5, 1.5, 7.0]]),
    "holes": np.array([[2.0, 0.0, 3.0], [0.0, 1.5, 0.0]]),
    "empty": np.zeros((2, 0)),
    "mask": np.array([[True, False, True], [False, False, True]]),
    "flags": np.array([True, True, False]),
    "ints": np.array([[7, -7, 0], [-8, 12, 5]], np.int32),
    "shifts": np.array([2, 3, 1], np.int32),
    "labels": np.array([2, 0], np.int64),
    "classes": np.array([[3, 0, 1], [1, 1, 2]], np.int64),
    "places": np.array([[2, 0], [1, 1]], np.int64),
    "spelling": np.array([[1, 2], [2, 1]], np.int64),
    "backwards": np.array([[-1, 0]], np.int32),
    "start": np.array(1, np.int32),
}


class OnArrays:
    """A PyTorch module whose functions take NumPy's arrays."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def convert(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(convert, value))
            return torch.tensor(value) if isinstance(value, np.ndarray) else value

        function = getattr(self.module, name)
        return lambda *given, **named: function(*map(convert, given), **{k: convert(v) for k, v in named.items()})


def line(key: str, value: Any) -> str:
    array = np.asarray(value)
    elements = " ".join(f"{float(element):.10g}" for element in array.flat)
    return f"{key}\t{TYPES[array.dtype.name]}\t{list(array.shape)}\t[{elements}]\n"


def references() -> str:
    scope = {"np": np, "T": OnArrays(torch), "F": OnArrays(torch.nn.functional), **INPUTS}
    lines = [line(name, array) for name, array in INPUTS.items()]
    for expression in dict.fromkeys(re.findall(r'^ *"(.+?)":', (FOLDER / "cases.rs").read_text(), re.MULTILINE)):
        result = eval(expression, scope)
        lines += [line(f"= {expression}", part) for part in (result if isinstance(result, tuple | list) else [result])]
    return "".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    path, text = FOLDER / "references.txt", references()
    if not parser.parse_args().check:
        path.write_text(text)
    elif path.read_text() != text:
        sys.exit(f"{path} is out of date: run {sys.argv[0]}")


if __name__ == "__main__":
    main()
