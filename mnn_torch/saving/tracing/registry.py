"""The tables of emitters, and of rewrites into ops that have one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .internals import OpOverload, OpOverloadPacket, schema

F = TypeVar("F", bound=Callable[..., Any])
Target = OpOverload | OpOverloadPacket | str

aten, prims = torch.ops.aten, torch.ops.prims

EMITTERS: dict[Any, Callable[..., Any]] = {}
REWRITES: dict[Any, Callable[..., Any]] = {}
SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {}


def emits(*targets: Target) -> Callable[[F], F]:
    """Register ``emitter(g, *arguments)``. It gets every argument of the op's schema, by position.

    Tensors come as values, and free sizes as expressions. A packet stands for all of its overloads,
    and a name for another library's op, which may not be imported yet.
    """
    return _registers(EMITTERS, [op for target in targets for op in _overloads(target)])


def emits_higher_order(name: str) -> Callable[[F], F]:
    """The same for an op with subgraphs. Each comes as a function of a builder and its arguments."""
    return _registers(EMITTERS, [getattr(torch.ops.higher_order, name)])


def rewrites(*targets: Target) -> Callable[[F], F]:
    """Register a torch function that is traced in the place of the op.

    It returns ``NotImplemented`` to leave the op to its emitter, or ``...`` for torch's own decomposition.
    """
    return _registers(REWRITES, [op for target in targets for op in _overloads(target)])


def substitutes(*functions: Callable[..., Any]) -> Callable[[F], F]:
    """Register what is traced in the place of one of our operators. With None, the operator goes on."""
    return _registers(SUBSTITUTES, list(functions))


def by_position(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    rest = schema(op).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _overloads(target: Target) -> list[Any]:
    if isinstance(target, OpOverload | str):
        return [target]
    overloads = [getattr(target, name) for name in target.overloads()]
    on_tensors = [op for op in overloads if "Tensor" in str(schema(op))]
    return [op for op in on_tensors if not schema(op).is_mutable]


def _registers(table: dict[Any, Any], keys: list[Any]) -> Callable[[F], F]:
    def register(function: F) -> F:
        if taken := [key for key in keys if key in table]:
            raise ValueError(f"{taken[0]} is already registered")
        table.update(dict.fromkeys(keys, function))
        return function

    return register
