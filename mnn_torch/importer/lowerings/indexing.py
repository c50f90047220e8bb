"""Gathering and scattering."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...format.schema import Axis, BinaryOp, BinaryOpOperation, OpType
from ...ops import indexing as ops
from ...ops.reduction import positive_axis
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..values import Scalar, Value

_COMBINE: dict[int, ops.Combine] = {
    BinaryOpOperation.ADD: "sum",
    BinaryOpOperation.SUB: "subtract",
    BinaryOpOperation.MUL: "prod",
    BinaryOpOperation.MAXIMUM: "amax",
    BinaryOpOperation.MINIMUM: "amin",
}


@lowers(OpType.Gather, OpType.GatherV2)
def gather(b: Builder, p: object, x: Value, indices: Value, given: Value | None = None) -> Value:
    axis = p.axis if isinstance(p, Axis) else first_int(b, given, 0)
    _check_indices(indices)
    rank = None if x.guard or indices.guard else x.rank + indices.rank - 1
    if indices.is_static and indices.rank == 0:
        return b.move(ops.gather_one, x, b.ints(indices)[0], axis, probe=_probe_gather, rank=rank)
    options = {}
    if indices.const is not None and indices.const.numel() and indices.const.min() >= 0:
        options["reach"] = int(indices.const.max()) + 1
    elif axis == 0 and indices.exact and x.const is not None and x.rank == 2 and x.const.isfinite().all():
        x = b.as_weight(x)  # An embedding table.
    return b.move(ops.gather, x, indices, axis, indices=[indices], probe=_probe_gather, rank=rank, **options)


def _probe_gather(x: Tensor, indices: Tensor | int, axis: int, reach: int | None = None) -> Tensor:
    axis = positive_axis(axis, x.ndim)
    return probe.meta([*x.shape[:axis], *getattr(indices, "shape", ()), *x.shape[axis + 1 :]], x.dtype)


@lowers(OpType.GatherND)
def gather_nd(b: Builder, p: object, x: Value, indices: Value) -> Value:
    _check_indices(indices)
    batch_axes = p.axis if isinstance(p, Axis) else 0
    if batch_axes < 0:
        raise ValueError(f"the number of batch axes cannot be {batch_axes}")
    return b.move(ops.gather_nd, x, indices, batch_axes, indices=[indices], probe=_probe_gather_nd)


def _probe_gather_nd(x: Tensor, indices: Tensor, batch_axes: int) -> Tensor:
    end = batch_axes + indices.shape[-1]
    if end > x.ndim:
        raise ValueError(f"cannot index {end} axes of a tensor of rank {x.ndim}")
    return probe.meta([*indices.shape[:-1], *x.shape[end:]], x.dtype)


@lowers(OpType.GatherElements)
def gather_elements(b: Builder, p: object, x: Value, indices: Value, axis: Value | None = None) -> Value:
    _check_indices(indices)
    args = x, indices, first_int(b, axis, 0)
    return b.move(ops.gather_elements, *args, indices=[indices], probe=_probe_gather_elements)


def _probe_gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return probe.meta(indices.shape, x.dtype)


@lowers(OpType.ScatterNd)
def scatter_nd(
    b: Builder, p: object, indices: Value, updates: Value, shape: Value, base: Value | None = None
) -> Value:
    _check_indices(indices)
    combine = _combine(p)
    args = updates, indices, b.ints(shape), base, combine
    if combine == "replace":
        return b.move(ops.scatter_nd, *args, indices=[indices], probe=_probe_scatter_nd)
    return b.call(ops.scatter_nd, *args, probe=_probe_scatter_nd)


def _probe_scatter_nd(updates: Tensor, indices: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    return probe.meta(shape, updates.dtype)


@lowers(OpType.ScatterElements)
def scatter_elements(
    b: Builder, p: object, x: Value, indices: Value, updates: Value, axis: Value | None = None
) -> Value:
    _check_indices(indices)
    combine = _combine(p)
    args = x, indices, updates, first_int(b, axis, 0), combine
    if combine == "replace":
        return b.move(ops.scatter_elements, *args, indices=[indices], probe=probe.unchanged)
    return b.call(ops.scatter_elements, *args, probe=probe.unchanged)


def first_int(b: Builder, x: Value | None, default: int) -> Scalar:
    """The number in an optional operand."""
    return b.ints(x)[0] if x else default


def _check_indices(indices: Value) -> None:
    if indices.dtype.is_floating_point:
        raise ValueError(f"expected integer indices, got {indices.dtype}")


def _combine(p: object) -> ops.Combine:
    if not isinstance(p, BinaryOp) or p.op_type < 0:
        return "replace"
    if p.op_type not in _COMBINE:
        raise ValueError(f"updates cannot be combined by {p.op_type.name}")
    return _COMBINE[p.op_type]
