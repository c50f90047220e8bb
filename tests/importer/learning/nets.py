"""Small files with one kind of stored number each."""

import numpy as np
import torch

from mnn_torch.format.schema import (
    CastParam,
    Convolution2D,
    Convolution2DCommon,
    DataFormat,
    DataType,
    OpType,
    QuantizedFloatParam,
    TensorConvertInfo,
)
from tests.support.graphs import Graph
from tests.support.subgraphs import binary


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def codes(*shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(1).integers(limits.min, limits.max + 1, shape).astype(dtype)


def converted(graph, x, source, dest):
    return graph.op(
        OpType.ConvertTensor, TensorConvertInfo(source=DataFormat[source], dest=DataFormat[dest]), x
    )


def conv(graph, x, weight, bias=None, name="conv", kind=OpType.Convolution, **common):
    """A convolution on NCHW tensors. Like the converter, it writes zeros for a missing bias."""
    weight = np.asarray(weight, np.float32)
    outputs, inputs = weight.shape[1::-1] if kind == OpType.Deconvolution else weight.shape[:2]
    sizes = {"output_count": outputs, "input_count": inputs * common.get("group", 1)}
    sizes |= {"kernel_y": weight.shape[2], "kernel_x": weight.shape[3]}
    bias = np.zeros(outputs, np.float32) if bias is None else bias
    table = Convolution2D(common=Convolution2DCommon(**sizes | common), weight=weight.ravel(), bias=bias)
    y = graph.op(kind, table, converted(graph, x, "NCHW", "NC4HW4"), name=name)
    return converted(graph, y, "NC4HW4", "NCHW")


def after_a_layer(channels=3, size=(5, 6)):
    """A graph, and the result of its first layer, which is named "stem"."""
    graph = Graph()
    x = graph.input("x", (1, 3, *size))
    return graph, conv(graph, x, noise(channels, 3, 1, 1, seed=7), noise(channels, seed=8), "stem")


def to_float(graph, x):
    return graph.op(OpType.Cast, CastParam(src_t=DataType.DT_INT8, dst_t=DataType.DT_FLOAT), x)


def dequantised(graph, q, scale, offset):
    """The weight ``(q + 128) * scale + offset``, under the name "w"."""
    shifted = binary(graph, "ADD", to_float(graph, graph.const(q, name="q")), graph.const(128.0))
    scaled = binary(graph, "MUL", shifted, graph.const(scale, name="step"))
    binary(graph, "ADD", scaled, graph.const(offset, name="low"))
    graph.ops[-1].name = "w"
    return graph.tensors[-1]


def embedding(form):
    """A file that looks rows up in a quantised table, and that table in real numbers."""
    graph, q = Graph(), codes(10, 8, dtype=np.uint8)
    ids = graph.input("x", (1, 5), dtype="int32")

    def rows(table, name=None):
        return graph.op(OpType.GatherV2, None, graph.const(table, name=name), ids, graph.const(0))

    y, scale = rows(q, "table"), np.float32(0.0216695)
    if form == "Int8ToFloat":
        table = QuantizedFloatParam(tensor_scale=scale.reshape(1), floatzeros=np.float32([98 - 128]))
        y = converted(
            graph,
            graph.op(OpType.Int8ToFloat, table, converted(graph, y, "NCHW", "NC4HW4")),
            "NC4HW4",
            "NCHW",
        )
    else:
        scale = np.abs(noise(10, 1)) / 50 if form == "scale per row" else scale
        y = binary(graph, "SUB", to_float(graph, y), graph.const(98.0))
        y = binary(graph, "MUL", y, rows(scale) if scale.ndim else graph.const(scale))
    return graph.file(y), (q.astype(np.float32) - 98) * scale


def training(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


def stepped(model, *inputs, rate=0.01):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    model(*inputs or model.example_inputs()).sin().sum().backward()
    optimizer.step()
    return model
