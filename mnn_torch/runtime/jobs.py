"""What an :class:`MNNProcess` is asked to do. Each function imports MNN, so call none of them directly."""

import contextlib
import ctypes
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..format import read
from ..format.interface import input_ops, output_names
from ..format.schema import Input, Usage

_WINOGRAD_HINT = 3
_CONFIG = {"backend": 0, "numThread": 1, "precision": 1}


def run(path: str, inputs: Mapping[str, np.ndarray], outputs: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Run a file on the CPU with Winograd off. Arrays go in and out in the file's own axis order."""
    net = read(Path(path).read_bytes())
    layouts = {
        net.tensor_name[op.output_indexes[0]]: op.main.dformat.name
        for op in input_ops(net)
        if isinstance(op.main, Input)
    }
    arrays = {name: _narrow(inputs[name]) for name in layouts if name in inputs}
    runner = _run_session if net.usage == Usage.INFERENCE_STATIC else _run_module
    try:
        return runner(path, arrays, layouts, list(outputs or output_names(net)))
    finally:
        ctypes.CDLL(None).fflush(None)  # The reason for a failure is in C's output buffer.


def _narrow(array: np.ndarray) -> np.ndarray:
    array = np.asarray(array)
    if array.dtype in (np.uint8, np.int8):
        return array.copy(order="C")
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32, order="C")


def to_variable(array: np.ndarray, layout: str) -> Any:
    """An ``MNN.expr`` variable with the given layout tag."""
    from MNN import expr

    dtype = {"float32": expr.float, "int32": expr.int, "uint8": expr.uint8, "int8": expr.int8}
    plain = expr.NHWC if layout == "NHWC" else expr.NCHW
    if array.size:
        variable = expr.const(array, list(array.shape), plain, dtype[array.dtype.name])
    else:
        variable = expr.placeholder(list(array.shape), plain, dtype[array.dtype.name])
    return expr.convert(variable, expr.NC4HW4) if layout == "NC4HW4" else variable


def to_array(variable: Any) -> np.ndarray:
    """A copy of an ``MNN.expr`` variable, unpacked if it is NC4HW4."""
    from MNN import expr

    if variable.data_format == expr.NC4HW4:
        variable = expr.convert(variable, expr.NCHW)
    if 0 in variable.shape:
        return np.zeros(variable.shape, np.float32 if variable.dtype == expr.float else np.int32)
    return np.array(variable.read()).reshape(variable.shape)


def open_module(path: str, inputs: list[str], outputs: list[str]) -> tuple[Any, Any]:
    """A file as :func:`run` runs it, and the runtime, which the caller keeps for as long."""
    import MNN

    manager = MNN.nn.create_runtime_manager((_CONFIG,))
    manager.set_hint(_WINOGRAD_HINT, 0)
    return MNN.nn.load_module_from_file(path, inputs, outputs, runtime_manager=manager), manager


def _run_module(
    path: str, inputs: dict[str, np.ndarray], layouts: dict[str, str], outputs: list[str]
) -> dict[str, np.ndarray]:
    module, _manager = open_module(path, list(inputs), outputs)
    variables = [to_variable(array, layouts[name]) for name, array in inputs.items()]
    results = module.forward(variables)
    if len(results) != len(outputs):
        raise RuntimeError("the model does not run")
    return {name: to_array(result) for name, result in zip(outputs, results, strict=True)}


def _run_session(
    path: str, inputs: dict[str, np.ndarray], layouts: dict[str, str], outputs: list[str]
) -> dict[str, np.ndarray]:
    import MNN

    def host(like: Any, array: np.ndarray) -> Any:
        return MNN.Tensor(array.shape, like.getDataType(), array, like.getDimensionType())

    interpreter = MNN.Interpreter(path)
    interpreter.setSessionHint(_WINOGRAD_HINT, 0)
    session = interpreter.createSession({"numThread": 1, "precision": "high", "saveTensors": tuple(outputs)})
    for name, array in inputs.items():
        tensor = interpreter.getSessionInput(session, name)
        tensor.copyFrom(host(tensor, array))
    if interpreter.runSession(session):
        raise RuntimeError("the model does not run")
    results = {}
    for name in outputs:
        tensor = interpreter.getSessionOutput(session, name)
        copy = host(tensor, np.zeros(tensor.getShape(), tensor.getNumpyData().dtype))
        tensor.copyToHostTensor(copy)
        results[name] = np.array(copy.getNumpyData())
    return results


def convert(source: str, target: str, *flags: str, framework: str = "ONNX") -> None:
    """Run MNN's converter through its extension module: its Python wrapper would install telemetry."""
    import _tools

    source, target = str(Path(source).absolute()), str(Path(target).absolute())
    Path(target).unlink(missing_ok=True)  # A new file is the converter's only sign of success.
    files = ["--modelFile", source, "--MNNModel", target]
    # Large weights pass through a file of a fixed name in the working directory: two converters that share
    # one silently get zeros or each other's weights. Paths among the flags must be absolute.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _tools.mnnconvert(["mnnconvert", "-f", framework, *files, "--bizCode", "mnn", *flags])
    ctypes.CDLL(None).fflush(None)
    if not Path(target).exists():
        raise RuntimeError("the converter wrote no model")


def quantize(source: str, target: str, config: str) -> None:
    """Run MNN's offline quantiser, like :func:`convert` without its wrapper. The paths must be absolute."""
    import _tools

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _tools.mnnquant(["mnnquant", source, target, config])
