"""The constructor call that builds a layer again, with a stock layer in place of ours where one is equal."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...format.errors import MNNError
from ...format.schema.record import float32
from ...graph.annotations import Annotation
from ...model.structure import structure
from ...ops import DepthToSpace, FloatToInt8, ImageProcess, Int8ToFloat, Interp
from ...ops.normalization import L2Normalize
from ...ops.pooling import AvgPool, MaxPool, PoolAxis
from .names import snake_case

_SKIPPED = ("self", "device", "dtype")
_ALIASES = {"crops": "padding"}
_SHARED_BY_AXES = ("kernel_size", "stride", "padding", "output_padding", "dilation")
_KINDS = {
    (nn.ConvTranspose2d, nn.ConvTranspose3d): "deconv",
    (nn.Conv2d, nn.Conv3d): "conv",
    (nn.Linear,): "fc",
    (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm): "norm",
    (MaxPool, AvgPool, nn.AdaptiveAvgPool2d): "pool",
    (nn.ReLU, nn.ReLU6, nn.LeakyReLU): "relu",
    (nn.PReLU,): "prelu",
    (nn.SiLU,): "silu",
    (nn.Hardtanh,): "clamp",
    (FloatToInt8,): "quantize",
    (Int8ToFloat,): "dequantize",
}


class Argument(NamedTuple):
    name: str
    value: Any
    positional: bool


def kind_of(layer: nn.Module) -> str:
    """What to call a layer that the file gives no name."""
    known = (kind for classes, kind in _KINDS.items() if isinstance(layer, classes))
    return next(known, None) or snake_case(type(layer).__name__).lstrip("0123456789_") or "layer"


def arguments(layer: nn.Module) -> list[Argument]:
    """What its class was called with, less the defaults. A layer's settings are named as its arguments."""
    if type(layer) in (nn.Sequential, nn.ModuleList):
        if list(layer._modules) != [str(i) for i in range(len(layer._modules))]:
            raise MNNError("its layers have names; number them")
        children = list(layer._modules.values())
        return [
            Argument("layers", x, True) for x in (children if type(layer) is nn.Sequential else [children])
        ]
    found = []
    for name, parameter in _parameters(type(layer)):
        value = _setting(layer, name, parameter.default)
        if isinstance(layer, nn.modules.conv._ConvNd) and name in _SHARED_BY_AXES and len(set(value)) == 1:
            value = value[0]
        required = parameter.default is parameter.empty
        if required and value is parameter.empty:
            raise MNNError(f"it keeps no attribute for its argument '{name}'")
        if required or isinstance(value, Tensor) or not _is_same(value, parameter.default):
            positional = required and parameter.kind is not parameter.KEYWORD_ONLY and name != "kernel_size"
            found.append(Argument(name, value, positional or name == "num_parameters"))
    if isinstance(layer, ImageProcess) and not layer.dtype.is_floating_point:
        found.append(Argument("dtype", layer.dtype, False))
    return sorted(found, key=lambda argument: not argument.positional)


def same_settings(layer: nn.Module, fresh: nn.Module) -> bool:
    """Whether ``fresh``, which was built from the arguments of ``layer``, has all its settings."""
    ours, theirs = (structure(x)[""].settings for x in (layer, fresh))
    pairs = ((ours.get(name, item), item) for name, item in theirs.items())
    return all(_is_same(*pair) or pair == ("NC4HW4", "NCHW") for pair in pairs)


def _is_same(value: Any, other: Any) -> bool:
    """Files hold settings as float32."""
    if isinstance(value, float) and isinstance(other, float):
        return float32(value) == float32(other)
    return bool(value == other)


