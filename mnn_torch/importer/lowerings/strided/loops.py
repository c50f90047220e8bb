"""The While of strided commands, which static models hold in place of gathers, products and the like."""

from collections.abc import Sequence

import torch
from torch import nn

from ....format.schema import (
    BinaryOp,
    BinaryOpOperation,
    Blob,
    LoopParam,
    MatMul,
    OpType,
    RegionCommand,
    UnaryOp,
)
from ....ops import strided
from ....ops.strided import Window
from ....ops.strided import loop as loop
from ... import limits, probe, subgraphs
from ...builder import Builder
from ...specs import dtype_of, layout_of
from ...values import Value
from ..elementwise import binary, unary
from .raster import check_inside, checked_shape


def strided_loop(b: Builder, p: LoopParam, inputs: Sequence[Value]) -> list[Value]:
    """An output that is also an input starts from that input, and any other from zeros."""
    if len(p.input_indexes) != len(inputs) or len(p.extra_tensor_infos) != len(p.output_indexes):
        raise ValueError("its table must list each input, and describe each output")
    values = dict(zip(p.input_indexes, inputs, strict=True))
    for slot, description in zip(p.output_indexes, p.extra_tensor_infos, strict=True):
        values[slot] = values.get(slot) or _zeros(b, description.blob)
    for command in p.init_command:
        slot = command.indexes[0] if command.indexes else -1
        if command.op is None and slot in values:
            values[slot] = b.map(torch.zeros_like, values[slot]) if slot in p.input_indexes else values[slot]
        else:
            values |= _run(b, p, [command], 1, values, [slot], preset=True)
    values |= _run(b, p, p.commands, max(p.loop_number, 0), values, p.output_indexes)
    return [values[slot] for slot in p.output_indexes]


def _run(
    b: Builder,
    p: LoopParam,
    commands: Sequence[RegionCommand],
    count: int,
    values: dict[int, Value],
    results: Sequence[int],
    preset: bool = False,
) -> dict[int, Value]:
    slots, translated, functions = list(values), [], []
    for command in commands:
        if preset:
            command = RegionCommand(
                op=command.op, size=command.size, indexes=command.indexes, view=command.view
            )
        function = loop.Copy() if preset else _function(b, command, values)
        # A lone copy names the tensors of its steps by their place among the op's inputs.
        lone = len(commands) == 1 and isinstance(function, loop.Copy) and command.fuse < 0
        lookups = [p.input_indexes[i] if lone and i >= 0 else i for i in command.iter_indexes]
        if not {*command.indexes, *(i for i in lookups if i >= 0)} <= values.keys():
            raise ValueError("a command uses a tensor that is neither an input nor an output")
        if min(command.size, default=1) < 1:
            continue
        lookups = [slots.index(i) if i >= 0 else -1 for i in lookups] or [-1] * len(command.indexes)
        buffers, steps = map(slots.index, command.indexes), command.steps or [0] * len(command.indexes)
        target, *sources = map(loop.Operand, buffers, _windows(command, function), steps, lookups)
        for x in (target, *sources) if count else ():
            _check_operand(x, count, [values[slot] for slot in slots])
        fuse = BinaryOpOperation(command.fuse).name if command.fuse >= 0 else ""
        if fuse not in ("", "ADD", "SUB", "MUL") or len(sources) + 1 != len(command.indexes):
            raise ValueError("a command lacks a step, or combines results in a way that MNN does not")
        translated.append(loop.Command(target, tuple(sources), fuse))
        functions.append(function)
    if any(count * loop.elements(command) > limits.MAX_ELEMENTS for command in translated):
        raise ValueError(f"a command is past the limit of {limits.MAX_ELEMENTS:,} elements")
    kept = [slots.index(slot) for slot in results]
    module = loop.StridedLoop(translated, functions, count, kept)
    outputs = b.layer(
        module, *values.values(), probe=lambda *tensors: [probe.meta_like(tensors[i]) for i in kept]
    )
    return {slot: x.tagged(values[slot].layout) for slot, x in zip(results, outputs, strict=True)}


def _function(b: Builder, command: RegionCommand, values: dict[int, Value]) -> nn.Module:
    kind, table = (command.op.type, command.op.main) if command.op else (None, None)
    sources = [values[slot] for slot in command.indexes[1:] if slot in values]
    if kind == OpType.MatMul and isinstance(table, MatMul) and len(sources) in (2, 3):
        return loop.MatMul()
    if kind == OpType.UnaryOp and table is None and len(sources) == 1:
        return loop.Copy()
    scope = subgraphs.Scope(b)
    operands = [scope.argument(Value(probe.meta([1], x.dtype), "NCHW"), False) for x in sources]
    if kind == OpType.UnaryOp and isinstance(table, UnaryOp) and len(sources) == 1:
        return scope.finish([unary(scope.b, table.op_type, *operands)])
    if kind == OpType.BinaryOp and isinstance(table, BinaryOp) and len(sources) == 2:
        return scope.finish([binary(scope.b, table.op_type, *operands)])
    raise ValueError("a command must be a UnaryOp, a BinaryOp or a MatMul with its operands")


def _windows(command: RegionCommand, function: nn.Module) -> list[Window]:
    views = command.view
    if len(command.size) != 3 or len(views) < len(command.indexes) or any(len(v.stride) != 3 for v in views):
        raise ValueError("a command needs three sizes, and three strides for each operand")
    if not isinstance(function, loop.MatMul):
        return [Window(view.offset, tuple(command.size), tuple(view.stride)) for view in views]
    # A product's operands are dense, whatever their strides say.
    (rows, inner, columns), table = command.size, command.op.main  # type: ignore[union-attr]
    forms = [
        ((rows, columns), (1, rows) if views[0].stride[0] == 1 else (columns, 1)),
        ((rows, inner), (1, rows) if table.transpose_a else (inner, 1)),
        ((inner, columns), (1, inner) if table.transpose_b else (columns, 1)),
        ((1, columns), (0, 1)),
    ]
    return [Window(view.offset, *form) for view, form in zip(views, forms, strict=False)]


def _check_operand(x: loop.Operand, count: int, buffers: list[Value]) -> None:
    if x.lookup < 0:
        swept = Window(x.window.offset, (count, *x.window.sizes), (x.step, *x.window.strides))
        check_inside(swept, buffers[x.buffer].meta.numel())
    elif buffers[x.lookup].dtype != torch.int32 or buffers[x.lookup].meta.numel() < count:
        raise ValueError(f"a command needs {count} integers to look its steps up in")


def _zeros(b: Builder, blob: Blob | None) -> Value:
    if blob is None:
        raise ValueError("the file does not give the shape of one of its outputs")
    like = probe.meta(checked_shape(blob.dims), dtype_of(blob.data_type))
    # Made on each call: folded, every scratch buffer would stay in memory.
    node = b.emit(
        "call_function", strided.zeros, (b.anchor, blob.dims, like.dtype), {}, lambda *_: like, like
    )
    return Value(like, layout_of(blob.data_format), node)
