"""A row's work, as popart's worker and the peer each see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Ready:
    """A peer that has been set up."""

    name: str
    # `None` if it is only a reference, whose speed means nothing.
    call: Callable[[], Any] | None
    results: list[np.ndarray]
    # What popart needs beyond the job's inputs.
    further_inputs: list[np.ndarray] = field(default_factory=list)


@dataclass
class Job:
    description: str
    inputs: list[np.ndarray]
    # What the worker is to build: see benches/sweep/main.rs.
    request: dict[str, Any]
    # Given the number of threads.
    set_up_peer: Callable[[int], Ready]
    model: bytes = b""
    # Only the mean and the deviation of random results are compared.
    is_random: bool = False
    # How far an integer may be off, where it was rounded from a float.
    slack: int = 0
    # What the results must be, where the peer's own rounding errors are too large.
    expected: list[np.ndarray] | None = None


class UnsupportedTypeError(Exception):
    """The peer doesn't have the op for this element type."""


def describe(inputs: list[np.ndarray], settings: dict[str, Any]) -> str:
    arrays = [f"{type_name(array.dtype)}{list(array.shape)}" for array in inputs[:3]]
    short = [f"{name}={value}" for name, value in settings.items() if len(str(value)) < 30]
    return " ".join([*arrays, *short]).replace(", ", ",")


def type_name(dtype: np.dtype) -> str:
    """What popart calls it."""
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{dtype.itemsize * 8}"
