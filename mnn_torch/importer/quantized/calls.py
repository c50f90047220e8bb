"""What a rule for int8 is given."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from ...format.schema import Op
from ...ops.quantized.rounding import Grid
from ..builder import Builder
from ..registry import Lowering
from ..values import Value

G = TypeVar("G", Grid, Grid | None)


@dataclass(frozen=True)
class Call(Generic[G]):
    """The builder's current op, with the grids of its first input and output."""

    b: Builder
    lowering: Lowering
    op: Op
    inputs: list[Value]
    source: G
    target: G

    def run(self, *inputs: Value) -> list[Value]:
        """The op's ordinary lowering, on these inputs."""
        result = self.lowering(self.b, self.op, list(inputs))
        return [result] if isinstance(result, Value) else list(result)
