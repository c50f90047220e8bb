"""One custom op that carries any call through ``torch.export`` in one piece, to an emitter of its own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...support.internals import tree_flatten, tree_leaves, tree_unflatten
from ...support.substitutes import substituting
from .internals import forgetting_new_sizes
from .registry import F, substitutes


@dataclass
class Call:
    """A call whose tensors are the op's operands."""

    emitter: Callable[..., Any]
    function: Callable[..., Any]
    """Computes the call on real tensors, or at least its result's shapes on fake ones."""
    leaves: list[Any]
    """The arguments, flat, with the class ``Tensor`` for each operand."""
    structure: Any
    results: list[tuple[list[Any], torch.dtype]] | None = None

    def arguments(self, operands: Sequence[Any], convert: Callable[[Any], Any] = lambda x: x) -> Any:
        given = iter(operands)
        leaves = [next(given) if leaf is Tensor else convert(leaf) for leaf in self.leaves]
        return tree_unflatten(leaves, self.structure)

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        with substituting(None):
            return tree_leaves(self.function(*self.arguments(operands)))


_calls: ContextVar[list[Call]] = ContextVar("calls")


@contextlib.contextmanager
def recording(calls: list[Call]) -> Iterator[None]:
    """In the block, each :func:`whole` call is added to ``calls``, and its op has its position there."""
    token = _calls.set(calls)
    try:
        yield
    finally:
        _calls.reset(token)


def whole(emitter: Callable[..., Any], function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)`` as one op, which ``emitter(g, *args)`` writes. Several results come as a tuple.

    It is None for arguments with sizes that depend on data, since those are renamed from trace to trace.
    """
    leaves, structure = tree_flatten(args)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if free_unbacked_symbols([x for x in leaves if isinstance(x, Tensor | torch.SymInt | torch.SymFloat)]):
        return None
    calls = _calls.get()
    calls.append(Call(emitter, function, [Tensor if isinstance(x, Tensor) else x for x in leaves], structure))
    results = _whole(len(calls) - 1, tensors)
    return results[0] if len(results) == 1 else tuple(results)


def keeps(
    operator: Callable[..., Any],
    function: Callable[..., Any] | None = None,
    when: Callable[..., bool] = lambda *_: True,
) -> Callable[[F], F]:
    """Register the emitter of one of our operators, for the arguments that it passes to ``substituted``.

    ``function`` takes those, if the operator itself does not. Unless ``when`` holds, it is traced through.
    """

    def register(emitter: F) -> F:
        @substitutes(operator)
        def substitute(*args: Any) -> Any:
            return whole(emitter, function or operator, *args) if when(*args) else None

        return emitter

    return register


@torch.library.custom_op("mnn_torch::whole", mutates_args=())
def _whole(position: int, tensors: list[Tensor]) -> list[Tensor]:
    return [x.clone() for x in _calls.get()[position].run(tensors)]


@_whole.register_fake
def _(position: int, tensors: list[Tensor]) -> list[Tensor]:
    call, context = _calls.get()[position], torch.library.get_ctx()
    if call.results is None:
        with forgetting_new_sizes():
            results = call.run(tensors)
        call.results = [
            ([None if free_unbacked_symbols(size) else size for size in x.shape], x.dtype) for x in results
        ]
    return [
        tensors[0].new_empty([context.new_dynamic_size() if n is None else n for n in shape], dtype=dtype)
        for shape, dtype in call.results
    ]


WHOLE = torch.ops.mnn_torch.whole.default
