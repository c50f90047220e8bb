"""``optimize`` on a second device: a CUDA graph where one can be recorded, and otherwise an eager copy."""

import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.checking.precision import full_precision
from mnn_torch.engines import cuda_graphs
from mnn_torch.format.schema import OpType
from tests.cases import each_case
from tests.support.checks import assert_matches

from .backends import BACKENDS, REAL
from .models import classifier, images


@torch.no_grad()
def test_a_graph_follows_its_inputs_and_the_callers_tf32(cuda):
    model, (first, second) = classifier(cuda), images(4).to(cuda).chunk(2)
    fast = mnn_torch.optimize(model, first, progress=False)
    assert fast.is_prepared(second)
    results = [fast(first), fast(second)]
    assert_matches(results, [model(first), model(second)], 1e-6)
    with full_precision():
        assert_matches(fast(second), classifier()(second.cpu()), 1e-5)


def test_preprocessing_is_recorded_too(cuda, exact):
    pipeline = nn.Sequential(mnn_torch.ops.ImageProcess((12, 10), output_layout="NCHW"), classifier())
    first, second = torch.randint(256, (2, 1, 30, 40, 3), dtype=torch.uint8)
    expected = pipeline(second)
    fast = mnn_torch.optimize(pipeline.to(cuda), first.to(cuda), progress=False)
    assert fast.is_prepared(second.to(cuda))
    assert_matches(fast(second.to(cuda)), expected, 1e-4)


@each_case(lambda case: case.op == OpType.Svd or case.label == "seeded")
def test_what_waits_for_the_device_runs_eagerly(case, cuda, exact):
    model, inputs = case.model().to(cuda), [x.to(cuda) for x in case.inputs()]
    with pytest.warns(RuntimeWarning, match="runs uncompiled"):
        fast = mnn_torch.optimize(model, inputs, progress=False)
    assert_matches(fast(*inputs), model(*inputs), 1e-6)


@pytest.mark.skipif(bool(REAL), reason="it could leave a real device unusable for the other tests")
def test_a_capture_that_breaks_halfway_is_reported(cuda):
    def reads_back_late(x):
        return [x * x.sum().item() if torch.cuda.is_current_stream_capturing() else x + 1]

    x = torch.ones(3).to(cuda)
    with pytest.raises(cuda_graphs.CaptureError, match="capturing"):
        cuda_graphs.record(reads_back_late, [x])
    assert cuda_graphs.record(lambda x: [x + 1], [x])(x * 2)[0].tolist() == [3, 3, 3]


@pytest.mark.parametrize("device", {"mps"} & set(BACKENDS), indirect=True)
def test_mps_has_no_engine(device):
    model, x = classifier(device), images(1).to(device)
    with pytest.warns(RuntimeWarning, match="no engine"):
        fast = mnn_torch.optimize(model, x, progress=False)
    assert_matches(fast(x), model(x), 0)
