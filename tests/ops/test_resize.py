import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mnn_torch
from mnn_torch import ops
from mnn_torch.format.schema import CoordinateTransformationMode as Ctm
from mnn_torch.format.schema import Interp, OpType, Resize
from mnn_torch.ops.resizing import coordinates
from tests.cases.case import Case, const, floats, ints

MODES = {"nearest": 1, "bilinear": 2, "bicubic": 3, "nearest_round": 4}
COORDINATES = {
    "asymmetric": Ctm.Asymmetric,
    "align_corners": Ctm.AlignCorners,
    "half_pixel": Ctm.HalfPixels,
    "pytorch_half_pixel": Ctm.PytorchHalfPixels,
    "tf_half_pixel": Ctm.TensorflowHalfPixels,
}


def assert_every_path_matches(case, tolerance, **arguments):
    """Storage, dtype and the need for gradients each choose between implementations."""
    (x,), expected = case.inputs(), torch.tensor(case.expected()[0])
    for memory_format in (torch.contiguous_format, torch.channels_last):
        stored = x.contiguous(memory_format=memory_format)
        for variant in (stored, stored.clone().requires_grad_(), stored.double()):
            y = ops.interp(variant, **arguments)
            assert_close(y, expected.to(variant.dtype), rtol=0, atol=tolerance)
            assert y.is_contiguous(memory_format=memory_format) or 1 in x.shape[1:]
    y = ops.Interp(layout="NHWC", **arguments)(x.movedim(1, -1).contiguous())
    assert_close(y.movedim(-1, 1), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", MODES)
def test_random_sizes_match_mnn(mode, coordinates):
    random = np.random.default_rng([MODES[mode], COORDINATES[coordinates]])
    table = {"resize_type": MODES[mode], "ctm": COORDINATES[coordinates]}
    options = {"tolerance": 0 if "nearest" in mode else 2e-6, "mode": mode, "coordinates": coordinates}
    fixed = [
        (14, 1, 46, 3),
        (5, 3, 1, 1),
        (300, 3, 600, 12),
        (4, 400, 2, 100),
        (3, 6, 96, 6),
        (33, 33, 129, 129),
    ]
    for h, w, height, width in [*fixed, *random.integers(1, [400, 12, 400, 12], (3, 4)).tolist()]:
        x = floats(2, int(random.integers(2, 10)), h, w, low=0)
        case = Case(OpType.Interp, Interp(output_height=height, output_width=width, **table), [x])
        assert_every_path_matches(case, size=(height, width), **options)
    for scale in [(0.7, 2.0), (0.5, 3.0), tuple(random.uniform(0.3, 3, 2))]:
        x = floats(1, 5, 10, 91, low=0)
        case = Case(OpType.Interp, Interp(height_scale=scale[0], width_scale=scale[1], **table), [x])
        assert_every_path_matches(case, scale=scale, **options)
        case = Case(OpType.Interp, Interp(**table), [x, const([1, 1, *scale])])
        assert_every_path_matches(case, scale=scale, keep_scale=True, **options)


@pytest.mark.parametrize("seed", range(8))
def test_resize_matches_mnn(seed):
    random = np.random.default_rng(seed)
    x_scale, y_scale = random.integers(3, 30, 2) / 10
    x = floats(2, 3, *random.integers(1, 9, 2) * 10, low=0)
    case = Case(OpType.Resize, Resize(x_scale=x_scale, y_scale=y_scale), [x], "NC4HW4")
    (x,), expected = case.inputs(), torch.tensor(case.expected()[0])
    assert_close(ops.Resize(x_scale, y_scale)(x), expected, rtol=0, atol=2e-6)
    actual = ops.resize(x.movedim(1, -1), x_scale, y_scale, layout="NHWC")
    assert_close(actual, expected.movedim(1, -1), rtol=0, atol=2e-6)


def test_symbolic_sizes_are_the_float32_product(monkeypatch):
    """An array of sizes stands in for a symbol, and so tries the expression on all of them."""
    monkeypatch.setattr(coordinates, "is_static", lambda size: False)
    sizes = np.arange(1, 20_000)
    fractions = [a / b for b in (3, 7, 10, 100) for a in range(1, 4 * b, max(1, b // 15))]
    for scale in [*fractions, *np.random.default_rng(0).uniform(0.01, 4, 100), 0.001, 0.9999999]:
        expected = (sizes.astype(np.float32) * np.float32(scale)).astype(int)
        np.testing.assert_array_equal(coordinates.scaled_size(sizes, scale), expected, err_msg=str(scale))


def test_training_after_inference_and_forward_mode():
    module, x, tangent = ops.Resize(1.5, 2), torch.rand(1, 4, 6, 8), torch.rand(1, 4, 6, 8)
    with torch.inference_mode():
        module(x)
    with torch.autograd.forward_ad.dual_level():
        y = module(torch.autograd.forward_ad.make_dual(x, tangent))
        assert_close(torch.autograd.forward_ad.unpack_dual(y).tangent, module(tangent))
    module(x.requires_grad_()).sum().backward()
    assert x.grad.sum().item() == pytest.approx(4 * 12 * 12)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("channels", [3, 5])
def test_the_quick_paths_have_the_definitions_derivatives(mode, memory_format, channels):
    """``torch.func`` runs the definition. Shrinking leaves some inputs that no output reads."""
    module = ops.Interp((3, 11), mode=mode, coordinates="half_pixel")
    x = torch.rand(2, channels, 14, 5, dtype=torch.float64).contiguous(memory_format=memory_format)
    weights = torch.rand_like(module(x))
    (expected,) = torch.func.vjp(module, x)[1](weights)
    assert_close(torch.autograd.grad(module(x.requires_grad_()), x, weights)[0], expected)
    assert_close(torch.autograd.grad(module(x).mul_(2), x, weights)[0], 2 * expected)
    assert torch.autograd.gradcheck(module, x, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(module, x, fast_mode=True)


def test_empty_batch():
    for mode in MODES:
        assert ops.Interp((3, 9), mode=mode)(torch.zeros(0, 4, 5, 6)).shape == (0, 4, 3, 9)


def test_a_stored_batch_of_one_does_not_mix_samples():
    case = Case(OpType.Interp, Interp(resize_type=2), [floats(1, 3, 4, 5), const([1, 3, 6, 7])])
    x = floats(3, 3, 4, 5)
    whole = Case(OpType.Interp, Interp(resize_type=2), [x, const([3, 3, 6, 7])])
    assert_close(case.model()(torch.tensor(x)), torch.tensor(whole.expected()[0]))


X = torch.zeros(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.Interp(), "exactly one of size and scale"),
        (lambda: ops.Interp(4, 2.0), "exactly one of size and scale"),
        (lambda: ops.Interp((4, 0)), "size must be at least 1, got 0"),
        (lambda: ops.Interp(2.5), "size must be an integer, got 2.5"),
        (lambda: ops.Interp(scale=(1, float("nan"))), "scale must be positive and finite"),
        (lambda: ops.Interp(4, keep_scale=True), "keep_scale needs a scale"),
        (lambda: ops.Interp(4, mode="area"), "mode must be one of .* got 'area'"),
        (lambda: ops.Interp(4, coordinates="crop"), "coordinates must be one of"),
        (lambda: ops.Interp((4, 4, 4))(X), r"needs 5 axes, got shape \(2, 3, 4, 5\)"),
        (lambda: ops.Interp(4)(X[0, 0]), r"a spatial axis, got shape \(4, 5\)"),
        (lambda: ops.Interp(4)(X.byte()), "floating-point input, got torch.uint8"),
        (lambda: ops.Resize(-1, 2), "x_scale must be positive"),
        (lambda: ops.Resize(2, "2"), "y_scale must be a number"),
        (lambda: ops.Resize(2, 2)(X[0]), "4 axes in NCHW"),
        (lambda: ops.Resize(0.1, 1)(X), r"at least 1, got \[4, 5\] to \[4, 0\]"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("table", "operands", "message"),
    [
        (Interp(resize_type=5), [X.numpy()], "resizeType must be 1, 2, 3 or 4, got 5"),
        (Interp(resize_type=2), [X.numpy()], "scale must be positive"),
        (Interp(resize_type=2, ctm=Ctm.TensorflowCropAndResize), [X.numpy()], "TensorflowCropAndResize"),
        (Interp(resize_type=2), [X.numpy(), const([1, 2, 3])], "got 3 for 4 axes"),
        (Interp(resize_type=2), [X.numpy(), const([1, 1, -2.0, 2])], "scales must be positive"),
        (Interp(resize_type=2), [ints(2, 3, 4, 5), const([8, 8])], "floating-point input"),
    ],
)
def test_files_that_mean_nothing(table, operands, message):
    with pytest.raises(mnn_torch.MNNError, match=message):
        Case(OpType.Interp, table, operands).model()
