#!/usr/bin/env python3
"""Train beside PyTorch from the same weights, and compare the losses and the peak memory.

pip install torch safetensors numpy
cargo build --release --example train_models
scripts/compare_training.py target/release/examples/train_models [losses|memory]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

OPTIMIZERS = ["sgd", "adam", "adamw", "adamax", "lamb", "rmsprop", "adagrad", "adadelta"]
INPUT_SHAPES = {"mlp": (32, 64), "convnet": (16, 3, 8, 8), "transformer": (4, 16), "large-transformer": (8, 128)}
PYTORCH = [sys.executable, str(Path(__file__).with_name("torch_training.py"))]
TOLERANCE = 1e-3


def write_batches(folder: Path, model: str, steps: int) -> None:
    """Random inputs, and labels that can be learnt from them."""
    random, shape = np.random.default_rng(0), INPUT_SHAPES[model]
    batches: dict[str, np.ndarray] = {}
    for i in range(steps):
        if model.endswith("transformer"):
            tokens = random.integers(32, size=shape)
            batches |= {f"x{i}": tokens, f"labels{i}": (tokens * 7 + 3) % 256}
        else:
            x = random.standard_normal(shape, np.float32)
            batches |= {f"x{i}": x, f"labels{i}": x.reshape(len(x), 4, -1).sum(-1).argmax(-1)}
    save_file(batches, folder / "batches.safetensors")


def run(*command: str | Path) -> tuple[np.ndarray, float]:
    """A row of losses for each optimiser, and the most MiB that the process had resident."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        losses = [json.loads(line) for line in process.stdout]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return np.array(losses), usage.ru_maxrss / 1024


def losses_agree(popart: str, folder: Path) -> bool:
    print("| Model | Optimiser | First loss | Last loss | Largest difference in loss | In the last weights, RMS |")
    print("|---|---|---|---|---|---|")
    agree = True
    for model in ["mlp", "convnet", "transformer"]:
        write_batches(folder, model, 50)
        ours, _ = run(popart, folder, model, "off", *OPTIMIZERS)
        theirs, _ = run(*PYTORCH, folder, model, *OPTIMIZERS)
        for name, found, expected in zip(OPTIMIZERS, ours, theirs, strict=True):
            checkpoint, weights = (load_file(folder / f"{prefix}{name}.safetensors") for prefix in ["", "torch-"])
            drift = np.sqrt(np.mean(np.concatenate([(checkpoint[key] - weights[key]).ravel() for key in weights]) ** 2))
            gap = np.abs(found - expected).max()
            print(f"| {model} | {name} | {found[0]:.3f} | {found[-1]:.3f} | {gap:.1e} | {drift:.1e} |", flush=True)
            agree &= bool(gap < TOLERANCE and drift < TOLERANCE)
    return agree


def memory_is_lower(popart: str, folder: Path) -> bool:
    model = "large-transformer"
    write_batches(folder, model, 4)
    ours = {choice: run(popart, folder, model, choice, "adam") for choice in ["off", "marked", "automatic"]}
    (expected, peak), (_, idle) = run(*PYTORCH, folder, model, "adam"), run(*PYTORCH, folder, model)
    print("| Process | Peak MiB |\n|---|---|")
    print(f"| PyTorch | {peak:.0f} |\n| PyTorch, less what importing it takes | {peak - idle:.0f} |")
    for choice, (_, mebibytes) in ours.items():
        print(f"| popart, recomputation {choice} | {mebibytes:.0f} |")
    return ours["off"][1] < peak and all(np.abs(found - expected).max() < TOLERANCE for found, _ in ours.values())


if __name__ == "__main__":
    checks = {"losses": losses_agree, "memory": memory_is_lower}
    if len(sys.argv) < 2 or not checks.keys() >= set(sys.argv[2:]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        failed = [name for name in sys.argv[2:] or checks if not checks[name](sys.argv[1], Path(scratch))]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
