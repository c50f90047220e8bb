"""TFLite's quantised ops. Each row ends in a Dequantize, so that it can allow one step."""

import numpy as np

from mnn_torch.format import schema
from mnn_torch.format.schema import (
    DataType,
    Dequantize,
    FusedActivation,
    ModeFormat,
    OpType,
    PadMode,
    PoolPadType,
    QuantizedParam,
    QuantizeMode,
)
from tests.cases.case import Case, const, floats, ints
from tests.importer.quantized import tflite
from tests.importer.quantized.records import common

X, Y, W, OUT = (0.02, 120), (0.03, 90), (0.004, 131), (0.04, 100)
RELU6 = FusedActivation.kTfLiteActRelu6
ONE_STEP = 1 / 128


def pixels(*shape, seed=0):
    return ints(*shape, low=0, high=256, seed=seed, dtype=np.uint8)


def grid(pair):
    return QuantizedParam(scale=pair[0], zero_point=pair[1])


def lite(pair, kind=DataType.DT_QUINT8):
    return Dequantize(input_quantized_param=grid(pair), model_format=ModeFormat.TFLITE, type=kind)


def row(kind, table, operands, reference, tolerance=ONE_STEP, layout="NHWC", **options):
    def build(graph, *inputs):
        return graph.op(OpType.Dequantize, lite((1.0, 0)), graph.op(kind, table, *inputs, name="layer"))

    def expected(*arrays):
        if layout == "NHWC":
            return reference(*arrays).astype(np.float32)
        return reference(*(x.transpose(0, 2, 3, 1) for x in arrays)).transpose(0, 3, 1, 2).astype(np.float32)

    options |= {"reference": expected, "tolerance": tolerance, "straight_through": True}
    return Case(kind, build, operands, layout, **options)


