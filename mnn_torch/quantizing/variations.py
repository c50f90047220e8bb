"""Variations of the calibration pictures, which stand for what a few dozen samples do not show."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .data import FAILURES, Sample
from .network import Network, Run

_MOST_SAMPLES, _MOST_BYTES = 32, 2**28
_MOST_CHANNELS, _LEAST_SIDE = 4, 8


def variations_of(network: Network, chunks: Sequence[Sample], sample_bytes: int) -> list[Sample]:
    """The first chunks with their pictures changed at random, less any that the model cannot take."""
    size = max((len(x) for x in chunks[0] if _channel_axis(x)), default=0)
    count = min(_MOST_SAMPLES, _MOST_BYTES // sample_bytes) // size if size else 0
    spans = [_span(known) for known in zip(*chunks, strict=True)] if count else []
    varied = [
        tuple(_varied(x, seed, *span) for x, span in zip(chunk, spans, strict=True))
        for seed, chunk in enumerate(chunks[:count])
    ]
    return [chunk for chunk in varied if _stays_finite(network, chunk)]


def _channel_axis(x: Tensor) -> int | None:
    """Of a batch of pictures."""
    if x.ndim != 4 or not x.is_floating_point() or not x.numel():
        return None
    shapes = {axis: x.movedim(axis, 1).shape for axis in (1, 3)}
    return next(
        (i for i, (_, c, *sides) in shapes.items() if c <= _MOST_CHANNELS and min(sides) >= _LEAST_SIDE), None
    )


def _span(known: Sequence[Tensor]) -> tuple[float, float]:
    """The least and the greatest value of an input's pictures."""
    ends = [float(end) for x in known if _channel_axis(x) for end in x.aminmax()]
    return min(ends, default=0), max(ends, default=0)


def _varied(x: Tensor, seed: int, low: float, high: float) -> Tensor:
    """Pictures mirrored, zoomed, moved, recoloured and relit, with values from ``low`` to ``high``."""
    if not (axis := _channel_axis(x)):
        return x
    random, x = torch.Generator().manual_seed(seed), x.movedim(axis, 1)
    draws = 2 * torch.rand(7, len(x), generator=random, device="cpu") - 1
    zoom, across, down, left, top, contrast, light = draws.to(x)
    zoom, zero = 2**zoom, torch.zeros_like(zoom)
    view = torch.stack([zoom.copysign(across), zero, left / 2, zero, zoom.copysign(down), top / 2], 1)
    grid = F.affine_grid(view.view(-1, 2, 3), list(x.shape), align_corners=False)
    x = F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)
    colours = torch.rand(*x.shape[:2], 1, 1, generator=random, device="cpu").argsort(1)
    x, mean = x.take_along_dim(colours.to(x.device), 1), x.mean((1, 2, 3), True)
    x = torch.lerp(mean, x, 2 ** contrast.view_as(mean)) + light.view_as(mean) * (high - low) / 4
    return x.clamp(low, high).movedim(1, axis).contiguous()


def _stays_finite(network: Network, chunk: Sample) -> bool:
    layers = {site.node for site in network.sites}

    def watch(node: fx.Node, x: Any) -> Any:
        if node in layers and not x.isfinite().all():
            raise ValueError("not finite")
        return x

    try:
        Run(network.program, chunk).watched(watch)
    except FAILURES:
        return False
    return True
