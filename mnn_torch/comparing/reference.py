"""MNN's side of a comparison: which file it runs, and reading its tensors."""

import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..format.builder import NetBuilder
from ..format.schema import DataType, Input, Net, OpType, QuantizedFloatParam
from ..runtime import MNNProcess, jobs
from ..saving.atomic import write_model

_UNIT = QuantizedFloatParam(tensor_scale=np.ones(1, np.float32), clamp_min=-128, clamp_max=127)


def run_in_mnn(
    process: MNNProcess, net: Net, inputs: Mapping[str, Tensor], names: Sequence[str], int8: Collection[str]
) -> dict[str, Tensor]:
    """The tensors with these names. The binding passes no int8, so those in ``int8`` come as floats."""
    b = NetBuilder(net)
    asked = [_as_floats(b, name) if name in int8 else name for name in names]
    arrays = {}
    for name, x in inputs.items():
        key = _from_floats(b, name) if x.dtype == torch.int8 else name
        arrays[key] = (x.float() if x.is_floating_point() or key != name else x).cpu().numpy()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "model.mnn"), b.net(), None)
        process.call(os.chdir, folder)  # MNN then never sees a path that it may be unable to decode.
        results = process.call(jobs.run, "model.mnn", arrays, asked)
        process.call(os.chdir, tempfile.gettempdir())
    return {name: torch.from_numpy(results[key]) for name, key in zip(names, asked, strict=True)}


def _as_floats(b: NetBuilder, name: str) -> str:
    """Append a cast of an int8 tensor, and return its name."""
    return b.tensors[b.add(OpType.Int8ToFloat, _UNIT, b.tensors.index(name), name=f"{name}__as_floats")]


def _from_floats(b: NetBuilder, name: str) -> str:
    """Make an int8 input the cast of a new float one, and return that one's name."""
    codes = b.tensors.index(name)
    position, op = next((i, op) for i, op in enumerate(b.ops) if codes in op.output_indexes)
    assert isinstance(op.main, Input)
    b.ops, later = b.ops[:position], b.ops[position + 1 :]
    floats = b.add(OpType.Input, replace(op.main, dtype=DataType.DT_FLOAT), name=f"{name}__from_floats")
    b.write([codes], OpType.FloatToInt8, _UNIT, floats)
    b.ops += later
    return b.tensors[floats]
