#!/usr/bin/env python3
"""Check that the gpt2 command generates what transformers does, and that its training resumes with the same bits.

pip install torch transformers
cargo build --release -p gpt2
scripts/check_gpt2.py target/release/gpt2
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

PUBLISHED = "distilbert/distilgpt2"
PROMPTS = ["The meaning of life is", "Hello", "def main():\n    x = [1, 2,", "日本語の文章を", "- Café 😀 costs "]
LOGGING = os.environ | {"POPART_LOG_LEVEL": "info"}
SENTENCE = "The quick brown fox jumps over the lazy dog."


def check_generation(gpt2: str, source: str, prompts: list[str], tokens: int) -> str:
    model, tokenizer = GPT2LMHeadModel.from_pretrained(source), AutoTokenizer.from_pretrained(PUBLISHED)
    for prompt in prompts:
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=tokens, do_sample=False)[0]
        expected = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False) + "\n"
        options = ["--tokens", str(tokens)] + ([] if source == PUBLISHED else ["--model", source])
        run = subprocess.run([gpt2, "generate", prompt, *options], capture_output=True, check=False, env=LOGGING)
        found, compilations = run.stdout.decode(), run.stderr.count(b"compiling")
        assert run.returncode == 0, run.stderr.decode()
        assert compilations in (1, 2), f"{compilations} programs, where the prompt needs one and all other tokens one"
        assert found == expected, f"{found!r} isn't {expected!r}"
        print(f"the same for {tokens} tokens: {found!r}", flush=True)
    return found


def check_training(gpt2: str, folder: Path) -> None:
    """A small GPT-2 learns a sentence, once without stopping and once with a kill after its first checkpoint."""
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(n_embd=32, n_head=2, n_layer=1, n_positions=32)).save_pretrained(folder / "small")
    AutoTokenizer.from_pretrained(PUBLISHED).save_pretrained(folder / "small")
    (folder / "text").write_text(" ".join([SENTENCE] * 20))
    train = [gpt2, "train", str(folder / "text"), "--model", str(folder / "small"), "--learning-rate", "0.02"]
    train += ["--steps", "60", "--length", "16", "--output"]
    subprocess.run([*train, folder / "steady"], check=True)
    with subprocess.Popen([*train, folder / "resumed"], stderr=subprocess.PIPE) as process:
        assert process.stderr and any(b"saved" in line for line in process.stderr)
        process.kill()
    assert b"Resuming from step 20" in subprocess.check_output([*train, folder / "resumed"], stderr=subprocess.STDOUT)
    steady, resumed = ((folder / run / "model.safetensors").read_bytes() for run in ["steady", "resumed"])
    assert steady == resumed, "resuming gave other weights"
    assert SENTENCE[4:] in check_generation(gpt2, str(folder / "resumed"), [" The quick"], 12)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    check_generation(sys.argv[1], PUBLISHED, PROMPTS, 40)
    with tempfile.TemporaryDirectory() as scratch:
        check_training(sys.argv[1], Path(scratch))
