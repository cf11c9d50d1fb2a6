#!/usr/bin/env python3
"""Check that ONNX's checker accepts exported models, and that onnxruntime gives popart's results on them.

scripts/check_exports.py FOLDER...

Each folder has a model.onnx, and inputs and outputs of any sizes in sample*.safetensors. The file must refuse the inputs
in refused*.safetensors. `cargo test` leaves such folders in target/tmp/exports, and the `finetune` example writes one.
"""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from runtimes import Arrays, difference, run_onnxruntime
from safetensors.numpy import load_file

# The largest difference allowed, as a share of an output's largest value, by the type that ends a folder's name.
TOLERANCES = {".f16": 4e-3, ".bf16": 2e-2}
TOLERANCE = 1e-5


def stored(sample: Path, values: Iterable[onnx.ValueInfoProto]) -> Arrays:
    arrays = load_file(sample)
    return {it.name: arrays[it.name] for it in values if it.name in arrays}


def faults(folder: Path) -> Iterator[str]:
    path = folder / "model.onnx"
    graph = onnx.load(path).graph
    try:
        onnx.checker.check_model(path, full_check=True)
        run = run_onnxruntime(path, log_level=4)
    except Exception as error:  # noqa: BLE001 (their errors share no other class)
        yield str(error)
        return
    samples = sorted(folder.glob("sample*.safetensors"))
    if not samples:
        yield "there is no sample"
    for sample in [*samples, *folder.glob("refused*.safetensors")]:
        try:
            results = run(stored(sample, graph.input))
        except Exception as error:  # noqa: BLE001
            if sample in samples:
                yield f"{sample.stem}: {error}"
            continue
        if sample not in samples:
            yield f"{sample.stem} is accepted"
            continue
        for (name, ours), theirs in zip(stored(sample, graph.output).items(), results, strict=True):
            if (distance := difference([theirs], [ours])) > TOLERANCES.get(folder.suffix, TOLERANCE):
                yield f"{sample.stem}: {name} differs by {distance:.1e}"


def main() -> int:
    folders = [Path(argument) for argument in sys.argv[1:]]
    found = [f"{folder.name}: {fault}" for folder in folders for fault in faults(folder)]
    print(*found, f"{len(folders)} exports, {len(found)} faults", sep="\n")
    return int(bool(found) or not folders)


if __name__ == "__main__":
    sys.exit(main())
