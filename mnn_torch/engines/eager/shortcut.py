"""Running the shortcut in place of a model's graph, whenever nothing could tell."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ...graph.code import Code
from ...support import internals
from ...support.garbage import without_collection
from ..allocator import keep_freed_memory
from .rewrites import Rewritten
from .snapshot import Snapshot


class Shortcut:
    """The quicker code for a graph module's layers as they are now, on the CPU or on another device."""

    @without_collection()
    def __init__(self, model: fx.GraphModule, on_cpu: bool) -> None:
        self._snapshot, self._on_cpu = Snapshot(model), on_cpu
        rewritten = Rewritten(model, on_cpu)
        self.code = Code.compiled(rewritten.graph)
        self._layers, self._outputs_may_alias = rewritten.layers, rewritten.outputs_may_alias()
        keep_freed_memory()

    def is_current(self, on_cpu: bool) -> bool:
        """Whether the model still has the layers that this was written for."""
        return on_cpu == self._on_cpu and self._snapshot.is_current()

    def goes_unnoticed(self) -> bool:
        return self._snapshot.is_stock and not self._snapshot.is_watched()

    def run(self, model: fx.GraphModule, inputs: Sequence[Tensor]) -> Any:
        # Autograd learns of an edit through a view from the version counter that the two tensors share.
        if self._outputs_may_alias or torch.is_grad_enabled():
            return self.code.function(model, self._layers, *inputs)
        with internals.untracked_views():
            return self.code.function(model, self._layers, *inputs)
