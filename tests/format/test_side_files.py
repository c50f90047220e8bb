"""Weights in side files: loading, saving, and staying inside the model's folder."""

import os
from dataclasses import replace

import numpy as np
import pytest

from mnn_torch.format import MNNError, externalize, open_model, write
from mnn_torch.format import schema as s
from mnn_torch.format.weights import encode_conv, make_blob
from tests.format.models import chain, constant_net, conv, conv_net, encodings, floats
from tests.support import oracle

NET = conv_net(conv())
NETS = {
    **{name: conv_net(p) for name, p in encodings().items() if name != "indexed"},
    **{
        f"{kind.name} {name}": conv_net(encode_conv(p, p.weight, name), kind)
        for kind, p in (
            (s.OpType.Convolution, conv(6, 6, 3, 2)),
            (s.OpType.ConvolutionDepthwise, conv(6, 6, 3, 6)),
            (s.OpType.Deconvolution, conv(6, 5, 3)),
            (s.OpType.DeconvolutionDepthwise, conv(6, 6, 3, 6)),
        )
        for name in ("float32", "fp16", "int8")
    },
    "scale": chain((s.OpType.Scale, s.Scale(channels=4, scale_data=floats(4), bias_data=floats(4, seed=1)))),
    "scale without bias": chain((s.OpType.Scale, s.Scale(channels=4, scale_data=floats(4)))),
    "layer norm": chain(
        (s.OpType.LayerNorm, s.LayerNorm(axis=(-1,), epsilon=1e-5, gamma=floats(4), beta=floats(4))),
        shape=(3, 4),
    ),
    "constant": constant_net(make_blob(floats(40, 40))),
}


def save(net, path, side_name=None):
    """Write ``net`` with its weights beside it, or with ``side_name`` as each op's own side file."""
    slim, parts = externalize(net)
    if side_name is not None:
        slim.oplists = [replace(op, external_path=side_name) for op in slim.oplists]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(write(slim))
    side = path.with_name(path.name + ".weight")
    side.write_bytes(b"".join(parts))
    return side


@pytest.mark.parametrize("name", NETS)
def test_externalized_model_loads_here_and_in_mnn(name, tmp_path):
    net, path = NETS[name], tmp_path / "model.mnn"
    inline = write(net)
    side = save(net, path)
    model = open_model(path)
    assert write(net) == inline == write(model.net)
    assert model.external and model.size == path.stat().st_size + side.stat().st_size
    x = {"x": floats(*net.oplists[0].main.dims)}
    np.testing.assert_allclose(oracle.run(path, x)["y"], oracle.run(inline, x)["y"], atol=1e-5)


def test_subgraph_weights(tmp_path):
    net = replace(NET, subgraphs=[s.SubGraphProto(name="body", tensors=NET.tensor_name, nodes=NET.oplists)])
    assert save(net, tmp_path / "model.mnn").stat().st_size == 2 * 30 * 4
    assert open_model(tmp_path / "model.mnn").net == net


def test_open_file_finds_its_side_file_but_bytes_cannot(tmp_path):
    path = tmp_path / "model.mnn"
    save(NET, path)
    with path.open("rb") as file:
        assert open_model(file).net == NET
    with pytest.raises(MNNError, match=r"<bytes>: .*\.weight side file.* by its path"):
        open_model(path.read_bytes())


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [
        (lambda side: None, "missing"),
        (lambda side: side.write_bytes(bytes(119)), "too short.*119 bytes, expected at least 120"),
        (
            lambda side: side.write_text("version https://git-lfs.github.com/spec/v1".ljust(130)),
            "LFS pointer",
        ),
        (lambda side: side.write_text("<!DOCTYPE html>".ljust(500)), "web page"),
        (lambda side: side.mkdir(), "directory"),
        (os.mkfifo, "not a regular file"),
        (lambda side: side.symlink_to(side), "cannot be read"),
    ],
)
def test_bad_side_file(replacement, cause, tmp_path):
    side = save(NET, tmp_path / "model.mnn")
    side.unlink()
    replacement(side)
    with pytest.raises(MNNError, match=rf"model\.mnn: side file 'model\.mnn\.weight'.*{cause}"):
        open_model(tmp_path / "model.mnn")


