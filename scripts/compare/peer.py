"""A worker that runs one work on one peer: peer.py PEER KIND FOLDER THREADS VARIANT. See workers.py for what it says."""

import importlib
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

Call = Callable[..., Any]
"""Does the work once. That of a stream takes a request."""

DECODED_TOKENS = 32
CHECKED_STEPS = 3
SAMPLES = 2048


@dataclass
class Job:
    kind: str
    folder: Path
    threads: int
    variant: str
    inputs: list[Any]

    def request(self, number: int) -> list[Any]:
        return load_inputs(self.folder / f"{number}.safetensors")

    def weights(self) -> dict[str, Any]:
        return load_file(self.folder / "weights.safetensors")


def load_inputs(path: Path) -> list[Any]:
    return [array for _, array in sorted(load_file(path).items())]


def mean_ms(serve: Callable[[list[Any]], Any], requests: Iterator[list[Any]]) -> float:
    """Reading a request isn't timed."""
    times = []
    for request in requests:
        start = time.perf_counter()
        serve(request)
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.mean(times)


def median_ms(call: Call, seconds: float) -> float:
    """Quick calls are timed in batches, so that the clock costs nothing."""
    times: list[float] = []
    batch, end = 1, time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in itertools.repeat(None, batch):
            call()
        elapsed = time.perf_counter() - start
        if elapsed < 2e-4:
            batch *= 2
        else:
            times.append(elapsed / batch * 1e3)
    return statistics.median(times)


def main() -> None:
    peer, kind, folder, threads, variant = sys.argv[1:]
    job = Job(kind, Path(folder), int(threads), variant, load_inputs(Path(folder) / "inputs.safetensors"))
    requests = map(job.request, itertools.count())
    module = importlib.import_module(f"on_{peer}")
    start = time.perf_counter()
    call = module.prepare(job)
    result = call(next(requests)) if kind == "stream" else call()
    first_ms = (time.perf_counter() - start) * 1e3
    if kind not in ("onnx", "decode", "stream"):
        result = [result, *(call() for _ in range(CHECKED_STEPS - 1))]
    values = np.asarray(result, np.float64).ravel()
    sample = values[:: -(-values.size // SAMPLES)].tolist()
    print(json.dumps({"first_ms": first_ms, "result": sample, "version": module.VERSION}), flush=True)
    for line in sys.stdin:
        ms = mean_ms(call, itertools.islice(requests, int(line))) if kind == "stream" else median_ms(call, float(line))
        print(ms, flush=True)


if __name__ == "__main__":
    main()
