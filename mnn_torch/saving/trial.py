"""Running a model on inputs that nobody chose for it, where a random speed could ask for terabytes."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..format.errors import MNNError
from ..importer.limits import SHORT_ELEMENTS
from ..model.module import Model
from ..support.internals import tree_leaves

FAILURES = (MNNError, RuntimeError, ValueError, IndexError, ArithmeticError, MemoryError)
"""What a model raises on inputs that do not suit it."""

_LARGEST_SIZE, _LARGEST_SHAPE, _MOST_CALLS = 4096, 2**24, 500_000


class Bounded(TorchFunctionMode):
    """Stops a run that reads a large size out of a tensor, or that a loop keeps going."""

    calls = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        self.calls += 1
        is_shape = func is Tensor.tolist and args[0].ndim == 1 and len(result) <= SHORT_ELEMENTS
        sizes = [max(abs(x), 1) for x in result] if is_shape else [1]
        is_large = max(sizes, default=1) > _LARGEST_SIZE or math.prod(sizes) > _LARGEST_SHAPE
        if is_large or self.calls > _MOST_CALLS:
            raise ValueError("the work that it does depends on the values of its inputs")
        return result


def outputs_of(model: Model, inputs: Sequence[Tensor]) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # For graphs with random ops.
        return [x.cpu() for x in tree_leaves(model(*inputs))]


def suitable_inputs(model: Model) -> tuple[tuple[Tensor, ...], list[Tensor]] | None:
    """Example inputs that the model runs on, and its outputs for them. A lone float is tried as 1 too."""
    drawn = model.example_inputs()
    neutral = tuple(torch.ones_like(x) if x.numel() == 1 else x for x in drawn)
    for inputs in (drawn, neutral)[: 1 + any(x.numel() == 1 and x.is_floating_point() for x in drawn)]:
        with contextlib.suppress(*FAILURES), Bounded():
            return inputs, outputs_of(model, inputs)
    return None