@pytest.mark.parametrize(
    ("extent", "cause"),
    [((-4, 96), "corrupt"), ((0, -4), "corrupt"), ((0, 95), "corrupt"), ((0, 2**62), "too short")],
)
def test_bad_extent(extent, cause, tmp_path):
    save(NET, tmp_path / "model.mnn")
    (tmp_path / "model.mnn").write_bytes(write(conv_net(conv(external=extent))))
    with pytest.raises(MNNError, match=cause):
        open_model(tmp_path / "model.mnn")


def test_many_ops_cannot_multiply_one_side_file(tmp_path):
    (tmp_path / "model.mnn.weight").write_bytes(bytes(2**18))
    (tmp_path / "model.mnn").write_bytes(write(chain(*[(s.OpType.Const, s.Blob(external=(0, 2**18)))] * 50)))
    with pytest.raises(MNNError, match="expand past the limit"):
        open_model(tmp_path / "model.mnn")


def test_external_path_inside_the_folder(tmp_path):
    (tmp_path / "data").mkdir()
    save(NET, tmp_path / "model.mnn", "data/w.bin").rename(tmp_path / "data/w.bin")
    assert open_model(tmp_path / "model.mnn").net == NET


@pytest.mark.parametrize("name", ["../secret", "{root}/secret", "link", "up/secret", "up/model/../secret"])
def test_external_path_cannot_leave_the_folder(name, tmp_path):
    path = tmp_path / "model/model.mnn"
    save(NET, path, name.format(root=tmp_path)).rename(tmp_path / "secret")
    (path.parent / "link").symlink_to(tmp_path / "secret")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(MNNError, match="outside the model's folder"):
        open_model(path)


def test_external_path_with_a_null(tmp_path):
    save(NET, tmp_path / "model.mnn", "a\0b")
    with pytest.raises(MNNError, match=r"a\\x00b"):
        open_model(tmp_path / "model.mnn")


@pytest.mark.parametrize(
    ("model", "side"),
    [
        ("work/run7.mnn", "work/run7.mnn.weight"),
        ("blobs/0a1b", "blobs/2c3d"),
        ("work/.git/annex/objects/0a/key1/key1", "work/.git/annex/objects/2c/key2/key2"),
        ("work/latest.mnn", "store/2c3d"),
    ],
    ids=["another run", "download cache", "git-annex", "side file alone"],
)
def test_links_open_as_in_mnn(model, side, tmp_path):
    path = tmp_path / "work/latest.mnn"
    for link, target in ((save(NET, path), tmp_path / side), (path, tmp_path / model)):
        if link != target:
            target.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(link.rename(target), link.parent))
    opened = open_model(path)
    assert opened.net == NET and opened.side_files == ((tmp_path / side).resolve(),)
    x = {"x": floats(*NET.oplists[0].main.dims)}
    np.testing.assert_allclose(oracle.run(path, x)["y"], oracle.run(write(NET), x)["y"], atol=1e-5)


@pytest.mark.parametrize("name", [None, "w.bin"])
def test_a_linked_model_finds_the_side_file_of_its_target(name, tmp_path):
    side = save(NET, tmp_path / "runs/run7.mnn", name)
    side.rename(side.with_name(name or side.name))
    (tmp_path / "best.mnn").symlink_to("runs/run7.mnn")
    (tmp_path / "latest.mnn").symlink_to("best.mnn")
    assert open_model(tmp_path / "latest.mnn").net == NET


def test_the_side_file_beside_a_link_comes_first_as_in_mnn(tmp_path):
    side = save(NET, tmp_path / "run7.mnn")
    (tmp_path / "latest.mnn").symlink_to("run7.mnn")
    (tmp_path / "latest.mnn.weight").write_bytes(bytes(side.stat().st_size))
    assert not open_model(tmp_path / "latest.mnn").net.oplists[1].main.weight.any()


def test_external_path_in_a_download_cache(tmp_path):
    side = save(NET, tmp_path / "blobs/0a1b", "w.bin").rename(tmp_path / "blobs/2c3d")
    path = tmp_path / "snapshot/model.mnn"
    path.parent.mkdir()
    path.symlink_to("../blobs/0a1b")
    link = path.with_name("w.bin")
    link.symlink_to("../blobs/2c3d")
    assert open_model(path).net == NET

    link.unlink()
    link.symlink_to(side.rename(tmp_path / "secret"))
    with pytest.raises(MNNError, match="outside the model's folder"):
        open_model(path)
