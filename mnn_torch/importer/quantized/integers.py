"""Ops whose first input is an explicit int8 or uint8 tensor, where they differ from their float forms."""

from collections.abc import Callable

import torch

from ...format import schema
from ...format.schema import OpType
from ...graph.traits import TRAITS, Trait
from ...ops.quantized.rounding import Grid
from ..values import Value
from . import annotated, codes, layers
from .calls import Call
from .plan import data_inputs

IntegerCall = Call[Grid | None]
Rule = Callable[[IntegerCall], list[Value] | None]
"""Gives the op's outputs, or None to leave it to its ordinary lowering."""

RULES: dict[OpType, Rule] = {}


def on_integers(*kinds: OpType) -> Callable[[Rule], Rule]:
    """Register the rule of op types."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


@on_integers(OpType.Convolution, OpType.ConvolutionDepthwise, OpType.ConvInt8, OpType.DepthwiseConvInt8)
def convolve(c: IntegerCall) -> list[Value] | None:
    p = c.op.main
    if isinstance(p, schema.Convolution2D) and c.source and c.target and layers.form_of(p) == "float_bias":
        return [layers.convolve_codes(c.b, p, c.inputs[0], c.source, c.target)]
    return None


@on_integers(OpType.Pooling)
def pool(c: IntegerCall) -> list[Value] | None:
    b, p, x = c.b, c.op.main, c.inputs[0]
    if isinstance(p, schema.Pool):
        return [codes.from_codes(b, codes.pool(b, p, codes.codes_of(b, x)), x.dtype)]
    return None


@on_integers(OpType.Interp, OpType.Resize, OpType.ReLU)
def around_zero(c: IntegerCall) -> list[Value] | None:
    """The op's int8 kernel, on a grid whose steps are 1."""
    b, (x, *rest) = c.b, c.inputs
    if x.dtype != torch.int8:
        return None
    grid = Grid(zero=c.target.zero if c.target else 0)
    steps = codes.dequantize(b, codes.codes_of(b, x), grid)
    y = annotated.KERNELS[c.op.type].compute(Call(b, c.lowering, c.op, [steps, *rest], grid, grid))
    return [codes.from_codes(b, codes.quantize(b, y, grid))]


@on_integers(OpType.Cast)
def cast(c: IntegerCall) -> list[Value] | None:
    x = c.inputs[0]
    if codes.is_cast_of_codes(x) and c.run(*c.inputs)[0].dtype.is_floating_point:
        return [codes.codes_of(c.b, x)]
    return None


@on_integers(OpType.ReLU6, *(OpType[name] for name, row in TRAITS.items() if Trait.MOVES in row))
def on_float_codes(c: IntegerCall) -> list[Value] | None:
    """These give the same on the float codes, which keep their gradient."""
    dtype, positions = c.inputs[0].dtype, data_inputs(c.op)
    data = [c.inputs[i] for i in positions]
    if not any(map(codes.is_cast_of_codes, data)) or any(x.dtype != dtype for x in data):
        return None
    given = [codes.codes_of(c.b, x) if i in positions else x for i, x in enumerate(c.inputs)]
    return [codes.from_codes(c.b, y, dtype) for y in c.run(*given)]
