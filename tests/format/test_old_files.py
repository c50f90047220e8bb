"""Files from before a change of schema, written here slot by slot as those releases laid them out."""

import flatbuffers
import numpy as np
import pytest

from mnn_torch.format import read, write
from mnn_torch.format import schema as s
from tests.format.models import chain, floats


def build(builder, value):
    """A dict is a table by slot number, a list a vector of tables, and bytes a one-byte scalar."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        items = [build(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    children = {slot: build(builder, x) for slot, x in value.items() if not isinstance(x, int | bytes)}
    builder.StartObject(16)
    for slot, x in reversed(value.items()):
        if slot in children:
            builder.PrependUOffsetTRelativeSlot(slot, children[slot], 0)
        elif isinstance(x, bytes):
            builder.PrependUint8Slot(slot, x[0], 0)
        else:
            builder.PrependInt32Slot(slot, x, 0)
    return builder.EndObject()


def old_net(fields):
    builder = flatbuffers.Builder()
    builder.Finish(build(builder, fields))
    return read(builder.Output())


def old_op(number, table=None, fields=None, inputs=1):
    op = {0: np.zeros(inputs, np.int32), 4: np.ones(1, np.int32), 5: number}
    if table:
        op |= {1: bytes([s.PARAMETER_NAMES.index(table) + 1]), 2: fields or {}}
    return old_net({3: [op]}).oplists[0]


@pytest.mark.parametrize("library", [{0: [{1: "f"}], 1: [{1: "key"}], 2: "gpu"}, {1: [{1: "key"}] * 3}])
def test_gpu_library_is_dropped(library):
    assert old_net({0: "biz", 2: library}) == s.Net(biz_code="biz")


@pytest.mark.parametrize("directions", [("fw",), ("fw", "bw")])
def test_first_gru_layout(directions):
    parts = ["gate_weight", "gate_bias", "candidate_weight", "candidate_bias"]
    weights = {
        f"{d}_{part}": floats(2, seed=4 * i + j)
        for i, d in enumerate(directions)
        for j, part in enumerate(parts)
    }
    blobs = {slot: {7: w} for slot, w in enumerate(weights.values(), 3)}
    op = old_op(105, "RNNParam", {0: 5, 1: bytes([len(directions) - 1]), 2: b"\1", **blobs})
    assert op.main == s.RNNParam(
        num_units=5,
        is_bidirectional_rnn=len(directions) == 2,
        keep_all_outputs=True,
        **{name: s.Blob(float32s=w) for name, w in weights.items()},
    )


def test_random_uniform_with_a_type_in_place_of_low():
    assert old_op(132, "RandomUniform", {0: 7, 3: 9}).main == s.RandomUniform(seed=7)


def test_single_init_command():
    command = {0: {5: 101}, 2: np.int32([1, 1, 6]), 3: np.int32([0])}
    expected = s.RegionCommand(op=s.Op(type=s.OpType.UnaryOp), size=(1, 1, 6), indexes=(0,))
    assert old_op(600, "LoopParam", {7: command}).main.init_command == [expected]
    assert old_op(600, "LoopParam", {6: [command], 7: command}).main.init_command == [expected]
    for count in range(40):
        assert old_op(600, "LoopParam", {7: [command] * count}).main.init_command == [expected] * count


def test_relu6_with_a_slope():
    assert old_op(70, "Relu6", {0: 0}).main == s.Relu6(min_value=0, max_value=6)


@pytest.mark.parametrize("payload", [{0: "biz"}, [{0: np.int32([2]), 7: floats(2)}], [{3: np.uint8([1, 2])}]])
def test_plugin_keeps_only_its_type(payload):
    assert old_op(256, "Plugin", {0: "custom", 1: payload}).main == s.Plugin(type="custom")


@pytest.mark.parametrize(
    ("number", "table", "fields", "inputs", "name"),
    [
        (4, "BatchNorm", {3: floats(2)}, 1, "BatchNorm"),
        (4, "BatchNorm", {3: floats(2)}, 3, "InstanceNorm"),
        (57, "QuantizedMatMul", {}, 2, "QuantizedMatMul"),
        (57, "Extra", {}, 2, "RasterAndInterpolate"),
        (59, "QuantizedRelu", {}, 1, "QuantizedRelu"),
        (60, "QuantizedRelu6", {}, 1, "QuantizedRelu6"),
        (155, "GroupNorm", {0: 1, 1: 1, 2: floats(999), 3: np.zeros(999, np.int8)}, 1, "QuantizeLinear"),
        (155, None, None, 1, "DynamicQuant"),
        (156, "FmhaV2Param", {0: 1}, 1, "DequantizeLinear"),
        (156, "StftParam", {}, 2, "Stft"),
        (262, None, None, 2, "Relu6Grad"),
        (262, None, None, 1, "Identity"),
        (268, None, None, 1, "ZeroGrad"),
        (268, "Convolution3D", {}, 1, "ConvTranspose3D"),
        (516, "Pool", {}, 1, "PoolInt8"),
    ],
)
def test_reused_op_numbers(number, table, fields, inputs, name):
    assert old_op(number, table, fields, inputs).type.name == name


@pytest.mark.parametrize("size", range(1, 70))
def test_current_metadata_is_never_taken_for_old(size):
    net = chain((s.OpType.Plugin, s.Plugin(type="p", attr=[s.Attribute(key="k" * size)] * size)))
    net.extra_info = s.ExtraInfo(buffer=np.full(size, size, np.int8), name="n" * size, version="3.6.1")
    assert read(write(net)) == net


def test_metadata_that_is_itself_a_flatbuffer():
    net = chain((s.OpType.Scale, s.Scale(scale_data=floats(1000))))
    net.extra_info = s.ExtraInfo(
        buffer=np.frombuffer(write(s.Net(biz_code="inner")), np.int8), version="3.6.1"
    )
    assert read(write(net)) == net
