"""Carrying out a change of width: in the file's records, which are then imported again."""

import copy
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ..format.blobs import blob_array, make_blob
from ..format.errors import MNNError, printable
from ..format.files import ModelFile
from ..format.schema import DataType, Net, Usage
from ..model.loading import import_file
from ..model.module import Model
from ..model.structure import calls
from ..model.weights import Weight, weights_of
from ..saving.keys import with_same_parameters
from ..saving.records import updated_op
from ..saving.widths import Cast, widths, with_cast_scale
from ..saving.widths.following import Following
from ..saving.widths.settings import with_settings
from ..saving.widths.source import SourceGraph
from ..support.internals import tree_leaves
from .adopting import Part, adopt
from .parts import resized_constant, resized_layer


def resize(model: Model, graph: SourceGraph, following: Following) -> None:
    """Make the changes that ``following`` found, or raise and leave the model as it is."""
    if graph.net.usage == Usage.INFERENCE_STATIC:
        raise MNNError("a static model fixes every shape")
    layers, parts = _new_layers(model, graph, following), dict[str, Part]()
    parts |= {layer.identifier: layers[layer.position] for layer in model.layers if layer.position in layers}
    for name, origin in model.origins.items():
        if not origin.graph and origin.op in following.changes.constants and "." not in name:
            track, neutral = following.changes.constants[origin.op]
            old = getattr(model, name)
            trains = old.requires_grad or origin not in (model.source.fixed or ())
            parts[name] = nn.Parameter(resized_constant(old, track, following.growth, neutral), trains)
    if not _follows_its_file(model, layers):
        return _swap(model, graph, following, parts)
    net = copy.deepcopy(
        _new_records(model, graph, following, layers)
    )  # Copies of the model share the old ones.
    fresh = _imported(model, net)
    if (marked := with_same_parameters(net, model, fresh)) is not net:
        fresh = _imported(model, marked)
    _check_shapes(fresh, graph, following)
    if not model._casts:  # Otherwise only the records hold the exact weights.
        fresh.source.omit(weight.origin for weight in weights_of(fresh))
    adopt(model, fresh, parts)


def _new_layers(model: Model, graph: SourceGraph, following: Following) -> dict[int, nn.Module]:
    """By position. Layers that shared their weights still do."""
    layers, shared = {}, dict[nn.Parameter, nn.Parameter]()
    for layer in model.layers:
        if (track := following.changes.layers.get(layer.position)) is None:
            continue
        old = getattr(model, layer.identifier)
        size = graph.walk.lowered[layer.position][1][0].meta.shape[track.axis]
        if (new := resized_layer(old, track, size, following.growth)) is not None:
            layers[layer.position] = new
            for key, weight in old.named_parameters():
                setattr(new, key, shared.setdefault(weight, getattr(new, key)))
    return layers


def _follows_its_file(model: Model, layers: dict[int, nn.Module]) -> bool:
    """Whether the graph is as it was imported, and the new layers have the inputs that the file gives."""
    names = {layer.position: layer.identifier for layer in model.layers}
    heads = {names[at]: new for at, new in layers.items() if isinstance(new, nn.Conv2d | nn.Linear)}
    fits = all(widths(new)[0] == model._structure[name].shapes["weight"][1] for name, new in heads.items())
    return fits and calls(model) == model._structure[""].calls


def _new_records(model: Model, graph: SourceGraph, following: Following, layers: dict[int, nn.Module]) -> Net:
    ops = list(graph.net.oplists)
    described = {item.index: item for item in graph.net.extra_tensor_describe}
    for position, layer in layers.items():
        own = [
            (name, origin)
            for name, origin in model.origins.items()
            if (origin.graph, origin.op) == ("", position)
        ]
        if isinstance(layer, Cast):
            ops[position] = with_cast_scale(ops[position], layer)
        else:
            weights = [Weight(name, origin, layer) for name, origin in own if _has(layer, name)]
            ops[position] = updated_op(model, ops[position], weights, described, "original", resized=True)
    for position, (track, neutral) in following.changes.constants.items():
        blob = ops[position].main
        values = resized_constant(torch.tensor(blob_array(blob)), track, following.growth, neutral).numpy()
        half = blob.data_type == DataType.DT_HALF
        ops[position] = replace(
            ops[position], main=make_blob(values.astype("float16") if half else values, blob.data_format)
        )
    return with_settings(replace(graph.net, oplists=ops), graph.walk, following.changes)


def _has(layer: nn.Module, name: str) -> bool:
    return getattr(layer, name.rpartition(".")[2]) is not None


def _imported(model: Model, net: Net) -> Model:
    source = model.source
    path = Path(source.path) if source.path else None
    file = ModelFile(net, source.name, source.size or 0, source.external, path)
    with warnings.catch_warnings(action="ignore"):  # They were given when the model was loaded.
        try:
            return import_file(file, source.options)
        except MNNError as error:
            raise MNNError(str(error).removeprefix(f"{source.name}: ")) from error


def _check_shapes(fresh: Model, graph: SourceGraph, following: Following) -> None:
    """Each tensor with classes must have grown as foreseen, and the other outputs not at all."""
    found = {spec.name: spec.shape for layer in fresh.layers for spec in layer.outputs}
    for tensor in {*following.tracks, *graph.outputs} - following.lost:
        shape, name = list(graph.walk.value(tensor).meta.shape), graph.net.tensor_name[tensor]
        if track := following.tracks.get(tensor):
            shape[track.axis] = track.size(shape, following.growth)
        if -1 not in (actual := list(found.get(name, shape))) and actual != shape:
            raise MNNError(f"'{printable(name)}' would have the shape {actual}, not {shape}")


def _swap(model: Model, graph: SourceGraph, following: Following, parts: dict[str, Part]) -> None:
    """For an edited model, which cannot take a new graph: only its layers and parameters change."""
    before = {name: getattr(model, name) for name in parts}
    try:
        for name, part in parts.items():
            setattr(model, name, part)
        with torch.no_grad():
            results = tree_leaves(model(*model.example_inputs()))
        for tensor, result in zip(graph.outputs, results, strict=False):
            old, track = graph.walk.value(tensor).meta.shape, following.tracks.get(tensor)
            if track and following.growth and result.shape[track.axis : track.axis + 1] == (old[track.axis],):
                raise ValueError("an output kept its width")
    except (MNNError, RuntimeError, ValueError, IndexError) as error:
        for name, part in before.items():
            setattr(model, name, part)
        raise MNNError(
            f"it was edited, so its shapes cannot follow; replace the head first ({error})"
        ) from error
    model.output_specs = tuple(
        spec._replace(shape=tuple(min(n, 0) or size for n, size in zip(spec.shape, x.shape, strict=False)))
        for spec, x in zip(model.output_specs, results, strict=False)
    )
