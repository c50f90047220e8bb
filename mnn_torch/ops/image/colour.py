"""MNN's integer colour conversions, from ``source/backend/cpu/compute/ImageProcessFunction.cpp``.

An image is a sequence of float planes that hold levels from 0 to 255. Every product and sum here is
exact in float32, so the results are MNN's and gradients still flow.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from ...support.checks import check_choice
from ...support.gradients import clamp_inclusive, straight_through
from .rounding import round_down

SourceFormat = Literal["RGB", "BGR", "RGBA", "BGRA", "GRAY", "YUV_NV21", "YUV_NV12", "YUV_I420"]
DestFormat = Literal[
    "RGB", "BGR", "RGBA", "BGRA", "GRAY", "YCrCb", "YUV", "XYZ", "HSV", "HSV_FULL", "BGR555", "BGR565"
]

CAMERA_FORMATS = ("YUV_NV21", "YUV_NV12", "YUV_I420")
PLAIN_FORMATS = ("RGB", "BGR", "RGBA", "BGRA", "GRAY")

_LUMA = (4899, 9617, 1868)
_CHROMA = {
    "YCrCb": ((8192, -6860, -1332), (-2765, -5427, 8192)),
    "YUV": ((-2412, -4734, 7146), (10076, -8438, -1638)),
}
_XYZ = ((1689, 1465, 739), (871, 2929, 296), (79, 488, 3892))


class Channels(NamedTuple):
    """For each output channel, the source's, and what ``(level - mean) * normal`` takes."""

    picks: tuple[int, ...]
    mean: tuple[float, ...]
    normal: tuple[float, ...]

    @classmethod
    def unscaled(cls, picks: Sequence[int]) -> Self:
        return cls(tuple(picks), (0.0,) * len(picks), (1.0,) * len(picks))


def channels(image_format: str) -> int:
    """The length of the channel axis. A camera frame is one plane of bytes."""
    if image_format == "GRAY" or image_format in CAMERA_FORMATS:
        return 1
    return {"RGBA": 4, "BGRA": 4, "BGR555": 2, "BGR565": 2}.get(image_format, 3)


def check_formats(source: str, dest: str) -> None:
    check_choice("source_format", source, SourceFormat)
    check_choice("dest_format", dest, DestFormat)
    if dest not in PLAIN_FORMATS and source not in ("RGB", "BGR"):
        raise ValueError(f"MNN converts to {dest} only from RGB or BGR, got source_format={source!r}")


def picks(source: str, dest: str) -> list[int] | None:
    """The source channel of each destination channel, or None where the conversion is more than a choice."""
    if source == dest:
        return list(range(channels(source)))
    if source == "GRAY":
        return [0, 0, 0] if len(dest) == 3 else None
    if dest in ("RGB", "BGR", "RGBA", "BGRA") and len(dest) <= len(source):
        return [source.index(name) for name in dest]
    return None


def convert(planes: Sequence[Tensor], source: str, dest: str, smooth: bool) -> list[Tensor]:
    """The planes of ``dest``. A camera frame comes as Y, U and V, or as Y alone for GRAY."""
    if dest == "GRAY" and len(planes) == 1:
        return [planes[0]]
    if source in CAMERA_FORMATS:
        rgb = _from_yuv(planes, smooth)
    else:
        rgb = [planes[0 if source == "GRAY" else source.index(name)] for name in "RGB"]

    if dest == "GRAY":
        return [_shift(_dot(rgb, (19, 38, 7)), 6, smooth)]
    if dest in PLAIN_FORMATS:
        colours = rgb if dest.startswith("RGB") else rgb[::-1]
        if len(dest) == 3:
            return colours
        return [*colours, planes[3] if len(planes) == 4 else torch.full_like(rgb[0], 255)]
    if dest == "XYZ":
        return [clamp_inclusive(_descale(_dot(rgb, row), 12, smooth), None, 255) for row in _XYZ]
    if dest in _CHROMA:
        chroma = [(_descale(_dot(rgb, row), 14, smooth) + 128) % 256 for row in _CHROMA[dest]]
        return [_descale(_dot(rgb, _LUMA), 14, smooth), *chroma]
    if dest in ("HSV", "HSV_FULL"):
        return _to_hsv(rgb, 180 if dest == "HSV" else 256, smooth)
    green_bits = 5 if dest == "BGR555" else 6
    fields = [_shift(plane, bits, smooth) for plane, bits in zip(rgb, (3, 8 - green_bits, 3), strict=True)]
    packed = _dot(fields, (32 << green_bits, 32, 1))
    return [packed % 256, _shift(packed, 8, smooth)]


def _dot(planes: Sequence[Tensor], row: tuple[int, int, int]) -> Tensor:
    return planes[0] * row[0] + planes[1] * row[1] + planes[2] * row[2]


def _shift(x: Tensor, bits: int, smooth: bool) -> Tensor:
    x = x * 2.0**-bits
    return x if smooth else round_down(x)


def _descale(x: Tensor, bits: int, smooth: bool) -> Tensor:
    return _shift(x if smooth else x + 2 ** (bits - 1), bits, smooth)


def _from_yuv(planes: Sequence[Tensor], smooth: bool) -> list[Tensor]:
    y, u, v = planes[0] * 64, planes[1] - 128, planes[2] - 128
    return [
        clamp_inclusive(_shift(z, 6, smooth), 0, 255) for z in (y + 73 * v, y - 25 * u - 37 * v, y + 130 * u)
    ]


def _to_hsv(rgb: Sequence[Tensor], turn: int, smooth: bool) -> list[Tensor]:
    r, g, b = rgb
    value = torch.maximum(torch.maximum(r, g), b)
    spread = value - torch.minimum(torch.minimum(r, g), b)
    sector = torch.where(value == r, g - b, torch.where(value == g, b - r + 2 * spread, r - g + 4 * spread))
    saturation = spread * (255 << 12) * torch.where(value == 0, 1, value).reciprocal()
    unit = torch.full_like(spread, turn << 12) / (6 * torch.where(spread == 0, 1, spread))
    if not smooth:
        saturation, unit = round_down(saturation), straight_through((unit + 0.5).floor(), unit)
    hue = _descale(sector * unit, 12, smooth)
    return [
        clamp_inclusive(torch.where(hue < 0, hue + turn, hue), None, 255),
        _descale(saturation, 12, smooth),
        value,
    ]
