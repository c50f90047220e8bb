"""Raster and the While of strided commands."""

from itertools import accumulate

import numpy as np

from mnn_torch.format.schema import (
    Attribute,
    BinaryOp,
    BinaryOpOperation,
    Blob,
    DataFormat,
    Extra,
    ListValue,
    LoopParam,
    MatMul,
    Op,
    OpType,
    Region,
    RegionCommand,
    TensorDescribe,
    UnaryOp,
    UnaryOpOperation,
    Usage,
    View,
)
from tests.cases.case import Case, const, floats, given, ints


def raster(label, shape, regions, operands, layout="NCHW", **options):
    """A region is the source's offset and strides, the destination's, and the sizes."""
    lists = {"shape": shape, "region": [n for region in regions for part in region for n in part]}
    table = Extra(attr=[Attribute(key=key, list=ListValue(i=tuple(i))) for key, i in lists.items()])
    return Case(OpType.Raster, table, operands, layout, label=label, **options)


def static_transpose(old):
    """The regions are on the output's description or, in old files, on that of a virtual input."""

    def build(graph, x):
        region = Region(src=View(stride=(0, 1, 3)), dst=View(stride=(0, 2, 1)), size=(1, 3, 2), origin=0)
        graph.tensors += ["virtual"] * old
        y = graph.op(OpType.Raster, None, graph.tensors[-1])
        described = [TensorDescribe(index=i, blob=Blob(dims=(3, 2) if i else (2, 3))) for i in range(2 + old)]
        described[1].regions = [region]
        graph.fields |= {"usage": Usage.INFERENCE_STATIC, "extra_tensor_describe": described}
        return y

    return build


def command(op, size, *operands, fuse=None):
    """An operand is its tensor, offset, strides and step, then any tensor to look its steps up in."""
    return RegionCommand(
        op=op,
        size=size,
        indexes=tuple(x[0] for x in operands),
        view=[View(offset=x[1], stride=x[2]) for x in operands],
        steps=tuple(x[3] for x in operands),
        iter_indexes=tuple(x[4] if len(x) > 4 else -1 for x in operands),
        fuse=BinaryOpOperation[fuse] if fuse else -1,
    )


def loop(label, count, shape, commands, operands, init=(), **options):
    table = LoopParam(
        tensor_number=len(operands) + 1,
        input_indexes=tuple(range(len(operands))),
        output_indexes=(len(operands),),
        extra_tensor_infos=[TensorDescribe(blob=Blob(dims=shape, data_format=DataFormat.NCHW))],
        parallel=False,
        loop_number=count,
        commands=commands,
        init_command=list(init),
    )
    return Case(OpType.While, table, operands, label=label, **options)


def scatter(fuse, **options):
    commands = [command(COPY, (1, 1, 3), (3, 0, ROW, 3, 1), (2, 0, ROW, 3), fuse=fuse)]
    init = [command(COPY, (1, 1, 12), (3, 0, ROW, 0), (0, 0, ROW, 0))]
    operands = [floats(4, 3), given([3, 0, 3]), floats(3, 3)]
    return loop(f"scatter_{fuse}", 3, (4, 3), commands, operands, init, **options)


def product(a, b, transposed_result=False, **options):
    op = Op(type=OpType.MatMul, main=MatMul(transpose_a=a, transpose_b=b))
    result = (3, 0, (1, 0, 2) if transposed_result else (4, 0, 1), 8)
    commands = [command(op, (2, 3, 4), result, (0, 0, ROW, 6), (1, 0, ROW, 0), (2, 0, ROW, 0))]
    operands = [floats(5, 6), const(floats(12)), const(floats(4))]
    return loop(f"product_{a}_{b}_{transposed_result}", 5, (5, 8), commands, operands, **options)


ROW = (0, 0, 1)
COPY = Op(type=OpType.UnaryOp)
ADD = Op(type=OpType.BinaryOp, main=BinaryOp(op_type=BinaryOpOperation.ADD))
TANH = Op(type=OpType.UnaryOp, main=UnaryOp(op_type=UnaryOpOperation.TANH))
VARIATION = {"parity_only": True}
JOINED = [((0, 0, 3, 1), (0, 0, 5, 1), (1, 2, 3)), ((0, 0, 2, 1), (3, 0, 5, 1), (1, 2, 2))]
CHANNELS = [((6, 30, 6, 1), (0, 18, 6, 1), (2, 3, 6))]

CASES = [
    raster("flip_and_broadcast", (2, 4, 3), [((5, -3, 0, -1), (0, 12, 3, 1), (2, 4, 3))], [floats(2, 3)]),
    raster("overlapping_reads", (4, 3), [((1, 0, 1, 2), (0, 0, 1, 4), (1, 4, 3))], [floats(9)]),
    raster("concatenation", (2, 5), JOINED, [floats(2, 3), floats(2, 2)]),
    raster("integers", (2, 5), JOINED, [ints(2, 3), ints(2, 2)], **VARIATION),
    raster(
        "gaps_and_overwrites",
        (4, 5),
        [((0, 0, 3, 1), (6, 0, 5, 1), (1, 2, 3)), ((0, 0, 0, 1), (17, 0, 0, -5), (1, 1, 3))],
        [floats(2, 3), floats(3)],
    ),
    raster("sum", (3,), [((0, 0, 3, 1), (0, 0, 0, 1), (1, 2, 3))], [floats(2, 3)], **VARIATION),
    raster("channels", (2, 3, 2, 3), CHANNELS, [floats(2, 5, 2, 3)], "NC4HW4", **VARIATION),
    Case(OpType.Raster, static_transpose(False), [floats(2, 3)], label="static"),
    Case(
        OpType.Raster,
        static_transpose(True),
        [floats(2, 3)],
        label="old",
        reference=np.transpose,
        **VARIATION,
    ),
    product(False, True),
    product(True, False, **VARIATION),
    loop(
        "gather",
        4,
        (4, 3),
        [command(COPY, (1, 1, 3), (2, 0, ROW, 3), (0, 0, ROW, 3, 1))],
        [floats(5, 3), given([4, -1, 0, 7])],
    ),
    scatter(None),
    scatter("ADD"),
    scatter("SUB", **VARIATION),
    scatter("MUL", **VARIATION),
    loop(
        "broadcast",
        2,
        (2, 4, 3),
        [command(ADD, (1, 4, 3), (2, 0, (0, 3, 1), 12), (0, 0, (0, 3, 1), 12), (1, 0, (0, 1, 0), 0))],
        [floats(2, 4, 3), floats(4, 1)],
        **VARIATION,
    ),
    loop(
        "recurrence",
        3,
        (2, 4, 3),
        [
            command(ADD, (1, 2, 3), (1, 3, (0, 12, 1), 3), (1, 0, (0, 12, 1), 3), (0, 3, (0, 12, 1), 3)),
            command(TANH, (1, 2, 3), (1, 3, (0, 12, 1), 3), (1, 3, (0, 12, 1), 3)),
        ],
        [floats(2, 4, 3)],
        [command(COPY, (1, 2, 3), (1, 0, (0, 12, 1), 0), (0, 0, (0, 12, 1), 0))],
        # MNN keeps one pointer for each tensor of a command, so it cannot read and write one at two offsets.
        reference=lambda x: np.stack(list(accumulate(x.swapaxes(0, 1), lambda h, row: np.tanh(h + row))), 1),
    ),
]
