"""Writes what PyTorch's layers give for the cases in tests/suite/nn/pytorch.rs.

A case has two files. NAME.safetensors is a state_dict. NAME.results.safetensors has:

  input.I        the inputs, in order
  evaluated.I    the outputs in evaluation mode
  trained.I      the outputs in training mode
  cotangent.I    what each output is multiplied by, before all are summed into a loss
  gradient.I     the loss's gradient for each input of floats
  stepped.KEY    the state_dict after a step of SGD at a rate of 1
  first.KEY      the mean, the mean square and the largest magnitude of the first values of many new layers
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "suite" / "nn" / "references"
NEW_LAYERS = 500


@dataclass
class Case:
    layer: Callable[[], nn.Module]
    inputs: list[Tensor]
    forward: Callable[..., Any] = lambda layer, *inputs: layer(*inputs)


def packed(layer: nn.RNNBase, x: Tensor, lengths: Tensor, *first: Tensor) -> tuple[Tensor, ...]:
    rows = pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    y, last = layer(rows, first if len(first) == 2 else first[0] if first else None)
    return pad_packed_sequence(y, layer.batch_first, total_length=x.shape[int(layer.batch_first)])[0], last


def later(positions: int) -> Tensor:
    return torch.ones(positions, positions, dtype=torch.bool).triu(1)


def cases() -> dict[str, Case]:
    x, lengths = torch.randn, torch.tensor([2, 4, 1])
    padding = torch.tensor([[False, False, True], [False, True, True]])
    gelu = {"activation": "gelu", "layer_norm_eps": 0.1, "batch_first": True, "norm_first": True, "bias": False}
    return {
        "linear": Case(lambda: nn.Linear(5, 3), [x(2, 4, 5)]),
        "linear_of_vector": Case(lambda: nn.Linear(5, 3, bias=False), [x(5)]),
        "embedding": Case(lambda: nn.Embedding(5, 3, padding_idx=1), [torch.tensor([[4, 1], [0, 4]])]),
        "layer_norm": Case(lambda: nn.LayerNorm(4), [x(2, 3, 4)]),
        "layer_norm_of_planes": Case(lambda: nn.LayerNorm([3, 4], 0.1, bias=False), [x(2, 3, 4)]),
        "rms_norm": Case(lambda: nn.RMSNorm(4), [x(2, 3, 4)]),
        "group_norm": Case(lambda: nn.GroupNorm(2, 4), [x(2, 4, 3)]),
        "batch_norm1d": Case(lambda: nn.BatchNorm1d(3, 0.1, 0.3, affine=False), [x(4, 3)]),
        "batch_norm2d": Case(lambda: nn.BatchNorm2d(3), [x(2, 3, 2, 2)]),
        "batch_norm3d": Case(lambda: nn.BatchNorm3d(3, track_running_stats=False), [x(2, 3, 2, 1, 2)]),
        "conv1d": Case(lambda: nn.Conv1d(4, 6, 3, 2, 2, 2, 2, padding_mode="circular"), [x(2, 4, 7)]),
        "conv2d": Case(lambda: nn.Conv2d(2, 3, (3, 2), (2, 1), (1, 0)), [x(2, 2, 5, 4)]),
        "conv2d_reflected": Case(lambda: nn.Conv2d(2, 3, 3, padding=(1, 2), padding_mode="reflect"), [x(1, 2, 3, 4)]),
        "conv3d": Case(
            lambda: nn.Conv3d(2, 3, 2, 1, (1, 0, 0), bias=False, padding_mode="replicate"), [x(1, 2, 2, 3, 3)]
        ),
        "conv_transpose1d": Case(lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, 2, dilation=2), [x(2, 4, 3)]),
        "conv_transpose2d": Case(lambda: nn.ConvTranspose2d(5, 2, (4, 2), 2, (1, 0)), [x(1, 5, 2, 3)]),
        "conv_transpose3d": Case(lambda: nn.ConvTranspose3d(2, 3, 2, bias=False), [x(1, 2, 1, 2, 2)]),
        "self_attention": Case(
            lambda: nn.MultiheadAttention(6, 2), [x(3, 2, 6)], lambda layer, x: layer(x, x, x, attn_mask=later(3))[0]
        ),
        "cross_attention": Case(
            lambda: nn.MultiheadAttention(6, 3, batch_first=True),
            [x(2, 4, 6), x(2, 3, 6), padding, later(4)[:, :3]],
            lambda layer, x, memory, padding, mask: layer(x, memory, memory, padding, attn_mask=mask)[0],
        ),
        "attention_of_three_widths": Case(
            lambda: nn.MultiheadAttention(6, 2, bias=False, kdim=3, vdim=5),
            [x(4, 2, 6), x(3, 2, 3), x(3, 2, 5), x(4, 4, 3)],
            lambda layer, query, key, value, mask: layer(query, key, value, attn_mask=mask)[0],
        ),
        "encoder": Case(
            lambda: nn.TransformerEncoderLayer(4, 2, 6, 0.0),
            [x(3, 2, 4), padding],
            lambda layer, x, padding: layer(x, src_key_padding_mask=padding),
        ),
        "encoder_norm_first": Case(
            lambda: nn.TransformerEncoderLayer(4, 2, 6, 0.0, **gelu), [x(2, 3, 4)], lambda layer, x: layer(x, later(3))
        ),
        "decoder": Case(
            lambda: nn.TransformerDecoderLayer(4, 2, 6, 0.0),
            [x(4, 2, 4), x(3, 2, 4), padding],
            lambda layer, x, memory, padding: layer(x, memory, later(4), memory_key_padding_mask=padding),
        ),
        "decoder_norm_first": Case(
            lambda: nn.TransformerDecoderLayer(4, 2, 6, 0.0, **gelu),
            [x(2, 3, 4), x(2, 5, 4), x(3, 3), x(3, 5), x(2, 3)],
        ),
        "rnn": Case(lambda: nn.RNN(2, 3), [x(4, 3, 2)]),
        "rnn_stacked": Case(lambda: nn.RNN(2, 3, 2, "relu", bidirectional=True), [x(4, 3, 2), lengths], packed),
        "gru": Case(lambda: nn.GRU(2, 3, bias=False, batch_first=True), [x(3, 4, 2), x(1, 3, 3)]),
        "gru_stacked": Case(lambda: nn.GRU(2, 3, 2, bidirectional=True), [x(4, 3, 2), lengths, x(4, 3, 3)], packed),
        "lstm": Case(lambda: nn.LSTM(2, 3), [x(4, 3, 2)]),
        "lstm_stacked": Case(
            lambda: nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True),
            [x(3, 5, 2), lengths, x(4, 3, 3), x(4, 3, 3)],
            packed,
        ),
    }


def flattened(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [tensor for part in value for tensor in flattened(part)]


def write(name: str, case: Case) -> None:
    new = [case.layer().state_dict() for _ in range(NEW_LAYERS)]
    first = {key: torch.stack([state[key] for state in new]).float() for key in new[0]}
    results = {
        f"first.{key}": torch.stack([it.mean(), it.square().mean(), it.abs().max()]) for key, it in first.items()
    }

    # Ones and zeros would hide a weight that is misplaced.
    layer = case.layer()
    for tensor in layer.state_dict().values():
        tensor += torch.rand(tensor.shape) * 0.6 - 0.3 if tensor.is_floating_point() else 7
    save_file(layer.state_dict(), FOLDER / f"{name}.safetensors")

    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in case.inputs]
    evaluated = flattened(case.forward(layer.eval(), *inputs))
    trained = flattened(case.forward(layer.train(), *inputs))
    cotangents = [torch.randn(y.shape) for y in trained]
    torch.autograd.backward(trained, cotangents)
    torch.optim.SGD([*layer.parameters(), torch.zeros(1)], 1).step()
    gradients = [x.grad for x in inputs if x.grad is not None]
    lists = {
        "input": inputs,
        "evaluated": evaluated,
        "trained": trained,
        "cotangent": cotangents,
        "gradient": gradients,
    }
    results |= {f"{kind}.{at}": tensor for kind, tensors in lists.items() for at, tensor in enumerate(tensors)}
    results |= {f"stepped.{key}": tensor for key, tensor in layer.state_dict().items()}
    save_file(
        {key: it.detach().contiguous().clone() for key, it in results.items()}, FOLDER / f"{name}.results.safetensors"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    FOLDER.mkdir(exist_ok=True)
    for case_name, each in cases().items():
        write(case_name, each)
