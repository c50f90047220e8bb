"""The emulated device departs from the CPU where it says that it does. Otherwise the rest proves nothing."""

import pytest
import torch
import torch.nn.functional as F

from mnn_torch.checking.metrics import relative_error
from mnn_torch.checking.precision import full_precision

from .backends import REAL

pytestmark = pytest.mark.skipif(bool(REAL), reason="the device is real")


def test_it_does_not_mix_with_the_host(device):
    x = torch.arange(3.0).to(device)
    assert (x + x).tolist() == [0, 2, 4]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()


def test_cuda_divides_by_a_number_through_its_reciprocal(cuda):
    x = torch.tensor([41.0]).to(cuda)
    assert (x / 41).floor().item() == 0
    assert (x / x).floor().item() == 1


def test_cuda_convolves_in_tf32(cuda):
    x, weight = torch.randn(1, 8, 5, 5), torch.randn(4, 8, 3, 3)
    assert 1e-5 < relative_error(F.conv2d(x.to(cuda), weight.to(cuda)), F.conv2d(x, weight)) < 1e-2
    with full_precision():
        assert relative_error(F.conv2d(x.to(cuda), weight.to(cuda)), F.conv2d(x, weight)) == 0


def test_each_has_its_autocast(device, request):
    x = torch.rand(3, 1, 4).to(device)
    with torch.autocast(device.type, torch.float16):
        assert (x[0] @ x[0].T).dtype == torch.float16
        assert x.half().exp().dtype == torch.float32
        narrows_recurrence = torch.nn.GRU(4, 2).to(device)(x)[0].dtype == torch.float16
    assert narrows_recurrence == (request.node.callspec.id == "cuda")


@pytest.mark.parametrize("device", ["mps"], indirect=True)
def test_mps_has_no_float64(device):
    x = torch.rand(2).to(device)
    for convert in (x.double, lambda: x.to("cpu", torch.float64)):
        with pytest.raises(TypeError, match="float64"):
            convert()
    assert x.cpu().double().dtype == torch.float64
