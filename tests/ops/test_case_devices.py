"""Every row of the case table on ``meta`` and under autocast. ``tests/devices`` has a device with values."""

import pytest
import torch

from tests.cases import each_case
from tests.support import devices
from tests.support.checks import as_tuple


@each_case(lambda case: not case.parity_only and not case.data_dependent)
def test_meta(case):
    model = case.model()
    expected = as_tuple(model(*case.inputs()))
    outputs = devices.assert_clean_on_meta(model, case.inputs())
    assert [(x.shape, x.dtype) for x in outputs] == [(x.shape, x.dtype) for x in expected]


@each_case(lambda case: case.parity_only or case.data_dependent)
def test_mps_kernels(case):
    """The rows that ``test_meta`` leaves out. Those that read their tensors' values run on the CPU."""
    if not case.data_dependent:
        try:
            devices.assert_clean_on_meta(case.model(), case.inputs())
            return
        except (RuntimeError, NotImplementedError) as error:
            assert "meta" in str(error).lower()
    model, inputs = case.model(), case.inputs()
    with devices.Dispatched() as dispatched, torch.backends.mkldnn.flags(enabled=False):
        devices.forward_and_backward(model, inputs)
    dispatched.ops = {op for op in dispatched.ops if "_for_cpu" not in op}  # Torch picks those by device.
    devices.assert_runs_on_mps(dispatched)


@each_case(lambda case: not case.parity_only)
def test_autocast(case):
    devices.assert_autocasts(case.model(), case.inputs(), torch.device("cpu"))


def test_the_checks_notice_what_they_are_for():
    assert devices.has_mps_kernel("aten::add.Tensor")
    assert not devices.has_mps_kernel("aten::mkldnn_rnn_layer")
    for fault in (
        lambda x: x + torch.arange(3).to(x.device),
        lambda x: x + x.new_tensor([1, 2, 3]),
        lambda x: x[[0, 2]],
        lambda x: x.double().float(),
    ):
        module = torch.nn.Module()
        module.forward = fault
        with pytest.raises(AssertionError):
            devices.assert_clean_on_meta(module, [torch.rand(3)])
