"""The checks' own precision, under each way that a process may have set torch's."""

import contextlib
import threading

import pytest
import torch
from torch import backends

from mnn_torch.checking.precision import full_precision

SETTINGS = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul


def readings():
    found = [setting.fp32_precision for setting in (backends, *SETTINGS)]
    for read in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        with contextlib.suppress(RuntimeError):
            found.append(read())
    return found


@pytest.fixture(autouse=True)
def defaults_afterwards():
    yield
    backends.fp32_precision, backends.cudnn.allow_tf32 = "none", True
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"


WAYS = {
    "default": lambda: None,
    "off": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "cublas": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "general": lambda: setattr(backends, "fp32_precision", "tf32"),
    "one op": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_is_off_inside_and_restored_after_an_error(way):
    WAYS[way]()
    before = readings()
    with pytest.raises(KeyError), full_precision():
        with full_precision():
            pass
        assert {setting.fp32_precision for setting in SETTINGS} <= {"none", "ieee"}
        assert len(readings()) >= len(before), "an older switch can no longer be read"
        raise KeyError
    assert readings() == before


def test_the_last_thread_to_leave_restores():
    before, entered, leave = readings(), threading.Event(), threading.Event()

    def check():
        with full_precision():
            entered.set()
            leave.wait()

    other = threading.Thread(target=check)
    with full_precision():
        other.start()
        entered.wait()
    still_off = not backends.cudnn.allow_tf32
    leave.set()
    other.join()
    assert still_off
    assert readings() == before
