"""Saving a module, and running the file in MNN."""

from collections import Counter

import torch

import mnn_torch
from mnn_torch.checking.metrics import relative_error
from mnn_torch.checking.signature import Flattened
from mnn_torch.format import open_model, write
from mnn_torch.saving.tracing.capture import capture
from mnn_torch.saving.tracing.imports import copyable
from mnn_torch.saving.tracing.writing import write_net
from tests.support import oracle


def tensors(result):
    if isinstance(result, torch.Tensor):
        return [result]
    items = (
        result.values() if hasattr(result, "values") else result if isinstance(result, tuple | list) else ()
    )
    return [x for item in items for x in tensors(item)]


def op_types(path):
    """How often the file's main graph has each op type, but for inputs and constants."""
    kinds = Counter(op.type.name for op in open_model(path).net.oplists)
    return {kind: count for kind, count in kinds.items() if kind not in ("Input", "Const")}


def in_mnn(path, inputs):
    net = open_model(path).net
    names = [net.tensor_name[op.output_indexes[0]] for op in net.oplists if op.type.name == "Input"]
    return [
        torch.as_tensor(x) for x in oracle.run(path, dict(zip(names, tensors(inputs), strict=True))).values()
    ]


def assert_matches(module, path, inputs, tolerance=1e-4):
    """MNN computes from the file what the module does. ``inputs`` is a tuple, or a dict of keywords."""
    with torch.no_grad():
        expected = tensors(module(**inputs) if isinstance(inputs, dict) else module(*inputs))
    for actual, wanted in zip(in_mnn(path, inputs), expected, strict=True):
        assert relative_error(actual, wanted) <= tolerance


def save_and_match(module, folder, *inputs, tolerance=1e-4, **options):
    """Save for the first inputs, and compare on all. Returns the path."""
    path = folder / "model.mnn"
    mnn_torch.save(module, path, inputs[0], **options)
    for given in inputs:
        assert_matches(module.eval(), path, given, tolerance)
    return path


class Function(torch.nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(*args)


def write_unchecked(module, path, inputs, dynamic_shapes=None):
    """Save without the checks, which would start another MNN."""
    with torch.no_grad():
        flat = Flattened(module, inputs, dynamic_shapes)
        net, _ = write_net(flat, capture(flat, copyable(module)), flat.output_names())
    path.write_bytes(write(net))
    return path
