"""``mnn-torch quantize`` on folders as users have them."""

import numpy as np
import pytest
import torch
from PIL import Image

import mnn_torch
from mnn_torch import cli
from tests.quantizing.networks import Mobile, distance, in_mnn, in_torch, pictures
from tests.support import oracle

PIXELS = (pictures(12) * 50 + 128).clamp(0, 255).byte()
INPUTS = (PIXELS - 128.0) / 50


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    network, path = Mobile(), tmp_path_factory.mktemp("quantize") / "float.mnn"
    return network, str(oracle.convert_torch(network, {"x": INPUTS[:1]}, path))


def test_pictures_among_other_files(source, tmp_path, capsys):
    (folder := tmp_path / "data/cats").mkdir(parents=True)
    for i, picture in enumerate(PIXELS):
        Image.fromarray(picture.permute(1, 2, 0).numpy()).save(folder / f"{i}.PNG")
    for name in ("labels.csv", ".DS_Store", "._0.PNG"):
        (folder / name).write_text("no picture")
    out = tmp_path / "out.mnn"
    options = ["--mean", "128", "--normal", "0.02", "--plot", str(tmp_path / "errors.png")]
    assert cli.main(["quantize", source[1], str(folder.parent), str(out), *options]) == 0
    assert "Reading 12 files; passed over 3" in capsys.readouterr().out
    model = mnn_torch.load(out)
    assert len(model.source.net.extra_tensor_describe) > 4
    assert distance(in_mnn(out, model, INPUTS), in_torch(source[0], INPUTS)) < 0.03
    assert Image.open(tmp_path / "errors.png").width > 500


def test_arrays_with_fewer_bits(source, tmp_path):
    out = tmp_path / "out.mnn"
    np.save(tmp_path / "batch.npy", INPUTS[:10].numpy())
    np.save(tmp_path / "one.npy", INPUTS[10].numpy())
    np.savez(tmp_path / "named.npz", x=INPUTS[11:].numpy(), label=np.ones(1))
    assert cli.main(["quantize", source[1], str(tmp_path), str(out), "--weights", "5"]) == 0
    model = mnn_torch.load(out)
    assert {layer.storage for layer in model.layers if "Convolution" in layer.type} == {"int5"}
    assert distance(in_mnn(out, model, INPUTS), in_torch(source[0], INPUTS)) < 0.05


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", b"", "holds no pictures or arrays, among 1 files"),
        ("cut.jpg", b"\xff\xd8", "cut.jpg: "),
        ("nan.npy", np.full((1, 3, 12, 12), np.nan), "nan.npy: input 'x' [1, 3, 12, 12] is not finite"),
        ("grey.npy", np.zeros((1, 1, 12, 12)), "grey.npy: input 'x' [1, 3, 12, 12] must have 3 channels"),
    ],
)
def test_bad_data_is_refused_with_its_file(name, content, message, source, tmp_path, capsys):
    (tmp_path / name).write_bytes(content) if isinstance(content, bytes) else np.save(
        tmp_path / name, content
    )
    assert cli.main(["quantize", source[1], str(tmp_path), str(tmp_path / "out.mnn")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.mnn").exists()
