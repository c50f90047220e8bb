"""The engine for CUDA: the eager kernels, recorded once and replayed with no Python in between."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from .capture import Flat, Say


def build(function: Flat, inputs: Sequence[Tensor], say: Say) -> Flat:
    say("Recording a CUDA graph")
    kept, graph, lock = [x.clone() for x in inputs], torch.cuda.CUDAGraph(), threading.Lock()
    device = inputs[0].device if inputs else torch.device("cuda")
    with torch.cuda.device(device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # Libraries pick their kernels and workspaces before the recording.
            for _ in range(3):
                function(*kept)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, stream=side):
            results = function(*kept)
        finished = torch.cuda.current_stream().record_event()

    def replay(*given: Tensor) -> list[Tensor]:
        # The recording has one set of buffers, so callers take turns, on the host and on the device.
        with lock, torch.cuda.device(device):
            finished.wait()
            for buffer, x in zip(kept, given, strict=True):
                buffer.copy_(x)
            graph.replay()
            copies = [x.clone() for x in results]
            finished.record()
        return copies

    return replay
