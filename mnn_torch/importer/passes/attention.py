"""Finding attention that the converter left as matrix products and a softmax."""

from typing import Any

import torch
from torch import fx, nn

from ...graph.nodes import is_only_use, replace
from ...ops.attention import weigh_values
from ...ops.matrices import matmul


def fuse_attention(graph: fx.Graph, attributes: dict[str, Any]) -> None:
    """Make one call of each ``softmax(q @ k * scale + mask) @ v`` whose steps nothing else reads."""
    for product in graph.find_nodes(op="call_function", target=matmul):
        weights, values = product.args[:2]
        if (
            not _is_plain_product(product)
            or product.kwargs["transpose_b"]
            or not is_only_use(weights, torch.softmax)
        ):
            continue
        softmax: Any = weights
        rank, steps = softmax.meta["example"].ndim, [softmax]
        scores, mask, scale = softmax.args[0], None, 1.0
        if is_only_use(scores, torch.add):
            steps.append(scores)
            scores, mask = scores.args if _scaled(scores.args[0], attributes) else scores.args[::-1]
        if not (found := _scaled(scores, attributes)) or softmax.args[1] % rank != rank - 1:
            continue
        first, scale = found
        if first.meta["example"].shape != softmax.meta["example"].shape:
            continue
        with graph.inserting_before(product):
            arguments = (*first.args, values, mask, scale, first.kwargs["transpose_b"])
            fused = graph.create_node("call_function", weigh_values, arguments, name=product.name)
        fused.meta = product.meta
        replace(product, fused)
        for node in dict.fromkeys([*steps, scores, first]):
            graph.erase_node(node)


def _scaled(node: Any, attributes: dict[str, Any]) -> tuple[Any, float] | None:
    """The matrix product that ``node`` is a constant multiple of, and that multiple."""
    if is_only_use(node, matmul):
        return (node, 1.0) if _is_plain_product(node) else None
    orders = (
        [node.args]
        if is_only_use(node, torch.div)
        else [node.args, node.args[::-1]]
        if is_only_use(node, torch.mul)
        else []
    )
    for product, factor in orders:
        if (
            is_only_use(product, matmul)
            and _is_plain_product(product)
            and getattr(factor, "op", "") == "get_attr"
        ):
            constant = attributes[factor.target]
            if (
                constant.numel() == 1
                and not isinstance(constant, nn.Parameter)
                and 0 < constant.item() < 1e30
            ):
                return product, constant.item() ** (1 if node.target is torch.mul else -1)
    return None


def _is_plain_product(node: Any) -> bool:
    examples = [x.meta["example"] for x in node.args]
    matrices = all(x.ndim >= 2 and x.is_floating_point() for x in examples)
    return len(examples) == 2 and matrices and not node.kwargs["transpose_a"]
