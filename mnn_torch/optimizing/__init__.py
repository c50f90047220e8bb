"""An inference-only copy of a model on the fastest path for its device."""

import copy
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ..checking.precision import full_precision
from ..engines import cuda_graphs
from ..model.inputs import prepare
from ..model.module import Model
from . import inductor, int8
from .capture import Engine, Flat, NotOptimized, Say, accelerate


def _cuda_graph(function: Flat, inputs: Sequence[Tensor], say: Say) -> Flat:
    say("Recording a CUDA graph")
    try:
        return cuda_graphs.record(function, inputs)
    except cuda_graphs.CaptureError as error:
        raise NotOptimized(str(error)) from error


_ENGINES: dict[str, Engine] = {"cpu": inductor.build, "cuda": _cuda_graph}


def optimize(
    model: nn.Module, example_inputs: Tensor | Sequence[Tensor] | None = None, *, progress: bool = True
) -> "OptimizedModel":
    """An inference-only copy of ``model``, compiled for the shapes of ``example_inputs``.

    On the CPU it is built by Inductor, which needs a C++ compiler, and on CUDA it is a CUDA graph. Inputs of
    other shapes run uncompiled until they are given to :meth:`OptimizedModel.prepare`. Where nothing can be
    compiled, a warning says why, and the copy runs as the model does.

    Args:
        model: What :func:`mnn_torch.load` returned, or any module of tensors that keeps no state between
            calls, such as preprocessing followed by a model. Later changes to it do not reach the copy.
        example_inputs: By default ``model.example_inputs()``.
        progress: Whether to name each step on standard error.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a module, such as one from mnn_torch.load, got {type(model).__name__}")
    if example_inputs is None:
        if not isinstance(model, Model):
            raise TypeError(f"a {type(model).__name__} needs example_inputs")
        example_inputs = model.example_inputs()
    inputs = [example_inputs] if isinstance(example_inputs, Tensor) else example_inputs
    return OptimizedModel(model).prepare(*inputs, progress=progress)


class OptimizedModel(nn.Module):
    """What :func:`optimize` returns. It is called like the model, and has no parameters and no gradients."""

    _model: Any

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        with torch.inference_mode(False):
            frozen = copy.deepcopy(model).requires_grad_(False).eval()
            int8.freeze(frozen)
        frozen.zero_grad()
        vars(self)["_model"] = frozen  # Not a child: its weights must stay those that were compiled in.
        if isinstance(model, Model):
            self.input_specs, self.output_specs = model.input_specs, model.output_specs
        self._compiled: dict[Any, Callable[..., Any]] = {}
        self.eval()

    def prepare(self, *inputs: Tensor, progress: bool = True) -> Self:
        """Compile for these inputs' shapes too."""
        began = time.perf_counter()

        def say(step: str) -> None:
            if progress:
                print(f"optimize [{time.perf_counter() - began:3.0f} s] {step}", file=sys.stderr, flush=True)

        with torch.inference_mode(False), torch.no_grad(), full_precision():
            given = [x.detach().clone(memory_format=_format(x)) for x in self._checked(inputs)]
            expected = self._model(*given)
            device = next(iter([*given, *self._model.buffers(), torch.empty(0)])).device.type
            try:
                if device not in _ENGINES:
                    raise NotOptimized(f"there is no engine for {device} tensors")
                fast = accelerate(self._model, given, expected, _ENGINES[device], say)
            except NotOptimized as reason:
                warnings.warn(f"the model runs uncompiled, because {reason}", RuntimeWarning, stacklevel=2)
                return self
        formats = list(map(_format, given))
        self._compiled[_signature(given)] = lambda *tensors: fast(*map(_stored_as, tensors, formats))
        say("Done")
        return self

    def is_prepared(self, *inputs: Tensor) -> bool:
        """Whether a call with these inputs, with the present thread count, would run compiled code."""
        return _signature(self._checked(inputs)) in self._compiled

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        with torch.no_grad():
            compiled = None if named else self._compiled.get(_signature(given := self._checked(inputs)))
            return self._model(*inputs, **named) if compiled is None else compiled(*given)

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Call an imported model with inputs by name, and return its outputs by name."""
        return Model.run(self, inputs)  # type: ignore[arg-type]

    def example_inputs(self) -> tuple[Tensor, ...]:
        return self._model.example_inputs()

    def _checked(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if isinstance(self._model, Model):
            return prepare(self.input_specs, inputs, self._model._anchor.dtype)
        if others := [type(x).__name__ for x in inputs if not isinstance(x, Tensor)]:
            raise TypeError(f"an optimised module takes tensors, got {others[0]}")
        return inputs

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for tensor in (*self._model.parameters(), *self._model.buffers()):
            before = tensor.new_empty(0)
            if ((after := fn(before)).device, after.dtype) != (before.device, before.dtype):
                raise RuntimeError("an optimised model keeps its device and dtype; move it before optimising")
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> NoReturn:
        raise TypeError("an optimised model cannot be pickled; store the model and optimise it after loading")


def _format(x: Tensor) -> torch.memory_format:
    last = x.ndim == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)
    return torch.channels_last if last else torch.contiguous_format


def _stored_as(x: Tensor, memory_format: torch.memory_format) -> Tensor:
    return x.contiguous(memory_format=memory_format)


def _signature(inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    """What compiled code takes for granted. Inductor sizes its per-thread buffers when it compiles."""
    autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    return torch.get_num_threads(), autocast, *[(x.shape, x.dtype, x.device) for x in inputs]
