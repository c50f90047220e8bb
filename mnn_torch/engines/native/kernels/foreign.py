"""An op that torch runs, between two native stretches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..code.target import Target
from ..plan.views import View
from .step import Step


@dataclass(eq=False)
class Foreign(Step):
    name: str
    function: Callable[..., Sequence[Tensor]]
    operands: list[View]
    out: list[View]

    def cycles(self, target: Target) -> float:
        return math.inf

    def run(self, tensor: Callable[[View], Tensor]) -> bool:
        """Whether it gave results of the planned shapes. If it fails, the eager call will say why."""
        try:
            results = self.function(*map(tensor, self.operands))
        except (RuntimeError, IndexError, ValueError):
            return False
        if [x.shape for x in results] != [view.shape for view in self.out]:
            return False
        for view, x in zip(self.out, results, strict=True):
            if view.size:
                tensor(view).copy_(x)
        return True
