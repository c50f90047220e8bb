"""A second torch device, "emu", that holds real values in host memory and plays CUDA or MPS.

Torch has one slot for such a device and never frees it, so these tests get a process of their own.
"""

import contextlib

import pytest
import torch

from mnn_torch.optimizing.engines import ENGINES
from mnn_torch.support import devices

from . import autocast, graphs, kernels, rules
from .memory import DEVICE


@contextlib.contextmanager
def playing(backend):
    """The device, under the rules of "cuda" or "mps". The library takes the paths that it would there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "rules", rules.RULES[backend])
        patch.setattr(autocast, "backend", backend)
        patch.setattr(devices, "backend", lambda x: backend if x.device == DEVICE else x.device.type)
        if backend == "cuda":
            patch.setitem(ENGINES, DEVICE.type, ENGINES["cuda"])
            for name, stand_in in graphs.STAND_INS.items():
                patch.setattr(torch.cuda, name, stand_in)
        yield DEVICE
