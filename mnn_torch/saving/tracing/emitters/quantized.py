"""Int8 layers, in the form whose tensors carry their grids."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....format.encode import encode_conv, with_symmetric_codes
from ....format.schema import BinaryOp, DataType, OpType, QuantizedFloatParam, Relu6, TensorQuantInfo
from ....graph.traits import Trait, has
from ....ops.quantized.convolution import Int8Conv2d
from ....ops.quantized.rounding import Grid, Rounding, fake_quantize, reciprocal, round_through_
from ..builder import Builder
from ..graph import to_array
from ..opaque import keeps
from ..values import Value, Wire, constant
from .convolution import Window, convolve
from .elementwise import round_half_even, trunc


class Rounded(NamedTuple):
    """The note on float arithmetic that rounds a wire to a grid. An int8 op reads that wire instead."""

    wire: Wire
    grid: Grid


def _fits_int8(layer: Int8Conv2d, x: Tensor) -> bool:
    plain = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return layer.form != "tflite" and x.ndim == 4 and plain


@keeps(Int8Conv2d, Int8Conv2d.forward, _fits_int8)
def int8_convolution(g: Builder, layer: Int8Conv2d, x: Value) -> Value:
    codes, scale, bias = layer.integers()
    source, target = layer.input_grid, layer.output_grid
    nudge = layer.depthwise and layer.form != "float_bias"  # That kernel truncates it to integers again.
    bias = layer.real_bias() + nudge * bias.sign() * scale * source.scale / 4
    if target is not None:
        wire = _annotated(g, x, source)
        x = Value(x.shape, x.dtype, wire)
    padding: tuple[int, ...] = layer.padding  # type: ignore[assignment]
    window = Window(layer.stride, padding, padding, layer.dilation, layer.groups)
    y = convolve(g, x, constant(codes * scale.view(-1, 1, 1, 1)), constant(bias), window, g.out[0].shape)
    op = y.wire.step.op
    p = encode_conv(op.main, op.main.weight, 8, symmetric=True)
    assert p.quan_parameter is not None and p.common is not None
    rows = to_array(codes).astype(np.int8).reshape(len(scale), -1)
    p.quan_parameter = with_symmetric_codes(p.quan_parameter, rows, to_array(scale), 8)
    if target is not None:
        assert wire.grid is not None
        y.wire.grid, p.common.relu = _record(target), target.low >= target.zero
        p.quan_parameter.scale_in, p.quan_parameter.scale_out = wire.grid.scale, target.scale
        p.symmetric_quan = QuantizedFloatParam(
            zero_point=int(wire.grid.zero), output_zero_point=int(target.zero)
        )
    op.main = p
    return y


@keeps(
    fake_quantize,
    lambda x, grid, rounding: fake_quantize(x, grid.scale, grid.zero, grid.low, grid.high, rounding),
)
def round_to_grid(g: Builder, x: Value, grid: Grid, rounding: Rounding) -> Value:
    if x.source is not None:
        own = _grid_of(x.wire)
        if own and grid.contains(own):
            return x
        step = x.wire.step
        if isinstance(step.op.main, BinaryOp) and _runs_in_int8(x.wire) and grid.high - grid.low <= 255:
            inputs = [_annotated(g, Value(wire.shape, x.dtype, wire), _grid_of(wire)) for wire in step.inputs]  # type: ignore[arg-type]
            again = g.step(step.op, inputs, [(x.wire.shape, x.wire.dtype, x.wire.layout)])
            again.place, again.outputs[0].grid = step.place, _record(grid)
            return replace(x, source=again.outputs[0])
    y = _codes(g, g.binary("ADD", g.binary("MUL", x, reciprocal(grid.scale)), grid.zero), rounding, grid)
    return _noted(g, g.binary("MUL", g.binary("SUB", y, grid.zero), grid.scale), x, grid)


@keeps(round_through_)
def round_to_codes(g: Builder, x: Value, rounding: Rounding, low: float | None, high: float | None) -> Value:
    if low is None or high is None:
        return _codes(g, x, rounding, None)
    y = _codes(g, x, rounding, grid := Grid(1.0, 0.0, low, high))
    return _noted(g, y, x, grid) if rounding == "away" else y


def _codes(g: Builder, x: Value, rounding: Rounding, grid: Grid | None) -> Value:
    if x.const is not None:
        return constant(round_through_(x.const.clone(), rounding, *((grid.low, grid.high) if grid else ())))
    if rounding in ("even", "trunc"):
        x = round_half_even(g, x) if rounding == "even" else trunc(g, x)
    else:
        x = g.unary("ROUND" if rounding == "away" else "FLOOR", x)
    return g.in_place(OpType.ReLU6, Relu6(grid.low, grid.high), x) if grid else x


def _noted(g: Builder, rounded: Value, x: Value, grid: Grid) -> Value:
    if x.source is not None and rounded.order == x.order and grid.high - grid.low <= 255:
        rounded.wire.step.note = Rounded(x.wire, grid)
    return rounded


def _runs_in_int8(result: Wire) -> bool:
    return all(_grid_of(wire) and wire.shape == result.shape for wire in result.step.inputs)


def _grid_of(wire: Wire) -> Grid | None:
    """The grid that the wire's values lie on."""
    if wire.grid is not None:
        return Grid(wire.grid.scale, wire.grid.zero, wire.grid.min, wire.grid.max)
    if isinstance(wire.step.note, Rounded):
        return wire.step.note.grid
    grids = (
        {_grid_of(x) for x in wire.step.inputs if x.dtype.is_floating_point} if _keeps_values(wire) else ()
    )
    return next(iter(grids)) if len(grids) == 1 else None


def _keeps_values(wire: Wire) -> bool:
    return has(wire.step.op.type, Trait.VIEW) or wire.step.op.type in (OpType.ConvertTensor, OpType.Permute)


def _annotated(g: Builder, x: Value, grid: Grid) -> Wire:
    """``x`` in NC4HW4, as a tensor that MNN rounds to a grid of this scale."""
    if (
        x.source is not None
        and isinstance(note := x.wire.step.note, Rounded)
        and note.grid.scale == grid.scale
    ):
        x, grid = replace(x, source=note.wire), note.grid
    wire, own = g.packed(x), x.source and _grid_of(x.wire)
    if wire.grid is not None and wire.grid.scale == grid.scale:
        return wire
    if own and own.scale == grid.scale:
        grid = own
    elif wire.grid is not None or wire.shared or _would_spread(wire):
        # A float op keeps the grid from reaching tensors that it does not fit.
        one = g.stored(torch.ones(()))
        barrier = g.binary("MUL", Value(wire.shape, x.dtype, wire), Value((), x.dtype, one)).wire.step
        wire = g.step(barrier.op, barrier.inputs, [(wire.shape, wire.dtype, wire.layout)]).outputs[0]
    wire.grid = _record(grid)
    return wire


def _would_spread(wire: Wire) -> bool:
    """Whether MNN would hand a grid on this wire back to where other values are."""
    while _keeps_values(wire):
        if (wire := wire.step.inputs[0]).shared or wire.grid is not None:
            return True
    return has(wire.step.op.type, Trait.MOVES | Trait.SHARES_GRID)


def _record(grid: Grid) -> TensorQuantInfo:
    grid = grid.in_int8()
    return TensorQuantInfo(grid.scale, grid.zero, grid.low, grid.high, DataType.DT_INT8)
