"""Integer tensors that keep their gradient.

An int8 or uint8 value is the cast of its codes as floats. Ops that know this work on those, and the casts
that nothing reads are dropped, so only the model's outputs and other ops see real integers.
"""

from dataclasses import replace

import torch

from ...format.schema import Pool, PoolType
from ...ops import elementwise
from ...ops.pooling import MaxPool
from ...ops.quantized import kernels, rounding
from ...ops.quantized.rounding import Grid, Rounding
from .. import probe, windows
from ..builder import Builder
from ..values import Value

BYTES = (torch.int8, torch.uint8)


def is_cast_of_codes(x: Value) -> bool:
    return x.node is not None and x.node.target is rounding.as_integers


def codes_of(b: Builder, x: Value) -> Value:
    """The integers of ``x`` as floats."""
    if x.dtype.is_floating_point:
        raise ValueError(f"expected an input of integers, got {x.dtype}")
    if x.node is None or not is_cast_of_codes(x):
        return b.map(elementwise.to_float, x, like=b.anchor)
    return replace(x, meta=probe.meta(x.meta.shape), node=x.node.all_input_nodes[0], const=None)


def from_codes(b: Builder, codes: Value, dtype: torch.dtype = torch.int8) -> Value:
    """The inverse of :func:`codes_of`."""
    return b.call(rounding.as_integers, codes, dtype, probe=lambda x, dtype: probe.meta(x.shape, dtype))


def quantize(b: Builder, x: Value, grid: Grid, mode: Rounding = "away") -> Value:
    """The codes of real values."""
    settings = rounding.reciprocal(grid.scale), grid.zero, grid.low, grid.high, mode
    return b.call(rounding.quantize, x, *settings, probe=probe.unchanged)


def dequantize(b: Builder, codes: Value, grid: Grid) -> Value:
    """The real values of codes."""
    if (grid.scale, grid.zero) == (1, 0):
        return codes
    return b.call(rounding.dequantize, codes, grid.scale, grid.zero, probe=probe.unchanged)


def snap(b: Builder, x: Value, grid: Grid, mode: Rounding = "away") -> Value:
    """Real values moved onto a grid."""
    settings = grid.scale, grid.zero, grid.low, grid.high, mode
    return b.call(rounding.fake_quantize, x, *settings, probe=probe.unchanged)


def with_zero(grid: Grid, zero: float) -> Grid:
    """The same points numbered from another zero. That decides which way a half is rounded."""
    return Grid(grid.scale, zero, grid.low - grid.zero + zero, grid.high - grid.zero + zero)


def pool(b: Builder, p: Pool, codes: Value, nearest: bool = False) -> Value:
    """Pooling on codes. An average is rounded down, or to the ``nearest`` code."""
    image, axes = windows.as_image(b, codes), None if p.is_global else windows.pool_axes(p)
    shape = windows.probe_pool(axes) if axes else lambda x, *_: probe.meta([*x.shape[:2], 1, 1])
    if p.type != PoolType.MAXPOOL:
        y = b.layer(kernels.Int8AvgPool(axes, nearest), image, probe=shape)
    elif axes:
        y = b.layer(MaxPool(axes), image, probe=shape)
    else:
        y = b.call(torch.amax, image, [2, 3], True, probe=shape)
    return windows.like_input(b, y, codes)
