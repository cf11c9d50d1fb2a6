"""Single nodes of onnxruntime's own ops, with the results of its CPU kernels. It must run every one of them."""

from collections.abc import Iterable, Iterator

from ...runtimes import run_onnxruntime
from ..case import Case
from . import attention, blocks, layers, qlinear, retired  # noqa: F401 (they add to CALLERS)
from .draw import CALLERS, Draw


def cases(seeds: Iterable[int]) -> Iterator[Case]:
    for seed in seeds:
        for op, caller in CALLERS.items():
            draw = Draw(op, seed)
            model, inputs = draw.model(caller(draw))
            # Its quantised LSTM finds a range for each thread's share of the batch.
            yield Case(f"{op}_{seed}", model, inputs, run_onnxruntime(model.SerializeToString(), threads=1)(inputs))
