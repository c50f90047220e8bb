"""What a layer sees in the float model and in its quantised copy, while both wait at that layer."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..graph.annotations import annotation
from ..model.module import Model
from ..ops.convolution import as_pixels
from ..ops.quantized.rounding import fake_quantize
from .data import Sample
from .network import Network, Run, Site

_IN_ORDER = (fake_quantize, torch.reshape, as_pixels)
"""Functions that leave the elements in their order."""


class Rows(NamedTuple):
    """Some output pixels of a layer, laid out as (groups, pixels, ...)."""

    given: Tensor
    """What the copy's filters see."""
    shortfall: Tensor
    """What the float filters miss on that, and what a shortcut that is added to them misses."""


class Pairs:
    """A run of both models for each chunk of the data."""

    def __init__(
        self, network: Network, draft: Model, chunks: Sequence[Sample], layers: Collection[str]
    ) -> None:
        self.programs = network.program, draft
        self.runs = [[Run(program, chunk) for program in self.programs] for chunk in chunks]
        self.inputs = [[run.until(layers) for run in pair] for pair in self.runs]

    def advance(self, site: Site, pixels: Sequence[Tensor]) -> Iterator[Rows]:
        """Run up to the next of the layers, which is ``site``, and yield these pixels of each chunk."""
        layers = [program.get_submodule(site.name) for program in self.programs]
        shortcuts = [_shortcut(program.graph, site.name) for program in self.programs]
        for runs, inputs, rows in zip(self.runs, self.inputs, pixels, strict=True):
            windows = [_windows(layer, next(x)) for layer, x in zip(layers, inputs, strict=True)]
            exact, given = (_picked(x, rows, site.groups) for x in windows)
            shortfall = (exact - given) @ site.matrix.mT
            added: list[Any] = [node and run.env.get(node) for run, node in zip(runs, shortcuts, strict=True)]
            count, height, width = windows[0].shape[:3]
            shape = torch.Size([count, len(site.module.weight), height, width])
            if all(isinstance(x, Tensor) and x.numel() == shape.numel() for x in added):
                missed = torch.sub(*(x.reshape(shape) for x in added)).nan_to_num(0, 0, 0)
                shortfall += _picked(missed.movedim(1, 3), rows, site.groups)
            yield Rows(given, shortfall)


def _windows(layer: nn.Module, x: Tensor) -> Tensor:
    """A view of what the filters see, as (samples, height, width, channels, ...)."""
    if not isinstance(layer, nn.Conv2d):
        return x.reshape(-1, 1, 1, x.shape[-1])
    if any(layer.padding):
        x = F.pad(x, [int(layer.padding[i]) for i in (1, 1, 0, 0)])
    for axis, (size, stride, gap) in enumerate(
        zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    ):
        x = x.unfold(2 + axis, gap * (size - 1) + 1, stride)[..., ::gap]
    return x.movedim(1, 3)


def _picked(x: Tensor, rows: Tensor, groups: int) -> Tensor:
    count, height, width = x.shape[:3]  # Where data decides the count, the two models may differ in it.
    rows = rows.to(x.device)
    picked = x[rows // (height * width) % max(count, 1), rows // width % height, rows % width]
    return picked.reshape(len(rows), groups, x.shape[3:].numel() // groups).transpose(0, 1)


def _shortcut(graph: fx.Graph, layer: str) -> fx.Node | None:
    """What is added to a layer's result, element by element, if that sum is all that reads it."""
    (start,) = graph.find_nodes(op="call_module", target=layer)
    node = start
    while len(node.users) == 1 and (user := next(iter(node.users))).target in _IN_ORDER:
        node = user
    if len(node.users) != 1 or user.target is not torch.add or user.kwargs or len(user.all_input_nodes) != 2:
        return None
    if len({note.shape for x in user.all_input_nodes if (note := annotation(x))}) > 1:
        return None
    (other,) = set(user.all_input_nodes) - {node}
    return other.all_input_nodes[0] if other.target is fake_quantize and other > start else other
