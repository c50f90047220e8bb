"""Files as users have them, and outputs that would destroy one."""

import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import mnn_torch
from mnn_torch import data
from mnn_torch.cli import main
from mnn_torch.format.schema import OpType
from mnn_torch.format.weights import make_blob
from tests.cli.test_cli import folder, identity, run  # noqa: F401
from tests.format.test_side_files import NET, save
from tests.support.graphs import Graph
from tests.support.subgraphs import binary


@pytest.mark.parametrize(
    "command",
    [
        "weights s.mnn {}",
        "run s.mnn x.npy -o {}",
        "export s.mnn {} x.npy",
        "compare s.mnn x.npy --plot {}",
        "pack s.mnn w.pt {}",
    ],
)
@pytest.mark.parametrize("output", ["s.mnn.weight", "hard-model", "hard-side", "soft-side"])
def test_no_output_overwrites_an_input(command, output, capsys):
    side = save(NET, Path("s.mnn"))
    np.save("x.npy", np.zeros(NET.oplists[0].main.dims))
    torch.save({}, "w.pt")
    os.link("s.mnn", "hard-model")
    os.link(side, "hard-side")
    os.symlink(side, "soft-side")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(command.format(output).split()) == 2
    assert "would overwrite an input" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_side_files_of_any_name_are_kept():
    save(NET, Path("s.mnn"), "out.mnn.weight").rename("out.mnn.weight")
    torch.save({}, "w.pt")
    assert main(["weights", "s.mnn", "out.mnn.weight"]) == 2
    assert main(["pack", "s.mnn", "w.pt", "out.mnn"]) == 2
    assert main(["pack", "s.mnn", "w.pt", "s.mnn"]) == 0


def test_npz_files_that_name_one_input_form_a_batch(capsys):
    g = Graph()
    y = binary(g, "SUB", g.input("a", (1, 2)), g.input("b", (1, 2)))
    Path("m.mnn").write_bytes(
        g.file(g.op(OpType.Identity, None, binary(g, "MUL", y, g.input("k", (2,))), name="y"))
    )
    for i in range(3):
        np.savez(f"{i}.npz", a=[[i, 10 * i]], b=[[1, 1]], k=[1, 2])
    assert run("m.mnn", "2.npz", "0.npz", "1.npz")["y"].tolist() == [[1, 38], [-1, -2], [0, 18]]

    np.savez("other.npz", a=[[0, 0]], b=[[0, 0]], k=[5, 5])
    np.savez("short.npz", a=[[0, 0]])
    for name in ("other.npz", "short.npz"):
        assert main(["run", "m.mnn", "0.npz", "1.npz", name]) == 2
        assert "cannot make one batch" in capsys.readouterr().err

    np.savez("x.npz", x=[[1, 2]])
    np.save("x.npy", [[3, 4]])
    assert run(identity((1, 2)), "x.npz", "x.npy", "x.npz")["file"].tolist() == [[1, 2], [3, 4], [1, 2]]


def test_a_transparent_picture_is_laid_on_white():
    ink = np.uint8([[255, 0, 255], [0, 255, 0]])
    black = np.zeros_like(ink)
    Image.fromarray(np.dstack([black] * 3 + [ink])).save("rgba.png")
    Image.fromarray(np.dstack([black, ink])).save("la.png")
    keyed = np.where(ink, 0, 7).astype(np.uint8)
    Image.fromarray(keyed).save("grey.png", transparency=7)
    Image.fromarray(keyed.astype(np.uint16)).save("deep.png", transparency=7)
    Image.fromarray(keyed).convert("P").save("palette.png", transparency=7)
    Image.fromarray(keyed).convert("RGB").save("rgb.png", transparency=(7, 7, 7))
    files = sorted(Path().glob("*.png"))
    for channels in (1, 3):
        batch = run(identity((1, channels, 2, 3)), *files)["file"]
        np.testing.assert_array_equal(batch, np.broadcast_to(255 - ink, (6, channels, 2, 3)))
    np.testing.assert_array_equal(run(identity((1, 4, 2, 3)), *files)["file"][:, 3], [ink] * 6)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("form", ["safetensors", "state_dict", "checkpoint"])
def test_pack_takes_weights_as_training_saves_them(prefix, form):
    save(NET, Path("s.mnn"))
    state = {name: x + 1 for name, x in mnn_torch.load("s.mnn").state_dict().items()}
    stored = {prefix + name: x for name, x in state.items()}
    if form == "safetensors":
        save_file(stored, "w")
    else:
        optimizer = torch.optim.SGD([torch.zeros(1)]).state_dict()
        torch.save(
            stored if form == "state_dict" else {"model": stored, "epoch": 3, "optimizer": optimizer}, "w"
        )
    assert main(["pack", "s.mnn", "w", "out.mnn"]) == 0
    torch.testing.assert_close(mnn_torch.load("out.mnn").state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(1, 1), "save its state_dict"),
        ([torch.ones(1)], "holds no state_dict"),
        (
            {"model": {"a": torch.ones(1)}, "ema": {"a": torch.ones(1)}},
            "several sets of weights (model, ema)",
        ),
        ({"a": torch.ones(1), "module.a": torch.ones(1)}, "twice"),
    ],
)
def test_pack_refuses_other_pickles(content, message, capsys):
    torch.save(content, "w.pt")
    assert main(["pack", str(data.UPSCALER), "w.pt", "out.mnn"]) == 2
    assert message in capsys.readouterr().err


def test_weights_of_a_snapshot():
    g = Graph()
    g.op(OpType.TrainableParam, make_blob(np.float32([[1, 2]])), name="w")
    Path("s.mnn").write_bytes(g.file())
    assert main(["weights", "s.mnn", "w.safetensors"]) == 0
    assert load_file("w.safetensors")["w"].tolist() == [[1, 2]]


def test_output_under_a_legacy_code_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer := io.BytesIO(), "cp1252", write_through=True))
    assert main(["inspect", identity((1, 2))]) == 0
    assert rb"\u6a21\u578b 1.mnn" in buffer.getvalue() and b"-----" in buffer.getvalue()
