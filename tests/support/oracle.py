"""The real MNN runtime and converter, which give the tests their expected values."""

import atexit
import tempfile
import warnings
from pathlib import Path

from mnn_torch.runtime import MNNProcess, jobs

_process = MNNProcess(timeout=300)
atexit.register(_process.close)

call = _process.call


def run(model, inputs, outputs=()):
    """MNN's outputs by name, for a path or the bytes of a model and arrays or tensors by name."""
    if not isinstance(model, bytes):
        arrays = {name: x.detach().numpy() if hasattr(x, "detach") else x for name, x in inputs.items()}
        return call(jobs.run, str(model), arrays, outputs)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mnn")
        path.write_bytes(model)
        return run(path, inputs, outputs)


def convert(source, target, *flags, framework="ONNX"):
    """Run MNN's converter. It keeps its options in globals, so each call gets a new process."""
    with MNNProcess(timeout=900) as process:
        process.call(jobs.convert, str(source), str(target), *flags, framework=framework)
    return target


def convert_torch(module, inputs, target, *flags, **export_options):
    """Convert a torch module through ONNX. ``inputs`` maps the input names to example tensors."""
    import torch

    onnx_path = Path(target).with_suffix(".onnx")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"dynamo": False, "opset_version": 17} | export_options
        torch.onnx.export(module, tuple(inputs.values()), onnx_path, input_names=list(inputs), **options)
    return convert(onnx_path, target, *flags)
