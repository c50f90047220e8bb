"""Checking a model's inputs, and explaining the ones that do not fit."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..format.errors import MNNError, printable
from ..graph.specs import TensorSpec
from ..support.tracing import known

_IMAGE_CHANNELS = (1, 3, 4)


class InputError(MNNError, ValueError):
    """The tensors given to a model are not what it takes."""


def prepare(specs: Sequence[TensorSpec], inputs: Sequence[Any], float_dtype: torch.dtype) -> list[Tensor]:
    """The inputs as the graph takes them, with integers narrowed to int32."""
    if len(inputs) != len(specs) or any(x is None for x in inputs):
        count = sum(x is not None for x in inputs)
        raise InputError(f"expected {len(specs)} inputs ({', '.join(map(describe, specs))}), got {count}")
    return [_prepare(spec, x, float_dtype) for spec, x in zip(specs, inputs, strict=True)]


def _prepare(spec: TensorSpec, x: Any, float_dtype: torch.dtype) -> Tensor:
    if not isinstance(x, Tensor):
        raise InputError(f"input {describe(spec)} must be a torch.Tensor, got {type(x).__name__}")
    if x.ndim != len(spec.shape):
        if spec.shape not in ((), (1,)) or x.numel() != 1:
            message = f"input {describe(spec)} must have rank {len(spec.shape)}, got {list(x.shape)}"
            unknown = set(spec.shape) <= {-1}  # Then the file may not have stored a rank at all.
            raise InputError(message + "; for another rank, load with input_shapes=" * unknown)
        x = x.reshape(spec.shape)
    if _channels_on_wrong_axis(spec, x):
        raise InputError(_wrong_channels(spec, x))
    if spec.dtype == torch.int32 and x.dtype in (torch.int64, torch.bool):
        return x.to(torch.int32)
    expected = float_dtype if spec.dtype.is_floating_point else spec.dtype
    if x.dtype != expected and not (expected.is_floating_point and x.is_floating_point() and _autocast(x)):
        raise InputError(f"input {describe(spec)} must have dtype {expected}, got {x.dtype}")
    return x


def explain(specs: Sequence[TensorSpec], inputs: Sequence[Tensor], device: torch.device) -> str | None:
    """Why the graph may have failed on these inputs, if their device or their shapes are not the model's."""
    for spec, x in zip(specs, inputs, strict=True):
        if x.device != device and (x.ndim or not x.is_cpu):  # Every device takes a lone number from the CPU.
            return f"input {describe(spec)} is on {x.device}, but the model is on {device}"
    for spec, x in zip(specs, inputs, strict=True):
        if x.ndim == 4 and spec.shape[spec.channel_axis] not in (-1, x.shape[spec.channel_axis]):
            return _wrong_channels(spec, x)
    for spec, x in zip(specs, inputs, strict=True):
        if any(stored not in (-1, size) for stored, size in zip(spec.shape, x.shape, strict=True)):
            return f"the model expects input {describe(spec)} and does not run on {list(x.shape)}"
    return None


def describe(spec: TensorSpec) -> str:
    return f"'{printable(spec.name)}' {list(spec.shape)}"


def _autocast(x: Tensor) -> bool:
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def _channels_on_wrong_axis(spec: TensorSpec, x: Tensor) -> bool:
    if x.ndim != 4 or (channels := spec.shape[spec.channel_axis]) not in _IMAGE_CHANNELS:
        return False
    other = 4 - spec.channel_axis
    return (
        known(x.shape[spec.channel_axis] != channels)
        and known(x.shape[other] == channels)
        and spec.shape[other] != channels
    )


def _wrong_channels(spec: TensorSpec, x: Tensor) -> str:
    axis = spec.channel_axis
    message = (
        f"input {describe(spec)} must have {spec.shape[axis]} channels on axis {axis}, got {list(x.shape)}"
    )
    if x.shape[4 - axis] != spec.shape[axis]:
        return message
    wanted, given, order = ("NHWC", "NCHW", "0, 2, 3, 1") if axis == 3 else ("NCHW", "NHWC", "0, 3, 1, 2")
    return f"{message}; its layout is {wanted} and this looks like {given}, so pass x.permute({order})"
