#!/usr/bin/env python3
"""Fetch or export the real models that compare_models.py and compare/run use.

pip install torch transformers timm onnx
scripts/export_models.py FOLDER [NAME]...
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from huggingface_hub import hf_hub_download

Axes = dict[str, dict[int, str]]


class Adapter(torch.nn.Module):
    """A model behind a function that takes and gives plain tensors."""

    def __init__(self, model: Any, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def export(model: Any, path: Path, inputs: dict[str, torch.Tensor], outputs: list[str], axes: Axes) -> None:
    options = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes, "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(model.eval(), tuple(inputs.values()), str(path), dynamo=False, **options)


def minilm(path: Path) -> None:
    path.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def export_classifier(model: Any, path: Path) -> None:
    export(model, path, {"images": torch.randn(1, 3, 224, 224)}, ["logits"], {"images": {0: "batch"}})


def resnet18(path: Path) -> None:
    export_classifier(timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True), path)


def resnet50(path: Path) -> None:
    export_classifier(timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True), path)


def mobilenet_v2(path: Path) -> None:
    """Its weights are random, and its batch norms are fitted to noise so that the activations keep their size."""
    torch.manual_seed(0)
    model = timm.create_model("mobilenetv2_100")
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 224, 224)], model)
    export_classifier(model, path)


def vit_base(path: Path) -> None:
    vit = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    export_classifier(Adapter(vit, lambda vit, images: vit(images).logits), path)


def distilgpt2(path: Path) -> None:
    def step(gpt: Any, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        total = mask.shape[1]
        is_seen = (torch.arange(total) <= torch.arange(total - ids.shape[1], total)[:, None]) & (
            mask[:, None, None] > 0
        )
        bias = torch.where(is_seen, 0.0, torch.finfo(torch.float32).min)
        logits = gpt(ids, attention_mask=bias, position_ids=positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    gpt = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    parts = [f"{layer}.{part}" for layer in range(gpt.config.n_layer) for part in ("key", "value")]
    ids = torch.ones(1, 2, dtype=torch.int64)
    inputs = {"input_ids": ids, "attention_mask": torch.ones(1, 5, dtype=torch.int64), "position_ids": ids + 2}
    axes = {name: {0: "batch", 1: "total" if name == "attention_mask" else "length"} for name in inputs}
    inputs |= {f"past.{part}": torch.randn(1, 12, 3, 64) for part in parts}
    axes |= {f"past.{part}": {0: "batch", 2: "past"} for part in parts}
    export(Adapter(gpt, step), path, inputs, ["logits", *(f"present.{part}" for part in parts)], axes)


def whisper_tiny(path: Path) -> None:
    def transcribe(whisper: Any, features: torch.Tensor, ids: torch.Tensor) -> Any:
        return whisper(features, decoder_input_ids=ids, decoder_attention_mask=causal, use_cache=False).logits

    causal = torch.full((1, 1, 4, 4), torch.finfo(torch.float32).min).triu(1)
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    inputs = {"features": torch.randn(1, 80, 3000), "input_ids": torch.ones(1, 4, dtype=torch.int64)}
    export(Adapter(whisper, transcribe), path, inputs, ["logits"], {})


def main() -> None:
    folder, names = Path(sys.argv[1]), sys.argv[2:]
    folder.mkdir(parents=True, exist_ok=True)
    for make in (minilm, resnet18, resnet50, mobilenet_v2, distilgpt2, vit_base, whisper_tiny):
        path = folder / f"{make.__name__}.onnx"
        if not path.exists() and (not names or make.__name__ in names):
            make(path)


if __name__ == "__main__":
    main()
