"""Checks one job's results, and times it."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .draw import Draw
from .job import Job, UnsupportedTypeError
from .processes import Peer, Popart

TURNS = 3
# The error that is allowed, as a share of the largest element, by the size of the narrowest float in the job.
TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-5}
# Inputs are about 1, so a result that is all below this is zero, but for the peer's rounding errors.
LEAST_SCALE = 1e-8

Recipe = Callable[[Draw], Job]


@dataclass
class Row:
    op: str
    kind: str
    description: str = ""
    # Why it has no figures, or why they don't count.
    fault: str = ""
    peer: str = ""
    seconds: float = 0
    peer_seconds: float = 0
    # The worker's, and that of the inputs and outputs.
    peak_bytes: int = 0
    job_bytes: int = 0

    @property
    def speed(self) -> float:
        return self.peer_seconds / self.seconds


@dataclass
class Bench:
    worker: Path
    threads: int
    seed: int
    # The length of a turn.
    seconds: float

    def measure(self, op: str, recipe: Recipe, kind: str, scale: float = 1) -> Row:
        row = Row(op, kind)
        try:
            try:
                self.run(recipe(Draw(self.seed, op, kind, scale)), row)
            except UnsupportedTypeError:
                self.run(recipe(Draw(self.seed, op, kind, scale, plain_type=True)), row)
        except (RuntimeError, EOFError, UnsupportedTypeError) as error:
            row.fault = str(error) or "the peer crashed"
        return row

    def run(self, job: Job, row: Row) -> None:
        row.description = job.description
        with closing(Peer(job, self.threads)) as peer, tempfile.TemporaryDirectory() as folder:
            inputs = job.inputs + peer.ready.further_inputs
            with closing(Popart(self.worker, job, inputs, self.threads, Path(folder))) as popart:
                row.peer, row.fault = (
                    peer.ready.name,
                    difference(job, popart.results, job.expected or peer.ready.results),
                )
                turns = [(popart.turn(self.seconds), peer.is_timed and peer.turn(self.seconds)) for _ in range(TURNS)]
                row.seconds, row.peer_seconds = (float(min(times)) for times in zip(*turns, strict=True))
                row.peak_bytes = popart.peak_bytes()
                row.job_bytes = len(job.model) + sum(array.nbytes for array in inputs + popart.results)


def difference(job: Job, found: list[np.ndarray], expected: list[np.ndarray]) -> str:
    """How the results differ, if they do."""
    infos = [[(array.dtype.name, array.shape) for array in arrays] for arrays in (found, expected)]
    if infos[0] != infos[1]:
        return f"gave {infos[0]} for {infos[1]}"
    floats = [array.itemsize for array in job.inputs + found if array.dtype.kind == "f"]
    for index, (one, other) in enumerate(zip(found, expected, strict=True)):
        is_float = one.dtype.kind == "f"
        if job.is_random:
            # Six standard errors.
            allowed = 6 * other.std(dtype=float) * (2 / other.size) ** 0.5
            one, other = (np.array([it.mean(dtype=float), it.std(dtype=float)]) for it in (one, other))
        else:
            one, other = one.astype(float), other.astype(float)
            largest = np.abs(other[np.isfinite(other)]).max(initial=LEAST_SCALE)
            allowed = TOLERANCES[min(floats)] * largest if is_float else job.slack
        if (wrong := np.count_nonzero(~np.isclose(one, other, rtol=0, atol=allowed, equal_nan=True))) > 0:
            return f"{wrong} of output {index}'s {one.size} elements differ, by up to {np.abs(one - other).max():.3g}"
    return ""
