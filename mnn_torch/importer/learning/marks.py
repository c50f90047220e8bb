"""Marks on ops, for what a module knew about its weights and the importer's rules would not find again.

They are an entry of the model's metadata, which MNN passes on unread. Few files need any.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal, get_args

import numpy as np

from ...format import MNNError, write
from ...format.buffer import Reader
from ...format.schema import Attribute, Extra, ExtraInfo, Net, Op

Mark = Literal["trains", "fixed", "shared", "apart", "unbiased", "inner"]
"""A weight that trains or is fixed, that is or is not one with its equals, a layer whose zero bias is only
there for MNN, and an input that was cut out of a larger model."""

Marks = Mapping[str, frozenset[Mark]]
"""By :func:`place`."""

_KEY = "mnn_torch"


def place(graph: str, op: Op) -> str:
    """What names an op while others come and go. It lapses if another tool numbers the tensors anew."""
    return f"{graph}:{next(iter(op.output_indexes), '')}:{op.name}"


def read_marks(net: Net) -> Marks:
    text = next((item.s for item in _metadata(net).attr if item.key == _KEY), "{}")
    try:
        marks = {key: frozenset(items) for key, items in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}
    return {key: items.intersection(get_args(Mark)) for key, items in marks.items()}


def with_marks(net: Net, added: Iterable[tuple[str, Mark]], removed: Iterable[tuple[str, Mark]] = ()) -> Net:
    """``net`` with marks added and removed. It is the same object if that changes nothing."""
    before = read_marks(net)
    marks = dict(before)
    for key, mark in removed:
        marks[key] = marks.get(key, frozenset()) - {mark}
    for key, mark in added:
        marks[key] = marks.get(key, frozenset()) | {mark}
    marks = {key: items for key, items in marks.items() if items}
    if marks == before:
        return net
    text = json.dumps({key: sorted(items) for key, items in marks.items()}, separators=(",", ":"))
    metadata = _metadata(net)
    entries = [*(item for item in metadata.attr if item.key != _KEY), Attribute(key=_KEY, s=text)]
    buffer = np.frombuffer(write(replace(metadata, attr=entries)), np.int8)  # type: ignore[arg-type]
    return replace(net, extra_info=replace(net.extra_info or ExtraInfo(), buffer=buffer))


def _metadata(net: Net) -> Extra:
    if net.extra_info is None or not len(net.extra_info.buffer):
        return Extra()
    try:
        reader = Reader(np.asarray(net.extra_info.buffer, np.int8).tobytes())
        return reader.table(Extra, reader.follow(0), 0)
    except MNNError:
        return Extra()
