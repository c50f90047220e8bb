"""Running a graph that was written for one sample on several."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

Outputs = Tensor | tuple[Tensor, ...]
Graph = Callable[..., Outputs]


def repeat(x: Tensor, count: int) -> Tensor:
    """``count`` copies of ``x``, joined on axis 0."""
    return x.expand(count, *x.shape).flatten(0, 1)


def map_samples(graph: Graph, inputs: Sequence[Tensor], batched: Sequence[int]) -> Outputs:
    """The graph's results for each sample, joined on axis 0. Inputs outside ``batched`` are shared."""
    axes = tuple([0 if i in batched else None for i in range(len(inputs))])
    samples = [x.unsqueeze(1) if i in batched else x for i, x in enumerate(inputs)]
    stacked = torch.vmap(graph, axes, randomness="different")(*samples)
    return tree_map(lambda x: (x.flatten(0, 1) if x.ndim > 1 else x).contiguous(), stacked)


def loop_samples(graph: Graph, inputs: Sequence[Tensor], batched: Sequence[int]) -> Outputs:
    """The same, one sample at a time, for a graph that branches on data."""
    results = [
        graph(*[x[sample : sample + 1] if i in batched else x for i, x in enumerate(inputs)])
        for sample in range(inputs[batched[0]].shape[0])
    ]
    return tree_map(lambda *parts: torch.cat([torch.atleast_1d(x) for x in parts]), *results)
