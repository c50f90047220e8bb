"""ImageProcess's walk along each row: repeated float32 addition, for any number of rows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..code import functions
from ..code.calls import LARGEST_COUNT, Call, Known, kernel
from ..code.memory import Buffer, Kernel
from ..code.target import Target, host
from ..code.vectors import Variable
from ..plan.views import View
from .step import Step


def walk(start: Tensor, step: Tensor, length: int) -> tuple[Call, Tensor] | None:
    """Repeated addition, from two flat tensors to a row for each of their elements."""
    lanes = host().lanes
    if not lanes <= len(start) < LARGEST_COUNT or not start.dtype == step.dtype == torch.float32:
        return None
    assert start.shape == step.shape
    out = start.new_empty(len(start), -(-length // lanes) * lanes)
    arguments = [start.contiguous(), step.contiguous(), out, len(out), out.shape[1] // lanes]
    return Call(kernel(_walk), arguments), out[:, :length]  # type: ignore[arg-type]


@dataclass(eq=False)
class Walk(Step):
    """The same in a plan. Each view is all of its buffer, and the rows of ``out`` are whole vectors."""

    start: View
    step: View
    out: View

    def fixed(self) -> set[Buffer]:
        return set(self.buffers())

    def cycles(self, target: Target) -> float:
        return 4 * self.out.size / target.lanes

    def emit(self, k: Kernel) -> None:
        sizes = self.out.shape[0], self.out.shape[1] // k.target.lanes
        _walk(k, Known(iter([self.start, self.step, self.out, *sizes])))


def _walk(k: Any, known: Known | None = None) -> None:
    given, lanes = known or k, k.target.lanes
    starts, steps, out = given.buffer(), given.buffer(), given.buffer()
    count, squares = given.count(lanes), given.count()
    with k.share(k.tiles(count, lanes)) as tile:
        first = k.start(tile, count, lanes)
        total, step = Variable(k.load(starts, first)), k.load(steps, first)
        with k.loop(squares) as square:
            sums = [total.get()]
            for _ in range(lanes):
                sums.append(sums[-1] + step)
            total.set(sums.pop())
            for i, row in enumerate(functions.transpose(sums)):
                k.store(row, out, (k.product(first + i, squares) + square) * lanes)
