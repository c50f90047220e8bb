"""Scale, which is also what the converter makes of batch normalisation."""

import torch
from torch import Tensor

from ... import ops
from ...format.schema import OpType, Scale
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..values import Stored, Value


@lowers(OpType.Scale)
def scale(b: Builder, p: Scale, x: Value) -> Value:
    weight, bias = p.scale_data, p.bias_data
    if not len(weight):
        weight, bias = b.random_weights([p.channels], 0.9, 1.1), b.random_weights([p.channels], -0.1, 0.1)
    if len(bias) not in (0, len(weight)):
        raise ValueError(f"{len(weight)} scales need as many biases or none, got {len(bias)}")
    weights = {"weight": Stored("scale_data", weight)}
    if len(bias):
        weights["bias"] = Stored("bias_data", bias)
    module = ops.Scale(len(weight), bias=len(bias) > 0, layout=x.layout, device="meta")
    channels = -1 if x.layout == "NHWC" else 1

    def shape(x: Tensor) -> Tensor:
        # torch's own meta kernel imports sympy, which takes longer than most loads.
        fits = x.dtype == torch.float32 and x.ndim > 1 and x.shape[channels] == len(weight)
        return probe.meta_like(x) if fits else probe.of_module(module)(x)

    return b.layer(module, x, weights=weights, probe=shape)
