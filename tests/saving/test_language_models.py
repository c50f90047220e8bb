"""Layers without a bias, and the folders whose other files point into the side file."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import mnn_torch
from mnn_torch.format import read
from mnn_torch.format.schema import Convolution2D, OpType
from mnn_torch.format.weights import encode_conv
from tests.importer.learning.nets import after_a_layer, conv, noise
from tests.saving.steps import assert_mnn_agrees
from tests.support import corpus

KINDS = {
    "plain": (noise(4, 4, 1, 1), {}),
    "depthwise": (noise(4, 1, 3, 3), {"kind": OpType.ConvolutionDepthwise, "group": 4}),
    "transposed": (noise(4, 4, 2, 2), {"kind": OpType.Deconvolution}),
}


def without_bias(kind="plain", storage="int4"):
    (graph, x), (weight, options) = after_a_layer(4, (8, 9)), KINDS[kind]
    y = conv(graph, x, weight, np.empty(0, np.float32), "head", **options)
    graph.ops[-2].main = encode_conv(graph.ops[-2].main, weight, storage)
    return graph.file(y)


@pytest.mark.parametrize("side_file", [False, True])
@pytest.mark.parametrize("storage", ["float32", "fp16", "int4"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_without_a_bias_runs_in_mnn(kind, storage, side_file, tmp_path):
    model, path = mnn_torch.load(without_bias(kind, storage)), tmp_path / "m.mnn"
    mnn_torch.save(model, path, side_file=side_file)
    assert_mnn_agrees(model, path)
    assert mnn_torch.load(path).head.bias is None


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("reader", ["llm_config.json", "lora.mnn"])
def test_offsets_that_would_go_stale_are_refused(reader, tmp_path):
    (folder := tmp_path / "llm").mkdir()
    mnn_torch.save(mnn_torch.load(without_bias()), path := folder / "llm.mnn", side_file=True)
    head = [op.main for op in read(path.read_bytes()).oplists if isinstance(op.main, Convolution2D)][-1]
    start, codes, scales, *_ = head.external
    tie = {"weight_offset": start + codes - 8, "alpha_offset": start + codes, "alpha_size": scales}
    (folder / "llm_config.json").write_text(json.dumps({"tie_embeddings": tie} if "json" in reader else {}))
    if reader == "lora.mnn":
        shutil.copy(path, folder / reader)
    before, model = contents(folder), mnn_torch.load(path)
    mnn_torch.save(model, path)
    assert contents(folder) == before
    for target in (path, tmp_path / "llm.mnn")[: 1 + ("json" in reader)]:
        with pytest.raises(mnn_torch.MNNError, match=rf"'{reader}' finds weights.*mnn_torch\.llm\.save"):
            mnn_torch.save(model, target, weights=8)
    assert contents(folder) == before


@pytest.mark.slow
@corpus.needs_corpus
@pytest.mark.parametrize("name", ["qwen2_tied_q4", "llama_lora", "qwen3_moe", "llama_fp16_embed4"])
def test_an_untouched_language_model_keeps_its_weights_in_place(name, tmp_path):
    folder = shutil.copytree(corpus.FOLDER / "llm" / name, tmp_path / name, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    before = contents(folder)
    mnn_torch.save(mnn_torch.load(folder / "llm.mnn"), folder / "llm.mnn")
    assert contents(folder)["llm.mnn.weight"] == before["llm.mnn.weight"]
    old, new = (read(files["llm.mnn"]) for files in (before, contents(folder)))
    for op, saved in zip(old.oplists, new.oplists, strict=True):
        extent = getattr(op.main, "external", ())
        assert saved == (replace(op, main=replace(op.main, external=extent[:5])) if extent else op)
