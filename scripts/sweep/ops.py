"""The rows of benches/sweep/rows.rs, with PyTorch as their peer."""

import json
import math
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .draw import INTEGERS, NUMBERS, Draw, Shape, replaced
from .job import Job, Ready, UnsupportedTypeError, describe
from .measure import Recipe


class Scene(dict[str, Any]):
    """A row's operands and settings, each drawn when it is first asked for, so that those of one row fit each other."""

    def __init__(self, draw: Draw) -> None:
        self.draw = draw

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, DRAWS[name](self.draw, self))


def floats(shape: Callable[[Scene], Any], low: float | None = None, high: float = 1) -> Callable[[Draw, Scene], Any]:
    """Normal floats, or uniform ones between two limits."""
    if low is None:
        return lambda d, s: d.normal(shape(s), s["float"])
    return lambda d, s: d.uniform(shape(s), low, high, s["float"])


def whole(scene: Scene) -> Any:
    return scene["shape"]


def points(draw: Draw, shape: Shape) -> np.ndarray:
    """A grid in and around some images. It avoids the pixels' centres, where the gradient jumps."""
    grid, sides = (shape[0], *shape[2:], 2), np.array([shape[3], shape[2]])
    pixels = np.floor(draw.uniform(grid, -0.05, 1.05) * sides) + draw.uniform(grid, 0.01, 0.99)
    return ((2 * pixels + 1) / sides - 1).astype(np.float32)


def signals(draw: Draw) -> Shape:
    """A transform's cost depends on its length's factors, so growth is checked on primes, which are the hardest."""
    rows, length = draw.shape(2, 1 / 4)
    while draw.kind == "usual" and any(length % factor == 0 for factor in range(2, math.isqrt(length) + 1)):
        length += 1
    return rows, length


def layer_weights(gates: int, of: str) -> Callable[[Draw, Scene], Any]:
    return lambda d, s: d.normal((gates * s["hidden"], s[of]), deviation=0.5 / s["hidden"] ** 0.5)


