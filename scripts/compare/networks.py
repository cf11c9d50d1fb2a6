"""The weights of the networks that are trained, in PyTorch's names and shapes. Each runtime's worker has their code."""

from collections.abc import Iterator

Shapes = dict[str, tuple[int, ...]]

# The width and the number of blocks of each stage.
CONVNEXT_STAGES = [(40, 2), (80, 2), (160, 6), (320, 2)]
# The width, the number of blocks and the first stride of each stage.
MOBILE_STAGES = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]


def dense(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def conv(name: str, channels: int, filters: int, size: int = 3) -> Shapes:
    return {f"{name}.weight": (filters, channels, size, size), f"{name}.bias": (filters,)}


def norm(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def normed_conv(name: str, channels: int, filters: int, size: int) -> Shapes:
    """A convolution with no bias, and a batch norm."""
    return {f"{name}.weight": (filters, channels, size, size), **norm(f"{name}.norm", filters)}


def mlp() -> Shapes:
    return dense("0", 784, 512) | dense("1", 512, 512) | dense("head", 512, 10)


def convnet() -> Shapes:
    return conv("0", 3, 32) | conv("1", 32, 64) | conv("2", 64, 128) | dense("head", 128, 10)


def transformer() -> Shapes:
    shapes = {"tokens.weight": (256, 256), "positions": (128, 256), **norm("last", 256), **dense("head", 256, 256)}
    for layer in range(4):
        shapes |= {f"{layer}.self_attn.in_proj_weight": (768, 256), f"{layer}.self_attn.in_proj_bias": (768,)}
        shapes |= (
            dense(f"{layer}.self_attn.out_proj", 256, 256) | norm(f"{layer}.norm1", 256) | norm(f"{layer}.norm2", 256)
        )
        shapes |= dense(f"{layer}.linear1", 256, 1024) | dense(f"{layer}.linear2", 1024, 256)
    return shapes


def convnext() -> Shapes:
    shapes, before = norm("last", 320) | dense("head", 320, 10), 3
    for stage, (width, blocks) in enumerate(CONVNEXT_STAGES):
        shapes |= conv(f"{stage}.shrink", before, width, 2 if stage else 4)
        shapes |= norm(f"{stage}.norm", before if stage else width)
        for name in (f"{stage}.{block}" for block in range(blocks)):
            shapes |= conv(f"{name}.mix", 1, width, 7) | norm(f"{name}.norm", width) | {f"{name}.gain": (width,)}
            shapes |= dense(f"{name}.up", width, 4 * width) | dense(f"{name}.down", 4 * width, width)
        before = width
    return shapes


def mobile_blocks() -> Iterator[tuple[str, int, int]]:
    """The name, the width and the stride of each of MobileNetV2's blocks."""
    for stage, (width, blocks, stride) in enumerate(MOBILE_STAGES):
        yield from ((f"{stage}.{block}", width, 1 if block else stride) for block in range(blocks))


def mobile() -> Shapes:
    shapes, before = normed_conv("stem", 3, 32, 3) | normed_conv("last", 320, 1280, 1) | dense("head", 1280, 10), 32
    for name, width, _ in mobile_blocks():
        wide = before if name == "0.0" else 6 * before
        shapes |= normed_conv(f"{name}.up", before, wide, 1) if wide > before else {}
        shapes |= normed_conv(f"{name}.mix", 1, wide, 3) | normed_conv(f"{name}.down", wide, width, 1)
        before = width
    return shapes


def unet() -> Shapes:
    shapes = dense("head", 16, 10)
    for level, (before, width) in enumerate([(3, 16), (16, 32), (32, 64), (64, 128)]):
        shapes |= normed_conv(f"{level}.in.0", before, width, 3) | normed_conv(f"{level}.in.1", width, width, 3)
        if level < 3:
            shapes |= {f"{level}.grow.weight": (2 * width, width, 2, 2)}
            shapes |= normed_conv(f"{level}.out.0", 2 * width, width, 3) | normed_conv(
                f"{level}.out.1", width, width, 3
            )
    return shapes


def recurrent() -> Shapes:
    shapes = {"tokens.weight": (256, 256), **dense("head", 256, 256)}
    for layer in range(2):
        for part in ("ih", "hh"):
            shapes |= {f"lstm.weight_{part}_l{layer}": (1024, 256), f"lstm.bias_{part}_l{layer}": (1024,)}
    return shapes
