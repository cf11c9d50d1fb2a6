#!/usr/bin/env python3
"""Fetch or export the real models that compare_models.py and compare/run use.

pip install torch torchvision transformers timm onnx onnxruntime onnxruntime-genai onnx-ir
scripts/export_models.py FOLDER [NAME]...    (no names: those that compare_models.py checks)
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import timm
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.optimizer import optimize_model
from torch import nn

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

Axes = dict[str, dict[int, str]]


class Adapter(nn.Module):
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


def export_decoder(gpt: Any, path: Path, layers: int, heads: int) -> None:
    """A language model that takes and gives its cache, whose heads have 64 elements."""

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

    parts = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    ids = torch.ones(1, 2, dtype=torch.int64)
    inputs = {"input_ids": ids, "attention_mask": torch.ones(1, 5, dtype=torch.int64), "position_ids": ids + 2}
    axes = {name: {0: "batch", 1: "total" if name == "attention_mask" else "length"} for name in inputs}
    inputs |= {f"past.{part}": torch.randn(1, heads, 3, 64) for part in parts}
    axes |= {f"past.{part}": {0: "batch", 2: "past"} for part in parts}
    export(Adapter(gpt, step), path, inputs, ["logits", *(f"present.{part}" for part in parts)], axes)


def distilgpt2(path: Path) -> None:
    gpt = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    export_decoder(gpt, path, gpt.config.n_layer, gpt.config.n_head)


def smollm2(path: Path) -> None:
    llama = transformers.LlamaForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    export_decoder(llama, path, llama.config.num_hidden_layers, llama.config.num_key_value_heads)


def export_tagger(recurrent: Any, path: Path) -> None:
    """Two bidirectional layers of 256 between an embedding and a classifier, with random weights."""
    torch.manual_seed(0)
    inner = recurrent(128, 256, num_layers=2, bidirectional=True, batch_first=True)
    layers = nn.ModuleList([nn.Embedding(5000, 128), inner, nn.Linear(512, 20)])
    tagger = Adapter(layers, lambda layers, ids: layers[2](layers[1](layers[0](ids))[0]))
    export(tagger, path, {"ids": torch.ones(1, 9, dtype=torch.int64)}, ["tags"], {"ids": {1: "length"}})


def lstm(path: Path) -> None:
    export_tagger(nn.LSTM, path)


def gru(path: Path) -> None:
    export_tagger(nn.GRU, path)


def detector(path: Path) -> None:
    """A box and 80 scores for each cell of a MobileNetV2's features, with random weights. About 3% go on to NMS."""

    def detect(net: Any, image: torch.Tensor, least: float) -> Any:
        cells = net[1](net[0](image)[0]).flatten(2)[0].T
        boxes = torch.cat([centres - 40 * cells[:, :2].sigmoid(), centres + 40 * cells[:, 2:4].sigmoid()], 1)
        scores, labels = cells[:, 4:].sigmoid().max(1)
        boxes, scores, labels = (part[scores > least] for part in (boxes, scores, labels))
        kept = torchvision.ops.nms(boxes, scores, 0.45)
        return boxes[kept], scores[kept], labels[kept]

    torch.manual_seed(0)
    image, centres = torch.randn(1, 3, 640, 640), torch.cartesian_prod(*[torch.arange(4.0, 640, 8)] * 2)
    features = timm.create_model("mobilenetv2_100", features_only=True, out_indices=[2])
    torch.optim.swa_utils.update_bn([image], features)
    net = nn.ModuleList([features, nn.Conv2d(32, 84, 3, padding=1)]).eval()
    least = float(net[1](net[0](image)[0])[0, 4:].sigmoid().amax(0).quantile(0.97).detach())
    model = Adapter(net, lambda net, image: detect(net, image, least))
    export(model, path, {"image": image}, ["boxes", "scores", "labels"], {})


def ssdlite(path: Path) -> None:
    """With random weights, and batch norms that are fitted to noise."""
    torch.manual_seed(0)
    net = torchvision.models.detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=21, score_thresh=0.1
    )
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, 320, 320)], net.backbone)
    model = Adapter(net, lambda net, image: tuple(net(list(image))[0][part] for part in ("scores", "boxes", "labels")))
    export(model, path, {"image": torch.randn(1, 3, 320, 320)}, ["scores", "boxes", "labels"], {})


def unet3d(path: Path) -> None:
    """Two levels of 16 and 32 channels, with instance norms as in nnU-Net, and random weights."""

    def layers(*steps: tuple[int, int, int]) -> list[Any]:
        convolutions = [nn.Conv3d(channels, filters, 3, stride, 1) for channels, filters, stride in steps]
        return [it for conv in convolutions for it in (conv, norm(conv.out_channels), nn.LeakyReLU())]

    def segment(parts: Any, volume: torch.Tensor) -> Any:
        fine = parts[0](volume)
        return parts[2](torch.cat([fine, parts[1](fine)], 1))

    torch.manual_seed(0)
    norm = partial(nn.InstanceNorm3d, affine=True)
    parts = [
        layers((1, 16, 1), (16, 16, 1)),
        [*layers((16, 32, 2), (32, 32, 1)), nn.ConvTranspose3d(32, 16, 2, stride=2)],
        [*layers((32, 16, 1)), nn.Conv3d(16, 2, 1)],
    ]
    model = Adapter(nn.ModuleList(nn.Sequential(*part) for part in parts), segment)
    export(model, path, {"volume": torch.randn(1, 1, 48, 48, 48)}, ["scores"], {})


