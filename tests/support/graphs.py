"""Building small ``.mnn`` files by hand."""

import numpy as np

from mnn_torch.format import write
from mnn_torch.format.schema import DataFormat, DataType, Input, Net, Op, OpType
from mnn_torch.format.weights import make_blob

DATA_TYPES = {
    "float32": DataType.DT_FLOAT,
    "int32": DataType.DT_INT32,
    "uint8": DataType.DT_UINT8,
    "int8": DataType.DT_INT8,
}


def narrow(data):
    """An array of a type that MNN has."""
    data = np.asarray(data)
    return data.astype(
        {"float64": np.float32, "int64": np.int32, "bool": np.int32}.get(data.dtype.name, data.dtype)
    )


class Graph:
    """Collects ops. Tensors are passed around by name."""

    def __init__(self):
        self.ops, self.tensors = [], []
        self.fields = {}
        """Further fields of the net, such as its subgraphs."""

    def op(self, kind, table=None, *inputs, name=None, outputs=1, **fields):
        """Add an op, and return its output's name or a list of them."""
        name = name or f"{kind.name.lower()}{len(self.ops)}"
        names = [name] if outputs == 1 else [f"{name}:{i}" for i in range(outputs)]
        ids = tuple(range(len(self.tensors), len(self.tensors) + outputs))
        reads = tuple(self.tensors.index(x) for x in inputs)
        self.tensors += names
        self.ops.append(
            Op(type=kind, main=table, name=name, input_indexes=reads, output_indexes=ids, **fields)
        )
        return name if outputs == 1 else names

    def input(self, name, shape, layout="NCHW", dtype="float32"):
        table = Input(dims=tuple(shape), dtype=DATA_TYPES[np.dtype(dtype).name], dformat=DataFormat[layout])
        return self.op(OpType.Input, table, name=name)

    def const(self, data, layout="NCHW", name=None):
        return self.op(OpType.Const, make_blob(narrow(data), DataFormat[layout]), name=name)

    def net(self, *outputs, **fields):
        return Net(
            oplists=self.ops, tensor_name=self.tensors, output_name=list(outputs), **self.fields | fields
        )

    def file(self, *outputs, **fields):
        return write(self.net(*outputs, **fields))
