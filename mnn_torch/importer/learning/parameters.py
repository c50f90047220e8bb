"""Making the parameters of one import: which are fixed, and which are one parameter in several layers."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn

from ...format.schema import Convolution2D, Net, Op
from ...graph.origins import Origin
from ..values import Stored
from . import roles
from .uses import Uses, uses_by_graph

_BORROWING = ContextVar("borrowing", default=False)
_LARGE = 2**16
_ITEM = re.compile(r"(?<=\.)\d+(?=[/.])")


@contextlib.contextmanager
def borrowing() -> Iterator[None]:
    """Import models that are only looked at, in little memory.

    Their parameters are views of the file. A large encoded weight is left out: see :func:`is_left_out`.
    """
    token = _BORROWING.set(True)
    try:
        yield
    finally:
        _BORROWING.reset(token)


def is_left_out(weight: Tensor) -> bool:
    """Whether a parameter has only its shape, and ``conv_weight`` of its record has its numbers."""
    return weight.numel() >= _LARGE and not any(weight.stride())


class Parameters:
    """What the graphs of one import know about their weights."""

    def __init__(self, net: Net) -> None:
        self.uses = uses_by_graph(net)
        self._made: dict[tuple[Origin, tuple[int, ...]], nn.Parameter] = {}
        self._layers: dict[tuple[object, ...], tuple[str, dict[str, nn.Parameter]]] = {}

    def make(
        self, graph: str, position: int, weights: Mapping[str, Stored], layer: nn.Module | None = None
    ) -> dict[str, nn.Parameter]:
        """Parameters for these numbers of an op. A subgraph's are the same wherever it is used."""
        uses = self.uses[graph]
        op = uses.ops[position]
        if "unbiased" in uses.marks(op) and "bias" in weights and not weights["bias"].values.any():
            weights = {name: stored for name, stored in weights.items() if name != "bias"}
        keys = {name: (Origin(graph, position, x.field), x.values.shape) for name, x in weights.items()}
        if all(key in self._made for key in keys.values()):
            return {name: self._made[key] for name, key in keys.items()}
        with np.errstate(all="ignore"):
            fixed = roles.is_fixed(uses, op, {x.field: x.values for x in weights.values()})
        made = {name: nn.Parameter(_tensor(op, x, layer), not fixed) for name, x in weights.items()}
        if layer is not None and not fixed:
            made |= self._copied(uses, op, next(iter(weights.values())).values, made)
        self._made |= {keys[name]: weight for name, weight in made.items()}
        return made

    def _copied(
        self, uses: Uses, op: Op, values: np.ndarray, made: dict[str, nn.Parameter]
    ) -> dict[str, nn.Parameter]:
        """The parameters of an earlier layer that this one is a copy of."""
        marks, name = uses.marks(op), uses.name_of(op)
        sample = values.flat[:: max(1, values.size // 251)]
        # Layers that start from one number, as norms do, are equal by chance.
        if "apart" in marks or ("shared" not in marks and (sample == sample[:1]).all()):
            return {}
        key = op.type, values.shape, sample.tobytes()
        first_name, first = self._layers.setdefault(key, (name, made))
        if first is made or ("shared" not in marks and _are_clones(name, first_name)):
            return {}
        equal = {key: first[key] for key in made if key in first and torch.equal(first[key], made[key])}
        return equal if next(iter(made)) in equal else {}


def _are_clones(name: str, other: str) -> bool:
    """Whether torch's exporter named two layers after different items of a list, as in an untrained stack."""
    (stem, items), (other_stem, other_items) = (
        (_ITEM.sub("", text), _ITEM.findall(text)) for text in (name, other)
    )
    return name.startswith("/") and stem == other_stem and items != other_items


def _tensor(op: Op, stored: Stored, layer: nn.Module | None) -> Tensor:
    if not _BORROWING.get():  # A copy, or training would write into the file's buffer.
        return torch.from_numpy(np.array(stored.values, np.float32, order="C"))
    p, values = op.main, stored.values
    is_stock = type(layer) in (nn.Conv2d, nn.ConvTranspose2d, nn.Linear) and isinstance(p, Convolution2D)
    quan = p.quan_parameter if is_stock and p.symmetric_quan is None and stored.field == "weight" else None
    if quan is not None and len(quan.buffer) and not quan.scale_in and values.size >= _LARGE:
        return torch.zeros((), device="cpu").expand(values.shape)
    with warnings.catch_warnings(action="ignore"):  # That the view is read-only.
        return torch.from_numpy(np.require(values, np.float32, ["C", "A"]))
