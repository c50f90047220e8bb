"""Running float32 at its full precision, whatever the process has allowed torch to trade for speed."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_lock, _restore = threading.Lock(), contextlib.ExitStack()
_depth = 0


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turn TF32 off, and bfloat16 in float32 products on the CPU, and afterwards put the settings back.

    CUDA's default rounds a convolution's operands to 11 bits, which a check would take for a wrong layer.
    The settings belong to the process, so with several threads inside, the last to leave restores them.

    >>> with full_precision():
    ...     torch.backends.cudnn.allow_tf32
    False
    """
    global _depth
    try:
        with _lock:
            _depth += 1
            if _depth == 1:
                _turn_off()
        yield
    finally:
        with _lock:
            _depth -= 1
            if not _depth:
                _restore.close()


def _turn_off() -> None:
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    settings = backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn
    for setting in settings:
        _restore.callback(_put_back, setting, setting.fp32_precision)
    # Torch's two older switches follow, since reading one raises while it contradicts the settings above.
    # torch.export reads them. One that contradicts them already is left alone.
    with contextlib.suppress(RuntimeError):
        _restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with contextlib.suppress(RuntimeError):
        _restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        cudnn.allow_tf32 = False
    for setting in settings:
        setting.fp32_precision = "none"  # Follow the process's general setting, unless that is a fast one.
        if setting.fp32_precision not in ("none", "ieee"):
            setting.fp32_precision = "ieee"


def _put_back(setting: Any, precision: str) -> None:
    """Torch reports the general setting for one that follows it, which should go on following it."""
    setting.fp32_precision = "none"
    if setting.fp32_precision != precision:
        setting.fp32_precision = precision
