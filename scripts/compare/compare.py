"""Takes turns with popart's peers on the same work, checks that the results agree, and prints the ratios."""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from report import Measurement, publish, row, table_head
from workers import Worker, build
from works import LOAD, WORKS, Work

TURN_SECONDS = 0.25
# How far a result may be from popart's, as a share of its largest element.
TOLERANCES = {"f32": 2e-4, "avx2": 2e-4, "bf16": 6e-2}


def measure(work: Work, threads: int, folder: Path, options: argparse.Namespace) -> Measurement:
    found = Measurement(work, threads)
    runtimes = ["popart", *work.peers, *(["peak"] if work.gflop else [])]

    def start(runtime: str, work: Work = work) -> Worker:
        return Worker(runtime, work, folder, threads, options.worker)

    with ExitStack() as stack:
        workers = {runtime: stack.enter_context(start(runtime)) for runtime in runtimes}
        for _ in range(options.rounds):
            for runtime, worker in workers.items():
                if work is LOAD:
                    with start(runtime) as fresh:
                        found.add(runtime, fresh.first_ms)
                else:
                    found.add(runtime, worker.turn(TURN_SECONDS / (5 if runtime == "peak" else 1)))
        ours = workers["popart"]
        for runtime, worker in workers.items():
            found.versions[runtime] = worker.version
            found.peak_bytes[runtime] = worker.status("VmHWM") * 1024
            if worker.result and (difference := distance(worker.result, ours.result)) > TOLERANCES[work.variant]:
                sys.exit(f"{worker.name} differs from popart by {difference:.1e} of the largest element")
        found.started_threads = ours.status("Threads") - 1
        found.model_bytes = (folder / "model.onnx").stat().st_size if work.model else 0
        if work.variant == "bf16":
            with start("popart", next(plain for plain in WORKS if work.name == f"{plain.name}-bf16")) as exact:
                found.errors = {runtime: distance(worker.result, exact.result) for runtime, worker in workers.items()}
    return found


def distance(result: list[float], reference: list[float]) -> float:
    return float(np.nan_to_num(np.abs(np.subtract(result, reference)).max() / np.abs(reference).max(), nan=np.inf))


def main() -> None:
    names = [work.name for work in WORKS]
    parser = argparse.ArgumentParser("scripts/compare/run", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"all, or some of: {', '.join(names)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7, help="how many turns each runtime has")
    parser.add_argument("--models", type=Path, default=Path("target/compare/models"), help="where ONNX files are kept")
    parser.add_argument("--worker", type=Path, help="a build of benches/compare to use as it is")
    parser.add_argument("--publish", action="store_true", help="write the figures and the chart into docs/")
    options = parser.parse_args()
    if unknown := set(options.works) - set(names):
        parser.error(f"unknown work: {', '.join(sorted(unknown))}")
    if options.publish and options.works:
        parser.error("--publish takes all the work")
    options.worker = options.worker or build()

    measurements = []
    print(table_head())
    for work in WORKS:
        if work.name in (options.works or names):
            folder = Path("target/compare/works") / work.name
            work.prepare(folder, options.models)
            for threads in options.threads:
                measurements.append(measure(work, threads, folder, options))
                print(row(measurements[-1]), flush=True)
    print("", *dict.fromkeys(note for found in measurements for note in found.notes()), sep="\n")
    if options.publish:
        publish(measurements, Path("docs"))


if __name__ == "__main__":
    main()
