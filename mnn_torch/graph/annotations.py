"""What is known about each node of a model's graph: its op in the file, its layout and its shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..ops.layout import Layout
from .layers import Layer
from .specs import Shape

_KEY = "annotation"
_CALLS = ("call_function", "call_module")


class Annotation(NamedTuple):
    """One op of the file may become several nodes, or none."""

    op: str = ""
    """The name of its op's type, which :func:`~.traits.has` takes. Empty if no op of the file made it."""
    position: int | None = None
    """Of that op, in the graph or subgraph of the file."""
    tensors: tuple[str, ...] = ()
    """The file's tensors whose elements it holds. Empty for a step inside an op."""
    layout: Layout = "NCHW"
    shape: Shape | None = None
    """At the example inputs, or None if it is no tensor. If data decides a size, this is one possibility."""
    dtype: torch.dtype | None = None
    """As imported: float32 stands for whichever float type the model is cast to."""


def annotation(node: fx.Node) -> Annotation | None:
    """What is stored on a node. One that was added by hand, or pickled by 0.1.0, has nothing."""
    return node.meta.get(_KEY)


def annotate(node: fx.Node, note: Annotation) -> None:
    node.meta[_KEY] = note


def with_result(note: Annotation, result: Any) -> Annotation:
    """``note`` with the shape and the type of ``result``."""
    if not isinstance(result, Tensor):
        return Annotation(*note[:4])
    dtype = torch.float32 if result.is_floating_point() else result.dtype
    return Annotation(*note[:4], tuple(result.shape), dtype)


def annotations(model: Any, inputs: Sequence[Tensor] | None = None) -> dict[fx.Node, Annotation]:
    """An annotation for every node of a model's main graph, with the shapes that it has now.

    The stored shapes are those of the import, which an edit may have outdated. So this runs the graph once,
    on ``inputs`` or on the model's example inputs, and stores what it finds for those.
    """
    recorder = _Recorder(model, graph=model.graph)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        recorder.run(*(model.example_inputs() if inputs is None else inputs))
    if inputs is None:
        for node, note in recorder.notes.items():
            annotate(node, note)
    return recorder.notes


def layer_behind(model: Any, node: fx.Node) -> Layer | None:
    """The op of the file that a node of the model's main graph, or of a copy of it, came from."""
    note = annotation(node) or {x.name: found for x, found in _recovered(model).items()}.get(node.name)
    return next((layer for layer in model.layers if note and layer.position == note.position), None)


class _Recorder(fx.Interpreter):
    def __init__(self, model: Any, graph: fx.Graph) -> None:
        super().__init__(model, graph=graph)
        self.extra_traceback = False
        self.notes: dict[fx.Node, Annotation] = {}
        self._known = _recovered(model) if None in map(annotation, graph.nodes) else {}

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        self.notes[n] = with_result(annotation(n) or self._known[n], result)
        return result


def _recovered(model: Any) -> dict[fx.Node, Annotation]:
    """Annotations from the model's list of layers, after which the importer names their nodes."""
    layers: dict[str, Layer] = {f"v_{layer.identifier.lower()}": layer for layer in model.layers}
    owners = {node: layers.get(node.name.rstrip("0123456789").rstrip("_")) for node in model.graph.nodes}
    last = {layer.position: node for node, layer in owners.items() if layer and node.op in _CALLS}
    specs, notes = iter(model.input_specs), dict[fx.Node, Annotation]()
    for node, layer in owners.items():
        layout: Layout = next((notes[x].layout for x in node.all_input_nodes), "NCHW")
        if node.op == "placeholder" and (spec := next(specs, None)):
            note = Annotation("Input", None, (spec.name,), spec.layout)
        elif layer is None:
            note = Annotation(layout=layout)
        elif last.get(layer.position) is node and len(layer.outputs) == 1 and not layer.folded:
            note = Annotation(layer.type, layer.position, (layer.outputs[0].name,), layer.outputs[0].layout)
        else:
            note = Annotation(layer.type, layer.position, (), layout)
        notes[node] = annotation(node) or note
    return notes
