"""The range of an expression's values. It shows where float arithmetic is really int8 arithmetic."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from .expressions import Expr
from .views import View


class Bounds(NamedTuple):
    """Every value that is not NaN lies from ``low`` to ``high``."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    nan: bool = True

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    def union(self, other: "Bounds") -> "Bounds":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Bounds(low, high, self.whole and other.whole, self.nan or other.nan)


_ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "roundeven": np.rint}
_MONOTONE: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}


def of_view(view: View) -> Bounds:
    if not view.is_constant:
        return view.buffer.bounds or Bounds()
    x = view.axes(i for i, stride in enumerate(view.strides) if stride).tensor().float()
    low, high = map(float, x.aminmax())
    return Bounds(low, high, bool((x == x.round()).all()), False) if low <= high else Bounds()


def of_expression(expr: Expr, result: Bounds = Bounds()) -> Bounds:  # noqa: B008
    found: dict[Expr, Bounds] = {}
    for node in (*expr.nodes, expr):
        found[node] = result if node.op == "result" else _of_node(node, [found[arg] for arg in node.args])
    return found[expr]


def _of_node(node: Expr, args: list[Bounds]) -> Bounds:
    op = node.op
    if not node.dtype.is_floating_point:
        limits = torch.iinfo(torch.uint8 if node.dtype == torch.bool else node.dtype)
        return Bounds(limits.min, limits.max, True, False)
    if node.dtype != torch.float32:
        return Bounds()
    if node.view:
        return Bounds() if op == "gather" and node.view.is_constant else of_view(node.view)
    if op == "number":
        value = _single(node.value)
        return Bounds() if math.isnan(value) else Bounds(value, value, value.is_integer(), False)
    if op == "select":
        return args[1].union(args[2])
    whole, nan = all(x.whole for x in args), any(x.nan for x in args)
    if op in ("maximum", "minimum"):
        pick = max if op == "maximum" else min
        return Bounds(pick(x.low for x in args), pick(x.high for x in args), whole, nan)
    if op in _ROUNDINGS:
        return Bounds(float(_ROUNDINGS[op](args[0].low)), float(_ROUNDINGS[op](args[0].high)), True, nan)
    if op == "sign":
        return Bounds(-1, 1, True, False)
    if op == "cast":
        return Bounds(_single(args[0].low), _single(args[0].high), whole, nan)
    if op in _MONOTONE and all(x.is_finite for x in args):
        ends = [_single(_MONOTONE[op](*corner)) for corner in itertools.product(*(x[:2] for x in args))]
        return Bounds(min(ends), max(ends), whole, nan)
    return Bounds()


def _single(value: float) -> float:
    """Rounding keeps order, so the ends of a range round as its values do."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))
