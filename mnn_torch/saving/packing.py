"""A net as the bytes of a model and of its side file, which are checked before they reach the disk."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..format import read, write
from ..format.external import externalize, inline
from ..format.files import ModelFile
from ..format.graphs import check_graphs
from ..format.schema import Net

_LARGEST_INLINE = 2**30


class Packed(NamedTuple):
    """What a save writes."""

    net: Net
    content: bytes
    parts: Sequence[memoryview]
    """The side file, in order. Without any there is none."""

    @property
    def side_size(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def size(self) -> int:
        return len(self.content) + self.side_size

    def parts_by_offset(self) -> dict[int, memoryview]:
        offsets = itertools.accumulate((part.nbytes for part in self.parts), initial=0)
        return {offset: part for offset, part in zip(offsets, self.parts, strict=False) if part.nbytes}

    def opened(self) -> ModelFile:
        """The file that a reader of these bytes gets. Its arrays are views of them."""
        net, parts = read(self.content), self.parts_by_offset()
        check_graphs(net)
        external = inline(net, lambda _, offset, size: parts[offset][:size])  # type: ignore[arg-type,return-value]
        return ModelFile(net, "the file", self.size, external)


def pack(net: Net, side_file: bool | None) -> Packed:
    """Serialise ``net``. Without ``side_file``, its size decides on one."""
    lean, parts = externalize(net)
    size = sum(part.nbytes for part in parts)
    if size > 0 and (size > _LARGEST_INLINE if side_file is None else side_file):
        return Packed(net, write(lean), parts)
    return Packed(net, write(net), ())
