import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mnn_torch import ops
from mnn_torch.format.schema import OpType, Scale
from tests.cases.case import Case, floats


@pytest.mark.parametrize("shape", [(3, 5), (2, 5, 7), (2, 5, 9, 7), (2, 5, 3, 4, 6)], ids=str)
def test_every_layout_and_storage_matches_mnn(shape):
    weight, bias = floats(5, seed=1), floats(5, seed=2)
    case = Case(OpType.Scale, Scale(scale_data=weight, bias_data=bias), [floats(*shape)], "NC4HW4")
    (x,), expected = case.inputs(), torch.tensor(case.expected()[0])
    weight, bias, nhwc = torch.tensor(weight), torch.tensor(bias), x.movedim(1, -1).contiguous()
    for actual in (
        ops.scale(x, weight, bias),
        ops.scale(nhwc.movedim(-1, 1), weight, bias, layout="NC4HW4"),
        ops.scale(nhwc, weight, bias, layout="NHWC").movedim(-1, 1),
    ):
        assert_close(actual, expected, rtol=0, atol=2e-7)


def test_starts_as_the_identity():
    x = torch.rand(2, 3, 4)
    assert torch.equal(ops.Scale(3)(x), x)
    assert list(ops.Scale(3).state_dict()) == ["weight", "bias"]
    assert list(ops.Scale(3, bias=False).state_dict()) == ["weight"]


@pytest.mark.parametrize("affine", [True, False])
def test_from_batchnorm(affine):
    norm, x = nn.BatchNorm2d(3, eps=0.1, affine=affine).double(), torch.rand(4, 3, 5, 6).double()
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    norm(3 * x + 1)
    assert_close(ops.Scale.from_batchnorm(norm)(x), norm.eval()(x))
    assert_close(ops.Scale.from_batchnorm(norm, layout="NHWC")(x.movedim(1, -1)), norm(x).movedim(1, -1))


def test_vmap_over_the_bias_alone():
    x, weight, biases = torch.rand(2, 3, 4), torch.rand(3), torch.rand(5, 3)
    actual = torch.vmap(lambda bias: ops.scale(x, weight, bias))(biases)
    assert_close(actual, x * weight[:, None] + biases[:, None, :, None])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.Scale(0), "channels must be at least 1, got 0"),
        (lambda: ops.Scale(2.5), "channels must be an integer, got 2.5"),
        (lambda: ops.Scale(3, layout="CHW"), "layout must be one of .* got 'CHW'"),
        (lambda: ops.Scale(3)(torch.zeros(2, 1, 4)), r"\(N, 3, ...\), got \(2, 1, 4\)"),
        (lambda: ops.Scale(1)(torch.zeros(2, 3, 4)), r"\(N, 1, ...\), got \(2, 3, 4\)"),
        (lambda: ops.Scale(3, layout="NHWC")(torch.zeros(2, 3, 4)), r"\(N, ..., 3\), got \(2, 3, 4\)"),
        (lambda: ops.Scale(3)(torch.zeros(3)), r"got \(3,\)"),
        (lambda: ops.scale(torch.zeros(2, 3), torch.ones(3), torch.ones(1)), r"shape \(3,\), got \(1,\)"),
        (
            lambda: ops.Scale.from_batchnorm(nn.BatchNorm1d(3, track_running_stats=False)),
            "running statistics",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("storage", [torch.contiguous_format, torch.channels_last], ids=str)
def test_training_on_large_images(layout, storage):
    """It takes a kernel of its own on the CPU."""
    x = torch.randn(3, 29, 31, 29).contiguous(memory_format=storage).requires_grad_()
    weight, bias = (torch.randn(29, requires_grad=True) for _ in range(2))
    shape = (29, 1, 1) if layout == "NCHW" else (29,)
    sides = ops.scale(x, weight, bias, layout=layout), x * weight.view(shape) + bias.view(shape)
    torch.testing.assert_close(*sides)
    gradient = torch.rand_like(x)
    found = [torch.autograd.grad(y.relu_(), (x, weight, bias), gradient) for y in sides]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
