"""The engine for each kind of device."""

import time
from collections.abc import Callable, Sequence

from torch import Tensor

from ..engines import cuda_graphs, native
from ..engines.watcher import Watcher
from ..support import tracing

Flat = Callable[..., Sequence[Tensor]]
Say = Callable[[str], None]
Engine = Callable[[Flat, Sequence[Tensor], Say], Callable[..., Sequence[Tensor] | None]]
"""Makes a faster function for inputs of these shapes, or raises ``Untraceable``. That function returns None
for data that it leaves to the original."""

_RACES = 5


class NotOptimized(Exception):
    """The reason for running a model as it is."""


class NativeEngine:
    """For the CPU. What it builds shares weights and working memory."""

    def __init__(self) -> None:
        self.storage = native.Storage()

    def __call__(self, function: Flat, inputs: Sequence[Tensor], say: Say) -> native.Program:
        try:
            with tracing.freezing():
                program = native.build(function, inputs, self.storage)
        except native.Unsupported as error:
            raise NotOptimized(str(error)) from error
        if program.foreign:
            say(f"Leaving {len(program.foreign)} calls to torch: {', '.join(sorted(set(program.foreign)))}")
        # One win is enough, so that a busy moment cannot decide against the compiled code.
        if not any(_seconds(program, inputs) <= _seconds(function, inputs) for _ in range(_RACES)):
            raise NotOptimized("that is quicker than the compiled code")
        return program


class CudaEngine:
    def __call__(self, function: Flat, inputs: Sequence[Tensor], say: Say) -> Flat:
        with Watcher().watching(given := [x.clone() for x in inputs]):
            function(*given)
        say("Recording a CUDA graph")
        try:
            return cuda_graphs.record(function, inputs)
        except cuda_graphs.CaptureError as error:
            raise NotOptimized(str(error)) from error


ENGINES: dict[str, Callable[[], Engine]] = {"cpu": NativeEngine, "cuda": CudaEngine}


def _seconds(function: Callable[..., object], inputs: Sequence[Tensor]) -> float:
    began = time.perf_counter()
    function(*inputs)
    return time.perf_counter() - began
