"""PyTorch, eager, with its fused Adam and attention, and channels last."""

from typing import Any

import torch
import torch.nn.functional as F
from peer import DECODED_TOKENS, Call, Job

VERSION = torch.__version__

Weights = dict[str, torch.Tensor]


def prepare(job: Job) -> Call:
    torch.set_num_threads(job.threads)
    if job.kind == "decode":
        return decoder(torch.tensor(job.inputs[0]))
    weights = {
        name: laid_out(torch.tensor(w), name.endswith(".w")).requires_grad_() for name, w in job.weights().items()
    }
    optimiser = torch.optim.Adam(weights.values(), 1e-3, fused=True)
    model = {"mlp": mlp, "transformer": transformer, "convnet": convnet}[job.kind]
    x, labels = laid_out(torch.tensor(job.inputs[0]), False), torch.tensor(job.inputs[1]).long().flatten()

    def step() -> float:
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=job.variant == "mixed"):
            loss = F.cross_entropy(dense(weights, "head", model(weights, x)).flatten(0, -2), labels)
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def laid_out(x: torch.Tensor, is_weight: bool) -> torch.Tensor:
    if x.ndim == 4:
        return x.contiguous(memory_format=torch.channels_last)
    return x.T.contiguous() if is_weight else x


def dense(weights: Weights, name: str, x: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weights[f"{name}.w"], weights[f"{name}.b"])


def norm(weights: Weights, name: str, x: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}.scale"], weights[f"{name}.shift"])


def mlp(weights: Weights, x: torch.Tensor) -> torch.Tensor:
    return dense(weights, "1", dense(weights, "0", x).relu_()).relu_()


def transformer(weights: Weights, tokens: torch.Tensor) -> torch.Tensor:
    x = F.embedding(tokens, weights["tokens"]) + weights["positions"]
    for layer in range(4):
        qkv = dense(weights, f"{layer}.qkv", norm(weights, f"{layer}.before", x))
        q, k, v = qkv.unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + dense(weights, f"{layer}.out", mixed.transpose(1, 2).flatten(2))
        hidden = F.gelu(dense(weights, f"{layer}.up", norm(weights, f"{layer}.between", x)))
        x = x + dense(weights, f"{layer}.down", hidden)
    return norm(weights, "last", x)


def convnet(weights: Weights, x: torch.Tensor) -> torch.Tensor:
    for layer in range(3):
        x = F.conv2d(x, weights[f"{layer}.w"], weights[f"{layer}.b"], padding=1).relu_()
        x = F.max_pool2d(x, 2) if layer < 2 else x.mean((2, 3))
    return x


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
