"""Every bad file gets a quick MNNError that names it and the cause."""

import contextlib
import gzip
import io
import zipfile
from dataclasses import replace

import flatbuffers
import numpy as np
import onnx
import pytest

from mnn_torch.format import MNNError, limits, open_model, read, write
from mnn_torch.format import schema as s
from mnn_torch.format.errors import printable
from tests.format.models import chain, conv, conv_net, exercise, samples

NET = conv_net(conv())
DATA = write(NET)


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model.mnn", data)
    return file.getvalue()


def tflite():
    builder = flatbuffers.Builder()
    builder.StartObject(1)
    builder.PrependUint32Slot(0, 3, 0)
    builder.Finish(builder.EndObject(), b"TFL3")
    return bytes(builder.Output())


def with_op(**fields):
    return replace(NET, oplists=[NET.oplists[0], replace(NET.oplists[1], **fields)])


def with_subgraph(**fields):
    return replace(NET, subgraphs=[s.SubGraphProto(name="body", tensors=["a"], **fields)])


CAUSES = {
    "empty": b"",
    "truncated": DATA[: len(DATA) // 2],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "web page": b"\n\n<!DOCTYPE html>\n<html></html>",
    "ONNX": onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [])).SerializeToString(),
    "TFLite": tflite(),
    "zip archive": zipped(DATA),
    "gzip archive": gzip.compress(DATA),
    "JSON": b'{"oplists": []}',
    "text": b"404: Not Found",
    "corrupt": bytes(100),
    "no ops": write(s.Net()),
    "bad tensor id: Convolution 'layer0' uses tensor 2": write(with_op(input_indexes=(2,))),
    r"bad tensor id: Convolution '\\x1b\\n' uses tensor -1": write(
        with_op(output_indexes=(-1,), name="\x1b\n")
    ),
    "bad tensor id: .* in subgraph 'body' uses tensor 1": write(with_subgraph(nodes=NET.oplists)),
    "bad tensor id: an input or output in subgraph": write(with_subgraph(outputs=(4,))),
    "bad tensor id: a tensor description": write(
        replace(NET, extra_tensor_describe=[s.TensorDescribe(index=9)])
    ),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_cause_is_named(cause, tmp_path):
    path = tmp_path / "模型 1.mnn"
    path.write_bytes(CAUSES[cause])
    with pytest.raises(MNNError, match=rf"模型 1\.mnn: .*{cause}"):
        open_model(path)


def test_path_that_is_no_file(tmp_path):
    with pytest.raises(MNNError, match=r"gone\.mnn: missing"):
        open_model(tmp_path / "gone.mnn")
    with pytest.raises(MNNError, match="a directory"):
        open_model(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(MNNError, match="loop: cannot be read"):
        open_model(tmp_path / "loop")


def test_kinds_of_source(tmp_path):
    path = tmp_path / "model.mnn"
    path.write_bytes(DATA)
    with zipfile.ZipFile(io.BytesIO(zipped(DATA))) as archive, archive.open("model.mnn") as member:
        for source in (path, str(path), DATA, bytearray(DATA), memoryview(DATA), io.BytesIO(DATA), member):
            model = open_model(source)
            assert (model.net, model.size, model.external) == (NET, len(DATA), False)
    with path.open() as text, pytest.raises(MNNError, match="mode 'rb'"):
        open_model(text)
    with pytest.raises(TypeError, match="got NoneType"):
        open_model(None)


def test_printable_is_one_short_line():
    text = printable("名\u202e\udcff\n" + "a" * 10_000)
    assert text.startswith(r"名\u202e\udcff\n") and len(text) < 150


def test_no_truncation_is_misread():
    for size in range(len(DATA)):
        with contextlib.suppress(MNNError):
            assert open_model(DATA[:size]).net == NET


def test_mutated_files_load_or_are_refused():
    rng, files, refused = np.random.default_rng(0), samples(), 0
    for trial in range(3000):
        data = bytearray(files[trial % len(files)])
        for _ in range(rng.integers(1, 4)):
            data[rng.integers(len(data))] ^= int(rng.integers(1, 256))
        try:
            exercise(bytes(data))
        except MNNError:
            refused += 1
    assert 0 < refused < 3000


def repeated_op(count, name):
    """A file whose op list points ``count`` times at one op."""
    builder = flatbuffers.Builder()
    text = builder.CreateString(name)
    builder.StartObject(4)
    builder.PrependUOffsetTRelativeSlot(3, text, 0)
    op = builder.EndObject()
    ops = builder.CreateNumpyVector(builder.Offset() - op + 4 * np.arange(count, 0, -1, dtype=np.uint32))
    builder.StartObject(4)
    builder.PrependUOffsetTRelativeSlot(3, ops, 0)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())


def test_shared_offsets():
    assert read(repeated_op(3, "op")).oplists == [s.Op(name="op")] * 3
    with pytest.raises(MNNError, match="shared offsets expand past the limit"):
        read(repeated_op(10_000, "a" * 100_000))


def test_op_limit():
    with pytest.raises(MNNError, match="200,001 ops, more than the limit"):
        read(repeated_op(limits.MAX_OPS + 1, ""))


@pytest.mark.parametrize("limit", ["MAX_OPS", "MAX_TABLES", "MAX_ITEMS", "MAX_FILE_SIZE"])
def test_limits_cover_the_whole_file(limit, monkeypatch, tmp_path):
    (tmp_path / "model.mnn").write_bytes(write(with_subgraph(nodes=NET.oplists)))
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(MNNError, match="than the limit"):
        open_model(tmp_path / "model.mnn")


def test_nesting_limit():
    attribute = s.Attribute()
    for _ in range(limits.MAX_DEPTH // 2):
        attribute = s.Attribute(func=s.NamedAttrList(attr=[attribute]))
    with pytest.raises(MNNError, match="nest deeper than the limit"):
        read(write(chain((s.OpType.Extra, s.Extra(attr=[attribute])))))


def test_sparse_layers_are_limited_together():
    p = conv(quan_parameter=s.IDSTQuan(index=[0], alpha=[1], weight_size=6 * 2**21))
    assert open_model(write(conv_net(p))).net.oplists[1].main == p
    with pytest.raises(MNNError, match=r"sparse weights .* past the limit"):
        open_model(write(chain(*[(s.OpType.Convolution, p)] * 100)))
