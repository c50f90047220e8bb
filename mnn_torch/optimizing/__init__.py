"""An inference-only copy of a model on the fastest path for its device."""

import copy
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ..inputs import prepare
from ..model import Model
from ..ops.samples import Outputs
from . import cuda_graphs, inductor, int8
from .capture import Engine, NotOptimized, accelerate

_ENGINES: dict[str, Engine] = {"cpu": inductor.build, "cuda": cuda_graphs.build}


def optimize(
    model: Model, example_inputs: Tensor | Sequence[Tensor] | None = None, *, progress: bool = True
) -> "OptimizedModel":
    """An inference-only copy of ``model``, compiled for the shapes of ``example_inputs``.

    On the CPU it is built by Inductor, which needs a C++ compiler, and on CUDA it is a CUDA graph. Inputs of
    other shapes run uncompiled until they are given to :meth:`OptimizedModel.prepare`. Where nothing can be
    compiled, a warning says why, and the copy runs as the model does.

    Args:
        model: What :func:`mnn_torch.load` returned. Later changes to it do not reach the copy.
        example_inputs: By default ``model.example_inputs()``.
        progress: Whether to name each step on standard error.
    """
    if not isinstance(model, Model):
        raise TypeError(f"expected a model from mnn_torch.load, got {type(model).__name__}")
    inputs = model.example_inputs() if example_inputs is None else example_inputs
    return OptimizedModel(model).prepare(
        *([inputs] if isinstance(inputs, Tensor) else inputs), progress=progress
    )


class OptimizedModel(nn.Module):
    """What :func:`optimize` returns. It is called like the model, and has no parameters and no gradients."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.input_specs, self.output_specs = model.input_specs, model.output_specs
        with torch.inference_mode(False):
            frozen = copy.deepcopy(model).requires_grad_(False).eval()
            int8.freeze(frozen)
        frozen.zero_grad()
        self._model: Model
        vars(self)["_model"] = frozen  # Not a child: its weights must stay those that were compiled in.
        self._compiled: dict[Any, Callable[..., Outputs]] = {}
        self.eval()

    def prepare(self, *inputs: Tensor, progress: bool = True) -> Self:
        """Compile for these inputs' shapes too."""
        model, began = self._model, time.perf_counter()
        device = model._anchor.device.type

        def say(step: str) -> None:
            if progress:
                print(f"optimize [{time.perf_counter() - began:3.0f} s] {step}", file=sys.stderr, flush=True)

        with torch.inference_mode(False), torch.no_grad():
            given = [x.clone(memory_format=torch.contiguous_format) for x in self._checked(inputs)]
            expected = model(*given)
            try:
                if device not in _ENGINES:
                    raise NotOptimized(f"there is no engine for {device} tensors")
                self._compiled[_signature(given)] = accelerate(model, given, expected, _ENGINES[device], say)
                say("Done")
            except NotOptimized as reason:
                warnings.warn(f"the model runs uncompiled, because {reason}", RuntimeWarning, stacklevel=2)
        return self

    def is_prepared(self, *inputs: Tensor) -> bool:
        """Whether a call with these inputs, with the present thread count, would run compiled code."""
        return _signature(self._checked(inputs)) in self._compiled

    def forward(self, *inputs: Tensor, **named: Tensor) -> Outputs:
        with torch.no_grad():
            if named:
                return self._model(*inputs, **named)
            given = self._checked(inputs)
            if (compiled := self._compiled.get(_signature(given))) is None:
                return self._model(*given)
            return compiled(*[x.contiguous() for x in given])

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Call it with inputs by name, and return its outputs by name."""
        return Model.run(self, inputs)  # type: ignore[arg-type]

    def example_inputs(self) -> tuple[Tensor, ...]:
        return self._model.example_inputs()

    def _checked(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return prepare(self.input_specs, inputs, self._model._anchor.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self._model._anchor
        if ((after := fn(before)).device, after.dtype) != (before.device, before.dtype):
            raise RuntimeError(
                "an optimised model keeps its device and dtype; move the model, then optimise it"
            )
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "an optimised model cannot be pickled; store the model, and optimise it after loading"
        )


def _signature(inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    """What compiled code takes for granted. Inductor sizes its per-thread buffers when it compiles."""
    tensors = [(type(x), x.shape, x.dtype, x.device) for x in inputs]
    return (
        torch.get_num_threads(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        *tensors,
    )
