"""Checks that hold on any device, and what can be checked of CUDA and MPS on ``meta``."""

from functools import cache
from importlib.resources import files

import pytest
import torch
import yaml
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.checks import as_tuple, assert_matches


def forward_and_backward(model, inputs):
    """The outputs, then the gradients of a fixed weighted sum of them for the inputs and the weights."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    outputs = as_tuple(model(*inputs))
    sources = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    smooth = [y for y in outputs if y.requires_grad]
    if not smooth:
        return outputs, ()
    weights = [
        torch.arange(y.numel(), device=y.device).float().cos().to(y.dtype).view(y.shape) for y in smooth
    ]
    return outputs, torch.autograd.grad(smooth, sources, weights, materialize_grads=True)


def assert_autocasts(model, inputs, device):
    """Under autocast the outputs stay near float32's, and the gradients are float32."""
    narrow = torch.nn.ModuleList([model])
    narrow.forward = torch.autocast(device.type, torch.bfloat16)(model)
    tolerance = 8 * torch.finfo(torch.bfloat16).eps
    actual, gradients = forward_and_backward(narrow, inputs)
    assert_matches(actual, model(*inputs), tolerance)
    assert all(x.dtype == torch.float32 for x in gradients)
    # What an earlier layer hands over under autocast is already narrowed, while the weights are not.
    narrowed = [x.bfloat16() if x.is_floating_point() else x for x in inputs]
    actual, _ = forward_and_backward(narrow, narrowed)
    assert_matches(actual, model(*(x.float() if x.is_floating_point() else x for x in narrowed)), tolerance)


class Dispatched(TorchDispatchMode):
    """Records the aten ops that run, and those that would stall a GPU or fail on MPS."""

    def __init__(self):
        super().__init__()
        self.ops, self.on_host, self.float64 = set(), set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.name()
        self.ops.add(name)
        for x in tree_leaves((args, kwargs, result)):
            if isinstance(x, torch.Tensor) and x.is_cpu:
                self.on_host.add(name)
            if isinstance(x, torch.Tensor) and x.dtype in (torch.float64, torch.complex128):
                self.float64.add(name)
        return result


class Uploads(TorchFunctionMode):
    """Records tensors that are made from Python data, which on ``meta`` dispatches no copy."""

    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        from_data = name in ("tensor", "as_tensor", "new_tensor") and not isinstance(args[-1], torch.Tensor)
        by_list = name in ("__getitem__", "__setitem__") and any(isinstance(x, list) for x in as_key(args[1]))
        if from_data or by_list:
            self.calls.add(name)
        return func(*args, **(kwargs or {}))


def as_key(key):
    return key if isinstance(key, tuple) else (key,)


@cache
def _native_functions():
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}


@cache
def has_mps_kernel(op):
    """Whether torch declares an MPS kernel for an op such as "aten::add.Tensor", or builds it from others."""
    entry = _native_functions()[op.removeprefix("aten::")]
    keys = {key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")}
    if "MPS" in keys or any(key.startswith("Composite") and "Nested" not in key for key in keys):
        return True
    if "structured_delegate" in entry:
        return has_mps_kernel(entry["structured_delegate"])
    return "dispatch" not in entry and "ufunc_inner_loop" not in entry


def assert_clean_on_meta(model, inputs):
    """Forward and backward stay on the device, read nothing back, and use only what MPS has."""
    model, inputs = model.to("meta"), [x.to("meta") for x in inputs]
    with Dispatched() as dispatched, Uploads() as uploads, pytest.MonkeyPatch.context() as patch:
        # Ops take their eager paths on a real device, which they would not under a dispatch mode.
        patch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)
        outputs, gradients = forward_and_backward(model, inputs)
    assert all(x.is_meta for x in (*outputs, *gradients))
    assert not dispatched.on_host, dispatched.on_host
    assert not uploads.calls, uploads.calls
    assert_runs_on_mps(dispatched)
    return outputs


def assert_runs_on_mps(dispatched):
    assert not dispatched.float64, dispatched.float64
    missing = [op for op in sorted(dispatched.ops) if not has_mps_kernel(op)]
    assert not missing, missing
