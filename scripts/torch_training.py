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
from torch import Tensor, nn, optim


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.scores = nn.Linear(64, 128), nn.Linear(128, 128), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(self.second(self.first(x).relu()).relu())


class Convolve(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(channels, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x)).relu()


class Convnet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.scores = Convolve(3, 8), Convolve(8, 16), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.scores(F.avg_pool2d(self.second(F.max_pool2d(self.first(x), 2)), 2).flatten(1))


class Transformer(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(256, width), nn.Embedding(128, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.last, self.scores = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        for layer in self.layers:
            x = layer(x, nn.Transformer.generate_square_subsequent_mask(tokens.shape[1]), is_causal=True)
        return self.scores(self.last(x))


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


MODELS: dict[str, Callable[[], nn.Module]] = {
    "mlp": Mlp,
    "convnet": Convnet,
    "transformer": partial(Transformer, 2, 32),
    "large-transformer": partial(Transformer, 4, 256),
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
    network, batches = MODELS[model](), load_file(folder / "batches.safetensors")
    network.load_state_dict(load_file(folder / "first.safetensors"), assign=True)
    trained: list[Tensor] = list(network.parameters())
    optimizer = OPTIMIZERS[name](trained)
    # AdamW also stands for clipping and schedules.
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 50) if name == "adamw" else None
    losses = []
    for i in range(len(batches) // 2):
        loss = F.cross_entropy(network(batches[f"x{i}"]).flatten(0, -2), batches[f"labels{i}"].flatten())
        loss.backward()
        if schedule:
            torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
        losses.append(loss.item())
    save_file(network.state_dict(), folder / f"torch-{name}.safetensors")
    return losses


if __name__ == "__main__":
    for optimizer_name in sys.argv[3:]:
        print(train(Path(sys.argv[1]), sys.argv[2], optimizer_name))
