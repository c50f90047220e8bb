"""Running a graph that was written for one sample on several."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..support import tracing
from ..support.internals import scan, tree_map

Outputs = Tensor | tuple[Tensor, ...]
Graph = Callable[..., Outputs]


class UnevenResults(ValueError):
    """The samples' results have shapes that cannot be joined."""


def repeat(x: Tensor, count: int) -> Tensor:
    """``count`` copies of ``x``, joined on axis 0."""
    return x.expand(count, *x.shape).flatten(0, 1)


def map_samples(graph: Graph, inputs: Sequence[Tensor], batched: Sequence[int]) -> Outputs:
    """The graph's results for each sample, joined on axis 0. Inputs outside ``batched`` are shared."""
    axes = tuple([0 if i in batched else None for i in range(len(inputs))])
    samples = [x.unsqueeze(1) if i in batched else x for i, x in enumerate(inputs)]
    stacked = torch.vmap(graph, axes, randomness="different")(*samples)
    return tree_map(_joined, stacked)


def scan_samples(graph: Graph, inputs: Sequence[Tensor], batched: Sequence[int]) -> Outputs:
    """The same as one loop in a traced graph, which leaves the number of samples free where vmap fixes it."""

    def step(nothing: Tensor, sample: list[Tensor]) -> tuple[Tensor, Outputs]:
        results = graph(
            *[sample[batched.index(i)][None] if i in batched else x for i, x in enumerate(inputs)]
        )
        return nothing.clone(), tree_map(torch.clone, results)

    tracing.protect_operands()
    nothing = inputs[batched[0]].new_zeros(1, dtype=torch.float32)
    return tree_map(_joined, scan(step, nothing, [inputs[i] for i in batched])[1])


def loop_samples(graph: Graph, inputs: Sequence[Tensor], batched: Sequence[int]) -> Outputs:
    """The same, one sample at a time, for a graph that branches on data."""
    results = [
        graph(*[x[sample : sample + 1] if i in batched else x for i, x in enumerate(inputs)])
        for sample in range(inputs[batched[0]].shape[0])
    ]
    return tree_map(_concatenated, *results)


def _concatenated(*parts: Tensor) -> Tensor:
    if any(x.shape[1:] != parts[0].shape[1:] for x in parts):
        raise UnevenResults(f"cannot join results of the shapes {[list(x.shape) for x in parts]} on axis 0")
    return torch.cat([torch.atleast_1d(x) for x in parts])


def _joined(stacked: Tensor) -> Tensor:
    return (stacked.flatten(0, 1) if stacked.ndim > 1 else stacked).contiguous()