DRAWS: dict[str, Callable[[Draw, Scene], Any]] = {
    "float": lambda d, s: d.dtype(),
    "number": lambda d, s: d.dtype(NUMBERS),
    "integer": lambda d, s: d.dtype(INTEGERS),
    "shape": lambda d, s: d.shape(),
    "partner": lambda d, s: d.partner(s["shape"]),
    "axis": lambda d, s: d.axis(len(s["shape"])),
    "axes": lambda d, s: d.axes(len(s["shape"])),
    "order": lambda d, s: d.order(len(s["shape"])),
    "length": lambda d, s: s["shape"][s["axis"]],
    "count": lambda d, s: min(d.pick(1, 5, 100, s["length"] // 2 + 1), s["length"]),
    "elements": lambda d, s: math.prod(s["shape"]),
    "side": lambda d, s: math.isqrt(s["elements"]),
    "classes": lambda d, s: s["shape"][-1],
    "x": floats(whole),
    "twin": floats(whole),
    "y": floats(lambda s: s["partner"]),
    "positive": floats(whole, 1.1, 9),
    "divisor": floats(lambda s: s["partner"], 1, 4),
    "unit": floats(whole, -0.95, 0.95),
    "fraction": floats(whole, 0.05, 0.95),
    "chances": floats(whole, 0.05, 0.95),
    # PyTorch multiplies halves in halves, and so loses too much to be compared.
    "near_one": lambda d, s: d.uniform(s["shape"], 0.999, 1.001, d.dtype(["float32", "float64"])),
    "gain": floats(lambda s: s["shape"][-1:]),
    "shift": floats(lambda s: s["shape"][-1:]),
    "flat": floats(lambda s: replaced(s["shape"], s["axis"], 1)),
    "part": floats(lambda s: replaced(s["shape"], s["axis"], s["count"])),
    # No two are equal, since runtimes break ties in their own ways.
    "untied": lambda d, s: d.data.permutation(s["elements"]).reshape(s["shape"]).astype(np.float32) / s["elements"],
    "a": lambda d, s: d.normal(s["shape"], s["number"]),
    "b": lambda d, s: d.normal(s["partner"], s["number"]),
    "ints": lambda d, s: d.normal(s["shape"], s["integer"]),
    "bits": lambda d, s: d.uniform(s["partner"], 0, 8, s["integer"]),
    "mask": lambda d, s: d.normal(s["shape"], "bool"),
    "flags": lambda d, s: d.normal(s["partner"], "bool"),
    "start": lambda d, s: np.array(d.between(0, s["length"] - s["count"])),
    "positions": lambda d, s: d.indices((s["count"],), s["length"]),
    "places": lambda d, s: d.distinct(s["shape"], s["axis"], s["count"]),
    "labels": lambda d, s: d.indices(s["shape"][:-1], s["classes"]),
    "table": lambda d, s: d.normal(d.shape(2), s["float"]),
    "ids": lambda d, s: d.indices(s["table"].shape[:1], len(s["table"])),
    "repeats": lambda d, s: d.indices(shape := d.shape(1, 1 / 8), d.pick(100, shape[0])),
    "boxes": lambda d, s: d.boxes(d.shape(1, 1 / 256)[0], 640),
    "scores": lambda d, s: d.data.permutation(len(s["boxes"])).astype(np.float32),
    "product": lambda d, s: d.shape(3, 2 if d.kind == "thin" else 16),
    "left": floats(lambda s: s["product"][:2]),
    "right": floats(lambda s: s["product"][1:]),
    "squares": lambda d, s: d.normal((d.shape(1, 1 / 512)[0], 8, 8), deviation=0.1) + np.eye(8, dtype=np.float32),
    "real": lambda d, s: d.normal(signals(d)),
    "imaginary": lambda d, s: d.normal(s["real"].shape),
    "stride": lambda d, s: d.pick(1, 1, 2),
    "channels": lambda d, s: next(it.shape[1] for it in s.values() if isinstance(it, np.ndarray)),
    "signal": lambda d, s: d.normal(d.images(1, 1 / 4)),
    "image": lambda d, s: d.normal(d.images(2, 1 / 4, multiple=2)),
    "volume": lambda d, s: d.normal(d.images(3, 1 / 4)),
    "deep": lambda d, s: np.tile(s["image"], (1, 4, 1, 1)),
    "taps": lambda d, s: d.normal((s["channels"],) * 2 + (3,), deviation=0.1),
    "filters": lambda d, s: d.normal((s["channels"],) * 2 + (3,) * 2, deviation=0.1),
    "blocks": lambda d, s: d.normal((s["channels"],) * 2 + (3,) * 3, deviation=0.1),
    "scale": lambda d, s: d.normal((s["channels"],)),
    "bias": lambda d, s: d.normal((s["channels"],)),
    "groups": lambda d, s: max(count for count in range(1, 9) if s["channels"] % count == 0),
    "size": lambda d, s: [int(length * d.pick(0.5, 1.5, 2)) for length in s["image"].shape[2:]],
    "grid": lambda d, s: points(d, s["image"].shape),
    "theta": lambda d, s: d.normal((s["image"].shape[1], 2, 3)),
    "heads": lambda d, s: (batch_and_length := sorted(d.shape(2, 1 / 1024)))[:1] + [4, batch_and_length[1], 64],
    "query": floats(lambda s: s["heads"]),
    "key": floats(lambda s: s["heads"]),
    "value": floats(lambda s: s["heads"]),
    "hidden": lambda d, s: d.length(d.between(8, 32) if d.kind == "small" else d.between(48, 192)),
    "width": lambda d, s: d.length(d.between(s["hidden"] // 2, s["hidden"])),
    "steps": lambda d, s: d.normal((*sorted(d.shape(2, 1 / 8 / s["hidden"]), reverse=True), s["width"])),
    "state": lambda d, s: d.normal((s["steps"].shape[1], s["hidden"])),
    **{f"w{gates}": layer_weights(gates, "width") for gates in (1, 3, 4)},
    **{f"r{gates}": layer_weights(gates, "hidden") for gates in (1, 3, 4)},
    "frames": lambda d, s: d.normal((*sorted((it + 3 for it in d.shape(2, 1 / 256)), reverse=True), 32)),
    "spelling": lambda d, s: d.indices((s["frames"].shape[1], min(len(s["frames"]) // 3, 50)), 31) + 1,
    "durations": lambda d, s: np.full(len(s["spelling"]), len(s["frames"])),
    "letters": lambda d, s: np.full(*s["spelling"].shape),
}


def recipes(worker: Path, with_gradients: bool) -> dict[str, Recipe]:
    # The peers are forked from this process, and shouldn't each import it.
    import torchvision  # noqa: F401

    rows = json.loads(subprocess.check_output([worker, "--list"]))
    return {row["op"]: partial(job, row, with_gradients) for row in rows if row["has_gradient"] or not with_gradients}


def job(row: dict[str, Any], with_gradients: bool, draw: Draw) -> Job:
    # Integers have no gradients.
    scene = Scene(draw)
    if with_gradients:
        scene["number"] = scene["float"]
    inputs, settings = ({name: scene[name] for name in row[key]} for key in ("inputs", "settings"))
    request = {"op": row["op"], "settings": settings}
    peer = partial(on_pytorch, row["python"], inputs, settings, with_gradients)
    arrays = list(inputs.values())
    return Job(describe(arrays, settings), arrays, request, peer, is_random="rand" in row["python"])


def rotary(x: Any) -> Any:
    """PyTorch has no such op, so this is what its users write."""
    import torch

    half = x.shape[-1] // 2
    angles = torch.outer(torch.arange(x.shape[-2]), 10000 ** -(torch.arange(half) / half))
    cos, sin, first, second = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x[..., :half], x[..., half:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def unique_all(x: Any) -> Any:
    """PyTorch's doesn't say where each value comes first."""
    import torch

    values, inverse, counts = x.unique(return_inverse=True, return_counts=True)
    firsts = torch.full_like(counts, len(x)).scatter_reduce(0, inverse, torch.arange(len(x)), "amin")
    return values, firsts, inverse, counts


def on_pytorch(python: str, inputs: dict[str, Any], settings: dict[str, Any], gradients: bool, threads: int) -> Ready:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(gradients)
    tensors, seeds = {name: torch.from_numpy(array) for name, array in inputs.items()}, list[Any]()
    call = caller(python, tensors, settings, seeds)
    try:
        results = call()
    except RuntimeError as error:
        raise UnsupportedTypeError(f"PyTorch: {error}") from None
    if gradients or any(result.isinf().any() for result in results):
        # In the inputs' own type, PyTorch's sums can overflow, and its gradients can lose most of their digits.
        doubles = {name: it.detach().double() if it.is_floating_point() else it for name, it in tensors.items()}
        exact = caller(python, doubles, settings, seeds)()
        results = [wide.to(narrow.dtype) for wide, narrow in zip(exact, results, strict=True)]
    return Ready("PyTorch", call, [it.detach().numpy() for it in results], [seed.numpy() for seed in seeds])


def caller(python: str, tensors: dict[str, Any], settings: dict[str, Any], seeds: list[Any]) -> Callable[[], list[Any]]:
    """With gradients enabled, the first call adds the gradient of the first result to `seeds`, if that is empty."""
    import torch
    import torchvision

    gradients = torch.is_grad_enabled()
    leaves = [tensor.requires_grad_() for tensor in tensors.values() if gradients and tensor.is_floating_point()]
    modules = {"T": torch, "F": torch.nn.functional, "V": torchvision.ops}
    expression = eval(
        f"lambda: {python}", {**modules, "rotary": rotary, "unique_all": unique_all, **tensors, **settings}
    )

    def call() -> list[Any]:
        results = expression()
        results = list(results) if isinstance(results, tuple | list) else [results]
        if gradients and not seeds:
            seeds.append(torch.rand(results[0].shape, dtype=results[0].dtype))
        if gradients:
            results += torch.autograd.grad(results[0], leaves, seeds, materialize_grads=True)
        # popart's results are whole arrays of their own.
        return [
            it.contiguous() if it._base is None else it.clone(memory_format=torch.contiguous_format) for it in results
        ]

    return call
