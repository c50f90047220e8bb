"""Hand-built int8 layers and annotated graphs."""

import numpy as np

from mnn_torch.format.schema import (
    Convolution2D,
    Convolution2DCommon,
    DataType,
    IDSTQuan,
    OpType,
    QuantizedFloatParam,
    TensorDescribe,
    TensorQuantInfo,
)
from mnn_torch.format.weights import encode_conv
from tests.cases.case import floats, ints


def common(inputs, outputs, kernel=3, group=1, **fields):
    sizes = {"kernel_x": kernel, "kernel_y": kernel, "pad_x": kernel // 2, "pad_y": kernel // 2}
    return Convolution2DCommon(input_count=inputs, output_count=outputs, group=group, **sizes | fields)


def count(c):
    return c.output_count * c.input_count // c.group * c.kernel_x * c.kernel_y


def integer_bias(c, top=127, **fields):
    """A layer of the first quantiser, which maps codes to codes."""
    spread = top * (count(c) / c.output_count) ** 0.5
    fixed = QuantizedFloatParam(
        weight=ints(count(c), low=-top, high=top + 1, dtype=np.int8),
        bias=ints(c.output_count, low=-2000, high=2000),
        scale=floats(c.output_count, low=0.5, high=1.5) / np.float32(spread),
        **fields,
    )
    return Convolution2D(common=c, symmetric_quan=fixed)


def float_bias(c, bits=8, symmetric=True, scales=(0.0, 0.0), **fields):
    """A layer with weights and a bias in real units."""
    weight = floats(count(c)) / np.float32((count(c) / c.output_count) ** 0.5)
    quan = IDSTQuan(scale_in=scales[0], scale_out=scales[1])
    p = Convolution2D(common=c, bias=floats(c.output_count) / 4, quan_parameter=quan)
    p = encode_conv(p, weight, bits, symmetric=symmetric)
    p.symmetric_quan = QuantizedFloatParam(**fields)
    return p


def cast(*scales, **fields):
    return QuantizedFloatParam(tensor_scale=np.array(scales, np.float32), **fields)


def between_casts(kind, table, zeros=(0, 0)):
    """A row's graph: FloatToInt8, the op and Int8ToFloat."""

    def build(graph, x):
        codes = graph.op(OpType.FloatToInt8, cast(90.0, zero_point=zeros[0]), x)
        codes = graph.op(kind, table, codes, name="layer")
        return graph.op(OpType.Int8ToFloat, cast(0.02, zero_point=zeros[1]), codes)

    return build


def annotated(*grids):
    """A net's fields that give tensor ``i`` the ``i``-th (scale, zero), or nothing for None."""
    return {
        "extra_tensor_describe": [
            TensorDescribe(index=i, quant_info=TensorQuantInfo(*grid, -127.0, 127.0, DataType.DT_INT8))
            for i, grid in enumerate(grids)
            if grid
        ]
    }
