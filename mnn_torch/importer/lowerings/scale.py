"""Scale, which is also what the converter makes of batch normalisation."""

import numpy as np

from ... import ops
from ...format.schema import OpType, Scale
from ..builder import Builder
from ..registry import lowers
from ..values import Stored, Value


@lowers(OpType.Scale)
def scale(b: Builder, p: Scale, x: Value) -> Value:
    weight, bias = p.scale_data, p.bias_data
    if not len(weight):
        weight, bias = _random_weights(b, p, x)
    if len(bias) not in (0, len(weight)):
        raise ValueError(f"{len(weight)} scales need as many biases or none, got {len(bias)}")
    weights = {"weight": Stored("scale_data", weight)}
    if len(bias):
        weights["bias"] = Stored("bias_data", bias)
    module = ops.Scale(len(weight), bias=len(bias) > 0, layout=x.layout, device="meta")
    return b.layer(module, x, weights=weights)


def _random_weights(b: Builder, p: Scale, x: Value) -> tuple[np.ndarray, np.ndarray]:
    random = b.context.random_weights
    if random is None:
        raise ValueError('the file holds no weights for it; pass missing_weights="random" to draw some')
    # The field is the only record of the count, but a count that the input cannot have is not allocated.
    channels = x.meta.shape[-1 if x.layout == "NHWC" else 1]
    if p.channels != channels:
        raise ValueError(f"it declares {p.channels} channels, but its input has {channels}")
    return random.uniform(0.9, 1.1, channels), random.uniform(-0.1, 0.1, channels)
