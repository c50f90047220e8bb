"""LSTM, GRU and RNN layers as MNN's own ops. torch would unroll them, for one length only."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....format.schema import LSTM, OpType, RNNParam
from ..builder import Builder
from ..opaque import whole
from ..registry import aten, rewrites
from ..values import Value, constant

_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,)}
"""MNN's gates, as positions among torch's."""


def _traced(cell: str, kernel: Callable[..., Any], *args: Any) -> Any:
    """Stands in for ``torch.lstm`` and its like, with an op for each layer and direction."""
    if torch.compiler.is_dynamo_compiling() or len(args) != 9 or not isinstance(args[3], bool):
        return kernel(*args)
    x, state, weights, has_bias, layers, _, _, both_ways, batch_first = args
    states, directions, count = state if cell == "lstm" else [state], 1 + both_ways, 2 + 2 * has_bias
    if len(weights) != layers * directions * count:  # It has projections.
        return kernel(*args)
    x, lasts = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            backward, first = i % directions == 1, [item[i : i + 1] for item in states]
            own = list(weights[i * count : (i + 1) * count])
            if (results := whole(recurrent, _shapes, cell, x.flip(0) if backward else x, first, own)) is None:
                return kernel(*args)
            outputs.append(results[0].flip(0) if backward else results[0])
            lasts.append(results[1:])
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*lasts, strict=True))


KERNELS = {cell: functools.partial(_traced, cell, getattr(torch, cell)) for cell in _GATES}
"""For ``torch.nn``'s layers, whose length would be fixed by the time that a rewrite sees them."""

for _cell in _GATES:
    rewrites(getattr(aten, _cell).input)(functools.partial(_traced, _cell, lambda *_: ...))


def _shapes(cell: str, x: Tensor, states: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(*x.shape[:2], states[0].shape[2]), *states]


def recurrent(g: Builder, cell: str, x: Value, states: list[Value], weights: Sequence[Value]) -> list[Value]:
    units, gates = states[0].shape[2], _GATES[cell]
    zeros = constant(torch.zeros(len(gates) * units))
    w, r, w_bias, r_bias = (
        g.gather(g.reshape(item, (len(gates), units, *item.shape[1:])), 0, constant(torch.tensor(gates)))
        for item in [*weights, zeros, zeros][:4]
    )
    like = [Value((x.shape[0], 1, x.shape[1], units), x.dtype), *states]
    if cell != "gru":
        parts = [
            g.with_rank(g.merge_axes(item, 0, 2), item.rank)
            for item in (w, r, g.binary("ADD", w_bias, r_bias))
        ]
        kind = OpType.LSTM if cell == "lstm" else OpType.RNN
        return g.ops(kind, LSTM(output_count=units), x, *parts, *states, like=like)
    joined, parts = g.concat([w, r], 2), []
    for start, count in ((0, 2), (2, 1)):  # The gates, then the candidate.
        parts.append(g.permute(g.merge_axes(g.slice(joined, 0, start, count), 0, 2), (1, 0)))
        parts.append(g.reshape(g.slice(w_bias, 0, start, count), (1, count * units)))
    table = RNNParam(num_units=units, linear_before_reset=True, keep_all_outputs=True)
    return g.ops(
        OpType.RNNSequenceGRU, table, x, *parts, g.reshape(r_bias, (1, 3 * units)), *states, like=like
    )
