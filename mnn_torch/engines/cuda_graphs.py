"""The engine for CUDA: the eager kernels, recorded once and replayed with no Python in between."""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Flat = Callable[..., Sequence[Tensor]]
Recording = tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]

_WARM_UP_CALLS = 3


class CaptureError(Exception):
    """A function does what a CUDA graph cannot hold, such as copying from the host or waiting for it."""


def record(function: Flat, inputs: Sequence[Tensor]) -> Flat:
    """``function`` for inputs like these, as one launch. Its calls must not depend on their data.

    A graph holds the kernels that the TF32 settings picked, so a call under other settings records another.
    """
    kept, lock = [x.clone() for x in inputs], threading.Lock()
    device = inputs[0].device if inputs else torch.device("cuda")
    with torch.cuda.device(device):
        pool = torch.cuda.graph_pool_handle()
        try:
            _refuse_waiting(function, kept)
            recordings = {_precision(): _capture(function, kept, pool)}
        except RuntimeError as error:
            # Ending a broken capture fails too, and that says less than what broke it.
            first = error.__context__ if isinstance(error.__context__, RuntimeError) else error
            reason = str(first).strip().partition("\n")[0]
            raise CaptureError(f"CUDA cannot record it as a graph: {reason}") from error
        finished = torch.cuda.current_stream().record_event()

    def replay(*given: Tensor) -> list[Tensor]:
        # The recordings share one set of buffers, so callers take turns, on the host and on the device.
        with lock, torch.cuda.device(device):
            finished.wait()
            for buffer, x in zip(kept, given, strict=True):
                buffer.copy_(x)
            if (precision := _precision()) not in recordings:
                recordings[precision] = _capture(function, kept, pool)
            graph, results = recordings[precision]
            graph.replay()
            copies = [x.clone() for x in results]
            finished.record()
        return copies

    return replay


def _precision() -> tuple[str, ...]:
    backends: Any = torch.backends
    return tuple(x.fp32_precision for x in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn))


def _refuse_waiting(function: Flat, inputs: Sequence[Tensor]) -> None:
    """Raise for an op that waits for the device, since a capture that breaks halfway is hard to undo."""
    function(*inputs)  # A first call may copy tables to the device.
    before = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # That the mode may miss some ops.
            torch.cuda.set_sync_debug_mode("error")
        function(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _capture(function: Flat, inputs: Sequence[Tensor], pool: Any) -> Recording:
    graph, main, side = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    try:
        # After a failed capture torch.cuda.graph leaves its stream current. This block puts ours back.
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_CALLS):  # Libraries pick their kernels and workspaces beforehand.
                function(*inputs)
            with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                return graph, function(*inputs)
    finally:
        main.wait_stream(side)
