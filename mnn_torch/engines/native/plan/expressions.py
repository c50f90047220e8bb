"""What a step computes for each element: a small graph of primitive operations on views."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..code.memory import Unsupported
from ..code.vectors import TYPES
from .views import View


def _operator(op: str, swapped: bool = False) -> Any:
    return lambda self, other: self.like(other).apply(op, self) if swapped else self.apply(op, other)


@dataclass(frozen=True, eq=False)
class Expr:
    """One operation. Besides those of ``kernels/primitives.py``, ``op`` may be:

    - "number": ``value``.
    - "load": the element of ``view``, which has the step's shape.
    - "gather": the same, moved on by each of ``args`` along an axis whose (size, stride) is in ``value``.
    - "result": what the step's own kernel has computed, such as a sum of products.
    """

    op: str
    dtype: torch.dtype
    args: tuple["Expr", ...] = ()
    view: View | None = None
    value: Any = None

    def __post_init__(self) -> None:
        if self.dtype not in TYPES:
            raise Unsupported(f"there are no vectors of {self.dtype}")

    @functools.cached_property
    def nodes(self) -> list["Expr"]:
        """The operations that it needs, each once and after its arguments, without itself."""
        found: dict[Expr, None] = {}

        def visit(node: Expr) -> None:
            for arg in node.args:
                if arg not in found:
                    visit(arg)
                    found[arg] = None

        visit(self)
        return list(found)

    @property
    def views(self) -> list[View]:
        return list(dict.fromkeys(node.view for node in (*self.nodes, self) if node.view))

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for expressions that compute the same."""
        places = {node: i for i, node in enumerate((*self.nodes, self))}
        return tuple((x.op, x.dtype, x.view, repr(x.value), *map(places.get, x.args)) for x in places)

    def rewrite(self, replace: Callable[["Expr"], "Expr | None"]) -> "Expr":
        """A copy in which each node, with its arguments rewritten, is what ``replace`` makes of it."""
        done: dict[Expr, Expr] = {}
        for node in (*self.nodes, self):
            args = tuple([done[arg] for arg in node.args])
            new = node if args == node.args else Expr(node.op, node.dtype, args, node.view, node.value)
            done[node] = replace(new) or new
        return done[self]

    def with_views(self, views: dict[View, View]) -> "Expr":
        return self.rewrite(
            lambda x: Expr(x.op, x.dtype, x.args, views[x.view], x.value) if x.view in views else None
        )

    def like(self, other: Any) -> "Expr":
        return other.to(self.dtype) if isinstance(other, Expr) else number(other, self.dtype)

    def apply(self, op: str, *others: Any) -> "Expr":
        return Expr(op, self.dtype, (self, *map(self.like, others)))

    def compare(self, relation: str, other: Any) -> "Expr":
        return Expr("compare", torch.bool, (self, self.like(other)), value=relation)

    def select(self, chosen: "Expr", other: Any) -> "Expr":
        return Expr("select", chosen.dtype, (self.to(torch.bool), chosen, chosen.like(other)))

    def clamp(self, low: Any = None, high: Any = None) -> "Expr":
        x = self if low is None else self.apply("maximum", low)
        return x if high is None else x.apply("minimum", high)

    def to(self, dtype: torch.dtype) -> "Expr":
        if self.op == "cast" and self.args[0].dtype == dtype == torch.bool:
            return self.args[0]
        return self if dtype == self.dtype else Expr("cast", dtype, (self,))

    def __neg__(self) -> "Expr":
        return self.apply("neg")

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")


def number(value: Any, dtype: torch.dtype = torch.float32) -> Expr:
    if isinstance(value, complex):
        raise Unsupported("there are no complex vectors")
    if dtype != torch.bool and not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        if not limits.min <= value <= limits.max:
            raise Unsupported(f"{value} is no {dtype}")
    return Expr("number", dtype, value=value)


def load(view: View) -> Expr:
    """The element of a view. A constant of one element is a number."""
    if view.is_constant and view.distinct == 1:
        return number(view.axes(()).tensor().item(), view.dtype)
    return Expr("load", view.dtype, view=view)


def result(dtype: torch.dtype = torch.float32) -> Expr:
    return Expr("result", dtype)
