#!/usr/bin/env python3
"""Check that `popart run` gives onnxruntime's results on the real models that export_models.py makes.

scripts/compare_models.py POPART FOLDER [NAME]... [--device ipu-model] [--patterns none]
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from runtimes import Arrays, Runtime, difference, run_onnxruntime, run_popart

# The largest difference allowed, as a share of an output's largest value.
TOLERANCE = 1e-4

random = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def minilm(_: Runtime) -> Iterator[Arrays]:
    """Every row but the first ends in padding."""
    for batch, length in (1, 1), (1, 128), (3, 17), (8, 64), (2, 512):
        lengths = np.append(length, random.integers(1, length + 1, batch - 1))
        mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
        ids = random.integers(1000, 30_000, mask.shape) * mask
        yield {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def resnet18(_: Runtime) -> Iterator[Arrays]:
    for batch in 1, 3:
        yield {"images": normal(batch, 3, 224, 224)}


def distilgpt2(reference: Runtime) -> Iterator[Arrays]:
    """A prompt with an empty cache, and then the next tokens with the cache that came before."""
    names = [f"past.{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    ids, cache = random.integers(0, 50_000, (2, 9)), [normal(2, 12, 0, 64) for _ in names]
    for _ in range(3):
        past = cache[0].shape[2]
        positions = np.tile(np.arange(past, past + ids.shape[1]), (2, 1))
        mask = np.ones((2, past + ids.shape[1]), np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        inputs |= dict(zip(names, cache, strict=True))
        yield inputs
        logits, *cache = reference(inputs)
        ids = logits[:, -1:].argmax(-1)


def vit_base(_: Runtime) -> Iterator[Arrays]:
    yield {"images": normal(1, 3, 224, 224)}


def whisper_tiny(_: Runtime) -> Iterator[Arrays]:
    yield {"features": normal(1, 80, 3000) * 0.5, "input_ids": np.array([[50258, 50259, 50359, 50363]])}


MODELS: dict[str, Callable[[Runtime], Iterator[Arrays]]] = {
    cases.__name__: cases for cases in (minilm, resnet18, distilgpt2, vit_base, whisper_tiny)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("popart", type=Path, help="the command")
    parser.add_argument("folder", type=Path, help="where export_models.py put the models")
    parser.add_argument("names", nargs="*", help=f"some of {list(MODELS)}; all by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--patterns", default="default")
    arguments = parser.parse_args()

    failures = 0
    for name in arguments.names or MODELS:
        path = arguments.folder / f"{name}.onnx"
        reference = run_onnxruntime(path)
        ours = run_popart(arguments.popart, path, "--device", arguments.device, "--patterns", arguments.patterns)
        for inputs in MODELS[name](reference):
            error = difference(ours(inputs), reference(inputs))
            failures += error > TOLERANCE
            shape = str(list(next(iter(inputs.values())).shape))
            print(f"{name:14}{shape:20}{error:8.1e}  {'DIFFERS' if error > TOLERANCE else 'ok'}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
