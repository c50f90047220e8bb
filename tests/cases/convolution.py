import numpy as np
import torch
import torch.nn.functional as F

from mnn_torch.format.schema import (
    Convolution2D,
    Convolution2DCommon,
    Convolution3D,
    Convolution3DCommon,
    DataFormat,
    OpType,
    PadMode,
    Reshape,
    TensorConvertInfo,
)
from mnn_torch.format.weights import encode_conv
from tests.cases.case import Case, const, floats, given

SAME, VALID = PadMode.SAME, PadMode.VALID
CONV, DEPTHWISE = OpType.Convolution, OpType.ConvolutionDepthwise
DECONV, DECONV_DEPTHWISE = OpType.Deconvolution, OpType.DeconvolutionDepthwise
IMAGE, OTHER = floats(2, 6, 7, 8), floats(3, 6, 10, 9)


def common(kernel=(3, 2), stride=(1, 1), dilation=(1, 1), **fields):
    pairs = {"kernel": kernel, "stride": stride, "dilate": dilation}
    sizes = {f"{name}_{axis}": pair[i] for name, pair in pairs.items() for i, axis in enumerate("yx")}
    return Convolution2DCommon(**sizes, **fields)


def table(inputs=6, outputs=5, **fields):
    c = common(**{"input_count": inputs, "output_count": outputs} | fields)
    weight = floats(outputs * inputs // c.group * c.kernel_y * c.kernel_x, seed=1)
    return Convolution2D(common=c, weight=weight, bias=floats(outputs, seed=2))


def row(op, label, p, *operands, layout="NC4HW4", full=False, **options):
    if not operands:
        operands, options = [IMAGE], {"resized": [OTHER]} | options
    return Case(op, p, list(operands), layout, label=label, parity_only=not full, **options)


def with_torch(function):
    return lambda *arrays: function(*map(torch.tensor, arrays)).numpy()


GEOMETRIES = {
    "pad": {"pad_y": 1, "pad_x": 2, "stride": (2, 1)},
    "pads": {"pads": (1, 0, 2, 3), "stride": (2, 3)},
    "dilated": {"dilation": (2, 3), "pad_y": 2, "relu": True},
    "valid": {"pad_mode": VALID, "stride": (2, 2), "relu6": True},
    "valid-with-pads": {"pad_mode": VALID, "pad_y": 1, "pad_x": 1},
    "same": {"pad_mode": SAME},
    "same-strided": {"pad_mode": SAME, "stride": (2, 3)},
    "same-dilated": {"pad_mode": SAME, "kernel": (3, 3), "dilation": (2, 2)},
    "same-sparse": {"pad_mode": SAME, "kernel": (1, 2), "stride": (4, 5)},
    "same-pointwise": {"pad_mode": SAME, "kernel": (1, 1), "stride": (2, 2)},
}
FULL = {(CONV, "same-strided"), (DEPTHWISE, "dilated"), (DECONV, "same-strided"), (DECONV_DEPTHWISE, "pad")}
CRASHES = {(DEPTHWISE, "same-sparse"), (DECONV_DEPTHWISE, "pads")}
DEPTH = {"outputs": 6, "group": 6}


def rounding_table(**fields):
    """An old file's layer that quantises its own input."""
    p = table(**fields)
    p = encode_conv(p, p.weight, "int8", symmetric=True)
    quan = p.quan_parameter
    quan.has_scale_int, quan.quant_scale, quan.a_min, quan.a_max_or_bits = True, 100.0, -90, 80
    return p


def fully_connected(layout):
    """What the converter makes of a matrix product with a constant."""

    def build(graph, x):
        own = DataFormat[layout]
        dims = (-1, 1, 1, 6) if layout == "NHWC" else (-1, 6, 1, 1)
        x = graph.op(OpType.Reshape, Reshape(dims=dims, dim_type=own), x)
        x = graph.op(OpType.ConvertTensor, TensorConvertInfo(source=own, dest=DataFormat.NC4HW4), x)
        pixels = graph.op(CONV, table(kernel=(1, 1), relu=True), x)
        y = graph.op(OpType.ConvertTensor, TensorConvertInfo(source=DataFormat.NC4HW4, dest=own), pixels)
        return graph.op(OpType.Reshape, Reshape(dims=(-1, 5), dim_type=own), y), pixels

    return build


def sizes_only(**fields):
    return Convolution2D(common=common(**fields))


def shaped(label, height, width, *, stored=True, **fields):
    shape = (const if stored else given)([2, height, width, 5])
    p = table(stride=(2, 2), has_output_shape=True, **fields)
    return row(DECONV, f"shape-{label}", p, IMAGE, shape, full=label == "same")


def dilation(label, full=False, **fields):
    """MNN pads every item of a batch but the first with zeros, so it gets them one at a time."""
    p = table(**DEPTH, **fields)

    def reference(x):
        items = (row(OpType.Dilation2D, label, p, item[None], layout="NCHW") for item in x)
        return np.concatenate([item.expected()[0] for item in items])

    return row(OpType.Dilation2D, label, p, layout="NCHW", full=full, reference=reference)


def volume(op, label, batch=2, reference=None, full=False, **fields):
    settings = {"kernels": (2, 3, 2), "strides": (1, 2, 2), "dilates": (1, 1, 1), "pads": (1, 1, 0)} | fields
    c = Convolution3DCommon(input_count=4, output_count=6, **settings)
    p = Convolution3D(common=c, weight=floats(4 * 6 * 12 // c.group, seed=1), bias=floats(6, seed=2))
    if reference:
        function = reference
        reference = with_torch(lambda x: function(x, torch.tensor(p.weight), torch.tensor(p.bias)))
    x, resized = floats(batch, 4, 4, 5, 6), [floats(batch, 4, 5, 7, 8)]
    return row(op, label, p, x, layout="NCHW", full=full, resized=resized, reference=reference)


GROUPED = table(outputs=4, group=2, stride=(2, 2))
SPARSE, CUT = table(**GEOMETRIES["same-sparse"], **DEPTH), table(**GEOMETRIES["pads"], **DEPTH)
MULTIPLIED = table(outputs=12, group=6)
WEIGHT, BIAS = floats(5, 6, 3, 2, seed=1), floats(5, seed=2)
TRANSPOSED, PER_CHANNEL = floats(6, 5, 3, 2, seed=1), floats(6, 1, 3, 2, seed=1)


def stored(function, p, shape, **settings):
    weight, bias = torch.tensor(p.weight).view(shape), torch.tensor(p.bias)
    return with_torch(lambda x: function(x, weight, bias, **settings))


CASES = [
    *(
        row(op, label, table(**fields, **extra), full=(op, label) in FULL)
        for label, fields in GEOMETRIES.items()
        for op, extra in ((CONV, {}), (DEPTHWISE, DEPTH), (DECONV, {}), (DECONV_DEPTHWISE, DEPTH))
        if (op, label) not in CRASHES
    ),
    *(
        row(op, label, table(**fields, **extra), x, layout=layout)
        for label, layout, x, fields in (
            ("", "NCHW", IMAGE, {}),
            ("", "NHWC", floats(2, 7, 8, 6), {}),
            ("rank-3", "NC4HW4", floats(2, 6, 9), {"kernel": (3, 1), "stride": (2, 1), "pad_y": 1}),
            ("rank-2", "NC4HW4", floats(2, 6), {"kernel": (1, 1)}),
        )
        for op, extra in ((CONV, {}), (DEPTHWISE, DEPTH), (DECONV, {}))
    ),
    *(row(CONV, f"groups-count-{n}", table(outputs=4, group=2, input_count=n)) for n in (0, 3, 6)),
    row(CONV, "rounds-input", rounding_table(), full=True, straight_through=True, tolerance=1e-4),
    row(DEPTHWISE, "ignores-rounding", rounding_table(**DEPTH)),
    *(
        row(
            CONV,
            "linear",
            fully_connected(tag),
            floats(4, 6),
            layout=tag,
            full=tag == "NCHW",
            resized=[floats(3, 6)],
        )
        for tag in ("NCHW", "NHWC")
    ),
    row(
        CONV, "given", sizes_only(output_count=5, pad_y=1), IMAGE, given(WEIGHT, "NCHW"), given(BIAS, "NCHW")
    ),
    row(CONV, "const", sizes_only(output_count=5, relu=True), IMAGE, const(WEIGHT), const(BIAS), full=True),
    row(
        CONV,
        "unsized",
        sizes_only(pad_mode=SAME, stride=(2, 2)),
        IMAGE,
        given(WEIGHT, "NCHW"),
        reference=with_torch(lambda x, w: F.conv2d(F.pad(x, [0, 0, 1, 1]), w, stride=2)),
    ),
    row(DEPTHWISE, "given", sizes_only(output_count=6, group=6), IMAGE, given(PER_CHANNEL, "NCHW")),
    row(
        DECONV,
        "given",
        sizes_only(output_count=5, stride=(2, 2)),
        IMAGE,
        given(TRANSPOSED, "NCHW"),
        const(BIAS),
    ),
    row(DECONV_DEPTHWISE, "const", sizes_only(output_count=6, group=6), IMAGE, const(PER_CHANNEL)),
    row(DECONV, "out-pads", table(stride=(2, 3), pad_y=1, out_pads=(1, 2))),
    row(DECONV, "long-out-pads", table(stride=(2, 1), out_pads=(3, 2))),
    shaped("same", 13, 16, pad_mode=SAME),
    shaped("longer", 19, 21, pad_mode=SAME),
    shaped("valid", 16, 17, pad_mode=VALID),
    shaped("given", 14, 15, stored=False, pad_mode=SAME),
    shaped("unset", 0, 0),
    # MNN crashes, or reads past the weights or the input, in these four.
    row(
        DEPTHWISE,
        "same-sparse",
        SPARSE,
        IMAGE,
        reference=lambda x: row(CONV, "", SPARSE, x).expected(),
    ),
    row(
        DECONV_DEPTHWISE,
        "pads",
        CUT,
        reference=lambda x: stored(F.conv_transpose2d, CUT, (6, 1, 3, 2), stride=(2, 3), groups=6)(x)[
            ..., 1:-2, :-3
        ],
    ),
    row(
        DECONV,
        "groups",
        GROUPED,
        reference=stored(F.conv_transpose2d, GROUPED, (6, 2, 3, 2), stride=2, groups=2),
    ),
    row(DEPTHWISE, "multiplier", MULTIPLIED, reference=stored(F.conv2d, MULTIPLIED, (12, 1, 3, 2), groups=6)),
    volume(OpType.Convolution3D, "", full=True, relu=True),
    volume(OpType.Convolution3D, "pads", pads=(0, 1, 1, 1, 2, 0), dilates=(2, 1, 2)),
    volume(
        OpType.Convolution3D,
        "groups",
        group=2,
        reference=lambda x, w, b: F.conv3d(x, w.view(6, 2, 2, 3, 2), b, (1, 2, 2), (1, 1, 0), groups=2),
    ),
    volume(
        OpType.Convolution3D,
        "same",
        pad_mode=SAME,
        strides=(1, 1, 1),
        pads=(),
        reference=lambda x, w, b: F.conv3d(F.pad(x, [0, 1, 1, 1, 0, 1]), w.view(6, 4, 2, 3, 2), b),
    ),
    volume(OpType.ConvTranspose3D, "", full=True),
    volume(OpType.ConvTranspose3D, "pads", pads=(0, 1, 1, 1, 2, 0), out_pads=(0, 1, 1), relu6=True),
    dilation("same", pad_mode=SAME, stride=(2, 1), full=True),
    row(OpType.Dilation2D, "valid", table(**DEPTH, pad_mode=VALID, dilation=(2, 2)), layout="NCHW"),
    dilation("pad", pad_y=1),
    row(OpType.Im2Col, "", sizes_only(stride=(2, 1), pad_y=1), layout="NCHW", full=True),
    row(OpType.Im2Col, "pads", sizes_only(pads=(1, 0, 2, 1)), layout="NCHW"),
    row(
        OpType.Im2Col,
        "dilated",
        sizes_only(dilation=(2, 2)),
        layout="NCHW",
        reference=with_torch(lambda x: torch.cat(list(F.unfold(x, (3, 2), 2)), 1)),
    ),
    row(
        OpType.Col2Im,
        "",
        sizes_only(stride=(2, 1), pads=(1, 0, 2, 1)),
        floats(2, 12, 12),
        const([5, 4]),
        layout="NCHW",
        full=True,
        resized=[floats(3, 12, 12)],
    ),
    row(OpType.Col2Im, "given", sizes_only(), floats(1, 12, 9), np.array([5, 4]), layout="NCHW"),
    row(
        OpType.Col2Im,
        "dilated",
        sizes_only(dilation=(2, 2)),
        floats(12, 4),
        const([6, 4]),
        layout="NCHW",
        reference=with_torch(lambda x, _: F.fold(x[None], (6, 4), (3, 2), 2)),
    ),
    row(
        OpType.Conv2DBackPropFilter,
        "",
        sizes_only(stride=(2, 1), pad_y=1),
        IMAGE,
        floats(2, 5, 4, 7),
        full=True,
        resized=[OTHER, floats(3, 5, 5, 8)],
    ),
    row(
        OpType.Conv2DBackPropFilter,
        "depthwise",
        sizes_only(group=6, pad_mode=SAME),
        IMAGE,
        floats(2, 6, 7, 8, seed=1),
    ),
]
