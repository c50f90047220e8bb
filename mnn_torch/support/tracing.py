"""Questions an operator may ask to pick a faster path, without freezing a size that is being traced."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.autograd import forward_ad

from . import internals

_freezing = ContextVar("freezing", default=False)


def _symbolic(x: Any) -> bool:
    """Whether ``x`` may be a symbol. Under ``torch.compile`` symbols pass for plain numbers."""
    return isinstance(x, (SymInt, SymFloat, SymBool)) or (
        torch.compiler.is_compiling() and isinstance(x, (int, float, bool))
    )


def _symbols() -> Any:
    """Torch's reasoning about symbols, imported late because it brings in sympy, which is slow to load."""
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes


def specialised(number: float) -> float:
    """``number`` as a plain one. A trace then holds for that value alone."""
    return _symbols().guard_scalar(number) if _symbolic(number) else number


def is_static(size: Any) -> bool:
    """Whether ``size`` is a plain number. ``torch.jit.trace`` hands out sizes as tensors."""
    return _symbols().has_static_value(size) if _symbolic(size) else not isinstance(size, Tensor)


def known(condition: Any) -> bool:
    """Whether ``condition`` holds for every value of the symbolic sizes in it."""
    if _symbolic(condition):
        return _symbols().statically_known_true(condition)
    return not isinstance(condition, Tensor) and bool(condition)


def holds(condition: Any) -> bool:
    """Whether ``condition`` holds for this call; False when it depends on data that a trace does not have."""
    return _symbols().guard_or_false(condition) if _symbolic(condition) else bool(condition)


@internals.constant_result
def exporting() -> bool:
    """Whether ``torch.export`` is tracing. In torch 2.11 Dynamo would say so under ``torch.compile`` too."""
    return torch.compiler.is_exporting()


def exporting_onnx() -> bool:
    """Whether ``torch.onnx.export`` is running ``torch.export``."""
    return exporting() and torch.onnx.is_in_onnx_export()


@internals.constant_result
def keeps_loops() -> bool:
    """Whether the graph being traced may hold a loop of free length.

    ``torch.compile`` allows that with ``fullgraph=True``; otherwise Inductor cannot read the loop's counter.
    """
    return internals.traces_scalars()


@internals.constant_result
def protect_operands() -> None:
    """Call before tracing a loop or a branch. It holds until that graph is compiled.

    Inductor lets a backward pass overwrite "donated" inputs, which it knows by position, and applies the same
    positions to the inputs of a loop's body. Those may be weights.
    """
    if torch.is_grad_enabled() and not exporting():
        internals.forbid_donated_buffers()


def fusing() -> bool:
    """Whether this call is traced for a compiler, which fuses what it can and may call operators of ours."""
    return not exporting() if torch.compiler.is_compiling() else _freezing.get()


@contextlib.contextmanager
def freezing() -> Iterator[None]:
    """The block in which the native engine traces a call."""
    token = _freezing.set(True)
    try:
        yield
    finally:
        _freezing.reset(token)


def is_frozen() -> bool:
    """Whether this call is traced under :func:`freezing`, where no derivative will be asked for."""
    return not torch.compiler.is_compiling() and _freezing.get()


def channels_innermost(x: Tensor) -> bool:
    """Whether (N, C, ...) is stored channels last. Unlike ``is_contiguous``, this works under ``vmap``."""
    return x.ndim > 2 and known(x.stride(1) == 1) and not known(x.stride(-1) == 1)


def is_eager(x: Tensor) -> bool:
    """Whether ``x`` is an ordinary tensor, outside every tracer, ``torch.func`` transform and forward AD."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and not torch.jit.is_tracing()
        and not internals.in_dispatch_mode()
        and not internals.in_transform()
        and forward_ad.unpack_dual(x).tangent is None
    )
