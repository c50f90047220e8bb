"""Random chains of ops that run on each of some input shapes, with no regard for what an axis means."""

import math
import random

import numpy as np

from mnn_torch.format.schema import (
    ArgMax,
    Axis,
    BinaryOp,
    BinaryOpOperation,
    CastParam,
    Convolution2D,
    Convolution2DCommon,
    CumSum,
    DataType,
    LayerNorm,
    OpType,
    Permute,
    ReductionParam,
    ReductionType,
    Reshape,
    SqueezeParam,
    StridedSliceParam,
    TensorConvertInfo,
    WhileParam,
)
from mnn_torch.format.schema import DataFormat as Format
from tests.support.graphs import Graph
from tests.support.subgraphs import binary, size_of, subgraph, unary


class Chain:
    """A graph whose input "x" is stored with the first of ``shapes``, and its last tensor at each of them."""

    def __init__(self, seed, shapes):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.shapes, self.steps = Graph(), [tuple(shape) for shape in shapes], []
        self.x = self.graph.input("x", shapes[0])

    def grow(self, length):
        while len(self.steps) < length:
            self.add(self.random.choice(STEPS))
        return self.graph.file(self.x)

    def add(self, step):
        """A step gives the next tensor and a function from shape to shape, or None if it does not apply."""
        if result := step(self, self.graph, self.x, self.random.randrange(len(self.shapes[0]))):
            self.x, reshape = result
            self.shapes = [tuple(reshape(list(shape))) for shape in self.shapes]
            self.steps.append(step.__name__)

    def size(self, axis):
        """The size of an axis if that is the same for every input, and else 0."""
        sizes = {shape[axis] for shape in self.shapes}
        return sizes.pop() if len(sizes) == 1 else 0

    def least(self, axis):
        return min(shape[axis] for shape in self.shapes)

    def floats(self, *shape):
        return self.graph.const(self.numbers.uniform(-1, 1, shape))


def sized(axis, size):
    return lambda shape: [*shape[:axis], *size, *shape[axis + 1 :]]


def reduction(c, g, x, axis):
    keep = len(c.shapes[0]) == 1 or c.random.random() < 0.5
    operation = ReductionType[c.random.choice(["SUM", "MEAN", "MAXIMUM"])]
    table = ReductionParam(operation=operation, dim=(axis,), keep_dims=keep)
    return g.op(OpType.Reduction, table, x), sized(axis, [1] * keep)


def centring(c, g, x, axis):
    axes = c.random.choice([(axis,), ()])
    mean = g.op(OpType.Reduction, ReductionParam(operation=ReductionType.MEAN, dim=axes, keep_dims=True), x)
    return binary(g, "SUB", x, binary(g, "MUL", mean, g.const(0.5))), list


def softmax(c, g, x, axis):
    return binary(g, "ADD", x, g.op(OpType.Softmax, Axis(axis=axis), x)), list


def norm(c, g, x, axis):
    table = LayerNorm(axis=tuple(range(axis - len(c.shapes[0]), 0)), epsilon=0.1, group=1)
    return binary(g, "ADD", x, g.op(OpType.LayerNorm, table, x)), list


def running_sum(c, g, x, axis):
    return g.op(OpType.CumSum, CumSum(), x, g.const(axis)), list


def scaling(c, g, x, axis):
    shape = [c.size(i) or 1 for i in range(axis, len(c.shapes[0]))]
    return unary(g, "SIN", binary(g, "MUL", x, c.floats(*shape))), list


def linear(c, g, x, axis):
    """A fully connected layer as the converter writes it: a convolution of single pixels."""
    if len(c.shapes[0]) > 1 and (width := c.size(len(c.shapes[0]) - 1)):
        common = Convolution2DCommon(input_count=width, output_count=width)
        weight, bias = (c.numbers.uniform(-1, 1, n).astype(np.float32) for n in (width**2, width))
        y = g.op(OpType.Reshape, Reshape(dims=(-1, width, 1, 1), dim_type=Format.NCHW), x)
        y = g.op(OpType.ConvertTensor, TensorConvertInfo(source=Format.NCHW, dest=Format.NC4HW4), y)
        y = g.op(OpType.Convolution, Convolution2D(common=common, weight=weight, bias=bias), y)
        y = g.op(OpType.ConvertTensor, TensorConvertInfo(source=Format.NC4HW4, dest=Format.NCHW), y)
        shape = g.op(OpType.Shape, None, x, default_dimention_format=Format.NCHW)
        return g.op(OpType.Reshape, Reshape(dim_type=Format.NCHW), y, shape), list