def deeplab(path: Path) -> None:
    """DeepLabV3 on MobileNetV3, with random weights and batch norms that are fitted to noise."""
    torch.manual_seed(0)
    net = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None)
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, 384, 384)], net)
    model = Adapter(net, lambda net, image: net(image)["out"])
    export(model, path, {"image": torch.randn(1, 3, 384, 384)}, ["scores"], {})


def piper(path: Path) -> None:
    path.symlink_to(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))


def kokoro(path: Path) -> None:
    path.symlink_to(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))


def made(make: Callable[[Path], None], folder: Path) -> Path:
    path = folder / f"{make.__name__}.onnx"
    if not path.exists():
        make(path)
    return path


def loaded(make: Callable[[Path], None], beside: Path) -> Any:
    return onnx.load(made(make, beside.parent))


def quantize_statically(model: Any, path: Path, samples: list[dict[str, Any]], **options: Any) -> None:
    rest = iter(samples)
    reader = SimpleNamespace(get_next=lambda: next(rest, None))
    quantization.quantize_static(model, path, reader, activation_type=quantization.QuantType.QUInt8, **options)


def minilm_f16(path: Path) -> None:
    onnx.save(convert_float_to_float16(loaded(minilm, path), keep_io_types=True), path)


def minilm_int8(path: Path) -> None:
    path.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))


def minilm_qdq(path: Path) -> None:
    batches = np.random.default_rng(0).integers(1000, 20000, (4, 1, 128))
    samples = [{"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0} for ids in batches]
    quantize_statically(loaded(minilm, path), path, samples, op_types_to_quantize=["MatMul", "Gather"])


def quantize_to_4_bits(path: Path, accuracy_level: int | None) -> None:
    quantizer = MatMulNBitsQuantizer(
        loaded(minilm, path), block_size=32, is_symmetric=True, accuracy_level=accuracy_level
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def minilm_q4(path: Path) -> None:
    quantize_to_4_bits(path, None)


def minilm_q4_int8(path: Path) -> None:
    quantize_to_4_bits(path, 4)


def minilm_optimized(path: Path) -> None:
    optimize_model(loaded(minilm, path), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))


def quantize_classifier(model: Any, path: Path, form: str) -> None:
    images = np.random.default_rng(0).standard_normal((3, 1, 3, 224, 224), np.float32)
    samples = [{"images": image} for image in images]
    quantize_statically(model, path, samples, quant_format=quantization.QuantFormat[form], per_channel=True)


def resnet18_qdq(path: Path) -> None:
    quantize_classifier(loaded(resnet18, path), path, "QDQ")


def resnet18_qoperator(path: Path) -> None:
    quantize_classifier(loaded(resnet18, path), path, "QOperator")


def resnet50_qdq(path: Path) -> None:
    quantize_classifier(loaded(resnet50, path), path, "QDQ")


def mobilenet_v2_qdq(path: Path) -> None:
    quantize_classifier(loaded(mobilenet_v2, path), path, "QDQ")


def smollm2_int8(path: Path) -> None:
    quantization.quantize_dynamic(loaded(smollm2, path), path)


def smollm2_int4(path: Path) -> None:
    with TemporaryDirectory() as folder:
        options = [
            "-m",
            SMOLLM2,
            "-p",
            "int4",
            "-e",
            "cpu",
            "-o",
            folder,
            "-c",
            folder,
            "--extra_options",
            "hf_token=false",
        ]
        # The builder imports PyTorch too late for a conda build of it to find its C++ library.
        run = "import torch, runpy; runpy.run_module('onnxruntime_genai.models.builder', run_name='__main__')"
        subprocess.run([sys.executable, "-c", run, *options], check=True, stdout=subprocess.DEVNULL)
        onnx.save(onnx.load(Path(folder, "model.onnx")), path)


def kokoro_int8(path: Path) -> None:
    path.symlink_to(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"))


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
    checked = (minilm, resnet18, resnet50, mobilenet_v2, distilgpt2, vit_base, whisper_tiny)
    streams = (smollm2, lstm, gru, detector, piper, kokoro)
    encoders = (minilm_int8, minilm_qdq, minilm_q4, minilm_q4_int8, minilm_optimized)
    classifiers = (resnet18_qdq, resnet18_qoperator, resnet50_qdq, mobilenet_v2_qdq)
    others = (ssdlite, unet3d, deeplab, minilm_f16, smollm2_int8, smollm2_int4, kokoro_int8)
    for make in (*checked, *streams, *encoders, *classifiers, *others):
        if make.__name__ in names if names else make in checked:
            made(make, folder)


if __name__ == "__main__":
    main()
