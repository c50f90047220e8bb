"""The options of ImageProcess, checked once."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...support.checks import check_choice
from ..layout import Layout
from . import colour
from .transforms import FixedMatrix, Size

Filter = Literal["bilinear", "nearest"]
Wrap = Literal["clamp", "zero"]
PerChannel = float | Sequence[float] | Tensor


class Settings(NamedTuple):
    """Everything but the matrix and the dtype, which a module keeps as its state."""

    size: Size
    source_format: str
    dest_format: str
    filter: Filter
    wrap: Wrap
    padding_value: int
    mean: tuple[float, ...]
    normal: tuple[float, ...]
    layout: Layout
    output_layout: Layout
    source_size: Size | None
    smooth: bool

    def check(self, matrix: FixedMatrix | Tensor, dtype: torch.dtype) -> None:
        """Raise unless this matrix and dtype go with the other options."""
        if not isinstance(dtype, torch.dtype) or not (dtype == torch.uint8 or dtype.is_floating_point):
            raise ValueError(f"dtype must be torch.uint8 or a float type, got {dtype!r}")
        if self.smooth and dtype == torch.uint8:
            raise ValueError("smooth=True needs a float dtype, got torch.uint8")
        if self.wrap == "zero" and isinstance(matrix, tuple):
            a, b, c, d, e, f, g, h, i = matrix
            if a * (e * i - f * h) + b * (f * g - d * i) + c * (d * h - e * g) == 0:
                raise ValueError(f"wrap='zero' needs a matrix that has an inverse, got {matrix}")


def parse_settings(
    size: int | Sequence[int],
    source_format: str,
    dest_format: str,
    filter: Filter,
    wrap: Wrap,
    padding_value: int,
    mean: PerChannel,
    normal: PerChannel,
    layout: Layout,
    output_layout: Layout | None,
    source_size: Sequence[int] | None,
    smooth: bool,
) -> Settings:
    colour.check_formats(source_format, dest_format)
    if filter in ("bicubic", "BICUBIC"):
        raise ValueError(
            "MNN has no bicubic filter: it silently runs BICUBIC as nearest. Use 'nearest' or 'bilinear'"
        )
    if wrap in ("repeat", "REPEAT"):
        raise ValueError("MNN has no repeat wrap: it silently runs REPEAT as clamp. Use 'clamp' or 'zero'")
    check_choice("filter", filter, Filter)
    check_choice("wrap", wrap, Wrap)
    check_choice("layout", layout, Layout)
    check_choice("output_layout", output_layout or layout, Layout)
    if not isinstance(padding_value, int | float) or not 0 <= padding_value <= 255 or padding_value % 1:
        raise ValueError(f"padding_value must be a whole number from 0 to 255, got {padding_value!r}")
    if source_size is not None and source_format not in colour.CAMERA_FORMATS:
        raise ValueError(f"source_size is for flat YUV_* buffers, got source_format={source_format!r}")
    return Settings(
        parse_size("size", size),
        source_format,
        dest_format,
        filter,
        wrap,
        padding_value,
        per_channel("mean", mean, dest_format),
        per_channel("normal", normal, dest_format),
        layout,
        output_layout or layout,
        None if source_size is None else parse_size("source_size", source_size),
        smooth,
    )


def parse_size(name: str, size: Any) -> Size:
    pair = size if isinstance(size, list | tuple) else (size, size)
    if len(pair) != 2 or not all(_is_whole(length) and length > 0 for length in pair):
        raise ValueError(f"{name} must be a positive (height, width), got {size!r}")
    return operator.index(pair[0]), operator.index(pair[1])


def _is_whole(value: object) -> bool:
    return isinstance(value, int) or hasattr(value, "__index__")


def per_channel(name: str, values: Any, image_format: str) -> tuple[float, ...]:
    """One float for each channel. Four numbers always do, since MNN's own settings hold four."""
    count = colour.channels(image_format)
    if isinstance(values, Tensor) and values.requires_grad:
        raise ValueError(
            f"{name} is a fixed setting, got a tensor that requires grad; learn it with ops.Scale"
        )
    values = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    values = values if isinstance(values, list | tuple) else [values]
    if len(values) not in (1, count, 4) or any(isinstance(value, str | list | tuple) for value in values):
        raise ValueError(f"{name} must be one number or {count} for {image_format}, got {values!r}")
    return tuple([float(values[channel % len(values)]) for channel in range(count)])
