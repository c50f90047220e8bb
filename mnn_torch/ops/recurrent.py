"""LSTM, GRU and plain recurrent layers, on torch's fused kernels wherever those can run.

Weights arrive in MNN's gate orders, and are rearranged into torch's on each call.
See ``source/geometry/GeometryLSTM.cpp`` and ``source/backend/cpu/CPURNNSequenceGRU.cpp``.
"""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..support import devices, tracing
from .control import recur

Cell = Literal["lstm", "gru", "gru_reset_first", "rnn"]

_TORCH_GATES = {"lstm": "ifco", "gru": "rzc", "gru_reset_first": "rzc", "rnn": "c"}
_MAX_IDENTITY = 512


def run_cell(
    cell: Cell,
    gates: str,
    x: Tensor,
    weights: Sequence[Tensor | None],
    state: Sequence[Tensor | None],
    reverse: bool = False,
) -> tuple[Tensor, ...]:
    """One direction over (T, N, I): the outputs (T, N, H), then the last hidden and cell states (N, H).

    Args:
        cell: "gru_reset_first" applies the reset gate before the recurrent weights, which torch's GRU cannot.
        gates: The order of the gates in the weights, such as "iofc".
        x: The inputs or, without input weights, what those would have made of them.
        weights: Input and recurrent weights, then their biases. Only the recurrent weights must be there.
        state: The first hidden and cell states, which are broadcast. None is zeros.
        reverse: Go from the last step to the first. The outputs stay in the order of the inputs.
    """
    order = [gates.index(gate) for gate in _TORCH_GATES[cell]]
    w_ih, w_hh, b_ih, b_hh = [None if w is None else _reorder(w, order, 0) for w in weights]
    assert w_hh is not None
    width, size = w_hh.shape
    if w_ih is not None and x.shape[-1] != w_ih.shape[1]:
        raise ValueError(f"expected {w_ih.shape[1]} input features, got shape {list(x.shape)}")
    zeros = x.new_zeros(x.shape[1], size)
    first = [zeros if s is None else s.reshape(-1, size).expand_as(zeros) for s in state]
    x = x if w_ih is not None else _reorder(x, order, 2)
    x = x.flip(0) if reverse else x
    if _fuses(cell, x) and (w_ih is not None or width <= _MAX_IDENTITY or devices.backend(x) == "cuda"):
        w_ih = torch.eye(width, dtype=x.dtype, device=x.device) if w_ih is None else w_ih
        biases = [x.new_zeros(width) if bias is None else bias for bias in (b_ih, b_hh)]
        y, *last = _fused(cell, x, [w_ih, w_hh, *biases], first)
    else:
        y, *last = _stepped(cell, x if w_ih is None else F.linear(x, w_ih, b_ih), w_hh, b_hh, first)
    return y.flip(0) if reverse else y, *last


def onnx_layer(
    cell: Cell, x: Tensor, w: Tensor, r: Tensor, bias: Tensor, *state: Tensor
) -> tuple[Tensor, ...]:
    """ONNX's LSTM or RNN, its two biases added: (T, N, I) to (T, D, N, H) and the last states (D, N, H)."""
    gates, states = ("iofc", 2) if cell == "lstm" else ("c", 1)
    bias = bias.reshape(-1)[: r.shape[0] * r.shape[1]].reshape(r.shape[:2])
    results = []
    for i in range(w.shape[0]):
        first = [_direction(state[k], i, w.shape[0]) if k < len(state) else None for k in range(states)]
        results.append(run_cell(cell, gates, x, (w[i], r[i], bias[i], None), first, i == 1))
    return _join_directions(results)


def onnx_gru(cell: Cell, x: Tensor, weights: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, ...]:
    """The same for a GRU. Each direction has gate weights and bias, candidate ones, and a recurrent bias."""
    directions, results = len(weights) // 5, []
    for i in range(directions):
        *rest, recurrent_bias = weights[5 * i : 5 * i + 5]
        first = None if state is None else _direction(state, i, directions)
        joined = (*_split_gru(*rest), recurrent_bias.reshape(-1))
        results.append(run_cell(cell, "zrc", x, joined, [first], i == 1))
    return _join_directions(results)


def tensorflow_gru(x: Tensor, weights: Sequence[Tensor], reverse: bool, keep_all: bool) -> Tensor:
    """One direction of the first GRU: (N, T, I) to (N, T, H) in the order taken, or to (N, H)."""
    x = x.transpose(0, 1)
    y, last = run_cell(
        "gru_reset_first", "rzc", x.flip(0) if reverse else x, (*_split_gru(*weights), None), [None]
    )
    return y.transpose(0, 1) if keep_all else last


def caffe_lstm(x: Tensor, w: Tensor, r: Tensor | None, bias: Tensor | None, size: int) -> Tensor:
    """(N, T, 1, I) to (N, T, 1, H). Without ``r``, ``w`` holds both weights and then the biases."""
    features, gates, w = x.shape[3], "ifoc", w.reshape(-1)
    if r is None:
        gates = "ifco"
        w, r, own_bias = w.split([4 * size * features, 4 * size * size, 8 * size])
        bias = own_bias[: 4 * size] if bias is None else bias
    bias = None if bias is None else bias.reshape(-1, 4 * size).sum(0)
    weights = w.reshape(4 * size, features), r.reshape(4 * size, size), bias, None
    # MNN reads the first N * T rows, whatever the third size is.
    steps = (
        x[:, :, 0] if x.shape[2] == 1 else x.flatten(0, 2)[: x.shape[0] * x.shape[1]].view(*x.shape[:2], -1)
    )
    return (
        run_cell("lstm", gates, steps.transpose(0, 1), weights, [None, None])[0].transpose(0, 1).unsqueeze(2)
    )