def _parameters(kind: type) -> Iterator[tuple[str, inspect.Parameter]]:
    """Those of the constructor, and first those of the base to which it hands ``*args``."""
    owner = next(base for base in kind.__mro__ if "__init__" in vars(base))
    if owner is nn.Module:
        return
    own = inspect.signature(owner.__init__).parameters  # type: ignore[misc]
    named = {name: x for name, x in own.items() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    if len(named) < len(own):
        following = kind.__mro__[kind.__mro__.index(owner) + 1 :]
        yield from _parameters(next(base for base in following if "__init__" in vars(base)))
    yield from ((name, parameter) for name, parameter in named.items() if name not in _SKIPPED)


def _setting(layer: Any, name: str, default: Any) -> Any:
    if name == "bias":
        return getattr(layer, "bias", None) is not None or (default is True and not hasattr(layer, "bias"))
    if isinstance(layer, ImageProcess) and name in layer.settings._fields:
        return getattr(layer.settings, name)
    if name == "size" and isinstance(layer, nn.RMSNorm | L2Normalize):
        return layer.weight.numel()
    if name == "weight_scale" and layer.weight_scale.shape == (layer.out_channels,):
        return None  # The constructor makes room for them.
    if name == "layout" and layer.layout == "NC4HW4":
        return "NCHW"  # Our layers treat the two alike.
    value = getattr(layer, name, getattr(layer, _ALIASES.get(name, name), default))
    return list(value) if isinstance(value, nn.ModuleList) else value


def stock_equal(layer: nn.Module, given: Annotation | None) -> nn.Module:
    """A layer of torch's that gives what ``layer`` does at every size that it takes, or else ``layer``."""
    if not given or given.dtype != torch.float32 or not given.shape or len(given.shape) != 4:
        return layer
    if type(layer) is MaxPool or type(layer) is AvgPool:
        return _stock_pool(layer, given.shape[2:]) or layer
    if type(layer) is Interp and layer.layout != "NHWC":
        return _stock_resize(layer) or layer
    if type(layer) is DepthToSpace and layer.layout != "NHWC" and layer.mode == "CRD":
        return nn.PixelShuffle(layer.block_size)
    return layer


def _stock_pool(pool: MaxPool | AvgPool, plane: tuple[int, ...]) -> nn.Module | None:
    windows = [_torch_windows(axis) for axis in pool.axes]
    if len(windows) != 2 or None in windows or getattr(pool, "return_indices", False):
        return None
    kernel, stride, padding, ceil = (x if x != x[::-1] else x[0] for x in zip(*windows, strict=True))
    too_small = any(size + axis.padding < axis.kernel for size, axis in zip(plane, pool.axes, strict=True))
    if too_small or isinstance(ceil, tuple):
        return None
    if isinstance(pool, MaxPool):
        return nn.MaxPool2d(kernel, stride, padding, ceil_mode=ceil)
    return nn.AvgPool2d(kernel, stride, padding, ceil, count_include_pad=pool.count_padding or padding == 0)


def _torch_windows(axis: PoolAxis) -> tuple[int, int, int, bool] | None:
    """The kernel, stride, padding and ``ceil_mode`` that lay the same windows."""
    kernel, stride, before, padding, rounding = axis
    if rounding == "same":
        if padding == 0 and (kernel == 1 or (stride == 1 and kernel % 2) or kernel == stride == 2):
            return kernel, stride, (kernel - 1) // 2, kernel == 2
        return None
    # Rounding up, MNN keeps a last window that starts past the input, and torch drops it.
    keeps_all = rounding == "floor" or before + stride <= kernel
    if padding == 2 * before and 0 <= padding <= kernel and keeps_all:
        return kernel, stride, before, rounding == "ceil" and stride > 1
    return None


def _stock_resize(layer: Interp) -> nn.Module | None:
    factors = layer.scale if isinstance(layer.scale, tuple | list) else (layer.scale,)
    doubles = all(factor in (1, 2, 4, 8, 16, 32) for factor in factors)
    target: Any = {"scale_factor": factors[0] if len(set(factors)) == 1 else tuple(factors)}
    if not doubles:
        target = {"size": layer.size}
    if (layer.mode, layer.coordinates) == ("nearest", "asymmetric") and doubles:
        return nn.Upsample(**target)
    if layer.mode != "bilinear" or not (doubles or layer.scale is None):
        return None
    if layer.coordinates in ("align_corners", "half_pixel"):
        return nn.Upsample(**target, mode="bilinear", align_corners=layer.coordinates == "align_corners")
    return None
