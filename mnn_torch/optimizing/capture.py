"""Handing an engine as much of a model as runs the same way for all data, and checking what comes back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..checking.metrics import relative_error, rounds_activations
from ..graph.samples import Outputs
from ..model.batches import samples_of
from ..model.module import Model
from ..support import tracing

Flat = Callable[..., Sequence[Tensor]]
Say = Callable[[str], None]
Engine = Callable[[Flat, Sequence[Tensor], Say], Flat]
"""Makes a faster function of one whose calls, at the shapes of these inputs, never depend on data."""

_TOLERANCE = 1e-3
_INT8_TOLERANCE = 0.2


class NotOptimized(Exception):
    """The reason for running a model as it is."""


def accelerate(
    model: nn.Module, inputs: Sequence[Tensor], expected: Any, engine: Engine, say: Say
) -> Callable[..., Any]:
    """``model`` for inputs of these shapes, through ``engine``."""
    say(f"Tracing at {', '.join(str(list(x.shape)) for x in inputs)}")
    if _ignores_data(model, inputs):
        fast = _through(engine, model, inputs, say)
    elif isinstance(model, Model) and len(samples_of(model.batching, inputs)) == 1:
        fast = _front_through(engine, model, inputs, say)
    else:
        raise NotOptimized("the calls that it makes depend on its data")
    say("Checking the result")
    tolerance = _INT8_TOLERANCE if rounds_activations(model) else _TOLERANCE
    for actual, wanted in zip(tree_leaves(fast(*inputs)), tree_leaves(expected), strict=True):
        # Integers, such as the places of maxima, can jump at a near tie.
        if isinstance(wanted, Tensor) and wanted.is_floating_point():
            error = relative_error(actual, wanted)
            if error > max(tolerance, 16 * torch.finfo(wanted.dtype).eps):
                raise NotOptimized(f"the compiled code's results on the example are off by {error:.1e}")
    return fast


def _ignores_data(function: Callable[..., Any], inputs: Sequence[Tensor]) -> bool:
    try:
        with tracing.for_inductor(), FakeTensorMode(allow_non_fake_inputs=True) as mode:
            function(*map(mode.from_tensor, inputs))
    except RuntimeError:  # It has just run on real tensors.
        return False
    return True


def _through(engine: Engine, function: Callable[..., Any], inputs: Sequence[Tensor], say: Say) -> Any:
    """The engine's version of a function whose results may be nested, and mixed with plain numbers."""
    leaves, layout = tree_flatten(function(*inputs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    fast = engine(lambda *x: [y for y in tree_leaves(function(*x)) if isinstance(y, Tensor)], inputs, say)

    if layout.is_leaf() and places:
        return lambda *given: fast(*given)[0]

    def run(*given: Tensor) -> Any:
        results = leaves.copy()
        for place, result in zip(places, fast(*given), strict=True):
            results[place] = result
        return tree_unflatten(results, layout)

    return run


def _front_through(
    engine: Engine, model: Model, inputs: Sequence[Tensor], say: Say
) -> Callable[..., Outputs]:
    """The nodes before the first that reads data go to the engine, such as a detector's all but its NMS."""
    nodes, walker = list(model.graph.nodes), fx.Interpreter(model, garbage_collect_values=False)
    _ignores_data(walker.run, inputs)
    front = [node for node in nodes if node in walker.env]
    if not any(node.op == "call_module" for node in front) or len(front) == len(nodes):
        raise NotOptimized("what it computes depends on its data from the start")
    live = [node for node in front if any(user not in walker.env for user in node.users)]
    say(f"Leaving the last {len(nodes) - len(front)} of {len(nodes)} steps, which depend on data, uncompiled")
    first = _through(engine, _part(model, front, live), inputs, say)
    rest = _part(model, nodes[len(front) : -1], nodes[-1].args[0], live)
    return lambda *given: rest(*first(*given))


def _part(
    model: Model, nodes: list[fx.Node], results: Any, given: Sequence[fx.Node] = ()
) -> Callable[..., Any]:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in given}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(results, copies.__getitem__))
    return fx.GraphModule(model, graph).forward
