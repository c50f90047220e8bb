"""A net as the bytes of a model and of its side file, which are checked before they reach the disk."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..format import read
from ..format.external import externalize, inline, is_movable
from ..format.files import ModelFile
from ..format.graphs import check_graphs
from ..format.schema import Convolution2D, Net, Op, OpType
from ..format.weights import weight_count
from ..format.writer import write_view
from ..graph.traits import Trait, has
from ..importer.learning.marks import Mark, place, with_marks

_LARGEST_INLINE = 2**30


@dataclass(frozen=True)
class Packed:
    """What a save writes."""

    net: Net
    content: memoryview
    parts: Sequence[memoryview]
    """The side file, in order. Without any there is none."""

    @cached_property
    def _offsets(self) -> list[int]:
        return list(itertools.accumulate((part.nbytes for part in self.parts), initial=0))

    @property
    def side_size(self) -> int:
        return self._offsets[-1]

    @property
    def size(self) -> int:
        return len(self.content) + self.side_size

    def opened(self) -> ModelFile:
        """The file that a reader of these bytes gets. Its arrays are views of them."""
        net = read(self.content)
        check_graphs(net)
        external = inline(net, lambda _, offset, size: self._part_from(offset)[:size])  # type: ignore[arg-type,return-value]
        return ModelFile(net, "the file", self.size, external)

    def holds(self, other: BinaryIO, offset: int, size: int) -> bool:
        """Whether the side file has the same bytes as ``other`` in this place."""
        if offset < 0 or offset + size > self.side_size:
            return False
        other.seek(offset)
        while size > 0:
            part = self._part_from(offset)[:size]
            if other.read(len(part)) != part.tobytes():
                return False
            offset, size = offset + len(part), size - len(part)
        return True

    def _part_from(self, offset: int) -> memoryview:
        index = bisect.bisect_right(self._offsets, offset) - 1
        return self.parts[index][offset - self._offsets[index] :]


def side_path(path: Path) -> Path:
    return path.parent / f"{path.name}.weight"


def pack(net: Net, side_file: bool | None) -> Packed:
    """Serialise ``net`` in a form that MNN runs. Without ``side_file``, its size decides on one."""
    bare, parts = externalize(whole := _with_biases(net, external=True))
    size = sum(part.nbytes for part in parts)
    if size > 0 and (size > _LARGEST_INLINE if side_file is None else side_file):
        return Packed(whole, write_view(bare), parts)
    return Packed(whole := _with_biases(net, external=False), write_view(whole), ())


def _with_biases(net: Net, external: bool) -> Net:
    """MNN crashes on a convolution without a bias, unless it finds its encoded weights in a side file."""
    marks: list[tuple[str, Mark]] = []

    def biased(graph: str, op: Op) -> Op:
        p = op.main
        is_float = has(op.type, Trait.CONVOLVES) and op.type not in (
            OpType.ConvInt8,
            OpType.DepthwiseConvInt8,
        )
        if not (is_float and isinstance(p, Convolution2D) and p.common and len(op.input_indexes) == 1):
            return op
        if (
            len(p.bias)
            or p.symmetric_quan is not None
            or (external and is_movable(op))
            or not weight_count(p)
        ):
            return op
        marks.append((place(graph, op), "unbiased"))
        return replace(op, main=replace(p, bias=np.zeros(max(p.common.output_count, 0), np.float32)))

    ops = [biased("", op) for op in net.oplists]
    subgraphs = [
        replace(graph, nodes=[biased(graph.name, op) for op in graph.nodes]) for graph in net.subgraphs
    ]
    return with_marks(replace(net, oplists=ops, subgraphs=subgraphs), marks) if marks else net
