"""CUDA graphs: a capture notes each kernel with its buffers, and a replay runs them again on those."""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

state = SimpleNamespace(capture=None, sync_debug_mode=0)

# They read a value, a length or a solver's status back.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_linalg_svd"}


def check(name, args, given):
    """Raise for a kernel that makes the host and the device wait for each other, where that is forbidden."""
    if state.capture is None and state.sync_debug_mode != "error":
        return
    copies = any(x.is_cpu and (x.ndim or name == "copy_") for x in given)
    masks = name == "index" and any(x is not None and x.dtype == torch.bool for x in args[1])
    if copies or masks or name in _WAITING or "unique" in name:
        if state.capture is None:
            raise RuntimeError("called a synchronizing CUDA operation")
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def note(name, call, result):
    if state.capture is not None and not name.startswith("empty"):
        state.capture.kernels.append((call, tree_leaves(result)))


class Graph:
    def __init__(self):
        self.kernels = []

    def replay(self):
        for call, buffers in self.kernels:
            for buffer, result in zip(buffers, tree_leaves(call()), strict=True):
                if isinstance(buffer, torch.Tensor):
                    buffer.data.copy_(result)


@contextlib.contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    state.capture = graph
    try:
        yield
    finally:
        state.capture = None


class Stream:
    """Also an event. Every kernel has finished when its call returns, so there is nothing to wait for."""

    def record_event(self):
        return self

    def wait_stream(self, other=None):
        pass

    wait = record = wait_stream


STAND_INS = {
    "CUDAGraph": Graph,
    "Stream": Stream,
    "current_stream": Stream,
    "device": contextlib.nullcontext,
    "stream": contextlib.nullcontext,
    "graph": capturing,
    "graph_pool_handle": object,
    "is_current_stream_capturing": lambda: state.capture is not None,
    "get_sync_debug_mode": lambda: state.sync_debug_mode,
    "set_sync_debug_mode": lambda mode: setattr(state, "sync_debug_mode", mode),
}
"""For the names in ``torch.cuda``."""
