"""Single nodes on which ONNX's reference evaluator and onnxruntime agree. Each of the two has faults of its own."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

from ..onnx_schemas import versions
from ..runtimes import Arrays, difference, run_onnxruntime
from . import layers  # noqa: F401 (it adds to CALLERS)
from .calls import CALLERS
from .case import Case, evaluated
from .draw import Draw


def second_opinion(model: bytes, inputs: Arrays) -> list[np.ndarray] | None:
    try:
        return run_onnxruntime(model, log_level=4)(inputs)
    except Exception:  # noqa: BLE001 (its errors share no other class)
        return None


def candidates(seeds: Iterable[int], is_smooth: bool) -> Iterator[Case]:
    for seed in seeds:
        for op, caller in CALLERS.items():
            draw = Draw(versions()[op], seed, is_smooth)
            try:
                model, inputs = draw.model(caller(draw))
            except (ValueError, TypeError):
                continue
            if outputs := evaluated(model, inputs):
                yield Case(f"{op}_{seed}", model, inputs, outputs)


def cases(seeds: Iterable[int], is_smooth: bool) -> Iterator[Case]:
    # Some nodes crash onnxruntime.
    worker = ProcessPoolExecutor(1)
    for case in candidates(seeds, is_smooth):
        try:
            outputs = worker.submit(second_opinion, case.model.SerializeToString(), case.inputs).result()
        except BrokenProcessPool:
            worker, outputs = ProcessPoolExecutor(1), None
        if outputs and difference(outputs, [np.asarray(it) for it in case.outputs]) < 1e-5:
            yield case
