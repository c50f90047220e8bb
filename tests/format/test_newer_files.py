"""Files from a later MNN, whose tables have fields that our schema lacks."""

import flatbuffers
import numpy as np
import pytest

import mnn_torch
from mnn_torch.format import MNNError, read, write
from mnn_torch.format import schema as s
from tests.format.test_old_files import build

NEW = {15: 1}


def file(**later):
    """x, a = tanh(x) and y = conv(a), with a sixteenth field in the tables named."""

    def op(kind, name, index, table=None, fields=None):
        main = {1: bytes([s.PARAMETER_NAMES.index(table) + 1]), 2: fields} if table else {}
        reads = {0: np.int32([index - 1])} if index else {}
        return reads | main | {3: name, 4: np.int32([index]), 5: int(kind)} | later.get(name, {})

    quan = {4: later["quan"]} if "quan" in later else {}
    conv = {0: {10: 1, 11: 1}, 1: np.float32([2]), 2: np.float32([0])} | quan | later.get("conv", {})
    ops = [
        op(s.OpType.Input, "x", 0, "Input", {0: np.int32([1, 1, 2, 2])} | later.get("input", {})),
        op(s.OpType.TanH, "a", 1),
        op(s.OpType.Convolution, "y", 2, "Convolution2D", conv),
    ]
    described = {1: [{1: 2, 4: later["scale"]}]} if "scale" in later else {}
    builder = flatbuffers.Builder()
    builder.Finish(build(builder, described | {3: ops, 7: ["x", "a", "y"]} | later.get("net", {})))
    return bytes(builder.Output())


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("conv", "Convolution .*Convolution2D field 15.*'y'"),
        ("quan", "Convolution .*QuantizedFloatParam field 15.*'y'"),
        ("y", "Convolution .*Op field 15.*'y'"),
        ("scale", "Convolution .*TensorQuantInfo field 15.*'y'"),
        ("input", "Input .*Input field 15.*'x'"),
    ],
)
def test_an_op_with_an_unknown_field_is_neither_run_nor_written(place, message):
    data = file(**{place: NEW})
    with pytest.raises(MNNError, match=f"unsupported ops: {message}"):
        mnn_torch.load(data)
    with pytest.raises(MNNError, match="field 15 would be lost"):
        write(read(data))
    assert "field 15" in str(mnn_torch.summary(data))


def test_what_comes_before_such_an_op_still_loads():
    assert [spec.name for spec in mnn_torch.load(file(conv=NEW), outputs="a").output_specs] == ["a"]


def test_a_new_field_of_the_net_changes_no_op():
    assert read(file(net=NEW)) == read(file())
