import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mnn_torch import ops
from mnn_torch.format.schema import DepthSpaceParam, DepthToSpaceMode, OpType
from tests.cases.case import Case, floats
from tests.cases.space import tf_batch_to_space, tf_space_to_batch

FORMATS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
@pytest.mark.parametrize("mode", ["DCR", "CRD"])
@pytest.mark.parametrize("block", [1, 2, 3])
def test_depth_matches_mnn_and_keeps_the_storage(block, mode, memory_format):
    table = DepthSpaceParam(block_size=block, mode=DepthToSpaceMode[mode])
    case = Case(OpType.DepthToSpace, table, [floats(2, 5 * block**2, 3, 7)])
    x = case.inputs()[0].contiguous(memory_format=memory_format)
    y = ops.DepthToSpace(block, mode=mode)(x)
    back = ops.SpaceToDepth(block, mode=mode)(y)
    np.testing.assert_array_equal(y, case.expected()[0])
    assert torch.equal(back, x)
    assert y.is_contiguous(memory_format=memory_format)
    assert back.is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.complex64], ids=str)
def test_any_dtype(dtype):
    x = torch.randint(2, (2, 8, 4, 6))
    for module in (ops.DepthToSpace(2), ops.SpaceToDepth(2), ops.SpaceToBatchND([3], [[1, 1]])):
        assert_close(module(x.to(dtype)), module(x).to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(30))
def test_space_batch_follows_tensorflow(seed):
    random = np.random.default_rng(seed)
    count, layout = random.integers(1, 4), ("NCHW", "NHWC", "NC4HW4")[seed % 3]
    first = 1 if layout == "NHWC" else 2
    blocks, before, space = (
        random.integers(1, 4, count),
        random.integers(0, 4, count),
        random.integers(1, 6, count),
    )
    pads = np.stack([before, -(before + space) % blocks], 1)
    x = floats(*random.integers(1, 4, first), *space, *random.integers(1, 4, random.integers(3)))
    tensor = torch.tensor(x)
    if seed % 2:
        tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    module = ops.SpaceToBatchND(blocks, pads, layout=layout)
    y = module(tensor)
    np.testing.assert_array_equal(y, tf_space_to_batch(x, blocks, pads, first))
    assert torch.equal(module.inverse()(y), tensor)
    noise = floats(*y.shape)
    actual = ops.batch_to_space_nd(
        torch.tensor(noise), torch.tensor(blocks), torch.tensor(pads), layout=layout
    )
    np.testing.assert_array_equal(actual, tf_batch_to_space(noise, blocks, pads, first))


@pytest.mark.parametrize("memory_format", FORMATS, ids=str)
def test_space_batch_makes_a_dilated_convolution(memory_format):
    x, weight = torch.rand(2, 3, 8, 9).contiguous(memory_format=memory_format), torch.rand(4, 3, 3, 3)
    split = ops.SpaceToBatchND([2, 3], [[2, 2], [3, 3]])(x)
    y = ops.BatchToSpaceND([2, 3], [[0, 0], [0, 0]])(F.conv2d(split, weight))
    assert_close(y, F.conv2d(x, weight, padding=(2, 3), dilation=(2, 3)))
    assert split.is_contiguous(memory_format=memory_format)
    assert y.is_contiguous(memory_format=memory_format)


def test_run_time_settings_replace_the_stored_ones():
    x, module = floats(2, 3, 5), ops.SpaceToBatchND([5])
    actual = module(torch.tensor(x), torch.tensor([2]), torch.tensor([[0, 1]]))
    np.testing.assert_array_equal(actual, tf_space_to_batch(x, [2], [(0, 1)], 2))
    assert isinstance(module, ops.SpaceBatch)
    assert isinstance(module.inverse(), ops.SpaceBatch)


X = torch.zeros(2, 6, 4, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.DepthToSpace(0), "block_size must be at least 1, got 0"),
        (lambda: ops.SpaceToDepth(2.0), "block_size must be an integer"),
        (lambda: ops.DepthToSpace(2, mode="dcr"), "mode must be one of 'DCR', 'CRD', got 'dcr'"),
        (lambda: ops.DepthToSpace(2)(X), "multiple of 4 channels, got 6"),
        (lambda: ops.DepthToSpace(2)(X[0]), r"4 axes in NCHW, got shape \(6, 4, 5\)"),
        (lambda: ops.SpaceToDepth(2)(X), "got 4 x 5"),
        (lambda: ops.SpaceToBatchND([], []), "one block size per blocked axis"),
        (lambda: ops.SpaceToBatchND([2, 0]), "block_shape must be at least 1, got 0"),
        (lambda: ops.SpaceToBatchND([2, 2], [[0, 0]]), r"padding must be 2 pairs .* got \[\[0, 0\]\]"),
        (lambda: ops.BatchToSpaceND([2], [[0, -1]]), "crops must be at least 0, got -1"),
        (lambda: ops.SpaceBatch([2], direction="up"), "direction must be one of"),
        (lambda: ops.SpaceToBatchND([2, 2])(X), r"padded sizes that it divides, got \[4, 5\]"),
        (lambda: ops.SpaceToBatchND([1, 1, 1])(X), "at least 5 axes in NCHW"),
        (lambda: ops.BatchToSpaceND([2, 2])(X), "batch that 4 divides, got 2"),
        (lambda: ops.BatchToSpaceND([2], [[5, 4]])(X), r"must fit in the sizes \[8\]"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
