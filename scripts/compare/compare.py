"""Takes turns with popart's peers on the same work, checks that the results agree, and prints the ratios."""

import argparse
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from report import Measurement, publish, recall, row, table_head
from workers import First, Worker, build
from works import LOAD, WORKS, Work

TURN_SECONDS = 0.2
# The latest measurement of each row, so that one row can be taken again.
KEPT = Path("target/compare/measurements")
# How far a result may be from popart's, as a share of its largest element.
TOLERANCES = {"f32": 2e-4, "avx2": 2e-4, "f16": 2e-4, "halves": 5e-3, "bf16": 6e-2, "mixed": 6e-2}
# One code that rounds the other way changes many in the next layer, and OpenVINO quantises in its own way.
LEAST_CORRELATIONS = {"popart": 0.95, "onnxruntime": 0.95, "openvino": 0.8}


def compare(work: Work, options: argparse.Namespace) -> list[Measurement]:
    """A measurement for each number of threads. All the workers load at once, and then only one runs at a time."""
    with TemporaryDirectory() as folder, ExitStack() as stack:
        work.prepare(Path(folder), options.models, options.rounds)

        def start(runtime: str, threads: int, work: Work = work) -> Worker:
            return stack.enter_context(Worker(runtime, work, Path(folder), threads, options.worker))

        runtimes = ["popart", *work.peers, *(["peak"] if work.gflop else [])]
        teams = {threads: {runtime: start(runtime, threads) for runtime in runtimes} for threads in options.threads}
        exact = start("popart", 1, replace(work, variant="f32")).first() if work.variant in ("bf16", "mixed") else None
        measurements = [checked(work, threads, team, exact) for threads, team in teams.items()]

        for found in measurements:
            team = teams[found.threads]
            for number, runtime in product(range(options.rounds), runtimes):
                if work is LOAD:
                    found.add(runtime, start(runtime, found.threads).first().first_ms)
                elif work.requests and runtime != "fixed shape":
                    found.add(runtime, team[runtime].turn(work.turn_requests))
                    if runtime == "popart" and number == options.rounds // 2:
                        found.midway_bytes = team[runtime].status("VmHWM") * 1024
                else:
                    found.add(runtime, team[runtime].turn(TURN_SECONDS))
            found.peak_bytes = {runtime: worker.status("VmHWM") * 1024 for runtime, worker in team.items()}
            found.started_threads = team["popart"].status("Threads") - 1
            found.idle_ms = team["popart"].idle_ms() if work is LOAD and found.threads > 1 else None
            found.model_bytes = Path(folder, "model.onnx").stat().st_size if work.model else 0
        return measurements


def checked(work: Work, threads: int, team: dict[str, Worker], exact: First | None) -> Measurement:
    """A measurement with no turns yet, once every worker has a result that agrees with popart's."""
    found, firsts = Measurement(work, threads), {runtime: worker.first() for runtime, worker in team.items()}
    for runtime, first in firsts.items():
        found.versions[runtime] = first.version
        if first.result and (difference := disagreement(work, runtime, first.result, firsts["popart"].result)):
            sys.exit(f"{team[runtime].name} differs from popart: {difference}")
        if exact:
            found.errors[runtime] = distance(first.result, exact.result)
    return found


def disagreement(work: Work, runtime: str, result: list[float], ours: list[float]) -> str | None:
    if work.variant == "quantized":
        correlation = np.corrcoef(result, ours)[0, 1]
        return None if correlation >= LEAST_CORRELATIONS[runtime] else f"their correlation is {correlation:.2f}"
    if work.loudness_tolerance:
        result, ours = ([float(np.median(np.abs(it)))] for it in (result, ours))
    difference, limit = distance(result, ours), work.loudness_tolerance or TOLERANCES[work.variant]
    return None if difference <= limit else f"by {difference:.1e} of the largest element"


def distance(result: list[float], reference: list[float]) -> float:
    return float(np.nan_to_num(np.abs(np.subtract(result, reference)).max() / np.abs(reference).max(), nan=np.inf))


def main() -> None:
    names = [work.name for work in WORKS]
    parser = argparse.ArgumentParser("scripts/compare/run", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"all, or some of: {', '.join(names)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5, help="how many turns each runtime has")
    models = os.environ.get("POPART_MODELS", "target/compare/models")
    parser.add_argument("--models", type=Path, default=models, help="where ONNX files are kept (or POPART_MODELS)")
    parser.add_argument("--worker", type=Path, help="a build of benches/compare to use as it is")
    parser.add_argument("--publish", action="store_true", help="write the latest of every row into docs/, with a chart")
    options = parser.parse_args()
    if unknown := set(options.works) - set(names):
        parser.error(f"unknown work: {', '.join(sorted(unknown))}")
    if not all(0 < threads <= len(os.sched_getaffinity(0)) for threads in options.threads) or options.rounds < 1:
        parser.error("--threads must be from 1 to the number of cores, and --rounds at least 1")
    options.worker = options.worker or build()

    measurements: list[Measurement] = []
    for work in WORKS:
        if work.name in (options.works or names):
            for found in compare(work, options):
                if not measurements or table_head(measurements[-1]) != table_head(found):
                    print(f"\n{table_head(found)}")
                measurements.append(found)
                found.keep(KEPT)
                print(row(found), flush=True)
    print("", *dict.fromkeys(note for found in measurements for note in found.notes()), sep="\n")
    if options.publish:
        publish(recall(KEPT), Path("docs"))


if __name__ == "__main__":
    main()
