"""Layers and parameters with another number of classes. What belongs to the classes starts afresh."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from ..ops.quantized.convolution import Int8Conv2d
from ..saving.widths import Cast
from ..saving.widths.tracks import Track

_WIDTHS = ("out_channels", "out_features", "channels", "num_parameters")


def resized_layer(old: nn.Module, track: Track, size: int, growth: int) -> nn.Module | None:
    """A copy of a layer that has ``size`` channels in the file, or None if it fits any number."""
    if isinstance(old, Cast):
        cast = copy.deepcopy(old)
        cast.scale, cast.zero = (
            old.scale.mean(),
            old.zero.mean().round() if old.zero.numel() > 1 else old.zero,
        )
        return cast
    if isinstance(old, nn.PReLU) and old.num_parameters == 1:
        return None
    sources, is_class = map(torch.from_numpy, track.sources(size, growth))
    new = copy.deepcopy(old)
    vars(new).update({key: len(sources) for key in _WIDTHS if hasattr(old, key)})
    for key, weight in old.named_parameters():
        setattr(new, key, nn.Parameter(weight.new_empty(len(sources), *weight.shape[1:])))
    if isinstance(new, Int8Conv2d):
        new.weight_scale = new.weight_scale.new_zeros(
            len(sources)
        )  # So each filter gets the finest that fits.
    new.reset_parameters()  # type: ignore[operator]
    for key in ("weight", "bias", "weight_scale"):
        if (
            isinstance(before := getattr(old, key, None), Tensor)
            and len(before) == size
            and not is_class.all()
        ):
            getattr(new, key).data[~is_class] = before.data[sources[~is_class]]
    return new


def resized_constant(old: Tensor, track: Track, growth: int, neutral: float | None) -> Tensor:
    """A number that the last classes share goes on to the new ones. Numbers for each class are reset."""
    sources, is_class = track.sources(old.shape[track.axis], growth)
    rows = old.detach().movedim(track.axis, 0)
    new = rows[torch.from_numpy(sources)]
    values = rows.unflatten(0, (-1, track.count, track.inner))
    last = [values[:, i] for i in track.classes[-2:]]
    if neutral is not None and not torch.equal(last[0], last[-1]):
        new[torch.from_numpy(np.flatnonzero(is_class))] = neutral
    return new.movedim(0, track.axis).contiguous()
