"""Published models and converted cases, which live outside the repository."""

import io
import json
import os
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.support import oracle

FOLDER = Path(os.environ["MNN_TORCH_CORPUS"]) if os.environ.get("MNN_TORCH_CORPUS") else None
needs_corpus = pytest.mark.skipif(FOLDER is None, reason="MNN_TORCH_CORPUS does not name the corpus folder")
MANIFEST = {m["name"]: m for m in json.loads((FOLDER / "models/manifest.json").read_text())} if FOLDER else {}


def each_model(*groups, where=lambda entry: True):
    """Parametrise a test's ``name`` over the models of these groups, or of all. There must be some."""
    names = [name for name, m in MANIFEST.items() if (not groups or m["group"] in groups) and where(m)]
    if FOLDER and not names:
        raise LookupError(f"no model in {FOLDER} passes this test's filter")
    return pytest.mark.parametrize("name", names if FOLDER else [pytest.param("", marks=needs_corpus)])


def path(name):
    return FOLDER / "models" / f"{name}.mnn"


def inputs(name, seed=0):
    """Uniform random arrays by input name, in the manifest's shapes and ranges."""
    generator = np.random.default_rng(seed)
    return {
        x["name"]: generator.uniform(*x["range"], x["shape"]).astype(x["dtype"])
        for x in MANIFEST[name]["inputs"]
    }


@cache
def mnn_outputs(name):
    return oracle.run(path(name), inputs(name))


@cache
def _archive():
    return zipfile.ZipFile(FOLDER / "cases.zip")


CASES = json.loads(_archive().read("index.json")) if FOLDER else {}


def case(name):
    """A converted case: the model's bytes, then its inputs and its expected outputs by name."""
    arrays = np.load(io.BytesIO(_archive().read(f"{name}.npz")))
    sides = [
        {key.split(":", 2)[2]: arrays[key] for key in arrays if key.startswith(p)}
        for p in ("0:in:", "0:out:")
    ]
    return _archive().read(f"{name}.mnn"), *sides
