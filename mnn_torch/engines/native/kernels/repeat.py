"""A plan within a plan, run once for each item of some tensors: a recurrent cell, or a block of attention."""

import math
from dataclasses import dataclass

from ..code.memory import Buffer
from ..code.target import Target
from ..plan.schedule import Schedule
from ..plan.views import View
from .step import Step


@dataclass(eq=False)
class Repeat(Step):
    """The first axes of ``operands`` and ``out`` count the items, which the body knows as ``items``.

    Threads share ``independent`` items, whose intermediate results then stay in one core's cache. Other items
    go in order, and may read what earlier ones wrote.
    """

    counts: tuple[int, ...]
    operands: list[View]
    out: list[View]
    items: tuple[Buffer, ...]
    body: Schedule
    independent: bool

    def __post_init__(self) -> None:
        self.arena = Buffer(self.body.size // 4, private=self.independent)

    def buffers(self) -> list[Buffer]:
        return [*super().buffers(), self.arena]

    def fixed(self) -> set[Buffer]:
        return set(self.buffers())

    def cycles(self, target: Target) -> float:
        shared = self.independent or len(self.body.alone) < len(self.body.steps)
        return math.prod(self.counts) * sum(step.cycles(target) for step in self.body.steps) * shared
