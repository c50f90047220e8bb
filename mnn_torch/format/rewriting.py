"""Replacing ops of a net by others, in its subgraphs too."""

from collections.abc import Callable
from dataclasses import replace

from .builder import NetBuilder
from .schema import Net, Op

Rewrite = Callable[[NetBuilder, Op, tuple[str, int]], object]
"""Appends what stands for an op, given also its graph's name ("" for the main one) and its position."""


def rewrite_ops(net: Net, rewrite: Rewrite) -> Net:
    """A copy of ``net`` in which each op has given way to those that ``rewrite`` appends for it."""

    def rebuild(base: Net, name: str) -> Net:
        b = NetBuilder(replace(base, oplists=[]))
        for position, op in enumerate(base.oplists):
            rewrite(b, op, (name, position))
        return b.net()

    subgraphs = []
    for graph in net.subgraphs:
        new = rebuild(Net(oplists=graph.nodes, tensor_name=graph.tensors), graph.name)
        subgraphs.append(replace(graph, nodes=new.oplists, tensors=new.tensor_name))
    return replace(rebuild(net, ""), subgraphs=subgraphs)
