"""The private parts of torch's tracing that saving needs. They are slow to import, so they stand apart."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._decomp import decomposition_table
from torch._dynamo.exc import UserError, UserErrorType
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import FloorDiv

__all__ = ["FloorDiv", "OpOverload", "OpOverloadPacket"]


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """A block that computes real tensors, which a trace then takes as constants."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def replacing_kernels(kernels: dict[str, Any]) -> Iterator[None]:
    """Replace functions such as ``torch.lstm`` where ``torch.nn`` looks them up."""
    with mock.patch.multiple(torch._VF, create=True, **kernels):
        yield


def all_decompositions() -> dict[Any, Callable[..., Any]]:
    """Those that lead to core ATen, and for the ops that they leave, any that torch has."""
    functional = {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, OpOverload) and op.namespace == "aten" and not schema(op).is_mutable
    }
    return functional | torch.export.default_decompositions().materialize()


def violates_constraints(error: Exception) -> bool:
    """Whether ``torch.export`` raised this because a free size cannot take its whole range."""
    return isinstance(error, ConstraintViolationError) or (
        isinstance(error, UserError) and error.error_type is UserErrorType.CONSTRAINT_VIOLATION
    )


def depends_on_data(error: BaseException | None) -> bool:
    """Whether this, or an error that led to it, says that Python asked for a value that a trace lacks."""
    if error is None:
        return False
    kinds = GuardOnDataDependentSymNode, DataDependentOutputException
    return isinstance(error, kinds) or depends_on_data(error.__cause__ or error.__context__)


def schema(op: OpOverload) -> Any:
    return op._schema


def shape_env(program: ExportedProgram) -> Any:
    """What the trace knows of its free sizes."""
    return program.graph.find_nodes(op="placeholder")[-1].meta["val"].fake_mode.shape_env


def traced_values(program: ExportedProgram) -> dict[Any, Any]:
    """The value that each symbol had in the examples."""
    shapes = shape_env(program)
    return shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val


def forgetting_new_sizes() -> contextlib.AbstractContextManager[Any]:
    """Inside a custom op's fake kernel, a block whose sizes that depend on data need not be returned."""
    return torch.library.get_ctx()._shape_env.ignore_fresh_unbacked_symbols()
