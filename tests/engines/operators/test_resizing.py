"""The resize that training takes on channels-last images, beside torch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mnn_torch import ops
from tests.engines.native.guards import guarded


def pair(size):
    ours = ops.Interp(size, coordinates="half_pixel")
    return ours, lambda x: F.interpolate(x.double(), size, mode="bilinear").float()


@pytest.mark.parametrize("channels", [16, 21, 32, 70, 131])
@pytest.mark.parametrize(
    ("source", "size"), [((9, 13), (6, 9)), ((5, 4), (11, 13)), ((1, 30), (3, 1))], ids=str
)
def test_values_and_gradients_are_torchs(channels, source, size):
    torch.manual_seed(0)
    flat = guarded(2 * channels * source[0] * source[1], torch.float32, at_end=channels % 2)
    x = flat.uniform_().view(2, *source, channels).permute(0, 3, 1, 2).requires_grad_()
    actual, expected = (function(x) for function in pair(size))
    assert type(actual.grad_fn).__name__ == "_BlendBackward"
    assert_close(actual, expected, rtol=0, atol=1e-5)
    weights = torch.rand(expected.shape)
    assert_close(*(torch.autograd.grad(y, x, weights) for y in (actual, expected)), rtol=0, atol=1e-4)


def test_higher_and_batched_derivatives_are_torchs():
    x = torch.rand(1, 16, 3, 4).contiguous(memory_format=torch.channels_last)
    for derivative in (
        lambda f: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f: torch.autograd.functional.hvp(lambda x: f(x).square().sum(), x, x)[1],
    ):
        assert_close(*map(derivative, pair((5, 3))), rtol=0, atol=1e-4)


def test_a_gradient_of_zeros_with_no_memory():
    x = torch.rand(1, 16, 3, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    (gradient,) = torch.autograd.grad(ops.Interp(5)(x).sgn().sum(), x)
    assert not gradient.any()
