"""A record of each op as the probe saw it, for summaries."""

import math
from collections.abc import Sequence

from ..format.schema import Convolution2D, Convolution3D, InnerProduct, Op, OpType, TfQuantizedConv2D
from ..format.weights import storage, weight_count
from ..graph.layers import Layer
from ..graph.specs import TensorSpec
from ..graph.traits import Trait, has
from .values import Value
from .walk import Walk, layer_name


def describe(walk: Walk, position: int) -> Layer:
    op = walk.ops[position]
    inputs, outputs = walk.lowered.get(position, ([], []))
    specs = tuple(
        TensorSpec(
            walk.tensors[i], tuple(x.meta.shape) if x.exact else (-1,) * x.meta.ndim, x.dtype, x.layout
        )
        for i, x in zip(op.output_indexes, outputs, strict=False)
    )
    return Layer(
        position,
        layer_name(op, walk.tensors),
        walk.names[position],
        op.type.name,
        tuple(walk.tensors[i] for i in op.input_indexes),
        specs,
        storage(op),
        2 * _multiplications(op, inputs, outputs[0]) if inputs and outputs else 0,
        bool(outputs) and all(x.is_static for x in outputs),
    )


def _multiplications(op: Op, inputs: Sequence[Value], output: Value) -> int:
    """In convolutions and matrix products, which is how FLOPs are usually counted."""
    p, first = op.main, inputs[0].meta
    if op.type in (OpType.MatMul, OpType.BatchMatMul) and first.ndim:
        transposed = first.ndim > 1 and (getattr(p, "transpose_a", False) or getattr(p, "adj_x", False))
        return output.meta.numel() * first.shape[-2 if transposed else -1]
    if op.type == OpType.Attention and len(inputs) > 1:
        return 2 * first.numel() * math.prod(inputs[1].meta.shape[1:2])
    if isinstance(p, InnerProduct):
        return len(p.weight) * math.prod(first.shape[:1])
    if not isinstance(p, Convolution2D | Convolution3D | TfQuantizedConv2D) or not p.common:
        return 0
    weights = weight_count(p) if isinstance(p, Convolution2D) else len(p.weight)
    if len(inputs) > 1 and inputs[1].dtype.is_floating_point:
        weights = inputs[1].meta.numel()
    elif not weights and isinstance(p, Convolution2D):
        kernel = p.common.output_count * p.common.kernel_x * p.common.kernel_y
        weights = kernel * (
            1 if has(op.type, Trait.DEPTHWISE) else _channels(inputs[0]) // max(p.common.group, 1)
        )
    grid = inputs[0] if has(op.type, Trait.TRANSPOSED) else output
    return weights * grid.meta.numel() // max(_channels(grid), 1)


def _channels(x: Value) -> int:
    return x.meta.shape[-1 if x.layout == "NHWC" or x.meta.ndim < 2 else 1]
