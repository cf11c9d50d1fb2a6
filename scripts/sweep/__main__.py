"""Times every ONNX operator beside onnxruntime, and every op of popart::ops beside PyTorch, and prints the worst first.

It fails if a result is wrong, if an operator has no row, or with --growth if an op outgrows its job.
"""

import argparse
import json
import re
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

from . import operators, ops, report
from .measure import Bench, Recipe, Row

ROOT = Path(__file__).resolve().parents[2]
KINDS = ["small", "large", "thin", "odd"]
SUITES = {"onnx": "ONNX's operators", "ops": "`popart::ops`", "gradients": "The same with their gradients"}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/sweep/run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OP", help="such as TopK, topk or 'Reduce.*' [default: all]")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.02, help="the length of a turn")
    parser.add_argument("--worst", type=int, default=10, help="how many rows of each suite to print")
    parser.add_argument("--growth", action="store_true", help="compare each op at the usual size and at ten times it")
    parser.add_argument("--profile", default="release", help="the Cargo profile in which to build the worker")
    parser.add_argument("--worker", type=Path, help="a build of `cargo build --bench sweep`, to use instead")
    parser.add_argument("--json", type=Path, help="also write every row to this file")
    parser.add_argument("--publish", action="store_true", help="rewrite the figures in docs/performance.md")
    return parser.parse_args()


def build_worker(profile: str) -> Path:
    command = ["cargo", "build", "--profile", profile, "--bench", "sweep", "--message-format=json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    return next(Path(it["executable"]) for it in messages if it.get("executable") and it["target"]["name"] == "sweep")


def recipes(suite: str, worker: Path, names: list[str]) -> dict[str, Recipe]:
    every = operators.RECIPES if suite == "onnx" else ops.recipes(worker, with_gradients=suite == "gradients")
    return {op: every[op] for op in sorted(every) if not names or any(re.fullmatch(name, op) for name in names)}


def growth(bench: Bench, op: str, recipe: Recipe) -> Row:
    usual, larger = (bench.measure(op, recipe, "usual", scale) for scale in (1, 10))
    return replace(larger, fault=report.growth_fault(usual, larger))


def main() -> None:
    options = arguments()
    worker = options.worker or build_worker(options.profile)
    if missing := operators.without_recipes(ROOT / "docs" / "onnx-ops.md"):
        sys.exit(f"these operators have no row in scripts/sweep/operators: {', '.join(missing)}")

    suites: dict[str, list[Row]] = {}
    for suite in options.suites:
        rows = suites[SUITES[suite]] = []
        for op, recipe in recipes(suite, worker, options.names).items():
            if sys.stderr.isatty():
                print(f"\r\033[K{op}", end="\r", file=sys.stderr)
            for seed in options.seeds:
                bench = Bench(worker, options.threads, seed, options.seconds)
                if options.growth:
                    rows.append(growth(bench, op, recipe))
                else:
                    rows += [bench.measure(op, recipe, kind) for kind in options.kinds]
    every = [row for rows in suites.values() for row in rows]
    if not every:
        sys.exit(f"no op is called {' or '.join(options.names)}")

    print(figures := report.figures(suites, options.worst))
    if options.json:
        options.json.write_text(json.dumps({title: list(map(asdict, rows)) for title, rows in suites.items()}))
    if faults := [f"{row.op}, {row.kind}, {row.description}: {row.fault}" for row in every if row.fault]:
        sys.exit("\n".join(["", f"{len(faults)} rows failed:", *faults]))
    if options.publish:
        report.publish(ROOT / "docs" / "performance.md", figures)


main()
