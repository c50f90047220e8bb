"""Static models, whose tensor descriptions hold every shape and every Raster's regions.

See ``tools/converter/source/common/convertToStaticModel.cpp``.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..format.schema import (
    Attribute,
    DataType,
    Extra,
    ListValue,
    LoopParam,
    Net,
    Op,
    OpType,
    Region,
    RegionCommand,
    TensorDescribe,
    Usage,
)
from ..graph.traits import Trait, has
from ..ops import strided
from .builder import Builder
from .specs import layout_of
from .values import Value

_TYPE_CODES = {DataType.DT_INT8: (0, 8), DataType.DT_INT32: (0, 32), DataType.DT_UINT8: (1, 8)}


def descriptions(net: Net) -> dict[int, TensorDescribe]:
    """The descriptions that fix a tensor's shape, by tensor id. Only a static model has any."""
    is_static = net.usage == Usage.INFERENCE_STATIC
    return {d.index: d for d in net.extra_tensor_describe if is_static and d.blob is not None}


def explicit_ops(ops: Sequence[Op], described: dict[int, TensorDescribe]) -> list[Op]:
    """The ops, each listing all that it reads and writes, and holding what the descriptions say about it."""
    result, written = [], set[int]()
    for op in ops:
        if op.type == OpType.Raster and op.output_indexes and op.output_indexes[0] in described:
            op = _explicit_raster(op, described)
        elif op.type == OpType.While and isinstance(op.main, LoopParam):
            op = _explicit_loop(op, op.main, described, written)
        result.append(op)
        written.update(op.output_indexes)
    return result


def pin_input(b: Builder, x: Value, description: TensorDescribe | None) -> Value:
    """An input that is refused at any other shape, since regions would read it wrongly."""
    return b.call(strided.expect_shape, x, list(x.meta.shape)) if description else x


def conform_inputs(b: Builder, inputs: list[Value], described: dict[int, TensorDescribe]) -> list[Value]:
    """Elementwise kernels pair elements by position: broadcasting was done when the model was saved."""
    description = described.get(b.op.output_indexes[0]) if b.op.output_indexes else None
    if not has(b.op.type, Trait.BROADCASTS) or description is None:
        return inputs
    return [conform(b, x, description).tagged(x.layout) if x.meta.numel() > 1 else x for x in inputs]


def conform_outputs(b: Builder, results: list[Value], described: dict[int, TensorDescribe]) -> list[Value]:
    return [conform(b, x, described.get(i)) for i, x in zip(b.op.output_indexes, results, strict=False)]


def conform(b: Builder, x: Value, description: TensorDescribe | None) -> Value:
    """``x`` with the shape and the layout that the file describes."""
    if description is None or (blob := description.blob) is None:
        return x
    if math.prod(blob.dims) != x.meta.numel() or not x.exact or min(blob.dims, default=0) < 0:
        return x
    if x.meta.shape != blob.dims:
        x = b.move(torch.reshape, x, blob.dims)
    layout = layout_of(blob.data_format)
    return x if layout == x.layout else x.tagged(layout)


def _explicit_raster(op: Op, described: dict[int, TensorDescribe]) -> Op:
    output, inputs = described[op.output_indexes[0]], op.input_indexes
    regions = output.regions
    if not regions and len(inputs) == 1 and inputs[0] in described and described[inputs[0]].regions:
        # Older files put the regions on a virtual input, and each names its own source.
        regions = described[inputs[0]].regions
        inputs = tuple(region.origin for region in regions)
    if (not regions and inputs) or output.blob is None:
        return op
    code, bits = _TYPE_CODES.get(output.blob.data_type, (2, 32))
    numbers = tuple(n for region in regions[: len(inputs)] for n in _numbers(region))
    attributes = [
        Attribute(key="shape", list=ListValue(i=output.blob.dims)),
        Attribute(key="region", list=ListValue(i=numbers)),
        Attribute(key="code", i=code),
        Attribute(key="bits", i=bits),
        Attribute(key="format", i=output.blob.data_format),
    ]
    return replace(op, input_indexes=inputs, main=Extra(attr=attributes))


def _numbers(region: Region) -> list[int]:
    views = [view for view in (region.src, region.dst) if view is not None]
    return [*(n for view in views for n in (view.offset, *view.stride)), *region.size]


def _explicit_loop(op: Op, p: LoopParam, described: dict[int, TensorDescribe], written: set[int]) -> Op:
    """Loops write parts of tensors that earlier loops began, and some write to their own inputs."""
    if len(p.input_indexes) != len(op.input_indexes) or len(p.output_indexes) != len(op.output_indexes):
        return op
    # A tensor that is both an input and an output is one buffer, under whichever slot it has last.
    pairs = list(
        zip((*p.input_indexes, *p.output_indexes), (*op.input_indexes, *op.output_indexes), strict=True)
    )
    slots = {tensor: slot for slot, tensor in pairs}
    merged = {slot: slots[tensor] for slot, tensor in pairs if tensor in op.output_indexes}

    def renumber(commands: list[RegionCommand]) -> list[RegionCommand]:
        return [replace(c, indexes=tuple(merged.get(slot, slot) for slot in c.indexes)) for c in commands]

    p = replace(p, commands=renumber(p.commands), init_command=renumber(p.init_command))
    pairs = [(merged.get(slot, slot), tensor) for slot, tensor in pairs]
    inputs, outputs = pairs[: len(op.input_indexes)], pairs[len(op.input_indexes) :]
    targets = {command.indexes[0] for command in (*p.init_command, *p.commands) if command.indexes}
    continued = [pair for pair in outputs if pair[1] in written and pair not in inputs]
    outputs += [pair for pair in inputs if pair[0] in targets and pair not in outputs]
    inputs += continued
    own = dict(zip(op.output_indexes, p.extra_tensor_infos, strict=False))
    table = replace(
        p,
        input_indexes=tuple(slot for slot, _ in inputs),
        output_indexes=tuple(slot for slot, _ in outputs),
        extra_tensor_infos=[described.get(t) or own.get(t) or TensorDescribe() for _, t in outputs],
    )
    return replace(
        op, main=table, input_indexes=tuple(t for _, t in inputs), output_indexes=tuple(t for _, t in outputs)
    )
