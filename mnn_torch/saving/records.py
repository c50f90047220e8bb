"""A model's parameters, written into a copy of its file's records."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..checking.metrics import relative_error
from ..format.errors import MNNError
from ..format.interface import output_names
from ..format.schema import Blob, Convolution2D, InnerProduct, Net, Op, OpType, TensorDescribe
from ..format.weights import blob_array
from ..importer.learning.rebuilt import chains_by_origin
from ..importer.learning.uses import uses_by_graph
from ..importer.pieces import ending_at
from ..importer.quantized.layers import filters_of
from ..importer.quantized.store import is_int8_layer, store_int8_layer
from ..model.module import Model
from ..model.weights import Weight, gathered, weights_of
from ..ops.quantized.rounding import QuantizedConstant, dequantize
from .chains import store_rebuilt
from .edits import RESIZABLE
from .encodings import store
from .storage import Storage, Storages, storage_for
from .values import changed_values
from .widths import widths, with_cast_scales, with_count, with_wider_reshapes, with_widths


def updated_net(
    model: Model, resized: set[str], storages: Storages, moments: Mapping[str, Tensor] | None = None
) -> Net:
    """The model's file with its current weights. ``moments`` are from ``input_moments``."""
    source = model.source.net
    graphs = uses_by_graph(source)
    chains = chains_by_origin(graphs.values())
    described = {name: {item.index: item for item in uses.described} for name, uses in graphs.items()}
    ops = {name: list(uses.ops) for name, uses in graphs.items()}
    by_op: dict[tuple[str, int], list[Weight]] = defaultdict(list)
    for weight in weights_of(model):
        by_op[weight.origin.graph, weight.origin.op].append(weight)
    for (graph, position), weights in by_op.items():
        name, origin, _ = weights[0]
        storage = _storage(model, weights[0], storages)
        try:
            if origin in chains:
                tensor = _tensors(weights)[""]
                changes = store_rebuilt(graphs[graph], chains[origin], tensor, storage, model._casts)
            else:
                is_resized = (name.rpartition(".")[0] or name) in resized
                op = graphs[graph].ops[position]
                moment = (moments or {}).get(f"{name.rpartition('.')[0]}.weight")
                op = updated_op(model, op, weights, described[graph], storage, is_resized, moment)
                changes = {position: op}
        except MNNError as error:
            raise MNNError(f"layer '{name.removesuffix('.weight')}': {error}") from error
        for changed, op in changes.items():
            ops[graph][changed] = op
    subgraphs = [
        replace(graph, nodes=ops[graph.name]) if graphs[graph.name].ops is graph.nodes else graph
        for graph in source.subgraphs
    ]
    net = replace(source, oplists=ops[""], subgraphs=subgraphs)
    net = with_wider_reshapes(with_cast_scales(net, model) if resized else net, model)
    if any(new.type == OpType.Const != old.type for new, old in zip(ops[""], source.oplists, strict=True)):
        # The ops that rebuilt such a weight have no reader now.
        net = ending_at(
            net, list(dict.fromkeys((*output_names(source), *(x.name for x in model.output_specs))))
        )
    return net


def _storage(model: Model, weight: Weight, storages: Storages) -> Storage:
    """A fixed table is only rounded if it is asked for by name."""
    storage, layer = storage_for(storages, weight.name), weight.name.rpartition(".")[0] or weight.name
    spared = weight.origin in (model.source.fixed or ()) and not (
        isinstance(storages, Mapping) and layer in storages
    )
    return None if spared and storage not in ("original", "float32") else storage


def _tensors(weights: Sequence[Weight]) -> dict[str, Tensor]:
    """By field. A subgraph that is used twice has each of its parameters twice."""
    tensors: dict[str, Tensor] = {}
    for weight in weights:
        first = tensors.setdefault(weight.origin.field, tensor := weight.tensor)
        if tensor.is_meta:
            raise MNNError("its weights are on the meta device, which holds no numbers")
        if first is not tensor and relative_error(first, tensor):
            raise MNNError(f"'{weight.name}' differs from it, but the file holds the two as one")
    return tensors


def updated_op(
    model: Model,
    op: Op,
    weights: list[Weight],
    described: Mapping[int, TensorDescribe],
    storage: Storage,
    resized: bool,
    moment: Tensor | None = None,
) -> Op:
    """``op`` with these weights of one layer. ``described`` is its graph's table of tensors."""
    layer, tensors = weights[0].owner, _tensors(weights)
    own = [described[tensor] for tensor in (*op.input_indexes, *op.output_indexes) if tensor in described]
    if is_int8_layer(op, layer, own):
        was_narrow = model._casts or any(x.itemsize < 4 for x in tensors.values())
        return store_int8_layer(op, _unrounded(op, layer, model._casts) if was_narrow else layer)
    if isinstance(layer, RESIZABLE) and isinstance(op.main, Convolution2D | InnerProduct):
        # A layer that was put in may have gained or lost its bias.
        had_bias = "bias" in model._structure[weights[0].name.rpartition(".")[0]].shapes
        if layer.bias is not None or had_bias or resized:
            zeros = torch.zeros(widths(layer)[1], device="cpu")
            tensors["bias"] = zeros if layer.bias is None else gathered(layer.bias)
            if isinstance(op.main, InnerProduct):
                op = replace(op, main=replace(op.main, bias_term=1))
        if resized:
            op = with_widths(op, layer)
    elif resized:
        op = with_count(op, weights[0].held.shape)
    for field, tensor in tensors.items():
        op = store(op, field, tensor, storage, model._casts, moment)
    return op


def _unrounded(op: Op, layer: nn.Module, casts: Sequence[torch.dtype]) -> nn.Module:
    """A float32 copy of an int8 layer that has been in half precision, where a rounding would move a code."""
    if parametrize.is_parametrized(layer):
        return layer
    if isinstance(layer, QuantizedConstant) and isinstance(op.main, Blob):
        codes = torch.tensor(blob_array(op.main), dtype=torch.float32, device="cpu")
        stored = {"weight": dequantize(codes, layer.scale.cpu(), layer.zero.cpu()).numpy()}
    else:
        filters = filters_of(op.main)
        stored = {"weight": filters.weight, "bias": filters.bias}
    result = copy.copy(layer)
    result._parameters = dict(layer._parameters)
    for name, before in stored.items():
        if (tensor := getattr(layer, name)) is not None:
            changed = changed_values(before, gathered(tensor), casts)
            values = torch.tensor(np.float32(before) if changed is None else changed, device=tensor.device)
            vars(result).pop(name, None)  # Where pruning keeps it.
            result._parameters[name] = nn.Parameter(values.reshape(tensor.shape))
    return result
