"""The engine for the CPU: vector kernels, generated for each model's sizes and compiled in this process.

``tracer`` runs a function once and has ``lowerings`` turn its ops into the steps of a ``plan``. Each step
writes its own code (``kernels``) with the typed builder in ``code``. ``linker`` joins those, and ``runner``
calls them.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from .code.compiler import usable_threads
from .code.memory import Unsupported
from .code.target import Target, host
from .plan.builder import Plan
from .plan.schedule import Schedule
from .plan.views import View
from .runner import Program, Storage
from .tracer import Tracer

__all__ = ["Program", "Storage", "Unsupported", "build", "plan"]

Flat = Callable[..., Sequence[Tensor]]


def plan(
    function: Flat, inputs: Sequence[Tensor], target: Target, threads: int
) -> tuple[Schedule, list[View], list[View]]:
    """The schedule of a call, with its inputs and outputs. Both keep the order that torch has in memory."""
    steps, given = Plan(target, threads), [x.detach().clone() for x in inputs]
    tracer, views = Tracer(steps), list(map(_like, given))
    results = tracer.trace(function, given, views)
    outputs = list(map(_like, results))
    return steps.finish(views, list(map(tracer.view, results)), outputs), views, outputs


def build(
    function: Flat, inputs: Sequence[Tensor], storage: Storage | None = None, target: Target | None = None
) -> Program:
    """``function`` for inputs of these shapes and dtypes. It must not need gradients.

    Raises:
        Untraceable: Its calls depend on data, or it keeps state.
        Unsupported: It is past one of the engine's limits.
    """
    target, threads = target or host(), usable_threads()
    return Program(*plan(function, inputs, target, threads), target, threads, storage or Storage())


def _like(x: Tensor) -> View:
    own = View(View.new(()).buffer, tuple(x.shape), x.stride())
    return View.new(x.shape, x.dtype, own.order)
