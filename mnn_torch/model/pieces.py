"""Opening a file between inner tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from ..format import MNNError
from ..format.errors import printable
from ..format.files import ModelFile
from ..format.interface import output_names
from ..format.schema import DataFormat, Net, OpType
from ..graph.specs import TensorSpec
from ..graph.traits import Trait, has
from ..importer.convert import convert
from ..importer.learning.parameters import borrowing
from ..importer.pieces import check_names, starting_at, tensors_named
from ..importer.specs import input_specs, layout_of
from ..importer.unfusing import unfused
from .provenance import Options


def piece_of(file: ModelFile, inputs: Sequence[str] | None, options: Options) -> tuple[ModelFile, Options]:
    """A file that starts at the tensors ``inputs`` and has those that are asked for, and how to import it."""
    net, shapes = unfused(file.net, {*(inputs or ()), *(options.outputs or ())}), options.input_shapes or {}
    if inputs is None:
        return file if net is file.net else replace(file, net=net, path=None), options
    try:
        names, outputs = (
            [net.tensor_name[tensor] for tensor in tensors_named(net, given)]
            for given in (inputs, output_names(net) if options.outputs is None else options.outputs)
        )
        if not names or len(set(names)) < len(names):
            raise MNNError("inputs= needs at least one tensor, and none twice")
        own = {spec.name: spec for spec in input_specs(net)}
        check_names("input", shapes, {*names, *own})
        inner = [name for name in names if name not in own]
        specs = own | (_probed(net, inner, shapes, options.random_weights) if inner else {})
        piece = starting_at(net, [specs[name] for name in names], outputs)
    except MNNError as error:
        raise MNNError(f"{file.name}: {error}") from error
    kept = {name: shape for name, shape in shapes.items() if name in names}
    return replace(file, net=piece, path=None), options._replace(outputs=None, input_shapes=kept)


def _probed(
    net: Net, names: list[str], shapes: Mapping[str, Sequence[int]], random_weights: bool
) -> dict[str, TensorSpec]:
    """What the ops before these tensors make of the example inputs."""
    before = {spec.name: shapes[spec.name] for spec in input_specs(net) if spec.name in shapes}
    try:
        with borrowing(), torch.no_grad():
            front = convert(net, names, before, random_weights)
    except MNNError as error:
        if unknown := [name for name in names if name not in shapes]:
            raise MNNError(
                f"the shape of '{printable(unknown[0])}' is unknown, so give it in input_shapes=: {error}"
            ) from error
        return {name: _assumed(net, name, shapes[name]) for name in names}
    examples = {spec.name: spec.shape for layer in front.layers for spec in layer.outputs}
    specs = {}
    for spec in front.outputs:
        # Free sizes of several tensors depend on each other, so only an example makes them fit.
        shape = tuple(shapes.get(spec.name, examples[spec.name]))
        free_batch = spec.shape[:1] == (-1,) and shape[:1] == (1,)
        specs[spec.name] = spec._replace(shape=(-1, *shape[1:]) if free_batch else shape)
    return specs


def _assumed(net: Net, name: str, shape: Sequence[int]) -> TensorSpec:
    """A float tensor behind an op that cannot be imported, in the layout that its first reader takes."""
    (tensor,) = tensors_named(net, [name])
    reader = next((op for op in net.oplists if tensor in op.input_indexes), None)
    inputs = input_specs(net)
    layout = "NHWC" if inputs and inputs[0].layout == "NHWC" else "NCHW"
    if reader is not None and reader.type == OpType.ConvertTensor:
        layout = layout_of(getattr(reader.main, "source", DataFormat.NCHW))
    elif reader is not None and has(reader.type, Trait.CONVOLVES):
        layout = "NC4HW4"
    return TensorSpec(name, tuple(shape), torch.float32, layout)  # type: ignore[arg-type]
