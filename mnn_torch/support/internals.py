"""Every private torch API that the package uses, so that a torch release breaks this module alone.

Each has a test in ``tests/support/test_internals.py``. Imports that are slow happen on first use.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._higher_order_ops import scan, while_loop
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = ["scan", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten", "while_loop"]

F = TypeVar("F", bound=Callable[..., Any])

COMPILED_CALL = "_compiled_call_impl"
"""The attribute that ``module.compile()`` sets, and that its call then goes to."""
CALL_METHODS = ("__call__", "_call_impl")
"""What the call of a module goes through before ``forward``."""
CONVOLUTION_METHOD = "_conv_forward"
"""What the ``forward`` of a convolution calls."""

children_in = operator.itemgetter("_modules")
"""A module's children by name, from its ``vars``."""

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks_in = operator.itemgetter(*_HOOKS)
_global_hooks_in = operator.attrgetter(*(f"_global{name}" for name in _HOOKS))
_patches = contextlib.ExitStack()


def in_transform() -> bool:
    """Whether this call is inside ``vmap``, ``grad`` or another ``torch.func`` transform."""
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """Whether this call is inside a ``dual_level`` of forward-mode differentiation."""
    return torch.autograd.forward_ad._current_level >= 0


def in_dispatch_mode() -> bool:
    """Whether a ``TorchDispatchMode`` is active, as under ``make_fx`` and fake tensors."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_function_mode() -> bool:
    """Whether a ``TorchFunctionMode`` is active, other than the one that sets the default device."""
    return torch._C._len_torch_function_stack() > 0 and not all(
        type(mode) is DeviceContext for mode in torch.overrides._get_current_function_mode_stack()
    )


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    """A block that ``torch.jit.trace`` does not record, and in which another trace may be taken."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def untracked_views() -> AbstractContextManager[Any]:
    """A block in which autograd notes neither views nor changes in place."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def is_batched_gradient(x: Tensor) -> bool:
    """Whether ``x`` is one of the gradients of ``is_grads_batched``, which uses an older ``vmap``."""
    return torch._C._functorch.is_legacy_batchedtensor(x)


@contextlib.contextmanager
def outside_tracers() -> Iterator[None]:
    """A block whose tensors are real, and belong to no trace and no ``torch.func`` transform."""
    with torch._C._DisableFuncTorch(), torch.utils._python_dispatch._disable_current_modes():
        yield


def assume(condition: Any) -> None:
    """Tell a tracer that ``condition`` holds for a number that comes from data. It is checked at run time."""
    torch._check(condition)


def constant_result(function: F) -> F:
    """What ``torch.compiler.assume_constant_result`` does, without a second's import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def traces_scalars() -> bool:
    """Whether the graph being traced may read numbers out of tensors."""
    context = torch._guards.TracingContext.try_get()
    symbols = context and context.fake_mode and context.fake_mode.shape_env
    return bool(symbols and symbols.allow_scalar_outputs)


def forbid_donated_buffers() -> None:
    """Until the current compilation ends, keep backward passes from overwriting their inputs."""
    from torch._dynamo import callback_handler
    from torch._functorch import config

    if _restore not in callback_handler.end_callbacks:
        callback_handler.register_end_callback(_restore)
    _patches.enter_context(config.patch(donated_buffer=False))


def _restore(_: object) -> None:
    _patches.close()


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module inside what ``torch.compile`` returned, or None for any other."""
    return getattr(module, "_orig_mod", None)


def hooks(module: nn.Module, kind: str) -> Iterable[Callable[..., Any]]:
    """A module's hooks of one kind: "forward", "forward_pre", "backward" or "backward_pre"."""
    return operator.attrgetter(f"_{kind}_hooks")(module).values()


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The dictionaries that hold a module's forward hooks. A hook that is taken out of one does not run."""
    return module._forward_pre_hooks, module._forward_hooks


def any_hooks(attributes: Iterable[dict[str, Any]]) -> bool:
    """Whether there is a hook on every module, or on one of those whose ``vars`` these are."""
    return any(itertools.chain(_global_hooks_in(nn.modules.module), *map(_hooks_in, attributes)))


class DispatchMode(TorchDispatchMode):
    """A mode that sees each of ATen's ops. Unlike torch's, its first use does not import the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a call that an ATen op changes."""
    if not op._schema.is_mutable:
        return []
    given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
    return [given.get(x.name) for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]


def extension_path() -> str:
    """The file of torch's C extension, through which its OpenMP runtime can be found."""
    return str(torch._C.__file__)
