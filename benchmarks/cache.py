"""Torch models as MNN's converter writes them, made once and kept in the user's cache folder."""

import os
import tempfile
import warnings
from pathlib import Path

import torch

from mnn_torch.runtime import MNNProcess, jobs

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mnn-torch" / "models"


def convert_once(name, build, inputs, **export_options):
    """The path of ``build()`` as a ``.mnn`` file, with its ``.onnx`` file beside it.

    ``inputs`` maps the input names to example tensors.
    """
    path = CACHE / f"{name}.mnn"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder, warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            source, target = Path(folder, "model.onnx"), Path(folder, "model.mnn")
            options = {"input_names": list(inputs), "dynamo": False, **export_options}
            torch.onnx.export(build().eval(), tuple(inputs.values()), source, **options)
            with MNNProcess(timeout=900) as process:
                process.call(jobs.convert, str(source), str(target))
            source.replace(path.with_suffix(".onnx"))
            target.replace(path)
    return path
