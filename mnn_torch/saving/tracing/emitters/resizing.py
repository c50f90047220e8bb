"""Resizing and sampling: torch's, and our own operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .... import ops
from ....format.schema import BorderMode, GridSample, Interp, OpType, Resize, SampleMode
from ....importer.lowerings.resizing import COORDINATES, MODES
from ....ops.layout import Layout
from ....ops.resizing.kernels import resample
from ....support.tracing import is_static
from ..builder import Builder
from ..opaque import keeps
from ..registry import aten, emits, rewrites
from ..values import Size, Value, constant, is_fixed
from .pooling import along

_TYPES = {mode: number for number, mode in MODES.items()}
_CTMS = {name: ctm for ctm, name in COORDINATES.items()}
_BICUBIC = 2
_NEAREST = (aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
_EXACT = (aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d)
_LINEAR = (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
_WIDE = (aten.upsample_bicubic2d, aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa)


def _is_image(x: Tensor, sizes: Sequence[Any], scales: Sequence[Any], *_: Any) -> bool:
    plain = all(k is None for k in scales) or all(isinstance(k, int | float) for k in scales)
    return x.is_floating_point() and x.ndim in (3, 4) and len(sizes) == x.ndim - 2 and plain


@keeps(resample, when=_is_image)
def interp(
    g: Builder, x: Value, sizes: Sequence[Size], scales: Sequence[Any], mode: Any, coordinates: Any
) -> Value:
    if x.rank == 3:
        scales = [*scales, None if scales[0] is None else 1]
        x, sizes = g.as_image(x), [*sizes, 1]
    p, shape = Interp(resize_type=_TYPES[mode], ctm=_CTMS[coordinates]), (*x.shape[:2], *sizes)
    if scales[0] is not None:
        return g.image_op(OpType.Interp, p, x, shape, g.stored(torch.tensor([1.0, 1.0, *scales])))
    if not is_fixed(*sizes):
        return g.image_op(OpType.Interp, p, x, shape, g.sizes.vector(sizes))
    p.output_height, p.output_width = sizes
    return g.image_op(OpType.Interp, p, x, shape)


@keeps(ops.resize, lambda x, w, h, layout: ops.resize(x, w, h, layout=layout))
def resize(g: Builder, x: Value, x_scale: float, y_scale: float, layout: Layout) -> Value:
    shape = g.channels_first(g.out[0], layout).shape
    y = g.image_op(OpType.Resize, Resize(x_scale, y_scale), g.channels_first(x, layout), shape)
    return g.in_layout(y, layout)


def _steps_by_size(x: Any, sizes: Any, scales: Sequence[float] | None) -> bool:
    """Whether outputs are ``input size / output size`` apart, as they are unless a scale is fractional."""
    pairs = zip(x.shape[2:], scales or (), strict=False)
    return all(k % 1 == 0 or (isinstance(n, int) and n * k % 1 == 0) for n, k in pairs)


@rewrites(*(op.vec for op in (*_NEAREST, *_LINEAR)))
def _without_tables(x: Tensor, sizes: Any, *rest: Any) -> Any:
    """With free sizes, only the forms that Interp has can do without torch's own arithmetic."""
    direct = x.ndim < 5 and x.is_floating_point() and _steps_by_size(x, sizes, rest[-1])
    return NotImplemented if direct else _with_tables(x, sizes)


@rewrites(*(op.vec for op in (*_EXACT, *_WIDE)))
def _with_tables(x: Tensor, sizes: Any, *_: Any) -> Any:
    return NotImplemented if all(map(is_static, (*x.shape[2:], *(sizes or ())))) else ...


@emits(*(op.vec for op in (*_NEAREST, *_EXACT, *_LINEAR, *_WIDE)))
def upsample(g: Builder, x: Value, sizes: list[Size] | None, *rest: Any) -> Value:
    op: Any = g.node.target
    nearest, wanted = len(rest) == 1, g.out.shape[2:]
    if (
        op.overloadpacket in (*_NEAREST, *_LINEAR)
        and x.rank < 5
        and x.is_float
        and _steps_by_size(x, sizes, rest[-1])
    ):
        coordinates = "asymmetric" if nearest else "align_corners" if rest[0] else "half_pixel"
        return interp(g, x, wanted, [None] * len(wanted), "nearest" if nearest else "bilinear", coordinates)
    # What torch's kernel makes of each unit vector is the matrix of one axis.
    y = g.cast(x, torch.float32)
    for axis, (n, m) in enumerate(zip(x.shape[2:], wanted, strict=True)):
        others = [2] * len(wanted)
        shape = [n if i == axis else 1 for i in range(len(wanted))]
        units = (
            torch.eye(n).view(n, 1, *shape).expand(n, 1, *[n if i == axis else 2 for i in range(len(wanted))])
        )
        size = sizes and [*others[:axis], m, *others[axis + 1 :]]
        scales = rest[-1] and [k if i == axis else 1.0 for i, k in enumerate(rest[-1])]
        matrix = op(units.contiguous(), size, *rest[:-1], scales).movedim(2 + axis, 1).flatten(2)[:, :, 0]
        y = (
            g.gather(y, 2 + axis, constant(matrix.argmax(0)))
            if nearest
            else along(g, y, 2 + axis, constant(matrix))
        )
    return y


@rewrites(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _bilinear_sampling(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """MNN has neither bicubic nor reflection, and its nearest rounds halves up."""
    if mode == _BICUBIC:
        return ...
    if padding == BorderMode.REFLECTION:
        return aten.grid_sampler(x, ((grid - 1) % 4 - 2).abs() - 1, mode, 1, align_corners)
    if mode == SampleMode.BILINEAR:
        return NotImplemented
    sizes = torch.stack([grid.new_full((), size) for size in x.shape[:1:-1]])
    pixels = (grid + 1) / 2 * (sizes - 1) if align_corners else ((grid + 1) * sizes - 1) / 2
    return aten.grid_sampler(x, (2 * pixels.round() + 1) / sizes - 1, 0, padding, False)


@emits(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(g: Builder, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    table = GridSample(SampleMode(mode), BorderMode(padding), align_corners)
    return g.image_op(OpType.GridSample, table, x, g.out.shape, g.plain(grid))
