#!/usr/bin/env python3
"""Check that ONNX's checker accepts exported models, and that onnxruntime gives popart's results on them.

scripts/check_exports.py FOLDER...

Each folder has a model.onnx, and its inputs and outputs in sample.safetensors. `cargo test` leaves such folders in
target/tmp/exports, and the `finetune` example writes one.
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import onnx
from runtimes import Arrays, difference, run_onnxruntime
from safetensors.numpy import load_file

# The largest difference allowed, as a share of an output's largest value, by the type that ends a folder's name.
TOLERANCES = {".f16": 4e-3, ".bf16": 2e-2}
TOLERANCE = 1e-5


def faults(folder: Path) -> list[str]:
    sample = load_file(folder / "sample.safetensors")

    def stored(values: Iterable[onnx.ValueInfoProto]) -> Arrays:
        return {it.name: sample[it.name] for it in values}

    path = folder / "model.onnx"
    graph = onnx.load(path).graph
    try:
        onnx.checker.check_model(path, full_check=True)
        results = run_onnxruntime(path)(stored(graph.input))
    except Exception as error:  # noqa: BLE001 (their errors share no other class)
        return [str(error)]
    pairs = zip(stored(graph.output).items(), results, strict=True)
    errors = {name: difference([theirs], [ours]) for (name, ours), theirs in pairs}
    limit = TOLERANCES.get(folder.suffix, TOLERANCE)
    return [f"{name} differs by {error:.1e}" for name, error in errors.items() if error > limit]


def main() -> int:
    folders = [Path(argument) for argument in sys.argv[1:]]
    found = [f"{folder.name}: {fault}" for folder in folders for fault in faults(folder)]
    print(*found, f"{len(folders)} exports, {len(found)} faults", sep="\n")
    return int(bool(found) or not folders)


if __name__ == "__main__":
    sys.exit(main())
