"""Getting back the tensor between a layer and the activation that the converter fused into it."""

from collections.abc import Collection
from dataclasses import replace

from ..format.builder import NetBuilder
from ..format.schema import BinaryOp, Net, Op, OpType, Relu, Relu6, Usage
from ..graph.traits import Trait, has


def activates(op: Op) -> bool:
    """Whether an activation was fused into ``op``."""
    common = getattr(op.main, "common", None) if has(op.type, Trait.CONVOLVES) else None
    return bool(getattr(op.main, "activation_type", 0) or (common and (common.relu or common.relu6)))


def unfused(net: Net, names: Collection[str]) -> Net:
    """``net`` with a tensor for each of these names that only a layer with a fused activation still has.

    An int8 layer rounds only once, after its activation, so it stays as it is.
    """
    written = {net.tensor_name[index] for op in net.oplists for index in op.output_indexes}
    wanted = set(names) - written
    if not wanted or net.usage == Usage.INFERENCE_STATIC:
        return net
    quantised = {item.index for item in net.extra_tensor_describe if item.quant_info}
    b = NetBuilder(net)
    b.ops = []
    for op in net.oplists:
        p = op.main
        is_float = "Int8" not in op.type.name and "Quantized" not in op.type.name
        if not (op.name in wanted and activates(op) and is_float and quantised.isdisjoint(op.output_indexes)):
            b.ops.append(op)
            continue
        wanted.remove(op.name)
        before = b.tensors.index(op.name) if op.name in b.tensors else b.tensor(op.name)
        if isinstance(p, BinaryOp):
            plain, clips = replace(p, activation_type=0), False
        else:
            plain, clips = replace(p, common=replace(p.common, relu=False, relu6=False)), p.common.relu6
        b.ops.append(replace(op, main=plain, output_indexes=(before,)))
        kind, table = (OpType.ReLU6, Relu6()) if clips else (OpType.ReLU, Relu())
        b.write(op.output_indexes, kind, table, before, name=f"{op.name}__activation")
    return b.net() if len(b.ops) > len(net.oplists) else net
