"""An inference-only copy of a model on the fastest path for its device."""

import copy
import functools
import inspect
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ..engines.fusions.attention import fuse_attention
from ..model.module import Model
from .capture import accelerate
from .engines import ENGINES, Engine, NotOptimized, Say
from .shapes import ByShape, Function


def optimize(
    model: nn.Module, example_inputs: Tensor | Sequence[Tensor] | None = None, *, progress: bool = True
) -> "OptimizedModel":
    """An inference-only copy of ``model``, compiled for the shapes of ``example_inputs``.

    On the CPU it is vector code, generated in this process, and on CUDA it is a CUDA graph. Inputs of other
    shapes run uncompiled, until they recur or are given to :meth:`OptimizedModel.prepare`. Where nothing can
    be compiled, a warning says why, and the copy runs as the model does.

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
        frozen.zero_grad()
        for part in frozen.modules():
            if isinstance(part, Model):
                fuse_attention(part.graph)
                part.recompile()
        vars(self)["_model"] = frozen  # Not a child: its weights must stay those that were compiled in.
        if isinstance(model, Model):
            self.input_specs, self.output_specs = model.input_specs, model.output_specs
        self._compile = functools.partial(_compile, frozen, {})
        self._shapes = ByShape(frozen, self._compile)
        self.eval()

    def prepare(self, *inputs: Tensor, progress: bool = True) -> Self:
        """Compile for these inputs' shapes too, and keep that code."""
        began, function = time.perf_counter(), None

        def say(step: str) -> None:
            if progress:
                print(f"optimize [{time.perf_counter() - began:3.0f} s] {step}", file=sys.stderr, flush=True)

        if not isinstance(self._model, Model) and (others := [x for x in inputs if not torch.is_tensor(x)]):
            raise TypeError(f"an optimised module takes tensors, got {type(others[0]).__name__}")
        try:
            function = self._compile(inputs, say)
            say("Done")
        except NotOptimized as reason:
            warnings.warn(f"the model runs uncompiled, because {reason}", RuntimeWarning, stacklevel=2)
        self._shapes.prepare(inputs, function)
        return self

    def is_prepared(self, *inputs: Tensor) -> bool:
        """Whether a call with these inputs would run compiled code."""
        return self._shapes.is_prepared(inputs)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        if named:
            bound = inspect.signature(self._model.forward).bind(*inputs, **named)
            inputs, named = bound.args, bound.kwargs
        if named or torch.compiler.is_compiling():
            with torch.no_grad():
                return self._model(*inputs, **named)
        return self._shapes(*inputs)

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Call an imported model with inputs by name, and return its outputs by name."""
        return Model.run(self, inputs)  # type: ignore[arg-type]

    def example_inputs(self) -> tuple[Tensor, ...]:
        return self._model.example_inputs()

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


def _compile(
    model: nn.Module, engines: dict[str, Engine], inputs: Sequence[Any], say: Say = lambda _: None
) -> Function:
    device = next(x for x in [*inputs, *model.buffers(), torch.empty(0)] if isinstance(x, Tensor)).device.type
    if device not in ENGINES:
        raise NotOptimized(f"there is no engine for {device} tensors")
    if torch.is_autocast_enabled(device):
        raise NotOptimized("autocast is on")
    return accelerate(model, inputs, engines.setdefault(device, ENGINES[device]()), say)
