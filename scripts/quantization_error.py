#!/usr/bin/env python3
"""Print the sizes and errors of docs/quantization.md.

scripts/quantization_error.py POPART MODELS

MODELS is the folder that export_models.py has filled. The text is the Python language reference, which comes with Python.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from runtimes import Arrays, run_onnxruntime, run_popart
from tokenizers import Tokenizer

SETTINGS = [("8", []), ("8", ["--float-activations"]), ("4", []), ("4", ["--float-activations"])]
SENTENCES = 256
# How many windows of text the decoder reads, and how many tokens each has.
WINDOWS, WINDOW = 16, 256


def sentences() -> list[str]:
    """The distinct sentences that are plain prose."""
    text = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    found = re.split(r"(?<=\.) ", text)
    return list(dict.fromkeys(it for it in found if re.fullmatch(r"[A-Z][A-Za-z ,-]{40,200}\.", it)))


class Encoder:
    """MiniLM's sentence embeddings."""

    file = "minilm.onnx"

    def __init__(self) -> None:
        tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
        tokenizer.enable_padding()
        encoded = tokenizer.encode_batch(sentences()[:SENTENCES])
        ids, self.mask = np.array([it.ids for it in encoded]), np.array([it.attention_mask for it in encoded])
        self.inputs: Arrays = {"input_ids": ids, "attention_mask": self.mask, "token_type_ids": np.zeros_like(ids)}

    def reduce(self, states: np.ndarray) -> np.ndarray:
        sums = (states * self.mask[..., None]).sum(1, dtype=np.float64)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def describe(self, found: np.ndarray, exact: np.ndarray) -> str:
        cosines = (found * exact).sum(1)
        return f"mean cosine {cosines.mean():.5f}, least {cosines.min():.5f}"


class Decoder:
    """distilgpt2's predictions of each next token."""

    file = "distilgpt2.onnx"

    def __init__(self) -> None:
        tokens = Tokenizer.from_pretrained("distilbert/distilgpt2").encode(" ".join(sentences())).ids
        self.ids = ids = np.array(tokens[: WINDOWS * WINDOW]).reshape(WINDOWS, WINDOW)
        past = np.zeros((WINDOWS, 12, 0, 64), np.float32)
        positions = np.tile(np.arange(WINDOW), (WINDOWS, 1))
        self.inputs: Arrays = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}
        self.inputs |= {f"past.{layer}.{part}": past for layer in range(6) for part in ("key", "value")}

    def reduce(self, logits: np.ndarray) -> tuple[np.ndarray, float]:
        losses = []
        for scores, ids in zip(logits, self.ids, strict=True):
            scores = scores[:-1] - scores[:-1].max(1, keepdims=True)
            losses.append(np.log(np.exp(scores).sum(1)) - scores[np.arange(WINDOW - 1), ids[1:]])
        return logits.argmax(2), float(np.exp(np.mean(losses)))

    def describe(self, found: tuple[np.ndarray, float], exact: tuple[np.ndarray, float]) -> str:
        return f"perplexity {found[1]:.2f}, same next token {(found[0] == exact[0]).mean():.1%}"


def main(popart: Path, models: Path) -> None:
    tasks: list[Any] = [Encoder(), Decoder()]
    for task in tasks:
        path = models / task.file
        exact = task.reduce(run_onnxruntime(path)(task.inputs)[0])
        print(f"{task.file}: {path.stat().st_size / 1e6:.1f} MB, {task.describe(exact, exact)}", flush=True)
        for bits, flags in SETTINGS:
            with tempfile.TemporaryDirectory() as folder:
                written = Path(folder) / task.file
                subprocess.run([popart, "quantize", path, written, "--bits", bits, *flags], check=True)
                print(f"  {bits} bits {' '.join(flags)}: {written.stat().st_size / 1e6:.1f} MB")
                runtimes = {
                    "popart": run_popart(popart, path, "--quantize", bits, *flags),
                    "onnxruntime": run_onnxruntime(written),
                }
                for name, run in runtimes.items():
                    print(f"    {name}: {task.describe(task.reduce(run(task.inputs)[0]), exact)}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
