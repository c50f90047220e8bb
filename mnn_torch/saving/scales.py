"""Learned scales of int8 activations, written into a file's records."""

import math
from dataclasses import replace

from torch import nn

from ..format.errors import MNNError
from ..format.schema import Convolution2D, Net, Op, TensorDescribe
from ..model.weights import gathered
from ..ops.quantized.learned import ActivationScales


def with_learned_scales(net: Net, model: nn.Module) -> Net:
    """``net`` with each scale that the model learns at its present value."""
    module = next((x for x in model.children() if isinstance(x, ActivationScales)), None)
    if module is None:
        return net
    scales = dict(zip(module.initial.tolist(), module.at(gathered(module.log_factor)).tolist(), strict=True))
    if not all(1e-30 < scale < math.inf for scale in scales.values()):
        raise MNNError("a learned activation scale is zero, NaN or infinite")

    def described(item: TensorDescribe) -> TensorDescribe:
        info = item.quant_info
        return replace(item, quant_info=info and replace(info, scale=scales.get(info.scale, info.scale)))

    def layer(op: Op) -> Op:
        if not isinstance(op.main, Convolution2D) or (quan := op.main.quan_parameter) is None:
            return op
        source, target = (scales.get(scale, scale) for scale in (quan.scale_in, quan.scale_out))
        return replace(
            op, main=replace(op.main, quan_parameter=replace(quan, scale_in=source, scale_out=target))
        )

    return replace(
        net,
        oplists=list(map(layer, net.oplists)),
        extra_tensor_describe=list(map(described, net.extra_tensor_describe)),
    )
