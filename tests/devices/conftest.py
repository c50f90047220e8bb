"""A test that takes ``device`` runs on each back end, and one that takes ``cuda`` on that alone.

TF32 is as torch leaves it, so a test that compares numbers itself also takes ``exact``.
"""

import pytest

from mnn_torch.checking.precision import full_precision

from .backends import BACKENDS, second_device


@pytest.fixture(params=BACKENDS)
def device(request):
    with second_device(request.param) as device:
        yield device


@pytest.fixture
def cuda():
    if "cuda" not in BACKENDS:
        pytest.skip("it is for CUDA")
    with second_device("cuda") as device:
        yield device


@pytest.fixture
def exact():
    with full_precision():
        yield
