"""The weight codecs against MNN: a layer fed one-hot inputs shows the weights that MNN decoded."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from mnn_torch.format import MNNError, bits, open_model, write
from mnn_torch.format import schema as s
from mnn_torch.format.weights import conv_codes, conv_weight, encode_conv, reencode_conv, storage
from tests.format.models import conv, conv_net, encodings, floats, pruned
from tests.support import corpus, oracle

ENCODINGS = encodings()
each_encoding = pytest.mark.parametrize("name", ENCODINGS)


def one_hot(channels):
    return {"x": np.eye(channels, dtype=np.float32).reshape(channels, channels, 1, 1)}


def mnn_weight(p):
    """The weights of a 1x1 convolution as MNN sees them."""
    y = oracle.run(write(conv_net(p)), one_hot(p.common.input_count))["y"]
    return y[:, :, 0, 0].T.reshape(-1)


def label(p):
    return storage(s.Op(main=p))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """An ONNX model with a dense, a pruned and a transposed convolution, one output each."""
    weights = {
        "dense": floats(8, 64, 1, 1),
        "pruned": pruned(32, 64, 1, 1),
        "transposed": floats(64, 5, 2, 2),
    }
    nodes = [
        helper.make_node(
            "ConvTranspose" if name == "transposed" else "Conv",
            ["x", f"w_{name}"],
            [name],
            kernel_shape=w.shape[2:],
        )
        for name, w in weights.items()
    ]
    graph = helper.make_graph(
        nodes,
        "layers",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (64, 64, 1, 1))],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in weights],
        [numpy_helper.from_array(w, f"w_{name}") for name, w in weights.items()],
    )
    path = tmp_path_factory.mktemp("source") / "layers.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)]), path)
    return path


FLAGS = {
    "": {"float32"},
    "--fp16": {"fp16"},
    **{f"--weightQuantBits {n}": {f"int{n}"} for n in range(2, 9)},
    **{f"--weightQuantBits {n} --weightQuantAsymmetric=0": {f"int{n}"} for n in (2, 5, 8)},
    "--weightQuantBits 4 --weightQuantBlock 32": {"int4"},
    "--weightQuantBits 4 --weightQuantBlock 32 --hqq": {"int4"},
    "--weightQuantBits 8 --weightQuantScaleBit 16": {"int8"},
    "--detectSparseSpeedUp": {"float32", "float32 sparse"},
    "--detectSparseSpeedUp --weightQuantBits 8": {"int8", "int8 sparse"},
    "--detectSparseSpeedUp --weightQuantBits 4 --weightQuantAsymmetric=0": {"int4", "int4 sparse"},
    "--saveExternalData": {"float32"},
    "--saveExternalData --fp16": {"fp16"},
    "--saveExternalData --detectSparseSpeedUp": {"float32", "float32 sparse"},
    "--saveExternalData --weightQuantBits 3 --weightQuantScaleBit 16": {"int3"},
}


@pytest.mark.parametrize("flags", FLAGS)
def test_converter_storage_decodes_as_in_mnn(source, flags, tmp_path):
    path = oracle.convert(source, tmp_path / "model.mnn", *flags.split())
    model = open_model(path)
    layers = {
        op.main.common.output_count: op for op in model.net.oplists if isinstance(op.main, s.Convolution2D)
    }
    assert {storage(op) for op in layers.values()} == FLAGS[flags]
    assert model.external == ("External" in flags)
    for name, y in oracle.run(path, one_hot(64)).items():
        expected = y if name == "transposed" else y.swapaxes(0, 1)
        np.testing.assert_allclose(conv_weight(layers[y.shape[1]].main, y.size), expected.ravel(), atol=2e-6)


@each_encoding
def test_encoding_decodes_as_in_mnn(name):
    np.testing.assert_allclose(conv_weight(ENCODINGS[name], 384), mnn_weight(ENCODINGS[name]), atol=2e-6)


@pytest.mark.parametrize(
    "fields",
    [{"a_min": 0}, {"a_min": 1}, {"quant_scale": 0.5}, {"quant_scale": 0.0}, {"read_type": 0}],
    ids=str,
)
def test_scale_conventions_decode_as_in_mnn(fields):
    p = ENCODINGS["int3"]
    p = replace(p, quan_parameter=replace(p.quan_parameter, **fields))
    np.testing.assert_allclose(conv_weight(p), mnn_weight(p), atol=2e-5)
    weight = floats(384, seed=5)
    np.testing.assert_allclose(mnn_weight(reencode_conv(p, weight)), weight, atol=np.abs(weight).max() / 6)


def test_short_unsorted_table_decodes_as_in_mnn():
    codes = bits.pack(np.arange(24, dtype=np.uint8) % 5, 3)
    buffer = np.frombuffer(bytes([2, 6, 0, 4, 0, 5, 127, 0, 200, 3, 129]) + codes, np.int8)
    p = conv(quan_parameter=s.IDSTQuan(type=1, buffer=buffer, alpha=floats(6), quant_scale=1.0))
    np.testing.assert_allclose(conv_weight(p), mnn_weight(p), rtol=1e-6)
    assert label(p) == "int8"


@pytest.mark.parametrize("block", [None, 16, 48])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("width", range(2, 9))
def test_quantised_weights_are_within_half_a_step_in_mnn(width, symmetric, block):
    p = conv(64)
    p.weight[:64], p.weight[64:128] = 0, 0.25
    encoded = encode_conv(p, p.weight, width, symmetric=symmetric, block=block)
    groups = p.weight.reshape(-1, 16 if block == 16 else 64)
    span = 2 * np.abs(groups).max(axis=1) if symmetric else np.ptp(groups, axis=1)
    error = np.abs(mnn_weight(encoded).reshape(groups.shape) - groups).max(axis=1)
    assert (error <= span / (2**width - 1 - symmetric) / 2 + 1e-6).all()
    assert (label(encoded), conv_codes(encoded).scale.size) == (f"int{width}", len(groups))


@pytest.mark.parametrize("name", ["fp16", "int8"])
@pytest.mark.parametrize(
    ("kind", "group"),
    [
        (s.OpType.Convolution, 2),
        (s.OpType.ConvolutionDepthwise, 6),
        (s.OpType.Deconvolution, 1),
        (s.OpType.DeconvolutionDepthwise, 6),
    ],
)
def test_other_convolutions_encode(kind, group, name):
    p, x = conv(6, 9 if group == 1 else 6, 3, group), {"x": floats(1, 6, 3, 5)}
    actual, expected = (
        oracle.run(write(conv_net(q, kind)), x)["y"] for q in (encode_conv(p, p.weight, name), p)
    )
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


def test_rows_too_long_for_16_bit_dims():
    p = conv(70_000, 1)
    encoded, x = encode_conv(p, p.weight, 8), np.zeros((1, 70_000, 1, 1), np.float32)
    x[0, -1] = 1
    y = oracle.run(write(conv_net(encoded)), {"x": x})["y"].item()
    assert y == pytest.approx(p.weight[-1], abs=0.02) and y == pytest.approx(conv_weight(encoded)[-1])


def test_half_saturates():
    assert mnn_weight(encode_conv(conv(), np.full(24, 1e6), "fp16")).tolist() == [65504] * 24


@each_encoding
def test_reencoding_keeps_the_storage(name):
    p, weight = ENCODINGS[name], pruned(384, seed=3)
    if name == "indexed":
        weight = conv_weight(p) * floats(384)
    assert reencode_conv(p, conv_weight(p)) is p
    new = reencode_conv(p, weight)
    assert label(new) == label(p)
    step = np.ptp(weight) / (2 ** conv_codes(p).bits - 2) if "int" in label(p) else 2e-3
    np.testing.assert_allclose(mnn_weight(new), weight, atol=step)


@pytest.mark.parametrize(("name", "dense"), [("indexed", "float32"), ("sparse", "int8")])
def test_sparse_layer_turns_dense_with_its_weights(name, dense):
    new = reencode_conv(replace(ENCODINGS[name], sparse_parameter=s.SparseCommon()), floats(384))
    assert (label(new), new.sparse_parameter) == (dense, None)
    np.testing.assert_allclose(mnn_weight(new), floats(384), atol=0.02)


@corpus.each_model("basic", "advanced", "int8", where=lambda entry: entry["weights"] != "float")
def test_real_model_reencodes(name):
    """Weights that moved only by float rounding are packed afresh, and keep their scales."""
    net = open_model(corpus.path(name)).net
    for op in net.oplists:
        if isinstance(op.main, s.Convolution2D):
            op.main = reencode_conv(op.main, conv_weight(op.main) * np.float32(1 + 1e-6))
    for output, y in oracle.run(write(net), corpus.inputs(name)).items():
        expected = corpus.mnn_outputs(name)[output]
        assert np.linalg.norm(y - expected) <= 1e-4 * np.linalg.norm(expected)


def test_int8_layer_keeps_its_scale():
    q = np.arange(24, dtype=np.int8)
    p = conv(symmetric_quan=s.QuantizedFloatParam(weight=q, scale=np.full(6, 0.5, np.float32)))
    assert conv_weight(p).tolist() == (q / 2).tolist()
    assert reencode_conv(p, -q / 2).symmetric_quan == replace(p.symmetric_quan, weight=-q)
    with pytest.raises(MNNError, match="computes in int8"):
        encode_conv(p, q, "fp16")


def test_weightless_layer():
    p = conv(weight=())
    assert (conv_weight(p, 24).size, label(p)) == (0, "none")


@each_encoding
def test_wrong_count_is_refused(name):
    with pytest.raises(MNNError, match="expected 378 weights, but the layer stores 384"):
        conv_weight(ENCODINGS[name], 378)


def stream(*values):
    return np.array(values, np.uint8).view(np.int8)


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("int8", {"buffer": ENCODINGS["int8"].quan_parameter.buffer[:-1]}, "cut short"),
        ("int8", {"buffer": stream(9)}, "rank 9"),
        ("int8", {"buffer": stream(4, *[255] * 8, 1, 0)}, "cut short"),
        ("int8", {"buffer": stream(1, 6, 0, 3, 0, 1, 2, 255, 255)}, "outside its table"),
        ("int8", {"alpha": floats(10)}, "among 5 scales"),
        ("int8", {"alpha": floats(11)}, "pairs"),
        ("int8", {"alpha": ()}, "among 0 scales"),
        ("int8", {"type": 7}, "unknown weight encoding 7"),
        ("fp16", {"buffer": stream(*[0] * 10)}, "do not fit 6 filters"),
        ("sparse", {"buffer": stream(1, 6, 0, 1, 0, 0, 0, 8, 6, 1, 0, 0)}, "outside the layer"),
        ("sparse", {"buffer": stream(1, 6, 0, 1, 0, 0, 0, 9)}, "steps of 9 bits"),
        ("sparse", {"buffer": stream(2, 0, 60, 0, 60, 0, 0, 0, 0, 2, 1, 0)}, "past the limit"),
        ("indexed", {"weight_size": 6 * 2**29}, "past the limit"),
        ("indexed", {"weight_size": 6}, "outside the layer"),
        ("indexed", {"alpha": floats(3)}, "55 positions but 3 values"),
    ],
)
def test_bad_payload_is_refused(name, fields, cause):
    p = ENCODINGS[name]
    with pytest.raises(MNNError, match=cause):
        conv_weight(replace(p, quan_parameter=replace(p.quan_parameter, **fields)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "fields", [{"quant_scale": 1e-45}, {"alpha": np.full(12, np.nan)}], ids=["tiny", "nan"]
)
def test_reencoding_refuses_scales_that_overflow(fields):
    p = ENCODINGS["int8"]
    with pytest.raises(MNNError, match="NaN or infinite"):
        reencode_conv(replace(p, quan_parameter=replace(p.quan_parameter, **fields)), floats(384))


def test_bad_encoder_arguments():
    p = conv()
    with pytest.raises(ValueError, match="storage must be"):
        encode_conv(p, p.weight, "int9")
    with pytest.raises(MNNError, match="NaN or infinite"):
        encode_conv(p, np.full(24, np.nan), 8)
    with pytest.raises(MNNError, match="6 output channels"):
        encode_conv(p, p.weight[1:], 8)


@pytest.mark.parametrize("width", range(1, 9))
def test_bit_streams(width):
    for count in (1, 7, 8, 29):
        numbers = np.random.default_rng(count).integers(0, 2**width, count).astype(np.uint8)
        text = "".join(f"{n:0{width}b}" for n in numbers)
        data = bytes(int(text[i : i + 8].ljust(8, "0"), 2) for i in range(0, len(text), 8))
        assert bits.pack(numbers, width) == data
        assert bits.unpack(np.frombuffer(data, np.uint8), count, width).tolist() == numbers.tolist()
