"""Adding ops to a net."""

import numpy as np
import pytest

from mnn_torch.format import read, write
from mnn_torch.format import schema as s
from mnn_torch.format.builder import NetBuilder
from tests.support import oracle


def test_mnn_runs_a_continued_net_and_its_base_stays():
    b = NetBuilder()
    x = b.input("x", [2, 4])
    base = b.net([b.add(s.OpType.TanH, None, x, name="y")])
    before = read(write(base))

    b = NetBuilder(base)
    left, right = b.add_many(s.OpType.Slice, s.Slice(axis=1, slice_points=(1,)), 1, count=2)
    total = b.add(s.OpType.BinaryOp, s.BinaryOp(), right, b.const(np.float32([1, 2, 3])), name="y")
    net = b.net([left, total])

    data = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)
    result = oracle.run(write(net), {"x": data})["y_1"]
    np.testing.assert_allclose(result, np.tanh(data)[:, 1:] + [1, 2, 3], atol=1e-5)
    assert (base, net.output_name) == (before, ["slice2:0", "y_1"])


def test_names_stay_unique():
    b = NetBuilder()
    assert [b.tensors[b.tensor(name)] for name in ("a", "a_1", "a", "a")] == ["a", "a_1", "a_2", "a_3"]


def test_an_input_of_a_type_that_mnn_lacks_is_refused():
    with pytest.raises(ValueError, match="got int64"):
        NetBuilder().input("x", [1], dtype="int64")
