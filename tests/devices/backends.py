"""The second device: the emulated one, or a real one that ``MNN_TORCH_DEVICE`` names."""

import contextlib
import os

import torch

REAL = os.environ.get("MNN_TORCH_DEVICE")
BACKENDS = [REAL] if REAL else ["cuda", "mps"]
if not REAL:
    from . import emulator


def second_device(backend):
    """A context that gives the device. The emulated one keeps the rules of ``backend`` inside it."""
    return contextlib.nullcontext(torch.empty(0, device=REAL).device) if REAL else emulator.playing(backend)
