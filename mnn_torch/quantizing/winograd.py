"""Choosing the 3x3 layers that MNN runs by Winograd's method, which is quicker and rounds twice more.

Those roundings would ruin some layers and barely touch others. A layer gets the method only if the share that
it adds to the model's squared error is below the share that it takes off the model's time.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..format.schema import Net
from ..model.module import Model
from ..ops.quantized.convolution import Int8Conv2d
from ..ops.quantized.winograd import from_tiles, to_filters, transformed_tiles
from .data import Sample
from .network import Network, Run, Site
from .survey import Use

_UNITS = 2, 4
_PASS = 32
"""The multiplications that take as long as transforming or rounding one number, in MNN on x86."""
_HEADROOM = 1.2
_GROWTH = 0.025
"""The most that the scales may add to the size of the weights."""


class Method(NamedTuple):
    site: Site
    attribute: np.ndarray
    """The layer's ``winogradAttr``."""
    saving: float
    """The share of the model's time."""
    harm: float
    """The squared error that it adds to the outputs."""


def choose_methods(
    network: Network, model: Model, chunks: Sequence[Sample], uses: Mapping[Site, Use], harm: float
) -> list[Method]:
    """For a fitted ``model`` whose outputs have the squared error ``harm``."""
    chosen: dict[Site, Method] = {}
    spare = _GROWTH * sum(site.module.weight.numel() for site in network.sites)
    # No harm at all means that no gradient reaches the layer, and so that nothing is known.
    worthy = [x for x in _methods(network, model, chunks, uses) if 0 < x.harm < x.saving * harm]
    for method in sorted(worthy, key=lambda x: x.harm - x.saving * harm):
        if method.site not in chosen and method.attribute.nbytes <= spare:
            chosen[method.site], spare = method, spare - method.attribute.nbytes
    return list(chosen.values())


def with_methods(net: Net, methods: Sequence[Method]) -> Net:
    ops = list(net.oplists)
    for site, attribute, _, _ in methods:
        op = ops[site.position]
        fixed = replace(op.main.symmetric_quan, winograd_attr=attribute)
        ops[site.position] = replace(op, main=replace(op.main, symmetric_quan=fixed))
    return replace(net, oplists=ops)


def _methods(
    network: Network, model: Model, chunks: Sequence[Sample], uses: Mapping[Site, Use]
) -> Iterator[Method]:
    total = sum(_direct_time(network, site) for site in network.sites)
    savings = {
        (site, unit): saving / total
        for site in network.sites
        if _is_plain_3x3(model.get_submodule(site.name))
        for unit in _UNITS
        if (saving := _direct_time(network, site) - _tiled_time(network, site, unit)) > 0
    }
    sites = list(dict.fromkeys(site for site, _ in savings))
    seen: dict[tuple[Site, int], list[Tensor]] = {key: [] for key in savings}
    for chunk in chunks if sites else ():
        for site, x in zip(sites, Run(model, chunk).until({x.name for x in sites}), strict=False):
            for unit in (unit for unit in _UNITS if (site, unit) in seen and x.numel()):
                tiles = transformed_tiles(x, (1, 1), unit + 2, (unit, unit)).flatten(0, 3)
                seen[site, unit].append(torch.stack([*tiles.aminmax(dim=0), tiles.square().mean(0)]).cpu())
    for (site, unit), found in seen.items():
        if found:
            weight = model.get_parameter(f"{site.name}.weight").detach().cpu()
            attribute, variances = _scales(weight, unit, torch.stack(found))
            yield Method(site, attribute, savings[site, unit], float(variances @ uses[site].harm))


def _scales(weight: Tensor, unit: int, seen: Tensor) -> tuple[np.ndarray, Tensor]:
    """The attribute, and the variance of the errors in each output channel.

    ``seen`` has, for each chunk, the least, the largest and the mean square at each position of a tile.
    """
    low, high = _HEADROOM * seen[:, 0].amin(0).clamp(max=0), _HEADROOM * seen[:, 1].amax(0).clamp(min=0)
    tile_scale = ((high - low) / 254).clamp(min=1e-15)
    tile_zero = (-127 - low / tile_scale).round().int()
    matrix = to_filters(unit + 2, 3)
    filters = (matrix @ weight @ matrix.T).flatten(2)
    filter_scale = (filters.abs().amax(1) / 127).clamp(min=1e-15)
    noise = filters.square().sum(1) * tile_scale**2 + filter_scale**2 * weight.shape[1] * seen[:, 2].mean(0)
    fields = tile_scale, tile_zero, filter_scale.T.flatten()
    part = np.concatenate(
        [np.array([0, 0, 3, 3, unit, unit], np.int32), *(x.numpy().view(np.int32) for x in fields)]
    )
    variances = noise / 12 @ from_tiles(unit + 2, (unit, unit)).square().mean(1)
    return np.concatenate([np.array([0, 1, len(part)], np.int32), part]), variances


def _is_plain_3x3(layer: object) -> bool:
    if not isinstance(layer, Int8Conv2d) or layer.depthwise:
        return False
    return layer.kernel_size == (3, 3) and layer.stride == layer.dilation == layer.padding == (1, 1)


def _direct_time(network: Network, site: Site) -> int:
    return network.result_shape(site).numel() * (site.matrix.shape[2] + _PASS)


def _tiled_time(network: Network, site: Site, unit: int) -> int:
    (outputs, inputs), shape = site.module.weight.shape[:2], network.result_shape(site)
    positions = shape[0] * math.prod(-(-size // unit) * (unit + 2) for size in shape[2:])
    return positions * (inputs * outputs + _PASS * (inputs + outputs)) + _PASS * shape.numel()
