"""Writing new shapes, bounds and tables into a file's graph."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...format.builder import NetBuilder
from ...format.interface import output_names
from ...format.schema import Axis, DataFormat, Net, Op, OpType
from ...importer.values import Value
from ...importer.walk import Walk, needed_ops
from .tracks import Changes


def with_settings(net: Net, walk: Walk, changes: Changes) -> Net:
    """``net``, whose ops are in the places of the walk's, with the changed ops and settings."""
    if not changes.ops and not changes.settings:
        return net
    b, names = NetBuilder(replace(net, oplists=[])), output_names(net)
    for position, op in enumerate(net.oplists):
        op = changes.ops.get(position, op)
        for index, numbers in changes.settings.get(position, {}).items():
            inputs = list(op.input_indexes)
            inputs[index] = _with_numbers(b, op, inputs[index], walk.lowered[position][0][index], numbers)
            op = replace(op, input_indexes=tuple(inputs))
        b.ops.append(op)

    # What only the old settings needed has to go, or MNN would take it for an output.
    outputs = [tensor for tensor, name in enumerate(net.tensor_name) if name in names]
    needed = set(needed_ops(net.oplists, outputs))
    spare = [
        op for position, op in enumerate(net.oplists) if position not in needed or op.type == OpType.Input
    ]
    kept = needed_ops(b.ops, [*outputs, *(tensor for op in spare for tensor in op.output_indexes)])
    b.ops = [b.ops[position] for position in kept]
    return b.net()


def _with_numbers(b: NetBuilder, reader: Op, tensor: int, x: Value, numbers: dict[int, int]) -> int:
    """A tensor like ``tensor``, whose value is ``x``, with other numbers at some positions."""
    layout = DataFormat.NHWC if x.layout == "NHWC" else DataFormat.NCHW
    fields: dict[str, Any] = {"name": f"{reader.name}__width"}
    fields["default_dimention_format"] = reader.default_dimention_format
    items = [numbers.get(i, item) for i, item in enumerate(x.elements)]
    if all(isinstance(item, int) for item in items):
        return b.const(np.array(items, np.int32).reshape(x.meta.shape), layout, **fields)

    def const(*values: int) -> int:
        return b.const(np.array(values, np.int32), layout, **fields)

    parts = [
        const(item)
        if isinstance(item, int)
        else b.add(OpType.SliceTf, None, tensor, const(i), const(1), **fields)
        for i, item in enumerate(items)
    ]
    return b.add(OpType.Concat, Axis(axis=0), *parts, **fields)
