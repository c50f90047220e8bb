"""Interp and Resize: MNN's two resizing operators."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ...support.checks import check_choice, check_count
from ...support.proxies import fx_leaf
from ...support.substitutes import substituted
from ...support.tracing import holds
from ..layout import Layout, from_nchw, to_nchw
from .coordinates import Coordinates, Mode, scaled_size
from .kernels import resample

Size = int | Sequence[int] | None
Factor = float | Sequence[float] | None
_NUMBERS: Any = (int, float, Real)


@fx_leaf
def interp(
    x: Tensor,
    size: Size = None,
    scale: Factor = None,
    *,
    mode: Mode = "bilinear",
    coordinates: Coordinates = "asymmetric",
    keep_scale: bool = False,
    layout: Layout = "NCHW",
) -> Tensor:
    """Resize the spatial axes of (N, C, L), (N, C, H, W) or (N, C, D, H, W) to ``size``, or by ``scale``.

    Either is one number or one per spatial axis, height before width. A scaled size is the float32 product,
    truncated. Outputs are ``input size / output size`` apart, or ``1 / scale`` with ``keep_scale``, as when
    MNN gets the scales as an input. ``F.interpolate`` has nothing like the default, asymmetric bilinear.
    See ``source/geometry/ConvertUtils.hpp`` and ``source/backend/cpu/CPUResize.hpp``.

    >>> interp(torch.tensor([[[0.0, 4.0]]]), scale=2).tolist()
    [[[0.0, 2.0, 4.0, 4.0]]]
    >>> interp(torch.tensor([[[0.0, 4.0]]]), scale=2, coordinates="half_pixel").tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """
    _check(size, scale, mode, coordinates, keep_scale, layout)
    if x.ndim < 3:
        raise ValueError(f"Interp needs a batch, channels and a spatial axis, got shape {tuple(x.shape)}")
    name, given = ("scale", scale) if size is None else ("size", size)
    values: list[Any] = list(given) if isinstance(given, (list, tuple)) else [given] * (x.ndim - 2)
    if len(values) != x.ndim - 2:
        raise ValueError(f"{name}={values} needs {len(values) + 2} axes, got shape {tuple(x.shape)}")
    x = to_nchw(x, layout)
    sizes = [scaled_size(n, k) for n, k in zip(x.shape[2:], values, strict=True)] if size is None else values
    return from_nchw(
        resample(x, sizes, values if keep_scale else [None] * len(values), mode, coordinates), layout
    )


@fx_leaf
def resize(x: Tensor, x_scale: float, y_scale: float, *, layout: Layout = "NCHW") -> Tensor:
    """Asymmetric bilinear resize of (N, C, H, W) to (N, C, trunc(H * y_scale), trunc(W * x_scale)).

    The width's factor comes first. MNN scales axes 2 and 3 even of NHWC; here it is always H and W.
    See ``source/shape/ShapeResize.cpp``.

    >>> resize(torch.tensor([[[[0.0, 4.0]]]]), 2, 1).tolist()
    [[[[0.0, 2.0, 4.0, 4.0]]]]
    """
    _check_factor("x_scale", x_scale)
    _check_factor("y_scale", y_scale)
    if x.ndim != 4:
        raise ValueError(f"Resize needs 4 axes in {layout}, got shape {tuple(x.shape)}")
    if (whole := substituted(resize, x, x_scale, y_scale, layout)) is not None:
        return whole
    return interp(x, scale=(y_scale, x_scale), layout=layout)


def _check_factor(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (holds(value >= 2.0**-31) and holds(value < 2.0**31)):
        raise ValueError(f"{name} must be positive and finite (from 2**-31 to 2**31), got {value}")


def _check(
    size: Size, scale: Factor, mode: Mode, coordinates: Coordinates, keep_scale: bool, layout: Layout
) -> None:
    check_choice("mode", mode, Mode)
    check_choice("coordinates", coordinates, Coordinates)
    check_choice("layout", layout, Layout)
    if (size is None) == (scale is None):
        raise ValueError(f"give exactly one of size and scale, got size={size} and scale={scale}")
    if keep_scale and scale is None:
        raise ValueError(f"keep_scale needs a scale, got size={size}")
    name, given = ("scale", scale) if size is None else ("size", size)
    values = given if isinstance(given, (list, tuple)) else [given]
    if not values:
        raise ValueError(f"{name} must be one number or one per spatial axis, got {given}")
    for value in values:
        if size is None:
            _check_factor(name, value)
        elif not torch.jit.is_tracing():  # Its sizes are tensors.
            check_count(name, value)


class Interp(nn.Module):
    """Module form of :func:`interp`."""

    def __init__(
        self,
        size: Size = None,
        scale: Factor = None,
        *,
        mode: Mode = "bilinear",
        coordinates: Coordinates = "asymmetric",
        keep_scale: bool = False,
        layout: Layout = "NCHW",
    ) -> None:
        super().__init__()
        _check(size, scale, mode, coordinates, keep_scale, layout)
        self.size, self.scale, self.keep_scale = size, scale, keep_scale
        self.mode, self.coordinates, self.layout = mode, coordinates, layout

    def forward(self, x: Tensor) -> Tensor:
        return interp(
            x,
            self.size,
            self.scale,
            mode=self.mode,
            coordinates=self.coordinates,
            keep_scale=self.keep_scale,
            layout=self.layout,
        )

    def extra_repr(self) -> str:
        target = (
            f"size={self.size}" if self.scale is None else f"scale={self.scale}, keep_scale={self.keep_scale}"
        )
        return f"{target}, mode={self.mode!r}, coordinates={self.coordinates!r}, layout={self.layout!r}"


class Resize(nn.Module):
    """Module form of :func:`resize`."""

    def __init__(self, x_scale: float, y_scale: float, *, layout: Layout = "NCHW") -> None:
        super().__init__()
        _check_factor("x_scale", x_scale)
        _check_factor("y_scale", y_scale)
        check_choice("layout", layout, Layout)
        self.x_scale, self.y_scale, self.layout = float(x_scale), float(y_scale), layout

    def forward(self, x: Tensor) -> Tensor:
        return resize(x, self.x_scale, self.y_scale, layout=self.layout)

    def extra_repr(self) -> str:
        return f"x_scale={self.x_scale}, y_scale={self.y_scale}, layout={self.layout!r}"
