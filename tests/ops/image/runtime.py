"""``MNN.CVImageProcess``, to be called in the oracle's child process. This module does not import torch."""

import numpy as np

FORMATS = ["RGBA", "RGB", "BGR", "GRAY", "BGRA", "YCrCb", "YUV", "HSV", "XYZ", "BGR555", "BGR565"]
FORMATS += ["YUV_NV21", "YUV_NV12", "YUV_I420", "HSV_FULL"]
CHANNELS = {"RGBA": 4, "BGRA": 4, "GRAY": 1, "BGR555": 2, "BGR565": 2}


def converter(source_size, size, matrix, **options):
    """A function that converts one image, and a function that reads the (height, width, channels) result."""
    import MNN

    dest = options.get("dest_format", "RGB")
    config = {
        "sourceFormat": FORMATS.index(options.get("source_format", "RGB")),
        "destFormat": FORMATS.index(dest),
        "filterType": ["nearest", "bilinear", "bicubic"].index(options.get("filter", "bilinear")),
        "wrap": ["clamp", "zero", "repeat"].index(options.get("wrap", "clamp")),
        "mean": tuple(np.resize(options.get("mean", 0.0), 4).astype(float).tolist()),
        "normal": tuple(np.resize(options.get("normal", 1.0), 4).astype(float).tolist()),
    }
    process, transform = MNN.CVImageProcess(config), MNN.CVMatrix()
    transform.write(np.ravel(matrix).astype(float).tolist())
    process.setMatrix(transform)
    process.setPadding(options.get("padding_value", 0))
    shape = (1, *size, CHANNELS.get(dest, 3))
    kind, dtype = (MNN.Halide_Type_Uint8, "u1") if options.get("uint8") else (MNN.Halide_Type_Float, "f4")
    out = MNN.Tensor(shape, kind, np.zeros(shape, dtype), MNN.Tensor_DimensionType_Tensorflow)
    return (
        lambda image: process.convert(image.ctypes.data, source_size[1], source_size[0], 0, out),
        lambda: np.array(out.getNumpyData()).reshape(shape[1:]),
    )


def convert(image, source_size, size, matrix, **options):
    run, read = converter(source_size, size, matrix, **options)
    run(np.concatenate([image.ravel(), np.zeros(64, np.uint8)]))  # Vector loads read past the last pixel.
    return read()


def convert_with(statements, image, size):
    """Run Python text that sets up ``process``, and convert one 3-channel image to floats with it."""
    import MNN

    scope, shape = {"MNN": MNN}, (1, *size, 3)
    exec(statements, scope)
    out = MNN.Tensor(shape, MNN.Halide_Type_Float, np.zeros(shape, "f4"), MNN.Tensor_DimensionType_Tensorflow)
    scope["process"].convert(image.ctypes.data, image.shape[1], image.shape[0], 0, out)
    return np.array(out.getNumpyData()).reshape(shape[1:])
