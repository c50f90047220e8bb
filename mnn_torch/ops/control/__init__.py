"""Branches and loops over modules: plain Python when eager, torch's own control flow when traced.

The modules take and return flat tuples of tensors, Python integers and tensor arrays.
See ``express/module/IfModule.cpp`` and ``express/module/WhileModule.cpp``.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...support import tracing
from ...support.internals import assume, scan, while_loop
from ...support.substitutes import substituted
from ..tensor_array import TensorArray

_MAX_UNROLLED = 256


class If(nn.Module):
    """Runs ``then_branch`` if the first element of ``condition`` is positive, else ``else_branch``.

    A branch that can never run is None.
    """

    def __init__(self, then_branch: nn.Module | None, else_branch: nn.Module | None) -> None:
        super().__init__()
        self.then_branch: Any = then_branch
        self.else_branch: Any = else_branch

    def forward(self, condition: Any, *inputs: Any) -> tuple[Any, ...]:
        condition = _first(condition)
        if torch.compiler.is_compiling() and not _is_decided(condition):
            tracing.protect_operands()
            return torch.cond(
                condition > 0,
                lambda: _fresh(self.then_branch(*inputs)),
                lambda: _fresh(self.else_branch(*inputs)),
            )
        return (self.then_branch if condition > 0 else self.else_branch)(*inputs)


class While(nn.Module):
    """Repeats ``body``, which maps (step, carried, fixed) to (go on, carried, scanned).

    Args:
        body: One step.
        test: Maps (carried, fixed) to whether to go on. It is asked before each step, in place of the body.
        scanned: The rank and dtype of each result of a step that is stacked along a new first axis.
        stops: Whether anything but the limit can end the loop once it has begun.
        reads_data: Whether that depends on the contents of a tensor.
    """

    def __init__(
        self,
        body: nn.Module,
        test: nn.Module | None,
        scanned: Sequence[tuple[int, torch.dtype]],
        stops: bool,
        reads_data: bool,
    ) -> None:
        super().__init__()
        self.test, self.body = test, body
        self.scanned, self.stops, self.reads_data = tuple(scanned), stops, reads_data

    def forward(self, like: Tensor, limit: Any, go: Any, carried: Any, fixed: Any) -> tuple[Any, ...]:
        limit, go = _first(limit), _first(go if self.test is None else self.test(*carried, *fixed)[0])
        if torch.compiler.is_compiling() and not self._unrolls(limit, go, (*carried, *fixed)):
            return self._trace(like, limit, go, carried, fixed)
        limit = limit.item() if isinstance(limit, Tensor) else limit
        rows: list[Any] = []
        while len(rows) < limit and go > 0:
            go, carried, row = self._step(len(rows), carried, fixed)
            rows.append(row)
        if rows:
            return *carried, *[torch.stack(column) for column in zip(*rows, strict=True)]
        kinds = [(rank, like.dtype if dtype.is_floating_point else dtype) for rank, dtype in self.scanned]
        return *carried, *[like.new_zeros([0] * (rank + 1), dtype=dtype) for rank, dtype in kinds]

    def _step(self, step: Any, carried: Any, fixed: Any) -> tuple[Any, Any, Any]:
        go, *results = self.body(step, *carried, *fixed)
        carried, row = results[: len(carried)], results[len(carried) :]
        return _first(go if self.test is None else self.test(*carried, *fixed)[0]), carried, row

    def _unrolls(self, limit: Any, go: Any, values: Sequence[Any]) -> bool:
        if any(isinstance(x, TensorArray) for x in values):
            return True
        if self.reads_data or isinstance(limit, Tensor) or not _is_decided(go):
            return False
        return self.stops or (tracing.is_static(limit) and limit <= _MAX_UNROLLED)

    def _trace(self, like: Tensor, limit: Any, go: Any, carried: Any, fixed: Any) -> tuple[Any, ...]:
        """The loop as one node of the traced graph. Integers travel as tensors there."""
        tracing.protect_operands()
        numbers = [not isinstance(x, Tensor) for x in carried]

        def pack(values: Sequence[Any]) -> tuple[Tensor, ...]:
            return _fresh(
                [x if isinstance(x, Tensor) else like.new_full((), x, dtype=torch.int64) for x in values]
            )

        def unpack(values: Sequence[Tensor]) -> list[Any]:
            return [x.item() if number else x for x, number in zip(values, numbers, strict=True)]

        def repeat(stacks: Sequence[Tensor]) -> tuple[Tensor, Any, Any]:
            def body(step: Tensor, go: Tensor, state: Any, stacks: Any) -> tuple[Any, ...]:
                index = step.item()
                assume(index >= 0)
                more, values, results = self._step(index, unpack(state), fixed)
                go, state, row = pack([more])[0] > 0, pack(values), pack(results)
                stacks = [x.index_put((step[None],), y[None]) for x, y in zip(stacks, row, strict=False)]
                return step + 1, go, state, tuple(stacks)

            start, end, running = pack([0, limit, go])
            first = start, running > 0, state, tie_gradients(stacks, sources)
            done, _, final, stacks = while_loop(lambda step, go, *_: (step < end) & go, body, first)
            # The backward pass of a loop that took no step still takes one, which must receive no gradient.
            return done, [torch.where(done > 0, y, x) for x, y in zip(state, final, strict=True)], stacks

        sources = [*self.parameters(), *[x for x in (*carried, *fixed) if isinstance(x, Tensor)]]
        state = tie_gradients(pack(carried), sources)
        if not self.scanned:
            return tuple(unpack(repeat(())[1]))
        count = limit
        if self.stops or not (_is_decided(limit) and _is_decided(go) and limit > 0 and go > 0):
            # Rows cannot be collected before their number is known, so the loop runs twice.
            count = repeat(())[0].item()
            assume(count >= 0)
        # A scan would stack the rows itself, but cannot read its step as a number when exported, or in 2.14.
        row = pack(self._step(0, carried, fixed)[2])
        # The spare row is for the step that the backward pass of an empty loop takes.
        _, final, stacks = repeat([x.new_zeros((count + 1, *x.shape)) for x in row])
        return *unpack(final), *[x.narrow(0, 0, count) for x in stacks]


def tie_gradients(state: Sequence[Tensor], sources: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """``state``, made to require gradients if a source does: torch's loops drop them otherwise."""
    learned = [x for x in sources if x.requires_grad]
    if not learned or not torch.is_grad_enabled():
        return tuple(state)
    zero = learned[0].reshape(-1)[:0].sum()
    return tuple([x + zero.to(x.dtype) if x.is_floating_point() else x for x in state])


