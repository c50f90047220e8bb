"""A model's parameters, written into a copy of its file's records."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..format.errors import MNNError
from ..format.schema import Blob, Convolution2D, DataType, InnerProduct, Net, Op, OpType, SubGraphProto
from ..format.weights import (
    blob_array,
    conv_weight,
    encode_conv,
    make_blob,
    reencode_blob,
    reencode_conv,
    weight_count,
)
from ..format.weights import storage as stored_as
from ..graph.origins import Origin
from ..graph.program import Program
from ..importer.quantized.store import is_int8_layer, store_int8_layer
from ..model.module import Model
from ..model.provenance import field_at, op_at
from .edits import RESIZABLE
from .storage import Storage, Storages, storage_for
from .widths import widths, with_cast_scales, with_count, with_wider_reshapes, with_widths


class Weight(NamedTuple):
    """A parameter as it stands, which a parametrisation may compute."""

    name: str
    origin: Origin
    owner: nn.Module
    tensor: Tensor


def weights_of(model: Model) -> Iterator[Weight]:
    for prefix, program in model.named_modules():
        for name, origin in program.origins.items() if isinstance(program, Program) else ():
            layer, _, attribute = name.rpartition(".")
            owner = program.get_submodule(layer)
            if (tensor := getattr(owner, attribute)) is not None:
                yield Weight(f"{prefix}.{name}".lstrip("."), origin, owner, gathered(tensor))


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a tensor that FSDP may have sharded."""
    return getattr(tensor, "full_tensor", tensor.detach)()


def updated_net(model: Model, resized: set[str], storages: Storages) -> Net:
    """The model's file with its current weights."""
    source = model.source.net
    subgraphs = [replace(graph, nodes=list(graph.nodes)) for graph in source.subgraphs]
    net = replace(source, oplists=list(source.oplists), subgraphs=subgraphs)
    by_op: dict[tuple[str, int], list[Weight]] = defaultdict(list)
    for weight in weights_of(model):
        by_op[weight.origin.graph, weight.origin.op].append(weight)
    for (name, position), weights in by_op.items():
        graph = next((graph for graph in subgraphs if name and graph.name == name), None)
        try:
            layer = weights[0].name.rpartition(".")[0]
            op, had_bias = op_at(source, weights[0].origin), "bias" in model._structure[layer].shapes
            is_resized = (layer or weights[0].name) in resized
            storage = storage_for(storages, weights[0].name)
            op = _updated_op(op, weights, graph or net, storage, is_resized, had_bias)
        except MNNError as error:
            raise MNNError(f"layer '{weights[0].name.removesuffix('.weight')}': {error}") from error
        (graph.nodes if graph else net.oplists)[position] = op
    return with_wider_reshapes(with_cast_scales(net, model) if resized else net, model)


def _updated_op(
    op: Op, weights: list[Weight], graph: Net | SubGraphProto, storage: Storage, resized: bool, had_bias: bool
) -> Op:
    layer = weights[0].owner
    values: dict[str, Tensor] = {}
    for weight in weights:
        if weight.tensor.is_meta:
            raise MNNError("its weights are on the meta device, which holds no numbers")
        if not torch.equal(values.setdefault(weight.origin.field, _checked(weight.tensor)), weight.tensor):
            raise MNNError(f"'{weight.name}' differs from it, but the file holds the two as one")
    if is_int8_layer(op, layer, graph.extra_tensor_describe):
        return store_int8_layer(op, layer)
    op = replace(op, main=copy.deepcopy(op.main))
    if isinstance(layer, RESIZABLE) and isinstance(op.main, Convolution2D | InnerProduct):
        # A layer that was put in may have gained or lost its bias.
        if layer.bias is not None or had_bias or resized:
            values["bias"] = (
                torch.zeros(widths(layer)[1]) if layer.bias is None else _checked(gathered(layer.bias))
            )
            if isinstance(op.main, InnerProduct):
                op.main.bias_term = 1
        if resized:
            op = with_widths(op, layer)
    elif resized:
        op = with_count(op, weights[0].tensor.shape)
    for field, tensor in values.items():
        store(op, field, tensor, storage)
    return op


def _checked(tensor: Tensor) -> Tensor:
    if tensor.isnan().any():
        raise MNNError("its weights hold NaN")
    return tensor


def store(op: Op, path: str, tensor: Tensor, storage: Storage) -> None:
    holder, field = field_at(op, path)
    old = getattr(holder, field)
    values = tensor.to("cpu", torch.float32, memory_format=torch.contiguous_format).numpy()
    if isinstance(holder, Convolution2D) and field == "weight":
        op.main = _convolution(op.type, holder, values, tensor.dtype, storage)
    elif isinstance(old, Blob):
        setattr(holder, field, _blob(old, values, tensor.dtype, storage if op.type == OpType.Const else None))
    elif not _is_untouched(old, values, tensor.dtype):
        setattr(holder, field, values.reshape(-1))


def _convolution(
    kind: OpType, p: Convolution2D, values: np.ndarray, dtype: torch.dtype, storage: Storage
) -> Convolution2D:
    same_size = weight_count(p) == values.size
    if same_size and _is_untouched(before := conv_weight(p), values, dtype):
        values = before
    # Such a layer rounds its input too, so it computes in int8 and stays so. Other op types ignore the flag.
    in_int8 = kind == OpType.Convolution and p.quan_parameter is not None and p.quan_parameter.has_scale_int
    if same_size and (in_int8 or storage in (None, "original")):
        kept = reencode_conv(p, values)
        if kept is p or in_int8 or storage or np.array_equal(conv_weight(kept), values.reshape(-1)):
            return kept
    own = stored_as(Op(main=p)).removesuffix(" sparse") if p.quan_parameter else "float32"
    if storage == "fp16" and not _fits_fp16(values):
        storage = "float32"
    plain = p if in_int8 else replace(p, quan_parameter=None)
    return encode_conv(plain, values, own if storage == "original" else storage or "float32")


def _blob(old: Blob, values: np.ndarray, dtype: torch.dtype, storage: Storage) -> Blob:
    values = values.reshape(old.dims)
    if storage == "fp16" and _fits_fp16(values):
        return make_blob(values.astype(np.float16), old.data_format)
    if old.data_type == DataType.DT_FLOAT and not len(old.float32s):
        return replace(old, float32s=make_blob(values, old.data_format).float32s)
    if storage != "float32" and _is_untouched(blob_array(old), values, dtype):
        return old
    kept = reencode_blob(old, values)
    exact = np.array_equal(blob_array(kept), values)
    return kept if storage != "float32" and (exact or storage) else make_blob(values, old.data_format)


def _fits_fp16(values: np.ndarray) -> bool:
    return bool(np.abs(values).max(initial=0) <= np.finfo(np.float16).max)


def _is_untouched(stored: np.ndarray, values: np.ndarray, dtype: torch.dtype) -> bool:
    """Whether the stored numbers, cast as the model was, are these."""
    return np.array_equal(torch.tensor(stored).to(dtype).float().numpy().reshape(-1), values.reshape(-1))
