"""How weights are stored: as the imported files in the module held them, or as the caller asks."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ...format.schema import Blob, Convolution2D, DataType, Net, Op, OpType
from ...format.weights import blob_array, conv_weight, encode_conv, make_blob, storage, weight_count
from ..report import SavedWeight
from ..storage import Storage

_HALF_MAX = float(np.finfo(np.float16).max)
_SMALLEST_HALVED = 1024  # Smaller constants are settings and tables more often than weights.


class Encodings:
    """The encoded weights of imported files, found again by the numbers that they decode to."""

    def __init__(self, nets: Iterable[Net]) -> None:
        self._records: dict[bytes, Convolution2D | Blob] = {}
        for op in (op for net in nets for op in all_ops(net)):
            p = op.main
            if isinstance(p, Blob) and p.data_type == DataType.DT_HALF:
                self._records[_digest(blob_array(p))] = p
            elif isinstance(p, Convolution2D) and _is_only_encoded(p):
                self._records[_digest(conv_weight(p))] = p

    def holds(self, weight: np.ndarray) -> bool:
        return bool(self._records) and _digest(weight) in self._records

    def restored(self, op: Op) -> Op:
        """``op`` with its weights as their file encoded them, if they are untouched."""
        p = op.main
        if not self._records:
            return op
        if isinstance(p, Convolution2D) and p.quan_parameter is None:
            old = self._records.get(_digest(p.weight))
            if isinstance(old, Convolution2D) and _outputs(old) == _outputs(p):
                return replace(op, main=replace(p, weight=old.weight, quan_parameter=old.quan_parameter))
        elif (
            isinstance(p, Blob)
            and len(p.float32s)
            and isinstance(self._records.get(_digest(p.float32s)), Blob)
        ):
            return replace(op, main=make_blob(p.float32s.astype(np.float16).reshape(p.dims)))
        return op


def all_ops(net: Net) -> Iterator[Op]:
    yield from net.oplists
    for graph in net.subgraphs:
        yield from graph.nodes


def stored_as(op: Op, wanted: Storage) -> tuple[Op, SavedWeight | None]:
    """``op`` with its float32 weights in the ``wanted`` storage, and the error if that rounds them."""
    p = op.main
    if wanted in (None, "original", "float32"):
        return op, None
    if isinstance(p, Convolution2D) and p.quan_parameter is None and len(before := p.weight):
        if wanted == "fp16" and np.abs(before).max() > _HALF_MAX:
            return op, None
        op = replace(op, main=encode_conv(p, before, wanted, search=True))
        after = conv_weight(op.main)
    elif wanted == "fp16" and op.type == OpType.Const and len(before := p.float32s) >= _SMALLEST_HALVED:
        if not np.abs(before).max() <= _HALF_MAX:
            return op, None
        op = replace(op, main=make_blob(before.astype(np.float16).reshape(p.dims)))
        after = blob_array(op.main).reshape(-1)
    else:
        return op, None
    error = float(np.abs(after - before).max() / (np.abs(before).max() or 1))
    return op, SavedWeight(op.name, storage(op), error) if error else None


def _is_only_encoded(p: Convolution2D) -> bool:
    """Whether a layer has encoded weights, and yet computes in floats."""
    quan = p.quan_parameter
    return quan is not None and not quan.has_scale_int and p.symmetric_quan is None and weight_count(p) > 0


def _outputs(p: Convolution2D) -> int:
    return p.common.output_count if p.common else 0


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha1(np.asarray(array, np.float32).tobytes(), usedforsecurity=False).digest()
