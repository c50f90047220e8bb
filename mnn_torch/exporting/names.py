"""Giving an exported ONNX model the names of its ``.mnn`` file."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from ..graph.specs import TensorSpec

Dims = tuple[int | str, ...]


def name_interface(
    model: Any,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[str],
    batch: Collection[tuple[int, int]],
) -> tuple[dict[str, Dims], dict[str, Dims]]:
    """Name the inputs, outputs and free dimensions of an ``onnx_ir.Model``, and return both sides' shapes.

    ``batch`` lists the (input, axis) pairs that count samples.
    """
    import onnx_ir as ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ClearMetadataAndDocStringPass()(model)  # Stack traces, with the paths of this machine.
    graph = model.graph
    interface = {spec.name: value for spec, value in zip(inputs, graph.inputs, strict=True)}
    for i, output in enumerate(outputs):
        value = graph.outputs[i]
        if output not in interface and (value.producer() is None or value in interface.values()):
            graph.append(node := ir.node("Identity", [value]))
            node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
            value = node.outputs[0]
        graph.outputs[i] = interface.setdefault(output, value)

    values = list(ir.convenience.create_value_mapping(graph, include_subgraphs=False).values())
    for inner in graph.subgraphs():
        values += [*inner.inputs, *inner.initializers.values(), *(x for node in inner for x in node.outputs)]
    taken = {value.name for value in values} | interface.keys()
    for value in values:
        if (name := value.name) in interface:
            while name in taken:
                name += "_"
            value.name = name
            taken.add(name)
    for name, value in interface.items():
        value.name = name

    words = _dimension_words(graph.inputs, inputs, batch)
    for value in values:
        if value.shape is not None:
            value.shape = ir.Shape([_reworded(size, words) for size in value.shape])

    def shapes(names: Sequence[str]) -> dict[str, Dims]:
        return {
            name: tuple(size if isinstance(size, int) else str(size) for size in interface[name].shape or ())
            for name in names
        }

    return shapes([spec.name for spec in inputs]), shapes(outputs)


def _dimension_words(
    values: Sequence[Any], specs: Sequence[TensorSpec], batch: Collection[tuple[int, int]]
) -> dict[str, str]:
    """A name for each of torch's symbols in the inputs' shapes."""
    words: dict[str, str] = {}
    for i, (value, spec) in enumerate(zip(values, specs, strict=True)):
        image = ("height", "width", "channels") if spec.layout == "NHWC" else ("channels", "height", "width")
        for axis, size in enumerate(value.shape):
            if not isinstance(size, int) and str(size).isidentifier() and str(size) not in words:
                word = image[axis - 1] if len(spec.shape) == 4 and axis else f"size{axis}"
                word = "batch" if (i, axis) in batch else word
                words[str(size)] = f"{word}_{i}" if word in words.values() else word
    return words


def _reworded(size: Any, words: dict[str, str]) -> Any:
    if isinstance(size, int) or size.value is None:
        return size
    return re.sub(r"\w+", lambda match: words.get(match[0], match[0]), size.value)
