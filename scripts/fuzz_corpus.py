#!/usr/bin/env python3
"""Turn the cases that `scripts.onnx_cases` writes into a corpus for the fuzzer.

scripts/fuzz_corpus.py CASES CORPUS

Each model gets its inputs as initializers, so that it runs by itself and the fuzzer can change them too.
"""

import sys
from pathlib import Path

import onnx

MAX_BYTES = 3000


def main(cases: Path, corpus: Path) -> None:
    corpus.mkdir(parents=True, exist_ok=True)
    for path in cases.rglob("model.onnx"):
        model = onnx.load(path)
        defaults = {it.name for it in model.graph.initializer}
        for index, declared in enumerate(it for it in model.graph.input if it.name not in defaults):
            tensor = onnx.load_tensor(path.parent / f"test_data_set_0/input_{index}.pb")
            tensor.name = declared.name
            model.graph.initializer.append(tensor)
        for field in "input", "value_info":
            model.graph.ClearField(field)
        for output in model.graph.output:
            output.ClearField("type")
        if model.ByteSize() <= MAX_BYTES:
            onnx.save(model, corpus / f"{path.parent.name}.onnx")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
