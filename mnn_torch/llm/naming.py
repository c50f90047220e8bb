"""Giving layers the paths that they had in ``transformers``, such as ``layers.0.self_attn.q_proj``."""

import keyword
import re

from torch import nn

from ..format.schema import Net
from ..graph.origins import Origin
from ..graph.program import Program
from .layers import PackedLinear

_DEEPEST = 8


def nest_layers(model: Program, net: Net) -> None:
    """Move the layers of a fresh import, nested ones too, and note where the packed weights came from."""
    graphs = {graph.name: graph.nodes for graph in net.subgraphs} | {"": net.oplists}
    for program in [module for module in model.modules() if isinstance(module, Program)]:
        moved: dict[str, str] = {}
        for node in program.graph.find_nodes(op="call_module"):
            old, graph = str(node.target), node.meta.get("graph") or ""
            if old not in moved:
                layer, op = program.get_submodule(old), graphs[graph][node.meta["op"]]
                moved[old] = _move(program, old, _path(op.name))
                if isinstance(layer, PackedLinear):
                    program.origins[f"{old}.weight"] = Origin(graph, node.meta["op"], "weight")
            node.target = moved[old]
        origins = {name.partition("."): origin for name, origin in program.origins.items()}
        program.origins = {moved.get(a, a) + dot + b: origin for (a, dot, b), origin in origins.items()}
        for node in program.graph.nodes:
            node.meta.clear()
        program.recompile()


def _path(name: str) -> list[str]:
    """The modules that the exporter named an op after. Its last part is the op's own."""
    name = re.sub(r"^/expert/\w+/(\w+?)(_linear)?$", r"/\1/Linear", name)
    name = re.sub(r"/(FusedAttention|FusedLinearAttention)$", "/attend/Op", name)
    name = re.sub(r"^/blocks\.", "/layers.", name).replace("/lm/", "/")
    return ["norm"] if name == "hidden_states" else re.split(r"[/.]", name.removeprefix("/"))[:-1]


def _move(program: Program, old: str, path: list[str]) -> str:
    """The layer's new path, or its old one if the new is taken or is not fit for generated code."""
    plain = all(re.fullmatch(r"[A-Za-z]\w*|\d+", part, re.ASCII) for part in path)
    if not 0 < len(path) <= _DEEPEST or not plain or any(map(keyword.iskeyword, path)):
        return old
    owner: nn.Module = program
    for depth, part in enumerate(path):
        if not hasattr(owner, part):
            layer = program.get_submodule(old)
            if depth < len(path) - 1:
                layer = nn.ModuleList() if path[depth + 1].isdigit() else nn.Module()
            owner.add_module(part, layer)
        elif depth == len(path) - 1 or type(getattr(owner, part)) not in (nn.Module, nn.ModuleList):
            return old
        owner = getattr(owner, part)
    delattr(program, old)
    return ".".join(path)
