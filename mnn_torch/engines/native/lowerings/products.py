"""Matrix products."""

from typing import Any

from torch import Tensor

from ..kernels.product import Product
from ..plan.builder import Plan
from ..plan.expressions import Expr, load, result
from ..plan.views import View
from .reductions import reduce
from .registry import lowers, require, require_float32


def product(plan: Plan, a: View, b: View, epilogue: Expr | None = None) -> View:
    """(..., M, K) times (..., K, N)."""
    require_float32(a, b)
    *batch, rows, depth = a.shape
    columns, outer = b.shape[-1], range(len(batch))
    if epilogue is None and not b.is_constant and columns == 1:
        column = b.axes([*outer, None, -2]).expand(a.shape)
        return reduce(plan, load(a) * load(column), [a.ndim - 1], "add")
    out = View.new([*batch, rows, columns])
    if not b.is_constant:
        b = plan.with_neighbours(b.axes([*(i if b.strides[i] else None for i in outer), -2, -1]), -1)
    b = b.axes([*outer, None, -2, -1]).expand([*batch, rows, depth, columns])
    plan.add(Product(out, epilogue or result(), a, b))
    return out


@lowers("mm.default", "bmm.default")
def matmul(plan: Plan, y: Tensor, a: View, b: View) -> View:
    if a.is_constant and b.strides[-2] == 1 and b.shape[-1] < a.shape[-2]:  # Only the right side is packed.
        return product(plan, b.move(-1, -2), a.move(-1, -2)).move(-1, -2)
    return product(plan, a, b)


@lowers("mv")
def times_vector(plan: Plan, y: Tensor, a: View, b: View) -> View:
    return plan.reshape(matmul(plan, y, a, b.axes([0, None])), y.shape)


@lowers("addmm.default", "baddbmm.default")
def affine(plan: Plan, y: Tensor, bias: View, a: View, b: View, beta: Any = 1, alpha: Any = 1) -> View:
    require(beta != 0)
    total, start = load(matmul(plan, y, a, b)), load(bias.expand(y.shape))
    return plan.map(
        (total if alpha == 1 else total * alpha) + (start if beta == 1 else start * beta), y.shape
    )
