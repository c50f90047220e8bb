"""Finding ranks and dtypes by running calls on ``meta`` tensors.

Every node keeps the function that probes it in ``node.meta["probe"]`` and the result in
``node.meta["example"]``, so that a pass can ask what the graph does at other sizes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

Probe = Callable[..., Any]


class ProbeError(ValueError):
    """A call does not fit the sizes that the model was probed at."""


def meta(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor with no data."""
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def meta_like(x: Tensor) -> Tensor:
    return meta(x.shape, x.dtype)


def unchanged(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The probe of a call whose result is shaped like its first argument."""
    return x if x.is_meta and x.is_contiguous() else meta_like(x)


def pointwise(function: Callable[..., Tensor]) -> Probe:
    """The probe of a broadcasting elementwise function: many times quicker than torch's meta kernels."""

    def probe(*args: Any, **kwargs: Any) -> Tensor:
        shapes = [x.shape for x in args if isinstance(x, Tensor)]
        shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
        ones = [torch.ones(1, dtype=x.dtype, device="cpu") if isinstance(x, Tensor) else x for x in args]
        return meta(shape, function(*ones, **kwargs).dtype)

    return probe


def concatenation(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """The probe of ``torch.cat``, for the same reason. Like it, this passes over empty vectors."""
    shapes = [list(x.shape) for x in tensors if x.shape != (0,)] or [[0]]
    total = sum(shape[axis] for shape in shapes)
    for shape in shapes:
        shape[axis] = total
    if any(shape != shapes[0] for shape in shapes) or any(x.dtype != tensors[0].dtype for x in tensors):
        found = ", ".join(f"{x.dtype} {list(x.shape)}" for x in tensors[:8])
        raise ValueError(f"cannot join {found} on axis {axis}")
    return meta(shapes[0], tensors[0].dtype)


def of_module(module: nn.Module) -> Probe:
    """The probe of a layer, which leaves its weights where they are."""

    def probe(*args: Any, **kwargs: Any) -> Any:
        state = {name: meta_like(x) for name, x in (*module.named_parameters(), *module.named_buffers())}
        return torch.func.functional_call(module, state, args, kwargs)

    return probe


def replay(graph: fx.Graph, inputs: Sequence[Tensor]) -> dict[fx.Node, Any]:
    """What each node gives for other ``meta`` inputs. Raises :class:`ProbeError` if one does not fit."""
    results: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if node.op == "placeholder":
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), results.__getitem__)
        try:
            results[node] = args[0] if node.op == "output" else node.meta["probe"](*args, **kwargs)
        except Exception as error:
            raise ProbeError(f"{node.name}: {error}") from error
    return results
