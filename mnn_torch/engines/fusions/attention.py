"""Attention that the converter left as matrix products and a softmax."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...graph.annotations import annotation
from ...graph.nodes import is_only_use, replace
from ...ops.attention import has_fused_kernel
from ...ops.matrices import matmul
from ...support.tracing import exporting, known


def weigh_values(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, transpose_key: bool
) -> Tensor:
    """``softmax(query @ key * scale + mask) @ value``, in one kernel where that loses nothing."""
    key = key if transpose_key else key.mT
    fits = mask is None or all(
        known(m == 1) or known(m == n)
        for m, n in zip(mask.shape[::-1], (key.shape[-2], *query.shape[-2::-1]), strict=False)
    )
    if fits and has_fused_kernel(query) and not exporting():
        mask = mask if mask is None else torch.atleast_2d(mask)
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = query @ key.mT if scale == 1 else query @ key.mT * scale
    return (scores if mask is None else scores + mask).softmax(-1) @ value


def fuse_attention(graph: fx.Graph) -> None:
    """Make one call of each ``softmax(q @ k * scale + mask) @ v`` whose steps nothing else reads."""
    for last in graph.find_nodes(op="call_function", target=matmul):
        softmax, values = last.args[:2]
        if (
            not (_is_plain_product(last) and is_only_use(softmax, torch.softmax))
            or last.kwargs["transpose_b"]
        ):
            continue
        _fuse(last, softmax, values)


def _fuse(last: fx.Node, softmax: Any, values: Any) -> None:
    steps, scores, mask = [softmax], softmax.args[0], None
    if is_only_use(scores, torch.add) and not scores.kwargs:
        steps.append(scores)
        scores, mask = scores.args if _unscaled(scores.args[0]) else scores.args[::-1]
    first, shape = _unscaled(scores), _shape(softmax)
    if first is None or _shape(first) != shape or softmax.args[1] not in (-1, len(shape) - 1):
        return
    if not isinstance(mask, fx.Node | None):
        return
    query, key = first.args
    with last.graph.inserting_before(last):
        if scores is not first:  # The scale stays a tensor, which may be trained or replaced.
            query = last.graph.call_function(
                scores.target, tuple(query if x is first else x for x in scores.args)
            )
        arguments = (query, key, values, mask, 1.0, first.kwargs["transpose_b"])
        fused = last.graph.call_function(weigh_values, arguments)
    fused.meta = last.meta
    replace(last, fused)
    for node in dict.fromkeys([*steps, scores, first]):
        last.graph.erase_node(node)


def _unscaled(node: Any) -> Any:
    """The matrix product that ``node`` is, or is a stored number's multiple of."""
    if is_only_use(node, matmul):
        return node if _is_plain_product(node) else None
    if is_only_use(node, torch.mul):
        orders = [node.args, node.args[::-1]]
    else:
        orders = [node.args] if is_only_use(node, torch.div) and not node.kwargs else []
    for product, factor in orders:
        is_number = (
            getattr(factor, "op", "") == "get_attr" and annotation(factor) and set(_shape(factor)) <= {1}
        )
        if is_number and is_only_use(product, matmul) and _is_plain_product(product):
            return product
    return None


def _is_plain_product(node: Any) -> bool:
    notes = [annotation(x) for x in node.args if isinstance(x, fx.Node)]
    matrices = all(x and x.dtype == torch.float32 and len(x.shape or ()) >= 2 for x in notes)
    return len(node.args) == len(notes) == 2 and matrices and not node.kwargs["transpose_a"]


def _shape(node: fx.Node) -> tuple[int, ...]:
    note = annotation(node)
    return (note and note.shape) or ()
