"""peft's layers: what they wrap, and LoRA as the ops that MNN's split adapters have."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..format.builder import NetBuilder
from ..format.errors import MNNError
from ..format.rewriting import rewrite_ops
from ..format.schema import BinaryOp, BinaryOpOperation, Convolution2D, Convolution2DCommon, Net, Op, OpType


class LowRank(NamedTuple):
    """Adds ``(x @ down.T) @ up.T + bias`` to a layer's result."""

    down: np.ndarray
    up: np.ndarray
    bias: np.ndarray


def unwrap(layer: Any, merge: bool) -> tuple[nn.Module, list[LowRank]]:
    """The plain layer in one of peft's, and its active adapters. ``merge`` folds those into a copy."""
    if hasattr(layer, "original_module"):  # One of ``modules_to_save``.
        trained = [name for name in layer.active_adapters if name in getattr(layer, "modules_to_save", ())]
        used = trained and not layer.disable_adapters
        inner = layer.modules_to_save[trained[0]] if used else layer.original_module
        return unwrap(getattr(layer, "token_adapter", inner), merge)
    if not hasattr(layer, "get_base_layer"):
        return layer, []
    if layer.merged or layer.disable_adapters:
        return layer.get_base_layer(), []
    if merge:
        layer = copy.deepcopy(layer)
        layer.merge()
        return layer.get_base_layer(), []
    is_lora = (
        hasattr(layer, "lora_A") and not hasattr(layer, "lora_E") and isinstance(layer.base_layer, nn.Linear)
    )
    if not is_lora or any(name in layer.lora_variant for name in layer.active_adapters):
        raise MNNError("only plain LoRA on a linear layer can go beside the weights; pass merge=True")
    terms = []
    for name in filter(layer.lora_A.__contains__, layer.active_adapters):
        down, up, scale = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
        bias = up.weight.new_zeros(up.out_features) if up.bias is None else up.bias
        tensors = (down.weight.float(), up.weight.float() * scale, bias.float() * scale)
        if not all(x.isfinite().all() for x in tensors):
            raise MNNError("its adapter holds NaN or infinity")
        terms.append(LowRank(*(x.detach().to("cpu", torch.float32).numpy() for x in tensors)))
    return layer.base_layer, terms


def with_adapters(net: Net, adapters: Mapping[tuple[str, int], list[LowRank]]) -> Net:
    """``net`` with the terms added to the layers at these positions."""

    def adapt(b: NetBuilder, op: Op, place: tuple[str, int]) -> None:
        terms = adapters.get(place, [])
        if not terms:
            b.ops.append(op)
            return
        stem, layout = (
            op.name.removesuffix("/Linear"),
            {"default_dimention_format": op.default_dimention_format},
        )
        sums = [*(b.tensor(f"{stem}/sum") for _ in terms), *op.output_indexes]
        b.ops.append(replace(op, output_indexes=(sums[0],)))
        for term, before, after in zip(terms, sums, sums[1:], strict=False):
            down = _convolution(term.down, np.zeros(len(term.down), np.float32))
            y = b.add(OpType.Convolution, down, *op.input_indexes, name=f"{stem}_A/Linear", **layout)
            y = b.add(
                OpType.Convolution, _convolution(term.up, term.bias), y, name=f"{stem}_B/Linear", **layout
            )
            add = BinaryOp(op_type=BinaryOpOperation.ADD)
            b.write([after], OpType.BinaryOp, add, before, y, name=f"{b.tensors[y]}/Add", **layout)

    return rewrite_ops(net, adapt)


def _convolution(weight: np.ndarray, bias: np.ndarray) -> Convolution2D:
    common = Convolution2DCommon(output_count=weight.shape[0], input_count=weight.shape[1])
    return Convolution2D(common=common, weight=weight.reshape(-1), bias=bias)
