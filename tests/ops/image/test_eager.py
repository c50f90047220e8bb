"""The quick paths of plain calls on the CPU, beside the definition that every tracer and device runs."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from mnn_torch import ops
from mnn_torch.ops.image import eager
from mnn_torch.support import tracing
from tests.ops.image.samples import assert_same, mnn, pixels, random_matrix

COLOURS = {"source_format": "BGR", "mean": (103.9, 116.8, 123.7), "normal": (0.017, 1 / 255, -0.5)}


@pytest.fixture
def by_definition(monkeypatch):
    def call(function, *args):
        with monkeypatch.context() as patch:
            patch.setattr(eager, "applies", lambda *_: False)
            return function(*args)

    return call


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def matrices(kinds, source, size, seed=0):
    rng = np.random.default_rng(seed)
    return torch.tensor(np.stack([random_matrix(rng, kind, source, size) for kind in kinds])).float()


@pytest.mark.parametrize("wrap", ["clamp", "zero"])
@pytest.mark.parametrize("size", [(224, 224), (130, 700)], ids=str)
def test_batches_of_many_pieces_match_mnn(size, wrap, threads):
    images, m = pixels(3, 240, 320, 3), matrices(["affine", "perspective", "round"], (240, 320), size)
    options = {"wrap": wrap, "padding_value": 114, **COLOURS}
    expected = torch.stack(
        [mnn(image, size, matrix, **options) for image, matrix in zip(images, m, strict=True)]
    )
    for x in (images, images.float(), images.half()):
        assert_same(ops.image_process(x, size, matrix=m, **options), expected)
    planar = images.permute(0, 3, 1, 2).contiguous()
    assert_same(
        ops.image_process(planar, size, matrix=m, layout="NCHW", **options), expected.permute(0, 3, 1, 2)
    )


@pytest.mark.parametrize("matrix", ["stretch", "letterbox", "center_crop"])
def test_a_list_of_new_sizes_matches_mnn(matrix, threads):
    sizes = np.random.default_rng(0).integers(2, [500, 1500], (6, 2)).tolist()
    images, options = [pixels(*size, 3) for size in sizes], {"wrap": "zero", "padding_value": 7, **COLOURS}
    process = ops.ImageProcess((200, 224), matrix=matrix, output_layout="NCHW", **options)
    expected = [mnn(x, (200, 224), process.matrix_for(x.shape[:2]), **options) for x in images]
    assert_same(process(images).permute(0, 2, 3, 1), torch.stack(expected))


def test_a_source_too_large_for_float32_indices():
    image, matrix = pixels(4200, 4200, 1), [[0.9, 0.3, 4150], [-0.3, 0.9, 4170], [0, 0, 1]]
    options = {"source_format": "GRAY", "dest_format": "GRAY"}
    assert_same(
        ops.image_process(image, 40, matrix=matrix, **options), mnn(image, (40, 40), matrix, **options)
    )


def test_an_output_that_is_all_padding():
    for matrix in ([[1, 0, 500], [0, 1, 0]], [[1, 0, 0], [0, 1, -500]], [[1, 0.1, 500], [0, 1, 0]]):
        y = ops.image_process(pixels(9, 9, 3), 6, matrix=matrix, wrap="zero", padding_value=5)
        assert y.unique().tolist() == [5]


def test_a_matrix_that_is_not_finite_spoils_its_own_image_alone(by_definition):
    x, m = pixels(3, 9, 11, 3), torch.eye(3).repeat(3, 1, 1)
    m[0, 0, 2], m[1, 1, 2] = torch.nan, torch.inf
    process = ops.ImageProcess((9, 11))
    assert_close(process(x, m), by_definition(process, x, m), rtol=0, atol=0, equal_nan=True)
    assert_same(process(x, m)[2], x[2].float())


@pytest.mark.parametrize("wrap", ["clamp", "zero"])
@pytest.mark.parametrize(
    ("options", "size"),
    [
        (COLOURS, (150, 300)),
        ({"dest_format": "GRAY"}, (9, 14)),
        ({"source_format": "GRAY", "output_layout": "NCHW"}, (9, 14)),
        ({"source_format": "RGBA", "dest_format": "BGR"}, (9, 14)),
    ],
    ids=["pieces", "converted", "repeated", "dropped"],
)
def test_gradients_are_the_definitions(options, size, wrap, by_definition, threads):
    """Some pixels lie outside 0 to 255, and the identity puts points on the last row and column."""
    channels = {"GRAY": 1, "RGBA": 4}.get(options.get("source_format"), 3)
    x = (torch.rand(3, 8, 13, channels) * 300 - 20).requires_grad_()
    m = torch.cat([matrices(["affine", "perspective"], (8, 13), size), torch.eye(3)[None]]).requires_grad_()
    process = ops.ImageProcess(size, wrap=wrap, **options)
    for inputs in ((x, m), (x.detach(), m[0]), (x, m.detach())):
        sources = [item for item in inputs if item.requires_grad]
        actual, expected = process(*inputs), by_definition(process, *inputs)
        assert_same(actual, expected)
        weights = torch.rand_like(expected)
        for got, wanted in zip(
            *(torch.autograd.grad(y, sources, weights) for y in (actual, expected)), strict=True
        ):
            assert_close(got, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())


def test_higher_and_batched_derivatives_are_the_definitions(by_definition):
    process = ops.ImageProcess((3, 4), **COLOURS)
    inputs = pixels(1, 5, 6, 3).float(), matrices(["affine"], (5, 6), (3, 4))
    for derivative in (
        lambda: torch.autograd.functional.jacobian(process, inputs, vectorize=True),
        lambda: torch.autograd.functional.hvp(lambda *x: process(*x).square().sum(), inputs, inputs)[1],
    ):
        assert_close(derivative(), by_definition(derivative), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("matrix", ["letterbox", [[0.9, 0.3, 1], [-0.3, 0.9, 4]]], ids=["upright", "rotated"])
def test_an_engine_gets_constant_points_and_plain_ops(matrix):
    process, x = ops.ImageProcess((7, 300), matrix=matrix, wrap="zero", **COLOURS), pixels(2, 20, 31, 3)
    with tracing.freezing():
        graph = make_fx(process, tracing_mode="fake", _allow_non_fake_inputs=True)(x)
    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    assert len(calls) < 200, "the walk is in the graph"
    assert "mnn_torch" not in graph.code
    assert_same(graph(x), process(x))
