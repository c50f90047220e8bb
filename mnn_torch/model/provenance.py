"""The file that a model came from, kept so that the model can be saved when that file is gone."""

import copy
import functools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self

import numpy as np

from ..format import read, write
from ..format.schema import Blob, Convolution2D, DataFormat, DataType, Net, Op, Table
from ..graph.origins import Origin
from ..importer.batching import Batching
from ..importer.learning.rebuilt import chains_by_origin
from ..importer.learning.roles import is_untrained_vector
from ..importer.learning.uses import uses_by_graph

_WITHOUT_ARRAYS = frozenset({int, float, bool, str, tuple, type(None)})


class Options(NamedTuple):
    """What ``load`` was asked for, in the order of the importer's arguments."""

    outputs: Sequence[str] | None = None
    input_shapes: Mapping[str, Sequence[int]] | None = None
    random_weights: bool = False
    batching: Batching = "auto"


class Provenance:
    """A file's records, whose meaning never changes after loading, so copies of a model share them.

    Float32 weights that became parameters are left out: the parameters hold the same numbers.
    """

    size: int | None = None
    """Of the file, in bytes. A pickle of 0.1.0 has neither this nor ``fixed``."""
    fixed: frozenset[Origin] | None = None
    """The parameters that were imported as fixed tables."""

    def __init__(
        self, name: str, net: Net, external: bool, options: Options, path: Path | None = None, size: int = 0
    ) -> None:
        self.name, self.net, self.external, self.options = name, net, external, options
        self.path, self.size = path and str(path), size or None
        self.omitted: dict[Origin, tuple[int, int]] = {}
        """The length and the checksum of each array that was left out."""

    def omit(self, origins: Iterable[Origin]) -> None:
        """Drop the float32 weights at ``origins``, and let go of the buffer that the file was read from."""
        graphs = uses_by_graph(self.net)
        chains = chains_by_origin(graphs.values()).items()
        # A rebuilt weight is computed from the records again, and a checkpoint may lack a scalar or an
        # untrained vector.
        needed = {(at.graph, step.const) for at, found in chains for x in found for step in x.steps}
        for origin in origins:
            uses = graphs[origin.graph]
            holder, field = _float32_field(uses.ops[origin.op], origin.field)
            if (
                holder is None
                or (origin.graph, origin.op) in needed
                or not len(array := getattr(holder, field))
                or is_untrained_vector(uses, uses.ops[origin.op])
            ):
                continue
            # Only the file could tell its own infinities from those that training made.
            if origin.field or (len(array) > 1 and np.isfinite([array.min(), array.max()]).all()):
                self.omitted[origin] = _fingerprint(array)
                setattr(holder, field, np.empty(0, np.float32))
        _own_arrays(self.net)

    def take_back(self, arrays: Iterable[tuple[Origin, np.ndarray]]) -> None:
        """Undo :meth:`omit` for each of these flat arrays that is still the file's."""
        ops = ops_by_graph(self.net)
        for origin, array in arrays:
            if self.omitted.get(origin) == _fingerprint(array):
                setattr(*_float32_field(ops[origin.graph][origin.op], origin.field), array.copy())
                del self.omitted[origin]

    def restored(self, arrays: Mapping[Origin, np.ndarray]) -> Net:
        """A copy of the records, with these flat arrays in the place of omitted ones."""
        subgraphs = [replace(graph, nodes=list(map(copy.copy, graph.nodes))) for graph in self.net.subgraphs]
        net = replace(self.net, oplists=list(map(copy.copy, self.net.oplists)), subgraphs=subgraphs)
        by_graph = ops_by_graph(net)
        ops = {(origin.graph, origin.op): by_graph[origin.graph][origin.op] for origin in arrays}
        for op in ops.values():
            op.main = copy.deepcopy(op.main)
        for origin, array in arrays.items():
            setattr(*_float32_field(ops[origin.graph, origin.op], origin.field), array)
        return net

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        # The file format is the one form that never changes. A pickle travels, so it names no folder.
        return vars(self) | {"net": write(self.net), "name": PurePath(self.name).name, "path": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, net=read(state["net"]))
        if "released" in state:  # Its name in 0.1.0.
            self.omitted = vars(self).pop("released")
        if isinstance(self.options.batching, bool):  # Pickles of 0.1.0 say only whether to plan batches.
            self.options = self.options._replace(batching="auto" if self.options.batching else "graph")


def _own_arrays(record: Table) -> None:
    """Replace every array that is a view, here and in nested records, with a copy."""
    for field, value in vars(record).items():
        if type(value) in _WITHOUT_ARRAYS:
            continue
        if isinstance(value, Table):
            _own_arrays(value)
        elif isinstance(value, np.ndarray):
            if value.base is not None:
                setattr(record, field, value.copy())
        elif isinstance(value, list) and value and isinstance(value[0], Table):
            for item in value:
                _own_arrays(item)


def ops_by_graph(net: Net) -> dict[str, list[Op]]:
    """The ops that origins point into, by their subgraph's name. Of two with one name, the first counts."""
    return {graph.name: graph.nodes for graph in reversed(net.subgraphs)} | {"": net.oplists}


def op_at(net: Net, origin: Origin) -> Op:
    """The op that a parameter came from."""
    return (ops_by_graph(net)[origin.graph] if origin.graph else net.oplists)[origin.op]


def _fingerprint(array: np.ndarray) -> tuple[int, int]:
    return len(array), zlib.crc32(np.ascontiguousarray(array).data)


def field_at(op: Op, path: str) -> tuple[Any, str]:
    """The record and the name of the field at an origin's ``path``."""
    *parents, field = f"main.{path}".rstrip(".").split(".")
    return functools.reduce(getattr, parents, op), field


def _float32_field(op: Op, path: str) -> tuple[Any, str]:
    """The record and field that hold the numbers at ``path``. The record is None unless they are float32."""
    holder, field = field_at(op, path)
    if isinstance(item := getattr(holder, field), Blob):
        plain = item.data_type == DataType.DT_FLOAT and item.data_format != DataFormat.NC4HW4
        return (item if plain else None), "float32s"
    encoded = isinstance(holder, Convolution2D) and field == "weight" and holder.quan_parameter is not None
    plain = isinstance(item, np.ndarray) and item.dtype == np.float32 and not encoded
    return (holder if plain else None), field
