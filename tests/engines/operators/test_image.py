"""ImageProcess's kernels, beside MNN and the definition that every other device runs."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from mnn_torch import ops
from mnn_torch.engines.native.code import calls, compiler
from mnn_torch.engines.native.code.target import AVX2, NEON, host
from mnn_torch.engines.native.kernels import unwarp, walk, warp
from mnn_torch.support import tracing
from tests.engines.native.guards import compile_guarded, guarded
from tests.ops.image.samples import assert_same, mnn, pixels, random_matrix

COLOURS = {"source_format": "BGR", "mean": (103.9, 116.8, 123.7), "normal": (0.017, 1 / 255, -0.5)}


@pytest.fixture
def by_definition(monkeypatch):
    def call(function, *args):
        with monkeypatch.context() as patch:
            patch.setattr(calls, "is_available", lambda: False)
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
def test_batches_match_mnn(size, wrap, threads):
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
        y = ops.image_process(pixels(9, 9, 3), 17, matrix=matrix, wrap="zero", padding_value=5)
        assert y.unique().tolist() == [5]


def test_a_matrix_that_is_not_finite_spoils_its_own_image_alone(by_definition):
    x, m = pixels(3, 9, 21, 3), torch.eye(3).repeat(3, 1, 1)
    m[0, 0, 2], m[1, 1, 2] = torch.nan, torch.inf
    process = ops.ImageProcess((9, 21))
    assert_close(process(x, m), by_definition(process, x, m), rtol=0, atol=0, equal_nan=True)
    assert_same(process(x, m)[2], x[2].float())


@pytest.mark.parametrize("wrap", ["clamp", "zero"])
@pytest.mark.parametrize(
    ("options", "size"),
    [
        (COLOURS, (150, 300)),
        ({"dest_format": "GRAY"}, (9, 19)),
        ({"source_format": "GRAY", "output_layout": "NCHW"}, (9, 19)),
        ({"source_format": "RGBA", "dest_format": "BGR"}, (9, 19)),
    ],
    ids=["large", "converted", "repeated", "dropped"],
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
    process = ops.ImageProcess((2, 17), **COLOURS)
    inputs = pixels(1, 5, 6, 3).float(), matrices(["affine"], (5, 6), (2, 17))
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


def rounding_mnn(image, size, matrix, options):
    """On x86, MNN truncates bilinear samples of four channels. One channel at a time, it rounds."""
    if (options["source_format"], options["filter"]) != ("RGBA", "bilinear"):
        return mnn(image, size, matrix, **options)
    planes = [image[..., "RGBA".index(name), None].contiguous() for name in options["dest_format"]]
    grey = options | {"source_format": "GRAY", "dest_format": "GRAY"}
    return torch.cat([mnn(plane, size, matrix, **grey) for plane in planes], 2)


def random_job(seed):
    """Pictures in any storage, settings, and matrices."""
    rng = np.random.default_rng(seed)
    source_format, dest_format = [
        ("GRAY", "GRAY"), ("BGR", "RGB"), ("RGBA", "BGRA"), ("RGBA", "BGR"), ("RGB", "GRAY"), ("GRAY", "RGB")
    ][seed % 6]  # fmt: skip
    source, size = rng.integers(2, 40, 2).tolist(), (int(rng.integers(1, 20)), int(rng.integers(16, 50)))
    x = pixels(2, *source, {"GRAY": 1, "RGBA": 4}.get(source_format, 3), seed=seed)
    x = x.float() if rng.random() < 0.5 else x
    options = {
        "source_format": source_format,
        "dest_format": dest_format,
        "filter": rng.choice(["bilinear", "bilinear", "nearest"]),
        "wrap": rng.choice(["clamp", "zero"]),
        "padding_value": 9,
    }
    m = matrices(rng.choice(["affine", "perspective", "round", "upright"], 2), source, size, seed)
    expected = torch.stack([rounding_mnn(a.byte(), size, b, options) for a, b in zip(x, m, strict=True)])
    x = x.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1) if rng.random() < 0.5 else x
    planar = rng.random() < 0.5
    process = ops.ImageProcess(size, output_layout="NCHW" if planar else "NHWC", **options)
    return process, x, m, expected.permute(0, 3, 1, 2) if planar else expected


@pytest.mark.parametrize("seed", range(24))
def test_any_storage_matches_mnn_between_forbidden_pages(seed):
    process, x, m, expected = random_job(seed)
    for at_end in (False, True):
        kept = guarded(x.numel(), x.dtype, at_end).as_strided(x.shape, x.stride()).copy_(x)
        assert_same(process(kept, m), expected)
    target = AVX2 if seed % 4 == 0 and host().triple.startswith("x86") and host().lanes >= 8 else host()
    run = compile_guarded(process, [x, m], target, threads=1 + seed % 3, at_end=bool(seed % 2))
    assert "Warp" in {type(step).__name__ for step in run.schedule.steps}
    assert_same(run(x, m)[0], expected)


def test_crops_of_one_expanded_picture_match_mnn():
    image, m = pixels(50, 60, 3), matrices(["affine"] * 3, (50, 60), (20, 33))
    for x in (image, image[5:40, 3:50]):
        expected = torch.stack([mnn(x.contiguous(), (20, 33), matrix) for matrix in m])
        assert_same(ops.image_process(x.expand(3, -1, -1, -1), (20, 33), matrix=m), expected)


def test_the_gradient_of_an_expanded_picture_is_the_sum_of_its_crops(by_definition):
    x, m = pixels(1, 9, 12, 3).float().requires_grad_(), matrices(["affine"] * 3, (9, 12), (5, 20))

    def gradient():
        y = ops.image_process(x.expand(3, -1, -1, -1), (5, 20), matrix=m)
        return torch.autograd.grad(y.square().sum(), x)

    assert_close(gradient(), by_definition(gradient), rtol=1e-5, atol=1e-2)


def test_tensors_whose_memory_does_not_hold_their_numbers():
    x = pixels(1, 9, 12, 3).float().requires_grad_()
    (gradient,) = torch.autograd.grad(ops.image_process(x, 20).sgn().sum(), x)
    assert not gradient.any()
    flagged = torch.complex(x, -x).detach()[..., :1].conj().imag
    options = {"source_format": "GRAY", "dest_format": "GRAY"}
    expected = mnn(x[0, ..., :1].byte(), (20, 20), np.diag([12 / 20, 9 / 20, 1]), **options)
    assert_same(ops.image_process(flagged, 20, **options)[0], expected)


def test_samples_go_straight_into_a_padded_tensor():
    process, x = ops.ImageProcess((9, 30), **COLOURS), pixels(2, 20, 31, 3)
    expected = torch.stack([mnn(a, (9, 30), process.matrix_for((20, 31)), **COLOURS) for a in x])
    margins = (0, 0, 1, 2, 3, 1)
    run = compile_guarded(lambda x: torch.nn.functional.pad(process(x), margins), [x])
    assert_same(run(x)[0], torch.nn.functional.pad(expected, margins))


def test_every_kernel_has_code_for_arm(monkeypatch):
    found = {}

    def kernel(emit, *settings):
        emit(routine := calls.Routine(NEON), *settings)
        found[emit.__name__] = compiler.assembly(routine.text(), NEON)
        return calls.kernel(emit, *settings)

    for module in (walk, warp, unwarp):
        monkeypatch.setattr(module, "kernel", kernel)
    x, m = pixels(2, 9, 9, 3).float().requires_grad_(), matrices(["affine"] * 2, (9, 9), (20, 20))
    ops.image_process(x, 20, matrix=m.requires_grad_()).sum().backward()
    assert len(found) == 3
    assert all(".4s" in text for text in found.values())
