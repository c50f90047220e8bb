"""Resizing and mirrored padding, as gathers at places that are worked out beforehand."""

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..plan.builder import Plan, constant
from ..plan.views import Ints, View
from .indexing import from_tables
from .reductions import along
from .registry import lowers, require, require_float32


def _places(length: int) -> Tensor:
    require(length <= 2**24)
    return torch.arange(length, dtype=torch.float32, device="cpu").view(1, 1, -1)


def _nearest(op: Any, plan: Plan, y: Tensor, x: View, sizes: Ints, *scales: float | None) -> View:
    """Torch's own op says where each pixel comes from. Whole factors need no table."""
    scales = (*scales, *[None] * len(sizes))
    tables = {
        2 + i: op(_places(x.shape[2 + i]), [size], scales[i])[0, 0].int() for i, size in enumerate(sizes)
    }
    factors = {axis: len(table) // x.shape[axis] for axis, table in tables.items()}
    repeated = {
        axis: _places(x.shape[axis]).int().repeat_interleave(factor) for axis, factor in factors.items()
    }
    if not all(torch.equal(repeated[axis], tables[axis]) for axis in tables):
        return plan.map(from_tables(x, tables), y.shape, x.order)
    out = part = View.new(y.shape, x.dtype, x.order)
    for axis in reversed(tables):
        part, x = part.split(axis, x.shape[axis]), x.split(axis, x.shape[axis])
    plan.copy(x, part)
    return out


def _smooth(
    cubic: bool, plan: Plan, y: Tensor, x: View, sizes: Ints, corners: bool, *scales: float | None
) -> View:
    """One axis at a time from the innermost, so that the later and larger passes read whole runs."""
    require_float32(x)
    scales = (*scales, *[None] * len(sizes))
    for axis in reversed(order := x.order):
        if axis < 2 or (x.shape[axis] == y.shape[axis] and (not cubic or scales[axis - 2] in (None, 1))):
            continue
        length, shape = x.shape[axis], [*x.shape[:axis], y.shape[axis], *x.shape[axis + 1 :]]
        places = _sources(length, y.shape[axis], corners, scales[axis - 2])
        places = places if cubic else places.clamp(min=0)
        first = places.floor().clamp(max=length - 1)
        t = (places - first).clamp(0, 1)
        weights = (
            dict(zip(range(-1, 3), map(_cubic, (1 + t, t, 1 - t, 2 - t)), strict=True))
            if cubic
            else {0: 1 - t, 1: t}
        )
        taps = [
            (from_tables(x, {axis: (first + i).clamp(0, length - 1)}), along(constant(weight), axis, shape))
            for i, weight in weights.items()
        ]
        total = functools.reduce(
            lambda s, tap: tap[0].apply("fma", tap[1], s), taps[1:], operator.mul(*taps[0])
        )
        x = plan.map(total, shape, order)
    return x


def _sources(length: int, count: int, corners: bool, scale: float | None) -> Tensor:
    """Where the centres of the new pixels lie among the old, in float32 as torch has them."""
    places = _places(count).flatten()
    if corners:
        return places * ((length - 1) / (count - 1) if count > 1 else 0)
    step = places.new_tensor(1 / scale if scale else length / count)
    return ((places.double() + 0.5) * step.double() - 0.5).float()


def _cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return torch.where(distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a)


def _mirror(mode: str, plan: Plan, y: Tensor, x: View, amounts: Ints) -> View:
    pairs = {x.ndim - 1 - i // 2: amounts[i : i + 2] for i in range(0, len(amounts), 2)}
    tables = {
        axis: F.pad(_places(x.shape[axis]), list(pair), mode)[0, 0]
        for axis, pair in pairs.items()
        if any(pair)
    }
    return plan.map(from_tables(x, tables), y.shape, x.order) if tables else x


for _n, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name in "upsample_nearest", "_upsample_nearest_exact":
        lowers(f"{_name}{_n}d.default")(
            functools.partial(_nearest, getattr(torch.ops.aten, f"{_name}1d").default)
        )
    lowers(f"upsample_{_linear}{_n}d.default")(functools.partial(_smooth, False))
    lowers(f"reflection_pad{_n}d")(functools.partial(_mirror, "reflect"))
    lowers(f"replication_pad{_n}d")(functools.partial(_mirror, "replicate"))
lowers("upsample_bicubic2d.default")(functools.partial(_smooth, True))
