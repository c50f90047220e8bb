"""Calls under torch's two older tracers, which cannot follow the input checks or the choice of a batch."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..graph.samples import Graph, Outputs
from ..importer.batching import BatchPlan
from ..support import internals
from .batches import choose, run_batch, runs_whole
from .inputs import InputError


def record_symbolically(model: Any, inputs: Sequence[Any]) -> Any:
    """Copy the model's nodes into the graph that ``torch.fx.symbolic_trace`` is building."""
    tracer: Any = next(x.tracer for x in inputs if isinstance(x, fx.Proxy))
    specs = model.input_specs
    inputs = [
        x.to(torch.int32) if spec.dtype == torch.int32 else x for spec, x in zip(specs, inputs, strict=True)
    ]
    if model.batching.candidates:
        checked = tracer.create_proxy("call_function", expect_one_call, (tuple(model.batching), *inputs), {})
        inputs = [checked[i] for i in range(len(specs))]
    return _Recorder(model, tracer).run(*inputs)


def expect_one_call(plan: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
    """The inputs, unless they are a batch that the graph alone would get wrong."""
    if not runs_whole(BatchPlan(*plan), inputs):
        raise InputError(
            "this graph takes one sample at a time, and symbolic_trace cannot record a loop over a batch: "
            'call the traced module on each sample, or load the model with batching="graph" if that is meant'
        )
    return inputs


class _Recorder(fx.Interpreter):
    """Each function and each layer of ours becomes one node. The tracer decides about other layers."""

    def __init__(self, model: fx.GraphModule, tracer: Any) -> None:
        super().__init__(model)
        self.tracer, self.extra_traceback = tracer, False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_function", target, args, kwargs)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", target, args, kwargs)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        layer = self.fetch_attr(target)
        if type(layer).__module__.startswith("mnn_torch."):
            return self.tracer.create_proxy("call_module", self.tracer.path_of_module(layer), args, kwargs)
        return layer(*args, **kwargs)


def record_for_torchscript(
    model: nn.Module, graph: Graph, plan: BatchPlan, inputs: Sequence[Tensor]
) -> Outputs:
    """Run a batch under ``torch.jit.trace``, so that the trace holds for any other number of samples."""
    if not plan.candidates or torch.onnx.is_in_onnx_export():
        return run_batch(graph, plan, inputs)
    with internals.outside_jit_trace():
        enlarged, mode = choose(plan, inputs)
        whole = runs_whole(plan, inputs)
        if not enlarged:  # The example is one sample, and later calls may be the usual batch.
            enlarged, mode = plan.modes[0]
        loops = mode in ("vmap", "loop") or (mode == "paired" and not whole)
        state = [*model.parameters(), *model.buffers()]
        loop = _scripted_loop(graph, inputs, enlarged, state) if loops else None
    if loop:
        outputs = loop(list(inputs), state, list(enlarged))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
    if whole and mode in ("either", "undefined"):
        # The trace unpacks this list of one, and so fails on a batch instead of mixing it.
        return graph(*[x.split(1)[0] if i in enlarged else x for i, x in enumerate(inputs)])
    return graph(*inputs) if whole else run_batch(graph, plan, inputs)


def _scripted_loop(
    graph: Graph, example: Sequence[Tensor], enlarged: Sequence[int], state: list[Tensor]
) -> Callable[..., list[Tensor]]:
    """A trace keeps the loops of the scripted functions that it calls. This one runs a traced sample."""

    def on_one(sample: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        # The graph reads the very tensors in ``weights``, so its trace takes those as inputs.
        return [torch.atleast_1d(y) for y in internals.tree_leaves(graph(*sample))]

    def loop(inputs: list[Tensor], weights: list[Tensor], batched: list[int]) -> list[Tensor]:
        count = max([inputs[i].size(0) for i in batched])
        columns = [
            x.expand([count] + [-1] * (x.dim() - 1)).split(1) if i in batched else [x] * count
            for i, x in enumerate(inputs)
        ]
        rows = [step([column[n] for column in columns], weights) for n in range(count)]
        return [torch.cat([row[k] for row in rows]) for k in range(len(rows[0]))]

    first = [x[:1] if i in enlarged else x for i, x in enumerate(example)]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        step = torch.jit.trace(on_one, (first, state), check_trace=False, strict=False)
        return torch.jit.script(loop)
