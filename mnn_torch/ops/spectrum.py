"""The short-time Fourier transform."""

import torch
from torch import Tensor

from ..support.checks import check_count
from .reduction import widen


def stft(signal: Tensor, step: int, window: Tensor, onesided: bool = True) -> Tensor:
    """ONNX's STFT: (N, length), or (N, length, 1 or 2), to (N, frames, bins, 2), with no padding.

    See ``source/backend/cpu/CPUStft.cpp``.

    >>> stft(torch.ones(1, 6), 2, torch.ones(4))[0, :, 0, 0].tolist()
    [4.0, 4.0]
    """
    check_count("step", step)
    parts = widen(signal[..., None] if signal.ndim == 2 else signal)
    if parts.ndim != 3 or parts.shape[2] not in (1, 2):
        raise ValueError(f"expected (N, length) or (N, length, 1 or 2), got {list(signal.shape)}")
    length = window.shape[0]
    frames = parts.unfold(1, length, step) * widen(window)
    real = frames[:, :, 0]
    if parts.shape[2] == 1 and onesided:
        return _off_zero(torch.view_as_real(torch.fft.rfft(real)).to(signal.dtype))
    imaginary = frames[:, :, 1] if parts.shape[2] == 2 else torch.zeros_like(real)
    spectrum = torch.view_as_real(torch.fft.fft(torch.view_as_complex(torch.stack([real, imaginary], -1))))
    return _off_zero((spectrum[:, :, : length // 2 + 1] if onesided else spectrum).to(signal.dtype))


def _off_zero(spectrum: Tensor) -> Tensor:
    """Put one rounding error of its frame in place of each real part that cancelled to exactly 0.

    MNN's transform leaves such noise, and converted models rely on it: their phase is ``atan(im / re)``.
    """
    values = spectrum.detach()
    largest = values.abs().amax((2, 3), keepdim=True)
    noise = (largest * torch.finfo(widen(values).dtype).eps / 2).clamp(min=torch.finfo(spectrum.dtype).tiny)
    real = spectrum[..., :1]
    return torch.cat([torch.where((real == 0) & (largest > 0), real + noise, real), spectrum[..., 1:]], -1)
