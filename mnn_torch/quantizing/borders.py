"""A scale for each channel, where int8 meets float and a few channels dwarf the others.

So they do in a transformer's residual stream, or in inputs of unlike units, where no layer can undo a
factor. A Scale op on the float side can. It costs a pass over the tensor, so few models get any.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor, fx

from ..format.builder import NetBuilder
from ..format.schema import Net, Op, OpType, Scale
from ..graph.traits import Trait, has
from .network import Network
from .placement import Group, Placement
from .survey import Values

_WORTH = 4
"""Scale ops must divide the squared error of all grids by this."""
_HARMLESS = 0.01**2
_NEAR = 2
"""No more are added once it is within this factor of what all would leave."""
_PRODUCTS = 512
"""They may handle one number for every so many of the layers' multiplications."""


class End(NamedTuple):
    """What an int8 layer reads or writes."""

    tensor: int
    node: fx.Node
    axis: int


def find_borders(placement: Placement) -> dict[Group, list[End]]:
    """The groups that int8 layers only read or only write."""
    network, readers = placement.network, defaultdict[int, list[Op]](list)
    for op in placement.ops:
        for tensor in op.input_indexes:
            readers[tensor].append(op)

    def neighbours(tensors: list[int]) -> Iterator[Op]:
        yield from (placement.writers[x] for x in tensors if x in placement.writers)
        for tensor in (pending := list(tensors)):
            for op in readers[tensor]:
                yield op
                pending += [x for x in op.output_indexes if has(op.type, Trait.VIEW) and x not in pending]

    inputs, outputs, borders = {}, {}, {}
    for site in network.sites:
        op = network.net.oplists[site.position]
        if (result := op.output_indexes[0]) in placement.layers:
            inputs[op.input_indexes[0]] = site.node.all_input_nodes[0], site.channel_axis
            outputs[result] = site.node, site.channel_axis
    for group in placement.groups:
        read, written = ([End(x, *side[x]) for x in group.tensors if x in side] for side in (inputs, outputs))
        # Beside an op that hands grids on, a Scale would have one on both sides, and run in int8.
        spreads = any(has(op.type, Trait.SHARES_GRID) for op in neighbours(group.tensors))
        fits = all(end.tensor in network.packed for end in read + written)
        if bool(read) != bool(written) and fits and not (group.capped or spreads):
            borders[group] = read + written
    return borders


def with_border_scales(placement: Placement, values: Mapping[fx.Node, Values]) -> Net | None:
    """The float records with Scale ops of ones where they would gain much, for equalisation to fill in."""
    network, borders = placement.network, find_borders(placement)
    gains, total = {}, 0.0
    for group in placement.groups:
        nodes = [end.node for end in borders.get(group, ())]
        nodes = nodes or [network.nodes[x] for x in group.sources if x in network.nodes]
        seen = [values[node] for node in nodes if node in values]
        low = min([0.0, *(float(x.lows.min()) for x in seen)])
        span = max([0.0, *(float(x.highs.max()) for x in seen)]) - low
        total += (harm := sum(_rounding(x, span) for x in seen))
        if group in borders:
            own = [(2 * x.highs.maximum(-x.lows).amax(1)).clamp(max=span) for x in seen]
            gains[group] = harm - sum(map(_rounding, seen, own))
    sizes = {group: sum(network.shapes[end.tensor].numel() for end in borders[group]) for group in gains}
    products = sum(network.result_shape(site).numel() * site.matrix.shape[2] for site in network.sites)
    spare, rest, chosen = products / _PRODUCTS, total, set[int]()
    floor = total - sum(gains.values())
    for group in sorted(gains, key=lambda group: -gains[group] / max(sizes[group], 1)):
        # Each must spare more than an average grid would cost at best.
        if rest > _NEAR * floor and gains[group] > floor / len(placement.groups) and sizes[group] <= spare:
            spare, rest = spare - sizes[group], rest - gains[group]
            chosen.update(end.tensor for end in borders[group])
    return _inserted(network, chosen, placement.layers) if total > max(_WORTH * rest, _HARMLESS) else None


def _rounding(seen: Values, spans: Tensor | float) -> float:
    """The squared error of the outputs, if each channel's grid spans so much."""
    return float((seen.harm.double() * (spans / 255) ** 2).sum()) / 12


def _inserted(network: Network, tensors: set[int], layers: set[int]) -> Net:
    """A Scale follows each of these tensors: for all readers of a layer's result, and else for the layers."""
    b, scaled = NetBuilder(replace(network.net, oplists=[])), dict[int, int]()
    for op in network.net.oplists:
        is_layer = not layers.isdisjoint(op.output_indexes)
        read = (scaled.get(x, x) if is_layer or x in layers else x for x in op.input_indexes)
        b.ops.append(op := replace(op, input_indexes=tuple(read)))
        for old in sorted(tensors.intersection(op.output_indexes)):
            ones = np.ones(network.shapes[old][1], np.float32)
            table = Scale(len(ones), ones, np.zeros_like(ones))
            scaled[old] = new = b.add(OpType.Scale, table, old, name=f"{b.tensors[old]}__scale")
            if old in layers:  # The name may be an output's, so it stays with the numbers.
                op.name = op.name or b.tensors[old]
                b.tensors[old], b.tensors[new] = b.tensors[new], b.tensors[old]
    return b.net()
