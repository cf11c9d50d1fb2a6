"""The work that is compared, and the files that every runtime reads for it.

A work's folder has `inputs.safetensors`, whose names are positions, and `model.onnx` or `weights.safetensors` or both.
A stream has a file like the first for each of its requests: `0.safetensors`, `1.safetensors` and so on.
"""

import os
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import networks
import numpy as np
import onnx.parser
import streams
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file
from streams import Array, Random, Requests

PROCESSOR = dict(re.findall(r"^(\w[\w ]*?)\s*: (.*?)\s*$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
HAS_AVX512 = "avx512f" in PROCESSOR.get("flags", "")


@dataclass(frozen=True)
class Work:
    name: str
    title: str
    kind: str
    """What a worker is told to do."""
    peers: tuple[str, ...]
    inputs: Callable[[Random], list[Array]]
    model: str | None = None
    """One of export_models.py's, or a graph in ONNX's text form."""
    weights: networks.Shapes | str | None = None
    """The shapes of random ones, or a model on the Hugging Face hub."""
    gflop: float | None = None
    """Twice the multiply-adds of its products and direct convolutions."""
    variant: str = "f32"
    requests: Requests | None = None
    turn_requests: int = 0
    """How many requests of a stream make one turn."""
    loudness_tolerance: float | None = None
    """It has one if rounding errors change its result throughout, so that only the loudness of that compares."""
    filter_scale: float = 1
    """Batch norm undoes it, so larger filters only take shorter steps. A deep net's first long ones are chaotic."""
    norm_shift: float = 0
    """With fewer units cut off at zero, a deep net doesn't amplify its rounding errors until runtimes disagree."""

    def prepare(self, folder: Path, models: Path, rounds: int) -> None:
        random = np.random.default_rng(0)
        save_inputs(self.inputs(random), folder / "inputs.safetensors")
        if self.requests:
            for number in range(1 + rounds * self.turn_requests):
                save_inputs(self.requests(random, number), folder / f"{number}.safetensors")
        if isinstance(self.weights, str):
            (folder / "weights.safetensors").symlink_to(hf_hub_download(self.weights, "model.safetensors"))
        elif self.weights:
            weights = {name: initial(random, shape) for name, shape in self.weights.items()}
            weights |= {name: it * np.float32(self.filter_scale) for name, it in weights.items() if it.ndim == 4}
            # A norm's weight is the only one that is a vector.
            for name in [name for name, it in weights.items() if name.endswith(".weight") and it.ndim == 1]:
                weights[name] += 1
                weights[name.removesuffix("weight") + "bias"] += self.norm_shift
            save_file(weights, folder / "weights.safetensors")
        if self.model and self.model.isidentifier():
            (folder / "model.onnx").symlink_to(exported(self.model, models))
        elif self.model:
            onnx.save(
                onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {self.model}'), folder / "model.onnx"
            )


def save_inputs(inputs: list[Array], path: Path) -> None:
    save_file({f"{place:03}": array for place, array in enumerate(inputs)}, path)


def exported(name: str, models: Path) -> Path:
    path = models.absolute() / f"{name}.onnx"
    if not path.exists():
        subprocess.run(
            [os.environ["POPART_TORCH"], Path(__file__).parents[1] / "export_models.py", models, name], check=True
        )
    return path


def initial(random: Random, shape: tuple[int, ...]) -> Array:
    return normal(random, *shape) / np.float32(np.sqrt(np.prod(shape[1:] or shape)))


def normal(random: Random, *shape: int) -> Array:
    return random.standard_normal(shape, dtype=np.float32)


def labels(random: Random, classes: int, *shape: int) -> Array:
    return random.integers(0, classes, shape, dtype=np.int32)


def sentences(batch: int) -> Callable[[Random], list[Array]]:
    shape = (batch, 128)
    return lambda random: [random.integers(1000, 20000, shape), np.ones(shape, np.int64), np.zeros(shape, np.int64)]


def image(random: Random) -> list[Array]:
    return [normal(random, 1, 3, 224, 224)]


def pictures(batch: int, size: int, *label_shape: int) -> Callable[[Random], list[Array]]:
    return lambda random: [normal(random, batch, 3, size, size), labels(random, 10, batch, *label_shape)]


def training(
    name: str, title: str, inputs: Callable[[Random], list[Array]], weights: networks.Shapes, gflop: float | None
) -> Work:
    return Work(name, f"Training step, {title}", name, TRAINERS, inputs, weights=weights, gflop=gflop)


def mixed(work: Work) -> Work:
    title, peers = f"{work.title}, bf16", ("pytorch", "f32")
    return replace(work, name=f"{work.name}-bf16", title=title, peers=peers, gflop=None, variant="mixed")


def stream(model: str, title: str, requests: Requests, turn_requests: int) -> Work:
    name, peers = f"{model}-stream", ("onnxruntime",)
    return Work(name, title, "stream", peers, lambda _: [], model, requests=requests, turn_requests=turn_requests)


def decoder_stream(model: str, title: str, layers: int, heads: int) -> Work:
    """Its fixed shape is that of the middle of five turns."""
    return replace(
        stream(model, f"{title}, a growing cache", streams.decoding(layers, heads), 40),
        peers=("onnxruntime", "fixed shape"),
        inputs=lambda random: streams.token_and_cache(random, streams.PROMPT + 100, layers, heads),
    )


def quantized(model: str, title: str, inputs: Callable[[Random], list[Array]]) -> Work:
    return Work(model, title, "onnx", RUNTIMES, inputs, model, variant="quantized")


def quantized_stream(model: str, title: str, requests: Requests, turn_requests: int) -> Work:
    return replace(stream(model, title, requests, turn_requests), variant="quantized")


RUNTIMES = ("onnxruntime", "openvino")
DECODERS = ("onnxruntime", "pytorch")
TRAINERS = ("pytorch", "jax")
CHAIN = """chain (float[n] a, float[n] b, float[n] c) => (float[n] y)
    { p = Mul(a, b) s = Add(p, c) t = Tanh(s) g = Sigmoid(a) y = Mul(t, g) }"""
NMS = """nms (float[1, 8400, 4] boxes, float[1, 80, 8400] scores) => (float[n, 3] picks)
    <int64[1] limit = {100}, float[1] iou = {0.45}, float[1] threshold = {0.25}>
    { places = NonMaxSuppression <center_point_box = 1> (boxes, scores, limit, iou, threshold)
      picks = Cast <to = 1> (places) }"""

MINILM = Work("minilm", "MiniLM, 1 × 128", "onnx", RUNTIMES, sentences(1), "minilm", gflop=2.87)
RESNET18 = Work("resnet18", "ResNet-18", "onnx", RUNTIMES, image, "resnet18", gflop=3.63)
LOAD = Work("load", "MiniLM, file to first result", "onnx", ("onnxruntime",), sentences(1), "minilm")
DECODE = Work(
    "decode",
    "distilgpt2, 32 tokens",
    "decode",
    DECODERS,
    lambda _: [np.array([[464]])],
    "distilgpt2",
    "distilbert/distilgpt2",
)
TRANSFORMER = training(
    "transformer",
    "transformer",
    lambda random: [labels(random, 256, 8, 128), labels(random, 256, 8, 128)],
    networks.transformer(),
    21.3,
)
TINY = Work(
    "tiny",
    "One addition of 4 elements",
    "onnx",
    ("onnxruntime",),
    lambda random: [normal(random, 4), normal(random, 4)],
    "tiny (float[4] a, float[4] b) => (float[4] y) { y = Add(a, b) }",
)
# It takes the phase of Fourier bins that hold only rounding errors. onnxruntime differs from itself unoptimised.
KOKORO = replace(stream("kokoro", "Kokoro, 8 to 22 phonemes", streams.kokoro_phonemes, 3), loudness_tolerance=0.2)
WORKS = [
    MINILM,
    replace(MINILM, name="minilm8", title="MiniLM, 8 × 128", inputs=sentences(8), gflop=22.95),
    RESNET18,
    Work("resnet50", "ResNet-50", "onnx", RUNTIMES, image, "resnet50", gflop=8.18),
    Work("vit", "ViT-base", "onnx", RUNTIMES, image, "vit_base", gflop=35.1),
    Work("mobilenet", "MobileNetV2", "onnx", RUNTIMES, image, "mobilenet_v2", gflop=0.6),
    *(
        replace(
            work,
            name=f"{work.name}-{variant}",
            title=f"{work.title}, {label}",
            peers=("openvino",),
            gflop=None,
            variant=variant,
        )
        for variant, label in [("bf16", "bf16"), ("avx2", "AVX2")]
        if variant != "avx2" or HAS_AVX512
        for work in (MINILM, RESNET18)
    ),
    DECODE,
    replace(DECODE, name="decode-f16", title=f"{DECODE.title}, f16 weights", peers=("f32",), variant="f16"),
    training("mlp", "MLP", lambda random: [normal(random, 256, 784), labels(random, 10, 256)], networks.mlp(), 0.82),
    TRANSFORMER,
    mixed(TRANSFORMER),
    training("convnet", "convolutional net", pictures(64, 32), networks.convnet(), 3.85),
    training("convnext", "ConvNeXt-atto", pictures(8, 224), networks.convnext(), 26.1),
    replace(
        training("mobile", "MobileNetV2", pictures(8, 224), networks.mobile(), 14.2), filter_scale=100, norm_shift=1
    ),
    training("unet", "U-Net", pictures(4, 128, 128, 128), networks.unet(), None),
    training(
        "recurrent",
        "LSTM",
        lambda random: [labels(random, 256, 64, 32), labels(random, 256, 64, 32)],
        networks.recurrent(),
        13.7,
    ),
    Work(
        "chain",
        "Elementwise chain",
        "onnx",
        ("memory", "onnxruntime", "jax"),
        lambda random: [normal(random, 4 << 20) for _ in range(3)],
        CHAIN,
    ),
    TINY,
    LOAD,
    Work("unet3d", "3-D U-Net", "onnx", RUNTIMES, lambda random: [normal(random, 1, 1, 48, 48, 48)], "unet3d"),
    Work("deeplab", "DeepLabV3", "onnx", RUNTIMES, lambda random: [normal(random, 1, 3, 384, 384)], "deeplab"),
    Work("minilm_f16", "MiniLM, f16 file", "onnx", ("onnxruntime",), sentences(1), "minilm_f16", variant="halves"),
    quantized("minilm_int8", "MiniLM, dynamic int8", sentences(1)),
    quantized("minilm_qdq", "MiniLM, QDQ", sentences(1)),
    quantized("minilm_q4", "MiniLM, 4 bits, f32 activations", sentences(1)),
    quantized("minilm_q4_int8", "MiniLM, 4 bits, int8 activations", sentences(1)),
    replace(MINILM, name="minilm-optimized", title="MiniLM, optimised file", model="minilm_optimized"),
    quantized("resnet18_qdq", "ResNet-18, QDQ", image),
    # OpenVINO can't read this form.
    replace(quantized("resnet18_qoperator", "ResNet-18, QOperator", image), peers=("onnxruntime",)),
    quantized("resnet50_qdq", "ResNet-50, QDQ", image),
    quantized("mobilenet_v2_qdq", "MobileNetV2, QDQ", image),
    stream("minilm", "MiniLM, 8 to 128 tokens", streams.sentence, 40),
    stream("lstm", "LSTM, 8 to 100 steps", streams.sequence, 40),
    stream("gru", "GRU, 8 to 100 steps", streams.sequence, 40),
    decoder_stream("smollm2", "SmolLM2-135M", 30, 3),
    decoder_stream("distilgpt2", "distilgpt2", 6, 12),
    stream("piper", "Piper, 15 to 45 phonemes", streams.piper_phonemes, 10),
    KOKORO,
    stream("detector", "Detector with NMS", streams.picture(640), 10),
    stream("ssdlite", "SSDlite", streams.picture(320), 10),
    replace(stream("nms", "NMS alone, 80 × 8,400", streams.scored_boxes, 10), model=NMS),
    quantized_stream("minilm_int8", "MiniLM, dynamic int8, 8 to 128 tokens", streams.sentence, 40),
    quantized_stream("minilm_qdq", "MiniLM, QDQ, 8 to 128 tokens", streams.sentence, 40),
    quantized_stream("smollm2_int8", "SmolLM2-135M, dynamic int8, a growing cache", streams.decoding(30, 3), 40),
    quantized_stream(
        "smollm2_int4", "SmolLM2-135M, int4, a growing cache", streams.without_positions(streams.decoding(30, 3)), 40
    ),
    # Codes that round the other way add to that: a change of 3e-7 in one norm moves onnxruntime's loudness by 15%.
    replace(
        stream("kokoro_int8", "Kokoro, quantised, 8 to 22 phonemes", streams.kokoro_phonemes, 3),
        loudness_tolerance=0.35,
    ),
]