def recur(
    step: Callable[..., Any], state: Sequence[Tensor], xs: Tensor, *weights: Tensor
) -> tuple[Any, Tensor]:
    """Run ``step(x, *state)`` along the first axis. Return the last state and the first part of each."""
    if whole := substituted(recur, step, state, xs):
        return whole
    length = xs.shape[0]
    if torch.compiler.is_compiling() and not (tracing.is_static(length) and length <= _MAX_UNROLLED):

        def body(state: Sequence[Tensor], x: Tensor) -> tuple[Any, Tensor]:
            state = step(x, *state)
            return _fresh(state), state[0].clone()

        tracing.protect_operands()
        return scan(body, tie_gradients(_fresh(state), (xs, *state, *weights)), xs)
    rows = []
    for x in xs.unbind():
        state = step(x, *state)
        rows.append(state[0])
    return state, torch.stack(rows) if rows else state[0].unsqueeze(0)[:0]


def _first(x: Any) -> Any:
    return x.reshape(-1)[0] if isinstance(x, Tensor) else x


def _is_decided(condition: Any) -> bool:
    return not isinstance(condition, Tensor) and (
        tracing.holds(condition > 0) or tracing.holds(condition <= 0)
    )


def _fresh(values: Sequence[Any]) -> tuple[Any, ...]:
    """Torch's control flow wants results that alias nothing and have predictable strides."""
    return tuple(
        [x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in values]
    )
