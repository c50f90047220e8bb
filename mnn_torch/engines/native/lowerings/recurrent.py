"""Recurrent cells of every kind: the plan of one step, in a native loop."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ..plan.builder import Plan
from ..plan.expressions import load
from ..plan.views import View
from .registry import lowers, require


def lower_recurrence(
    plan: Plan, cell: Callable[..., list[View]], xs: View, state: Sequence[View]
) -> list[View]:
    """Each part of the state after each step. ``cell`` takes a plan, an item of ``xs`` and the state."""
    steps = xs.shape[0]
    histories = [View.new([steps + 1, *x.shape], x.dtype) for x in state]

    def body(inner: Plan, x: View, *before: View) -> list[View]:
        after = cell(inner, x, *before)
        require([(y.shape, y.dtype) for y in after] == [(y.shape, y.dtype) for y in before])
        return after

    for x, history in zip(state, histories, strict=True):
        plan.copy(x, history.select(0, 0))
        history.buffer.bounds = None
    before, after = ([history.narrow(0, start, steps) for history in histories] for start in (0, 1))
    plan.repeat(1, body, [plan.with_neighbours(xs, -1), *before], after, independent=False)
    return after


@lowers("mnn_torch::image_walk")
def walk(plan: Plan, y: Tensor, start: View, step: View, length: int) -> View:
    """ImageProcess's repeated addition is a recurrence whose state is the sum so far."""
    require(length > 1 and start.shape == step.shape)

    def add(inner: Plan, step: View, total: View) -> list[View]:
        return [inner.map(load(total) + load(step), total.shape)]

    first, steps = (plan.laid_out(x.select(-1, 0)) for x in (start, step))
    (sums,) = lower_recurrence(plan, add, steps.expand([length - 1, *steps.shape]), [first])
    every = View(sums.buffer, (length, *first.shape), sums.strides)
    return plan.laid_out(every.move(0, -1))
