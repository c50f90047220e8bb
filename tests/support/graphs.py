"""Building small ``.mnn`` files by hand."""

import numpy as np

from mnn_torch.format import write
from mnn_torch.format.builder import NetBuilder
from mnn_torch.format.schema import DataFormat


def narrow(data):
    """An array of a type that MNN has."""
    data = np.asarray(data)
    return data.astype(
        {"float64": np.float32, "int64": np.int32, "bool": np.int32}.get(data.dtype.name, data.dtype)
    )


class Graph:
    """A :class:`NetBuilder` whose tensors are passed around by name."""

    def __init__(self):
        self.builder = NetBuilder()
        self.ops, self.tensors = self.builder.ops, self.builder.tensors
        self.fields = {}
        """Further fields of the net, such as its subgraphs."""

    def op(self, kind, table=None, *inputs, name=None, outputs=1, **fields):
        """Add an op, and return its output's name or a list of them."""
        reads = map(self.tensors.index, inputs)
        if outputs == 1:
            return self.tensors[self.builder.add(kind, table, *reads, name=name, **fields)]
        ids = self.builder.add_many(kind, table, *reads, count=outputs, name=name, **fields)
        return [self.tensors[i] for i in ids]

    def input(self, name, shape, layout="NCHW", dtype="float32"):
        return self.tensors[self.builder.input(name, shape, DataFormat[layout], dtype)]

    def const(self, data, layout="NCHW", name=None):
        return self.tensors[self.builder.const(narrow(data), DataFormat[layout], name=name)]

    def net(self, *outputs, **fields):
        return self.builder.net(output_name=list(outputs), **self.fields | fields)

    def file(self, *outputs, **fields):
        return write(self.net(*outputs, **fields))
