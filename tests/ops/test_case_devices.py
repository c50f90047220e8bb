"""Every row of the case table on other devices. None of this needs MNN."""

import pytest
import torch

from mnn_torch.format.schema import OpType
from tests.cases import each_case
from tests.support import devices
from tests.support.checks import as_tuple, assert_matches

RANDOM = {OpType.RandomNormal, OpType.RandomUniform}


def assert_same(case, actual, expected, tolerance):
    assert [x.shape for x in actual] == [x.shape for x in expected]
    if not case.op_types & RANDOM:
        assert_matches(actual, expected, tolerance)


@pytest.fixture
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@devices.needs_accelerator
@each_case(lambda case: devices.ACCELERATORS)
def test_devices_match_the_cpu(case, exact_float32):
    expected = devices.forward_and_backward(case.model(), case.inputs())
    for device in devices.ACCELERATORS:
        actual = devices.forward_and_backward(case.model().to(device), [x.to(device) for x in case.inputs()])
        for got, wanted in zip(actual, expected, strict=True):
            assert all(x.device.type == device for x in got)
            assert_same(case, got, wanted, max(case.tolerance, 1e-4))


@devices.needs_cuda
@each_case(lambda case: devices.ACCELERATORS and not case.data_dependent and OpType.Svd not in case.op_types)
@torch.no_grad()
def test_cuda_graph(case):
    """Svd is left out: torch reads the solver's status back."""
    model, inputs = case.model().cuda(), [x.cuda() for x in case.inputs()]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        model(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        outputs = as_tuple(model(*inputs))
    for x in inputs:
        if x.is_floating_point():
            x.mul_(0.75)
    graph.replay()
    assert_same(case, outputs, as_tuple(model(*inputs)), 1e-4)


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
    for device in ("cpu", *devices.ACCELERATORS):
        model, inputs = case.model().to(device), [x.to(device) for x in case.inputs()]
        expected, _ = devices.forward_and_backward(model, inputs)
        actual, gradients = devices.forward_and_backward(autocast(model, device), inputs)
        assert_same(case, actual, expected, 8 * torch.finfo(torch.bfloat16).eps)
        assert all(x.dtype == torch.float32 for x in gradients)
        # What an earlier layer hands over under autocast is already narrowed, while the weights are not.
        narrowed = [x.bfloat16() if x.is_floating_point() else x for x in inputs]
        actual, _ = devices.forward_and_backward(autocast(model, device), narrowed)
        expected = as_tuple(model(*(x.float() if x.is_floating_point() else x for x in narrowed)))
        assert_same(case, actual, expected, 8 * torch.finfo(torch.bfloat16).eps)


def autocast(model, device):
    wrapper = torch.nn.ModuleList([model])
    wrapper.forward = torch.autocast(device, torch.bfloat16)(model)
    return wrapper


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
