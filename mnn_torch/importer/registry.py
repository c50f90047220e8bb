"""The table from a file's op types to the functions that lower them."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..format.errors import printable
from ..format.schema import Extra, Op, OpType, Plugin

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    """A function ``(builder, parameter table, *inputs)`` that returns the op's output or outputs."""

    function: Callable[..., Any]
    signature: inspect.Signature
    table: Any
    """The parameter tables it accepts, from its second annotation."""
    _counts: set[int] = field(default_factory=set, compare=False)
    """The numbers of inputs that are known to fit the signature."""

    def __call__(self, builder: Any, op: Op, inputs: list[Any]) -> Any:
        if not isinstance(op.main, self.table):
            found = "none" if op.main is None else type(op.main).__name__
            raise ValueError(f"wrong parameter table for this op type: found {found}")
        if len(inputs) not in self._counts:
            try:
                self.signature.bind(builder, op.main, *inputs)
            except TypeError:
                raise ValueError(f"this op type does not take {len(inputs)} inputs") from None
            self._counts.add(len(inputs))
        return self.function(builder, op.main, *inputs)


LOWERINGS: dict[OpType | str, Lowering] = {}


def lowers(*kinds: OpType | str) -> Callable[[F], F]:
    """Register a lowering for op types or, given a string, for ``Plugin`` and ``Extra`` ops of that type.

    Annotate its second argument with the parameter table that it needs, or with ``object`` to take any.
    """

    def register(function: F) -> F:
        signature = inspect.signature(function)
        table = typing.get_type_hints(function).get(list(signature.parameters)[1], object)
        for kind in kinds:
            if kind in LOWERINGS:
                raise ValueError(f"{getattr(kind, 'name', kind)} already has a lowering")
            LOWERINGS[kind] = Lowering(function, signature, object if table is Any else table)
        return function

    return register


def lowering_for(op: Op) -> Lowering | None:
    """None also for an op with a field that the schema lacks, since that may change what it computes."""
    return None if op.unknown_fields else LOWERINGS.get(op.main.type if _is_custom(op) else op.type)


def is_supported(op: Op) -> bool:
    return not op.unknown_fields if op.type == OpType.Input else lowering_for(op) is not None


def kind_name(op: Op) -> str:
    """The op's type as messages show it."""
    name = f"{op.type.name}({printable(op.main.type)})" if _is_custom(op) else op.type.name
    return f"{name} with a newer MNN's {op.unknown_fields[0]}" if op.unknown_fields else name


def _is_custom(op: Op) -> bool:
    return op.type in (OpType.Plugin, OpType.Extra) and isinstance(op.main, Plugin | Extra)
