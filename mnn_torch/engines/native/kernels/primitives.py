"""The vector code of an expression."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ..code import functions
from ..code.indices import Index
from ..code.memory import Kernel, Offsets
from ..code.vectors import Vector
from ..plan.expressions import Expr
from ..plan.views import View


def _intrinsic(name: str) -> Callable[..., Vector]:
    return lambda x, *others: x.intrinsic(name, *others)


def _sign(x: Vector) -> Vector:
    return x.compare("gt", 0).select(x.like(1), x.compare("lt", 0).select(x.like(-1), 0))


PRIMITIVES: dict[str, Callable[..., Vector]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    **{
        name: _intrinsic(name) for name in ("sqrt", "fabs", "copysign", "floor", "ceil", "trunc", "roundeven")
    },
    **{
        name: getattr(functions, name)
        for name in ("maximum", "minimum", "exp", "expm1", "log", "tanh", "erf")
    },
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "fma": Vector.fma,
    "select": Vector.select,
    "sign": _sign,
}


@dataclass
class Lanes:
    """Which elements of a step's views the lanes of a vector stand for."""

    k: Kernel
    count: int
    locate: Callable[[View], tuple[Index, Offsets]]
    loaded: dict[View, Vector] = field(default_factory=dict)
    """Vectors that the kernel has read in a better way."""

    def store(self, x: Vector, view: View) -> None:
        self.k.store(x, view.buffer, *self.locate(view))

    def evaluate(self, expr: Expr, result: Vector | None = None, lanes: int = 0) -> Vector:
        found: dict[Expr, Vector] = {}

        def value(node: Expr) -> Vector:
            if node not in found:
                found[node] = result if result and node.op == "result" else self._compute(node, value, lanes)
            return found[node]

        return value(expr)

    def _compute(self, node: Expr, value: Callable[[Expr], Vector], lanes: int) -> Vector:
        if node.op == "number":
            return Vector.full(self.k, node.value, node.dtype, lanes)
        if node.view:
            return self._read(node, node.view, value, lanes)
        args = [value(arg) for arg in node.args]
        if node.op == "cast":
            return args[0].to(node.dtype)
        if node.op == "compare":
            return args[0].compare(node.value, args[1])
        if node.op == "not_nan":
            self.k.doubt(args[0].compare("ne", args[0]), self.count)
            return args[0]
        if node.op in ("quotient", "remainder"):
            return self._divide(node.op, *args)
        bound = node.args[-1]
        if node.op in ("maximum", "minimum") and bound.op == "number" and not math.isnan(bound.value):
            return args[0].at_least(args[1]) if node.op == "maximum" else args[0].at_most(args[1])
        return PRIMITIVES[node.op](*args)

    def _read(self, node: Expr, view: View, value: Callable[[Expr], Vector], lanes: int) -> Vector:
        index, offsets = self.locate(view)
        offsets = offsets[:1] if lanes == 1 else offsets
        if node.op == "load":
            known = lanes != 1 and self.loaded.get(view)
            return known or self.k.load(view.buffer, index, offsets, lanes)
        # A coordinate that all lanes share is worked out once, and then their elements are neighbours.
        picks = [
            (self.evaluate(arg, lanes=1) if self._is_shared(arg) else value(arg), size, stride)
            for arg, (size, stride) in zip(node.args, node.value, strict=True)
        ]
        x = self.k.gather(view.buffer, index, offsets, picks)
        return x if lanes == 1 or x.lanes > 1 else x.shuffle([0] * self.k.target.lanes)

    def _is_shared(self, expr: Expr) -> bool:
        own = any(node.op == "result" for node in (*expr.nodes, expr))
        return not own and not any(any(self.locate(view)[1]) for view in expr.views)

    def _divide(self, op: str, a: Vector, b: Vector) -> Vector:
        """Whole numbers, rounding toward zero. The processor would trap on what is left to torch."""
        unsigned = a.dtype == torch.uint8
        bad = b.compare("eq", 0)
        if not unsigned:
            bad |= b.compare("eq", -1) & a.compare("eq", torch.iinfo(a.dtype).min)
        self.k.doubt(bad, self.count)
        instruction = ("u" if unsigned else "s") + ("div" if op == "quotient" else "rem")
        return a.operate(instruction, bad.select(b.like(1), b))
