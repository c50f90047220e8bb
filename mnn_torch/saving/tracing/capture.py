"""Tracing a module down to the ops that have emitters."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind

from ...checking.exports import explained, quiet
from ...checking.signature import Flattened
from ...checking.trials import resized, runs
from ...format.errors import MNNError
from ...model.module import Model
from ...support.substitutes import substituting
from .conditions import Condition, assumptions, input_sizes, watching
from .emitters.recurrent import KERNELS
from .emitters.spectrum import KEPT
from .imports import copying
from .internals import all_decompositions, depends_on_data, replacing_kernels, violates_constraints
from .opaque import Call, recording
from .registry import EMITTERS, REWRITES, SUBSTITUTES, by_position
from .rows import drop_unread_rows
from .walk import users_line

torch_decompositions = functools.cache(all_decompositions)


class Capture(NamedTuple):
    program: ExportedProgram
    calls: list[Call]
    assumptions: dict[Condition, bool]


def capture(module: Flattened, copied: Mapping[str, Model]) -> Capture:
    """Export ``module`` for its own examples and free sizes. The ``copied`` models stay whole."""
    calls: list[Call] = []
    decisions: list[Condition] = []
    with (
        quiet(),
        _explained(),
        recording(calls),
        substituting(SUBSTITUTES),
        copying(copied),
    ):
        with replacing_kernels(KERNELS):
            program = _export(module, decisions)
        program = program.run_decompositions(_decompositions())
    drop_unread_rows(program.graph)
    for output in program.graph_signature.output_specs:
        if output.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION, OutputKind.TOKEN):
            name = str(output.target).removeprefix("module.")
            raise MNNError(f"it changes '{name}' as it runs, and a file keeps nothing between calls")
    return Capture(program, calls, assumptions(program, len(module.examples), decisions))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        with explained(MNNError, "torch.export cannot trace it"):
            yield
    except MNNError as error:
        cause: Any = error.__cause__
        frames = [(x.filename, x.lineno, x.line) for x in traceback.extract_tb(cause.__traceback__)]
        advice = " A branch or a loop that depends on data must use torch.cond or torch.while_loop."
        where = f"\n  at {line}" if (line := users_line(frames)) else ""
        raise MNNError(f"{error}{advice * depends_on_data(cause)}{where}") from cause


def _export(module: Flattened, decisions: list[Condition]) -> ExportedProgram:
    program = _export_at(module, inputs := _traceable(module), decisions)
    free = input_sizes(program, len(inputs))
    given = {(i, axis): n for i, x in enumerate(module.examples) for axis, n in enumerate(x.shape)}
    fixed = {
        (i, axis): n for (i, axis), n in given.items() if inputs[i].shape[axis] != n and (i, axis) not in free
    }
    # A size that turned out to be fixed has to be the example's, not the one that it was raised to.
    return _export_at(module, resized(inputs, fixed), decisions) if fixed else program


def _export_at(module: Flattened, inputs: tuple[Tensor, ...], decisions: list[Condition]) -> ExportedProgram:
    def export(free: list[dict[int, Any]]) -> ExportedProgram:
        decisions.clear()
        with watching(decisions):
            shapes = (tuple(free),) if any(free) else None
            return torch.export.export(module, tuple(map(Tensor.clone, inputs)), dynamic_shapes=shapes)

    try:
        return export(module.free)
    except RuntimeError as error:
        if not violates_constraints(error):
            raise
    # A named size must hold over its whole range, and the default range has no end.
    return export([dict.fromkeys(axes, Dim.DYNAMIC) for axes in module.free])


def _traceable(module: Flattened) -> tuple[Tensor, ...]:
    """The examples, with free sizes of 1 doubled: torch takes those for constants."""
    inputs = module.examples
    ones = {(i, axis): 2 for i, axes in enumerate(module.free) for axis in axes if inputs[i].shape[axis] == 1}
    for sizes in (ones, {key: size for key, size in ones.items() if key[1] == 0}):
        if sizes and runs(module, longer := resized(inputs, sizes)) is not None:
            return longer
    return inputs


def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = {
        op: function
        for op, function in torch_decompositions().items()
        if op not in EMITTERS and op not in KEPT
    }
    return table | {op: functools.partial(_rewrite, op) for op in REWRITES}


def _rewrite(op: Any, *args: Any, **kwargs: Any) -> Any:
    result = REWRITES[op](*by_position(op, args, kwargs))
    if result is Ellipsis:
        return torch_decompositions()[op](*args, **kwargs)
    return result
