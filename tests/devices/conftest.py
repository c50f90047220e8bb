"""Tests on a second device: the emulated one, or a real one that ``MNN_TORCH_DEVICE`` names.

A test that takes ``device`` runs under CUDA's rules and under MPS's; one that takes ``cuda`` runs under
CUDA's alone. TF32 is as torch leaves it, so a test that compares numbers itself also takes ``exact``.
"""

import os

import pytest
import torch

from mnn_torch.checking.precision import full_precision

REAL = os.environ.get("MNN_TORCH_DEVICE")
if not REAL:
    from . import emulator


def _device(backend):
    if not REAL:
        with emulator.playing(backend) as device:
            yield device
    elif backend == REAL:
        yield torch.empty(0, device=REAL).device
    else:
        pytest.skip(f"it is for {backend}")


@pytest.fixture(params=[REAL] if REAL else ["cuda", "mps"])
def device(request):
    yield from _device(request.param)


@pytest.fixture
def cuda():
    yield from _device("cuda")


@pytest.fixture
def exact():
    with full_precision():
        yield
