"""What every kind of step has."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields

from ..code.memory import Buffer, Kernel
from ..code.target import Target
from ..code.vectors import Vector
from ..plan.expressions import Expr
from ..plan.views import View
from .primitives import Lanes


@dataclass(eq=False)
class Step:
    """One piece of work. It writes the views in its field ``out``, and reads those in the others."""

    def fixed(self) -> set[Buffer]:
        """The buffers that it reads beyond what their views show, so that no other view can stand in."""
        parts = [x for _, item in self._parts() if isinstance(item, Expr) for x in (*item.nodes, item)]
        return {x.view.buffer for x in parts if x.op == "gather" and x.view}

    def reads(self) -> list[View]:
        return [view for name, item in self._parts() if name != "out" for view in _views(item)]

    def writes(self) -> list[View]:
        return [view for name, item in self._parts() if name == "out" for view in _views(item)]

    def replace(self, views: dict[View, View]) -> None:
        """Use other views in the place of these."""
        for name, item in self._parts():
            if isinstance(item, Expr):
                setattr(self, name, item.with_views(views))
            elif isinstance(item, list):
                setattr(self, name, [views.get(x, x) for x in item])
            else:
                setattr(self, name, views.get(item, item))

    def cycles(self, target: Target) -> float:
        """Roughly how long one core takes."""
        raise NotImplementedError

    def emit(self, k: Kernel) -> None:
        """Write the kernel."""
        raise NotImplementedError

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(view.buffer for view in (*self.reads(), *self.writes())))

    def _parts(self) -> Iterator[tuple[str, View | Expr | list[View]]]:
        for field in fields(self):
            item = getattr(self, field.name)
            if isinstance(item, View | Expr) or (
                isinstance(item, list) and item and isinstance(item[0], View)
            ):
                yield field.name, item


@dataclass(eq=False)
class Fusing(Step):
    """A step that writes ``epilogue`` of its own result to each element of ``out``.

    So the elementwise work that follows it, and a copy into a larger tensor, happen in its registers.
    It may write an element twice, and never reads what it writes.
    """

    out: View
    epilogue: Expr

    def accepts(self, out: View, operands: list[View], target: Target) -> bool:
        """Whether it is as quick with these views in its epilogue. Its vectors run along the last axis."""
        few = out.shape[-1] <= target.lanes // 4
        spread = out.strides[-1] == 1 or (target.masks and out.strides[-1] == 2)
        return few or (spread and all(x.strides[-1] in (0, 1, 2) for x in operands))

    def finish(self, lanes: Lanes, result: Vector | None = None) -> None:
        lanes.store(lanes.evaluate(self.epilogue, result), self.out)

    def epilogue_cycles(self, target: Target) -> float:
        return math.ceil(self.out.size / target.lanes) * (2 + cycles_of(self.epilogue, target))


_CYCLES = {"number": 0, "exp": 6, "expm1": 7, "tanh": 12, "erf": 14, "log": 14, "div": 4, "sqrt": 6}


def cycles_of(expr: Expr, target: Target) -> float:
    """Roughly what one vector of an expression costs."""
    by_lane = ("gather", "quotient", "remainder")
    return sum(target.lanes if x.op in by_lane else _CYCLES.get(x.op, 0.5) for x in (*expr.nodes, expr))


def _views(item: View | Expr | list[View]) -> list[View]:
    return item.views if isinstance(item, Expr) else item if isinstance(item, list) else [item]
