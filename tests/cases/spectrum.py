import numpy as np

from mnn_torch.format.schema import OpType, StftParam
from tests.cases.case import Case, const, floats, given


def row(label, signal, step, length, onesided=True, **options):
    operands = [signal, step, const(floats(length, low=0))]
    options = {"parity_only": True, "tolerance": 2e-5} | options
    return Case(OpType.Stft, StftParam(abs=onesided), operands, label=label, **options)


def numpy_stft(signal, step, window):
    frames = np.lib.stride_tricks.sliding_window_view(signal, len(window), 1)[:, ::step]
    spectrum = np.fft.rfft(frames * window)
    return np.stack([spectrum.real, spectrum.imag], -1)


CASES = [
    row("", floats(2, 40, 1), const(3), 8, parity_only=False, resized=[floats(3, 57, 1)]),
    row("rank-2", floats(2, 40), given(5), 16),
    row("odd-window", floats(2, 40, 1), const(4), 11),
    row("two-sided", floats(2, 40, 1), const(4), 12, onesided=False),
    row("complex", floats(2, 40, 2), const(4), 8, onesided=False, parity_only=False),
    row("complex-one-sided", floats(2, 40, 2), const(4), 8),
    row("speech", floats(1, 1000), const(160), 400, reference=numpy_stft),
]
