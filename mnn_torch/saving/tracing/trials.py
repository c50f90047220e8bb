"""The inputs that a traced file is checked on."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import sympy
from torch.export import ExportedProgram

from ...checking.signature import Flattened
from ...checking.trials import RESIZINGS, Inputs, expected_results, resized, varied
from ...format.errors import MNNError
from .conditions import Condition, input_sizes, is_met
from .internals import traced_values
from .values import Size

_OTHER_SIZES = 4


class Trial(NamedTuple):
    inputs: Inputs
    outputs: Inputs
    is_random: list[bool]
    sizes: dict[Size, int] | None
    """The values of the free sizes, unless they are the examples'."""


def trials(module: Flattened, program: ExportedProgram, conditions: Sequence[Condition]) -> list[Trial]:
    """The module's results on the examples, on other values, and at other sizes that meet the conditions."""
    others, free = varied(module.examples), input_sizes(program, len(module.examples))
    given = (expected_results(module, inputs) for inputs in (module.examples, others))
    found = [
        Trial(x, *results, None)
        for x, results in zip((module.examples, others), given, strict=True)
        if results
    ]
    if not found:
        raise MNNError("the module does not run twice on the same inputs")
    seen, most = {tuple(others[i].shape[axis] for i, axis in free)}, len(found) + _OTHER_SIZES
    for values in _other_sizes(program, free) if free else ():
        sizes = {key: int(size.subs(values)) for key, size in free.items()}
        if (
            len(found) < most
            and tuple(sizes.values()) not in seen
            and all(is_met(x, values) for x in conditions)
        ):
            seen.add(tuple(sizes.values()))
            if results := expected_results(module, inputs := resized(others, sizes)):
                found.append(Trial(inputs, *results, values))
    return found


def _other_sizes(program: ExportedProgram, free: dict[tuple[int, int], Size]) -> Iterator[dict[Size, int]]:
    axes = {symbol: axis for (_, axis), size in reversed(free.items()) for symbol in size.free_symbols}
    traced = {symbol: int(traced_values(program)[symbol]) for symbol in axes}

    def each(resize: Callable[[int, int], int]) -> dict[Size, int]:
        """The first axes grow by one at most, since they mostly count samples."""
        sizes = {symbol: resize(traced[symbol], axis % 2) for symbol, axis in axes.items()}
        return {
            x: min(n, traced[x] + 1) if axes[x] == 0 and len(set(axes.values())) > 1 else n
            for x, n in sizes.items()
        }

    # Tracing passes over sizes of 1. Halving and doubling keep whatever divides a size, or nearly.
    ones = [
        {x: 1 if (axis == 0) == first else traced[x] for x, axis in axes.items()} for first in (True, False)
    ]
    for values in (
        each(RESIZINGS[1]),
        *ones,
        each(RESIZINGS[0]),
        each(lambda n, _: 2 * n),
        *map(each, RESIZINGS[2:]),
    ):
        yield {
            symbol: _within(value, program.range_constraints.get(symbol)) for symbol, value in values.items()
        }


def _within(value: int, bounds: object) -> int:
    low, high = getattr(bounds, "lower", 1), getattr(bounds, "upper", sympy.oo)
    return int(min(max(value, low if low > 2 else 1), high))
