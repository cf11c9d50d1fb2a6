"""JAX, with the whole step compiled, its state donated, and channels last."""

from typing import Any

import jax
import jax.numpy as jnp
from networks import CONVNEXT_STAGES, mobile_blocks
from peer import Call, Job

VERSION = jax.__version__

Weights = dict[str, Any]


def prepare(job: Job) -> Call:
    inputs = [jnp.asarray(x.transpose(0, 2, 3, 1) if x.ndim == 4 else x) for x in job.inputs]
    if job.kind == "onnx":
        chain = jax.jit(lambda a, b, c: jnp.tanh(a * b + c) * jax.nn.sigmoid(a))
        return lambda: chain(*inputs).block_until_ready()
    model = {it.__name__: it for it in (mlp, transformer, convnet, convnext, mobile, unet, recurrent)}[job.kind]

    def loss(weights: Weights, x: Any, labels: Any) -> Any:
        scores = jax.nn.log_softmax(dense(weights, "head", model(weights, x)))
        return -jnp.take_along_axis(scores, labels[..., None], -1).mean()

    def update(state: Any, x: Any, labels: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(state[0], x, labels)
        return value, adam(state, gradients)

    weights = {name: jnp.asarray(laid_out(name, w)) for name, w in job.weights().items()}
    state = weights, jax.tree.map(jnp.zeros_like, weights), jax.tree.map(jnp.zeros_like, weights), jnp.float32(0)
    compiled = jax.jit(update, donate_argnums=0)

    def step() -> float:
        nonlocal state
        value, state = jax.block_until_ready(compiled(state, *inputs))
        return float(value)

    return step


def laid_out(name: str, w: Any) -> Any:
    """Flax's layouts: a kernel's outputs come last."""
    return w.transpose(2, 3, 1, 0) if w.ndim == 4 else w if name in ("tokens.weight", "positions") else w.T


def adam(state: Any, gradients: Weights) -> Any:
    weights, means, squares, steps = state
    means = jax.tree.map(lambda mean, g: 0.9 * mean + 0.1 * g, means, gradients)
    squares = jax.tree.map(lambda square, g: 0.999 * square + 0.001 * g * g, squares, gradients)
    rate, scale = 1e-3 / (1 - 0.9 ** (steps + 1)), (1 - 0.999 ** (steps + 1)) ** -0.5
    weights = jax.tree.map(lambda w, m, s: w - rate * m / (jnp.sqrt(s) * scale + 1e-8), weights, means, squares)
    return weights, means, squares, steps + 1


def dense(weights: Weights, name: str, x: Any) -> Any:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def norm(weights: Weights, name: str, x: Any) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def mlp(weights: Weights, x: Any) -> Any:
    return jax.nn.relu(dense(weights, "1", jax.nn.relu(dense(weights, "0", x))))


def transformer(weights: Weights, tokens: Any) -> Any:
    x = weights["tokens.weight"][tokens] + weights["positions"]
    for layer in range(4):
        w, b = (weights[f"{layer}.self_attn.in_proj_{part}"] for part in ("weight", "bias"))
        qkv = norm(weights, f"{layer}.norm1", x) @ w + b
        q, k, v = jnp.split(qkv.reshape(*tokens.shape, 12, -1), 3, 2)
        x += dense(
            weights,
            f"{layer}.self_attn.out_proj",
            jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape),
        )
        hidden = dense(weights, f"{layer}.linear1", norm(weights, f"{layer}.norm2", x))
        x += dense(weights, f"{layer}.linear2", jax.nn.gelu(hidden, approximate=False))
    return norm(weights, "last", x)


def conv(weights: Weights, name: str, x: Any, stride: int = 1) -> Any:
    """A window of odd size is padded by half of that. The bias is added if there is one."""
    w = weights[f"{name}.weight"]
    padding = [(w.shape[0] % 2 * (w.shape[0] // 2),) * 2] * 2
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": x.shape[3] // w.shape[2]}
    return jax.lax.conv_general_dilated(x, w, (stride, stride), padding, **options) + weights.get(f"{name}.bias", 0)


def normed_conv(weights: Weights, name: str, x: Any, stride: int = 1) -> Any:
    y = jax.nn.standardize(conv(weights, name, x, stride), (0, 1, 2), epsilon=1e-5)
    return y * weights[f"{name}.norm.weight"] + weights[f"{name}.norm.bias"]


def max_pool(x: Any) -> Any:
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def convnet(weights: Weights, x: Any) -> Any:
    for layer in range(3):
        x = jax.nn.relu(conv(weights, str(layer), x))
        x = max_pool(x) if layer < 2 else x.mean((1, 2))
    return x


def convnext(weights: Weights, x: Any) -> Any:
    x = norm(weights, "0.norm", conv(weights, "0.shrink", x, 4))
    for stage, (_, blocks) in enumerate(CONVNEXT_STAGES):
        x = conv(weights, f"{stage}.shrink", norm(weights, f"{stage}.norm", x), 2) if stage else x
        for name in (f"{stage}.{block}" for block in range(blocks)):
            y = dense(weights, f"{name}.up", norm(weights, f"{name}.norm", conv(weights, f"{name}.mix", x)))
            x += dense(weights, f"{name}.down", jax.nn.gelu(y, approximate=False)) * weights[f"{name}.gain"]
    return norm(weights, "last", x.mean((1, 2)))


def mobile(weights: Weights, x: Any) -> Any:
    def layer(name: str, x: Any, stride: int = 1) -> Any:
        return jax.nn.relu6(normed_conv(weights, name, x, stride))

    x = layer("stem", x, 2)
    for name, _, stride in mobile_blocks():
        y = layer(f"{name}.up", x) if f"{name}.up.weight" in weights else x
        y = normed_conv(weights, f"{name}.down", layer(f"{name}.mix", y, stride))
        x = x + y if x.shape == y.shape else y
    return layer("last", x).mean((1, 2))


def unet(weights: Weights, x: Any) -> Any:
    def twice(name: str, x: Any) -> Any:
        return jax.nn.relu(normed_conv(weights, f"{name}.1", jax.nn.relu(normed_conv(weights, f"{name}.0", x))))

    skips = []
    for level in range(3):
        skips.append(twice(f"{level}.in", x))
        x = max_pool(skips[-1])
    x = twice("3.in", x)
    for level in reversed(range(3)):
        # The transposed convolution's windows don't overlap, so it is one product.
        grown = jnp.einsum("nhwc,yxfc->nhywxf", x, weights[f"{level}.grow.weight"]).reshape(skips[level].shape)
        x = twice(f"{level}.out", jnp.concatenate([skips[level], grown], 3))
    return x


def recurrent(weights: Weights, tokens: Any) -> Any:
    def layer(number: int, x: Any) -> Any:
        w_ih, w_hh, b_ih, b_hh = (weights[f"lstm.{a}_{b}_l{number}"] for a in ("weight", "bias") for b in ("ih", "hh"))

        def step(state: Any, sums: Any) -> Any:
            enter, forget, new, leave = jnp.split(sums + state[0] @ w_hh, 4, 1)
            c = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
            h = jax.nn.sigmoid(leave) * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros(x.shape[1:])
        return jax.lax.scan(step, (zeros, zeros), x @ w_ih + (b_ih + b_hh))[1]

    return layer(1, layer(0, weights["tokens.weight"][tokens]))