def lstm_block_cell(
    x: Tensor,
    cell: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    peepholes: Sequence[Tensor] | None,
    forget_bias: float,
    clip: float,
) -> tuple[Tensor, ...]:
    """One step of TensorFlow's LSTM, with all seven of its results: i, cs, f, o, ci, co and h."""
    i, candidate, f, o = (torch.cat([x, hidden], 1) @ weight + bias).chunk(4, 1)
    if peepholes:
        i, f = i + cell * peepholes[0], f + cell * peepholes[1]
    i, f, candidate = i.sigmoid(), (f + forget_bias).sigmoid(), candidate.tanh()
    cell = candidate * i + cell * f
    cell = cell.clamp(-clip, clip) if clip > 0 else cell
    o, squashed = (o + cell * peepholes[2] if peepholes else o).sigmoid(), cell.tanh()
    return i, cell, f, o, candidate, squashed, squashed * o


class Recurrence(nn.Module):
    """The recurrent half of an LSTM or GRU whose inputs were already projected, as the converter's loops do.

    It maps gates (T * N, G * H, 1, 1) to the last states (N, H) and then the outputs (T, N, H) of each step
    in the order taken.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(self, cell: Cell, reverse: bool) -> None:
        super().__init__()
        self.cell, self.reverse = cell, reverse
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)

    def forward(self, gates: Tensor, steps: int, batch: int, *state: Tensor) -> tuple[Tensor, ...]:
        x = gates.reshape(steps, batch, self.weight.shape[0])
        order, weights = "iofc" if self.cell == "lstm" else "zrc", (None, self.weight, None, self.bias)
        y, *last = run_cell(self.cell, order, x.flip(0) if self.reverse else x, weights, state)
        return *last, y

    def extra_repr(self) -> str:
        return f"{self.cell!r}, hidden_size={self.weight.shape[1]}, reverse={self.reverse}"


def _fuses(cell: Cell, x: Tensor) -> bool:
    """The fused kernels have no rule for ``vmap``, and tracing them freezes the number of steps."""
    exported = tracing.exporting() and tracing.is_static(x.shape[0])
    return cell != "gru_reset_first" and (exported or tracing.is_eager(x)) and x.numel() > 0


def _fused(cell: Cell, x: Tensor, weights: list[Tensor], state: list[Tensor]) -> tuple[Tensor, ...]:
    if (dtype := devices.autocast_dtype(x)) and x.dtype != torch.float64:
        # MPS's autocast leaves these ops out. On the CPU, torch picks oneDNN before autocast narrows the
        # input, and fails if the processor lacks that dtype.
        x, weights, state = x.to(dtype), [w.to(dtype) for w in weights], [s.to(dtype) for s in state]
    if devices.backend(x) == "cuda":
        # cuDNN wants the weights in one buffer.
        pieces = torch.cat([w.reshape(-1) for w in weights]).split([w.numel() for w in weights])
        weights = [piece.view(w.shape) for piece, w in zip(pieces, weights, strict=True)]
    first = [s.unsqueeze(0).contiguous() for s in state]
    settings = True, 1, 0.0, torch.is_grad_enabled() and not tracing.exporting(), False, False
    y: Tensor
    if cell == "lstm":
        y, *last = torch.lstm(x, first, weights, *settings)
    else:
        y, *last = (torch.gru if cell == "gru" else torch.rnn_tanh)(x, first[0], weights, *settings)
    return y, *[s.squeeze(0) for s in last]


def _stepped(
    cell: Cell, x: Tensor, w: Tensor, bias: Tensor | None, state: list[Tensor]
) -> tuple[Tensor, ...]:
    size = w.shape[1]

    def lstm(gates: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        i, f, candidate, o = (gates + F.linear(h, w)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * candidate.tanh()
        return o.sigmoid() * c.tanh(), c

    def gru(gates: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        own = F.linear(h, w, bias) if cell == "gru" else F.linear(h, w[: 2 * size])
        r, z = (gates[:, : 2 * size] + own[:, : 2 * size]).sigmoid().chunk(2, 1)
        recalled = r * own[:, 2 * size :] if cell == "gru" else F.linear(r * h, w[2 * size :])
        candidate = (gates[:, 2 * size :] + recalled).tanh()
        return (candidate + z * (h - candidate),)

    def rnn(gates: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        return ((gates + F.linear(h, w)).tanh(),)

    x = x if bias is None or cell == "gru" else x + bias
    last, y = recur(lstm if cell == "lstm" else rnn if cell == "rnn" else gru, state, x, w)
    return y, *last


def _reorder(x: Tensor, order: list[int], axis: int) -> Tensor:
    if order == sorted(order):
        return x
    parts = x.chunk(len(order), axis)
    return torch.cat([parts[i] for i in order], axis)


def _split_gru(gate: Tensor, gate_bias: Tensor, candidate: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """Input weights, recurrent weights and input bias, from matrices for the input and state joined."""
    size = candidate.shape[-1]
    joined = torch.cat([gate.reshape(-1, 2 * size), candidate.reshape(-1, size)], 1).t()
    return joined[:, :-size], joined[:, -size:], torch.cat([gate_bias.reshape(-1), bias.reshape(-1)])


def _direction(state: Tensor, index: int, directions: int) -> Tensor:
    return state.reshape(directions, -1, state.shape[-1])[index]


def _join_directions(results: list[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    return tuple([torch.stack(parts, 0 if i else 1) for i, parts in enumerate(zip(*results, strict=True))])
