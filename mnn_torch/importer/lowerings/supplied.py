"""Ops that bring their own lowering, for callers that rewrite the records before importing them."""

from dataclasses import replace
from typing import Any

from ...format.schema import Extra, Op, OpType
from ..builder import Builder
from ..registry import lowers
from ..values import Value

_TYPE = "mnn_torch.Supplied"


class _Supplied(Extra):
    """No file can hold this table."""

    lower: Any = None


def with_lowering(op: Op, lower: Any) -> Op:
    """A stand-in for ``op`` that is imported by ``lower(builder, *inputs)``."""
    return replace(op, type=OpType.Extra, main=_Supplied(type=_TYPE, lower=lower))


@lowers(_TYPE)
def supplied(b: Builder, p: _Supplied, *inputs: Value) -> Value | list[Value]:
    return p.lower(b, *inputs)
