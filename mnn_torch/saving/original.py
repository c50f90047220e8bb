"""The whole of the file that a model came from."""

import zlib
from typing import Any

import torch
from torch import Tensor

from ..format.schema import Net
from ..graph.origins import Origin
from ..graph.program import Program
from ..model.module import Model
from ..model.weights import gathered


def original_net(model: Model) -> tuple[Net, dict[Origin, str]]:
    """The model's file, with the float32 weights that only the parameters hold put back.

    Also returns the names of those that are no longer the file's. A removed or resized one is given zeros.
    """
    values, changed = {}, {}
    names = {
        origin: f"{prefix}.{name}".lstrip(".")
        for prefix, program in model.named_modules()
        if isinstance(program, Program)
        for name, origin in program.origins.items()
    }
    for origin, (size, checksum) in model.source.omitted.items():
        found: Any = model
        for part in names.get(origin, "").split("."):
            found = getattr(found, part, None)
        fits = isinstance(found, Tensor) and found.numel() == size
        tensor = gathered(found) if fits else torch.zeros(size, device="cpu")
        values[origin] = tensor.to("cpu", torch.float32).reshape(-1).contiguous().numpy()
        if not fits or (tensor.itemsize >= 4 and zlib.crc32(values[origin].data) != checksum):
            changed[origin] = names.get(origin, origin.graph)
    return model.source.restored(values), changed
