"""Which tensors of a file are its inputs and outputs."""

from .schema import Net, Op, OpType, Usage


def input_ops(net: Net) -> list[Op]:
    """The ``Input`` ops, in the order in which a model takes its arguments."""
    return [op for op in net.oplists if op.type == OpType.Input]


def output_names(net: Net) -> list[str]:
    """The declared outputs or, without any, the tensors but inputs that are written and then never read.

    That includes constants, as in MNN's Module API. A static model is for its Session API, which omits them.
    """
    written = {index for op in net.oplists for index in op.output_indexes}
    known = {net.tensor_name[index] for index in written}
    if declared := [name for name in net.output_name if name in known]:
        return declared
    constants = (OpType.Const, OpType.TrainableParam) if net.usage == Usage.INFERENCE_STATIC else ()
    unread: set[int] = set()
    for op in net.oplists:
        unread.difference_update(op.input_indexes)
        if op.type not in (OpType.Input, *constants):
            unread.update(op.output_indexes)
    return [net.tensor_name[index] for index in sorted(unread)]


def is_snapshot(net: Net) -> bool:
    """Whether the file holds weights alone, as MNN's training tools write them."""
    return all(op.type in (OpType.Const, OpType.TrainableParam) for op in net.oplists)