def broadcasting(c, g, x, axis):
    if c.size(axis) == 1:
        trailing = [1] * (len(c.shapes[0]) - axis - 1)
        return binary(g, "ADD", x, c.floats(3, *trailing)), sized(axis, [3])


def gather(c, g, x, axis):
    indices = c.numbers.integers(0, c.least(axis), c.random.randint(1, 3))
    return g.op(OpType.GatherV2, None, x, g.const(indices), g.const(axis)), sized(axis, [len(indices)])


def positions(g, x, axis):
    best = g.op(OpType.ArgMax, ArgMax(axis=axis, top_k=1), x)
    return g.op(OpType.Unsqueeze, SqueezeParam(squeeze_dims=(axis,)), best)


def gather_best(c, g, x, axis):
    if len(c.shapes[0]) > 1:
        source = x if c.random.random() < 0.6 or len(c.shapes) > 1 else c.floats(*c.shapes[0])
        return g.op(OpType.GatherElements, None, source, positions(g, x, axis), g.const(axis)), sized(
            axis, [1]
        )


def scatter_best(c, g, x, axis):
    if len(c.shapes[0]) > 1:
        where, along = positions(g, x, axis), g.const(axis)
        best = unary(g, "COS", g.op(OpType.GatherElements, None, x, where, along))
        base = x if c.random.random() < 0.4 or len(c.shapes) > 1 else c.floats(*c.shapes[0])
        return g.op(
            OpType.ScatterElements, BinaryOp(op_type=BinaryOpOperation.ADD), base, where, best, along
        ), list


def counting(c, g, x, axis):
    """Positions along an axis, as numbers or as indices."""
    size = size_of(g, x, axis)
    steps = g.op(OpType.Range, None, g.const(0), size, g.const(1))
    steps = binary(g, "MOD", binary(g, "ADD", steps, g.const(c.random.randint(0, 1))), size)
    if c.random.random() < 0.6:
        return g.op(OpType.GatherV2, None, x, steps, g.const(axis)), list
    shape = Reshape(dims=(-1, *[1] * (len(c.shapes[0]) - axis - 1)), dim_type=Format.NCHW)
    numbers = g.op(OpType.Cast, CastParam(dst_t=DataType.DT_FLOAT), g.op(OpType.Reshape, shape, steps))
    return binary(g, "ADD", x, numbers), list


def reshape(c, g, x, axis):
    fixed = [c.size(i) for i in range(axis + 1, len(c.shapes[0]))]
    tail = [math.prod(fixed)] if fixed and all(fixed) else []
    head = [1] * (c.random.random() < 0.5)

    def result(shape):
        return [*head, math.prod(shape) // math.prod(tail), *tail]

    literal = len(c.shapes) == 1 and c.random.random() < 0.3
    dims = result(c.shapes[0]) if literal else [*head, -1, *tail]
    return g.op(OpType.Reshape, Reshape(dims=tuple(dims), dim_type=Format.NCHW), x), result


def transposition(c, g, x, axis):
    order = c.random.sample(range(len(c.shapes[0])), len(c.shapes[0]))
    return g.op(OpType.Permute, Permute(dims=tuple(order)), x), lambda shape: [shape[i] for i in order]


def cutting(c, g, x, axis):
    start, stop = c.random.choice([(0, 1), (0, 2), (0, 8), (-1, 2**30), (-2, 2**30)])
    bounds = [g.const([value]) for value in (start, stop, axis)]
    y = g.op(OpType.StridedSlice, StridedSliceParam(from_type=1), x, *bounds)
    return y, lambda shape: sized(axis, [len(range(shape[axis])[start:stop])])(shape)


def joining(c, g, x, axis):
    y = g.op(OpType.Concat, Axis(axis=axis), x, unary(g, "COS", x))
    return y, lambda shape: sized(axis, [2 * shape[axis]])(shape)


def loop(c, g, x, axis):
    """Some turns of a body that works along an axis. A free axis, if there is one, gives their number."""

    def body(inner):
        shares = inner.op(OpType.Softmax, Axis(axis=axis), "y")
        return ["go", unary(inner, "SIN", binary(inner, "ADD", "y", shares))]

    name = f"body{len(c.steps)}"
    subgraph(g, name, {"step": "int32", "go": "int32", "y": "float32"}, body)
    free = [i for i in range(len(c.shapes[0])) if not c.size(i)]
    limit = size_of(g, x, free[0]) if free else g.const(2)
    return g.op(OpType.While, WhileParam(body_graph=name), limit, g.const(1), x), list


STEPS = [
    *(reduction, centring, softmax, norm, running_sum, scaling, broadcasting, gather, gather_best),
    *(scatter_best, linear, linear, counting, reshape, reshape, transposition, cutting, joining, loop),
]
