"""Inputs to check an exported model with, and the comparison of its results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .metrics import relative_error

Inputs = tuple[Tensor, ...]
Axis = tuple[int, int]
"""An input's position, and one of its axes."""

TOLERANCE, INT8_TOLERANCE = 1e-3, 0.1
RESIZINGS: tuple[Callable[[int, int], int], ...] = (
    lambda size, k: size * (2 - k % 2),
    lambda size, k: size + 1 + 2 * k,
    lambda size, k: size + 2 + 4 * (k % 2),
    lambda size, k: size + 32,
    lambda size, k: (size + 1) // 2,
    lambda size, k: size + size // 2 if size > 4 else size,
)
"""Other values for the ``k``-th free size: odd and even ones, since padding and strides tell them apart.

The last keeps equal sizes equal and channels as they are, for inputs that must fit each other.
"""


def resized(inputs: Inputs, sizes: Mapping[Axis, int]) -> Inputs:
    """The inputs cut or repeated to these sizes. Floats shrink at random, so that samples differ."""
    generator = torch.Generator().manual_seed(0)
    for (i, axis), size in sizes.items():
        if size != (x := inputs[i]).shape[axis]:
            x = x.index_select(axis, torch.arange(size, device="cpu") % x.shape[axis])
            if x.is_floating_point():
                x = x * torch.empty_like(x).uniform_(0.5, 1, generator=generator)
            inputs = (*inputs[:i], x, *inputs[i + 1 :])
    return inputs


def varied(inputs: Inputs) -> Inputs:
    """Other inputs of the same shapes and ranges. Examples that hold one number throughout get others."""
    generator = torch.Generator().manual_seed(1)

    def vary(x: Tensor) -> Tensor:
        x = x.flatten()[torch.randperm(x.numel(), generator=generator)].view(x.shape)
        if x.is_floating_point():
            noise = torch.rand(x.shape, generator=generator)
            return x * (0.5 + noise / 2) if x.any() else noise
        if (
            x.numel() > 1 and x.min() == x.max()
        ):  # Zero is safe as an index, and as a mask it hides something.
            return torch.where(torch.arange(x.numel()).view(x.shape) % 3 == 2, torch.zeros_like(x), x)
        return x

    return tuple(map(vary, inputs))


def runs(module: Callable[..., Any], inputs: Inputs) -> Inputs | None:
    """The module's outputs, or None if it does not take these inputs."""
    try:
        outputs = module(*map(Tensor.clone, inputs))
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return None
    return outputs if isinstance(outputs, tuple) else (outputs,)


def expected_results(module: Callable[..., Any], inputs: Inputs) -> tuple[Inputs, list[bool]] | None:
    """:func:`runs`, and whether each output depends on random draws, which no two runtimes share."""
    seed = torch.get_rng_state()
    if (outputs := runs(module, inputs)) is None:
        return None
    again = outputs if torch.equal(seed, torch.get_rng_state()) else runs(module, inputs) or outputs
    return outputs, [bool(relative_error(y, x)) for x, y in zip(outputs, again, strict=True)]


def output_error(actual: Tensor, expected: Tensor, is_random: bool = False) -> float:
    """The relative error. For indices and masks, which a near tie can flip, the share that differ."""
    if actual.shape == expected.shape:
        if is_random:
            return 0.0
        if not expected.is_floating_point() and expected.dtype not in (torch.uint8, torch.int8):
            return int((actual != expected).sum()) / max(expected.numel(), 1)
    return relative_error(actual, expected)


def difference(actual: Tensor, expected: Tensor, error: float, tolerance: float) -> str:
    if actual.shape != expected.shape:
        return f"the shape {list(actual.shape)} for {list(expected.shape)}"
    return f"an error of {error:.2g}, over {tolerance:g},"


def listed(shapes: Sequence[Sequence[int]]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes)
