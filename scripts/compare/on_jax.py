"""JAX, with the whole step compiled, its state donated, and channels last."""

from typing import Any

import jax
import jax.numpy as jnp
from peer import Call, Job

VERSION = jax.__version__

Weights = dict[str, Any]


def prepare(job: Job) -> Call:
    inputs = [jnp.asarray(x.transpose(0, 2, 3, 1) if x.ndim == 4 else x) for x in job.inputs]
    if job.kind == "onnx":
        chain = jax.jit(lambda a, b, c: jnp.tanh(a * b + c) * jax.nn.sigmoid(a))
        return lambda: chain(*inputs).block_until_ready()
    model = {"mlp": mlp, "transformer": transformer, "convnet": convnet}[job.kind]

    def loss(weights: Weights, x: Any, labels: Any) -> Any:
        scores = jax.nn.log_softmax(dense(weights, "head", model(weights, x)))
        return -jnp.take_along_axis(scores, labels[..., None], -1).mean()

    def update(state: Any, x: Any, labels: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(state[0], x, labels)
        return value, adam(state, gradients)

    weights = {name: jnp.asarray(w.transpose(2, 3, 1, 0) if w.ndim == 4 else w) for name, w in job.weights().items()}
    state = weights, jax.tree.map(jnp.zeros_like, weights), jax.tree.map(jnp.zeros_like, weights), jnp.float32(0)
    compiled = jax.jit(update, donate_argnums=0)

    def step() -> float:
        nonlocal state
        value, state = jax.block_until_ready(compiled(state, *inputs))
        return float(value)

    return step


def adam(state: Any, gradients: Weights) -> Any:
    weights, means, squares, steps = state
    means = jax.tree.map(lambda mean, g: 0.9 * mean + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda square, g: 0.999 * square + 0.001 * g * g, squares, gradients)
    rate, scale = 1e-3 / (1 - 0.9 ** (steps + 1)), (1 - 0.999 ** (steps + 1)) ** -0.5
    weights = jax.tree.map(lambda w, m, s: w - rate * m / (jnp.sqrt(s) * scale + 1e-8), weights, means, squares)
    return weights, means, squares, steps + 1


def dense(weights: Weights, name: str, x: Any) -> Any:
    return x @ weights[f"{name}.w"] + weights[f"{name}.b"]


def norm(weights: Weights, name: str, x: Any) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.scale"] + weights[f"{name}.shift"]


def mlp(weights: Weights, x: Any) -> Any:
    return jax.nn.relu(dense(weights, "1", jax.nn.relu(dense(weights, "0", x))))


def transformer(weights: Weights, tokens: Any) -> Any:
    x = weights["tokens"][tokens] + weights["positions"]
    for layer in range(4):
        qkv = dense(weights, f"{layer}.qkv", norm(weights, f"{layer}.before", x))
        q, k, v = jnp.split(qkv.reshape(*tokens.shape, 12, -1), 3, 2)
        x += dense(weights, f"{layer}.out", jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        hidden = dense(weights, f"{layer}.up", norm(weights, f"{layer}.between", x))
        x += dense(weights, f"{layer}.down", jax.nn.gelu(hidden, approximate=False))
    return norm(weights, "last", x)


def convnet(weights: Weights, x: Any) -> Any:
    axes, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
    for layer in range(3):
        x = jax.lax.conv_general_dilated(x, weights[f"{layer}.w"], (1, 1), "SAME", dimension_numbers=axes)
        x = jax.nn.relu(x + weights[f"{layer}.b"])
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID") if layer < 2 else x.mean((1, 2))
    return x
