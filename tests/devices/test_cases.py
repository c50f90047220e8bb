"""Every row of the case table on a second device, against the CPU."""

import pytest
import torch

from mnn_torch.engines import cuda_graphs
from mnn_torch.format.schema import OpType
from tests.cases import each_case
from tests.support.checks import as_tuple, assert_matches
from tests.support.devices import assert_autocasts, forward_and_backward

from .models import on

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("exact")]


@each_case()
def test_device_matches_the_cpu(case, device):
    expected, expected_gradients = forward_and_backward(*on("cpu", case))
    actual, gradients = forward_and_backward(*on(device, case))
    assert all(x.device == device for x in (*actual, *gradients))
    # The emulated device sums in the CPU's order, so nothing excuses it. A real one sums in its own.
    tolerance = case.tolerance if device.type == "emu" else max(case.tolerance, 1e-4)
    assert_matches(actual, expected, tolerance)
    assert_matches(gradients, expected_gradients, max(case.tolerance, 1e-4))


@each_case(lambda case: not case.parity_only)
def test_autocast(case, device):
    assert_autocasts(*on(device, case), device)


@each_case(lambda case: not case.parity_only and not case.data_dependent)
@torch.no_grad()
def test_cuda_graph(case, cuda):
    model, inputs = on(cuda, case)
    try:
        replay = cuda_graphs.record(lambda *x: as_tuple(model(*x)), inputs)
    except cuda_graphs.CaptureError:
        assert case.op_types & {OpType.Svd, OpType.RandomNormal, OpType.RandomUniform, OpType.MoE}
        return
    others = [x * 0.75 if x.is_floating_point() else x for x in inputs]
    assert_matches(replay(*others), model(*others), 1e-4)
