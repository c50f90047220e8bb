"""The list of steps that lowerings add to. No step changes an element that another has written."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ..code.memory import Buffer, Unsupported
from ..code.target import Target
from ..code.vectors import TYPES
from ..kernels.elementwise import Map
from ..kernels.foreign import Foreign
from ..kernels.repeat import Repeat
from ..kernels.step import Step
from . import bounds
from .expressions import Expr, load, number
from .fusion import fuse
from .schedule import Schedule
from .views import Ints, View

MOST_STEPS = 50_000


class Plan:
    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        self.steps: list[Step] = []
        self._made: dict[Hashable, View] = {}

    def add(self, step: Step) -> None:
        self.steps.append(step)

    def write(self, out: View, expr: Expr) -> View:
        """Fill a view of a new buffer, which later steps may go on filling."""
        if out.size:
            new, old = bounds.of_expression(expr := expr.to(out.dtype)), out.buffer.bounds
            out.buffer.bounds = new.union(old) if old else new
            self.add(Map(out, expr))
        return out

    def map(self, expr: Expr, shape: Ints, order: Ints | None = None) -> View:
        """An expression's values, by default laid out like its largest operand."""
        if order is None and expr.op == "load" and expr.view:
            return expr.view
        order = leading(expr.views).order if order is None and expr.views else order
        key = expr.key, tuple(shape), tuple(order or ())
        return self._once(key, lambda: self.write(View.new(shape, expr.dtype, order), expr))

    def copy(self, x: View, out: View) -> View:
        if x.dtype in TYPES and out.dtype in TYPES:
            return self.write(out, load(x.expand(out.shape)))
        out.buffer.bounds = bounds.Bounds()
        self.add(Foreign("copy", lambda x: [x], [x.expand(out.shape)], [out]))
        return out

    def laid_out(self, x: View, order: Ints | None = None) -> View:
        """A copy with its axes in this order in memory, by default row-major."""
        return self._once((x, tuple(order or ())), lambda: self.copy(x, View.new(x.shape, x.dtype, order)))

    def with_neighbours(self, x: View, axis: int) -> View:
        """``x``, or a copy in which elements along ``axis`` lie side by side."""
        if x.strides[axis] == 1 or x.shape[axis] == 1:
            return x
        return self.laid_out(x, ending_in(axis, x.ndim))

    def reshape(self, x: View, shape: Ints) -> View:
        """A view if there is one, and otherwise a copy that keeps neighbours together where it can."""
        if view := x.reshape(shape):
            return view
        if x.is_constant:
            return View.constant(x.tensor().reshape(shape))
        after = math.prod(x.shape[(x.innermost or 0) + 1 :])
        axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= after)
        for order in ending_in(axis, len(shape)), None:
            result = View.new(shape, x.dtype, order)
            if out := result.reshape(x.shape):
                break
        assert out
        self.copy(x, out)
        return result

    def pad(self, x: View, margins: Sequence[tuple[int, int]], value: Any, order: Ints | None = None) -> View:
        """With so many elements before and after each axis. Negative margins cut.

        Whatever computes ``x`` comes to write into the padded tensor, so kernels need no code for edges.
        """
        for axis, (before, after) in enumerate(margins):
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        margins = tuple((max(before, 0), max(after, 0)) for before, after in margins)
        if min(x.shape, default=1) <= 0:
            raise Unsupported("nothing is left to pad")
        if not any(map(any, margins)):
            return x

        def make() -> View:
            shape = [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]
            inner = padded = View.new(shape, x.dtype, order or x.order)
            for axis in order or x.order:
                (before, after), size = margins[axis], x.shape[axis]
                self.write(inner.narrow(axis, 0, before), number(value, x.dtype))
                self.write(inner.narrow(axis, before + size, after), number(value, x.dtype))
                inner = inner.narrow(axis, before, size)
            self.copy(x, inner)
            return padded

        return self._once((x, margins, repr(value), tuple(order or ())), make)

    def repeat(
        self,
        axes: int,
        body: Callable[..., Sequence[View]],
        operands: Sequence[View],
        out: Sequence[View],
        independent: bool,
    ) -> None:
        """Fill ``out`` item by item along the first axes. ``body`` takes a plan and the operands' items."""
        inner = Plan(self.target, 1 if independent else self.threads)
        items = [_item(view, axes) for view in (*operands, *out)]
        schedule = inner.finish(
            items[: len(operands)], body(inner, *items[: len(operands)]), items[len(operands) :]
        )
        if any(isinstance(step, Foreign) for step in schedule.steps):
            raise Unsupported("a repeated step needs torch")
        buffers = tuple(item.buffer for item in items)
        self.add(Repeat(out[0].shape[:axes], list(operands), list(out), buffers, schedule, independent))

    def finish(self, inputs: Sequence[View], results: Sequence[View], outputs: Sequence[View]) -> Schedule:
        """Copy the results to the outputs, fuse the steps, and put them in order and in memory."""
        for x, out in zip(results, outputs, strict=True):
            if out.size:
                self.copy(x, out)
        outside = {view.buffer for view in (*inputs, *outputs)}
        return Schedule(fuse(self.steps, outside, self.target), outside, self.target, self.threads)

    def _once(self, key: Hashable, make: Callable[[], View]) -> View:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def leading(views: Sequence[View]) -> View:
    """The operand whose layout a result should follow."""
    return max(views, key=lambda x: (not x.is_constant and x.distinct > 1, x.distinct))


def ending_in(axis: int, ndim: int) -> list[int]:
    return [*(i for i in range(ndim) if i != axis % ndim), axis % ndim]


def constant(values: Any, dtype: torch.dtype | None = None) -> View:
    return View.constant(torch.as_tensor(values, dtype=dtype, device="cpu"))


def _item(view: View, axes: int) -> View:
    shape, strides = view.shape[axes:], view.strides[axes:]
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return View(Buffer(extent, view.dtype), shape, strides)
