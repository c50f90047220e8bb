"""ImageProcess's samples from one native kernel, bit for bit those of ``ops/image/pixels.py``."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops.image import pixels
from ...ops.image.colour import Channels
from ...ops.image.points import SamplePoints
from ...support.devices import is_eager_on_cpu
from ...support.tracing import channels_innermost
from ..allocator import keep_freed_memory
from ..native.code import calls
from ..native.code.target import host
from ..native.kernels import unwarp, warp
from ..native.kernels import walk as walking


def sample(
    x: Tensor, points: SamplePoints, bilinear: bool, fill: int, channels: Channels, planar: bool
) -> Tensor | None:
    """``pixels.scaled_samples``, stored as planes or channels last, or None if the kernel does not fit."""
    tables = [table for table in points if table is not None]
    if not calls.is_available() or not all(map(is_eager_on_cpu, tables)) or not warp.fits(x, points, host()):
        return None
    learns = torch.is_grad_enabled() and any(item.requires_grad for item in (x, *tables))
    if learns and not bilinear:
        return None
    keep_freed_memory()
    x = _dense(x if x.dtype == torch.uint8 else x.float())
    if learns:
        return _Sample.apply(x, *points, fill, channels, planar)
    return _samples(x, points, bilinear, fill, channels, planar)


def walk(start: Tensor, step: Tensor, length: int) -> Tensor:
    """``ops.image.walking.walk``."""
    if calls.is_available() and (planned := walking.walk(start.flatten(), step.flatten(), length)):
        calls.run_one(planned[0], planned[1].numel())
        return planned[1].view(*start.shape[:-1], length)
    steps = np.repeat(step.numpy(), length, -1)
    steps[..., :1] = start.numpy()
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.add.accumulate(steps, -1, out=steps))


def _storage(x: Tensor) -> torch.memory_format:
    return torch.channels_last if channels_innermost(x) else torch.contiguous_format


def _dense(x: Tensor) -> Tensor:
    """With no gaps inside a picture. Pictures may lie apart, or be one that was expanded."""
    return x if warp.is_dense(x.shape, x.stride()) else x.contiguous(memory_format=_storage(x))


def _operands(
    x: Tensor, points: SamplePoints, fill: int, channels: Channels
) -> tuple[Tensor, list[Tensor], Tensor]:
    shape = len(x), points.v.shape[1], points.u.shape[2]
    tables = [(t if t.stride(2) == 1 else t.contiguous()).expand(shape) for t in points if t is not None]
    return x, tables, warp.numbers_of(fill, channels)


def _samples(
    x: Tensor, points: SamplePoints, bilinear: bool, fill: int, channels: Channels, planar: bool
) -> Tensor:
    shape = len(x), len(channels.picks), points.v.shape[1], points.u.shape[2]
    storage = torch.contiguous_format if planar else torch.channels_last
    out = torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=storage)
    call = warp.sample(*_operands(x, points, fill, channels), out, channels.picks, bilinear)
    calls.run_one(call, out.numel())
    return out


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, u: Tensor, v: Tensor, inside: Tensor | None, *options: Any) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(x, u, v, inside)
        return _samples(x, SamplePoints(u, v, inside), True, *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, *tables), (fill, channels, _) = ctx.saved_tensors, ctx.options
        points, wanted, higher = SamplePoints(*tables), ctx.needs_input_grad[:3], torch.is_grad_enabled()
        if not higher and is_eager_on_cpu(gradient):
            return *_gradients(x, points, channels, gradient, wanted), None, None, None, None
        # A higher derivative, or a batch of gradients: the definition has those.
        with torch.enable_grad():
            y = pixels.scaled_samples(x, points, True, fill, channels)
        sources = list(itertools.compress((x, *tables), wanted))
        found = iter(torch.autograd.grad(y, sources, gradient, create_graph=higher))
        return *(next(found) if needed else None for needed in wanted), None, None, None, None


def _gradients(
    x: Tensor, points: SamplePoints, channels: Channels, gradient: Tensor, wanted: tuple[bool, ...]
) -> list[Tensor | None]:
    """Those of the pixels, of ``u`` and of ``v`` that are ``wanted``. Autograd sums what was broadcast."""
    x, gradient = _dense(x), gradient.contiguous(memory_format=_storage(gradient))
    results: list[Tensor | None] = [None]
    if wanted[0]:  # NumPy's zeros come in huge pages, and only those that the kernel touches cost time.
        zeros = torch.from_numpy(np.zeros(x.numel(), np.float32))
        results = [zeros.as_strided(x.shape, (x[0].numel(), *x.stride()[1:]))]
    results += [gradient.new_empty(len(x), *gradient.shape[2:]) if needed else None for needed in wanted[1:]]
    call = unwarp.gradients(*_operands(x, points, 0, channels), gradient, channels.picks, results)
    calls.run_one(call, gradient.numel())
    return results
