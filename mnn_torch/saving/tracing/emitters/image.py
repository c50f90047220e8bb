"""ImageProcess. MNN's op ignores its matrix, so the pixels that it would read are gathered instead."""

import torch
from torch import Tensor

from .... import ops
from ....ops.image import colour
from ....ops.image.pixels import taps
from ....ops.image.points import cached_points
from ....ops.image.rounding import round_half_up
from ....ops.image.settings import Settings
from ....ops.image.transforms import FixedMatrix, is_separable
from ....ops.layout import from_nchw
from ....support.tracing import is_static
from ..builder import Builder
from ..opaque import whole
from ..registry import substitutes
from ..values import Value, constant


@substitutes(ops.image_process)
def _traced(x: Tensor, matrix: FixedMatrix | Tensor, s: Settings, dtype: torch.dtype) -> Tensor | None:
    fixed = not isinstance(matrix, Tensor) and is_separable(matrix) and all(map(is_static, x.shape[1:]))
    if not fixed or s.smooth or s.source_format in colour.CAMERA_FORMATS:
        return None
    picks = colour.picks(s.source_format, s.dest_format)
    channels = picks or list(range(colour.channels(s.source_format)))
    y = whole(sample, _shape, x, matrix, s, channels)
    if not picks:
        y = torch.stack(colour.convert(y.unbind(1), s.source_format, s.dest_format, False), 1)
    if dtype != torch.uint8:
        y = (y - torch.tensor(s.mean).view(-1, 1, 1)) * torch.tensor(s.normal).view(-1, 1, 1)
    return from_nchw(y.to(dtype), s.output_layout).contiguous()


def _shape(x: Tensor, matrix: FixedMatrix, s: Settings, channels: list[int]) -> Tensor:
    return x.new_empty(x.shape[0], len(channels), *s.size, dtype=torch.float32)


def sample(g: Builder, x: Value, matrix: FixedMatrix, s: Settings, channels: list[int]) -> Value:
    """The levels (N, C, h, w) of these channels. Only the bytes that are read become floats."""
    batch, depth, height, width = g.channels_first(Value(x.shape, x.dtype), s.layout).shape
    bilinear = s.filter == "bilinear"
    gait = "quads" if depth == 4 and not bilinear else "single"
    u, v, inside = cached_points(matrix, (height, width), s.size, torch.device("cpu"), s.wrap == "zero", gait)
    rows, down = _taps(v.flatten(), height, bilinear)
    columns, across = _taps(u.flatten(), width, bilinear)
    planes = torch.tensor(channels).view(-1, 1)
    if s.layout == "NHWC":
        lines, columns = g.reshape(x, (batch, height, width * depth)), columns[:, None] * depth + planes
    else:
        lines, rows = g.reshape(x, (batch, depth * height, width)), rows[:, None] + planes * height
    strips = [g.gather(lines, 1, constant(row.flatten())) for row in rows]
    corners = [
        [g.cast(g.gather(strip, 2, constant(c.flatten())), torch.float32) for c in columns]
        for strip in strips
    ]
    if s.layout == "NHWC":
        shape = (batch, s.size[0], len(channels), s.size[1])
        across = across.repeat(len(channels))
    else:
        shape, down = (batch, len(channels), *s.size), down.repeat(len(channels))
    y = _blend(g, [_blend(g, pair, across) for pair in corners], down[:, None])
    if bilinear or x.is_float:
        y = g.unary("FLOOR", g.binary("ADD", y, 0.5))
    if x.is_float:
        y = g.binary("MINIMUM", g.binary("MAXIMUM", y, 0), 255)
    y = g.permute(g.reshape(y, shape), (0, 2, 1, 3) if s.layout == "NHWC" else range(4))
    if inside is not None and not inside.all():
        for mask in (inside[0].any(1, keepdim=True), inside[0].any(0)):
            y = g.binary("MUL", y, constant(mask.float()))
            y = g.binary("ADD", y, constant(~mask * float(s.padding_value)))
    return y


def _taps(positions: Tensor, length: int, bilinear: bool) -> tuple[Tensor, Tensor]:
    """A row of indices for each tap, and the weights of the second."""
    first, second, weights = taps(positions if bilinear else round_half_up(positions), length)
    return torch.stack([first, second] if weights.any() else [first]), weights


def _blend(g: Builder, pair: list[Value], weights: Tensor) -> Value:
    if len(pair) == 1:
        return pair[0]
    return g.binary("ADD", pair[0], g.binary("MUL", g.binary("SUB", pair[1], pair[0]), constant(weights)))
