"""Int8 layers as ONNX's QuantizeLinear and DequantizeLinear, which runtimes fuse into integer kernels."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.quantized.convolution import Int8Conv2d
from ..ops.quantized.rounding import Grid, Rounding, fake_quantize
from ..support.substitutes import Substitutes

_LARGEST_BIAS = 2**30


def quantized_ops(module: nn.Module) -> Substitutes:
    """What stands in for the module's int8 convolutions and roundings while it is traced."""
    layers = [x for x in module.modules() if isinstance(x, Int8Conv2d) and x.form != "tflite"]
    stored = {layer: _integers(layer) for layer in layers if layer.padding_mode == "zeros"}
    grids: dict[int, tuple[weakref.ref[Tensor], Grid]] = {}

    def on_grid(x: Tensor, grid: Grid, rounding: Rounding = "even") -> Tensor | None:
        if rounding not in ("away", "even") or not grid.scale > 0 or grid.high - grid.low > 255:
            return None
        tensor, own = grids.get(id(x), (lambda: None, grid))
        if tensor() is x and grid.contains(own):
            return x
        y = _round_trip(x, grid.in_int8())
        grids[id(y)] = weakref.ref(y), grid
        return y

    def convolve(layer: Int8Conv2d, x: Tensor) -> Tensor | None:
        if layer not in stored or (given := on_grid(x, layer.input_grid)) is None:
            return None
        weight, bias = (_dequantized(*pair, axis=0) for pair in stored[layer])
        y = F.conv2d(given, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)
        return y if layer.output_grid is None else on_grid(y, layer.output_grid)

    return {Int8Conv2d: convolve, fake_quantize: on_grid}


def _integers(layer: Int8Conv2d) -> list[tuple[Tensor, Tensor]]:
    """The codes and the scales of the weights and of the bias."""
    codes, scale, _ = layer.integers()
    bias = layer.real_bias()
    # A filter of zeros may have no scale, and its bias still needs one.
    scale = torch.where(codes.flatten(1).any(1), scale, bias.abs() / layer.input_grid.scale / 2**20 + 1e-20)
    unit = scale * layer.input_grid.scale
    truncates = layer.depthwise and layer.form == "float_bias"
    units = (bias / unit).trunc() if truncates else (bias / unit).round()
    return [(codes.to(torch.int8), scale), (units.clamp(-_LARGEST_BIAS, _LARGEST_BIAS).int(), unit)]


def _round_trip(x: Tensor, grid: Grid) -> Tensor:
    scale, zero = torch.tensor(grid.scale), torch.tensor(int(grid.zero), dtype=torch.int8)
    codes = torch.onnx.ops.symbolic("QuantizeLinear", [x, scale, zero], dtype=torch.int8, shape=x.shape)
    if (grid.low, grid.high) != (-128, 127):
        limits = [torch.tensor(int(limit), dtype=torch.int8) for limit in (grid.low, grid.high)]
        codes = torch.onnx.ops.symbolic("Clip", [codes, *limits], dtype=torch.int8, shape=x.shape)
    return _dequantized(codes, scale, zero)


def _dequantized(*inputs: Tensor, **attributes: Any) -> Tensor:
    shape = inputs[0].shape
    return torch.onnx.ops.symbolic("DequantizeLinear", inputs, attributes, dtype=torch.float32, shape=shape)
