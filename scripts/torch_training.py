#!/usr/bin/env python3
"""PyTorch's half of compare_training.py: what examples/train_models does, from the weights that it left.

scripts/torch_training.py FOLDER MODEL [OPTIMISER]...
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, optim

Weights = dict[str, Tensor]
BUFFERS = ("centre", "spread")


def linear(w: Weights, name: str, x: Tensor) -> Tensor:
    return F.linear(x, w[f"{name}.weight"].T, w[f"{name}.bias"])


def mlp(w: Weights, x: Tensor) -> Tensor:
    return linear(w, "scores", linear(w, "second", linear(w, "first", x).relu()).relu())


def convnet(w: Weights, x: Tensor) -> Tensor:
    for name, pool in [("first", F.max_pool2d), ("second", F.avg_pool2d)]:
        x = F.conv2d(x, w[f"{name}.filter"], padding=1)
        centre, spread, weight, bias = (w[f"{name}.{part}"] for part in (*BUFFERS, "weight", "bias"))
        x = pool(F.batch_norm(x, centre, spread, weight, bias, training=True).relu(), 2)
    return linear(w, "scores", x.flatten(1))


def transformer(layers: int, w: Weights, tokens: Tensor) -> Tensor:
    def norm(name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    x = F.embedding(tokens, w["words"]) + w["places"][: tokens.shape[1]]
    for i in range(layers):
        query, key, value = (
            linear(w, f"{i}.in", norm(f"{i}.before", x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + linear(w, f"{i}.out", mixed.transpose(1, 2).flatten(2))
        x = x + linear(w, f"{i}.down", F.gelu(linear(w, f"{i}.up", norm(f"{i}.between", x))))
    return linear(w, "scores", norm("last", x))


class Lamb(optim.Optimizer):
    """Algorithm 2 of You and others, "Large Batch Optimization for Deep Learning", with the identity as its scaling."""

    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override,unused-ignore]
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            t = state["t"] = state.get("t", 0) + 1
            m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * weight.grad
            v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * weight.grad**2
            direction = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + 0.01 * weight
            size, length = weight.norm(), direction.norm()
            weight -= group["lr"] * (size / length if size > 0 and length > 0 else 1) * direction


MODELS: dict[str, Callable[[Weights, Tensor], Tensor]] = {
    "mlp": mlp,
    "convnet": convnet,
    "transformer": partial(transformer, 2),
    "large-transformer": partial(transformer, 4),
}
OPTIMIZERS: dict[str, Callable[[list[Tensor]], optim.Optimizer]] = {
    "sgd": partial(optim.SGD, lr=0.02, momentum=0.9, nesterov=True, weight_decay=1e-3),
    "adam": partial(optim.Adam, lr=1e-3),
    "adamw": partial(optim.AdamW, lr=1e-3),
    "adamax": partial(optim.Adamax, lr=2e-3),
    "lamb": partial(Lamb, lr=5e-3),
    "rmsprop": partial(optim.RMSprop, lr=2e-4),
    "adagrad": partial(optim.Adagrad, lr=5e-3),
    "adadelta": partial(optim.Adadelta, lr=0.5),
}


def train(folder: Path, model: str, name: str) -> list[float]:
    weights, batches = load_file(folder / "first.safetensors"), load_file(folder / "batches.safetensors")
    trained = [weight.requires_grad_() for key, weight in weights.items() if not key.endswith(BUFFERS)]
    optimizer = OPTIMIZERS[name](trained)
    # AdamW also stands for clipping and schedules.
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 50) if name == "adamw" else None
    losses = []
    for i in range(len(batches) // 2):
        loss = F.cross_entropy(MODELS[model](weights, batches[f"x{i}"]).flatten(0, -2), batches[f"labels{i}"].flatten())
        loss.backward()
        if schedule:
            torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
        losses.append(loss.item())
    save_file(weights, folder / f"torch-{name}.safetensors")
    return losses


if __name__ == "__main__":
    for optimizer_name in sys.argv[3:]:
        print(train(Path(sys.argv[1]), sys.argv[2], optimizer_name))
