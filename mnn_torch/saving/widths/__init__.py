"""Giving a layer of a file another width: its own record here, and the ops after it in :mod:`.following`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from ...format.errors import MNNError, printable
from ...format.schema import (
    Blob,
    Convolution2D,
    InnerProduct,
    Net,
    Op,
    OpType,
    PRelu,
    QuantizedFloatParam,
    Scale,
    Usage,
)
from ...format.weights import make_blob
from ...graph.traits import Trait, has
from ...model.module import Model
from ...ops.quantized.rounding import FloatToInt8, Int8ToFloat
from .following import Following
from .settings import with_settings
from .source import source_graph
from .tracks import Changes

Layer = nn.Conv2d | nn.ConvTranspose2d | nn.Linear
Cast = FloatToInt8 | Int8ToFloat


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
    if has(op.type, Trait.DEPTHWISE) and not inputs == outputs == groups:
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


def with_cast_scale(op: Op, cast: Cast) -> Op:
    """A cast whose record has the one scale of ``cast``, if it has one. MNN reads past a short list."""
    p, scale = op.main, cast.scale.float().cpu().numpy().reshape(-1)
    if not isinstance(p, QuantizedFloatParam) or len(scale) > 1:
        return op
    zeros = p.floatzeros[:1] if len(set(p.floatzeros.tolist())) < 2 else cast.zero.cpu().numpy().reshape(-1)
    return replace(op, main=replace(p, tensor_scale=scale, floatzeros=zeros))


def with_cast_scales(net: Net, model: Model) -> Net:
    """The same for every cast of the model."""
    ops = list(net.oplists)
    for layer in model.layers:
        if isinstance(cast := getattr(model, layer.identifier, None), Cast):
            ops[layer.position] = with_cast_scale(ops[layer.position], cast)
    return replace(net, oplists=ops)


def with_wider_reshapes(net: Net, model: Model) -> Net:
    """``net`` with the reshapes after each fully connected layer that was assigned another width."""
    pairs = enumerate(zip(model.source.net.oplists, net.oplists, strict=True))
    changed = {
        position: (_width(old), _width(new)) for position, (old, new) in pairs if _width(old) != _width(new)
    }
    if not changed:
        return net
    if net.usage == Usage.INFERENCE_STATIC:
        name = printable(net.oplists[min(changed)].name)
        raise MNNError(f"layer '{name}' changed width, but a static model fixes every shape")
    walk, changes = source_graph(model).walk, Changes()
    for position, (old, new) in changed.items():
        if walk.lowered[position][1][0].meta.shape[1:].numel() == old:
            # The next layer with weights ends this, and has been fitted by whoever assigned this one.
            found = Following(walk, [position], old, range(old), new - old, trusting=True).changes
            reshapes = {at for at in (*found.ops, *found.settings) if walk.ops[at].type == OpType.Reshape}
            changes.ops |= {at: op for at, op in found.ops.items() if at in reshapes}
            changes.settings |= {at: numbers for at, numbers in found.settings.items() if at in reshapes}
    return with_settings(net, walk, changes)


def _width(op: Op) -> int:
    return getattr(getattr(op.main, "common", op.main), "output_count", 0)
