"""Recurrent cells of every kind: the plan of one step, in a native loop."""

from collections.abc import Callable, Sequence

from ..plan.builder import Plan
from ..plan.views import View
from .registry import require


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
