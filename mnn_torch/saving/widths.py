"""Saving a convolution or linear layer that was replaced by one of another width."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from ..format.errors import MNNError
from ..format.schema import (
    Axis,
    Blob,
    Convolution2D,
    DataFormat,
    InnerProduct,
    Net,
    Op,
    OpType,
    PRelu,
    QuantizedFloatParam,
    Reshape,
    Scale,
    Usage,
)
from ..format.weights import make_blob
from ..model.module import Model
from ..ops.quantized.rounding import Int8ToFloat

Layer = nn.Conv2d | nn.ConvTranspose2d | nn.Linear

_DEPTHWISE = (OpType.ConvolutionDepthwise, OpType.DeconvolutionDepthwise)
_KEEPING_WIDTH = (
    *(OpType.ConvertTensor, OpType.Squeeze, OpType.Reshape, OpType.Int8ToFloat, OpType.Scale),
    *(OpType.ReLU, OpType.ReLU6, OpType.PReLU, OpType.Sigmoid, OpType.TanH, OpType.UnaryOp, OpType.Softmax),
)


def widths(layer: Layer) -> tuple[int, int, int]:
    """Inputs, outputs and groups, from the weight, which may have been resized in place."""
    rows, columns = layer.weight.shape[:2]
    groups = getattr(layer, "groups", 1)
    return (
        (rows, columns * groups, groups)
        if isinstance(layer, nn.ConvTranspose2d)
        else (columns * groups, rows, groups)
    )


def with_widths(op: Op, layer: Layer) -> Op:
    """``op`` with the channel counts of ``layer``."""
    inputs, outputs, groups = widths(layer)
    p = op.main
    if isinstance(p, InnerProduct):
        return replace(op, main=replace(p, output_count=outputs, weight_size=inputs * outputs))
    assert isinstance(p, Convolution2D)
    assert p.common is not None
    if op.type in _DEPTHWISE and not inputs == outputs == groups:
        raise MNNError("the file's op is depthwise, so it needs as many inputs and outputs as groups")
    common = replace(p.common, input_count=inputs, output_count=outputs, group=groups)
    return replace(op, main=replace(p, common=common))


def with_count(op: Op, shape: Sequence[int]) -> Op:
    """A Scale, PReLU or Const that is ready for a weight of this shape."""
    p = op.main
    if isinstance(p, Scale):
        return replace(op, main=replace(p, channels=shape[0]))
    if isinstance(p, PRelu):
        return replace(op, main=replace(p, slope_count=shape[0]))
    if not isinstance(p, Blob):
        raise MNNError(f"an op of type {op.type.name} cannot change its width")
    return replace(op, main=make_blob(np.zeros(shape, np.float32), p.data_format))


def with_cast_scales(net: Net, model: Model) -> Net:
    """``net`` with the one scale of each Int8ToFloat that no longer has a scale for each channel."""
    ops = list(net.oplists)
    for layer in model.layers:
        cast, p = getattr(model, layer.identifier, None), ops[layer.position].main
        if isinstance(cast, Int8ToFloat) and isinstance(p, QuantizedFloatParam):
            scale = cast.scale.cpu().numpy().reshape(-1)
            if len(scale) == 1 and len(set(p.tensor_scale.tolist())) > 1:
                ops[layer.position] = replace(ops[layer.position], main=replace(p, tensor_scale=scale))
    return replace(net, oplists=ops)


def with_wider_reshapes(net: Net, model: Model) -> Net:
    """``net`` with each Reshape that names the old width of a fully connected layer naming the new one."""
    old_ops = model.source.net.oplists
    shapes = {layer.position: layer.outputs[0].shape for layer in model.layers if layer.outputs}
    patches: dict[int, int] = {}
    for position, (op, old) in enumerate(zip(net.oplists, old_ops, strict=True)):
        if position in shapes and (width := _width(op)) != _width(old):
            if net.usage == Usage.INFERENCE_STATIC:
                raise MNNError(f"layer '{op.name}' changed width, but a static model fixes every shape")
            if [size for size in shapes[position][1:] if size != 1] in ([], [_width(old)]):
                users = (
                    i for i in _reshapes_after(net, position) if shapes.get(i, ())[-1:] == (_width(old),)
                )
                patches |= dict.fromkeys(users, width)
    if not patches:
        return net
    ops, net = net.oplists, replace(net, oplists=[], tensor_name=list(net.tensor_name))
    for position, op in enumerate(ops):
        patched = _ending_in(net, op, len(shapes[position]), patches[position]) if position in patches else op
        net.oplists.append(patched)
    return net


def _width(op: Op) -> int:
    return getattr(getattr(op.main, "common", op.main), "output_count", 0)


def _reshapes_after(net: Net, position: int) -> Iterator[int]:
    carrying = set(net.oplists[position].output_indexes)
    for index, op in enumerate(net.oplists[position + 1 :], position + 1):
        if carrying.intersection(op.input_indexes[:1]):
            if op.type == OpType.Reshape:
                yield index
            if op.type in _KEEPING_WIDTH:
                carrying.update(op.output_indexes)


def _ending_in(net: Net, reshape: Op, rank: int, width: int) -> Op:
    """``reshape`` with ``width`` as its last size. The ops that compute its shape are appended to ``net``."""
    if len(reshape.input_indexes) == 1 and isinstance(reshape.main, Reshape):
        return replace(reshape, main=replace(reshape.main, dims=(*reshape.main.dims[:-1], width)))

    def add(kind: OpType, table: object, *inputs: int) -> int:
        name = f"{reshape.name}__width_{len(net.tensor_name)}"
        index = len(net.tensor_name)
        net.tensor_name.append(name)
        op = Op(type=kind, main=table, name=name, input_indexes=inputs, output_indexes=(index,))
        net.oplists.append(replace(op, default_dimention_format=reshape.default_dimention_format))
        return index

    def number(value: int) -> int:
        return add(OpType.Const, make_blob(np.array([value], np.int32), DataFormat.NCHW))

    data, shape = reshape.input_indexes
    leading = [add(OpType.SliceTf, None, shape, number(0), number(rank - 1))] if rank > 1 else []
    return replace(reshape, input_indexes=(data, add(OpType.Concat, Axis(axis=0), *leading, number(width))))
