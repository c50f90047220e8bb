"""Which channels can be rescaled without changing what the model computes.

A layer can multiply an output channel by any positive factor, if every layer that reads it divides by the
same. So each channel gets a label, and the labels flow through the graph beside the data. An op lets them
through if, tried on random numbers, it commutes with the factors; any other op fixes them at 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..format.schema import OpType
from ..graph.traits import Trait, has
from ..ops import Scale
from ..support.internals import tree_leaves, tree_map
from .network import Network, Run
from .sets import DisjointSets

ZERO, FIXED = 0, 1
"""The label of padding, which suits any factor, and that of whatever must stay as it is."""

_MIXING = (OpType.Pooling, OpType.Pooling3D, OpType.Interp, OpType.Resize, OpType.Reduction, OpType.PReLU)


@dataclass
class Channels:
    """Labels for each channel, on the CPU. Channels that must share a factor share a label."""

    count: int
    reads: dict[fx.Node, Tensor]
    """Of the input of each layer that can undo a factor."""
    writes: dict[fx.Node, Tensor]
    """Of the output of those layers."""
    watched: dict[fx.Node, tuple[int, Tensor]]
    """The axis and the labels of each watched node whose channels have labels."""


def find_channels(
    network: Network, inputs: Sequence[Tensor], watched: set[fx.Node], signed: bool
) -> Channels:
    """A layer's own ReLU6 lets positive factors through, and the caller must keep it from clipping.

    Labels for ``signed`` factors stop at any rectifier. A PReLU then reads and writes labels as a layer does.
    """
    tracer = _Tracer(network, inputs, watched, signed)
    tracer.watched(tracer.label)
    roots = torch.tensor([tracer.sets.find(label) for label in range(tracer.count)], device="cpu")
    roots = torch.where((roots == tracer.sets.find(FIXED)) | (roots == ZERO), FIXED, roots)
    reads, writes = ({node: roots[x] for node, x in side.items()} for side in (tracer.reads, tracer.writes))
    return Channels(tracer.count, reads, writes, {n: (a, roots[x]) for n, (a, x) in tracer.found.items()})


class _Tracer(Run):
    """Keeps a node's labels in a tensor that broadcasts to its value, or in a tuple of those."""

    def __init__(
        self, network: Network, inputs: Sequence[Tensor], watched: set[fx.Node], signed: bool
    ) -> None:
        super().__init__(network.program, inputs)
        self.network, self.wanted, self.signed = network, watched, signed
        self.layers = {site.node: site.channel_axis for site in network.sites}
        self.sets, self.count = DisjointSets[int](), 2
        self.labels: dict[fx.Node, Any] = {}
        self.reads: dict[fx.Node, Tensor] = {}
        self.writes: dict[fx.Node, Tensor] = {}
        self.found: dict[fx.Node, tuple[int, Tensor]] = {}
        self.random = torch.Generator().manual_seed(0)

    def label(self, node: fx.Node, value: Any) -> Any:
        module, kind = self.network.module_of(node), self.network.op_of(node).type
        sources = [x for x in node.all_input_nodes if x in self.labels]
        leaves = tree_leaves(value)
        labels = None
        if node in self.layers:
            labels = self._layer(node, value, self.layers[node])
        elif type(module) is Scale and len(node.args) == 1 and len(module.weight) > 1 and value.ndim > 1:
            labels = self._layer(node, value, -1 if module.layout == "NHWC" else 1)
        elif type(module) is nn.PReLU and self.signed and len(module.weight) > 1:
            labels = self._layer(node, value, 1)
        elif type(module) in (nn.LayerNorm, nn.RMSNorm) and getattr(module.weight, "ndim", 0) == 1:  # type: ignore[union-attr]
            for source in sources:  # Its weights come last, so it can add factors but undo none.
                self._fix(self.labels[source])
            labels = self._layer(node, value, -1)
        elif not sources or node.target == "size" or has(kind, Trait.SHAPE_ONLY):
            return value
        elif node.op == "output" or not all(_is_float(x) and x.numel() for x in leaves):
            pass
        elif node.target is F.hardtanh and has(kind, Trait.CONVOLVES):
            labels = None if self.signed else self.labels[sources[0]]
        elif has(kind, Trait.ELEMENTWISE):
            labels = self._elementwise(node, sources)
        elif has(kind, Trait.VIEW | Trait.CONVOLVES) or kind in _MIXING:
            joined = [x for x in node.all_input_nodes if _is_float(self.env[x]) and has(kind, Trait.JOINS)]
            labels = self._moved(node, list(dict.fromkeys(sources + joined)))
        if labels is None:
            for source in sources:
                self._fix(self.labels[source])
            return value
        self.labels[node] = labels
        if node in self.wanted:
            axis = next((axis for axis, size in enumerate(labels.shape) if size > 1), 0)
            self.found[node] = axis, self._along(labels, value, axis)
        return value

    def _layer(self, node: fx.Node, value: Tensor, axis: int) -> Tensor:
        source = node.all_input_nodes[0]
        self.reads[node] = self._along(self._labels_of(source), self.env[source], axis)
        self.writes[node] = torch.arange(self.count, self.count + value.shape[axis], device="cpu")
        self.count += value.shape[axis]
        shape = [1] * value.ndim
        shape[axis] = -1
        return self.writes[node].to(value.device).view(shape)

    def _along(self, labels: Tensor, value: Tensor, axis: int) -> Tensor:
        """A label for each position on ``axis``. Labels that vary along another axis are fixed."""
        size = value.shape[axis] if value.ndim else 1
        if labels.numel() != (labels.shape[axis] if labels.ndim else 1):
            self._fix(labels)
            return torch.full((size,), FIXED, device="cpu")
        return labels.flatten().cpu().expand(size)

    def _elementwise(self, node: fx.Node, sources: list[fx.Node]) -> Tensor | None:
        """A sum needs one factor on all of its operands, and a product passes on that of the largest."""
        if not all(isinstance(self.env[x], Tensor) for x in sources):
            return None
        sources = sorted(sources, key=lambda x: -self.env[x].numel())
        noise = {x: self._noise(self.env[x]) for x in sources}
        y, factor = self._call(node, noise), -4 if self.signed else 4
        for scaled in (sources, sources[:1]):
            if isinstance(y, Tensor) and _close(
                self._call(node, noise | {x: factor * noise[x] for x in scaled}), factor * y
            ):
                for other in sources[len(scaled) :]:
                    self._fix(self.labels[other])
                stacked = torch.stack(torch.broadcast_tensors(*(self.labels[x] for x in scaled)))
                for labels in stacked.flatten(1).T.cpu().unique(dim=0).tolist() if stacked.ndim > 1 else ():
                    self.sets.join(label for label in labels if label != ZERO)
                result = stacked.amax(0)
                return _compressed(result.view((1,) * (y.ndim - result.ndim) + result.shape))
        return None

    def _moved(self, node: fx.Node, sources: list[fx.Node]) -> Any:
        """An op that copies or averages numbers does the same to their labels."""
        given = {x: self._labels_of(x) for x in sources}

        def call(function: Any) -> Any:
            return self._call(node, {x: tree_map(function, given[x], self.env[x]) for x in sources})

        sums = call(lambda labels, like: labels.to(like).expand_as(like).contiguous())
        counts = call(lambda labels, like: (labels != ZERO).to(like).expand_as(like).contiguous())
        result = tree_map(lambda a, n: (a / n).nan_to_num(ZERO, FIXED, FIXED).round().long(), sums, counts)
        result = tree_map(lambda labels: _compressed(labels.clamp(ZERO, self.count - 1)), result)
        factors = torch.rand(self.count, generator=self.random, device="cpu").to(tree_leaves(sums)[0]) + 1
        factors = -factors if self.signed else factors
        noise = {x: tree_map(self._noise, self.env[x]) for x in sources}
        noise = {x: tree_map(lambda labels, y: y * (labels != ZERO), given[x], noise[x]) for x in sources}

        def scaled(labels: Any, values: Any) -> Any:
            return tree_map(lambda label, value: factors[label] * value, labels, values)

        actual = self._call(node, {x: scaled(given[x], noise[x]) for x in sources})
        expected = scaled(result, self._call(node, noise))
        return result if all(map(_close, tree_leaves(actual), tree_leaves(expected))) else None

    def _labels_of(self, node: fx.Node) -> Any:
        if node in self.labels:
            return self.labels[node]
        return torch.full((1,) * self.env[node].ndim, FIXED, device=self.env[node].device)

    def _call(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        real = self.env
        self.env = {x: values.get(x, real[x]) for x in node.all_input_nodes}
        try:
            return self.run_node(node)
        finally:
            self.env = real

    def _noise(self, like: Tensor) -> Tensor:
        """Numbers of both signs and many sizes, so that any threshold shows."""
        pool = (
            20 * torch.rand(min(like.numel(), 4099), generator=self.random, device="cpu") - 10
        ).sinh() / 20
        return pool.to(like).repeat(like.numel() // max(len(pool), 1) + 1)[: like.numel()].view(like.shape)

    def _fix(self, labels: Any) -> None:
        for leaf in tree_leaves(labels):
            self.sets.join([FIXED, *(label for label in leaf.cpu().unique().tolist() if label != ZERO)])


def _compressed(labels: Tensor) -> Tensor:
    """``labels`` with size 1 on each axis along which nothing but padding differs."""
    for axis in reversed(range(labels.ndim)):
        top = labels.amax(axis, keepdim=True)
        if ((labels == top) | (labels == ZERO)).all():
            labels = top
    return labels


def _close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, 1e-4, 1e-2)


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()
