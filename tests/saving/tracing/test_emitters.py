"""Each emitter gives torch's results in MNN, on torch's own samples."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mnn_torch
from scripts import emitter_table
from tests.saving.tracing.samples import OPS, Samples, samples
from tests.saving.tracing.saved import in_mnn, tensors, write_unchecked

_SAMPLES = 5


def assert_close(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        scale = float(y.double().nan_to_num(0, 0, 0).abs().max()) if y.numel() else 0
        torch.testing.assert_close(x.double(), y.double(), rtol=0, atol=1e-6 + 1e-4 * scale, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), OPS, ids=lambda x: str(x).removeprefix("torch."))
def test_matches_torch(name, dtype, tmp_path):
    module = Samples(name, samples(name, dtype, _SAMPLES))
    inputs = tuple(module.inputs)
    path, expected = write_unchecked(module, tmp_path / "m.mnn", inputs), module(*inputs)
    assert_close(in_mnn(path, inputs), expected)
    imported = mnn_torch.load(path, batching="graph")
    assert_close(tensors(imported(*inputs)), expected)


def test_integers_past_int32_are_refused(tmp_path):
    with pytest.raises(mnn_torch.MNNError):
        mnn_torch.save(torch.nn.ReLU(), tmp_path / "m.mnn", (torch.tensor([1, 2**40]),))


class Reached(TorchDispatchMode):
    """Notes the core ATen ops that a call comes down to."""

    def __init__(self):
        super().__init__()
        self.names, self.table = set(), torch.export.default_decompositions()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.Tag.core in op.tags:
            self.names.add(op.overloadpacket.__name__)
        elif op in self.table:
            with self:
                if (result := self.table[op](*args, **kwargs or {})) is not NotImplemented:
                    return result
        return op(*args, **kwargs or {})


@pytest.mark.slow
def test_the_samples_reach_nine_in_ten_core_ops():
    modules = [Samples(name, samples(name, dtype, _SAMPLES)) for name, dtype in OPS]
    with Reached() as reached, torch.inference_mode():
        for module in modules:
            module(*module.inputs)
    wanted = emitter_table.core_ops().keys()
    assert len(reached.names & wanted) >= 0.9 * len(wanted), sorted(wanted - reached.names)