def convolution(
    kind, outputs, stride=1, dilation=1, activation=0, mode=PadMode.SAME, layout="NHWC", **options
):
    depthwise = kind != OpType.TfQuantizedConv2D
    weight = pixels(1, 3, 3, outputs) if depthwise else pixels(outputs, 3, 3, 5)
    bias = ints(outputs, low=-3000, high=3000)
    steps = {"stride_x": stride, "stride_y": stride, "dilate_x": dilation, "dilate_y": dilation}
    table = schema.TfQuantizedConv2D(
        common=common(
            0, outputs, group=outputs if depthwise else 1, pad_x=0, pad_y=0, pad_mode=mode, **steps
        ),
        weight=(weight if depthwise else weight.transpose(1, 2, 3, 0)).reshape(-1),
        bias=bias,
        biasflag=True,
        activation_type=FusedActivation(activation),
        model_format=ModeFormat.TFLITE,
        input_quantized_param=grid(X),
        filter_quantized_param=grid(W),
        output_quantized_param=grid(OUT),
    )
    fields = {"padding": int(mode == PadMode.VALID), "fusedActivationFunction": int(activation)}
    fields |= {"strideW": stride, "strideH": stride, "dilationWFactor": dilation, "dilationHFactor": dilation}
    fields |= {"depthMultiplier": outputs // 5} if depthwise else {}
    name, settings = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D") if depthwise else ("CONV_2D", "Conv2D")

    def reference(x):
        inputs = [(x, *X), (weight, *W), (bias, X[0] * W[0], 0)]
        return tflite.run(name, (f"{settings}Options", fields), inputs, OUT, stored=(1, 2))

    x = pixels(2, 8, 7, 5) if layout == "NHWC" else pixels(2, 5, 8, 7)
    return row(kind, table, [x], reference, layout=layout, **options)


def pool(kind, mode, limits=(0, 255), **options):
    sizes = {"kernel_x": 3, "kernel_y": 2, "stride_x": 2, "stride_y": 2, "pad_type": mode}
    table = getattr(schema, kind.name)(
        output_activation_min=limits[0], output_activation_max=limits[1], **sizes
    )
    fields = {"padding": int(mode == PoolPadType.VALID), "strideW": 2, "strideH": 2}
    fields |= {"filterWidth": 3, "filterHeight": 2, "fusedActivationFunction": int(limits[0] > 0)}
    name = "AVERAGE_POOL_2D" if kind == OpType.QuantizedAvgPool else "MAX_POOL_2D"

    def reference(x):
        return tflite.run(name, ("Pool2DOptions", fields), [(x, *X)], X)

    return row(kind, table, [pixels(2, 7, 8, 5)], reference, 0, **options)


def add(activation, other, **options):
    def reference(x, y):
        settings = "AddOptions", {"fusedActivationFunction": int(activation)}
        return tflite.run("ADD", settings, [(x, *X), (y, *Y)], OUT)

    table = schema.QuantizedAdd(FusedActivation(activation), grid(X), grid(Y), grid(OUT))
    return row(OpType.QuantizedAdd, table, [pixels(2, 3, 4, 5), other], reference, **options)


def softmax(*shape, **options):
    def reference(x):
        return tflite.run("SOFTMAX", ("SoftmaxOptions", {"beta": 1.5}), [(x, *X)], (1 / 256, 0))

    table = schema.QuantizedSoftmax(beta=1.5, input_scale=X[0])
    return row(OpType.QuantizedSoftmax, table, [pixels(*shape)], reference, **options)


def span(mode, kind):
    return Dequantize(input_quantized_param=QuantizedParam(), mode=mode, type=kind)


def ranged(mode, kind, x, **options):
    return Case(OpType.Dequantize, span(mode, kind), [x, *ENDS], label=f"{mode.name}-{kind.name}", **options)


def signed(table, label, *ends):
    """MNN's Python binding takes no int8 arrays, so the codes are stored."""

    def build(graph, x, *inputs):
        return graph.op(OpType.BinaryOp, schema.BinaryOp(), x, graph.op(OpType.Dequantize, table, *inputs))

    operands = [floats(2, 3, 4), const(BYTES), *ends]
    return Case(OpType.Dequantize, build, operands, label=label, parity_only=True)


def concatenation(x, y):
    return tflite.run("CONCATENATION", ("ConcatenationOptions", {"axis": 3}), [(x, *X), (y, *Y)], X)


def logistic(x):
    return tflite.run("LOGISTIC", None, [(x, *X)], (1 / 256, 0))


BYTES = ints(2, 3, 4, low=-128, high=128, dtype=np.int8)
ENDS = const(np.float32([-1.3])), const(np.float32([2.1]))
PAIR = [pixels(2, 3, 4, 5), pixels(2, 3, 4, 2)]
CASES = [
    convolution(OpType.TfQuantizedConv2D, 6, stride=2, resized=[pixels(3, 9, 10, 5)]),
    convolution(OpType.TfQuantizedConv2D, 3, 1, 2, RELU6, PadMode.VALID, "NC4HW4", parity_only=True),
    convolution(OpType.QuantizedDepthwiseConv2D, 5, activation=RELU6),
    convolution(OpType.QuantizedDepthwiseConv2D, 10, stride=2, label="multiplier", parity_only=True),
    # The converter of 3.6.1 gives TFLite's table this type.
    convolution(OpType.DepthwiseConvInt8, 5, activation=2, label="uint8", parity_only=True),
    pool(OpType.QuantizedAvgPool, PoolPadType.SAME, resized=[pixels(3, 9, 11, 5)]),
    pool(OpType.QuantizedAvgPool, PoolPadType.VALID, (120, 255), label="relu", parity_only=True),
    pool(OpType.QuantizedMaxPool, PoolPadType.SAME, (120, 255)),
    add(0, pixels(2, 3, 4, 5, seed=1)),
    add(RELU6, const(pixels(5), "NHWC"), label="broadcast", parity_only=True),
    softmax(4, 7),
    softmax(2, 3, 4, 5, label="rank-4", parity_only=True),
    row(
        OpType.QuantizedLogistic,
        schema.QuantizedLogistic(grid(X), grid((1 / 256, 0))),
        [pixels(2, 3, 4, 5)],
        logistic,
    ),
    row(
        OpType.QuantizedConcat,
        schema.QuantizedConcat(
            axis=3, input_scale=(X[0], Y[0]), input_zero_point=(X[1], Y[1]), output_quantized_param=grid(X)
        ),
        PAIR,
        concatenation,
        label="rescaled",
    ),
    Case(OpType.QuantizedConcat, schema.QuantizedConcat(axis=-1), PAIR, "NHWC"),
    Case(OpType.Dequantize, lite(X), [pixels(2, 3, 4)], tolerance=0, resized=[pixels(3, 5, 2)]),
    signed(lite((0.1, -7), DataType.DT_QINT8), "int8"),
    *(ranged(mode, DataType.DT_QUINT8, pixels(2, 3, 4)) for mode in QuantizeMode),
    *(signed(span(mode, DataType.DT_QINT8), f"{mode.name}-int8", *ENDS) for mode in QuantizeMode),
    ranged(QuantizeMode.SCALED, DataType.DT_QINT32, ints(2, 3, low=-(2**30), high=2**30), parity_only=True),
]
