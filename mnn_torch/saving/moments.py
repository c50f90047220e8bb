"""What the inputs of a model's layers look like, learned with no data by running it on noise.

Most of the harm from rounding a pointwise layer comes from the means of its input channels and from how they
move together. The layers before it decide both, more than the picture does, so noise is enough to show them.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from ..model.module import Model
from ..model.weights import weights_of
from .storage import Storages, storage_for
from .trial import FAILURES, Bounded, outputs_of, suitable_inputs

_LEVELS = ((0, 0.5), (0.5, 0.25), (0, 1), (128, 60)) * 2
"""The mean and the deviation of each run. A file does not say how its input is normalised, so the usual ways
take turns: -1 to 1, 0 to 1, standardised, and bytes."""
_OCTAVES, _COLOURS = 6, 4
_WIDEST, _MOST_ROWS = 2048, 4096
_DAMPING = 0.1


def narrow_pointwise(model: Model, storages: Storages) -> set[str]:
    """The weights of linear and 1x1 layers that are to get under 8 bits. Tied ones must round alike."""
    weights = [x for x in weights_of(model) if x.attribute == "weight"]
    uses = Counter[object](id(x.parameter) for x in weights if x.parameter is not None)
    uses.update(x.origin for x in weights)
    return {
        x.name
        for x in weights
        if storage_for(storages, x.name) in range(2, 8)
        and 1 < _pointwise_width(x.owner) <= _WIDEST
        and max(uses[id(x.parameter)], uses[x.origin]) == 1
    }


def input_moments(model: Model, names: Collection[str]) -> dict[str, Tensor]:
    """For those of these weights that noise reaches, a positive definite guess at the mean of x xᵀ.

    ``model`` is a private one on the CPU.
    """
    if (trial := suitable_inputs(model)) is None:
        return {}
    sums: dict[str, Tensor] = {}

    def add(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].movedim(-3, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        x = x.reshape(-1, x.shape[-1])
        x = x[:: len(x) // _MOST_ROWS | 1].float()
        moment = x.T @ x
        moment /= moment.diagonal().mean()  # Each run counts the same, however loud.
        if moment.isfinite().all():
            sums[name] = sums.get(name, 0) + moment

    for weight in weights_of(model):
        if weight.name in names:
            weight.owner.register_forward_pre_hook(functools.partial(add, weight.name))
    random = torch.Generator().manual_seed(0)
    for mean, deviation in _LEVELS:
        inputs = [
            mean + deviation * _noise(x.shape, random) if x.is_floating_point() and x.numel() > 1 else x
            for x in trial[0]
        ]
        with contextlib.suppress(*FAILURES), Bounded():
            outputs_of(model, inputs)
    for moment in sums.values():
        # Real data differs, and may stir a channel that noise left quiet.
        moment.diagonal().add_(_DAMPING * (moment.diagonal() + moment.diagonal().mean()))
    return sums


def _pointwise_width(layer: nn.Module) -> int:
    if isinstance(layer, nn.Conv2d):
        return layer.in_channels if layer.kernel_size == (1, 1) and layer.groups == 1 else 0
    return layer.in_features if isinstance(layer, nn.Linear) else 0


def _noise(shape: Sequence[int], random: torch.Generator) -> Tensor:
    """Like a photo, it is strongest at coarse scales, and much alike along a short axis such as colour."""
    total = torch.zeros(shape, dtype=torch.float32, device="cpu")
    for octave in range(_OCTAVES):
        own = [n if n <= _COLOURS else -(-n // 2**octave) for n in shape]
        common = [1 if n <= _COLOURS else size for n, size in zip(shape, own, strict=True)]
        x = total.new_empty(own).normal_(generator=random)
        x += total.new_empty(common).normal_(0, 2, generator=random)
        for axis, n in enumerate(shape):
            if n > _COLOURS:
                x = x.index_select(axis, torch.arange(n, device="cpu") // 2**octave)
        total += x * 2 ** (octave / 2)
    return total / total.square().mean().sqrt()
