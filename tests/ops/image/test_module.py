"""ImageProcess as a torch module: gradients, transforms, compilers, devices and errors."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mnn_torch import ops
from tests.ops.image.samples import assert_same, mnn, pixels

TURN = torch.tensor([[1.1317, 0.3141, -1.2718], [-0.2303, 0.8761, 1.1932], [0.011, -0.017, 1.0]])
SCALING = {"mean": (100, 110, 120), "normal": (0.01, 0.02, 0.03)}
SETUPS = {
    "stretch": {"source_format": "BGR", **SCALING},
    "letterbox": {"matrix": "letterbox", "wrap": "zero", "padding_value": 9, "output_layout": "NCHW"},
    "turn": {"matrix": TURN, "filter": "nearest", "dest_format": "HSV", "dtype": torch.uint8},
    "learned": {"matrix": nn.Parameter(TURN), "wrap": "zero", "dest_format": "GRAY"},
    "alpha": {"source_format": "RGBA", "filter": "nearest", "wrap": "zero"},
    "camera": {"source_format": "YUV_NV12", "matrix": "center_crop"},
}
each_setup = pytest.mark.parametrize("name", SETUPS)


def build(name):
    return ops.ImageProcess((7, 10), **copy.deepcopy(SETUPS[name]))


def images(name, batch=2, height=12, width=22, seed=0):
    return pixels(batch, height, width, {"camera": 1, "alpha": 4}.get(name, 3), seed=seed)


@pytest.mark.parametrize("wrap", ["clamp", "zero"])
@pytest.mark.parametrize(
    "options",
    [
        SCALING,
        {"filter": "nearest"},
        {"source_format": "YUV_I420"},
        *({"dest_format": name} for name in ("GRAY", "BGRA", "HSV", "YCrCb", "XYZ")),
    ],
    ids=str,
)
def test_smooth_mode_has_true_gradients(wrap, options):
    def function(x, matrix):
        return ops.image_process(x, (4, 5), matrix=matrix, wrap=wrap, smooth=True, dtype=x.dtype, **options)

    x = torch.rand(2, 6, 8, 1 if "source_format" in options else 3, dtype=torch.float64) * 100 + 80
    inputs = (x.requires_grad_(), torch.stack([TURN, TURN.inverse()]).double().requires_grad_())
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("dest_format", ["RGB", "GRAY", "XYZ"])
def test_smooth_mode_differs_by_roundings_only(dest_format):
    x, options = pixels(9, 12, 3), {"dest_format": dest_format, "wrap": "zero"}
    smooth = ops.image_process(x, (8, 8), matrix=TURN, smooth=True, **options)
    assert (smooth - mnn(x, (8, 8), TURN, dtype=torch.uint8, **options)).abs().max() < 1.5


def test_straight_through_gradients_are_those_of_grid_sample():
    x, matrix = pixels(2, 3, 9, 12).float().requires_grad_(), TURN[:2].clone().requires_grad_()
    points = torch.cartesian_prod(torch.arange(7.0), torch.arange(10.0)).flip(1).view(7, 10, 2)
    grid = (points @ matrix[:, :2].T + matrix[:, 2]) / torch.tensor([11, 8]) * 2 - 1
    expected = F.grid_sample(x, grid.expand(2, -1, -1, -1), padding_mode="border", align_corners=True)
    actual, weights = ops.image_process(x, (7, 10), matrix=matrix, layout="NCHW"), torch.randn(2, 3, 7, 10)
    assert_same(
        actual[0].permute(1, 2, 0), mnn(x[0].detach().byte().permute(1, 2, 0), (7, 10), matrix.detach())
    )
    wanted = torch.autograd.grad(expected, (x, matrix), weights)
    torch.testing.assert_close(
        torch.autograd.grad(actual, (x, matrix), weights), wanted, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("filter", ["bilinear", "nearest"])
def test_the_identity_has_a_slope_in_every_mode_of_differentiation(filter):
    ramp = (torch.arange(8) * 10).to(torch.uint8).view(1, 8, 1).expand(6, 8, 3)

    def level(matrix):
        return ops.image_process(ramp, (3, 3), matrix=matrix, filter=filter, dest_format="GRAY")[1, 1, 0]

    for derivative in (torch.func.grad, torch.func.jacfwd):
        assert derivative(level)(torch.eye(3))[0, 2] == pytest.approx(10)


@each_setup
def test_vmap_strides_and_copies(name):
    process, x = build(name), torch.stack([images(name), images(name, seed=1)])
    expected = torch.stack([process(batch) for batch in x])
    assert_same(torch.vmap(process)(x), expected)
    assert_same(process(x[0].transpose(1, 2).contiguous().transpose(1, 2)), expected[0])
    assert_same(process(F.pad(x[0], (0, 0, 1, 2))[:, :, 1:-2]), expected[0])
    assert_same(pickle.loads(pickle.dumps(process))(x[0]), expected[0])
    assert_same(process(x[0, :0]), expected[0, :0])


def test_vmap_over_matrices():
    process, x, matrices = build("letterbox"), images(""), torch.stack([TURN, TURN.inverse()])
    assert_same(torch.vmap(lambda m: process(x, m))(matrices), torch.stack([process(x, m) for m in matrices]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("matrix", ["stretch", TURN], ids=["stretch", "turn"])
def test_casting_changes_the_output_but_not_the_coordinates(dtype, matrix):
    process, x = ops.ImageProcess((7, 300), matrix=matrix, mean=128, normal=0.5), pixels(1, 9, 700, 3)
    expected = process(x).to(dtype)
    assert_same(process.to(dtype)(x), expected)
    assert_same(process(x.to(dtype)), expected)


def test_a_half_module_under_autocast_to_another_type():
    process, x = ops.ImageProcess((7, 10), dest_format="HSV").half(), pixels(1, 9, 12, 3)
    assert_same(torch.autocast("cpu", torch.bfloat16)(process)(x), process(x))


def test_state_holds_a_learned_matrix_only():
    assert not build("turn").state_dict()
    assert (
        list(build("learned").state_dict()) == list(dict(build("learned").named_parameters())) == ["matrix"]
    )


def test_tables_outlive_inference_mode_and_transforms():
    process, x = ops.ImageProcess((5, 13), wrap="zero"), pixels(1, 17, 19, 3).float()
    with torch.inference_mode():
        process(x)
    first = torch.func.grad(lambda x: process(x[:, 1:]).sum())(x)
    x.requires_grad_()
    assert torch.autograd.grad(process(x).sum(), x)[0].any()
    assert_same(torch.autograd.grad(process(x[:, 1:]).sum(), x)[0], first)


def test_threads_share_a_module():
    process, batches = ops.ImageProcess((60, 50)), [pixels(1, 80 + i % 3, 90, 3, seed=i) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(process, batches)), [process(x.float()) for x in batches])


@each_setup
def test_nothing_touches_the_host(name):
    class OnDevice(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            for x in tree_leaves((args, result)):
                assert not isinstance(x, torch.Tensor) or (x.is_meta and x.dtype != torch.float64), function
            return result

    process, x = build(name).to("meta"), images(name).float().to("meta").requires_grad_()
    with OnDevice():
        out = process(x)
        if out.is_floating_point():
            out.sum().backward()
    assert out.shape == build(name)(images(name)).shape


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), [("alpha", "aot_eager"), ("letterbox", "inductor")])
def test_compile_at_several_sizes(name, backend):
    torch.compiler.reset()
    process = build(name)
    compiled = torch.compile(process, fullgraph=True, backend=backend)
    for x in (images(name), images(name, 2, 9, 8), images(name, 2, 18, 6)):
        assert_same(compiled(x), process(x))


@pytest.mark.slow
def test_compile_the_function_with_gradients():
    def function(x, matrix):
        return ops.image_process([x], (7, 10), matrix=matrix, mean=1.5, wrap="zero")

    torch.compiler.reset()
    inputs = [x.float().requires_grad_() for x in (pixels(9, 12, 3), TURN.clone())]
    results = [f(*inputs) for f in (function, torch.compile(function, fullgraph=True, backend="aot_eager"))]
    assert_same(*results)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), inputs) for out in results))


@pytest.mark.slow
def test_export_and_onnx_at_a_second_size(tmp_path):
    name = "stretch"
    onnxruntime = pytest.importorskip("onnxruntime")
    free = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(build(name), (images(name),), dynamic_shapes=(free,))
    x = images(name, 3, 27, 14)
    expected = build(name)(x)
    assert not any("mnn_torch" in str(node.target) for node in program.graph.nodes)
    assert_same(program.module()(x), expected)
    torch.onnx.export(program, f=tmp_path / "image.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "image.onnx")
    assert_same(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (0, 4)}, r"size must be a positive \(height, width\), got \(0, 4\)"),
        ({"size": (2.5, 4)}, "size must be"),
        ({"source_format": "HSV"}, "source_format must be one of .* got 'HSV'"),
        ({"source_format": "GRAY", "dest_format": "HSV"}, "only from RGB or BGR"),
        ({"dest_format": "YUV_NV21"}, "dest_format must be one of"),
        ({"filter": "area"}, "filter must be one of"),
        ({"padding_value": 256}, "from 0 to 255, got 256"),
        ({"matrix": "fit"}, "matrix must be one of"),
        ({"matrix": np.eye(2)}, "3x3 or 2x3"),
        ({"matrix": torch.eye(4)}, r"3x3 or 2x3, or a batch of them, got \(4, 4\)"),
        ({"matrix": torch.full((3, 3), torch.nan)}, "finite"),
        ({"matrix": torch.ones(3, 3), "wrap": "zero"}, "has an inverse"),
        ({"mean": (1, 2)}, "one number or 3 for RGB"),
        ({"normal": nn.Parameter(torch.ones(3))}, "fixed setting"),
        ({"dtype": torch.int32}, "uint8 or a float type"),
        ({"dtype": torch.uint8, "smooth": True}, "needs a float dtype"),
        ({"output_layout": "CHW"}, "output_layout must be one of"),
        ({"source_size": (4, 4)}, "flat YUV"),
    ],
)
def test_bad_arguments_raise_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        ops.ImageProcess(**{"size": (4, 4)} | options)


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({}, pixels(1, 3, 8, 8), r"must be \(N, H, W, 3\) or \(H, W, 3\), got shape \(1, 3, 8, 8\)"),
        ({}, pixels(8, 3), "must be"),
        ({}, pixels(1, 0, 8, 3), "at least one pixel"),
        ({}, pixels(8, 8, 3).long(), "uint8 or float pixels, got torch.int64"),
        ({}, "photo.jpg", "got str"),
        ({}, [], "empty list"),
        ({"matrix": TURN.expand(3, 3, 3)}, pixels(2, 8, 8, 3), "2 images need one matrix or 2, got 3"),
        ({"source_format": "YUV_NV21"}, pixels(1, 8, 8, 1), "3H/2 rows"),
        ({"source_format": "YUV_NV21", "source_size": (3, 3)}, pixels(13), "has 17 values"),
    ],
)
def test_bad_images_raise_at_the_call(options, x, message):
    process = ops.ImageProcess((4, 4), **options)
    with pytest.raises((ValueError, TypeError), match=message):
        process(x)
