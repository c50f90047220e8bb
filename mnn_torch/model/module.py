"""The module that :func:`mnn_torch.load` returns."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, fx

from ..engines.eager.shortcut import Shortcut
from ..format.errors import printable
from ..graph.code import Code
from ..graph.names import Names
from ..graph.program import Program
from ..graph.samples import Outputs
from ..graph.specs import TensorSpec
from ..importer.annotate import settle_annotations
from ..importer.convert import Imported
from ..ops import state
from ..support import tracing
from .batches import run_batch
from .checkpoints import fit_checkpoint
from .errors import FAILURES, name_layer
from .inputs import InputError, describe, explain, prepare
from .parallel import reaching_all_parameters
from .provenance import Provenance
from .structure import structure
from .tracers import record_for_torchscript, record_symbolically
from .weights import exact_weights, weights_of


class Model(Program):
    """An imported ``.mnn`` file.

    Call it with its inputs in the order of ``input_specs``. It returns one tensor, or a tuple in the order
    of ``output_specs``. Its layers are stock torch modules, named after the file's.
    """

    input_specs: tuple[TensorSpec, ...] = ()
    output_specs: tuple[TensorSpec, ...] = ()
    run_graph: Callable[..., Outputs]
    """The generated code alone, with no checks."""
    _anchor: Tensor
    _shortcut: Shortcut | None
    _casts: tuple[torch.dtype, ...] = ()
    """The types narrower than float32 that its weights have been rounded to."""

    def __init__(self, imported: Imported, source: Provenance) -> None:
        parts = imported.parts
        if len(imported.outputs) == 1:
            parts.graph.output_node().args = parts.graph.output_node().args[0]  # type: ignore[assignment]
        anchor = {"_anchor": torch.empty(0, dtype=torch.float32, device="cpu")}
        super().__init__(parts.graph, anchor | parts.attributes, parts.origins)
        self.input_specs, self.output_specs = tuple(imported.inputs), tuple(imported.outputs)
        self.source, self.layers = source, tuple(imported.layers)
        self.batching = imported.batches
        self._example_shapes = imported.example_shapes
        self._define_forward()
        settle_annotations(self, source.net)
        self._structure = structure(self)
        source.fixed = frozenset(x.origin for x in weights_of(self) if not x.held.requires_grad)

    @property
    def graph(self) -> fx.Graph:
        """The layers and the calls between them. After editing it, call ``recompile()``."""
        if not tracing.exporting():
            return self._graph
        # torch.export interprets a graph module's graph instead of calling it, which would pass over
        # the input checks and the handling of batches. So it gets a graph that calls the model.
        graph = fx.Graph()
        inputs = [graph.placeholder(f"x{i}") for i in range(len(self.input_specs))]
        graph.output(graph.call_function(operator.call, (graph.get_attr("_forward"), *inputs)))
        return graph

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        fx.GraphModule.graph.fset(self, graph)  # type: ignore[attr-defined]

    def recompile(self) -> fx.graph.PythonCode:
        code = super().recompile()
        # fx gives each instance a class of its own. What is kept there stays out of copies and pickles.
        type(self).run_graph, type(self)._shortcut = type(self).forward, None
        self._define_forward()
        return code

    def _define_forward(self) -> None:
        # Named arguments, so that torch.export's dynamic_shapes lines up with the inputs.
        names = Names()
        arguments = [names.mint(spec.name, "input") for spec in self.input_specs]
        declared, passed = ("".join(f"{name}{suffix}, " for name in arguments) for suffix in ("=None", ""))
        scope: dict[str, Any] = {"__name__": __name__}
        exec(f"def forward(self, {declared}*extra):\n    return self._call(({passed}), extra)", scope)
        type(self).forward = scope["forward"]

    def _call(self, named: tuple[Any, ...], extra: Any) -> Outputs:
        if isinstance(extra, fx.Proxy):  # The root of a symbolic trace, which has no further inputs.
            extra.node.graph.erase_node(extra.node)
        elif not named or not isinstance(named[0], fx.Proxy):
            return self._forward(*named, *extra)
        return record_symbolically(self, named)

    def _forward(self, *given: Any) -> Outputs:
        inputs = prepare(self.input_specs, given, self._anchor.dtype)
        try:
            if torch.jit.is_tracing():
                return record_for_torchscript(self, self._run, self.batching, inputs)
            return reaching_all_parameters(self, run_batch(self._run, self.batching, inputs))
        except FAILURES as error:
            if not torch.compiler.is_compiling():
                self._explain(error, inputs)
            raise

    def _explain(self, error: Exception, inputs: Sequence[Tensor]) -> None:
        """Name the layer in ``error``, and raise an ``InputError`` instead if the inputs are to blame."""
        own = Code(self.graph, self.code, type(self).run_graph)
        name_layer(error, self, [own, self._shortcut.code] if self._shortcut else [own])
        if type(error) in FAILURES and (reason := explain(self.input_specs, inputs, self._anchor.device)):
            raise InputError(f"{reason} ({' '.join(str(error).split())})") from error

    def _run(self, *inputs: Tensor) -> Outputs:
        if not inputs or not all([tracing.is_eager(x) for x in inputs]):  # noqa: C419
            return self.run_graph(*inputs)
        if "_is_replica" in vars(self):  # DataParallel's lasts one call, and the shortcut is its original's.
            return self.run_graph(*inputs)
        on_cpu = inputs[0].is_cpu
        if (shortcut := self._shortcut) is None or not shortcut.is_current(on_cpu):
            shortcut = type(self)._shortcut = Shortcut(self, on_cpu)
        return shortcut.run(self, inputs) if shortcut.goes_unnoticed() else self.run_graph(*inputs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = fn(self._anchor.new_empty(0)).dtype
        if dtype.itemsize < 4 and dtype not in self._casts:
            # From here on only the records can hold the file's own numbers.
            self.source.take_back(exact_weights(self, self.source.omitted))
            self._casts += (dtype,)
        return super()._apply(fn, recurse)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        fit_checkpoint(self, self.source, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Call the model with inputs by name, and return its outputs by name."""
        if inputs.keys() != {spec.name for spec in self.input_specs}:
            given = ", ".join(f"'{printable(str(name))}'" for name in inputs)
            raise InputError(f"expected the inputs {', '.join(map(describe, self.input_specs))}, got {given}")
        outputs = self(*(inputs[spec.name] for spec in self.input_specs))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return {spec.name: x for spec, x in zip(self.output_specs, outputs, strict=True)}

    def example_inputs(self) -> tuple[Tensor, ...]:
        """Inputs that the model accepts, the same each time: floats in [0, 1), and integers 1."""
        generator = torch.Generator().manual_seed(0)
        return tuple(
            torch.rand(shape, generator=generator, device="cpu").to(self._anchor)
            if spec.dtype.is_floating_point
            else self._anchor.new_ones(shape, dtype=spec.dtype)
            for spec, shape in zip(self.input_specs, self._example_shapes, strict=True)
        )

    def stateful(self) -> AbstractContextManager[None]:
        """A ``with`` block in which attention layers remember earlier calls, for decoding step by step."""
        return state.stateful(self)

    def reset_state(self) -> None:
        """Inside :meth:`stateful`, forget the calls so far and start a new sequence."""
        state.reset_state(self)

    def __str__(self) -> str:
        return repr(self)  # fx would append all of the generated code.
