"""ImageProcess against ``MNN.CVImageProcess``."""

import numpy as np
import pytest
import torch

from mnn_torch import ops
from tests.ops.image.samples import IDENTITY, assert_same, image_in, mnn, pixels, random_matrix

KINDS = ["stretch", "round", "upright", "tilted", "affine", "perspective"]
PLAIN = ["RGB", "BGR", "RGBA", "BGRA", "GRAY"]
DERIVED = ["YCrCb", "YUV", "XYZ", "HSV", "HSV_FULL", "BGR555", "BGR565"]
SCALING = {"mean": (103.9, 116.8, 123.7, 10.0), "normal": (0.017, 1 / 255, -0.5, 2.0)}


def trials(kind, count=8):
    """Source sizes, output sizes and matrices. Every fourth output is wider than one of MNN's runs."""
    rng = np.random.default_rng(KINDS.index(kind))
    for trial in range(count):
        source, size = rng.integers(2, 90, (2, 2)).tolist()
        if trial % 4 == 3:
            source[1], size = int(rng.integers(300, 2000)), [9, int(rng.integers(513, 1200))]
        yield source, size, random_matrix(rng, kind, source, size)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrap", ["clamp", "zero"])
@pytest.mark.parametrize(
    ("filter", "source_format", "dest_format"),
    [
        ("bilinear", "BGR", "RGB"),
        ("bilinear", "GRAY", "GRAY"),
        ("nearest", "BGR", "RGB"),
        ("nearest", "GRAY", "GRAY"),
        ("nearest", "BGRA", "RGBA"),
    ],
)
def test_sampling_is_identical(kind, wrap, filter, source_format, dest_format):
    options = dict(source_format=source_format, dest_format=dest_format, wrap=wrap, filter=filter, **SCALING)
    for source, size, matrix in trials(kind):
        image = image_in(source_format, *source)
        expected = mnn(image, size, matrix, padding_value=114, **options)
        for x, m in ((image, matrix), (image.float(), matrix), (image, torch.tensor(matrix))):
            assert_same(ops.image_process(x, size, matrix=m, padding_value=114, **options), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrap", ["clamp", "zero"])
def test_four_channels_round_where_x86_truncates(kind, wrap):
    options = {"source_format": "RGBA", "dest_format": "BGRA", "wrap": wrap, "padding_value": 9}
    for source, size, matrix in trials(kind):
        image = image_in("RGBA", *source)
        actual = ops.image_process(image, size, matrix=matrix, **options)
        assert (actual - mnn(image, size, matrix, **options)).abs().max() <= 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrap", ["clamp", "zero"])
@pytest.mark.parametrize("source_format", ["YUV_NV21", "YUV_NV12"])
def test_camera_frames_are_identical(kind, wrap, source_format):
    for source, size, matrix in trials(kind):
        frame = image_in(source_format, *source).clamp(max=250)  # Brighter blues overflow on x86.
        options = {"source_format": source_format, "wrap": wrap, "padding_value": 30, "source_size": source}
        expected = mnn(frame, size, matrix, **options)
        for m in (matrix, torch.tensor(matrix)):
            assert_same(ops.image_process(frame, size, matrix=m, **options), expected)


def test_i420_is_sampled_as_nv21():
    luma, u, v = pixels(20 * 30).clamp(max=250), pixels(150, seed=1), pixels(150, seed=2)
    i420, nv21 = torch.cat([luma, u, v]), torch.cat([luma, torch.stack([v, u], 1).flatten()])
    matrix = [[1.3, 0.2, -2], [-0.1, 0.9, 1], [0, 0, 1]]
    actual = ops.image_process(i420.view(30, 30, 1), (17, 23), source_format="YUV_I420", matrix=matrix)
    assert_same(actual, mnn(nv21, (17, 23), matrix, source_size=(20, 30), source_format="YUV_NV21"))


def test_the_brightest_blue_does_not_overflow():
    frame = torch.full((3, 16, 1), 255, dtype=torch.uint8)
    assert (ops.image_process(frame, (2, 16), source_format="YUV_NV21")[..., 2] == 255).all()


@pytest.mark.parametrize("source_format", [*PLAIN, "YUV_NV21", "YUV_NV12", "YUV_I420"])
@pytest.mark.parametrize("dest_format", PLAIN)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_plain_format_pairs(source_format, dest_format, dtype):
    camera = source_format.startswith("YUV")
    image = image_in(source_format, 14, 22).clamp(max=250)
    # MNN writes nothing for an identity copy, and smears I420's chroma under any other matrix.
    matrix = IDENTITY if camera else [[1, 0, 1], [0, 1, 2], [0, 0, 1]]
    options = {"dest_format": dest_format, "dtype": dtype, **SCALING}
    x = image.view(21, 22, 1) if camera else image
    actual = ops.image_process(x, (11, 19), source_format=source_format, matrix=matrix, **options)
    if (source_format, dest_format) in (("RGB", "BGRA"), ("BGR", "RGBA")):  # MNN lacks these two.
        image, source_format = image.flip(-1), source_format[::-1]
    assert_same(actual, mnn(image, (11, 19), matrix, (14, 22), source_format=source_format, **options))


@pytest.mark.parametrize("source_format", ["RGB", "BGR"])
@pytest.mark.parametrize("dest_format", [*DERIVED, "GRAY"])
def test_colour_spaces(source_format, dest_format):
    corners = torch.cartesian_prod(*[torch.tensor([0, 1, 2, 127, 128, 253, 254, 255], dtype=torch.uint8)] * 3)
    image = torch.cat([corners[None], pixels(100, 512, 3)])
    options = {"source_format": source_format, "dest_format": dest_format}
    expected = mnn(image, (101, 512), IDENTITY, dtype=torch.uint8, **options)
    assert_same(ops.image_process(image, (101, 512), dtype=torch.uint8, **options), expected)
    assert_same(ops.image_process(image, (101, 512), mean=3, normal=2, **options), (expected - 3.0) * 2)


@pytest.mark.parametrize("matrix", ["stretch", "identity", "letterbox", "center_crop"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "NC4HW4"])
@pytest.mark.parametrize("output_layout", ["NHWC", "NCHW", None])
def test_named_matrices_in_batches_and_layouts(matrix, layout, output_layout):
    options = {"wrap": "zero", "padding_value": 7, "source_format": "BGR", **SCALING}
    process = ops.ImageProcess((24, 40), matrix=matrix, layout=layout, output_layout=output_layout, **options)
    for source in ((31, 17), (45, 131)):
        images = pixels(2, *source, 3)
        expected = torch.stack(
            [mnn(image, (24, 40), process.matrix_for(source), **options) for image in images]
        )
        actual = process(ops.convert_tensor(images, "NHWC", layout).contiguous())
        assert actual.is_contiguous()
        assert_same(ops.convert_tensor(actual, output_layout or layout, "NHWC"), expected)


@pytest.mark.parametrize("size", [(224, 224), (640, 640)])
def test_full_hd(size):
    image, process = pixels(1080, 1920, 3), ops.ImageProcess(size, source_format="BGR", **SCALING)
    matrix = np.diag([1920 / size[1], 1080 / size[0], 1])
    assert_same(process(image), mnn(image, size, matrix, source_format="BGR", **SCALING))


@pytest.mark.parametrize("scale", [(0.1, 0.1), (0.3, 1 / 6), (0.5, 0.5), (1, 0.1), (0.25, 0.3)], ids=str)
def test_enlargements_full_of_ties(scale):
    image, matrix = pixels(24, 30, 3), np.diag([*scale, 1])
    for dtype in (torch.uint8, torch.float32):
        options = {"wrap": "zero", "dtype": dtype, **SCALING}
        actual = ops.image_process(image, (201, 320), matrix=matrix, output_layout="NCHW", **options)
        assert_same(actual.permute(1, 2, 0), mnn(image, (201, 320), matrix, **options))


@pytest.mark.parametrize("source", [(1, 1), (1, 9), (9, 1), (2, 2)], ids=str)
def test_the_smallest_sources(source):
    image, process = pixels(*source, 3), ops.ImageProcess((7, 13))
    assert_same(process(image), mnn(image, (7, 13), process.matrix_for(source)))


def test_a_list_with_a_matrix_for_each_image():
    rng, images = np.random.default_rng(0), [pixels(20, 31, 3), pixels(44, 9, 3), pixels(1, 1, 3)]
    matrices = np.stack([random_matrix(rng, "affine", image.shape[:2], (12, 15)) for image in images])
    expected = torch.stack([mnn(image, (12, 15), m) for image, m in zip(images, matrices, strict=True)])
    assert_same(ops.ImageProcess((12, 15))(images, torch.tensor(matrices)), expected)
    assert_same(ops.ImageProcess((12, 15), matrix=torch.tensor(matrices[:, :2]))(images), expected)


def test_a_batch_with_a_matrix_for_each_image():
    rng, images = np.random.default_rng(0), pixels(3, 20, 31, 3)
    matrices = np.stack([random_matrix(rng, kind, (20, 31), (12, 15)) for kind in KINDS[-3:]])
    expected = [mnn(image, (12, 15), m, wrap="zero") for image, m in zip(images, matrices, strict=True)]
    assert_same(
        ops.image_process(images, (12, 15), matrix=torch.tensor(matrices), wrap="zero"), torch.stack(expected)
    )


@pytest.mark.parametrize(
    ("option", "refused", "meant"), [("filter", "bicubic", "nearest"), ("wrap", "repeat", "clamp")]
)
def test_refused_names_say_what_mnn_runs(option, refused, meant):
    image, matrix = pixels(9, 8, 3), [[1.3, 0, -4], [0, 0.7, 5], [0, 0, 1]]
    actual = ops.image_process(image, (10, 12), matrix=matrix, **{option: meant})
    assert_same(actual, mnn(image, (10, 12), matrix, **{option: refused}))
    with pytest.raises(ValueError, match=f"runs {refused.upper()} as {meant}"):
        ops.ImageProcess((10, 12), **{option: refused})
