"""Which tensors of a file are its inputs and outputs."""

from .schema import Net, Op, OpType


def input_ops(net: Net) -> list[Op]:
    """The ``Input`` ops, in the order in which a model takes its arguments."""
    return [op for op in net.oplists if op.type == OpType.Input]


def output_names(net: Net) -> list[str]:
    """The declared outputs or, without any, the tensors that are computed and then never read."""
    written = {index for op in net.oplists for index in op.output_indexes}
    known = {net.tensor_name[index] for index in written}
    if declared := [name for name in net.output_name if name in known]:
        return declared
    unread: set[int] = set()
    for op in net.oplists:
        unread.difference_update(op.input_indexes)
        if op.type not in (OpType.Input, OpType.Const, OpType.TrainableParam):
            unread.update(op.output_indexes)
    return [net.tensor_name[index] for index in sorted(unread)]
