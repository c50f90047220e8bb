"""One row of the table: a small model, its inputs and the source of its expected values."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

import numpy as np
import torch

import mnn_torch
from mnn_torch.format import read
from mnn_torch.format.schema import DataFormat, OpType
from tests.support import oracle
from tests.support.graphs import Graph, narrow

UNTRACEABLE = {"onnx": "torch cannot trace a branch or a loop on the values of a tensor"}
"""The ``gaps`` of a row whose settings are data."""


@dataclass
class Operand:
    """An input of the op: a model input or, if ``stored``, a Const."""

    data: np.ndarray
    stored: bool = False
    layout: str | None = None
    """By default the row's layout for a model input, and NCHW for a Const."""


def _generator(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def floats(*shape, low=-1.0, high=1.0, seed=0):
    """Seeded uniform float32 values. Give two operands of one shape different seeds."""
    return _generator(shape, seed).uniform(low, high, shape).astype(np.float32)


def ints(*shape, low=-5, high=6, seed=0, dtype=np.int32):
    return _generator(shape, seed).integers(low, high, shape).astype(dtype)


def const(data, layout=None):
    return Operand(narrow(data), True, layout)


def given(data, layout=None):
    return Operand(narrow(data), False, layout)


@dataclass
class Case:
    op: OpType
    table: object
    """The op's parameter table, or a function ``(graph, *names)`` that adds ops and returns the outputs."""
    operands: Sequence
    """Arrays, which become model inputs, and ``const(...)`` or ``given(...)``."""
    layout: str = "NCHW"
    _: KW_ONLY
    label: str = ""
    outputs: int = 1
    tolerance: float = 1e-5
    """As a share of the largest expected magnitude. Zero asks for identical values."""
    reference: Callable | None = None
    """Where MNN is no oracle: the source framework, as a function of the operands' arrays."""
    resized: Sequence | None = None
    """Other arrays for the model's inputs, at a second shape that the same file must handle."""
    parity_only: bool = False
    """For a variation that runs no code of its own beyond another row's: it skips the slow generic tests."""
    data_dependent: bool = False
    """Forward reads values back from tensors, so it cannot run on ``meta`` or under ``vmap``."""
    straight_through: bool = False
    """Gradients pass straight through roundings, so finite differences do not check them."""
    no_gradient: bool = False
    """No output depends smoothly on an input (integers, steps, random draws): no gradient to check."""
    gaps: dict[str, str] = field(default_factory=dict)
    """Known gaps, each a strict xfail: the generic test's name without ``test_``, and the reason."""
    net_fields: dict = field(default_factory=dict)

    def __post_init__(self):
        self.operands = [x if isinstance(x, Operand) else given(x) for x in self.operands]

    def __str__(self):
        return "-".join(filter(None, (self.op.name, self.label, self.layout)))

    @cached_property
    def file(self):
        graph = Graph()
        names = [
            graph.const(x.data, x.layout or "NCHW")
            if x.stored
            else graph.input(f"x{i}", x.data.shape, x.layout or self.layout, x.data.dtype)
            for i, x in enumerate(self.operands)
        ]
        if callable(self.table):
            result = self.table(graph, *names)
        else:
            default = DataFormat.NHWC if self.layout == "NHWC" else DataFormat.NCHW
            result = graph.op(
                self.op, self.table, *names, outputs=self.outputs, default_dimention_format=default
            )
        return graph.file(*([result] if isinstance(result, str) else result), **self.net_fields)

    @cached_property
    def op_types(self):
        net = read(self.file)
        return {op.type for ops in (net.oplists, *(graph.nodes for graph in net.subgraphs)) for op in ops}

    @property
    def is_differentiable(self):
        return any(x.dtype.kind == "f" for x in self.arrays()) and not self.no_gradient

    def dynamic_shapes(self):
        """For ``torch.export``: the axes on which ``resized`` differs."""
        if not self.resized:
            return None
        pairs = zip(self.arrays(), self.arrays(resized=True), strict=True)
        free = torch.export.Dim.DYNAMIC
        return tuple({i: free for i in range(x.ndim) if x.shape[i] != y.shape[i]} for x, y in pairs)

    def model(self):
        return mnn_torch.load(self.file)

    def arrays(self, resized=False):
        return (
            [narrow(x) for x in self.resized] if resized else [x.data for x in self.operands if not x.stored]
        )

    def inputs(self, dtype=torch.float32, *, resized=False, requires_grad=False):
        tensors = [torch.tensor(x) for x in self.arrays(resized)]
        return tuple(
            x.to(dtype).requires_grad_(requires_grad) if x.is_floating_point() else x for x in tensors
        )

    def expected(self, resized=False):
        arrays = self.arrays(resized)
        if self.reference is None:
            names = [f"x{i}" for i, x in enumerate(self.operands) if not x.stored]
            return list(oracle.run(self.file, dict(zip(names, arrays, strict=True))).values())
        remaining = iter(arrays)
        result = self.reference(*(x.data if x.stored else next(remaining) for x in self.operands))
        return [narrow(x) for x in (result if isinstance(result, tuple | list) else [result])]


def variant(op, label, table, operands, layout="NCHW", **options):
    """A row that only checks parity."""
    return Case(op, table, operands, layout, label=label, parity_only=True, **options)
