"""Branches and loops as Python's own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...graph.annotations import Annotation
from ...ops.control import If, While
from .text import INDENT, WIDTH, Code, Imports, tidy

_ENDLESS = 2**31 - 1
_NUMBER = Annotation()


class Part(NamedTuple):
    """A subgraph that has become an attribute."""

    name: str
    used: list[bool]
    """Which of the subgraph's arguments it takes."""
    first: Any
    """Its first result, as a number or as :class:`Code` without text."""

    def call(self, imports: Imports, args: Sequence[Any]) -> str:
        given = [x for x, used in zip(args, self.used, strict=True) if used]
        return tidy(imports.call(Code(f"self.{self.name}"), given, {}))


def programs(layer: If | While) -> dict[str, Any]:
    """The subgraphs by their roles."""
    if isinstance(layer, If):
        found = {"then": layer.then_branch, "else": layer.else_branch}
    else:
        found = {"test": layer.test, "body": layer.body}
    return {role: program for role, program in found.items() if program is not None}


def reports_going_on(loop: While) -> bool:
    """Whether the first result of the body matters."""
    return loop.stops and loop.test is None


def assignment(targets: Sequence[str], value: str) -> str:
    return f"{', '.join(targets)} = {value}" if targets else value


def branch(
    imports: Imports, parts: dict[str, Part], args: Sequence[Any], targets: Sequence[str]
) -> list[str]:
    calls = [part.call(imports, args[1:]) for part in parts.values()]
    if len(calls) == 1:
        return [assignment(targets, calls[0])]
    test = tidy(f"{_first(args[0])} > 0")
    line = assignment(targets, f"{calls[0]} if {test} else {calls[1]}")
    if len(2 * INDENT + line) <= WIDTH:
        return [line]
    return [
        f"if {test}:",
        INDENT + assignment(targets, calls[0]),
        "else:",
        INDENT + assignment(targets, calls[1]),
    ]


def loop(
    imports: Imports,
    layer: While,
    parts: dict[str, Part],
    args: Sequence[Any],
    targets: Sequence[str],
    fresh: Callable[[str], str],
) -> list[str]:
    """``targets`` are new variables for the carried values, and then for the stacked results."""
    like, limit, go, initial, fixed = args
    carried, stacks = targets[: len(initial)], targets[len(initial) :]
    rows, body, values = [fresh("row") for _ in stacks], parts["body"], [*map(Code, carried), *fixed]
    lines = [f"{name} = {tidy(imports.literal(x))}" for name, x in zip(carried, initial, strict=True)]
    lines += [f"{name} = []" for name in stacks]

    results = ["go"] * reports_going_on(layer) + [*carried, *rows]
    inner = [assignment(results, body.call(imports, [Code("step"), *values]))]
    inner += [f"{stack}.append({row})" for stack, row in zip(stacks, rows, strict=True)]
    if reports_going_on(layer):
        inner += [f"if {tidy(_first(_named('go', body.first)))} <= 0:", INDENT + "break"]

    count = f"int({_first(limit)})" if isinstance(limit, Code) and limit.shape is not None else _first(limit)
    if "test" not in parts and (isinstance(go, Code) or go <= 0):
        count = f"{count} if {_first(go)} > 0 else 0"
    start = f"for {'step' if body.used[0] else '_'} in range({tidy(count)}):"
    if test := parts.get("test"):
        outcome = tidy(_first(_named(test.call(imports, values), test.first)))
        if not body.used[0] and not isinstance(limit, Code) and limit >= _ENDLESS:
            start = f"while {outcome} > 0:"
        else:
            inner[:0] = [f"if {outcome} <= 0:", INDENT + "break"]
    lines += [start, *(INDENT + line for line in inner)]

    for name, (rank, dtype) in zip(stacks, layer.scanned, strict=True):
        kind = {} if dtype.is_floating_point else {"dtype": dtype}
        empty = tidy(imports.call(Code(f"{like.text}.new_zeros"), [(0,) * (rank + 1)], kind))
        lines.append(f"{name} = torch.stack({name}) if {name} else {empty}")
    return lines


def _named(text: str, like: Any) -> Code:
    return Code(text, like.note) if isinstance(like, Code) else Code(text, _NUMBER)


def _first(x: Any) -> str:
    """A condition or a count as one number."""
    if not isinstance(x, Code):
        return repr(x)
    if x.note is None:
        return f"torch.as_tensor({x.text}).flatten()[0]"
    return f"({x.text}).flatten()[0]" if x.shape else f"({x.text})"
