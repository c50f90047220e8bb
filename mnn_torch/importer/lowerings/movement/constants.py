"""Stored tensors, and which of them are learned."""

from ....format.schema import Blob, OpType
from ....format.weights import blob_array
from ...builder import Builder
from ...learning.roles import is_parameter
from ...registry import lowers
from ...specs import layout_of
from ...values import Value


@lowers(OpType.Const, OpType.TrainableParam)
def const(b: Builder, p: Blob) -> Value:
    data = blob_array(p)
    x = b.stored_constant(data, layout_of(p.data_format))
    return b.as_weight(x) if b.context.is_snapshot or is_parameter(b.uses, b.op, data) else x
