#!/usr/bin/env python3
"""Check that the gpt2 command generates and trains as transformers does, and that it resumes with the same bits.

pip install torch transformers
cargo build --release -p gpt2
scripts/check_gpt2.py target/release/gpt2
"""

import math
import os
import re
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


def check_generation(gpt2: str, source: str, prompts: list[str], tokens: int) -> None:
    model = GPT2LMHeadModel.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(PUBLISHED)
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


def save(model: GPT2LMHeadModel, folder: Path) -> str:
    model.save_pretrained(folder, max_shard_size="80MB")
    AutoTokenizer.from_pretrained(PUBLISHED).save_pretrained(folder)
    return str(folder)


def small_model(dropout: float) -> GPT2LMHeadModel:
    torch.manual_seed(0)
    dropouts = {"attn_pdrop": dropout, "embd_pdrop": dropout, "resid_pdrop": dropout}
    return GPT2LMHeadModel(GPT2Config(n_embd=32, n_head=2, n_layer=1, n_positions=32, **dropouts))


def check_halves_in_shards(gpt2: str, folder: Path) -> None:
    for name, half in [("f16", torch.float16), ("bf16", torch.bfloat16)]:
        source = save(GPT2LMHeadModel.from_pretrained(PUBLISHED, dtype=half), folder / name)
        assert len(list((folder / name).glob("*.safetensors"))) > 1
        check_generation(gpt2, source, PROMPTS[:1], 10)


def check_losses(gpt2: str, folder: Path) -> None:
    """A text of one passage and a model without dropout leave nothing to chance."""
    model, steps, warm_up, rate = small_model(dropout=0), 20, 2, 0.01
    (folder / "sentence").write_text(SENTENCE)
    train = [gpt2, "train", str(folder / "sentence"), "--model", save(model, folder / "plain"), "--save-every", "5"]
    train += ["--steps", str(steps), "--learning-rate", str(rate), "--output", str(folder / "tuned")]
    log = subprocess.check_output(train, stderr=subprocess.STDOUT, text=True)
    found = [float(loss) for loss in re.findall(r"loss ([\d.]+)", log)]

    def factor(step: int) -> float:
        progress = (step - warm_up) / (steps - warm_up)
        return (step + 1) / warm_up if step < warm_up else 0.55 + 0.45 * math.cos(math.pi * progress)

    matrices, vectors = ([it for it in model.parameters() if it.dim() == rank] for rank in [2, 1])
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    ids, losses = AutoTokenizer.from_pretrained(PUBLISHED)(SENTENCE, return_tensors="pt")["input_ids"], []
    for _ in range(steps):
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    assert all(abs(a - b) < 1e-3 for a, b in zip(found, losses[4::5], strict=True)), f"{found} isn't {losses[4::5]}"
    print(f"the same losses: {found}", flush=True)
    check_generation(gpt2, str(folder / "tuned"), ["The quick"], 8)


def check_resuming(gpt2: str, folder: Path) -> None:
    """One run doesn't stop, and the other is killed after its first checkpoint."""
    (folder / "text").write_text(" ".join([SENTENCE] * 20))
    train = [gpt2, "train", str(folder / "text"), "--model", save(small_model(dropout=0.1), folder / "noisy")]
    train += ["--steps", "40", "--length", "16", "--output"]
    subprocess.run([*train, folder / "steady"], check=True)
    with subprocess.Popen([*train, folder / "resumed"], stderr=subprocess.PIPE) as process:
        assert process.stderr and any(b"saved" in line for line in process.stderr)
        process.kill()
    assert b"Resuming from step 20" in subprocess.check_output([*train, folder / "resumed"], stderr=subprocess.STDOUT)
    steady, resumed = ((folder / run / "model.safetensors").read_bytes() for run in ["steady", "resumed"])
    assert steady == resumed, "resuming gave other weights"
    print("the same weights after a kill")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    check_generation(sys.argv[1], PUBLISHED, PROMPTS, 40)
    for check in [check_halves_in_shards, check_losses, check_resuming]:
        with tempfile.TemporaryDirectory() as scratch:
            check(sys.argv[1], Path(scratch))
