"""PyTorch, eager, with its fused Adam and attention, and channels last."""

from typing import Any

import torch
import torch.nn.functional as F
from networks import CONVNEXT_STAGES, mobile_blocks
from peer import DECODED_TOKENS, Call, Job

VERSION = torch.__version__

Weights = dict[str, torch.Tensor]


def prepare(job: Job) -> Call:
    torch.set_num_threads(job.threads)
    if job.kind == "decode":
        return decoder(torch.tensor(job.inputs[0]))
    weights = {name: laid_out(torch.tensor(w)).requires_grad_() for name, w in job.weights().items()}
    optimiser = torch.optim.Adam(weights.values(), 1e-3, fused=True)
    model = {it.__name__: it for it in (mlp, transformer, convnet, convnext, mobile, unet, recurrent)}[job.kind]
    x, labels = laid_out(torch.tensor(job.inputs[0])), torch.tensor(job.inputs[1]).long().flatten()

    def step() -> float:
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=job.variant == "mixed"):
            loss = F.cross_entropy(dense(weights, "head", model(weights, x)).flatten(0, -2), labels)
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def laid_out(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def dense(weights: Weights, name: str, x: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def norm(weights: Weights, name: str, x: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])


def mlp(weights: Weights, x: torch.Tensor) -> torch.Tensor:
    return dense(weights, "1", dense(weights, "0", x).relu_()).relu_()


def transformer(weights: Weights, tokens: torch.Tensor) -> torch.Tensor:
    x = F.embedding(tokens, weights["tokens.weight"]) + weights["positions"]
    for layer in range(4):
        w, b = (weights[f"{layer}.self_attn.in_proj_{part}"] for part in ("weight", "bias"))
        qkv = F.linear(norm(weights, f"{layer}.norm1", x), w, b)
        q, k, v = qkv.unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + dense(weights, f"{layer}.self_attn.out_proj", mixed.transpose(1, 2).flatten(2))
        hidden = F.gelu(dense(weights, f"{layer}.linear1", norm(weights, f"{layer}.norm2", x)))
        x = x + dense(weights, f"{layer}.linear2", hidden)
    return norm(weights, "last", x)


def convnet(weights: Weights, x: torch.Tensor) -> torch.Tensor:
    for layer in range(3):
        x = F.conv2d(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"], padding=1).relu_()
        x = F.max_pool2d(x, 2) if layer < 2 else x.mean((2, 3))
    return x


def convnext(weights: Weights, x: torch.Tensor) -> torch.Tensor:
    def conv(name: str, x: torch.Tensor, **options: int) -> torch.Tensor:
        y = F.conv2d(x.permute(0, 3, 1, 2), weights[f"{name}.weight"], weights[f"{name}.bias"], **options)
        return y.permute(0, 2, 3, 1)

    x = norm(weights, "0.norm", conv("0.shrink", x.permute(0, 2, 3, 1), stride=4))
    for stage, (width, blocks) in enumerate(CONVNEXT_STAGES):
        x = conv(f"{stage}.shrink", norm(weights, f"{stage}.norm", x), stride=2) if stage else x
        for name in (f"{stage}.{block}" for block in range(blocks)):
            y = norm(weights, f"{name}.norm", conv(f"{name}.mix", x, padding=3, groups=width))
            x = x + dense(weights, f"{name}.down", F.gelu(dense(weights, f"{name}.up", y))) * weights[f"{name}.gain"]
    return norm(weights, "last", x.mean((1, 2)))


def normed_conv(weights: Weights, name: str, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
    w = weights[f"{name}.weight"]
    y = F.conv2d(x, w, None, stride, w.shape[2] // 2, groups=x.shape[1] // w.shape[1])
    return F.batch_norm(y, None, None, weights[f"{name}.norm.weight"], weights[f"{name}.norm.bias"], training=True)


def mobile(weights: Weights, x: torch.Tensor) -> torch.Tensor:
    def layer(name: str, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
        return F.relu6(normed_conv(weights, name, x, stride), inplace=True)

    x = layer("stem", x, 2)
    for name, _, stride in mobile_blocks():
        y = layer(f"{name}.up", x) if f"{name}.up.weight" in weights else x
        y = normed_conv(weights, f"{name}.down", layer(f"{name}.mix", y, stride))
        x = x + y if x.shape == y.shape else y
    return layer("last", x).mean((2, 3))


def unet(weights: Weights, x: torch.Tensor) -> torch.Tensor:
    def twice(name: str, x: torch.Tensor) -> torch.Tensor:
        return normed_conv(weights, f"{name}.1", normed_conv(weights, f"{name}.0", x).relu_()).relu_()

    skips = []
    for level in range(3):
        skips.append(twice(f"{level}.in", x))
        x = F.max_pool2d(skips[-1], 2)
    x = twice("3.in", x)
    for level in reversed(range(3)):
        x = twice(
            f"{level}.out",
            torch.cat([skips[level], F.conv_transpose2d(x, weights[f"{level}.grow.weight"], stride=2)], 1),
        )
    return x.permute(0, 2, 3, 1)


def recurrent(weights: Weights, tokens: torch.Tensor) -> torch.Tensor:
    """The function under `nn.LSTM`."""
    layers = [weights[f"lstm.{a}_{b}_l{layer}"] for layer in "01" for a in ("weight", "bias") for b in ("ih", "hh")]
    x, state = F.embedding(tokens, weights["tokens.weight"]), torch.zeros(2, tokens.shape[1], 256)
    return torch.lstm(x, (state, state), layers, True, 2, 0.0, True, False, False)[0]


def decoder(start: torch.Tensor) -> Call:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    gpt: Any = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").eval()

    @torch.inference_mode()
    def decode() -> list[int]:
        tokens, token, cache = [], start, transformers.DynamicCache()
        for _ in range(DECODED_TOKENS):
            token = gpt(token, past_key_values=cache).logits.argmax(-1)
            tokens.append(int(token))
        return tokens

    return decode
