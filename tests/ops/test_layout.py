import numpy as np
import pytest
import torch

from mnn_torch import ops
from mnn_torch.format.schema import DataFormat, OpType, TensorConvertInfo
from tests.cases.case import Case, floats
from tests.ops.raw_buffers import read_packed, read_unpacked
from tests.support import oracle


@pytest.mark.parametrize("shape", [(3, 6), (2, 3, 5), (2, 6, 3, 5), (3, 8, 2, 3), (2, 9, 2, 3, 4)], ids=str)
def test_packing_is_mnns_storage(shape):
    x = floats(*shape)
    packed = ops.pack_nc4hw4(torch.tensor(x))
    assert packed.is_contiguous()
    head = oracle.call(read_packed, x)
    np.testing.assert_array_equal(packed.flatten()[: head.size], head)
    # MNN reads a buffer of noise, spare lanes included, as we do.
    noise = floats(*packed.shape, seed=1)
    unpacked = ops.unpack_nc4hw4(torch.tensor(noise), shape[1])
    np.testing.assert_array_equal(unpacked, oracle.call(read_unpacked, noise, shape))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("pack", [4, 8, 16])
def test_other_widths_and_the_older_order(pack, batch_first):
    x = torch.randint(1, 256, (2, 19, 3, 5), dtype=torch.uint8)
    packed = ops.pack_nc4hw4(x, pack, batch_first=batch_first)
    blocks = packed.transpose(0, 1) if batch_first else packed
    assert blocks.shape == (-(-19 // pack), 2, 3, 5, pack)
    assert all(torch.equal(blocks[c // pack, ..., c % pack], x[:, c]) for c in range(19))
    assert packed.count_nonzero() == x.numel()
    assert torch.equal(ops.unpack_nc4hw4(packed, 19, batch_first=batch_first), x)


@pytest.mark.parametrize("dest", ["NCHW", "NHWC", "NC4HW4"])
@pytest.mark.parametrize("source", ["NCHW", "NHWC", "NC4HW4"])
def test_convert_tensor_matches_mnn(source, dest):
    table = TensorConvertInfo(source=DataFormat[source], dest=DataFormat[dest])
    case = Case(OpType.ConvertTensor, table, [floats(2, 3, 5, 7)], source)
    np.testing.assert_array_equal(ops.ConvertTensor(source, dest)(*case.inputs()), case.expected()[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.ConvertTensor("NCHW", "NHWC4"), "dest must be one of .* got 'NHWC4'"),
        (lambda: ops.pack_nc4hw4(torch.zeros(2, 3), 5), "pack must be one of 4, 8, 16, got 5"),
        (lambda: ops.pack_nc4hw4(torch.zeros(3)), r"\(N, C, ...\), got shape \(3,\)"),
        (lambda: ops.unpack_nc4hw4(torch.zeros(1, 2, 3), 3), r"pack 4, 8 or 16, got \(1, 2, 3\)"),
        (lambda: ops.unpack_nc4hw4(torch.zeros(1, 2, 4), 5), "5 channels need 2 blocks of 4, got 1"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
