"""Records survive writing and reading, and mean the same to MNN afterwards."""

import pickle
import struct

import numpy as np
import pytest

from mnn_torch.format import MNNError, open_model, read, write
from mnn_torch.format import schema as s
from mnn_torch.format.slots import PARAMETERS
from tests.format.models import chain, conv, conv_net, filled, floats
from tests.support import corpus, oracle


@pytest.mark.parametrize("table", PARAMETERS.values(), ids=lambda table: table.__name__)
def test_every_parameter_round_trips(table):
    for p in (table(), filled(table, np.random.default_rng(0))):
        assert read(write(chain((s.OpType.Extra, p)))).oplists[1].main == p


def test_every_field_of_a_net_round_trips():
    net = filled(s.Net, np.random.default_rng(0), depth=5)
    assert read(write(net)) == net == pickle.loads(pickle.dumps(net))


def test_equality_is_by_stored_value():
    nan = float("nan")
    assert s.Scale(scale_data=np.array([nan, 0.1], np.float32)) == s.Scale(scale_data=[nan, 0.1])
    assert s.Eltwise(coeff=[nan, 0.1]) == s.Eltwise(coeff=(nan, float(np.float32(0.1))))
    assert s.Scale(scale_data=np.ones(2)) != s.Scale(scale_data=np.ones(3))
    assert s.Blob(int32s=np.array([2**24])) != s.Blob(int32s=np.array([2**24 + 1]))
    assert s.Reshape(dims=(1, 2)) != s.Reshape(dims=(1, 3))
    assert s.QuantizedAvgPool() != s.QuantizedMaxPool()
    assert s.Op(main=s.Axis()) != s.Op()


def test_defaults_are_not_shared():
    s.Net().oplists.append(s.Op())
    assert s.Net().oplists == []


def test_odd_values_round_trip():
    net = chain((s.OpType(399), s.Relu(slope=-0.0)))
    net.oplists[1].name = b"\xff\xfe\0name".decode(errors="surrogateescape")
    op = read(write(net)).oplists[1]
    assert op == net.oplists[1]
    assert (op.type.name, np.signbit(op.main.slope)) == ("Unknown399", True)


def test_payloads_are_read_only_views():
    data = bytearray(write(conv_net(conv())))
    weight = read(data).oplists[1].main.weight
    assert np.shares_memory(weight, np.frombuffer(data, np.uint8))
    assert weight.flags.aligned and not weight.flags.writeable


def test_parameter_from_a_newer_release_reads_but_is_not_written():
    data = write(chain((s.OpType(399), s.FusedLinearParam())))
    number = struct.pack("B", len(PARAMETERS))
    assert data.count(number) == 1
    net = read(data.replace(number, b"\x70"))
    assert net.oplists[1].main == s.UnknownParameter(0x70)
    with pytest.raises(MNNError, match="parameter table 112"):
        write(net)


@pytest.mark.parametrize(
    "p", [s.Axis(axis=2**31), s.Reshape(dims=(1.5,)), s.View(), s.SpaceBatch(padding=s.Axis())]
)
def test_writer_names_the_field_it_cannot_store(p):
    with pytest.raises(MNNError, match=r"cannot store \w+\.\w+"):
        write(chain((s.OpType.Extra, p)))


def test_mnn_runs_a_written_model():
    p, x = conv(), floats(1, 4, 3, 5)
    y = oracle.run(write(conv_net(p)), {"x": x})["y"]
    np.testing.assert_allclose(y, np.einsum("oi,nihw->nohw", p.weight.reshape(6, 4), x), atol=1e-5)


@corpus.needs_corpus
@pytest.mark.slow
def test_cases_round_trip():
    assert corpus.CASES
    for name in corpus.CASES:
        net = open_model(corpus.case(name)[0]).net
        assert read(write(net)) == net, name


@corpus.each_model()
def test_real_model_round_trips_and_runs_the_same(name):
    net = open_model(corpus.path(name)).net
    data = write(net)
    assert read(data) == net
    if corpus.MANIFEST[name]["group"] != "no-oracle":
        np.testing.assert_equal(oracle.run(data, corpus.inputs(name)), corpus.mnn_outputs(name))
