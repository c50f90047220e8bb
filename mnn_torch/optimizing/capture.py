"""Handing an engine as much of a model as runs the same way for all data, and checking what comes back."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..checking.metrics import relative_error, rounds_activations
from ..checking.precision import full_precision
from ..engines.watcher import Untraceable, Watcher, tensors_in
from ..model.batches import samples_of
from ..model.inputs import prepare
from ..model.module import Model
from ..support.internals import tree_flatten, tree_leaves, tree_unflatten
from .engines import Engine, NotOptimized, Say
from .shapes import ByShape, Function

_TOLERANCE = 1e-3
_INT8_TOLERANCE = 0.2


def accelerate(model: nn.Module, inputs: Sequence[Any], engine: Engine, say: Say) -> Function:
    """``model`` for inputs of these shapes, through ``engine``. Torch's random state stays as it is."""
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]), full_precision():
        inputs = [x.detach().clone() if isinstance(x, Tensor) else x for x in inputs]
        expected = model(*[x.clone() if isinstance(x, Tensor) else x for x in inputs])
        say(f"Compiling for {', '.join(str(list(x.shape)) for x in tensors_in(inputs)) or 'no inputs'}")
        try:
            fast = _through(engine, model, inputs, expected, say)
        except Untraceable as reason:
            fast = _front_through(engine, model, inputs, str(reason), say)
        _check(fast(*inputs), expected, _INT8_TOLERANCE if rounds_activations(model) else _TOLERANCE)
    return fast


def _check(actual: Any, expected: Any, tolerance: float) -> None:
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        # Integers, such as the places of maxima, can jump at a near tie.
        if isinstance(wanted, Tensor) and wanted.is_floating_point():
            error = relative_error(got, wanted)
            if error > max(tolerance, 16 * torch.finfo(wanted.dtype).eps):
                raise NotOptimized(f"the compiled code's results on the example are off by {error:.1e}")


def _through(engine: Engine, function: Function, inputs: Sequence[Any], result: Any, say: Say) -> Function:
    """The engine's version of a function whose results may be nested, and mixed with plain values."""
    leaves, layout = tree_flatten(result)
    if others := [x for x in leaves if not (x is None or isinstance(x, Tensor | int | float | str))]:
        raise NotOptimized(f"it returns a {type(others[0]).__name__}, which may hide tensors")
    given, made = _Tensors(inputs), _Tensors(leaves)
    fast = engine(lambda *x: tensors_in(tree_leaves(function(*given.joined(x)))), tensors_in(inputs), say)
    single, flat = isinstance(result, Tensor), type(result) is tuple and all(map(torch.is_tensor, result))

    def run(*values: Any) -> Any:
        results = fast(*values) if given.are_all else fast(*tensors_in(values))
        if results is None:
            with torch.no_grad():
                return function(*values)
        return (
            results[0] if single else tuple(results) if flat else tree_unflatten(made.joined(results), layout)
        )

    return run


class _Tensors:
    """The places of the tensors in a list of values."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._places = [i for i, x in enumerate(values) if isinstance(x, Tensor)]
        self._others = [None if isinstance(x, Tensor) else x for x in values]
        self.are_all = len(self._places) == len(values)

    def joined(self, tensors: Sequence[Tensor]) -> list[Any]:
        values = self._others.copy()
        for place, x in zip(self._places, tensors, strict=True):
            values[place] = x
        return values


def _front_through(
    engine: Engine, model: nn.Module, inputs: Sequence[Any], reason: str, say: Say
) -> Function:
    """The engine gets what needs no value read back, such as all of a detector but its suppression.

    The steps that read go to torch. Layers after them are compiled in turn, for the shapes that they meet.
    """
    checked: Callable[[Sequence[Any]], Sequence[Any]] = list
    if isinstance(model, Model):
        specs, dtype = model.input_specs, model._anchor.dtype
        checked = lambda given: prepare(specs, given, dtype)  # noqa: E731
        if len(samples_of(model.batching, checked(inputs))) != 1:
            raise NotOptimized(reason)
    elif not isinstance(model, _Part):
        raise NotOptimized(reason)
    *nodes, output = model.graph.nodes
    front, readers = _until_data(model, checked(inputs))
    later = [node for node in nodes if node not in front and node not in readers]
    if not readers or not _has_weights(model, [*front, *later]):
        raise NotOptimized(reason)
    say(f"Leaving {len(readers)} of {len(nodes)} steps, which depend on data, to torch")
    live = [node for node in front if any(user not in front for user in node.users)]
    first: Function = _Part(model, [], list(front), live)
    with contextlib.suppress(NotOptimized) if _has_weights(model, later) else contextlib.nullcontext():
        first = _through(engine, first, checked(inputs), first(*checked(inputs)), say)
    if not _has_weights(model, later):
        rest = _Part(model, live, [node for node in nodes if node not in front], output.args[0])
        return torch.no_grad()(lambda *given: rest(*first(*checked(given))))
    middle = _Part(model, live, readers, [*live, *readers])
    last = _recurring(engine, model, [*live, *readers], later, output.args[0])
    return torch.no_grad()(lambda *given: last(middle(*first(*checked(given)))))


def _until_data(model: fx.GraphModule, inputs: Sequence[Any]) -> tuple[dict[fx.Node, Any], list[fx.Node]]:
    """The nodes that run the same way for all data, and those next to them that do not."""
    interpreter, readers, given = fx.Interpreter(model), [], iter(inputs)
    with Watcher().watching(tensors_in(inputs)):
        for node in model.graph.nodes:
            if node.op == "placeholder":
                interpreter.env[node] = next(given)
            elif node.op != "output" and all(x in interpreter.env for x in node.all_input_nodes):
                try:
                    interpreter.env[node] = interpreter.run_node(node)
                except Untraceable:
                    readers.append(node)
    return dict.fromkeys(interpreter.env), readers


def _recurring(
    engine: Engine, root: nn.Module, given: list[fx.Node], nodes: list[fx.Node], results: Any
) -> Function:
    """Some nodes as a function of a list of values, each of which may be nested."""
    tables: dict[Any, ByShape] = {}

    def run(values: list[Any]) -> Any:
        leaves, layout = tree_flatten(values)
        if layout not in tables:
            part = _Part(root, given, nodes, results, layout)
            tables[layout] = ByShape(part, lambda inputs: accelerate(part, inputs, engine, lambda _: None))
        return tables[layout](*leaves)

    return run


def _has_weights(root: nn.Module, nodes: Sequence[fx.Node]) -> bool:
    layers = [root.get_submodule(str(node.target)) for node in nodes if node.op == "call_module"]
    return any(next(layer.parameters(), None) is not None for layer in layers)


class _Part(fx.GraphModule):
    """Some nodes of a graph, as a function of the ``given`` ones or, with a ``layout``, of their leaves."""

    def __init__(
        self,
        root: nn.Module,
        given: Sequence[fx.Node],
        nodes: Sequence[fx.Node],
        results: Any,
        layout: Any = None,
    ) -> None:
        graph = fx.Graph()
        values = [graph.placeholder(f"x{i}") for i in range(layout.num_leaves if layout else len(given))]
        copies = dict(zip(given, tree_unflatten(values, layout) if layout else values, strict=True))
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(fx.map_arg(results, copies.__getitem__))
        super().__init__(root, graph)
