"""``inspect``, ``run`` and ``demo``."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mnn_torch import data
from mnn_torch.cli import main
from mnn_torch.format.schema import BinaryOp, OpType
from mnn_torch.format.schema import BinaryOpOperation as Binary
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "我的 模型").mkdir()
    monkeypatch.chdir(tmp_path / "我的 模型")


def identity(shape, layout="NCHW"):
    graph = Graph()
    graph.op(OpType.Identity, None, graph.input("x", shape, layout), name="file")
    with open("模型 1.mnn", "wb") as file:
        file.write(graph.file())
    return file.name


def run(*args):
    assert main(["run", *map(str, args)]) == 0
    return dict(np.load("outputs.npz"))


def test_inspect(capsys):
    assert main(["inspect", str(data.UPSCALER), "--json"]) == 0
    assert {"Scale", "DepthToSpace"} <= {
        layer["type"] for layer in json.loads(capsys.readouterr().out)["layers"]
    }
    assert main(["inspect", str(data.UPSCALER)]) == 0
    assert "input  image: float32 [1, 3, -1, -1] NCHW" in capsys.readouterr().out


def test_run_on_a_photo_matches_mnn():
    Image.fromarray(PIXELS).save("照片 1.png")
    actual = run(data.UPSCALER, "照片 1.png", "--mean", "1,2,3", "--normal", 0.004)
    x = (PIXELS - np.array([1, 2, 3])) * 0.004
    assert_matches(actual, oracle.run(data.UPSCALER, {"image": x.transpose(2, 0, 1)[None]}), 1e-5)


def test_photos_as_people_save_them():
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn a quarter clockwise to view.
    Image.fromarray(np.rot90(PIXELS)).save("rotated.png", exif=exif)
    Image.fromarray(PIXELS).convert("RGBA").save("alpha.png")
    Image.fromarray(PIXELS).quantize(256, Image.Quantize.MAXCOVERAGE).save("palette.png")
    Image.fromarray(PIXELS[..., 0]).save("grey.png")
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save("deep.png")
    Image.open("deep.png").save("deep.pgm")
    files = "rotated.png", "alpha.png", "palette.png", "grey.png", "deep.png", "deep.pgm"
    batch = run(identity((1, 6, 8, 3), "NHWC"), *files)
    np.testing.assert_array_equal(batch["file"], [PIXELS] * 3 + [PIXELS[..., [0, 0, 0]]] * 3)
    np.testing.assert_array_equal(run(identity((1, 1, 6, 8)), "grey.png")["file"][0, 0], PIXELS[..., 0])


def test_photos_are_fitted_to_the_input():
    Image.fromarray(PIXELS).save("a.png")
    assert run(identity((1, 3, 4, 5)), "a.png")["file"].shape == (1, 3, 4, 5)
    assert run(identity((1, 3, -1, -1)), "a.png", "--size", 2, 7)["file"].shape == (1, 3, 2, 7)
    np.testing.assert_array_equal(run(identity((1, 6, 8, 3)), "a.png", "--bgr")["file"][0], PIXELS[..., ::-1])
    np.testing.assert_array_equal(run(identity((1, -1, 3)), "a.png")["file"], PIXELS)


def test_arrays_go_by_name_or_in_order():
    graph = Graph()
    graph.op(
        OpType.BinaryOp,
        BinaryOp(op_type=Binary.SUB),
        graph.input("a", (2,)),
        graph.input("b", (2,)),
        name="y",
    )
    with open("m.mnn", "wb") as file:
        file.write(graph.file())
    np.savez("both.npz", b=[1, 2], a=[5.0, 5.0])
    np.savez("b.npz", b=[1, 2])
    np.save("a.npy", [5.0, 5.0])
    np.save("b.npy", [1.0, 2.0])
    for paths in (["both.npz"], ["a.npy", "b.npy"], ["b.npz", "a.npy"]):
        assert run("m.mnn", *paths)["y"].tolist() == [4, 3]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["inspect", "absent.mnn"], "absent.mnn: missing"),
        (["inspect", "empty"], "empty: the file is empty"),
        (["run", data.UPSCALER, "absent.png"], "absent.png: No such file"),
        (["run", data.UPSCALER, "empty"], "empty: cannot identify image"),
        (["run", data.UPSCALER, "flat.npy"], "must have rank 4"),
        (["run", data.UPSCALER, "objects.npy"], "objects.npy: "),
        (["run", data.UPSCALER, "header.npy"], "header.npy: "),
        (["run", data.UPSCALER, "damaged.npz"], "damaged.npz: "),
        (["run", data.UPSCALER, "float.tif"], "float.tif: its 32-bit pixels have no fixed range"),
        (["run", data.UPSCALER, "flat.npy", "--normal", "0.5"], "apply to images"),
        (["run", data.UPSCALER, "flat.npy", "-o", "flat.npy"], "would overwrite an input"),
        (["run", data.UPSCALER, "flat.npy", "--device", "xla"], "has no xla device"),
        (["run", data.UPSCALER, data.PHOTO, "--mean", "1,2"], "mean"),
    ],
)
def test_an_error_is_one_line(args, message, capsys):
    open("empty", "w").close()
    np.save("flat.npy", np.zeros(3))
    np.save("objects.npy", np.array([{}]))
    Path("header.npy").write_bytes(Path("flat.npy").read_bytes().replace(b"}", b"("))
    np.savez_compressed("whole.npz", image=PIXELS)
    whole = Path("whole.npz").read_bytes()
    Path("damaged.npz").write_bytes(whole[:59] + b"\xff" * 8 + whole[67:])
    Image.fromarray(np.float32(PIXELS[..., 0] / 255)).save("float.tif")
    assert main(list(map(str, args))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_demo_beats_bilinear(capsys):
    assert main(["demo"]) == 0
    bilinear, network = map(float, re.findall(r"([\d.]+) dB", capsys.readouterr().out))
    assert network > bilinear + 1
    assert Image.open("demo.png").width > 3 * Image.open(data.PHOTO).width
    assert data.UPSCALER.stat().st_size < 200_000


@pytest.mark.parametrize(
    ("args", "module", "extra"),
    [
        (["compare", data.UPSCALER], "MNN", "mnn"),
        (["compare", data.UPSCALER, "--plot", "errors.png"], "matplotlib", "plot"),
        *((["export", data.UPSCALER, "out.onnx"], x, "onnx") for x in ("onnx", "onnxruntime", "onnxscript")),
    ],
)
def test_a_missing_extra_gives_the_install_command(args, module, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(list(map(str, args))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"needs {module}:" in line and f'pip install ".[{extra}]"' in line


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "mnn_torch", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "inspect" in result.stdout
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)
