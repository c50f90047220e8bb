"""Running a graph node by node, for the ways of running it that its generated code cannot give."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from ..graph.program import Program
from .mixing import CachedAttention, CachedMixer

Values = dict[fx.Node, Any]


def target_of(program: Program, node: fx.Node) -> Callable[..., Any]:
    """What to call with the node's arguments."""
    if node.op == "call_function":
        return node.target  # type: ignore[return-value]
    if node.op == "call_module":
        return program.get_submodule(str(node.target))
    if node.op == "call_method":
        return getattr(Tensor, str(node.target))
    if node.op == "get_attr":
        owner, _, name = str(node.target).rpartition(".")
        return partial(_same, getattr(program.get_submodule(owner), name))
    return _same


def _same(x: Any) -> Any:
    return x


def last_uses(nodes: Sequence[fx.Node]) -> list[list[fx.Node]]:
    """For each node, the values that no later one reads."""
    seen: set[fx.Node] = set()
    dead = []
    for node in reversed(nodes):
        dead.append([source for source in node.all_input_nodes if source not in seen])
        seen.update(dead[-1])
    return dead[::-1]


def checkpointed(program: Program, inputs: Sequence[Any]) -> Any:
    """Run the graph in pieces, from one layer's attention to the next, and keep only what crosses them."""
    values: Values = dict(zip(program.graph.find_nodes(op="placeholder"), inputs, strict=True))
    nodes = [node for node in program.graph.nodes if node not in values]
    steps = list(zip(nodes, (target_of(program, node) for node in nodes), last_uses(nodes), strict=True))
    cuts = [i for i, (_, target, _) in enumerate(steps) if isinstance(target, CachedAttention | CachedMixer)]
    for start, end in zip([0, *cuts], [*cuts, len(steps)], strict=True):
        # Each piece is run again in the backward pass, so it holds no tensor itself.
        def piece(*given: Any, steps: Any = steps[start:end], live: Any = tuple(values)) -> Values:
            own = dict(zip(live, given, strict=True))
            for node, target, dead in steps:
                args, kwargs = fx.map_arg((node.args, node.kwargs), own.__getitem__)
                own[node] = target(*args, **kwargs)
                for source in dead:
                    del own[source]
            return own

        values = checkpoint(piece, *values.values(), use_reentrant=False)
    return values[nodes[-1]]
