"""ImageProcess. MNN's op ignores its matrix, so the pixels that it would read are gathered instead."""

import torch
from torch import Tensor

from .... import ops
from ....ops.image import colour
from ....ops.image.pixels import taps
from ....ops.image.points import fixed_points
from ....ops.image.rounding import round_half_up
from ....ops.image.settings import Settings
from ....ops.image.transforms import FixedMatrix, is_separable
from ....ops.layout import from_nchw, to_nchw
from ....support.substitutes import substituting
from ....support.tracing import exporting, is_static
from ..builder import Builder
from ..graph import NHWC
from ..internals import untraced
from ..opaque import whole
from ..registry import substitutes
from ..values import Value


@substitutes(ops.image_process)
def image_process(x: Tensor, matrix: FixedMatrix | Tensor, s: Settings, dtype: torch.dtype) -> Tensor:
    """A short form if the matrix only scales and shifts. In that, a tie of two levels may go either way."""
    if s.layout == "NHWC" and exporting() and (marked := whole(_picture, Tensor.clone, x)) is not None:
        x = marked
    fixed = not isinstance(matrix, Tensor) and is_separable(matrix) and all(map(is_static, x.shape[1:]))
    if not fixed or s.smooth or s.source_format in colour.CAMERA_FORMATS:
        with substituting(None):
            return ops.image_process(x, **s._asdict(), matrix=matrix, dtype=dtype)  # type: ignore[arg-type]
    picks = colour.picks(s.source_format, s.dest_format)
    y = _sample(x, matrix, s, picks or list(range(colour.channels(s.source_format))))  # type: ignore[arg-type]
    if not picks:
        y = torch.stack(colour.convert(y.unbind(1), s.source_format, s.dest_format, False), 1)
    if dtype != torch.uint8:
        y = (y - torch.tensor(s.mean).view(-1, 1, 1)) * torch.tensor(s.normal).view(-1, 1, 1)
    return from_nchw(y.to(dtype), s.output_layout).contiguous()


def _picture(g: Builder, x: Value) -> Value:
    g.declare(x, NHWC)
    return x


def _sample(x: Tensor, matrix: FixedMatrix, s: Settings, channels: list[int]) -> Tensor:
    """The levels (N, C, h, w) of these channels. Only the bytes that are read become floats."""
    depth, height, width = map(int, to_nchw(x, s.layout).shape[1:])
    bilinear, interleaved = s.filter == "bilinear", s.layout == "NHWC"
    with untraced():
        stepping = "quads" if depth == 4 and not bilinear else "single"
        u, v, inside = fixed_points(matrix, (height, width), s.size, x.device, s.wrap == "zero", stepping)
        (rows, down), (columns, across) = _taps(v, height, bilinear), _taps(u, width, bilinear)
        planes = torch.tensor(channels).view(-1, 1)
        if interleaved:
            columns, across = [(c * depth + planes).flatten() for c in columns], across.repeat(len(channels))
        else:
            rows, down = [(r + planes * height).flatten() for r in rows], down.repeat(len(channels))
        masks = [] if inside is None else [inside[0].any(1, keepdim=True), inside[0].any(0)]
        bars = [(mask.float(), ~mask * float(s.padding_value)) for mask in masks if not mask.all()]
    lines = x.flatten(2) if interleaved else x.flatten(1, 2)
    strips = [lines.index_select(1, row) for row in rows]
    pairs = [[strip.index_select(2, column).float() for column in columns] for strip in strips]
    y = _blend([_blend(pair, across) for pair in pairs], down[:, None])
    if bilinear or x.is_floating_point():
        y = (y + 0.5).floor()
    if x.is_floating_point():
        y = y.clamp(0, 255)
    y = y.unflatten(2, (-1, s.size[1])).transpose(1, 2) if interleaved else y.unflatten(1, (-1, s.size[0]))
    for kept, fill in bars:
        y = y * kept + fill
    return y


def _taps(positions: Tensor, length: int, bilinear: bool) -> tuple[list[Tensor], Tensor]:
    """The indices of each tap, and the weights of the second."""
    first, second, weights = taps((positions if bilinear else round_half_up(positions)).flatten(), length)
    return [first, second] if weights.any() else [first], weights


def _blend(pair: list[Tensor], weights: Tensor) -> Tensor:
    return pair[0] if len(pair) == 1 else pair[0] + (pair[1] - pair[0]) * weights
