"""Rewrites that only a language model's graph gets."""

from typing import Any

import torch
from torch import Tensor, fx

from ..ops.elementwise import to_float


def merge_reshapes(graph: fx.Graph, attributes: dict[str, Any]) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.reshape):
        if (source := node.all_input_nodes[0]).target is torch.reshape:
            node.update_arg(0, source.args[0])


def keep_angles_exact(graph: fx.Graph, attributes: dict[str, Any]) -> None:
    """Compute the rotary angles in float32 whatever the model's type: bfloat16 cannot count past 256.

    Their frequencies are kept as integers' bits, which no cast of the model touches.
    """
    waves = [node for node in graph.nodes if node.target in (torch.cos, torch.sin)]
    for wave, sources in [(wave, _sources(wave)) for wave in waves]:
        casts = [node for node in sources if node.target is to_float]
        inputs = [node for node in sources if node.op == "placeholder"]
        if not casts or len(inputs) != 1 or inputs[0].meta["example"].is_floating_point():
            continue
        with graph.inserting_after(wave):
            narrowed = graph.call_function(to_float, (wave,), {"like": casts[0].kwargs["like"]})
        wave.replace_all_uses_with(narrowed, propagate_meta=True)
        narrowed.args = (wave,)
        for node in sources:
            node.meta["angle"] = True
    for node in [node for node in graph.nodes if node.meta.pop("angle", False)]:
        if node.target is to_float:
            node.target, node.kwargs = _as_float32, {}
            continue
        for stored in node.all_input_nodes:
            if stored.op == "get_attr" and (tensor := attributes[str(stored.target)]).dtype == torch.float32:
                name = f"_exact_{stored.target}"
                attributes[name] = tensor.detach().clone().view(torch.int32)
                with graph.inserting_before(node):
                    bits = graph.create_node("get_attr", name)
                    numbers = graph.call_function(_from_bits, (bits,))
                bits.meta, numbers.meta = dict(stored.meta), dict(stored.meta)
                node.replace_input_with(stored, numbers)


def _sources(node: fx.Node) -> list[fx.Node]:
    found, pending = dict[fx.Node, None](), [node]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += [] if node.target == "size" else node.all_input_nodes
    return list(found)


def _as_float32(x: Tensor) -> Tensor:
    return x.float()


def _from_bits(x: Tensor) -> Tensor:
    return x.view(torch.float32)
