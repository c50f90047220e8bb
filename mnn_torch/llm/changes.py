"""What has changed in a model since it was loaded, written into its folder's records and weight file."""

import copy
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..format.errors import MNNError
from ..format.external import externalize
from ..format.schema import Convolution2D, Net, Op
from ..format.weights import encode_conv, reencode_conv
from ..graph.origins import Origin
from ..graph.program import Program
from ..model.provenance import op_at
from ..model.weights import gathered
from ..saving.encodings import store
from ..saving.storage import Storage
from .adapters import LowRank, unwrap
from .layers import Packed
from .matrices import PackedMatrix, layer_matrix
from .records import is_linear

_BLOCK = 64

Place = tuple[str, int]


@dataclass
class Changes:
    net: Net
    """The graph, which points into the weight file once that has the patches."""
    end: int
    """Of the weight file."""
    patches: list[tuple[int, list[Any]]] = field(default_factory=list)
    """An offset in the weight file, and the bytes to write there."""
    adapters: dict[Place, list[LowRank]] = field(default_factory=dict)
    changed: list[Op] = field(default_factory=list)
    """The ops as the file has them."""
    rounded: bool = False

    def put(self, place: Place, op: Op, in_place: bool) -> None:
        """Replace an op. Its weights go where the old ones were if they may and fit, or else at the end."""
        ops = next((graph.nodes for graph in self.net.subgraphs if graph.name == place[0]), self.net.oplists)
        self.changed.append(ops[place[1]])
        old: Any = getattr(ops[place[1]].main, "external", ())
        if len(old) > 1:
            bare, parts = externalize(Net(oplists=[op]), self.end)
            op, size = bare.oplists[0], sum(part.nbytes for part in parts)
            if in_place and _sizes(op.main.external) == _sizes(old):
                op.main.external = old
                self.patches.append((old[0], parts))
            elif parts:
                self.patches.append((self.end, parts))
                self.end += size
        ops[place[1]] = op


def find_changes(graph: Program, bare: Net, full: Net, size: int, merge: bool, storage: Storage) -> Changes:
    """``bare`` and ``full`` are the file's records without and with the weights of its ``size`` bytes."""
    changes = Changes(bare, size)
    for prefix, program in graph.named_modules():
        by_op: dict[Place, dict[str, Origin]] = defaultdict(dict)
        for name, origin in program.origins.items() if isinstance(program, Program) else ():
            by_op[origin.graph, origin.op][name] = origin
        for place, origins in by_op.items():
            first, origin = next(iter(origins.items()))
            path = first.rpartition(".")[0]
            try:
                layer, changes.adapters[place] = unwrap(program.get_submodule(path), merge)
                old = op_at(full, origin)
                new = _updated(old, layer, origins, storage)
            except MNNError as error:
                raise MNNError(f"layer '{f'{prefix}.{path or first}'.lstrip('.')}': {error}") from error
            if new.main is not old.main and new != old:
                is_layer = isinstance(old.main, Convolution2D) and not _same_weights(old.main, new.main)
                changes.rounded |= is_layer and storage not in (None, "float32")
                changes.put(place, new, not is_layer or storage == "original")
    changes.adapters = {place: terms for place, terms in changes.adapters.items() if terms}
    return changes


def changed_weights(layer: nn.Module, stored: PackedMatrix) -> Tensor | None:
    """The layer's weights, unless they are still those that ``stored`` encodes."""
    if isinstance(layer, Packed) and layer.matrix is not None:
        return None
    weight = _numbers(layer.weight).cpu()
    if weight.shape != (shape := (stored.rows, stored.encoding.columns)):
        raise MNNError(f"its weights are {list(weight.shape)}, but the file's are {list(shape)}")
    same = all(torch.equal(weight[rows], stored(rows, weight.dtype)) for rows in stored.chunks())
    return None if same else weight


def _updated(op: Op, layer: Any, origins: dict[str, Origin], storage: Storage) -> Op:
    attributes = {origin.field: name.rpartition(".")[2] for name, origin in origins.items()}
    if not all(isinstance(getattr(layer, name, None), Tensor) for name in attributes.values()):
        raise MNNError(f"a {type(layer).__name__} has taken its place, which the graph cannot express")
    p = op.main
    op = replace(op, main=copy.copy(p))
    if is_linear(op) and (stored := layer_matrix(p, p.common.output_count, p.common.input_count)):
        del attributes["weight"]
        attributes |= {} if layer.bias is None else {"bias": "bias"}
        if (weight := changed_weights(layer, stored)) is not None:
            op.main = _encoded(op.main, weight.float().numpy(), storage)
    for path, name in attributes.items():
        op = store(op, path, _numbers(getattr(layer, name)), None)
    return replace(op, main=p) if isinstance(p, Convolution2D) and _same_layer(op.main, p) else op


def _encoded(p: Convolution2D, weight: np.ndarray, storage: Storage) -> Convolution2D:
    if storage == "original":
        return reencode_conv(p, weight)
    return encode_conv(p, weight, storage or "float32", block=_BLOCK)


def _same_weights(a: Convolution2D, b: Convolution2D) -> bool:
    return a.quan_parameter is b.quan_parameter and a.weight is b.weight


def _same_layer(a: Convolution2D, b: Convolution2D) -> bool:
    return _same_weights(a, b) and a.bias is b.bias


def _numbers(tensor: Any) -> Tensor:
    if tensor.is_meta or not (tensor := gathered(tensor)).isfinite().all():
        raise MNNError("its weights hold NaN or infinity, or are on the meta device")
    return tensor


def _sizes(extent: tuple[int, ...]) -> list[int]:
    return np.trim_zeros(list(extent[1:]), "b")
